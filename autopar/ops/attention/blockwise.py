"""Flash attention in plain JAX: the CPU's kernel, and every other platform's fallback.

One loop visits the (query block, key block) pairs in which some query sees some key. A query
block is `[kv_heads, group * block, dim]`, so a K/V head meets its whole group in one matmul.
"""

from collections.abc import Callable
from typing import Any

import jax
import jax.numpy as jnp
from jax import Array, lax

from autopar.ops.attention.call import Call, round_up
from autopar.ops.attention.mask import Mask, live_blocks, pad_mask, pad_tokens, visible
from autopar.ops.primitive import widened

BLOCK = 256

Arrays = tuple[Array, ...]
# (query side's inputs, key side's inputs, visibility, query side's sums, key side's sums) -> sums
Visit = Callable[[Arrays, Arrays, Array, Arrays, Arrays], tuple[Arrays, Arrays]]


def forward(
    q: Array, k: Array, v: Array, mask: Mask, *, scale: float, causal: bool, lockstep: bool = False
) -> tuple[Array, Array]:
    """`(out, lse)` for `[batch, tokens, heads, dim]`. See `_sweep` for `lockstep`."""
    wide = widened(q.dtype)

    def visit(queries: Arrays, keys: Arrays, seen: Array, sums: Arrays, _: Arrays) -> Any:
        (q,), (k, v), (out, total, peak) = queries, keys, sums
        scores = jnp.where(seen, _dot("hqd,hkd->hqk", q, k) * scale, -jnp.inf)
        new_peak = jnp.maximum(peak, scores.max(-1))
        shift = jnp.where(new_peak == -jnp.inf, 0, new_peak)
        weights, decay = jnp.exp(scores - shift[..., None]), jnp.exp(peak - shift)
        out = out * decay[..., None] + _dot("hqk,hkd->hqd", weights, v)
        return (out, total * decay + weights.sum(-1), new_peak), ()

    tq, kv_heads = q.shape[1], k.shape[2]
    queries, keys = (_to_blocks(q, kv_heads),), (_to_blocks(k, kv_heads), _to_blocks(v, kv_heads))
    rows = jnp.zeros(queries[0].shape[:-1], wide)
    start = (jnp.zeros(queries[0].shape, wide), rows, rows - jnp.inf)
    (out, total, peak), _ = _sweep(visit, queries, keys, mask, (start, ()), causal, lockstep)
    out = (out / jnp.where(total == 0, 1, total)[..., None]).astype(q.dtype)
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
    causal: bool,
    lockstep: bool = False,
) -> tuple[Array, Array, Array]:
    """`(dq, dk, dv)`, recomputing each block's weights from `lse`."""
    wide = widened(q.dtype)

    def visit(queries: Arrays, keys: Arrays, seen: Array, q_sums: Arrays, k_sums: Arrays) -> Any:
        (q, dout, lse, delta), (k, v), (dq,), (dk, dv) = queries, keys, q_sums, k_sums
        weights = jnp.where(seen, jnp.exp(_dot("hqd,hkd->hqk", q, k) * scale - lse[..., None]), 0)
        dscores = weights * (_dot("hqd,hkd->hqk", dout, v) - delta[..., None]) * scale
        dq += _dot("hqk,hkd->hqd", dscores, k)
        dk += _dot("hqk,hqd->hkd", dscores, q)
        dv += _dot("hqk,hqd->hkd", weights, dout)
        return (dq,), (dk, dv)

    tq, tk, kv_heads = q.shape[1], k.shape[1], k.shape[2]
    delta = (out.astype(wide) * dout.astype(wide)).sum(-1)
    queries = tuple(_to_blocks(x, kv_heads) for x in (q, dout, lse, delta))
    keys = (_to_blocks(k, kv_heads), _to_blocks(v, kv_heads))
    start = jax.tree.map(lambda x: jnp.zeros(x.shape, wide), (queries[:1], keys))
    (dq,), (dk, dv) = _sweep(visit, queries, keys, mask, start, causal, lockstep)
    return (
        _from_blocks(dq.astype(q.dtype), tq),
        _from_blocks(dk.astype(k.dtype), tk),
        _from_blocks(dv.astype(v.dtype), tk),
    )


def scratch(call: Call) -> int:
    """Bytes of the operands cut into blocks, of the wide sums, and of a block's scores."""
    q_block, k_block = _block(call.tq), _block(call.tk)
    narrow, wide = call.dtype.itemsize, max(call.dtype.itemsize, 4)
    q = call.batch * round_up(call.tq, q_block) * call.heads * call.dim
    kv = 2 * call.batch * round_up(call.tk, k_block) * call.kv_heads * call.dim
    rows = call.batch if (q_block, k_block) == (call.tq, call.tk) else 1
    scores = rows * call.heads * q_block * k_block * wide
    if call.gradient:  # The gradients' own memory holds the blocks of K and V until it is written.
        return 2 * q * narrow + (q + kv) * wide + scores
    return (q + kv) * narrow + q * wide + scores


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
    causal: bool,
    lockstep: bool,
) -> Any:
    """Fold `visit` over the live pairs of blocks of each batch row.

    Rows run one after another, each for its own number of pairs. In `lockstep` they run side by
    side for as long as the busiest needs, which XLA can partition over a split batch.
    """
    q_block, k_block = _block(mask.q_segment.shape[1]), _block(mask.k_segment.shape[1])
    batch, q_blocks, _, rows = queries[0].shape[:4]
    k_blocks = keys[0].shape[1]
    mask = pad_mask(mask, q_block, k_block)

    def step(inputs: Any, i: Any, j: Any, sums: tuple[Arrays, Arrays]) -> tuple[Arrays, Arrays]:
        queries, keys, mask = inputs
        part = Mask(*_take(mask[:2], i), *_take(mask[2:], j))
        seen = jnp.tile(visible(part, causal), (rows // q_block, 1))
        q_sums, k_sums = _take(sums[0], i), _take(sums[1], j)
        q_sums, k_sums = visit(_take(queries, i), _take(keys, j), seen, q_sums, k_sums)
        return _put(sums[0], i, q_sums), _put(sums[1], j, k_sums)

    cut = [x.reshape(batch, q_blocks, q_block) for x in mask[:2]]
    cut += [x.reshape(batch, k_blocks, k_block) for x in mask[2:]]
    inputs = (queries, keys, tuple(cut))
    if q_blocks == k_blocks == 1:
        return jax.vmap(lambda inputs, sums: step(inputs, 0, 0, sums))(inputs, sums)

    live = live_blocks(mask, q_block, k_block, causal).reshape(batch, -1)
    order, counts = jnp.argsort(~live, axis=-1), live.sum(-1)

    def row(inputs: Any, order: Array, count: Array, sums: Any) -> Any:
        def body(n: Array, sums: Any) -> Any:
            (pair,) = _take((order,), n)
            return step(inputs, lax.div(pair, k_blocks), lax.rem(pair, k_blocks), sums)

        return lax.fori_loop(0, count, body, sums)

    if lockstep:  # A row that is done goes on to its dead pairs, which add nothing.
        return jax.vmap(row, (0, 0, None, 0))(inputs, order, counts.max(), sums)
    return lax.map(lambda args: row(*args), (inputs, order, counts, sums))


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
