from dataclasses import replace

import jax
import numpy as np
import pytest

from autopar import models, training
from autopar.cli.main import main
from autopar.models import qwen2_vl as qwen
from tests.models import chats
from tests.support import make_mesh
from tests.training.support import losses


@pytest.mark.slow
def test_split_cached_sampling_equals_the_full_forward_pass_on_one_device(job):
    mesh, top_k = make_mesh(data=2, model=4), 3
    generator = training.Generator(job.model, mesh, max_new_tokens=6, top_k=top_k, temperature=5)
    prompt = generator.processor.encode_prompt("Hi", [qwen.sample_pictures()["cat"]])
    tokens, logits = [], []
    for token, scores in generator.tokens(prompt, seed=1):
        assert scores.addressable_shards[0].data.shape == (1, 256 // 8)
        on_mesh = (x for x in jax.live_arrays() if getattr(x.sharding, "mesh", None) == mesh)
        keys = next(x for x in on_mesh if x.ndim == 5 and x.shape[:2] == (2, 1))  # layers, rows
        assert keys.addressable_shards[0].data.size == keys.size // 8
        tokens.append(token)
        logits.append(np.asarray(scores)[0])

    config, params = qwen.load(job.model)
    ids = np.append(prompt.input_ids, tokens[:-1])
    batch = qwen.collate(config, [qwen.Example(ids, ids, prompt.images)])
    whole = np.asarray(jax.jit(qwen.forward, static_argnums=0)(config, params, batch))
    wanted = whole[0, len(prompt.input_ids) - 1 : len(ids)]
    np.testing.assert_allclose(logits, wanted, atol=1e-4)
    ranks = [(row > row[token]).sum() for row, token in zip(wanted, tokens, strict=True)]
    assert len(tokens) == 6 and 0 < max(ranks) < top_k

    again, other = ([token for token, _ in generator.tokens(prompt, seed)] for seed in (1, 2))
    assert again == tokens != other


@pytest.mark.long
def test_a_mixture_of_experts_trains_on_a_mesh_and_its_export_generates(job, tmp_path):
    model = chats.make_folder(tmp_path / "experts", "qwen3_vl_moe")
    job = replace(job, model=model, from_scratch=True, steps=3, batch=4, max_pixels=64 * 64 * 2)
    training.finetune(job, make_mesh(data=2))
    assert losses(job)[-1] < losses(job)[0]
    assert main(["export", str(job.out)]) == 0
    assert models.load_config(job.out).text.experts.num_experts == 8
    words = ["--model", str(job.out), "--prompt", "Hi", "--max-new-tokens", "3"]
    assert main(["generate", *words]) == 0


@pytest.mark.parametrize(
    ("words", "message"),
    [
        (["--image", "gone.png"], "gone.png"),
        (["--temperature", "-1"], "temperature"),
        (["--max-new-tokens", "99999999"], "from 1 to 512"),
    ],
)
def test_bad_input_is_refused(job, capsys, words, message):
    assert main(["generate", "--model", str(job.model), "--prompt", "Hi", *words]) == 2
    assert message in capsys.readouterr().err
