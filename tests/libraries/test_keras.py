"""Llama and Gemma as keras-hub wrote them."""

import linecache
import re
from pathlib import Path

import jax
import pytest

import autopar as ap
from tests.libraries.support import (
    HEADS,
    REAL,
    TOKENS,
    VOCABULARY,
    assert_as_accurate,
    assert_kernels,
    next_token_loss,
    pod_plan,
    random_weights,
    tiny_step,
)

pytestmark = [pytest.mark.keras, pytest.mark.usefixtures("quick_compilation")]

GEMMA_2 = {
    "attention_logit_soft_cap": 50.0,
    "final_logit_soft_cap": 30.0,
    "use_sliding_window_attention": True,  # in every other layer
    "use_post_attention_norm": True,
    "use_post_ffw_norm": True,
}
# A cap and a window that small scores and short rows reach.
TINY_GEMMA_2 = GEMMA_2 | {"attention_logit_soft_cap": 5.0, "sliding_window_size": 24}
# Vocabulary, layers, heads, K/V heads, width, the MLP's width, and for Gemma a head's width.
TINY = {
    "llama": ("Llama", (VOCABULARY, 1, HEADS, 2, 64, 96), {}),
    "gemma": ("Gemma", (VOCABULARY, 1, HEADS, 1, 64, 96, 16), {}),
    "gemma2": ("Gemma", (VOCABULARY, 2, HEADS, 2, 64, 96, 16), TINY_GEMMA_2),
}
# Two layers each of Llama 3 8B, Gemma 7B and Gemma 2 9B.
LARGE = {
    "llama": ("Llama", (128256, 2, 32, 8, 4096, 14336), {}),
    "gemma": ("Gemma", (256000, 2, 16, 16, 3072, 49152, 256), {}),
    "gemma2": ("Gemma", (256000, 2, 16, 8, 3584, 28672, 256), GEMMA_2),
}
SIZES = "vocabulary_size num_layers num_query_heads num_key_value_heads hidden_dim intermediate_dim"


def language_model(family, sizes, options, dtype="float32"):
    """The shapes of its weights, and its loss."""
    import keras
    from keras_hub import models

    sizes = dict(zip([*SIZES.split(), "head_dim"], sizes, strict=False))
    with keras.StatelessScope(initialize_variables=False):
        backbone = getattr(models, f"{family}Backbone")(**sizes, **options, dtype=dtype)
        model = getattr(models, f"{family}CausalLM")(backbone, compile=False)

    def loss(weights, tokens, real):
        inputs = {"token_ids": tokens, "padding_mask": real}
        return next_token_loss(model.stateless_call(weights, [], inputs)[0], tokens)

    return [jax.ShapeDtypeStruct(v.shape, v.dtype) for v in model.trainable_variables], loss


@pytest.mark.parametrize("name", TINY)
def test_loss_and_gradients_are_those_of_one_device(name, mesh):
    shapes, loss = language_model(*TINY[name])
    weights = random_weights(shapes)
    step, plan = tiny_step(loss, weights, mesh)
    ap.testing.assert_same_result(step, weights, TOKENS, REAL)
    assert_kernels(plan, layers=TINY[name][1][1])


@pytest.mark.parametrize("name", ["llama", "gemma2"])
def test_bfloat16_is_as_accurate_as_on_one_device(name, mesh):
    shapes, loss = language_model(*TINY[name], "mixed_bfloat16")
    weights, exact = random_weights(shapes), language_model(*TINY[name])[1]
    step, plan = tiny_step(loss, weights, mesh)
    assert_as_accurate(step, loss, exact, weights)
    assert_kernels(plan, layers=TINY[name][1][1])


@pytest.mark.parametrize("name", LARGE)
def test_layers_of_8b_fit_64_gpus_with_a_kernel(name):
    import keras

    shapes, loss = language_model(*LARGE[name], "mixed_bfloat16")
    plan = pod_plan(loss, shapes)
    assert_kernels(plan, layers=2)

    # Every line in the report is this test's or the model's, and opens from site-packages.
    installed, report = Path(keras.__file__).parents[1], plan.explain()
    lines = set(re.findall(r"(\S+\.py):(\d+)", report))
    assert any(file.startswith("keras_hub/src/models/") for file, _ in lines), report
    for file, line in lines:
        if not file.startswith("libraries/"):
            assert file.startswith("keras_hub/") and linecache.getline(
                str(installed / file), int(line)
            )
