"""Fuses chains of slices, pads and concatenations into one `splice`.

Their intermediate sizes (n - 1, n + 2) seldom divide by the mesh, and each link would move data.
"""

from __future__ import annotations

import math
from collections.abc import Sequence

import numpy as np

from autopar.exchange.routing import Copy
from autopar.ir.program import Op, Value
from autopar.layouts.layout import Shape
from autopar.rules.boxes import Part, Splice, all_of, as_shape, moved_dims, with_entry
from autopar.spmd.rewriter import Rewriter

_MOST_COPIES = 32  # in one splice
_MOST_STEPS = 16  # that one op looks back along a chain, so that a long chain takes linear time
_MOST_ROWS = 4  # that are reversed or repeated one by one, as reflecting and edge pads do


def fuse(op: Op, rewriter: Rewriter) -> list[Value] | None:
    """One splice that reads through the ops that cut or joined the operands of `op`."""
    splice = Splice.of(op, rewriter)
    if splice is None or len(op.results) > 1:
        return None
    (result,), fused = op.results, op
    for _ in range(_MOST_STEPS):
        if (deeper := _read_through(fused, splice, rewriter)) is None:
            break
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
        inner = traced(source, rewriter)
        if inner and _belongs(op, source, inner, rewriter) and len({fill, inner.fill} - {None}) < 2:
            parts += [(x, both) for x, first in inner.parts if (both := _composed(first, copy))]
            fill, deeper = fill or inner.fill, True
        else:
            parts.append((source, copy))
    parts = _joined(parts)
    return Splice(parts, fill) if deeper and 0 < len(parts) <= _MOST_COPIES else None


def _joined(parts: Sequence[Part]) -> list[Part]:
    """Makes one of two copies in a row if the second goes on where the first ends."""
    joined = list(parts[:1])
    for x, copy in parts[1:]:
        source, last = joined[-1]
        for dim, size in enumerate(last.size if x is source else ()):
            starts = last.source_start, last.target_start
            a, b = (with_entry(at, dim, at[dim] + size) for at in starts)
            rest = with_entry(last.size, dim, copy.size[dim])
            if copy == last._replace(source_start=a, target_start=b, size=rest):
                joined[-1] = (
                    x,
                    last._replace(size=with_entry(last.size, dim, size + copy.size[dim])),
                )
                break
        else:
            joined.append((x, copy))
    return joined


def _belongs(op: Op, source: Value, inner: Splice, rewriter: Rewriter) -> bool:
    """Whether the maker of `source` works along the same dimensions as `op`, or both only shift."""
    boxes, shape = rewriter.boxes(op), op.results[0].shape
    assert boxes is not None
    if all(x.shape == source.shape == shape for x, _ in inner.parts):
        return True
    return any(
        not x.shape[dim] == copy.size[dim] == source.shape[dim]
        for x, copy in inner.parts
        for dim in moved_dims(op, boxes)
    )


def traced(value: Value, rewriter: Rewriter) -> Splice | None:
    """How `value` is put together from other arrays."""
    if (op := value.producer) is None:
        return None
    if splice := Splice.of(op, rewriter):
        parts = [(x, copy) for x, copy in splice.parts if op.results[copy.target] is value]
        return splice._replace(parts=parts)
    if dims := reversed_dims(op, rewriter):
        (x,), count = op.operands, value.shape[dims[0]]
        is_short = len(dims) == 1 and 0 < count <= _MOST_ROWS
        return _rows(x, dims[0], range(count)[::-1]) if is_short else None
    return _repeated_row(value, rewriter)


def reversed_dims(op: Op | None, rewriter: Rewriter) -> tuple[int, ...]:
    """The dimensions along which an op reverses its one operand, if it may be restated."""
    if op is None or len(op.operands) != 1 or len(op.results) != 1:
        return ()
    boxes = rewriter.boxes(op)
    return boxes.mirrored if boxes and rewriter.may_restate(op) else ()


def _repeated_row(value: Value, rewriter: Rewriter) -> Splice | None:
    """Follows reshapes and at most one broadcast back to a row that was cut from an array."""
    row, before = value, None  # how many elements precede the dimension that the broadcast widens
    for _ in range(_MOST_STEPS):
        op = row.producer
        if not (op and (repeats := rewriter.meaning(op).repeats) and rewriter.may_restate(op)):
            break
        if (wide := repeats(op)) is None or len(wide) + (before is not None) > 1:
            return None
        row, before = op.operands[0], math.prod(row.shape[: wide[0]]) if wide else before
    if row is value or row.ndim != value.ndim or not Splice.of(row.producer, rewriter):
        return None
    for dim, count in enumerate(value.shape):
        fits = with_entry(value.shape, dim, 1) == row.shape and 0 < count <= _MOST_ROWS
        if fits and before in (None, math.prod(row.shape[:dim])):
            return traced(row, rewriter) if count == 1 else _rows(row, dim, [0] * count)
    return None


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


def cancel_reversals(op: Op, rewriter: Rewriter) -> list[Value] | None:
    """A reversal of single rows does nothing, and one may undo another."""
    (x,), dims = op.operands, reversed_dims(op, rewriter)
    if dims and all(x.shape[dim] == 1 for dim in dims):
        return [x]
    undone = dims and set(reversed_dims(x.producer, rewriter)) == set(dims)
    return x.producer.operands if x.producer and undone else None


def skip_whole_part(op: Op, rewriter: Rewriter) -> list[Value] | None:
    """The one part of a split that is not empty is the operand. An edge pad's gradient has such
    splits for the dimensions that it leaves alone."""
    (x,) = op.operands
    if not x.size or all(y.shape != x.shape for y in op.results) or not rewriter.may_restate(op):
        return None
    parts = rewriter.add(op.copy([x], [y.like() for y in op.results]))
    return [x if y.size else y for y in parts]


def _is_made_of_nothing(value: Value, rewriter: Rewriter) -> bool:
    """Whether it holds only the zeros of an empty sum, and of pads around them."""
    for _ in range(_MOST_STEPS):
        if not value.size or (op := value.producer) is None or not rewriter.may_restate(op):
            break
        traits, boxes = rewriter.meaning(op), rewriter.boxes(op)
        fills = op.operands[1:] if boxes and boxes.fills else []
        is_linear = (boxes or traits.repeats or traits.sums) and len(op.operands) == len(fills) + 1
        if not is_linear or any(rewriter.scalar(fill) != 0 for fill in fills):
            break
        value = op.operands[0]
    return not value.size


def join_disjoint(op: Op, rewriter: Rewriter) -> list[Value] | None:
    """A sum of zero-padded arrays that do not overlap is a splice. Slices have such gradients."""
    for x, other in (op.operands, op.operands[::-1]):
        if x.shape == op.results[0].shape and _is_made_of_nothing(other, rewriter):
            return [x]
    addends = [traced(x, rewriter) if x.shape == op.results[0].shape else None for x in op.operands]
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
