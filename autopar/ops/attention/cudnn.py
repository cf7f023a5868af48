"""cuDNN's attention, for NVIDIA GPUs.

cuDNN takes a fixed number of contiguous segments in each batch row: several in its packed form,
which needs Hopper, and else one. So segments are taken in rounds, as many as the data needs. A
round gathers its segments' tokens to the front of each row in their own order, which keeps
causality. What cuDNN writes behind them is undefined, and is never read.
"""

from collections.abc import Callable, Sequence
from functools import partial
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
from jax import Array, lax

from autopar.compat import CUDNN_PACKS_GROUPED_HEADS
from autopar.ops.attention import residuals
from autopar.ops.attention.call import Call
from autopar.ops.attention.mask import NO_KEY, Mask


def packed_form() -> tuple[Callable[..., Array], Any]:
    """The function behind JAX's own attention, and its kinds of mask. Only it takes offsets.

    JAX gives it no public name, so any release may make this raise.
    """
    names = jax.nn.dot_product_attention.__globals__
    return names["cudnn_dot_product_attention"], names["MaskType"]


def most_packed(call: Call) -> int:
    """How many segments to take in a round. cuDNN's workspace is as for that many whole rows."""
    if call.plain or call.batch * max(call.tq, call.tk) * call.heads * call.dim >= 2**31:
        return 1  # Offsets count elements, in int32.
    return max(1, min(call.bounds - 1, 4)) if call.bounds else 2


def scratch(call: Call) -> int:
    """Bytes of the gathered copies and of cuDNN's workspace, with K/V counted for every head."""
    rows, token = call.batch * call.heads, call.dim * call.dtype.itemsize
    q, kv, lse = rows * call.tq * token, 2 * rows * call.tk * token, rows * call.tq * 4
    if not call.gradient:
        return most_packed(call) * lse + (0 if call.plain else 2 * q + kv)
    # dq is summed in float32, and dk and dv are made for each query head and then added.
    workspace = (call.dim + 2) * lse + kv * (call.heads > call.kv_heads)
    return most_packed(call) * workspace + (0 if call.plain else 4 * q + 2 * kv)


def dense_forward(q: Array, k: Array, v: Array, _: Mask, **params: Any) -> tuple[Array, Array]:
    """`(out, lse)` with no mask but causality, which cuDNN aligns at the start."""
    batch, tokens, heads, _dim = q.shape
    out, lse = residuals.forward(_unpacked(**params), (q, k, v), (batch, heads, tokens))
    return out, lse.swapaxes(1, 2)


def dense_backward(q: Array, k: Array, v: Array, _: Mask, *saved: Array, **params: Any) -> Any:
    out, lse, dout = saved
    return residuals.backward(_unpacked(**params), (q, k, v), out, lse.swapaxes(1, 2), dout)


def forward(
    q: Array, k: Array, v: Array, mask: Mask, *, packed: int, **params: Any
) -> tuple[Array, Array]:
    """`(out, lse)`, taking `packed` segments in a round. If causal, `mask` must be `aligned`."""
    (batch, tokens, heads, _), (k, v) = q.shape, _with_heads_for(q, k, v, packed)

    def one(queries: _Side, keys: _Side, results: Any) -> Any:
        qkv = queries.gather(q), keys.gather(k), keys.gather(v)
        attend = _attend(queries, keys, **params)
        out, lse = residuals.forward(attend, qkv, (batch * packed, heads, tokens))
        lse = lse[jnp.take_along_axis(queries.lse_rows(), queries.slot, 1), :, queries.rank]
        return queries.put(results[0], out), jnp.where(queries.inside[..., None], lse, results[1])

    nothing = jnp.zeros_like(q), jnp.full(q.shape[:-1], -jnp.inf, jnp.float32)
    out, lse = _in_rounds(one, mask, packed, nothing)
    return out, lse


def backward(
    q: Array, k: Array, v: Array, mask: Mask, *saved: Array, packed: int, **params: Any
) -> Any:
    """`(dq, dk, dv)`, given `out`, `lse` and `dout`."""
    shape, (k, v) = k.shape, _with_heads_for(q, k, v, packed)

    def one(queries: _Side, keys: _Side, grads: Any) -> Any:
        qkv = queries.gather(q), keys.gather(k), keys.gather(v)
        out, lse, dout = map(queries.gather, saved)
        attend = _attend(queries, keys, **params)
        found = residuals.backward(attend, qkv, out, queries.by_segment(lse), dout)
        return tuple(map(_Side.put, (queries, keys, keys), grads, found))

    dq, *dkv = _in_rounds(one, mask, packed, tuple(map(jnp.zeros_like, (q, k, v))))
    return dq, *(x.reshape(*shape[:3], -1, shape[3]).sum(3) for x in dkv)


def segment_count(mask: Mask) -> Array:
    """The most segments in any row."""
    return _shared_ids(mask)[1].max()


def aligned(mask: Mask) -> Array:
    """Whether queries and keys are packed alike, so that a segment's two ends give one diagonal."""
    return (jnp.maximum(mask.q_segment, NO_KEY) == mask.k_segment).all()


