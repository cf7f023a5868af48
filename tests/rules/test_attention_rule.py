"""Attention over a split sequence or split heads, end to end."""

import collections
import functools

import jax
import numpy as np
import pytest
from jax.sharding import AbstractMesh
from jax.sharding import PartitionSpec as P

import autopar as ap
from autopar.cost.machine import Machine
from autopar.exchange.transfer import Transfer
from autopar.ops.attention.mask import mask_of, visible
from autopar.ops.primitive import bind
from autopar.rules import attention
from tests.fuzz.random_rings import keys_stay_split_over
from tests.rules.running import assert_same, sent, with_gradient
from tests.support import floats, held_bytes, make_mesh

TOKENS, HEADS = P(None, "d"), P(None, None, "d")
RING = keys_stay_split_over(("d",))
causal = functools.partial(ap.ops.flash_attention, causal=True)


def swapped_bytes(q, k, ways):
    """Halves of blocks: 6 like q, 6 like K, and lse twice. XLA may merge some of them."""
    return (6 * q.nbytes + 6 * k.nbytes + 2 * q[..., 0].nbytes) / ways / 2


def test_a_ring_of_packed_causal_sequences_forward_and_backward():
    bounds = np.array([0, 9, 9, 40, 61], np.int32)

    def packed(q, k, v):
        return ap.ops.flash_attn_unpadded(q, k, v, bounds, bounds, causal=True)

    q, k, v = floats(1, 64, 3, 8), floats(1, 64, 1, 8), floats(1, 64, 1, 8, seed=1)
    chunk = k.nbytes // 8
    total = sent(with_gradient(packed), (q, k, v), (TOKENS,) * 3, TOKENS, rules=RING)
    # K and V go round twice, their gradients once
    assert total <= chunk * (2 * 7 + 2 * 7 + 2 * 8) + swapped_bytes(q, k, 8)


@pytest.mark.parametrize("ids", [None, np.arange(64)[None] // 5 % 3], ids=["dense", "scattered"])
def test_a_causal_ring_forward_and_backward(ids):
    q, k, v = floats(1, 64, 3, 8), floats(1, 64, 1, 8), floats(1, 64, 1, 8, seed=1)
    attend = with_gradient(lambda q, k, v: causal(q, k, v, segment_ids=ids))
    total = sent(attend, (q, k, v), (TOKENS,) * 3, TOKENS, rules=RING)
    assert total <= k.nbytes // 8 * (4 * 7 + 2 * 8) + swapped_bytes(q, k, 8)


def pairs_at_each_hop(monkeypatch, attend, args, specs, ways, ring):
    """For each device in turn, the pairs of a query and a key that each kernel call may see."""
    seen = collections.defaultdict(list)

    def note(device, count):
        seen[int(device)].append(int(count))

    def counting(primitive, q, k, v, *rest, causal, **params):
        mask = mask_of(primitive.name, rest[:3], q.shape[:1], q.shape[1], k.shape[1])
        jax.debug.callback(note, jax.lax.axis_index("d"), visible(mask, causal).sum())
        return bind(primitive, q, k, v, *rest, causal=causal, **params)

    monkeypatch.setattr(attention, "bind", counting)
    rules = keys_stay_split_over(ring)
    step = ap.parallelize(attend, make_mesh(d=ways), specs, strategy="propagate", rules=rules)
    assert_same(step(*args), jax.jit(attend)(*args))
    jax.effects_barrier()
    return np.array(list(seen.values()))


@pytest.mark.parametrize("ways", [3, 8])
def test_every_device_of_a_causal_ring_has_the_same_work_at_each_hop(monkeypatch, ways):
    qkv = [floats(1, 8 * ways, 1, 4, seed=seed) for seed in range(3)]
    pairs = pairs_at_each_hop(monkeypatch, with_gradient(causal), qkv, TOKENS, ways, ("d",))
    assert pairs.shape == (ways, 2 * (ways - 1)) and (pairs == 8 * 8 / 2).all()


def test_split_queries_against_whole_keys_share_the_work_too(monkeypatch):
    qkv = [floats(1, 32, 1, 4, seed=seed) for seed in range(3)]
    pairs = pairs_at_each_hop(monkeypatch, causal, qkv, (TOKENS, P(), P()), 4, ())
    assert pairs.tolist() == [[32 * 33 // 2 // 4]] * 4


def test_a_ring_without_a_mask_swaps_nothing():
    q, k, v = floats(1, 64, 3, 8), floats(1, 64, 1, 8), floats(1, 64, 1, 8, seed=1)
    assert sent(ap.ops.flash_attention, (q, k, v), (TOKENS,) * 3, TOKENS) == k.nbytes // 8 * 2 * 7


@pytest.mark.parametrize(("hardware", "ratio"), [("h100", 1), ("v5e", 4)])
def test_a_swap_between_the_ends_of_a_torus_shares_the_middle_links(hardware, ratio):
    machine = Machine(ap.Hardware.preset(hardware), AbstractMesh((16, 16), ("a", "b")))
    hop = Transfer("collective-permute", ("b",), 1)
    assert machine.rates(hop._replace(mirrored=True))[0] == ratio * machine.rates(hop)[0]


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
