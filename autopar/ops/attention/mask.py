"""Who sees whom, as a few integers per token."""

import operator
from collections.abc import Sequence
from functools import reduce
from typing import NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array

from autopar.ops.attention.call import OPEN, Window
from autopar.ops.primitive import widened

# The segments of padding. They differ, so that padding does not see padding.
NO_QUERY = int(np.iinfo(np.int32).min)
NO_KEY = NO_QUERY + 1
_LAST = int(np.iinfo(np.int32).max)


class Mask(NamedTuple):
    """Query i sees key j if their segments are equal and, when causal, j's position is no later.

    All four are int32: `[*batch, tq]` for queries and `[*batch, tk]` for keys.
    """

    q_segment: Array
    q_position: Array
    k_segment: Array
    k_position: Array


def mask_of(op: str, operands: Sequence[Array], batch: Sequence[int], tq: int, tk: int) -> Mask:
    """The Mask of an attention op, or of its gradient, from the operands that follow q, k and v.

    Those are `(cu_q, cu_k)` for `flash_attn_unpadded`, `(segment_ids,)` or `()` for
    `flash_attention`, and the Mask's own four for `masked_attention`. `chunk_attention` takes
    the first three: in every op but `masked_attention`, a key's position is its index.
    """
    op = op.removesuffix("_grad")
    if op == "masked_attention":
        return Mask(*operands)
    q_index = jnp.broadcast_to(jnp.arange(tq, dtype=jnp.int32), (*batch, tq))
    k_index = jnp.broadcast_to(jnp.arange(tk, dtype=jnp.int32), (*batch, tk))
    if op == "chunk_attention":
        return Mask(operands[0], operands[1], operands[2], k_index)
    if op == "flash_attention":
        q_segment = operands[0] if operands else jnp.zeros_like(q_index)
        k_segment = operands[0] if operands else jnp.zeros_like(k_index)
        return Mask(q_segment, q_index + (tk - tq), k_segment, k_index)
    cu_q, cu_k = operands
    q_segment, k_segment = _segments(cu_q, q_index, NO_QUERY), _segments(cu_k, k_index, NO_KEY)
    # A query's position is the last key that it may see: segments are aligned at their ends.
    shift = jnp.take_along_axis(cu_k - cu_q, jnp.maximum(q_segment + 1, 0), -1, mode="clip")
    return Mask(q_segment, q_index + shift, k_segment, k_index)


def _segments(cu_seqlens: Array, index: Array, outside: int) -> Array:
    bounds = cu_seqlens.shape[-1]
    if bounds <= 128:  # Comparing with every bound needs no loop, and compiles at once.
        passed = (cu_seqlens[..., None, :] <= index[..., None]).sum(-1, dtype=jnp.int32)
    else:
        search = jnp.vectorize(
            lambda row, at: jnp.searchsorted(row, at, side="right", method="scan_unrolled"),
            signature="(s),(t)->(t)",
        )
        passed = search(cu_seqlens, index).astype(jnp.int32)
    return jnp.where((passed > 0) & (passed < bounds), passed - 1, outside)


def reach(causal: bool, window: Window) -> Window:
    """The window that both leave. A causal op's own window is open on the right."""
    return window[0], 0 if causal else window[1]


def within(first: Array, last: Array, q_first: Array, q_last: Array, window: Window) -> Array:
    """Whether a key between two positions may lie in the window of a query between two others."""
    left, right = window
    ends = [] if right is None else [first <= (q_last + right if right else q_last)]
    ends += [] if left is None else [last >= q_first - left]
    return reduce(operator.and_, ends)


def visible(mask: Mask, causal: bool, window: Window = OPEN, keys_first: bool = False) -> Array:
    """Whether each query sees each key: bool `[*batch, tq, tk]`, or its transpose."""
    rows, columns = np.s_[..., :, None], np.s_[..., None, :]
    queries, keys = (columns, rows) if keys_first else (rows, columns)
    seen = mask.q_segment[queries] == mask.k_segment[keys]
    if (window := reach(causal, window)) == OPEN:
        return seen
    q, k = mask.q_position[queries], mask.k_position[keys]
    return seen & within(k, k, q, q, window)


