"""Attention over a split sequence or split heads, end to end."""

import functools

import jax
import numpy as np
import pytest
from jax.sharding import AbstractMesh
from jax.sharding import PartitionSpec as P

import autopar as ap
from tests.rules.running import sent, with_gradient
from tests.support import floats, held_bytes, make_mesh

TOKENS, HEADS = P(None, "d"), P(None, None, "d")
causal = functools.partial(ap.ops.flash_attention, causal=True)


def test_a_ring_of_packed_causal_sequences_forward_and_backward():
    bounds = np.array([0, 9, 9, 40, 61], np.int32)

    def packed(q, k, v):
        return ap.ops.flash_attn_unpadded(q, k, v, bounds, bounds, causal=True)

    q, k, v = floats(1, 64, 3, 8), floats(1, 64, 1, 8), floats(1, 64, 1, 8, seed=1)
    chunk = k.nbytes // 8
    total = sent(with_gradient(packed), (q, k, v), (TOKENS,) * 3, TOKENS)
    assert total <= chunk * (2 * 7 + 2 * 7 + 2 * 8)  # K and V go round twice, their gradients once


@pytest.mark.parametrize("ids", [None, np.arange(64)[None] // 5 % 3], ids=["dense", "scattered"])
def test_a_causal_ring_forward_and_backward(ids):
    q, k, v = floats(1, 64, 3, 8), floats(1, 64, 1, 8), floats(1, 64, 1, 8, seed=1)
    attend = with_gradient(lambda q, k, v: causal(q, k, v, segment_ids=ids))
    assert sent(attend, (q, k, v), (TOKENS,) * 3, TOKENS) <= k.nbytes // 8 * (4 * 7 + 2 * 8)


def test_many_heads_swap_the_sequence_for_heads():
    x = jax.ShapeDtypeStruct((1, 64, 8, 8), np.float32)
    step = ap.parallelize(
        causal, AbstractMesh((8,), ("d",)), TOKENS, None, TOKENS, strategy="propagate"
    )
    assert [c.kind for c in step.plan(x, x, x).collectives] == ["all-to-all"] * 4


def test_more_devices_than_kv_heads():
    q, k, v = floats(1, 8, 16, 4), floats(1, 8, 2, 4), floats(1, 8, 2, 4, seed=1)
    assert sent(causal, (q, k, v), (HEADS, P(), P()), HEADS) == 0


@pytest.mark.parametrize(
    "fn",
    [causal, jax.grad(lambda *qkv: causal(*qkv).sum(), (0, 1, 2))],
    ids=["forward", "backward"],
)
def test_memory_falls_with_the_size_of_the_ring(fn):
    x = jax.ShapeDtypeStruct((1, 2**13, 1, 64), np.float32)

    def held(n):
        step = ap.parallelize(fn, make_mesh(d=n), TOKENS, None, TOKENS, memory_limit="min")
        assert {c.kind for c in step.plan(x, x, x).collectives} == {"collective-permute"}
        return held_bytes(step.lower(x, x, x))

    assert held(8) < 0.35 * held(2)
