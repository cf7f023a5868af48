"""Flash attention for NVIDIA GPUs, in Pallas on its Triton back end.

A program owns one block of one head. It loops only from the first to the last block of the other
side that the Mask leaves live for it, which for packed sequences is exactly its own segments.
"""

import math
from collections.abc import Callable, Sequence
from functools import partial
from typing import Any

import jax
import jax.numpy as jnp
from jax import Array, lax
from jax.experimental import pallas as pl
from jax.experimental.pallas import triton as pl_triton

from autopar.ops.attention.mask import Mask, live_blocks, pad_mask, pad_tokens, visible

# Tokens in a program's own block, and in each block that it loops over.
FORWARD_BLOCKS = 128, 64
BACKWARD_BLOCKS = 64, 64
_LOG2_E = math.log2(math.e)  # The hardware's exponential has base 2.
_ALL = slice(None)

# Triton's values have power-of-two sizes, so a block of head dim 80 is a list: 64 and 16 columns.
Pieces = list[Array]


def forward(
    q: Array, k: Array, v: Array, mask: Mask, *, scale: float, causal: bool, interpret: bool = False
) -> tuple[Array, Array]:
    """`(out, lse)` for `[batch, tokens, heads, dim]`."""
    (batch, tq, heads, dim), group = q.shape, q.shape[2] // k.shape[2]
    own, other = FORWARD_BLOCKS
    q, k, v, mask = _pad(q, own), _pad(k, other), _pad(v, other), pad_mask(mask, own, other)
    live = live_blocks(mask, own, other, causal)
    block, keys = _own_head(own, q), _shared_head(group, k)
    out, lse = _call(
        partial(_forward_kernel, scale=scale, causal=causal, step=other),
        "flash_forward",
        (live.shape[1], heads, batch),
        [_bounds(live), (q, block), (k, keys), (v, keys), *_cut(mask, own, None)],
        [(q, block), (jax.ShapeDtypeStruct((batch, heads, q.shape[1]), "float32"), _own_row(own))],
        interpret,
    )
    return out[:, :tq, :, :dim], lse.swapaxes(1, 2)[:, :tq]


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
    interpret: bool = False,
) -> tuple[Array, Array, Array]:
    """`(dq, dk, dv)`, from one kernel over queries and one over keys, so no sum needs atomics."""
    (batch, tq, heads, dim), (_, tk, kv_heads, _) = q.shape, k.shape
    own, other = BACKWARD_BLOCKS
    group, both = heads // kv_heads, math.lcm(own, other)
    delta = (out.astype(jnp.float32) * dout.astype(jnp.float32)).sum(-1)
    lse, delta = (pad_tokens(x, both).swapaxes(1, 2) for x in (lse * _LOG2_E, delta))
    q, k, v, dout = (_pad(x, both) for x in (q, k, v, dout))
    mask = pad_mask(mask, both, both)

    def inputs(queries: Any, keys: Any, rows: Any) -> list[tuple[Array, Any]]:
        return [(q, queries), (k, keys), (v, keys), (dout, queries), (lse, rows), (delta, rows)]

    live, block = live_blocks(mask, own, other, causal), _own_head(own, q)
    (dq,) = _call(
        partial(_dq_kernel, scale=scale, causal=causal, step=other),
        "flash_backward_dq",
        (live.shape[1], heads, batch),
        [
            _bounds(live),
            *inputs(block, _shared_head(group, k), _own_row(own)),
            *_cut(mask, own, None),
        ],
        [(q, block)],
        interpret,
    )
    live, block = live_blocks(mask, other, own, causal).swapaxes(1, 2), _own_head(own, k)
    queries = pl.BlockSpec((None, q.shape[1], group, q.shape[3]), lambda j, h, b: (b, 0, h, 0))
    rows = pl.BlockSpec((None, group, q.shape[1]), lambda j, h, b: (b, h, 0))
    dk, dv = _call(
        partial(_dkv_kernel, scale=scale, causal=causal, step=other),
        "flash_backward_dkv",
        (live.shape[1], kv_heads, batch),
        [_bounds(live), *inputs(queries, block, rows), *_cut(mask, None, own)],
        [(k, block), (v, block)],
        interpret,
    )
    return dq[:, :tq, :, :dim], dk[:, :tk, :, :dim], dv[:, :tk, :, :dim]


