"""The step that `autopar finetune` runs for the 7B models, compiled for 8 H100s."""

import dataclasses
import re
from types import SimpleNamespace

import numpy as np
import pytest

import autopar as ap
from autopar import models
from autopar.models import qwen2_vl as qwen
from autopar.models.qwen2_5_vl.family import VisionConfig
from autopar.training.buckets import Buckets, row_counts
from autopar.training.corpus import Corpus
from autopar.training.placement import ParallelStep, row_multiple
from autopar.training.step import Recipe

pytestmark = pytest.mark.compilers

# Layers are scanned, so fewer of them would compile no sooner.
MODELS = {
    "qwen2_vl": qwen.preset("7b"),
    "qwen2_5_vl": dataclasses.replace(
        qwen.preset("7b"), model_type="qwen2_5_vl", vision=VisionConfig(embed_dim=1280)
    ),
}


def planned(config, mesh):
    """The step, and the largest batch, for 64 records a step. Each record has a picture of 64 to
    512 tokens, and up to 1,000 tokens of text."""
    random, unit = np.random.default_rng(0), config.vision.patches_per_token
    shown, text = random.integers((64, 50), (512, 1000), (4096, 2)).T
    needs = np.stack([shown + text, unit * shown, np.ones_like(shown)], axis=1)
    recipe = Recipe.without_files(config, batch=64, dtype="bfloat16")
    recipe = recipe.for_segments(Corpus.segment_lengths.fget(SimpleNamespace(needs=needs)))
    steps = random.permutation(len(needs)).reshape(-1, recipe.job.batch).tolist()
    rows = row_counts(needs, steps, row_multiple(recipe.job, mesh))[0]
    assert rows < recipe.job.batch  # so they are packed
    largest = Buckets(needs, steps, rows, unit).shapes[-1]
    return ParallelStep(recipe, mesh, rows, largest), models.abstract_batch(config, rows, *largest)


def cudnn_runs(hlo, body="ENTRY "):
    """How often a step calls cuDNN. A loop over segments would have no known length."""
    text = hlo.partition(f"\n{body}")[2].partition("\n}")[0]
    runs = text.count('target="__cudnn$fmhaSoftmax')
    for loop in re.findall(r" while\(.*", text):
        iterations = int(re.search(r'known_trip_count":\{"n":"(\d+)', loop)[1])
        runs += iterations * cudnn_runs(hlo, re.search(r"body=(%[\w.]+)", loop)[1] + " ")
    return runs


@pytest.mark.parametrize("model", MODELS)
def test_the_largest_shape_calls_cudnn_once_for_each_attention_and_fits_as_forecast(model):
    step, batch = planned(MODELS[model], ap.offline_mesh({"data": 8}, "h100"))
    compiled = step._leader.lower(step.state_shapes, batch).compile()
    assert step._leader.plan(step.state_shapes, batch) is step.plan
    assert set(step.plan.kernels.values()) == {"cudnn"}
    layers = MODELS[model].text.num_hidden_layers + MODELS[model].vision.depth
    assert cudnn_runs(compiled.as_text()) == 2 * layers  # forward and backward
    held = compiled.memory_analysis().peak_memory_in_bytes
    assert held <= step.plan.hardware.memory_bytes
    assert step.plan.peak_bytes == pytest.approx(held, rel=0.1)
