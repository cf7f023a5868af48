from dataclasses import replace

import jax
import jax.numpy as jnp
import numpy as np
import pytest

from autopar import AutoparError, models
from autopar.models import qwen2_vl as qwen
from tests.models import families, fixtures

CONFIG = qwen.preset("tiny")


def test_cached_decoding_equals_the_full_forward_pass(tiny):
    params, prompt = tiny[1], fixtures.mixed_inputs()
    more = np.array([[11, 12, 13], [21, 22, 23]])
    whole = prompt | {
        "input_ids": np.hstack([prompt["input_ids"], more]),
        "attention_mask": np.hstack([prompt["attention_mask"], np.ones_like(more)]),
    }
    wanted = fixtures.quick_jit(qwen.forward, static_argnums=0)(
        CONFIG, params, qwen.make_batch(CONFIG, **whole)
    )
    wanted = np.asarray(wanted)

    prefill = fixtures.quick_jit(qwen.prefill, static_argnums=(0, 3))
    step = fixtures.quick_jit(qwen.decode_step, static_argnums=0, donate_argnums=2)
    logits, cache = prefill(CONFIG, params, qwen.make_batch(CONFIG, **prompt), 3)
    assert cache["keys"].shape == (2, 2, 64 + 3, 2, 16)
    np.testing.assert_allclose(logits, wanted[[0, 1], [16, 15]], atol=1e-4)
    for number, tokens in enumerate(more.T):
        logits, cache = step(CONFIG, params, cache, tokens)
        np.testing.assert_allclose(logits, wanted[:, 17 + number], atol=1e-4)
    assert np.isnan(step(CONFIG, params, cache, more[:, 0])[0]).all()  # the cache is full


@pytest.mark.slow
def test_a_sliding_window_counts_real_tokens_in_prompts_and_in_the_cache():
    plain, params = families.load("qwen2")
    config = replace(plain, text=replace(plain.text, sliding_window=3, full_attention_layers=(0,)))
    ids, real = np.arange(10, 26).reshape(2, 8), np.arange(7) < np.array([[7], [5]])
    forward = fixtures.quick_jit(models.forward, static_argnums=0)
    whole = models.make_batch(config, input_ids=ids)
    wanted, without = (np.asarray(forward(each, params, whole))[:, :8] for each in (config, plain))
    differs = ~np.isclose(wanted, without, atol=1e-4).all((0, 2))
    assert differs.tolist() == [False] * 3 + [True] * 5

    prompts = models.make_batch(config, input_ids=ids[:, :7], attention_mask=real.astype(int))
    _, cache = fixtures.quick_jit(models.prefill, static_argnums=(0, 3))(config, params, prompts, 1)
    step, following = fixtures.quick_jit(models.decode_step, static_argnums=0), ([0, 1], [7, 5])
    logits, _ = step(config, params, cache, ids[following])
    np.testing.assert_allclose(logits, wanted[following], atol=1e-4)


def test_a_step_keeps_the_types_of_a_bfloat16_cache(tiny):
    def start(params, batch):
        return qwen.prefill(CONFIG, params, batch, 4, dtype=jnp.bfloat16)

    first = jax.eval_shape(start, tiny[1], qwen.abstract_batch(CONFIG, 2, 8, patches=8))
    tokens = np.zeros(2, np.int32)
    assert first == jax.eval_shape(lambda c: qwen.decode_step(CONFIG, tiny[1], c, tokens), first[1])
    assert first[1]["keys"].dtype == jnp.bfloat16


def test_sampling_draws_from_the_top_k_in_proportion():
    logits = np.log(np.tile(np.float32([0.1, 0.3, 0.05, 0.4, 0.15]), (4000, 1)))
    sample = fixtures.quick_jit(qwen.sample, static_argnames=("top_k", "temperature"))
    assert set(sample(logits).tolist()) == {3}
    drawn = sample(logits, jax.random.key(0), top_k=2, temperature=0.5)
    shares = np.bincount(drawn, minlength=5) / 4000
    assert shares.nonzero()[0].tolist() == [1, 3]
    assert shares[3] == pytest.approx(0.4**2 / (0.4**2 + 0.3**2), abs=0.03)
    with pytest.raises(AutoparError, match="needs a random key"):
        qwen.sample(logits, top_k=2)
    with pytest.raises(AutoparError, match="at least 1"):
        qwen.sample(logits, top_k=0)
