"""Flash attention for NVIDIA GPUs, in Pallas on its Triton back end.

A program owns one block of one head. It loops only from the first to the last block of the other
side that the Mask leaves live for it, which for packed sequences is exactly its own segments.
"""

import math
from collections.abc import Callable, Sequence
from functools import partial
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
from jax import Array, lax
from jax.experimental import pallas as pl
from jax.experimental.pallas import triton as pl_triton

from autopar.ops.attention.blockwise import logits
from autopar.ops.attention.call import OPEN, Window
from autopar.ops.attention.mask import (
    Mask,
    finite,
    live_blocks,
    pad_mask,
    pad_pairs,
    pad_tokens,
    visible,
)

# Tokens in a program's own block, and in each block that it loops over.
FORWARD_BLOCKS = 128, 64
BACKWARD_BLOCKS = 64, 64
_LOG2_E = math.log2(math.e)  # The hardware's exponential has base 2.
_ALL = slice(None)

# Triton's values have power-of-two sizes, so a block of head dim 80 is a list: 64 and 16 columns.
Pieces = list[Array]
Placed = tuple[Any, pl.BlockSpec]  # an array, and what a program sees of it


class _Scores(NamedTuple):
    """How products of queries and keys become logits."""

    scale: float
    causal: bool
    window: Window = OPEN
    softcap: float | None = None

    def live(self, mask: Mask, q_block: int, k_block: int, keep: Array | None) -> Array:
        return live_blocks(mask, q_block, k_block, self.causal, self.window, keep)

    def of(self, products: Array, masks: Any, head: Any, queries: Any, keys: Any) -> Any:
        """The logits, their derivative by the scaled scores, and which of them count.

        If `queries` is a part of the block and `keys` all of it, they are `[keys, queries]`.
        """
        (mask, *arrays), keys_first = masks, keys is _ALL

        def tile(ref: Any) -> Array:
            places = zip((head, queries, keys), (0, _ALL, _ALL), ref.shape, strict=True)
            x: Array = ref[tuple(own if size > 1 else only for own, only, size in places)]
            return x.T if keys_first else x

        keep, bias = (None if ref is None else tile(ref) for ref in arrays)
        part = Mask(mask[0][queries], mask[1][queries], mask[2][keys], mask[3][keys])
        seen, unit = visible(part, self.causal, self.window, keys_first), _unit(bias)
        capped = logits(products * (self.scale * unit), self.softcap and self.softcap * unit, bias)
        return *capped, seen if keep is None else seen & keep


def _unit(bias: Any) -> float:
    """Logits are kept times this. A bias must round as in plain code, and could overflow."""
    return _LOG2_E if bias is None else 1.0


def _exp(x: Array, bias: Any) -> Array:
    return jnp.exp2(x) if bias is None else jnp.exp(x)


def forward(
    q: Array,
    k: Array,
    v: Array,
    mask: Mask,
    *,
    keep: Array | None = None,
    bias: Array | None = None,
    interpret: bool = False,
    **options: Any,
) -> tuple[Array, Array]:
    """`(out, lse)` for `[batch, tokens, heads, dim]`. The options are those of `_Scores`."""
    (batch, tq, heads, _), group, v_dim = q.shape, q.shape[2] // k.shape[2], v.shape[3]
    (own, other), scores = FORWARD_BLOCKS, _Scores(**options)
    q, k, v, mask = _pad(q, own), _pad(k, other), _pad(v, other), pad_mask(mask, own, other)
    keep, bias = jax.tree.map(lambda x: pad_pairs(x, own, other), (keep, bias))
    live = scores.live(mask, own, other, keep)
    out: Any = jax.ShapeDtypeStruct((*q.shape[:3], v.shape[3]), q.dtype)
    row = jax.ShapeDtypeStruct((batch, heads, q.shape[1]), "float32"), _own_row(own)
    out, *lse = _call(
        partial(_forward_kernel, scores=scores, step=other),
        "flash_forward",
        (live.shape[1], heads, batch),
        [_bounds(live), _own_head(own, q), _shared_head(group, k), _shared_head(group, v)],
        _cut(mask, keep, bias, 1, own, None),
        [_own_head(own, out), *[row] * (1 if bias is None else 2)],
        interpret,
    )
    terms = lse[0] if bias is None else jnp.stack(lse, -1)
    return out[:, :tq, :, :v_dim], terms.swapaxes(1, 2)[:, :tq]


