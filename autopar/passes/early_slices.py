"""Moves a slice of a few sorted rows up to their sort, which can then sort in blocks.

(-sort(-x))[:k]    ->  -(sort(-x)[:k])
x[argsort(x)][:k]  ->  x[argsort(x)[:k]]
"""

from __future__ import annotations

import functools
from typing import NamedTuple

from jax import lax

from autopar.analysis.rows import SharedRows, shared_rows
from autopar.ir.program import Op, Origin, Program, Value
from autopar.ir.transform import edit
from autopar.rules.boxes import with_entry
from autopar.rules.rewrites.fusion import reversed_dims
from autopar.spmd.rewriter import Rewriter

_MOST_STEPS = 16  # between a sort and a slice


class _Sorted(NamedTuple):
    dim: int
    steps: int = 0  # since the sort
    maker: SharedRows | None = None


def slice_early(block: Program, rewriter: Rewriter) -> None:
    found = _sorted_values(block, rewriter)

    @functools.cache
    def rows(x: Value, dim: int, start: int, stop: int, origin: Origin) -> Value:
        if x not in found or found[x].dim != dim or (maker := found[x].maker) is None:
            return rewriter.call(lambda z: lax.slice_in_dim(z, start, stop, 1, dim), [x], origin)[0]
        pairs = zip(maker.op.operands, maker.operands, strict=True)
        operands = [y if d is None else rows(y, d, start, stop, origin) for y, d in pairs]
        return maker.on(operands, stop - start, rewriter)

    def visit(op: Op, operands: list[Value]) -> list[Value] | None:
        if op.name != "slice" or not (own := found.get(x := operands[0])) or not own.maker:
            return None
        dim, starts, stops = own.dim, op.params["start_indices"], op.params["limit_indices"]
        start, stop, size = starts[dim], stops[dim], x.shape[dim]
        is_head = start < stop and rewriter.is_few(min(stop, size - start), size)
        if not (is_head and rewriter.may_restate(op)):
            return None
        box = with_entry(starts, dim, 0), with_entry(stops, dim, stop - start), op.params["strides"]
        few = rows(x, dim, start, stop, op.origin)
        return rewriter.call(lambda z: lax.slice(z, *box), [few], op.origin)

    if found:
        edit(block, visit, rewriter)


def _sorted_values(block: Program, rewriter: Rewriter) -> dict[Value, _Sorted]:
    """The results of sorts, and what is made from them row by row."""
    found: dict[Value, _Sorted] = {}
    for op in block.ops:
        if op.name == "sort":
            found |= dict.fromkeys(op.results, _Sorted(op.params["dimension"]))
        for x in op.operands:
            if (own := found.get(x)) is None or own.steps == _MOST_STEPS:
                continue
            if not own.steps and reversed_dims(op, rewriter) == (own.dim,):
                found[op.results[0]] = own
            elif (maker := shared_rows(op, x, own.dim, rewriter)) and maker.result is not None:
                found[op.results[0]] = _Sorted(maker.result, own.steps + 1, maker)
    return found
