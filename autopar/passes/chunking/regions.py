"""Finds, adds and drops the operands that an op's regions all see unchanged. They come first among
the regions' inputs: all of a branch's or a call's, and the `consts` of a loop."""

from __future__ import annotations

from collections.abc import Callable, Sequence
from typing import Any

import numpy as np
from jax import lax
from jax.extend.core.primitives import scan_p

from autopar.program.ir import Op, Origin, Program, Value
from autopar.spmd.rewriter import Rewriter

# From a builder, the trip's number and the carries, the next carries.
Trip = Callable[[Rewriter, Value, list[Value]], list[Value]]


def add_scan(
    out: Rewriter, length: int, starts: list[Value], trip: Trip, origin: Origin, **params: Any
) -> list[Value]:
    """The last carries. `trip` may read any value of the blocks around, as a closure does."""
    inner, number = Rewriter(out.mesh, out.rules, {}), Value((), np.dtype(np.int32))
    carries = [x.like() for x in starts]
    outputs = trip(inner, number, list(carries))
    own = {number, *carries, *(y for op in inner.ops for y in op.results)}
    read = (*(x for op in inner.ops for x in op.operands), *outputs)
    consts = {x: x.like() for x in read if x not in own}
    for op in inner.ops:
        op.operands = [consts.get(x, x) for x in op.operands]
    outputs = [consts.get(y, y) for y in outputs]
    body = Program([*consts.values(), *carries, number], inner.ops, outputs)
    (numbers,) = out.call(lambda: lax.iota(np.int32, length), [], origin)
    counts = {"length": length, "consts": len(consts), "carry": len(starts)}
    params = {"reverse": False, "unroll": 1, **counts, **params}
    operands, results = [*consts, *starts, numbers], [x.like() for x in starts]
    return out.add(Op("scan", operands, results, params, origin, scan_p, (body,)))


def pass_in(op: Op, operand: Value, inside: Sequence[Value]) -> None:
    """`inside` has the new input of each region."""
    op.operands.insert(_selectors(op), operand)
    for region, value in zip(op.regions, inside, strict=True):
        region.inputs.insert(0, value)
    _recount(op, 1)


def drop_unread(op: Op) -> None:
    read = {x for r in op.regions for inner in r.ops for x in inner.operands}
    read.update(y for region in op.regions for y in region.outputs)
    for i in reversed(range(op.params.get("consts", len(op.regions[0].inputs)))):
        if read.isdisjoint(region.inputs[i] for region in op.regions):
            del op.operands[_selectors(op) + i]
            for region in op.regions:
                del region.inputs[i]
            _recount(op, -1)


def _selectors(op: Op) -> int:
    """How many operands come before those that the regions take."""
    return len(op.operands) - len(op.regions[0].inputs)


def _recount(op: Op, change: int) -> None:
    if "consts" in op.params:
        op.params = op.params | {"consts": op.params["consts"] + change}
