"""Windows, soft caps, sinks, masks, biases and values of another width, against dense attention."""

from functools import partial

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from jax.sharding import PartitionSpec as P

from autopar import ops
from autopar.ops.attention import blockwise
from tests.fuzz.random_rings import keys_stay_split_over
from tests.ops.reference import (
    assert_close,
    dense_attention,
    left_padding,
    normal,
    on_arrays,
    quick_jit,
    random_mask,
)
from tests.rules.running import sent
from tests.support import make_mesh

LEAST = np.finfo(np.float32).min
TOKENS = P(None, "d")
slow = partial(pytest.param, marks=pytest.mark.slow)


@pytest.fixture(autouse=True)
def small_blocks(monkeypatch):
    monkeypatch.setattr(blockwise, "BLOCK", 6)


def operands(tq=16, tk=16, batch=(2,), v_dim=3):
    shapes = (*batch, tq, 4, 4), (*batch, tk, 2, 4), (*batch, tk, 2, v_dim)
    return [normal(*shape, seed=seed) for seed, shape in enumerate(shapes)]


def check(arrays, transform=lambda f: f, **options):
    got, want = (
        quick_jit(transform(on_arrays(f, **options)))(*arrays)
        for f in (ops.flash_attention, dense_attention)
    )
    assert_close(got, want)


CASES = {
    "everything": (
        [*operands(), normal(4, 1, 16), normal(4)],
        {
            "window": (5, 2),
            "softcap": 1.5,
            "mask": random_mask(2, 1, 16, 16),
            "segment_ids": np.arange(16) // 7,
        },
    ),
    "swamped rows": ([*operands(), left_padding([16, 5], 16, LEAST)], {}),
    "causal, swamped and padded": (
        [*operands(), left_padding([9, 5], 16, -1e9)[:, :, -1:], normal(4)],
        {"causal": True, "mask": random_mask(2, 1, 1, 16)},
    ),
    "hidden by the bias": ([*operands(), left_padding([16, 5], 16, -np.inf)], {}),
    "fewer queries": ([*operands(8, 16), None, normal(4)], {"window": (None, -3)}),
    "more queries": ([*operands(16, 8), normal(16, 1), normal(4)], {"window": (1, 0)}),
    "one block": (
        [*operands(4, 4), normal(4, 4)],
        {"window": (1, None), "mask": random_mask(4, 4, 1)},
    ),
}


@pytest.mark.parametrize("name", [name if i < 3 else slow(name) for i, name in enumerate(CASES)])
def test_values_and_gradients(name):
    arrays, options = CASES[name]
    check(arrays, **options)


@pytest.mark.slow
@pytest.mark.parametrize("name", CASES)
def test_a_split_sequence(name):
    arrays, options = CASES[name]
    got, want = (on_arrays(f, **options) for f in (ops.flash_attention, dense_attention))
    specs = (TOKENS,) * 3 + (None,) * (len(arrays) - 3)
    sent(got, tuple(arrays), specs, None, {"d": 4}, want, rules=keys_stay_split_over(("d",)))


@pytest.mark.slow
@pytest.mark.parametrize("bias", [normal(2, 4, 16, 16), normal(1, 1, 1, 16)], ids=["own", "shared"])
def test_a_bias_splits_with_the_batch_and_the_heads(bias):
    got, want = (on_arrays(f, causal=True) for f in (ops.flash_attention, dense_attention))
    q, kv = P("a", None, ("b", "c")), P("a", None, "b")
    specs = q, kv, kv, P("a", ("b", "c")) if len(bias) > 1 else P(), P(("b", "c"))
    arrays = (*operands(), bias, normal(4))
    total = sent(got, arrays, specs, (q, specs), {"a": 2, "b": 2, "c": 2}, want)
    assert total < arrays[1].nbytes  # sums of the shared gradients alone


def test_a_window_over_a_split_sequence_sends_only_its_halo():
    qkv = tuple(normal(1, 256, 2, 16, seed=seed) for seed in range(3))
    got, want = (partial(f, window=(7, 0)) for f in (ops.flash_attention, dense_attention))
    assert sent(got, qkv, TOKENS, TOKENS, reference=want) == 2 * qkv[0][:, :7].nbytes


@pytest.mark.slow
def test_under_vmap_remat_scan_and_shard_map():
    def layers(attend, q, k, v, bias, sinks):
        each = jax.vmap(partial(attend, bias=bias, sinks=sinks, mask=random_mask(2, 1, 16, 16)))
        return jax.lax.scan(jax.checkpoint(lambda q, _: (each(q, k, v), None)), q, length=2)[0]

    def sharded(*qkv, bias, sinks):
        specs = (P("d"),) * 3 + (P(), P())
        f = partial(layers, ops.flash_attention)
        f = jax.shard_map(f, mesh=make_mesh(d=2), in_specs=specs, out_specs=P("d"))
        return f(*qkv, bias, sinks)

    arrays = *operands(batch=(4, 2), v_dim=4), normal(2, 1, 16, 16), normal(4)
    want = quick_jit(on_arrays(partial(layers, dense_attention)))(*arrays)
    assert_close(quick_jit(on_arrays(sharded))(*arrays), want)
    check(arrays, partial(jax.vmap, in_axes=(0, 0, 0, None, None)))


def params_of(f, *arrays):
    (*_, equation) = jax.make_jaxpr(f)(*arrays).eqns
    return equation.params, [x.aval.shape for x in equation.invars[3:]]


def test_vmap_leaves_a_shared_mask_small():
    f = jax.vmap(partial(ops.flash_attention, mask=jnp.ones((16, 16), bool)))
    assert params_of(f, *operands())[1] == [(1, 1, 16, 16)]


@pytest.mark.parametrize("window", [(None, 0), (15, 0), (2**40, 0)])
def test_a_window_that_is_only_causal_is_the_causal_op(window):
    options = {"window": window}, {"causal": True}
    got, want = (params_of(partial(ops.flash_attention, **x), *operands()) for x in options)
    assert got == want == ({"scale": 0.5, "causal": True}, [])
