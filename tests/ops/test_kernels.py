"""The accelerator kernels, as far as a CPU can check them: interpreted values, and lowering."""

import importlib
import sys
from functools import cache, partial

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from jax.extend.core import Primitive
from jax.sharding import AbstractMesh, AxisType, NamedSharding
from jax.sharding import PartitionSpec as P

from autopar import AutoparWarning, ops
from autopar.ops import attention
from autopar.ops.attention import blockwise, choice, mask_of, splash
from autopar.ops.attention.call import call_of
from autopar.ops.target import target_of
from tests.ops import reference
from tests.ops.reference import assert_close, normal, quick_jit
from tests.support import needs_triton

pytestmark = pytest.mark.filterwarnings("ignore:The Pallas Triton backend is deprecated")

TRITON = "autopar.ops.attention.triton"


def in_pallas(name, *operands, **params):
    return getattr(importlib.import_module(TRITON), name)(*operands, **params, interpret=True)


def with_triton(*values, **options):
    return pytest.param(*values, **options, marks=needs_triton)


PALLAS = [partial(in_pallas, name) for name in ("forward", "backward")]
SPLASH = [partial(f, interpret=True) for f in (splash.forward, splash.backward)]
BLOCKWISE = blockwise.forward, blockwise.backward
# Segments that are empty on one side, longer on either side, and followed by padding.
CU_Q = np.array([[0, 10, 10, 30, 190], [0, 129, 140, 140, 140]])
CU_K = np.array([[0, 0, 20, 130, 200], [0, 64, 210, 210, 210]])
TQ, TK = 200, 210


def operands(dim, dtype, tq=TQ, tk=TK):
    shapes = (2, tq, 4, dim), (2, tk, 2, dim), (2, tk, 2, dim)
    return [normal(*shape, seed=seed, dtype=dtype) for seed, shape in enumerate(shapes)]


@pytest.fixture
def small_blocks(monkeypatch):
    monkeypatch.setattr(splash, "blocks", lambda *_: splash.Blocks(128, 128, fused=True))


def check(kernel, qkv, op, mask_operands, seen, causal, chunks):
    """Compare with dense attention, taking the keys in `chunks` as ring attention does."""
    (forward, backward), params = kernel, {"scale": 0.125, "causal": causal}

    def run(q, k, v):
        mask = mask_of(op, mask_operands, (2,), q.shape[1], k.shape[1])
        cut = [jnp.stack(jnp.split(x, chunks, 1)) for x in (k, v, *mask[2:])]

        def over_chunks(f, *saved):
            return jax.lax.map(
                lambda c: f(q, *c[:2], type(mask)(*mask[:2], *c[2:]), *saved, **params), cut
            )

        outs, lses = over_chunks(forward)
        lse = jax.nn.logsumexp(lses, 0)
        shares = jnp.where(lses == -jnp.inf, 0, jnp.exp(lses - lse))
        out = (outs * shares[..., None]).sum(0).astype(q.dtype)
        dq, dk, dv = over_chunks(backward, out, lse, normal(*q.shape, seed=9, dtype=q.dtype))
        return lse, (out, dq.sum(0), jnp.concatenate(dk, 1), jnp.concatenate(dv, 1))

    want = reference.attention_with_gradients(*qkv, seen, params["scale"])
    lse, got = quick_jit(run)(*qkv)
    assert_close(got, want, 2e-5 if qkv[0].dtype == np.float32 else 3e-2)
    np.testing.assert_array_equal(
        np.isneginf(lse).all(-1), ~np.broadcast_to(seen.any(-1), lse.shape[:2])
    )


@pytest.mark.parametrize(
    ("kernel", "dim", "dtype", "causal", "chunks"),
    [
        with_triton(PALLAS, 80, np.float32, True, 2, id="pallas-80-causal-chunks"),
        with_triton(PALLAS, 64, jnp.bfloat16, False, 1, id="pallas-64-bf16"),
        with_triton(PALLAS, 128, jnp.bfloat16, True, 1, id="pallas-128-bf16-causal"),
        with_triton(PALLAS, 12, np.float32, False, 1, id="pallas-12"),
        pytest.param(SPLASH, 80, np.float32, False, 2, id="splash-80-chunks"),
        pytest.param(SPLASH, 64, jnp.bfloat16, True, 1, id="splash-64-bf16-causal"),
        pytest.param((attention.forward, attention.backward), 8, np.float32, True, 2, id="ring"),
    ],
)
def test_packed_values_and_gradients(kernel, dim, dtype, causal, chunks, small_blocks):
    seen = reference.packed_mask(CU_Q, CU_K, TQ, TK, causal)
    check(kernel, operands(dim, dtype), "flash_attn_unpadded", (CU_Q, CU_K), seen, causal, chunks)


