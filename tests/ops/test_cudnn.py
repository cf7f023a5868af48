"""cuDNN cannot run here. These tests run JAX's own cuDNN code over a stand-in for the two kernels.

The stand-in takes what XLA's custom calls take, and leaves NaN wherever cuDNN promises nothing.
"""

import contextlib
import functools
import sys
from types import SimpleNamespace

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from jax.sharding import AbstractDevice, AbstractMesh
from jax.sharding import PartitionSpec as P

import autopar as ap
from autopar import ops
from autopar.ops.attention import choice, cudnn, kernels
from tests.ops import reference
from tests.ops.reference import assert_close, normal, quick_jit, with_gradients
from tests.rules.random_rings import keys_stay_split_over
from tests.support import make_mesh, needs_triton

pytestmark = pytest.mark.filterwarnings("ignore:The Pallas Triton backend is deprecated")

JAX_CUDNN = "jax._src.cudnn.fused_attention_stablehlo"
H100, A100 = (
    SimpleNamespace(device_kind=f"NVIDIA {name}", compute_capability=capability)
    for name, capability in (("H100", "9.0"), ("A100", "8.0"))
)


def sequences(x, lengths, offsets):
    """For each of cuDNN's sequences, the tokens of flattened `x` in it, and which of them count."""
    batch, tokens, heads, dim = x.shape
    lengths = lengths.ravel() if lengths.size else jnp.full(batch, tokens)
    starts = jnp.arange(batch) * tokens
    if offsets.size:  # They count elements.
        starts = offsets.ravel()[: lengths.size] // (heads * dim)
    return starts[:, None] + jnp.arange(tokens), jnp.arange(tokens) < lengths[:, None]


def read(x, tokens, real):
    rows = jnp.float32(x).reshape(-1, *x.shape[2:]).at[tokens].get(mode="fill")
    return jnp.where(real[..., None, None], rows, 0)


def written(like, rows, tokens, real):
    flat = jnp.full(like.shape, jnp.nan).reshape(-1, *like.shape[2:])
    flat = flat.at[jnp.where(real, tokens, len(flat))].set(rows, mode="drop")
    return flat.reshape(like.shape).astype(like.dtype)


