"""Keeps a dimension split while its size is slightly off, as in `x[1:] - x[:-1]`.

No mesh divides those n - 1 rows. So every value that shares them is held in a frame of n rows,
at the offset where the least has to move. The spare rows hold garbage: whatever reduces over the
dimension masks them first, and whatever cannot work in the frame gets the rows cut out again.
"""

from __future__ import annotations

import math
from collections import Counter
from collections.abc import Iterator
from dataclasses import dataclass, field

import jax.numpy as jnp
from jax import Array, lax

from autopar.exchange.device import neutral
from autopar.exchange.routing import Copy
from autopar.layouts.layout import Reduction, Shape
from autopar.program.ir import Op, Origin, Program, Value
from autopar.rules.boxes import Part, Splice, all_of, boxes_of, moved_dims, with_entry
from autopar.spmd.rewriter import Rewriter
from autopar.spmd.signature import can_be_summed

Users = dict[Value, list[tuple[Op | Program, int]]]
# The largest share of a frame that may be spare, without and with a matmul to pay for it.
_MOST_SPARE, _MOST_SPARE_IN_PRODUCTS = 1 / 4, 1 / 8


@dataclass
class _Span:
    """One dimension, through all values that share it."""

    size: int
    dims: dict[Value, int] = field(default_factory=dict)
    # Ops that work in the frame, and the arrays (operands, then results) in which they see it.
    inside: dict[Op, set[int]] = field(default_factory=dict)
    reduces: dict[Op, Reduction] = field(default_factory=dict)
    # Each place where a splice moves rows into or out of the span: the size on its other side,
    # and for each offset how many elements would then stay where they are.
    borders: list[tuple[int, Counter[int]]] = field(default_factory=list)
    border_bytes: int = 0
    leaving_bytes: int = 0  # of values that other ops need without the frame
    is_heavy: bool = False
    is_tangled: bool = False  # some array or op has the dimension twice


def frame_uneven_dims(block: Program, rewriter: Rewriter) -> None:
    seen: set[tuple[Value, int]] = set()
    while framed := next(_worth_framing(block, rewriter, seen), None):
        _put_in_frame(block, rewriter, *framed)


def _worth_framing(
    block: Program, rewriter: Rewriter, seen: set[tuple[Value, int]]
) -> Iterator[tuple[_Span, int, int]]:
    """Spans in program order, each with the size of its frame and its offset there."""
    users: Users = {}
    for value, dim in _uneven_dims(block, rewriter):
        if (value, dim) in seen:
            continue
        users = users or _users(block)
        span = _explore(value, dim, users, rewriter)
        seen.update(span.dims.items())
        frames = [size for size, _ in span.borders if _can_frame(span.size, size, rewriter)]
        if span.is_tangled or not frames or span.leaving_bytes >= span.border_bytes:
            continue
        # Framing makes splices. It ends because each frame also enlarges some op that is not one.
        if all(Splice.of(op, rewriter) for op in span.inside):
            continue
        spare = min(frames) - span.size
        if not span.is_heavy or spare <= min(frames) * _MOST_SPARE_IN_PRODUCTS:
            staying = sum((counts for _, counts in span.borders), Counter[int]())
            offsets = {min(max(offset, 0), spare) for offset in staying}
            yield span, min(frames), min(sorted(offsets), key=lambda at: _moved(staying, at))


def _moved(staying: Counter[int], offset: int) -> int:
    return sum(abs(other - offset) * count for other, count in staying.items())


def _can_frame(size: int, frame: int, rewriter: Rewriter) -> bool:
    return 0 < frame - size <= frame * _MOST_SPARE and rewriter.divides_better(frame, size)


