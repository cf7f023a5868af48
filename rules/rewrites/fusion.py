"""Fuses chains of slices, pads and concatenations into one `splice`.

Their intermediate sizes (n - 1, n + 2) seldom divide by the mesh, and each link would move data.
"""

from __future__ import annotations

import math
from collections.abc import Hashable, Sequence

import numpy as np
from jax import Array, lax

from autopar.exchange.routing import Copy
from autopar.layouts.layout import Shape
from autopar.program.ir import Op, Program, Value
from autopar.rules.boxes import Part, Splice, all_of, as_shape, boxes_of, moved_dims, with_entry
from autopar.spmd.rewriter import Rewriter

_MOST_COPIES = 32  # in one splice
_MOST_SIBLINGS = 27  # a stencil in three dimensions
_MOST_ROWS = 4  # that are reversed or repeated one by one, as reflecting and edge pads do


def fuse(op: Op, rewriter: Rewriter) -> list[Value] | None:
    """One splice that reads through the ops that cut or joined the operands of `op`."""
    splice = Splice.of(op, rewriter)
    if splice is None or len(op.results) > 1:
        return None
    (result,), fused = op.results, op
    while (deeper := _read_through(fused, splice, rewriter)) is not None:
        splice = deeper
        fused = splice.making([result.like()], op.origin)
    if (
        len(splice.parts) == 1
        and splice.parts[0][0].shape == splice.parts[0][1].size == result.shape
    ):
        return [splice.parts[0][0]]
    if fused is op and not all(value.size for value in op.operands):
        fused = splice.making([result.like()], op.origin)
    return None if fused is op else rewriter.add(fused)


def _read_through(op: Op, splice: Splice, rewriter: Rewriter) -> Splice | None:
    """One step further back, if any operand allows it."""
    parts: list[Part] = []
    fill, deeper = splice.fill, False
    for source, copy in splice.parts:
        inner = _traced(source, rewriter)
        if inner and _belongs(op, source, inner) and len({fill, inner.fill} - {None}) < 2:
            parts += [(x, both) for x, first in inner.parts if (both := _composed(first, copy))]
            fill, deeper = fill or inner.fill, True
        else:
            parts.append((source, copy))
    return Splice(parts, fill) if deeper and 0 < len(parts) <= _MOST_COPIES else None


def _belongs(op: Op, source: Value, inner: Splice) -> bool:
    """Whether the maker of `source` works along the same dimensions as `op`, or both only shift."""
    boxes, shape = boxes_of(op), op.results[0].shape
    assert boxes is not None
    if all(x.shape == source.shape == shape for x, _ in inner.parts):
        return True
    return any(
        not x.shape[dim] == copy.size[dim] == source.shape[dim]
        for x, copy in inner.parts
        for dim in moved_dims(op, boxes)
    )


def _traced(value: Value, rewriter: Rewriter) -> Splice | None:
    """How `value` is put together from other arrays."""
    if (op := value.producer) is None or not rewriter.may_restate(op):
        return None
    if splice := Splice.of(op, rewriter):
        parts = [(x, copy) for x, copy in splice.parts if op.results[copy.target] is value]
        return splice._replace(parts=parts)
    if op.name == "rev":
        return _reversed_rows(op, rewriter)
    return _repeated_row(value, rewriter)


def _reversed_rows(op: Op, rewriter: Rewriter) -> Splice | None:
    (x,), dims = op.operands, op.params["dimensions"]
    if len(dims) != 1 or not 0 < x.shape[dims[0]] <= _MOST_ROWS:
        return None
    rows = range(x.shape[dims[0]])
    return _traced(x, rewriter) if len(rows) == 1 else _rows(x, dims[0], rows[::-1])


def _repeated_row(value: Value, rewriter: Rewriter) -> Splice | None:
    """Follows reshapes and at most one broadcast back to a row that was cut from an array."""
    row, before = value, None  # how many elements precede the dimension that the broadcast widens
    while (op := row.producer) and rewriter.may_restate(op) and not boxes_of(op):
        if op.name == "broadcast_in_dim" and op.operands[0].size != row.size:
            sizes = dict(zip(op.params["broadcast_dimensions"], op.operands[0].shape, strict=True))
            wide = [dim for dim, size in enumerate(row.shape) if size != sizes.get(dim, 1)]
            if before is not None or len(wide) > 1:
                return None
            before = math.prod(row.shape[: wide[0]])
        if not _keeps_order(op):
            return None
        row = op.operands[0]
    if row is value or row.ndim != value.ndim or not Splice.of(row.producer, rewriter):
        return None
    for dim, count in enumerate(value.shape):
        fits = with_entry(value.shape, dim, 1) == row.shape and 0 < count <= _MOST_ROWS
        if fits and before in (None, math.prod(row.shape[:dim])):
            return _traced(row, rewriter) if count == 1 else _rows(row, dim, [0] * count)
    return None


def _keeps_order(op: Op) -> bool:
    if op.name == "broadcast_in_dim":
        return list(dims := op.params["broadcast_dimensions"]) == sorted(dims)
    return op.name == "squeeze" or (op.name == "reshape" and op.params["dimensions"] is None)


def _rows(x: Value, dim: int, order: Sequence[int]) -> Splice:
    zero, size = (0,) * x.ndim, with_entry(x.shape, dim, 1)
    places = (
        (with_entry(zero, dim, old), with_entry(zero, dim, new)) for new, old in enumerate(order)
    )
    return Splice([(x, Copy(0, 0, old, new, size)) for old, new in places])


