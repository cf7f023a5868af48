"""A slice or pad with strides becomes two: one that is periodic, and one that copies a box."""

from __future__ import annotations

from collections.abc import Callable, Sequence
from typing import Any

import numpy as np
from jax import Array, lax

from autopar.ir.program import Op, Value
from autopar.rules.boxes import as_shape, with_entry
from autopar.rules.rewrites.fusion import fuse, traced
from autopar.spmd.rewriter import Rewriter
from autopar.spmd.rule import Rewrite

Periodic = Callable[[Op, int], bool]  # whether an op does the same to every block of a dimension


def is_periodic_slice(op: Op, dim: int) -> bool:
    return bool(op.operands[0].shape[dim] == op.results[0].shape[dim] * op.params["strides"][dim])


def is_periodic_pad(op: Op, dim: int) -> bool:
    low, high, interior = op.params["padding_config"][dim]
    return bool(min(low, high) >= 0 and low + high == interior)


def mirrored_slice(op: Op, dim: int) -> dict[str, Any]:
    starts, stops = op.params["start_indices"], op.params["limit_indices"]
    size, step = op.operands[0].shape[dim], op.params["strides"][dim]
    last = starts[dim] + (op.results[0].shape[dim] - 1) * step
    return {
        "start_indices": with_entry(starts, dim, size - 1 - last),
        "limit_indices": with_entry(stops, dim, size - starts[dim]),
    }


def mirrored_pad(op: Op, dim: int) -> dict[str, Any]:
    widths = list(op.params["padding_config"])
    low, high, interior = widths[dim]
    widths[dim] = high, low, interior
    return {"padding_config": tuple(widths)}


def fuse_or(unstride: Rewrite, is_periodic: Periodic) -> Rewrite:
    def rewrite(op: Op, rewriter: Rewriter) -> Sequence[Value] | None:
        if rewriter.boxes(op) or not op.results[0].size or not op.operands[0].size:
            return fuse(op, rewriter)
        is_done = all(is_periodic(op, dim) for dim in range(op.results[0].ndim))
        return None if is_done or not rewriter.may_restate(op) else unstride(op, rewriter)

    return rewrite


def unstride_slice(op: Op, rewriter: Rewriter) -> list[Value] | None:
    (x,), (y,), strides = op.operands, op.results, op.params["strides"]
    start = np.array(op.params["start_indices"])
    crop = traced(x, rewriter)
    if crop and [copy.size for _, copy in crop.parts] == [x.shape]:  # stride over the uncut array
        ((x, copy),) = crop.parts
        start += copy.source_start
    skipped, phase = np.divmod(start, strides)
    if np.remainder(x.shape, strides).any():
        return None

    def in_two_steps(x: Array) -> Array:
        periodic = lax.slice(x, as_shape(phase), x.shape, strides)
        return lax.slice(periodic, as_shape(skipped), as_shape(skipped + y.shape))

    return rewriter.call(in_two_steps, [x], op.origin)


def unstride_pad(op: Op, rewriter: Rewriter) -> list[Value]:
    """The step in between gets whichever size the mesh divides better."""
    before, periodic, after = [], [], []
    sizes = zip(op.operands[0].shape, op.results[0].shape, strict=True)
    for (old, new), (low, high, interior) in zip(sizes, op.params["padding_config"], strict=True):
        period = interior + 1
        skipped, phase = divmod(low, period)
        periodic.append((phase, interior - phase, interior))
        if new % period == 0 and rewriter.divides_better(new // period, old):
            before.append((skipped, new // period - old - skipped, 0))
            after.append((0, 0, 0))
        else:
            before.append((0, 0, 0))
            after.append((low - phase, high - interior + phase, 0))

    def in_steps(x: Array, fill: Array) -> Array:
        for widths in (before, periodic, after):
            x = lax.pad(x, fill, widths) if np.any(widths) else x
        return x

    return rewriter.call(in_steps, op.operands, op.origin)