def _uneven_dims(block: Program, rewriter: Rewriter) -> Iterator[tuple[Value, int]]:
    """Dimensions that a splice cuts from, or pastes into, one that is a little longer."""
    for op in block.ops:
        splice = None if op.origin.manual else Splice.of(op, rewriter)
        for source, copy in splice.parts if splice else ():
            target = op.results[copy.target]
            for value, other in ((target, source), (source, target)):
                for dim, size in enumerate(value.shape):
                    if _can_frame(size, other.shape[dim], rewriter):
                        yield value, dim


def _users(block: Program) -> Users:
    users: Users = {value: [] for value in block.inputs}
    for op in block.ops:
        users |= {result: [] for result in op.results}
        for position, value in enumerate(op.operands):
            users[value].append((op, position))
    for position, value in enumerate(block.outputs):
        users[value].append((block, position))
    return users


def _explore(start: Value, start_dim: int, users: Users, rewriter: Rewriter) -> _Span:
    span = _Span(start.shape[start_dim])
    pending = [(start, start_dim)]
    while pending:
        value, dim = pending.pop()
        if value in span.dims:
            span.is_tangled |= span.dims[value] != dim
            continue
        span.dims[value] = dim
        if op := value.producer:
            pending += _enter(span, op, len(op.operands) + op.results.index(value), dim, rewriter)
        leaves = False
        for user, position in users[value]:
            shared = _enter(span, user, position, dim, rewriter) if isinstance(user, Op) else []
            pending += shared
            leaves |= not shared
        span.leaving_bytes += value.nbytes * leaves
    return span


def _enter(
    span: _Span, op: Op, array: int, dim: int, rewriter: Rewriter
) -> list[tuple[Value, int]]:
    """Adds an op to the span if it can work in the frame. Returns where it has the dimension."""
    arrays = [*op.operands, *op.results]
    if (splice := Splice.of(op, rewriter)) and (boxes := boxes_of(op)):
        if dim in moved_dims(op, boxes):
            _add_border(span, op, splice, array, dim)
            places = [(array, dim)]
        else:
            places = [(index, dim) for index, value in enumerate(arrays) if value.ndim]
    else:
        places = _paddable(span, op, array, dim, rewriter)
    if places:
        span.inside.setdefault(op, set()).update(index for index, _ in places)
    return [(arrays[index], at) for index, at in places]


def _add_border(span: _Span, op: Op, splice: Splice, array: int, dim: int) -> None:
    value = (*op.operands, *op.results)[array]
    span.border_bytes = max(span.border_bytes, value.nbytes)
    for source, copy in splice.parts:
        target, shift = op.results[copy.target], copy.source_start[dim] - copy.target_start[dim]
        row = math.prod(copy.size) // copy.size[dim]
        if value in (source, target):
            other, offset = (source, shift) if value is target else (target, -shift)
            span.borders.append((other.shape[dim], Counter({offset: row})))


def _paddable(
    span: _Span, op: Op, array: int, dim: int, rewriter: Rewriter
) -> list[tuple[int, int]]:
    """Where `op` has the factor that this dimension is, if that factor can simply grow."""
    padding = rewriter.traits(op).padding
    if padding is None or op.result_pin or op.operand_pin:
        return []
    signature = rewriter.signature(op)
    named = [*signature.operands, *signature.results]
    if len(factors := named[array][dim]) != 1:
        return []
    factor, arrays = signature.factors[factors[0]], [*op.operands, *op.results]
    places = [
        (i, d) for i, dims in enumerate(named) for d, has in enumerate(dims) if factors[0] in has
    ]
    alone = all(named[i][d] == factors and arrays[i].shape[d] == span.size for i, d in places)
    masks = padding.masks if factor.split.exchange else factor.split.reduction
    if not alone or (factor.split.exchange and not masks) or not padding.allows(op, factor.name):
        return []
    if not all(can_be_summed(arrays[i]) for i, _ in places):  # a frame starts as zeros
        return []
    span.is_heavy |= bool(signature.flops)
    span.is_tangled |= op in span.inside and array not in span.inside[op]
    if masks:
        span.reduces[op] = masks
    return places


