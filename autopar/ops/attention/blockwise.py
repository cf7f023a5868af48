"""Flash attention in plain JAX: the CPU's kernel, and every other platform's fallback.

One loop visits the (query block, key block) pairs in which some query sees some key. A query
block is `[kv_heads, group * block, dim]`, so a K/V head meets its whole group in one matmul.
"""

import math
from collections.abc import Callable
from typing import Any

import jax
import jax.numpy as jnp
from jax import Array, lax

from autopar.ops.attention.call import OPEN, Call, Window, round_up
from autopar.ops.attention.mask import (
    Mask,
    finite,
    live_blocks,
    pad_mask,
    pad_pairs,
    pad_tokens,
    visible,
)
from autopar.ops.primitive import widened

BLOCK = 256

Arrays = tuple[Array, ...]
# (query side's inputs, key side's inputs, visibility, bias, query side's sums, key side's sums)
# -> those sums, and the gradient of the logits if there is one
Visit = Callable[[Arrays, Arrays, Array, Array | None, Arrays, Arrays], Any]


def forward(
    q: Array,
    k: Array,
    v: Array,
    mask: Mask,
    *,
    scale: float,
    softcap: float | None = None,
    **options: Any,
) -> tuple[Array, Array]:
    """`(out, lse)` for `[batch, tokens, heads, dim]`. `_sweep` has the options."""
    wide = widened(q.dtype)

    def visit(queries: Arrays, keys: Arrays, seen: Array, bias: Any, sums: Arrays, _: Any) -> Any:
        (q,), (k, v), (out, total, peak) = queries, keys, sums
        scores, _ = logits(_dot("hqd,hkd->hqk", q, k) * scale, softcap, bias)
        scores = jnp.where(seen, scores, -jnp.inf)
        new_peak = jnp.maximum(peak, scores.max(-1))
        shift = finite(new_peak)
        weights, decay = jnp.exp(scores - shift[..., None]), jnp.exp(peak - shift)
        out = out * decay[..., None] + _dot("hqk,hkd->hqd", weights, v)
        return (out, total * decay + weights.sum(-1), new_peak), (), None

    tq, kv_heads = q.shape[1], k.shape[2]
    queries, keys = (_to_blocks(q, kv_heads),), (_to_blocks(k, kv_heads), _to_blocks(v, kv_heads))
    rows = jnp.zeros(queries[0].shape[:-1], wide)
    start = (jnp.zeros((*rows.shape, v.shape[-1]), wide), rows, rows - jnp.inf)
    (out, total, peak), _, _ = _sweep(visit, queries, keys, mask, (start, ()), **options)
    out = (out / jnp.where(total == 0, 1, total)[..., None]).astype(q.dtype)
    if "bias" in options:
        lse = jnp.stack([peak, jnp.log(total)], -1)
    else:
        lse = (peak + jnp.log(total)).astype(jnp.float32)
    return _from_blocks(out, tq), _from_blocks(lse, tq)


def backward(
    q: Array,
    k: Array,
    v: Array,
    mask: Mask,
    out: Array,
    lse: Array,
    dout: Array,
    *,
    scale: float,
    softcap: float | None = None,
    **options: Any,
) -> Arrays:
    """`(dq, dk, dv)` and maybe the bias's gradient, recomputing each block's weights from `lse`."""
    wide = widened(q.dtype)

    def visit(queries: Arrays, keys: Arrays, seen: Array, bias: Any, *sums: Arrays) -> Any:
        (q, dout, lse, delta), (k, v), ((dq,), (dk, dv)) = queries, keys, sums
        scores, slope = logits(_dot("hqd,hkd->hqk", q, k) * scale, softcap, bias)
        if bias is not None:
            scores, lse = scores - finite(lse[..., :1]), finite(lse[..., 1])
        weights = jnp.where(seen, jnp.exp(scores - lse[..., None]), 0)
        dlogits = weights * (_dot("hqd,hkd->hqk", dout, v) - delta[..., None])
        dscores = dlogits * (slope * scale)
        dq += _dot("hqk,hkd->hqd", dscores, k)
        dk += _dot("hqk,hqd->hkd", dscores, q)
        dv += _dot("hqk,hqd->hkd", weights, dout)
        return (dq,), (dk, dv), dlogits

    tq, tk, kv_heads = q.shape[1], k.shape[1], k.shape[2]
    delta = (out.astype(wide) * dout.astype(wide)).sum(-1)
    queries = tuple(_to_blocks(x, kv_heads) for x in (q, dout, lse, delta))
    keys = (_to_blocks(k, kv_heads), _to_blocks(v, kv_heads))
    start = jax.tree.map(lambda x: jnp.zeros(x.shape, wide), (queries[:1], keys))
    (dq,), (dk, dv), dbias = _sweep(visit, queries, keys, mask, start, **options)
    return (
        _from_blocks(dq.astype(q.dtype), tq),
        _from_blocks(dk.astype(k.dtype), tk),
        _from_blocks(dv.astype(v.dtype), tk),
        *(x[..., :tq, :tk] for x in dbias),
    )


