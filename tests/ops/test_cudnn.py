"""cuDNN cannot run here. These tests run JAX's own cuDNN code over a stand-in for the two kernels.

The stand-in takes what XLA's custom calls take, and leaves NaN wherever cuDNN promises nothing.
"""

import functools

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from jax.sharding import AbstractDevice, AbstractMesh
from jax.sharding import PartitionSpec as P

import autopar as ap
from autopar import compat, ops
from autopar.ops.attention import choice, cudnn, kernels
from autopar.ops.target import Target
from tests.fuzz.random_rings import keys_stay_split_over
from tests.ops import reference
from tests.ops.reference import assert_close, normal, quick_jit, with_gradients
from tests.support import make_mesh, needs_triton

pytestmark = pytest.mark.filterwarnings("ignore:The Pallas Triton backend is deprecated")

JAX_CUDNN = "jax._src.cudnn.fused_attention_stablehlo"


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


def scores_of(q, k, v, bias, tq, tk, q_offsets, k_offsets, *rest, scale, mask_type, **params):
    queries, keys = sequences(q, tq, q_offsets), sequences(k, tk, k_offsets)
    q, k, v = (
        read(q, *queries),
        *(read(x, *keys).repeat(q.shape[2] // x.shape[2], 2) for x in (k, v)),
    )
    seen = (queries[1][:, :, None] & keys[1][:, None])[:, None]
    if "CAUSAL" in mask_type.name:
        seen &= jnp.tri(*seen.shape[2:], dtype=bool)  # aligned at the start
    if length := params["sliding_window_length"]:
        seen &= ~jnp.tri(*seen.shape[2:], -length, dtype=bool)
    scores = jnp.einsum("bqhd,bkhd->bhqk", q, k) * scale + (bias if bias.size else 0)
    scores = jnp.where(seen, scores, -jnp.inf)
    return scores, (q, k, v), queries, keys


def forward_stand_in(*operands, **params):
    scores, (_, _, v), queries, _ = scores_of(*operands, **params)
    out = jnp.einsum("bhqk,bkhd->bqhd", jax.nn.softmax(scores), v)
    lse = jnp.where(queries[1][:, None], jax.nn.logsumexp(scores, -1), jnp.nan)
    like = jax.ShapeDtypeStruct((*operands[0].shape[:3], v.shape[3]), operands[0].dtype)
    return written(like, out, *queries), lse


def backward_stand_in(*operands, **params):
    scores, (q, k, v), queries, keys = scores_of(*operands, **params)
    lse, (out, dout) = operands[10], (read(x, *queries) for x in operands[11:13])
    weights = jnp.exp(scores - lse[..., None])
    dscores = jnp.einsum("bqhd,bkhd->bhqk", dout, v) - (out * dout).sum(-1).mT[..., None]
    shared = [dim for dim, size in enumerate(operands[3].shape) if size == 1]
    dbias = [(dscores * weights).sum(shared, keepdims=True).astype(operands[3].dtype)]
    dscores *= weights * params["scale"]
    dk, dv = (
        jnp.einsum("bhqk,bqhd->bkhd", *pair)
        .reshape(*k.shape[:2], -1, k.shape[2] // operands[1].shape[2], pair[1].shape[3])
        .sum(3)
        for pair in ((dscores, q), (weights, dout))
    )
    dq = written(operands[0], jnp.einsum("bhqk,bkhd->bqhd", dscores, k), *queries)
    dkv = written(operands[1], dk, *keys), written(operands[2], dv, *keys)
    return dq, *dkv, *dbias * params["variadic_args"][1]


@pytest.fixture
def untried(monkeypatch):
    monkeypatch.setattr(choice, "_failure", functools.cache(choice._failure.__wrapped__))


@pytest.fixture
def stand_in(monkeypatch):
    """Programs for the CPU get a Hopper's choice of kernel."""
    made = []

    def bind(name, kernel, *operands, **params):
        made.append(name)
        return kernel(*operands, **params)

    for name, kernel in (("fwd", forward_stand_in), ("bwd", backward_stand_in)):
        primitive = f"{JAX_CUDNN}._dot_product_attention_{name}_p"
        monkeypatch.setattr(f"{primitive}.bind", functools.partial(bind, name, kernel))
    monkeypatch.setattr(kernels, "lowered_for", lambda *_: Target("cuda"))
    monkeypatch.setattr(choice, "_failure", lambda *_: None)
    yield
    assert {*made} == {"fwd", "bwd"}


def operands(batch, tq, tk, dim=8):
    shapes = (batch, tq, 4, dim), (batch, tk, 2, dim), (batch, tk, 2, dim)
    return [normal(*shape, seed=seed, dtype=np.float16) for seed, shape in enumerate(shapes)]


def gradients_of(attend):
    return lambda q, k, v, *mask: with_gradients(lambda *qkv: attend(*qkv, *mask), q, k, v)


def by_ids(q, k, v, ids=None, **options):
    return ops.flash_attention(q, k, v, segment_ids=ids, causal=True, **options)


def check(run, qkv, mask, seen):
    assert_close(run(*qkv, *mask), reference.attention_with_gradients(*qkv, seen), 5e-3)


def same_id(ids):
    return (ids[:, :, None] == ids[:, None]) & np.tri(ids.shape[1], dtype=bool)


def scattered(counts, tokens=24):
    names, rng = np.array([2**31 - 1, -7, 0, 5, 9, 1, 2, 3, 4], np.int32), np.random.default_rng(0)
    return np.stack([rng.permutation(names[np.arange(tokens) % count]) for count in counts])


def test_any_number_of_segments_anywhere_in_a_row(stand_in, monkeypatch):
    monkeypatch.setattr(cudnn, "SLOTS", 4)
    run, qkv = quick_jit(gradients_of(by_ids)), operands(3, 24, 24)
    for ids in map(scattered, ([1, 1, 1], [2, 1, 4], [3, 9, 1])):
        check(run, qkv, [ids], same_id(ids))


def test_a_row_with_more_segments_than_promised_is_nan(stand_in):
    run, qkv = (
        quick_jit(gradients_of(functools.partial(by_ids, max_segments=3))),
        operands(2, 24, 24),
    )
    check(run, qkv, [scattered([3, 2])], same_id(scattered([3, 2])))
    for x in jax.tree.leaves(run(*qkv, scattered([3, 4]))):
        assert np.isfinite(x[0]).all() and np.isnan(x[1]).all()


@pytest.mark.parametrize("causal", [False, True])
def test_packed_sequences_with_empty_segments_and_padding(stand_in, causal):
    cu_q = np.array([[2, 5, 5, 9, 10, 14, 18], [0, 0, 0, 0, 0, 0, 0], [0, 20, 20, 20, 20, 20, 20]])
    cu_k = np.array([[0, 0, 4, 7, 12, 13, 22], [0, 9, 9, 9, 9, 9, 9], [3, 21, 21, 21, 22, 22, 22]])
    seen = reference.packed_mask(cu_q, cu_k, 20, 22, causal)
    run = quick_jit(gradients_of(functools.partial(ops.flash_attn_unpadded, causal=causal)))
    check(run, operands(3, 20, 22), [cu_q, cu_k], seen)


def test_more_segments_than_tokens(stand_in):
    cu = np.array([[0, 0, 0, 0, 0, 1, 1, 1, 3]])
    run = quick_jit(gradients_of(ops.flash_attn_unpadded))
    check(run, operands(1, 4, 4), [cu, cu], reference.packed_mask(cu, cu, 4, 4, False))


@pytest.mark.parametrize(("tq", "tk"), [(6, 6), (5, 5), (4, 9), (9, 4)])
def test_causal_rows_are_aligned_at_their_ends(stand_in, tq, tk):
    seen = np.tri(tq, tk, tk - tq, dtype=bool)
    check(quick_jit(gradients_of(by_ids)), operands(2, tq, tk), [], seen)


@pytest.mark.parametrize(
    ("tq", "tk", "v_dim", "options"),
    [
        (12, 12, 16, {"window": (3, 0)}),
        pytest.param(11, 11, 8, {"window": (3, 0)}, marks=pytest.mark.slow),
        pytest.param(
            6, 12, 8, {"mask": reference.random_mask(2, 1, 1, 12)}, marks=pytest.mark.slow
        ),
        (12, 12, 8, {"mask": reference.left_padding([12, 5], 12, -1) == 0}),
    ],
    ids=["window and wider v", "odd window", "key padding", "mask"],
)
def test_cudnns_own_options(stand_in, monkeypatch, tq, tk, v_dim, options):
    monkeypatch.setattr(compat, "CUDNN_SKIPS_MASK_GRADIENT", True)
    qkv = *operands(2, tq, tk)[:2], operands(2, tq, tk, v_dim)[2]
    arrays = *(x.astype(jnp.bfloat16) for x in qkv), None, normal(4)
    forced = functools.partial(ops.flash_attention, kernel="cudnn")
    got, want = (
        quick_jit(reference.on_arrays(f, **options))(*arrays)
        for f in (forced, reference.dense_attention)
    )
    assert_close(got, want, 4e-2)


@pytest.mark.slow
def test_a_causal_ring_gets_cudnn(stand_in):
    qkv, ids = operands(1, 32, 32), np.arange(32, dtype=np.int32)[None] // 3 % 3
    specs = (*[P(None, "d")] * 3, P())
    run = ap.parallelize(
        gradients_of(by_ids), make_mesh(d=4), specs, rules=keys_stay_split_over(("d",))
    )
    assert all("in a ring" in kernel for kernel in run.plan(*qkv, ids).kernels.values())
    check(run, qkv, [ids], same_id(ids))


def jax_attention(implementation, q, k, v, bias=None, lengths=None):
    def attend(q, k, v, bias):
        options = {"is_causal": True, "key_value_seq_lengths": lengths}
        return jax.nn.dot_product_attention(q, k, v, bias, **options, implementation=implementation)

    return with_gradients(attend, q, k, v, bias)


@pytest.mark.parametrize(
    ("more", "spec"),
    [
        ((), P(None, ("data", "model"))),
        ((normal(1, 4, 16, 16, dtype=np.float16), np.int32([16, 9])), P("data", None, "model")),
    ],
    ids=["as-flash-attention", "bias-and-lengths"],
)
def test_jaxs_own_call_of_cudnn_is_split(stand_in, more, spec):
    qkv, specs = operands(2, 16, 16), (spec,) * 3 + (None,) * len(more)
    attend = functools.partial(jax_attention, "cudnn")
    run = ap.parallelize(attend, make_mesh(data=2, model=2), specs, strategy="propagate")
    with compat.cudnn_assumes(9):
        plan, got = run.plan(*qkv, *more), run(*qkv, *more)
    assert not plan.fallbacks and len(plan.kernels) == 2
    assert "repeated work" not in plan.summary()["time_by_kind"]
    want = jax_attention("xla", *map(np.float32, (*qkv, *more[:1])), *more[1:])
    # Behind the lengths, the stand-in leaves the keys' gradients undefined.
    assert_close(jax.tree.map(lambda x: np.nan_to_num(np.float32(x)), got), want, 1e-2)


def lowered(attend, *masks, dim=64):
    traced = jax.jit(gradients_of(attend)).trace(*operands(2, 600, 600, dim), *masks)
    return traced.lower(lowering_platforms=("cuda",)).as_text()


def calls(text):
    """How many there are of cuDNN forward, cuDNN backward, and Triton."""
    return [text.count(f"{name}(") for name in ("fmhaSoftmax", "SoftmaxBackward", "gpu.triton")]


IDS = np.zeros((2, 600), np.int32)


def test_dense_attention_lowers_to_cudnn_alone():
    assert calls(lowered(by_ids, dim=256)) == [1, 1, 0]


@pytest.mark.parametrize(
    ("attend", "masks", "slots", "loops"),
    [
        (by_ids, [IDS], cudnn.SLOTS, True),
        (functools.partial(by_ids, max_segments=50), [IDS], 50, False),
        (ops.flash_attn_unpadded, [IDS[:, :257]] * 2, 256, False),
    ],
)
def test_one_call_takes_all_segments(attend, masks, slots, loops):
    with jax.numpy_dtype_promotion("strict"), jax.enable_x64():
        text = lowered(attend, *masks)
    assert calls(text) == [1, 1, 0] and text.count(f"max_seg_per_batch\\22: {slots},") == 2
    assert ("stablehlo.while" in text) == loops


@needs_triton
def test_without_the_packed_form_the_next_kernel_runs_and_says_why(monkeypatch, untried):
    monkeypatch.delitem(jax.nn.dot_product_attention.__globals__, "MaskType")
    with pytest.warns(ap.AutoparWarning, match="the pallas kernel.*cudnn kernel fails.*KeyError"):
        assert calls(lowered(by_ids, IDS)) == [0, 0, 3]


def test_kernels_outlive_the_private_name_that_hides_a_mesh(monkeypatch, untried):
    monkeypatch.delattr("jax._src.sharding_impls._internal_use_concrete_mesh", raising=False)
    with compat.no_mesh_is_set():
        assert calls(lowered(by_ids)) == [1, 1, 0]


@needs_triton
def test_a_kernel_can_be_forced(monkeypatch):
    assert calls(lowered(functools.partial(by_ids, kernel="pallas"))) == [0, 0, 3]
    monkeypatch.setenv("AUTOPAR_ATTENTION_KERNEL", "blockwise")
    assert calls(lowered(by_ids)) == [0, 0, 0]


def test_a_forced_kernel_that_cannot_run_is_an_error():
    forced = functools.partial(by_ids, kernel="cudnn")
    with pytest.raises(ap.AutoparError, match=r"cudnn kernel that was asked for: .*not 12"):
        lowered(forced, dim=12)
    with pytest.raises(ap.AutoparError, match="cpu has no cudnn kernel"):
        forced(*operands(1, 8, 8))
    with pytest.raises(ap.AutoparError, match=r"kernel must be one of blockwise, cudnn.*'flash'"):
        by_ids(*operands(1, 8, 8), kernel="flash")


@pytest.mark.parametrize(
    ("kind", "hardware", "kernel"),
    [
        ("NVIDIA H100", "a100", "cudnn"),
        pytest.param("NVIDIA A100", "h100", "pallas", marks=needs_triton),
        pytest.param(None, "a100", "pallas", marks=needs_triton),
        ("Tesla T4", "h100", "blockwise (the GPU kernels need compute capability 8.0)"),
    ],
)
@pytest.mark.filterwarnings("ignore:.*need compute capability")
def test_the_kernel_follows_the_meshs_device_or_else_the_hardware(kind, hardware, kernel):
    mesh = AbstractMesh((2,), ("d",), abstract_device=kind and AbstractDevice(kind, None, "gpu"))
    step = ap.parallelize(by_ids, mesh, P("d"), hardware=hardware)
    arguments = *operands(2, 600, 600, 64), IDS
    assert list(step.plan(*arguments).kernels.values()) == [kernel]
    assert calls(step.lower(*arguments).as_text()) == [kernel == "cudnn", 0, kernel == "pallas"]


@pytest.mark.parametrize(("hardware", "takes_gradient"), [("h100", True), ("b200", False)])
def test_blackwell_gets_cudnn_for_wide_heads_only_forward(hardware, takes_gradient):
    step = ap.parallelize(gradients_of(by_ids), AbstractMesh((2,), ("d",)), hardware=hardware)
    forward, backward = step.plan(*operands(2, 600, 600, 192)).kernels.values()
    assert forward == "cudnn" and (backward == "cudnn") == takes_gradient


def test_the_forecast_prices_blockwise_and_a_finding_says_why_it_runs():
    def planned(dim):
        x = jax.ShapeDtypeStruct((2, 2**17, 8, dim), jnp.bfloat16)
        grad = jax.grad(lambda q: by_ids(q, q, q).sum())
        return ap.parallelize(grad, AbstractMesh((2,), ("d",)), hardware="h100").plan(x)

    fused, blockwise = planned(256), planned(264)
    assert not fused.findings and blockwise.step_seconds > 5 * fused.step_seconds
    (finding,) = blockwise.findings
    assert "runs blockwise (cudnn takes head dims" in finding.text
    assert finding.seconds > 0.8 * blockwise.step_seconds