def backward(
    q: Array,
    k: Array,
    v: Array,
    mask: Mask,
    out: Array,
    lse: Array,
    dout: Array,
    *,
    keep: Array | None = None,
    bias: Array | None = None,
    interpret: bool = False,
    **options: Any,
) -> tuple[Array, Array, Array]:
    """`(dq, dk, dv)`, from one kernel over queries and one over keys, so no sum needs atomics."""
    (batch, tq, heads, dim), (_, tk, kv_heads, v_dim) = q.shape, v.shape
    (own, other), scores = BACKWARD_BLOCKS, _Scores(**options)
    group, both = heads // kv_heads, math.lcm(own, other)
    delta = (out.astype(jnp.float32) * dout.astype(jnp.float32)).sum(-1)
    terms = [lse * _LOG2_E] if bias is None else jnp.unstack(finite(lse), axis=-1)
    rows = [pad_tokens(x, both).swapaxes(1, 2) for x in (delta, *terms)]
    q, k, v, dout = (_pad(x, both) for x in (q, k, v, dout))
    mask = pad_mask(mask, both, both)
    keep, bias = jax.tree.map(lambda x: pad_pairs(x, both, both), (keep, bias))

    def inputs(live: Array, queries: Any, keys: Any, row: Any) -> list[Placed]:
        arrays = queries(q), keys(k), keys(v), queries(dout)
        return [_bounds(live), *arrays, *((x, row) for x in rows)]

    def whole_group(x: Array) -> Placed:
        return x, pl.BlockSpec((None, x.shape[1], group, x.shape[3]), lambda j, h, b: (b, 0, h, 0))

    live, block = scores.live(mask, own, other, keep), partial(_own_head, own)
    (dq,) = _call(
        partial(_dq_kernel, scores=scores, step=other),
        "flash_backward_dq",
        (live.shape[1], heads, batch),
        inputs(live, block, partial(_shared_head, group), _own_row(own)),
        _cut(mask, keep, bias, 1, own, None),
        [block(q)],
        interpret,
    )
    live = scores.live(mask, other, own, keep).swapaxes(1, 2)
    row = pl.BlockSpec((None, group, q.shape[1]), lambda j, h, b: (b, h, 0))
    dk, dv = _call(
        partial(_dkv_kernel, scores=scores, step=other),
        "flash_backward_dkv",
        (live.shape[1], kv_heads, batch),
        inputs(live, whole_group, block, row),
        _cut(mask, keep, bias, group, None, own),
        [block(k), block(v)],
        interpret,
    )
    return dq[:, :tq, :, :dim], dk[:, :tk, :, :dim], dv[:, :tk, :, :v_dim]


def _forward_kernel(inputs: Any, masks: Any, *results: Any, scores: _Scores, step: int) -> None:
    (bounds, q_ref, k_ref, v_ref), (out_ref, *lse), bias = inputs, results, masks[-1]
    q = _load(q_ref, _ALL)

    def visit(j: Array, sums: tuple[Pieces, Array, Array]) -> tuple[Pieces, Array, Array]:
        out, total, peak = sums
        keys = pl.ds(j * step, step)
        logits, _, seen = scores.of(_inner(q, _load(k_ref, keys)), masks, 0, _ALL, keys)
        logits = jnp.where(seen, logits, -jnp.inf)
        new_peak = jnp.maximum(peak, logits.max(-1))
        shift = finite(new_peak)
        weights, decay = _exp(logits - shift[:, None], bias), _exp(peak - shift, bias)
        out = _add_product([x * decay[:, None] for x in out], weights, _load(v_ref, keys))
        return out, total * decay + weights.sum(-1), new_peak

    rows = jnp.zeros(lse[0].shape, jnp.float32)
    start = _zeros(out_ref), rows, rows - jnp.inf
    out, total, peak = lax.fori_loop(bounds[0], bounds[1], visit, start)
    _store(out_ref, out, 1 / jnp.where(total == 0, 1, total)[:, None])
    if bias is None:
        lse[0][...] = peak / _LOG2_E + jnp.log(total)
    else:
        lse[0][...], lse[1][...] = peak, jnp.log(total)