def logits(scores: Array, softcap: float | None, bias: Array | None) -> tuple[Array, Any]:
    """The scaled scores capped and biased, and the derivative of that by the scores."""
    slope: Any = 1.0
    if softcap:
        squashed = jnp.tanh(scores / softcap)
        scores, slope = squashed * softcap, 1 - squashed * squashed
    return scores if bias is None else scores + bias.astype(scores.dtype), slope


def scratch(call: Call) -> int:
    """Bytes of the operands cut into blocks, of the wide sums, and of a block's scores."""
    q_block, k_block = _block(call.tq), _block(call.tk)
    narrow, wide = call.dtype.itemsize, max(call.dtype.itemsize, 4)
    queries = call.batch * round_up(call.tq, q_block) * call.heads
    q, out = queries * call.dim, queries * call.v_dim
    kv = call.batch * round_up(call.tk, k_block) * call.kv_heads * (call.dim + call.v_dim)
    rows = call.batch if (q_block, k_block) == (call.tq, call.tk) else 1
    scores = rows * call.heads * q_block * k_block * wide
    mask, bias = (math.prod(shape or [0]) for shape in (call.mask, call.bias))
    is_padded = bool(call.tq % q_block or call.tk % k_block)
    scores += (mask + bias * wide) * is_padded + bias * wide * call.dbias
    if call.gradient:  # The gradients' own memory holds the blocks of K and V until it is written.
        return (q + out) * narrow + (q + kv) * wide + scores
    return (q + kv) * narrow + out * wide + scores