@pytest.mark.parametrize(
    ("tq", "tk", "causal"), [(100, TK, True), (TK, 100, True), (100, TK, False), (100, 256, False)]
)
def test_splash_without_segments(tq, tk, causal, small_blocks):
    seen = np.tri(tq, tk, tk - tq if causal else tk, dtype=bool)
    plain = [partial(f, plain=True) for f in SPLASH]
    check(plain, operands(64, np.float32, tq, tk), "flash_attention", (), seen, causal, 1)


@pytest.mark.parametrize("size", [splash.Blocks(128, 128, True), splash.Blocks(128, 768, False)])
def test_splash_skips_blocks_between_scattered_segments(size, monkeypatch):
    monkeypatch.setattr(splash, "blocks", lambda *_: size)
    ids = np.stack([np.arange(900) // 128 % 3, np.arange(900) // 400]).astype(np.int32)
    seen = (ids[:, :, None] == ids[:, None]) & np.tri(900, dtype=bool)
    check(SPLASH, operands(8, np.float32, 900, 900), "flash_attention", [ids], seen, True, 1)


@pytest.mark.parametrize(
    "kernel", [with_triton(PALLAS), SPLASH, BLOCKWISE], ids=["pallas", "splash", "blockwise"]
)
def test_masked_blocks_are_never_read(kernel, small_blocks):
    """A block that was computed and then masked would spread its NaN, as 0 * NaN."""
    forward, backward = (partial(f, scale=1.0, causal=True) for f in kernel)
    q = normal(2, 512, 1, 16)
    v = q.copy()
    v[0, :256] = v[1, 256:] = np.nan  # another segment in row 0, the future in row 1
    ids = np.stack([np.arange(512) // 256, np.zeros(512, int)])

    @quick_jit
    def run(q, v, ids):
        mask = mask_of("flash_attention", [ids], (2,), 512, 512)
        out, lse = forward(q, q, v, mask)
        dq, dk, _ = backward(q, q, v, mask, out, lse, q)
        return out, dq, dk

    out, dq, dk = run(q, v, ids)
    assert np.isfinite([out[0, 256:], dq[0, 256:], dk[0, 256:], out[1, :256], dq[1, :256]]).all()


def packed(q, k, v):
    return ops.flash_attn_unpadded(q, k, v, CU_Q[0], CU_K[0])


causal_attention = partial(ops.flash_attention, causal=True)


def lowered(f, platform, dim=80, dtype=jnp.bfloat16, sharding=None):
    qkv = [jax.ShapeDtypeStruct(x.shape, x.dtype, sharding=sharding) for x in operands(dim, dtype)]
    step = jax.jit(jax.value_and_grad(lambda *qkv: f(*qkv).sum(dtype=float), (0, 1, 2)))
    return step.trace(*qkv).lower(lowering_platforms=(platform,)).as_text()


CALLS = {
    "cudnn": "@__cudnn$fmha",
    "pallas": "@__gpu$xla.gpu.triton(",
    "splash": "@tpu_custom_call(",
}
each_kernel = pytest.mark.parametrize(
    ("platform", "dtype", "kernels"),
    [
        ("cuda", jnp.bfloat16, {"cudnn": 2}),
        with_triton("cuda", jnp.float32, {"pallas": 3}),
        ("tpu", jnp.bfloat16, {"splash": 2}),
    ],
)


def calls(text):
    return {name: text.count(call) for name, call in CALLS.items() if call in text}


@each_kernel
@pytest.mark.parametrize(("f", "dim"), [(packed, 80), (ops.flash_attention, 128)])
def test_one_kernel_forward_and_one_or_two_backward(platform, dtype, kernels, f, dim):
    assert calls(lowered(f, platform, dim, dtype)) == kernels


@each_kernel
@pytest.mark.parametrize(("kind", "check_vma"), [(AxisType.Auto, False), (AxisType.Explicit, True)])
def test_kernels_lower_inside_shard_map_on_an_abstract_mesh(
    platform, dtype, kernels, kind, check_vma
):
    mesh, spec = AbstractMesh((2, 2), ("x", "y"), (kind, kind)), P("x", None, "y")
    f = jax.shard_map(packed, mesh=mesh, in_specs=spec, out_specs=spec, check_vma=check_vma)
    with jax.sharding.use_abstract_mesh(mesh):
        text = lowered(f, platform, 64, dtype, sharding=NamedSharding(mesh, spec))
    assert calls(text) == kernels


@each_kernel
def test_kernels_lower_under_a_mesh_that_is_set(platform, dtype, kernels):
    mesh = jax.make_mesh((2,), ("x",))
    f = jax.shard_map(packed, in_specs=P("x"), out_specs=P("x"))
    with jax.set_mesh(mesh):
        text = lowered(f, platform, 64, dtype, sharding=NamedSharding(mesh, P("x")))
    assert calls(text) == kernels


SPLIT = NamedSharding(AbstractMesh((2,), ("x",), (AxisType.Auto,)), P("x"))


@pytest.mark.parametrize(
    ("f", "platform", "options", "reason"),
    [
        (packed, "cuda", {"dim": 264}, "head dims up to 256, not 264"),
        (packed, "cuda", {"sharding": SPLIT}, "use parallelize or shard_map"),
        (packed, "tpu", {"dtype": jnp.float16}, "not float16"),
    ],
)
def test_a_case_that_a_kernel_cannot_take_falls_back_and_says_why(f, platform, options, reason):
    with pytest.warns(AutoparWarning, match=f"blockwise kernel on {platform}: .*{reason}"):
        assert not calls(lowered(f, platform, **options))


def remove_triton(monkeypatch):
    monkeypatch.setitem(sys.modules, TRITON, None)


def remove_splash(monkeypatch):
    monkeypatch.delattr("jax.experimental.pallas.ops.tpu.splash_attention.BlockSizes")


def break_lowering(monkeypatch):
    """The kernels still trace, but hold a primitive that nothing lowers."""
    unknown = Primitive("unknown")
    unknown.def_abstract_eval(lambda x: x)
    for name in ("forward", "backward"):
        monkeypatch.setattr(f"{TRITON}.{name}", lambda q, *_, **__: unknown.bind(q))


@pytest.mark.parametrize(
    ("platform", "damage"),
    [
        with_triton("cuda", remove_triton),
        with_triton("cuda", break_lowering),
        ("tpu", remove_splash),
    ],
)
def test_a_back_end_that_is_gone_falls_back_and_says_so(platform, damage, monkeypatch):
    damage(monkeypatch)
    monkeypatch.setattr(choice, "why_no_tokamax", lambda _: "no tokamax")
    monkeypatch.setattr(choice, "_failure", cache(choice._failure.__wrapped__))
    with pytest.warns(
        AutoparWarning, match=f"blockwise kernel on {platform}: the .* kernel fails to compile"
    ):
        assert not calls(lowered(packed, platform, dtype=jnp.float32))


def test_splash_gets_segments_only_if_there_are_some():
    text = lowered(causal_attention, "tpu", 128)
    assert "splash_mha_fwd" in text and "segmented" not in text and "while" not in text


def test_splash_pads_little_and_keeps_few_copies_of_dq():
    sizes = [splash.blocks(n, n, 128, 2) for n in (1, 600, 1024, 2048, 2049, 8192, 8193)]
    assert [size.k for size in sizes] == [128, 384, 512, 1024, 768, 1024, 1024]
    assert [size.fused for size in sizes] == [True] * 6 + [False]


def test_splash_does_not_run_forward_again_for_the_gradient():
    def gradients(q):
        mask = mask_of("flash_attention", (), (2,), TQ, TQ)
        return splash.backward(q, q, q, mask, q, q[..., 0], q, scale=1.0, causal=True)

    assert str(jax.make_jaxpr(gradients)(normal(2, TQ, 1, 64))).count("pallas_call[") == 1


def kernel_for(platform, op, operands, params):
    return choice.choose(call_of(op, operands, params), target_of(platform, None), False)


def test_kernel_for_a_gpu_that_is_not_at_hand():
    given, causal = [*operands(64, jnp.bfloat16), CU_Q, CU_K], {"scale": 1.0, "causal": True}
    assert kernel_for("cuda", "flash_attn_unpadded", given, causal) == ("cudnn", None)


def test_kernel_for():
    qkv, cu, causal = operands(64, jnp.bfloat16), [CU_Q, CU_K], {"scale": 1.0, "causal": True}
    assert kernel_for("cpu", "flash_attention", qkv, causal) == ("blockwise", None)
    assert kernel_for("tpu", "flash_attention", qkv, causal) == ("splash", None)
    assert kernel_for("tpu", "flash_attn_unpadded", qkv + cu, causal) == ("splash", None)
    name, reason = kernel_for("tpu", "masked_attention", qkv + cu * 2, causal)
    assert name == "blockwise" and "a Mask gives its own" in reason