def scores_of(q, k, v, _, tq, tk, q_offsets, k_offsets, *rest, scale, mask_type, **params):
    queries, keys = sequences(q, tq, q_offsets), sequences(k, tk, k_offsets)
    q, k, v = (
        read(q, *queries),
        *(read(x, *keys).repeat(q.shape[2] // x.shape[2], 2) for x in (k, v)),
    )
    seen = (queries[1][:, :, None] & keys[1][:, None])[:, None]
    if "CAUSAL" in mask_type.name:
        seen &= jnp.tri(*seen.shape[2:], dtype=bool)  # aligned at the start
    scores = jnp.where(seen, jnp.einsum("bqhd,bkhd->bhqk", q, k) * scale, -jnp.inf)
    return scores, (q, k, v), queries, keys


def forward_stand_in(*operands, **params):
    scores, (_, _, v), queries, _ = scores_of(*operands, **params)
    out = jnp.einsum("bhqk,bkhd->bqhd", jax.nn.softmax(scores), v)
    lse = jnp.where(queries[1][:, None], jax.nn.logsumexp(scores, -1), jnp.nan)
    return written(operands[0], out, *queries), lse


def backward_stand_in(*operands, **params):
    scores, (q, k, v), queries, keys = scores_of(*operands, **params)
    lse, (out, dout) = operands[10], (read(x, *queries) for x in operands[11:13])
    weights = jnp.exp(scores - lse[..., None])
    dscores = jnp.einsum("bqhd,bkhd->bhqk", dout, v) - (out * dout).sum(-1).mT[..., None]
    dscores *= weights * params["scale"]
    dk, dv = (
        jnp.einsum("bhqk,bqhd->bkhd", *pair)
        .reshape(*k.shape[:2], -1, k.shape[2] // operands[1].shape[2], k.shape[3])
        .sum(3)
        for pair in ((dscores, q), (weights, dout))
    )
    dq = written(operands[0], jnp.einsum("bhqk,bkhd->bqhd", dscores, k), *queries)
    return dq, written(operands[1], dk, *keys), written(operands[2], dv, *keys)


@pytest.fixture
def gpu(request, monkeypatch):
    """A GPU at hand, as JAX's checks and ours see it."""
    device = getattr(request, "param", H100)
    monkeypatch.setattr(f"{JAX_CUDNN}.check_cudnn_version", lambda: 91200)
    monkeypatch.setattr(
        f"{JAX_CUDNN}.check_compute_capability", lambda least: least <= device.compute_capability
    )
    monkeypatch.setattr(choice, "_local_gpu", lambda: device)
    monkeypatch.setattr(choice, "_try_lowering", functools.cache(choice._try_lowering.__wrapped__))
    return device


@pytest.fixture
def stand_in(gpu, monkeypatch):
    """Programs for the CPU get the GPU's choice of kernel, and Triton gives NaN."""
    for name, bind in (("fwd", forward_stand_in), ("bwd", backward_stand_in)):
        monkeypatch.setattr(f"{JAX_CUDNN}._dot_product_attention_{name}_p.bind", bind)
    monkeypatch.setattr(kernels, "_target", lambda *_: choice.target_of("cuda"))
    monkeypatch.setattr(choice, "_try_lowering", lambda *_: None)
    triton = SimpleNamespace(
        forward=lambda q, *_, **__: (q * np.nan, jnp.float32(q[..., 0] * np.nan)),
        backward=lambda *xs, **_: tuple(x * np.nan for x in xs[:3]),
    )
    monkeypatch.setattr(ops.attention, "triton", triton, raising=False)


def operands(batch, tq, tk, dim=8):
    shapes = (batch, tq, 4, dim), (batch, tk, 2, dim), (batch, tk, 2, dim)
    return [normal(*shape, seed=seed, dtype=np.float16) for seed, shape in enumerate(shapes)]


def gradients_of(attend):
    return lambda q, k, v, *mask: with_gradients(lambda *qkv: attend(*qkv, *mask), q, k, v)


def by_ids(q, k, v, ids=None):
    return ops.flash_attention(q, k, v, segment_ids=ids, causal=True)


def check(run, qkv, mask, seen):
    assert_close(run(*qkv, *mask), reference.attention_with_gradients(*qkv, seen), 5e-3)


def same_id(ids):
    return (ids[:, :, None] == ids[:, None]) & np.tri(ids.shape[1], dtype=bool)


@pytest.mark.parametrize("gpu", [H100, A100], ids=["packed", "padded"], indirect=True)
def test_segments_anywhere_get_cudnn_until_there_are_many(gpu, stand_in):
    run, qkv, rng = quick_jit(gradients_of(by_ids)), operands(3, 24, 24), np.random.default_rng(0)
    most, names = 8 if gpu is H100 else 4, np.array([2**31 - 1, -7, 0, 5, 9, 1, 2, 3, 4], np.int32)
    for counts in ([1, 1, 1], [2, 1, 2], [1, 3, 2], [3, most, 1]):
        ids = np.stack([rng.permutation(names[np.arange(24) % count]) for count in counts])
        check(run, qkv, [ids], same_id(ids))
    ids[0] = names[np.arange(24) % (most + 1)]
    assert all(np.isnan(x).all() for x in jax.tree.leaves(run(*qkv, ids)))


def test_packed_sequences_with_empty_segments_and_padding(stand_in):
    cu_q = np.array([[2, 5, 5, 9, 10, 14, 18], [0, 0, 0, 0, 0, 0, 0], [0, 20, 20, 20, 20, 20, 20]])
    cu_k = np.array([[0, 0, 4, 7, 12, 13, 22], [0, 9, 9, 9, 9, 9, 9], [3, 21, 21, 21, 22, 22, 22]])
    seen = reference.packed_mask(cu_q, cu_k, 20, 22, False)
    check(quick_jit(gradients_of(ops.flash_attn_unpadded)), operands(3, 20, 22), [cu_q, cu_k], seen)


def test_causal_sequences_get_cudnn_only_if_queries_and_keys_are_packed_alike(stand_in):
    run = quick_jit(gradients_of(functools.partial(ops.flash_attn_unpadded, causal=True)))
    qkv, cu = operands(1, 16, 16), np.array([[1, 4, 4, 14]])
    check(run, qkv, [cu, cu], reference.packed_mask(cu, cu, 16, 16, True))
    assert np.isnan(run(*qkv, cu, cu + np.array([0, 1, 1, 0]))[0]).all()


def test_a_causal_ring_gets_cudnn(stand_in):
    qkv, ids = operands(1, 32, 32), np.arange(32, dtype=np.int32)[None] // 3 % 3
    specs = (*[P(None, "d")] * 3, P())
    run = ap.parallelize(
        gradients_of(by_ids), make_mesh(d=4), specs, rules=keys_stay_split_over(("d",))
    )
    assert all("in a ring" in kernel for kernel in run.plan(*qkv, ids).kernels.values())
    check(run, qkv, [ids], same_id(ids))


def lowered(ids, dim=64):
    arguments = *operands(2, 48, 48, dim), *[np.zeros((2, 48), np.int32)] * ids
    traced = jax.jit(gradients_of(by_ids)).trace(*arguments)
    return traced.lower(lowering_platforms=("cuda",)).as_text()


def calls(text):
    """How many there are of cuDNN forward, cuDNN backward, and Triton."""
    return [text.count(f"{name}(") for name in ("fmhaSoftmax", "SoftmaxBackward", "gpu.triton")]


def test_dense_attention_lowers_to_cudnn_alone(gpu):
    assert calls(lowered(ids=False, dim=256)) == [1, 1, 0]


def test_segments_need_no_triton(gpu, monkeypatch):
    monkeypatch.delattr(ops.attention, "triton", raising=False)
    monkeypatch.setitem(sys.modules, "autopar.ops.attention.triton", None)
    with jax.numpy_dtype_promotion("strict"), jax.enable_x64():
        text = lowered(ids=True)
    assert calls(text) == [1, 1, 0] and text.count("max_seg_per_batch\\22: 2") == 2


@needs_triton
def test_without_cudnn_triton_runs_and_says_why(gpu, monkeypatch):
    monkeypatch.delattr(f"{JAX_CUDNN}.check_cudnn_version")
    with pytest.warns(ap.AutoparWarning, match="the pallas kernel.*cannot lower the cudnn kernel"):
        assert calls(lowered(ids=True)) == [0, 0, 3]


@needs_triton
def test_without_the_packed_form_segments_go_one_at_a_time(gpu, monkeypatch):
    monkeypatch.setattr(cudnn, "packed_form", lambda: {}["cudnn_dot_product_attention"])
    with pytest.warns(ap.AutoparWarning, match="one segment at a time.*KeyError"):
        text = lowered(ids=True)
    assert calls(text) == [1, 1, 3] and text.count("max_seg_per_batch\\22: 1") == 2


@pytest.mark.parametrize(
    ("kind", "kernel"),
    [
        pytest.param(
            "NVIDIA H100", "cudnn (pallas for rows of over 8 segments)", marks=needs_triton
        ),
        pytest.param("NVIDIA A100", "pallas (cudnn on a live GPU)", marks=needs_triton),
        ("Tesla T4", "blockwise (the GPU kernels need compute capability 8.0)"),
    ],
)
def test_the_kernel_follows_the_meshs_device_and_not_the_one_at_hand(gpu, kind, kernel):
    mesh = AbstractMesh((2,), ("d",), abstract_device=AbstractDevice(kind, None, "gpu"))
    step = ap.parallelize(by_ids, mesh, P("d"), hardware="h100")
    arguments = *operands(2, 48, 48, 64), np.zeros((2, 48), np.int32)
    assert list(step.plan(*arguments).kernels.values()) == [kernel]
    warns = pytest.warns(ap.AutoparWarning) if "T4" in kind else contextlib.nullcontext()
    with warns:
        text = step.lower(*arguments).as_text()
    assert calls(text) == [kernel.startswith("cudnn"), 0, "pallas" in kernel]
