"""Follows one dimension through all the values and ops that could hold it with spare rows."""

from __future__ import annotations

import math
from collections import Counter
from dataclasses import dataclass, field

from autopar.layouts.layout import Reduction
from autopar.passes.editor import Editor
from autopar.program.ir import Op, Value
from autopar.rules.boxes import Splice, moved_dims
from autopar.spmd.rewriter import Rewriter
from autopar.spmd.signature import can_be_summed


@dataclass
class Span:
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


def explore(start: Value, start_dim: int, editor: Editor, rewriter: Rewriter) -> Span:
    """The span that holds this dimension of a value."""
    span = Span(start.shape[start_dim])
    pending = [(start, start_dim)]

    def enter(op: Op, array: int, dim: int) -> bool:
        if array not in span.inside.get(op, ()):
            pending.extend(_enter(span, op, array, dim, rewriter))
        return array in span.inside.get(op, ())

    while pending:
        value, dim = pending.pop()
        if value in span.dims:
            span.is_tangled |= span.dims[value] != dim
            continue
        span.dims[value] = dim
        if op := value.producer:
            enter(op, len(op.operands) + op.results.index(value), dim)
        uses = editor.users[value]
        inside = [isinstance(user, Op) and enter(user, position, dim) for user, position in uses]
        span.leaving_bytes += 0 if all(inside) else value.nbytes
    return span


def _enter(span: Span, op: Op, array: int, dim: int, rewriter: Rewriter) -> list[tuple[Value, int]]:
    """Adds an op to the span if it can work in the frame. Returns where it has the dimension."""
    arrays = [*op.operands, *op.results]
    if (splice := Splice.of(op, rewriter)) and (boxes := rewriter.boxes(op)):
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


def _add_border(span: Span, op: Op, splice: Splice, array: int, dim: int) -> None:
    value = (*op.operands, *op.results)[array]
    span.border_bytes = max(span.border_bytes, value.nbytes)
    for source, copy in splice.parts:
        target, shift = op.results[copy.target], copy.source_start[dim] - copy.target_start[dim]
        row = math.prod(copy.size) // copy.size[dim]
        if value in (source, target):
            other, offset = (source, shift) if value is target else (target, -shift)
            span.borders.append((other.shape[dim], Counter({offset: row})))


def _paddable(
    span: Span, op: Op, array: int, dim: int, rewriter: Rewriter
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
