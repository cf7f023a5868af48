"""Slices and updates at a position known only at run time. Its owners do the work."""

from __future__ import annotations

from collections.abc import Sequence

import jax.numpy as jnp
import numpy as np
from jax import Array, lax

from autopar.exchange import device
from autopar.ir.program import Op, Value
from autopar.layouts.layout import Shape
from autopar.rules.rewrites.fusion import overwrite
from autopar.spmd.examples import example
from autopar.spmd.rewriter import Rewriter
from autopar.spmd.rule import Padding, builtin
from autopar.spmd.signature import PICK, Label, Signature, can_be_summed, signature
from autopar.spmd.site import Site


def _cut_dims(x: Value, window: Shape) -> list[int]:
    return [dim for dim, size in enumerate(x.shape) if window[dim] != size]


def _window_dims(x: Value, window: Shape) -> list[Label]:
    return [None if dim in _cut_dims(x, window) else dim for dim in range(x.ndim)]


def _slice(op: Op) -> Signature:
    x, (y,) = op.operands[0], op.results
    kept = _window_dims(x, y.shape)
    return signature(
        op,
        [range(x.ndim) if can_be_summed(x) else kept, *[[]] * x.ndim],
        [kept],
        dict.fromkeys(_cut_dims(x, y.shape), PICK),
        linear=[[0]],
    )


def _update(op: Op) -> Signature:
    x, update = op.operands[:2]
    dims = range(x.ndim)
    operands = [dims, _window_dims(x, update.shape), *[[]] * x.ndim]
    return signature(op, operands, [dims], linear=[[0, 1]])


def _local_start(site: Site, dim: int, start: Array, length: int) -> Array:
    """Clamped within the whole array, as on one device, then counted from this block."""
    last = site.op.operands[0].shape[dim] - length
    start = jnp.asarray(start)
    start = jnp.clip(start, 0, min(last, np.iinfo(start.dtype).max))
    return start.astype(jnp.int32) - site.operand_offset(dim)


def _rows(x: Array, dim: int, first: Array, count: int) -> tuple[Array, Array]:
    """`count` rows from `first` on, and which of them exist."""
    index = first + jnp.arange(count, dtype=jnp.int32)
    rows = jnp.take(x, index, dim, mode="clip")
    return rows, lax.broadcast_in_dim((index >= 0) & (index < x.shape[dim]), rows.shape, [dim])


def _slice_local(site: Site, x: Array, *starts: Array) -> Array:
    window = site.op.results[0].shape
    split = [dim for dim in _cut_dims(site.op.operands[0], window) if site.axes(dim)]
    for dim in split:
        rows, mine = _rows(x, dim, _local_start(site, dim, starts[dim], window[dim]), window[dim])
        x = device.keep_where(mine, rows)
    # XLA merges this slice with one before or after it, such as a reshard's, and then clamps a
    # start that is out of range by the wrong size. So none is left out of range.
    at = [jnp.int32(0)] * x.ndim
    for dim in set(_cut_dims(site.op.operands[0], window)) - set(split):
        at[dim] = _local_start(site, dim, starts[dim], window[dim])
    return site.bind(x, *at, slice_sizes=site.result_shape())[0]


def _update_local(site: Site, x: Array, update: Array, *starts: Array) -> Array:
    window = site.op.operands[1].shape
    split = [dim for dim in _cut_dims(site.op.operands[0], window) if site.axes(dim)]
    at = [jnp.int32(0)] * x.ndim
    mine = jnp.ones(update.shape, bool)
    for dim in _cut_dims(site.op.operands[0], window):
        start = _local_start(site, dim, starts[dim], window[dim])
        count = min(window[dim], x.shape[dim])  # the most rows that can land in this block
        at[dim] = jnp.clip(start, 0, x.shape[dim] - count)
        if dim in split:
            update, exists = _rows(update, dim, at[dim] - start, count)
            mine = _rows(mine, dim, at[dim] - start, count)[0] & exists
    if not split:
        return site.bind(x, update, *at)[0]
    old = lax.dynamic_slice(x, at, update.shape)
    return lax.dynamic_update_slice(x, lax.select(mine, update, old), at)


def _known_start(
    op: Op, rewriter: Rewriter, starts: Sequence[Value], window: Shape
) -> Shape | None:
    known = [at for start in starts if (at := rewriter.constant(start)) is not None]
    if not known or not all(window) or len(known) < len(starts):
        return None
    room = zip(known, op.operands[0].shape, window, strict=True)
    return tuple(min(max(int(start), 0), size - length) for start, size, length in room)


def _static_slice(op: Op, rewriter: Rewriter) -> list[Value] | None:
    window = op.results[0].shape
    if (start := _known_start(op, rewriter, op.operands[1:], window)) is None:
        return None
    stop = tuple(a + n for a, n in zip(start, window, strict=True))
    return rewriter.call(lambda x: lax.slice(x, start, stop), op.operands[:1], op.origin)


def _static_update(op: Op, rewriter: Rewriter) -> list[Value] | None:
    x, update, *starts = op.operands
    start = _known_start(op, rewriter, starts, update.shape)
    if start is None or not rewriter.may_restate(op):
        return None
    return overwrite(op, rewriter, x, update, start)


RULES = {
    "dynamic_slice": builtin(
        example("8 4, (), () -> 2 4"),
        _slice,
        local=_slice_local,
        rewrite=_static_slice,
        pieces=Padding(lambda op: {"slice_sizes": op.results[0].shape}),
        moves_data=True,
        fuses=True,
    ),
    "dynamic_update_slice": builtin(
        example("8 4, 2 4, (), () -> 8 4"),
        _update,
        local=_update_local,
        rewrite=_static_update,
        pieces=Padding(
            allows=lambda op, d: d not in _cut_dims(op.results[0], op.operands[1].shape)
        ),
        moves_data=True,
        overwrites=True,
    ),
}