def _weights(logits: Array, seen: Array, lse: Sequence[Array], bias: Any) -> Array:
    for term in lse:
        logits -= term
    return jnp.where(seen, _exp(logits, bias), 0)


def _dq_kernel(inputs: Any, masks: Any, dq_ref: Any, *, scores: _Scores, step: int) -> None:
    bounds, q_ref, k_ref, v_ref, dout_ref, *rows = inputs
    q, dout = _load(q_ref, _ALL), _load(dout_ref, _ALL)
    delta, *lse = (ref[...][:, None] for ref in rows)

    def visit(j: Array, dq: Pieces) -> Pieces:
        keys = pl.ds(j * step, step)
        k, v = _load(k_ref, keys), _load(v_ref, keys)
        logits, slope, seen = scores.of(_inner(q, k), masks, 0, _ALL, keys)
        weights = _weights(logits, seen, lse, masks[-1])
        return _add_product(dq, weights * (_inner(dout, v) - delta) * slope, k)

    _store(dq_ref, lax.fori_loop(bounds[0], bounds[1], visit, _zeros(dq_ref)), scores.scale)


def _dkv_kernel(inputs: Any, masks: Any, *results: Any, scores: _Scores, step: int) -> None:
    """Scores here are `[keys, queries]`, so that both sums are plain products with them."""
    (bounds, q_ref, k_ref, v_ref, dout_ref, *rows), (dk_ref, dv_ref) = inputs, results
    k, v = _load(k_ref, _ALL), _load(v_ref, _ALL)

    def visit(head: Array, i: Array, sums: tuple[Pieces, Pieces]) -> tuple[Pieces, Pieces]:
        queries = pl.ds(i * step, step)
        q, dout = _load(q_ref, queries, head), _load(dout_ref, queries, head)
        delta, *lse = (ref[head, queries][None, :] for ref in rows)
        logits, slope, seen = scores.of(_inner(k, q), masks, head, queries, _ALL)
        weights = _weights(logits, seen, lse, masks[-1])
        dscores = weights * (_inner(v, dout) - delta) * slope
        return _add_product(sums[0], dscores, q), _add_product(sums[1], weights, dout)

    def visit_head(head: Array, sums: Any) -> Any:
        return lax.fori_loop(bounds[0], bounds[1], partial(visit, head), sums)

    dk, dv = lax.fori_loop(0, q_ref.shape[1], visit_head, (_zeros(dk_ref), _zeros(dv_ref)))
    _store(dk_ref, dk, scores.scale)
    _store(dv_ref, dv, 1.0)


def _columns(dim: int) -> list[Any]:
    sizes = [1 << bit for bit in reversed(range(dim.bit_length())) if dim >> bit & 1]
    return [pl.ds(sum(sizes[:n]), size) for n, size in enumerate(sizes)]


def _load(ref: Any, *index: Any) -> Pieces:
    return [ref[(*index, columns)] for columns in _columns(ref.shape[-1])]


def _store(ref: Any, pieces: Pieces, factor: Array | float) -> None:
    for columns, piece in zip(_columns(ref.shape[-1]), pieces, strict=True):
        ref[:, columns] = (piece * factor).astype(ref.dtype)


def _zeros(ref: Any) -> Pieces:
    return [jnp.zeros((ref.shape[0], x.size), jnp.float32) for x in _columns(ref.shape[-1])]