def traffic(call: Call, live_share: float) -> tuple[float, float]:
    """On an accelerator, the bytes that its loop moves and the kernels that it launches.

    Each iteration writes and reads a block's scores twice, or four times for the gradient, and cuts
    out and puts back its blocks of the operands and the sums.
    """
    q_block, k_block = _block(call.tq), _block(call.tk)
    iterations = call.batch * -(-call.tq // q_block) * -(-call.tk // k_block) * live_share
    passes, launches = (8, 20) if call.gradient else (4, 12)
    elements = q_block * call.heads * (k_block + call.dim) + k_block * call.kv_heads * call.dim
    return iterations * passes * elements * max(call.dtype.itemsize, 4), iterations * launches


def _sweep(
    visit: Visit,
    queries: Arrays,
    keys: Arrays,
    mask: Mask,
    sums: tuple[Arrays, Arrays],
    *,
    causal: bool,
    window: Window = OPEN,
    keep: Array | None = None,
    bias: Array | None = None,
    dbias: bool = False,
    lockstep: bool = False,
) -> Any:
    """Fold `visit` over the live pairs of blocks of each batch row: the sums of the queries, of the
    keys, and with `dbias` of the bias.

    `keep` and `bias` broadcast to `[batch, heads, queries, keys]`.
    Rows run one after another, each for its own number of pairs. In `lockstep` they run side by
    side for as long as the busiest needs, which XLA can partition over a split batch.
    """
    q_block, k_block = _block(mask.q_segment.shape[1]), _block(mask.k_segment.shape[1])
    batch, q_blocks, kv_heads, rows = queries[0].shape[:4]
    k_blocks, tile = keys[0].shape[1], (kv_heads * rows // q_block, q_block, k_block)
    mask = pad_mask(mask, q_block, k_block)
    arrays = keep, bias = jax.tree.map(lambda x: pad_pairs(x, q_block, k_block), (keep, bias))

    def step(inputs: Any, arrays: Any, b: Any, i: Any, j: Any, sums: Any) -> Any:
        def corner(x: Array) -> list[Any]:
            starts = zip((b, 0, i * q_block, j * k_block), x.shape, strict=True)
            return [jnp.asarray(start if size > 1 else 0, jnp.int32) for start, size in starts]

        def block(x: Array) -> Array:
            return lax.dynamic_slice(x, corner(x), (1, *map(min, x.shape[1:], tile)))

        def spread(x: Array) -> Array:
            return jnp.broadcast_to(block(x)[0], tile).reshape(kv_heads, rows, k_block)

        def added(x: Array) -> Array:
            summed = [dim for dim, size in enumerate(x.shape[1:]) if size == 1]
            share = dlogits.reshape(tile).sum(summed, keepdims=True)[None]
            return lax.dynamic_update_slice(x, block(x) + share, corner(x))

        (queries, keys, mask), (keep, bias) = inputs, jax.tree.map(spread, arrays)
        part = Mask(*_take(mask[:2], i), *_take(mask[2:], j))
        seen = jnp.tile(visible(part, causal, window), (rows // q_block, 1))
        seen = seen if keep is None else seen[None] & keep
        own = _take(sums[0], i), _take(sums[1], j)
        q_sums, k_sums, dlogits = visit(_take(queries, i), _take(keys, j), seen, bias, *own)
        return _put(sums[0], i, q_sums), _put(sums[1], j, k_sums), tuple(map(added, sums[2]))

    def row(inputs: Any, arrays: Any, b: Any, order: Any, count: Any, sums: Any) -> Any:
        def body(n: Array, sums: Any) -> Any:
            (pair,) = _take((order,), n)
            blocks = jnp.asarray(k_blocks, pair.dtype)
            return step(inputs, arrays, b, lax.div(pair, blocks), lax.rem(pair, blocks), sums)

        if order is None:
            return step(inputs, arrays, b, 0, 0, sums)
        return lax.fori_loop(0, count, body, sums)

    def side_by_side(order: Any, count: Any) -> Any:
        axes = jax.tree.map(lambda x: 0 if len(x) > 1 else None, arrays)
        own = jax.tree.map(lambda x: x[:, None] if len(x) > 1 else x, arrays)
        zeros = tuple(jnp.zeros((batch, 1, *x.shape[1:]), x.dtype) for x in totals)
        each = jax.vmap(row, (0, axes, None, 0, None, 0))
        *done, shares = each(inputs, own, 0, order, count, (*sums, zeros))
        return *done, [x[:, 0] if len(totals[0]) > 1 else x.sum(0) for x in shares]

    def in_turn(totals: Arrays, args: Any) -> Any:
        inputs, b, order, count, sums = args
        *done, totals = row(inputs, arrays, b, order, count, (*sums, totals))
        return totals, done

    cut = [x.reshape(batch, q_blocks, q_block) for x in mask[:2]]
    cut += [x.reshape(batch, k_blocks, k_block) for x in mask[2:]]
    inputs = (queries, keys, tuple(cut))
    totals: Arrays = (jnp.zeros_like(bias, sums[0][0].dtype),) if dbias and bias is not None else ()
    if q_blocks == k_blocks == 1:
        return side_by_side(None, None)
    live = live_blocks(mask, q_block, k_block, causal, window, keep).reshape(batch, -1)
    order, counts = jnp.argsort(~live, axis=-1), live.sum(-1)
    if lockstep:  # A row that is done goes on to its dead pairs, which add nothing.
        return side_by_side(order, counts.max())
    totals, done = lax.scan(in_turn, totals, (inputs, jnp.arange(batch), order, counts, sums))
    return *done, totals


def _block(tokens: int) -> int:
    """The block size that covers `tokens` with the least padding in the fewest blocks."""
    return -(-tokens // -(-tokens // BLOCK))


def _to_blocks(x: Array, kv_heads: int) -> Array:
    """`[batch, tokens, heads, ...]` -> `[batch, blocks, kv_heads, group * block, ...]`."""
    batch, tokens, _, *rest = x.shape
    block = _block(tokens)
    x = pad_tokens(x, block)
    x = jnp.moveaxis(x.reshape(batch, -1, block, *x.shape[2:]), 2, 3)
    return x.reshape(*x.shape[:2], kv_heads, -1, *rest)


def _from_blocks(x: Array, tokens: int) -> Array:
    batch, blocks, _, _, *rest = x.shape
    block = _block(tokens)
    x = jnp.moveaxis(x.reshape(batch, blocks, -1, block, *rest), 3, 2)
    return x.reshape(batch, blocks * block, -1, *rest)[:, :tokens]


def _take(arrays: Arrays, index: Any) -> Arrays:
    if isinstance(index, int):
        return tuple(x[index] for x in arrays)
    return tuple(
        lax.dynamic_index_in_dim(x, index, 0, False, allow_negative_indices=False) for x in arrays
    )


def _put(arrays: Arrays, index: Any, blocks: Arrays) -> Arrays:
    if isinstance(index, int):
        return tuple(block[None] for block in blocks)
    pairs = zip(arrays, blocks, strict=True)
    return tuple(
        lax.dynamic_update_index_in_dim(x, block, index, 0, allow_negative_indices=False)
        for x, block in pairs
    )


def _dot(equation: str, a: Array, b: Array) -> Array:
    """A matmul in `b`'s precision that accumulates in float32 or wider."""
    return jnp.einsum(equation, a.astype(b.dtype), b, preferred_element_type=widened(b.dtype))