def merged(first: Sequence[Array], second: Sequence[Array]) -> tuple[Array, Array]:
    """`(out, lse)` over two sets of keys, from those over each.

    With a bias, `lse` has a last dimension of two terms: the largest logit, and the rest. Their sum
    would lose the rest beside a logit such as -1e38.
    """
    if first[1].ndim == first[0].ndim:
        peak = jnp.maximum(first[1][..., 0], second[1][..., 0])
        one, other = ((out, x[..., 0] - finite(peak) + x[..., 1]) for out, x in (first, second))
        out, rest = merged(one, other)
        return out, jnp.stack([peak, rest], -1)
    lse = jnp.logaddexp(first[1], second[1])
    base, wide = finite(lse), widened(first[0].dtype)
    shares = (
        out.astype(wide) * jnp.exp(own - base)[..., None].astype(wide)
        for out, own in (first, second)
    )
    return (next(shares) + next(shares)).astype(first[0].dtype), lse


def finite(lse: Array) -> Array:
    """0 for a query that sees no key, so that its weights are 0 and not NaN."""
    return jnp.where(lse == -jnp.inf, 0, lse)


def pad_tokens(x: Array, block: int, value: float = 0) -> Array:
    """Pad `[batch, tokens, ...]` to a whole number of blocks."""
    widths = [(0, -x.shape[1] % block if dim == 1 else 0, 0) for dim in range(x.ndim)]
    return jax.lax.pad(x, jnp.array(value, x.dtype), widths) if x.shape[1] % block else x


def pad_mask(mask: Mask, q_block: int, k_block: int) -> Mask:
    return Mask(
        pad_tokens(mask.q_segment, q_block, NO_QUERY),
        pad_tokens(mask.q_position, q_block),
        pad_tokens(mask.k_segment, k_block, NO_KEY),
        pad_tokens(mask.k_position, k_block),
    )


def pad_pairs(x: Array, q_block: int, k_block: int) -> Array:
    """Pad `[..., queries, keys]` to whole blocks. A dimension of size 1 stays, as it broadcasts."""
    ends = [
        (0, -n % block * (n > 1)) for n, block in zip(x.shape[-2:], (q_block, k_block), strict=True)
    ]
    return jnp.pad(x, [(0, 0)] * (x.ndim - 2) + ends)


def live_blocks(
    mask: Mask,
    q_block: int,
    k_block: int,
    causal: bool,
    window: Window = OPEN,
    keep: Array | None = None,
) -> Array:
    """For a padded Mask, bool `[batch, query blocks, key blocks]`: False if nothing is seen there.

    It compares each block's range of segments and positions, so it errs only towards True.
    `keep` is a padded mask array, `[batch, heads, queries, keys]`.
    """

    def span(values: Array, segment: Array, block: int) -> tuple[Array, Array]:
        blocks = (values.shape[0], values.shape[1] // block, block)
        values, real = values.reshape(blocks), (segment > NO_KEY).reshape(blocks)
        return jnp.where(real, values, _LAST).min(-1), jnp.where(real, values, NO_QUERY).max(-1)

    q_low, q_high = span(mask.q_segment, mask.q_segment, q_block)
    k_low, k_high = span(mask.k_segment, mask.k_segment, k_block)
    live = (q_low[:, :, None] <= k_high[:, None]) & (k_low[:, None] <= q_high[:, :, None])
    if (window := reach(causal, window)) != OPEN:
        q_low, q_high = span(mask.q_position, mask.q_segment, q_block)
        k_low, k_high = span(mask.k_position, mask.k_segment, k_block)
        live &= within(k_low[:, None], k_high[:, None], q_low[..., None], q_high[..., None], window)
    if keep is not None:
        batch, heads, tq, tk = keep.shape
        cut = -(-tq // q_block), min(tq, q_block), -(-tk // k_block), min(tk, k_block)
        live &= keep.reshape(batch, heads, *cut).any((1, 3, 5))
    return live