def _dot(a: Array, b: Array, b_dim: int) -> Array:
    numbers = (((1,), (b_dim,)), ((), ()))
    return lax.dot_general(a.astype(b.dtype), b, numbers, preferred_element_type=jnp.float32)


def _inner(a: Pieces, b: Pieces) -> Array:
    """`a @ b.T`."""
    first, *rest = (_dot(x, y, 1) for x, y in zip(a, b, strict=True))
    return sum(rest, first)


def _add_product(total: Pieces, a: Array, b: Pieces) -> Pieces:
    """`total + a @ b`."""
    return [x + _dot(a, y, 0) for x, y in zip(total, b, strict=True)]


def _pad(x: Array, block: int) -> Array:
    """Whole blocks of tokens, and a head dim that tensor cores take: a multiple of 16."""
    return jnp.pad(pad_tokens(x, block), [(0, 0)] * 3 + [(0, -x.shape[-1] % 16)])


# What the program at (block, head, batch row) of the grid sees of each array.


def _own_head(block: int, x: Array) -> Placed:
    return x, pl.BlockSpec((None, block, None, x.shape[3]), lambda i, h, b: (b, i, h, 0))


def _shared_head(group: int, x: Array) -> Placed:
    return x, pl.BlockSpec(
        (None, x.shape[1], None, x.shape[3]), lambda i, h, b: (b, 0, h // group, 0)
    )


def _own_row(block: int) -> pl.BlockSpec:
    return pl.BlockSpec((None, None, block), lambda i, h, b: (b, h, i))


def _cut(
    mask: Mask, keep: Any, bias: Any, heads: int, q_block: int | None, k_block: int | None
) -> tuple[Any, Any]:
    """The masks, and of each a program's own block of one side, and all of one that is None."""

    def tokens(x: Array, block: int | None) -> pl.BlockSpec:
        return pl.BlockSpec((None, block or x.shape[1]), lambda i, h, b: (b, i if block else 0))

    def pairs(x: Array) -> pl.BlockSpec:
        blocks = [
            own if size > 1 else None
            for own, size in zip((1, heads, q_block, k_block), x.shape, strict=True)
        ]
        return pl.BlockSpec(
            (None, *(own or size for own, size in zip(blocks[1:], x.shape[1:], strict=True))),
            lambda i, h, b: tuple(
                at if own else 0 for at, own in zip((b, h, i, i), blocks, strict=True)
            ),
        )

    specs: Any = map(tokens, mask, (q_block, q_block, k_block, k_block))
    return (mask, keep, bias), (Mask(*specs), *jax.tree.map(pairs, (keep, bias)))


def _bounds(live: Array) -> Placed:
    """For each own block, the first live block of the other side and the one after the last."""
    index = jnp.arange(live.shape[-1], dtype=jnp.int32)
    stop = jnp.where(live, index + 1, 0).max(-1)
    start = jnp.where(live, index, stop[..., None]).min(-1)
    return jnp.stack([start, stop], -1), pl.BlockSpec((None, None, 2), lambda i, h, b: (b, i, 0))


def _call(
    kernel: Callable[..., None],
    name: str,
    grid: tuple[int, int, int],
    inputs: Sequence[Placed],
    masks: tuple[Any, Any],
    outputs: Sequence[Placed],
    interpret: bool,
) -> Any:
    (q, _), _, (v, _) = inputs[1:4]
    dim = max(q.shape[-1], v.shape[-1])
    wide = dim * q.dtype.itemsize > 256  # Staged blocks must fit in shared memory.
    call = pl.pallas_call(
        kernel,
        [jax.ShapeDtypeStruct(x.shape, x.dtype) for x, _ in outputs],
        grid=grid,
        in_specs=[[spec for _, spec in inputs], masks[1]],
        out_specs=[spec for _, spec in outputs],
        compiler_params=pl_triton.CompilerParams(
            num_warps=4 if dim <= 64 else 8, num_stages=1 if wide else 2
        ),
        interpret=interpret,
        name=name,
    )
    return call([x for x, _ in inputs], masks[0])
