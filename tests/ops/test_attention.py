"""The two attention functions on CPU, against dense attention."""

from functools import partial

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from jax.sharding import AxisType, NamedSharding
from jax.sharding import PartitionSpec as P

from autopar import AutoparError, ops
from autopar.ops.attention import forward, mask_of
from tests.ops import reference
from tests.ops.reference import assert_close, normal, quick_jit, with_gradients
from tests.support import sent_bytes


def operands(batch, tq, tk, dtype=np.float32):
    shapes = (*batch, tq, 6, 4), (*batch, tk, 2, 4), (*batch, tk, 2, 4)
    return [normal(*shape, seed=seed, dtype=dtype) for seed, shape in enumerate(shapes)]


def check(f, qkv, seen, scale=None, tolerance=2e-5):
    got = quick_jit(partial(with_gradients, f))(*qkv)
    want = reference.attention_with_gradients(*qkv, seen, scale)
    assert_close(got, want, tolerance)


@pytest.mark.parametrize(("tq", "tk"), [(1, 300), (301, 7)])
def test_causal_attention_is_aligned_at_the_end(tq, tk):
    f = partial(ops.flash_attention, causal=True, scale=-0.7)
    check(f, operands([1], tq, tk), np.tri(tq, tk, tk - tq, dtype=bool), scale=-0.7)


def test_segments_may_be_scattered_and_negative_and_the_operands_bfloat16():
    ids = np.stack([np.arange(530) // 100 % 3 - 1, -(np.arange(530) // 177)])
    f, seen = partial(ops.flash_attention, segment_ids=ids), ids[:, :, None] == ids[:, None]
    check(f, operands([2], 530, 530, jnp.bfloat16), seen, tolerance=2e-2)


@pytest.mark.parametrize(("batch", "segments", "causal"), [((2, 2), 5, True), ((), 200, False)])
def test_random_packings(batch, segments, causal):
    rng = np.random.default_rng(segments)
    cu_q, cu_k = (np.sort(rng.integers(0, n, (*batch, segments + 1))) for n in (300, 520))
    f = partial(ops.flash_attn_unpadded, cu_seqlens_q=cu_q, cu_seqlens_k=cu_k, causal=causal)
    check(f, operands(batch, 300, 520), reference.packed_mask(cu_q, cu_k, 300, 520, causal))


def test_stock_jit_splits_the_batch_and_the_heads_without_gathering():
    qkv, cu = operands([2], 300, 300), np.array([[0, 150, 300], [0, 10, 290]])
    mesh = jax.make_mesh((2, 2), ("x", "y"), (AxisType.Auto,) * 2)
    placed = jax.device_put(qkv, NamedSharding(mesh, P("x", None, "y")))
    f = partial(with_gradients, lambda *qkv: ops.flash_attn_unpadded(*qkv, cu, cu))
    compiled = quick_jit(f).lower(*placed).compile()
    assert sent_bytes(compiled) < qkv[1].nbytes / 1000
    seen = reference.packed_mask(cu, cu, 300, 300, False)
    assert_close(compiled(*placed), reference.attention_with_gradients(*qkv, seen))


def test_operands_that_are_shared_by_vmap_or_shard_map_get_summed_gradients():
    q, k, v = operands([2], 5, 5)
    mesh = jax.make_mesh((2,), ("x",), (AxisType.Auto,))
    mapped = jax.vmap(ops.flash_attention, (0, None, None))
    split = jax.shard_map(mapped, mesh=mesh, in_specs=(P("x"), P(), P()), out_specs=P("x"))
    dense = jax.vmap(partial(reference.attention, seen=np.ones((5, 5), bool)), (0, None, None))
    got, want = (quick_jit(partial(with_gradients, f))(q, k[0], v[0]) for f in (split, dense))
    assert_close(got, want)


def test_float64():
    with jax.enable_x64():
        cu, qkv = np.array([0, 200, 290]), operands([], 300, 300, np.float64)
        f = partial(ops.flash_attn_unpadded, cu_seqlens_q=cu, cu_seqlens_k=cu)
        check(f, qkv, reference.packed_mask(cu, cu, 300, 300, False))


def test_a_gradient_through_the_log_sum_exp_is_refused():
    def loss(q):
        mask = mask_of("flash_attention", (), (1,), 3, 3)
        return forward(q, q, q, mask, scale=1.0, causal=False)[1].sum()

    with pytest.raises(AutoparError, match="no derivative through its log-sum-exp"):
        jax.eval_shape(jax.grad(loss), normal(1, 3, 2, 4))


def test_large_scores_do_not_overflow():
    q, k, v = operands([1], 3, 300)
    want, *_ = reference.attention_with_gradients(q * 1e4, k, v, np.ones((3, 300), bool))
    assert_close(ops.flash_attention(q * 1e4, k, v), want)


@pytest.mark.parametrize(("batch", "tq", "tk"), [(0, 3, 3), (1, 0, 3), (1, 3, 0)])
def test_empty_operands_give_zeros(batch, tq, tk):
    qkv = operands([batch], tq, tk)
    got = jax.jit(partial(with_gradients, ops.flash_attention))(*qkv)
    assert_close(got, [np.zeros_like(x) for x in (qkv[0], *qkv)])


def test_memory_is_linear_in_tokens():
    def loss(q, k, v, cu):
        return ops.flash_attn_unpadded(q, k, v, cu, cu, causal=True).sum()

    def temporaries(tokens):
        x, cu = jax.ShapeDtypeStruct((tokens, 4, 64), "float32"), np.array([0, tokens])
        step = quick_jit(jax.value_and_grad(loss, (0, 1, 2))).lower(x, x, x, cu).compile()
        return step.memory_analysis().temp_size_in_bytes

    short, long = temporaries(16_384), temporaries(4 * 16_384)
    assert short < 512 * 2**20
    assert long < 4.2 * short


def test_one_block_needs_no_loop():
    def loss(*qkv):
        return ops.flash_attn_unpadded(*qkv, [0, 9, 64], [0, 9, 64]).sum()

    def loops(length):
        text = jax.jit(jax.grad(loss)).lower(*operands([2], length, length)).as_text()
        return text.count("stablehlo.while")

    assert loops(64) == 0 < loops(2048)