def _forward_kernel(*refs: Any, scale: float, causal: bool, step: int) -> None:
    bounds, q_ref, k_ref, v_ref, *mask, out_ref, lse_ref = refs
    q = _load(q_ref, _ALL)

    def visit(j: Array, sums: tuple[Pieces, Array, Array]) -> tuple[Pieces, Array, Array]:
        out, total, peak = sums
        keys = pl.ds(j * step, step)
        scores = _inner(q, _load(k_ref, keys)) * (scale * _LOG2_E)
        scores = jnp.where(visible(_part(mask, _ALL, keys), causal), scores, -jnp.inf)
        new_peak = jnp.maximum(peak, scores.max(-1))
        shift = jnp.where(new_peak == -jnp.inf, 0, new_peak)
        weights, decay = jnp.exp2(scores - shift[:, None]), jnp.exp2(peak - shift)
        out = _add_product([x * decay[:, None] for x in out], weights, _load(v_ref, keys))
        return out, total * decay + weights.sum(-1), new_peak

    rows = jnp.zeros(lse_ref.shape, jnp.float32)
    out, total, peak = lax.fori_loop(bounds[0], bounds[1], visit, (_zeros(q), rows, rows - jnp.inf))
    _store(out_ref, out, 1 / jnp.where(total == 0, 1, total)[:, None])
    lse_ref[...] = peak / _LOG2_E + jnp.log(total)


def _dq_kernel(*refs: Any, scale: float, causal: bool, step: int) -> None:
    bounds, q_ref, k_ref, v_ref, dout_ref, lse_ref, delta_ref, *mask, dq_ref = refs
    q, dout, lse, delta = _load(q_ref, _ALL), _load(dout_ref, _ALL), lse_ref[...], delta_ref[...]

    def visit(j: Array, dq: Pieces) -> Pieces:
        keys = pl.ds(j * step, step)
        k, v = _load(k_ref, keys), _load(v_ref, keys)
        weights = jnp.exp2(_inner(q, k) * (scale * _LOG2_E) - lse[:, None])
        weights = jnp.where(visible(_part(mask, _ALL, keys), causal), weights, 0)
        return _add_product(dq, weights * (_inner(dout, v) - delta[:, None]), k)

    _store(dq_ref, lax.fori_loop(bounds[0], bounds[1], visit, _zeros(q)), scale)


def _dkv_kernel(*refs: Any, scale: float, causal: bool, step: int) -> None:
    """Scores here are `[keys, queries]`, so that both sums are plain products with them."""
    bounds, q_ref, k_ref, v_ref, dout_ref, lse_ref, delta_ref, *mask, dk_ref, dv_ref = refs
    k, v = _load(k_ref, _ALL), _load(v_ref, _ALL)

    def visit(head: Array, i: Array, sums: tuple[Pieces, Pieces]) -> tuple[Pieces, Pieces]:
        queries = pl.ds(i * step, step)
        q, dout = _load(q_ref, queries, head), _load(dout_ref, queries, head)
        seen = visible(_part(mask, queries, _ALL), causal, keys_first=True)
        weights = jnp.exp2(_inner(k, q) * (scale * _LOG2_E) - lse_ref[head, queries][None, :])
        weights = jnp.where(seen, weights, 0)
        dscores = weights * (_inner(v, dout) - delta_ref[head, queries][None, :])
        return _add_product(sums[0], dscores, q), _add_product(sums[1], weights, dout)

    def visit_head(head: Array, sums: Any) -> Any:
        return lax.fori_loop(bounds[0], bounds[1], partial(visit, head), sums)

    dk, dv = lax.fori_loop(0, q_ref.shape[1], visit_head, (_zeros(k), _zeros(v)))
    _store(dk_ref, dk, scale)
    _store(dv_ref, dv, 1.0)