def _composed(first: Copy, second: Copy) -> Copy | None:
    """The part of `second` that reads what `first` wrote, as a copy from where that came from."""
    start = np.maximum(first.target_start, second.source_start)
    stop = np.minimum(
        np.add(first.target_start, first.size), np.add(second.source_start, second.size)
    )
    if (stop <= start).any():
        return None
    source = start - first.target_start + first.source_start
    target = start - second.source_start + second.target_start
    return Copy(0, 0, as_shape(source), as_shape(target), as_shape(stop - start))


def spliced(op: Op, rewriter: Rewriter, parts: Sequence[Part]) -> list[Value]:
    """A splice of `parts`, to stand in for `op`."""
    splice = Splice(parts).making([op.results[0].like()], op.origin)
    return fuse(splice, rewriter) or rewriter.add(splice)


def overwrite(op: Op, rewriter: Rewriter, x: Value, update: Value, start: Shape) -> list[Value]:
    """A splice of `x` with `update` written at a known place, to stand in for `op`."""
    parts = [(update, all_of(update.shape)._replace(target_start=start))]
    corner, size = (0,) * x.ndim, x.shape
    for dim, (begin, length) in enumerate(zip(start, update.shape, strict=True)):
        end = begin + length
        for at, count in ((0, begin), (end, x.shape[dim] - end)):  # what stays on either side
            place = with_entry(corner, dim, at)
            parts.append((x, Copy(0, 0, place, place, with_entry(size, dim, count))))
        corner, size = with_entry(corner, dim, begin), with_entry(size, dim, length)
    return spliced(op, rewriter, parts)


def is_periodic(op: Op, dim: int) -> bool:
    """Whether a strided slice or an interior pad does the same to every block of a dimension."""
    old, new = op.operands[0].shape[dim], op.results[0].shape[dim]
    if op.name == "slice":
        return bool(old == new * op.params["strides"][dim])
    low, high, interior = op.params["padding_config"][dim]
    return bool(min(low, high) >= 0 and low + high == interior)


def fuse_or_unstride(op: Op, rewriter: Rewriter) -> list[Value] | None:
    """A slice or pad with strides becomes two: one that is periodic, and one that copies a box."""
    if boxes_of(op) or not op.results[0].size or not op.operands[0].size:
        return fuse(op, rewriter)
    if not rewriter.may_restate(op) or all(is_periodic(op, d) for d in range(op.results[0].ndim)):
        return None
    return (_unstride_slice if op.name == "slice" else _unstride_pad)(op, rewriter)


def _unstride_slice(op: Op, rewriter: Rewriter) -> list[Value] | None:
    (x,), (y,), strides = op.operands, op.results, op.params["strides"]
    start = np.array(op.params["start_indices"])
    crop = _traced(x, rewriter)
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


def _unstride_pad(op: Op, rewriter: Rewriter) -> list[Value]:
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


def cancel_reversals(op: Op, rewriter: Rewriter) -> list[Value] | None:
    inner = op.operands[0].producer
    if inner and inner.name == op.name and rewriter.may_restate(inner):
        undone = set(inner.params["dimensions"]) == set(op.params["dimensions"])
        return inner.operands if undone else None
    return None


def join_disjoint(op: Op, rewriter: Rewriter) -> list[Value] | None:
    """A sum of zero-padded arrays that do not overlap is a splice. Slices have such gradients."""
    addends = [
        _traced(x, rewriter) if x.shape == op.results[0].shape else None for x in op.operands
    ]
    parts: list[Part] = []
    for addend in addends:
        if not addend or not addend.fill or rewriter.scalar(addend.fill) != 0:
            return None
        reads = [copy._replace(source_start=copy.target_start) for _, copy in addend.parts]
        if any(_composed(earlier, later) for _, earlier in parts for later in reads):
            return None
        parts, fill = (
            parts + [(x, copy._replace(target=0)) for x, copy in addend.parts],
            addend.fill,
        )
    if len(parts) > _MOST_COPIES or not rewriter.may_restate(op):
        return None
    return rewriter.add(Splice(parts, fill).making([op.results[0].like()], op.origin))


def merge_siblings(block: Program, rewriter: Rewriter) -> None:
    """Shifts of one array, or a few wide cuts from it, become one op.

    A halo that several need is then sent once, and their messages share permutes.
    """
    groups: dict[Hashable, list[tuple[Op, Splice]]] = {}
    for op in block.ops:
        if (splice := Splice.of(op, rewriter)) and (kind := _sibling_kind(op, splice, rewriter)):
            key = (kind, splice.parts[0][0], splice.fill, op.origin.backward, op.origin.manual)
            groups.setdefault(key, []).append((op, splice))
    replaced: dict[Op, Op | None] = {}
    for group in groups.values():
        (first, splice), results = group[0], [op.results[0] for op, _ in group]
        if 1 < len(group) <= _MOST_SIBLINGS:
            parts = [
                (x, copy._replace(target=target))
                for target, (_, sibling) in enumerate(group)
                for x, copy in sibling.parts
            ]
            replaced |= {op: None for op, _ in group}
            replaced[first] = Splice(parts, splice.fill).making(results, first.origin)
    block.ops = [kept for op in block.ops if (kept := replaced.get(op, op))]


def _sibling_kind(op: Op, splice: Splice, rewriter: Rewriter) -> Hashable:
    """Equal for splices of one array that may be merged, and None if this one stays alone."""
    source, result = splice.parts[0][0], op.results[0]
    if len(op.results) > 1 or any(x is not source for x, _ in splice.parts):
        return None
    cut = tuple(dim for dim, size in enumerate(result.shape) if size != source.shape[dim])
    if not cut:
        return "shift"
    is_wide = all(rewriter.divides_better(result.shape[dim], 1) for dim in cut)
    return cut if is_wide and not splice.fill else None