def _put_in_frame(block: Program, rewriter: Rewriter, span: _Span, frame: int, offset: int) -> None:
    framed = {x: Value(with_entry(x.shape, dim, frame), x.dtype) for x, dim in span.dims.items()}
    needed_bare = {
        value
        for value, uses in _users(block).items()
        for user, position in uses
        if not (isinstance(user, Op) and position in span.inside.get(user, ()))
    }

    def box(value: Value) -> tuple[Copy, Shape]:
        return all_of(value.shape), with_entry((0,) * value.ndim, span.dims[value], offset)

    def paste(value: Value, origin: Origin) -> None:
        copy, start = box(value)
        splice = Splice([(value, copy._replace(target_start=start))])
        rewriter.add(splice.making([framed[value]], origin))

    def cut_out(value: Value, origin: Origin) -> None:
        copy, start = box(value)
        splice = Splice([(framed[value], copy._replace(source_start=start))])
        rewriter.add(splice.making([value], origin))

    rewriter.ops = []
    for value in filter(framed.__contains__, block.inputs):
        paste(value, next(iter(span.inside)).origin)
    for op in block.ops:
        inside = span.inside.get(op, set())
        rewriter.add(_in_frame(op, span, framed, offset, rewriter) if inside else op)
        for index, value in enumerate(op.results, len(op.operands)):
            if value in framed and index not in inside:
                paste(value, op.origin)
            elif value in framed and value in needed_bare:
                cut_out(value, op.origin)
    block.ops = rewriter.ops


def _in_frame(
    op: Op, span: _Span, framed: dict[Value, Value], offset: int, rewriter: Rewriter
) -> Op:
    arrays = enumerate((*op.operands, *op.results))
    new = [framed[value] if index in span.inside[op] else value for index, value in arrays]
    operands, results = new[: len(op.operands)], new[len(op.operands) :]
    if splice := Splice.of(op, rewriter):
        parts = [
            _reframed(source, copy, op.results[copy.target], span, framed, offset)
            for source, copy in splice.parts
        ]
        return Splice(parts, splice.fill).making(results, op.origin)
    if how := span.reduces.get(op):
        rows = range(offset, offset + span.size)
        for index, value in enumerate(op.operands):
            if index in span.inside[op]:
                operands[index] = _masked(framed[value], span.dims[value], rows, how, op, rewriter)
    padded, padding = op.copy(operands, results), rewriter.traits(op).padding
    assert padding is not None
    padded.params = op.params | padding.params(padded)
    return padded


def _reframed(
    source: Value, copy: Copy, target: Value, span: _Span, framed: dict[Value, Value], offset: int
) -> Part:
    def shifted(start: Shape, value: Value) -> Shape:
        dim = span.dims.get(value)
        return start if dim is None else with_entry(start, dim, start[dim] + offset)

    old, new = shifted(copy.source_start, source), shifted(copy.target_start, target)
    source, size = framed.get(source, source), copy.size
    if (dim := span.dims.get(target)) is not None:
        frame = framed[target].shape[dim]
        if old[dim] == new[dim] and size[dim] == span.size and source.shape[dim] == frame:
            # The rows stay where they are. With the spare ones, nothing moves along them at all.
            old, new = with_entry(old, dim, 0), with_entry(new, dim, 0)
            size = with_entry(size, dim, frame)
    return source, copy._replace(source_start=old, target_start=new, size=size)


def _masked(x: Value, dim: int, rows: range, how: Reduction, op: Op, rewriter: Rewriter) -> Value:
    def mask(x: Array) -> Array:
        row = lax.broadcasted_iota(jnp.int32, x.shape, dim)
        real = (row >= rows.start) & (row < rows.stop)
        return lax.select(real, x, lax.full(x.shape, neutral(how, x.dtype), x.dtype))

    return rewriter.call(mask, [x], op.origin)[0]