def _columns(dim: int) -> list[Any]:
    sizes = [1 << bit for bit in reversed(range(dim.bit_length())) if dim >> bit & 1]
    return [pl.ds(sum(sizes[:n]), size) for n, size in enumerate(sizes)]


def _load(ref: Any, *index: Any) -> Pieces:
    return [ref[(*index, columns)] for columns in _columns(ref.shape[-1])]


def _store(ref: Any, pieces: Pieces, factor: Array | float) -> None:
    for columns, piece in zip(_columns(ref.shape[-1]), pieces, strict=True):
        ref[:, columns] = (piece * factor).astype(ref.dtype)


def _zeros(pieces: Pieces) -> Pieces:
    return [jnp.zeros(piece.shape, jnp.float32) for piece in pieces]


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


def _part(mask: Sequence[Any], queries: Any, keys: Any) -> Mask:
    return Mask(mask[0][queries], mask[1][queries], mask[2][keys], mask[3][keys])


def _pad(x: Array, block: int) -> Array:
    """Whole blocks of tokens, and a head dim that tensor cores take: a multiple of 16."""
    return jnp.pad(pad_tokens(x, block), [(0, 0)] * 3 + [(0, -x.shape[-1] % 16)])


# What the program at (block, head, batch row) of the grid sees of each array.


def _own_head(block: int, x: Array) -> pl.BlockSpec:
    return pl.BlockSpec((None, block, None, x.shape[3]), lambda i, h, b: (b, i, h, 0))


def _shared_head(group: int, x: Array) -> pl.BlockSpec:
    return pl.BlockSpec((None, x.shape[1], None, x.shape[3]), lambda i, h, b: (b, 0, h // group, 0))


def _own_row(block: int) -> pl.BlockSpec:
    return pl.BlockSpec((None, None, block), lambda i, h, b: (b, h, i))


def _cut(mask: Mask, q_block: int | None, k_block: int | None) -> list[tuple[Array, pl.BlockSpec]]:
    """The program's own block of one side of the Mask, and all of the side that is None."""

    def spec(x: Array, block: int | None) -> pl.BlockSpec:
        return pl.BlockSpec((None, block or x.shape[1]), lambda i, h, b: (b, i if block else 0))

    blocks = (q_block, q_block, k_block, k_block)
    return [(x, spec(x, block)) for x, block in zip(mask, blocks, strict=True)]


def _bounds(live: Array) -> tuple[Array, pl.BlockSpec]:
    """For each own block, the first live block of the other side and the one after the last."""
    index = jnp.arange(live.shape[-1], dtype=jnp.int32)
    stop = jnp.where(live, index + 1, 0).max(-1)
    start = jnp.where(live, index, stop[..., None]).min(-1)
    return jnp.stack([start, stop], -1), pl.BlockSpec((None, None, 2), lambda i, h, b: (b, i, 0))


def _call(
    kernel: Callable[..., None],
    name: str,
    grid: tuple[int, int, int],
    inputs: Sequence[tuple[Array, pl.BlockSpec]],
    outputs: Sequence[tuple[Any, pl.BlockSpec]],
    interpret: bool,
) -> Any:
    like_q = outputs[0][0]
    wide = (
        like_q.shape[-1] * like_q.dtype.itemsize > 256
    )  # Staged blocks must fit in shared memory.
    call = pl.pallas_call(
        kernel,
        [jax.ShapeDtypeStruct(x.shape, x.dtype) for x, _ in outputs],
        grid=grid,
        in_specs=[spec for _, spec in inputs],
        out_specs=[spec for _, spec in outputs],
        compiler_params=pl_triton.CompilerParams(
            num_warps=4 if like_q.shape[-1] <= 64 else 8, num_stages=1 if wide else 2
        ),
        interpret=interpret,
        name=name,
    )
    return call(*(x for x, _ in inputs))
