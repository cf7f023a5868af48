"""Windows, soft caps, sinks, masks, biases and values of another width, against dense attention."""

import importlib
from functools import partial

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from jax.sharding import AbstractMesh
from jax.sharding import PartitionSpec as P

from autopar import ops, parallelize
from autopar.ops.attention import blockwise, choice, kernels, splash
from autopar.ops.attention.call import call_of
from autopar.ops.target import Target
from tests.fuzz.random_rings import keys_stay_split_over
from tests.ops.reference import (
    assert_close,
    dense_attention,
    left_padding,
    normal,
    on_arrays,
    quick_jit,
    random_mask,
    with_gradients,
)
from tests.rules.running import sent
from tests.support import make_mesh, needs_triton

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
    "fewer queries": (operands(8, 16), {"window": (None, -3)}),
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
@pytest.mark.parametrize("name", ["everything", "causal, swamped and padded"])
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


def interpreted(kernel, call, target, scale, _):
    module = importlib.import_module(f"autopar.ops.attention.{kernel}")
    options = {"plain": call.plain} if kernel == "splash" else {}
    options |= {
        "scale": scale,
        "causal": call.causal,
        "window": call.window,
        "softcap": call.softcap,
    }
    return partial(module.backward if call.gradient else module.forward, **options, interpret=True)


PADDING = np.arange(260) >= np.array([0, 140])[:, None, None, None]
FUSED = {
    "padded": (260, {"causal": True, "mask": PADDING}),
    "late window": (300, {"window": (200, -130)}),
    "causal window": (260, {"window": (70, 0), "softcap": 1.5}),
    "mask": (260, {"mask": random_mask(4, 260, 260) & PADDING.mT, "bias": normal(4, 1, 260)}),
    "swamped": (260, {"bias": left_padding([260, 90], 260, LEAST), "mask": random_mask(260, 1)}),
}


@pytest.mark.slow
@pytest.mark.filterwarnings("ignore:The Pallas Triton backend is deprecated")
@pytest.mark.parametrize(
    ("kernel", "name"),
    [pytest.param("triton", name, marks=needs_triton) for name in [*FUSED][2:]]
    + [("splash", name) for name in [*FUSED][:3]],
)
def test_fused_kernels_in_the_interpreter(monkeypatch, kernel, name):
    monkeypatch.setattr(splash, "blocks", lambda *_: splash.Blocks(128, 128, fused=True))
    monkeypatch.setattr(kernels, "implementation", lambda _, *rest: interpreted(kernel, *rest))
    tq, options = FUSED[name]
    qkv = operands(tq, 260, v_dim=24)
    got, want = (
        quick_jit(partial(with_gradients, partial(f, **options)))(*qkv)
        for f in (ops.flash_attention, dense_attention)
    )
    assert_close(got, want)


@needs_triton
@pytest.mark.parametrize(
    ("dims", "options", "kernel"),
    [
        ((128, 128), {"window": (255, 0)}, "cudnn"),
        ((192, 128), {}, "cudnn"),
        ((128, 128), {"mask": np.ones(512, bool)}, "pallas"),
        ((256, 256), {"softcap": 50}, "pallas"),
        ((64, 64), {"bias": np.ones(512)}, "pallas"),
        ((64, 64), {"window": (9, 0), "segment_ids": np.ones(512, int)}, "pallas"),
    ],
)
def test_the_kernel_that_an_h100_gets(dims, options, kernel):
    q, v = (jax.ShapeDtypeStruct((2, 512, 4, dim), "bfloat16") for dim in dims)
    op = jax.make_jaxpr(partial(ops.flash_attention, causal=True, **options))(q, q, v).eqns[-1]
    call = call_of(op.primitive.name, [x.aval for x in op.invars], op.params)
    for each in (call, call._replace(gradient=True)):  # A small call of it is lowered, too.
        assert choice.choose(each, Target("cuda")) == (kernel, None)


def params_of(f, *arrays):
    (*_, equation) = jax.make_jaxpr(f)(*arrays).eqns
    return equation.params, [x.aval.shape for x in equation.invars[3:]]


def test_the_forecast_counts_only_the_blocks_in_a_window():
    def seconds(**options):
        attend, mesh = partial(ops.flash_attention, **options), AbstractMesh((1,), ("d",))
        x = jax.ShapeDtypeStruct((1, 2**16, 8, 128), "bfloat16")
        return parallelize(attend, mesh, hardware="h100").plan(x, x, x).step_seconds

    assert seconds(window=(2**12, 0)) / seconds() == pytest.approx(1 / 16, rel=0.05)


def test_vmap_leaves_a_shared_mask_small():
    f = jax.vmap(partial(ops.flash_attention, mask=jnp.ones((16, 16), bool)))
    assert params_of(f, *operands())[1] == [(1, 1, 16, 16)]


@pytest.mark.parametrize("window", [(None, 0), (15, 0), (2**40, 0)])
def test_a_window_that_is_only_causal_is_the_causal_op(window):
    options = {"window": window}, {"causal": True}
    got, want = (params_of(partial(ops.flash_attention, **x), *operands()) for x in options)
    assert got == want == ({"scale": 0.5, "causal": True}, [])