class _Side(NamedTuple):
    """Where a round puts the queries, or the keys. The segments of a row fill its first slots."""

    lengths: Array  # [batch, slots]; 0 for a slot that is not used
    starts: Array
    inside: Array  # [batch, tokens]: whether the token is in this round,
    slot: Array  # in which segment,
    rank: Array  # and after how many of that segment's tokens

    def places(self) -> Array:
        return jnp.take_along_axis(self.starts, self.slot, 1) + self.rank

    def gather(self, x: Array) -> Array:
        return _take(x, jnp.argsort(jnp.where(self.inside, self.places(), x.shape[1])))

    def put(self, whole: Array, gathered: Array) -> Array:
        return jnp.where(self.inside[..., None, None], _take(gathered, self.places()), whole)

    def lse_rows(self) -> Array:
        """Each slot's row of cuDNN's log-sum-exp. The packed form puts the unused slots last."""
        used = (self.lengths > 0).ravel() | (self.lengths.shape[1] == 1)
        return jnp.argsort(jnp.argsort(~used)).reshape(self.lengths.shape)

    def by_segment(self, lse: Array) -> Array:
        """A gathered `[batch, tokens, heads]` as cuDNN has it: `[segments, heads, tokens]`."""
        batch, tokens, heads = lse.shape
        rank = jnp.arange(tokens, dtype=jnp.int32)[None, None]
        rows = _take(lse, (self.starts[..., None] + rank).reshape(batch, -1))
        real = (rank < self.lengths[..., None]).reshape(batch, -1, 1)
        rows = jnp.where(real, rows, 0).reshape(-1, tokens, heads)
        return rows[jnp.argsort(self.lse_rows().ravel())].swapaxes(1, 2)


def _with_heads_for(q: Array, k: Array, v: Array, packed: int) -> list[Array]:
    if packed == 1 or CUDNN_PACKS_GROUPED_HEADS:
        return [k, v]
    return [jnp.repeat(x, q.shape[2] // x.shape[2], 2) for x in (k, v)]


def _take(x: Array, tokens: Array) -> Array:
    return jax.vmap(partial(jnp.take, axis=0, mode="clip"))(x, tokens)


def _side(segment: Array, ids: Array, used: Array) -> _Side:
    member = (segment[:, None] == ids[..., None]) & used[..., None]
    counts = jnp.cumsum(member, -1, jnp.int32)
    lengths, rank = counts[..., -1], jnp.where(member, counts - 1, 0).max(1)
    starts = jnp.cumsum(lengths, 1, jnp.int32) - lengths
    return _Side(lengths, starts, member.any(1), member.argmax(1), rank)


def _shared_ids(mask: Mask) -> tuple[Array, Array]:
    """For each row, the segments that have both queries and keys, then filler; and their number."""
    ids, keys = jnp.sort(mask.q_segment), jnp.sort(mask.k_segment)
    nearest = jax.vmap(partial(jnp.searchsorted, method="scan_unrolled"))(keys, ids)
    first = (ids != jnp.roll(ids, 1, 1)).at[:, 0].set(True) & (_take(keys, nearest) == ids)
    return _take(ids, jnp.argsort(~first)), first.sum(1, dtype=jnp.int32)


def _in_rounds(one: Callable[..., Any], mask: Mask, packed: int, start: Sequence[Array]) -> Any:
    ids, counts = _shared_ids(mask)

    def body(n: Array, results: Any) -> Any:
        wanted = n * packed + jnp.arange(packed, dtype=jnp.int32)
        these, used = jnp.take(ids, wanted, 1, mode="clip"), wanted[None] < counts[:, None]
        return one(_side(mask.q_segment, these, used), _side(mask.k_segment, these, used), results)

    return lax.fori_loop(0, -(-counts.max() // packed), body, start)


def _unpacked(*, scale: float, causal: bool, **lengths: Array) -> residuals.Attend:
    attend: Any = jax.nn.dot_product_attention
    return partial(attend, scale=scale, is_causal=causal, implementation="cudnn", **lengths)


def _attend(queries: _Side, keys: _Side, *, scale: float, causal: bool) -> residuals.Attend:
    if queries.lengths.shape[1] == 1:  # A row with no segment left gets a token, to be ignored.
        tq, tk = (jnp.maximum(side.lengths[:, 0], 1) for side in (queries, keys))
        return _unpacked(scale=scale, causal=causal, query_seq_lengths=tq, key_value_seq_lengths=tk)
    function, kinds = packed_form()
    layout = {}
    for name, side in (("q", queries), ("kv", keys)):  # -1 marks what is not used
        lengths, starts = (jnp.where(side.lengths > 0, x, -1) for x in side[:2])
        layout[f"{name}_seqlen"] = lengths
        layout[f"{name}_offsets"] = jnp.pad(starts, ((0, 0), (0, 1)), constant_values=-1)
    kind = kinds.PADDING_CAUSAL if causal else kinds.PADDING
    return partial(function, scale=scale, mask_type=kind, **layout)
