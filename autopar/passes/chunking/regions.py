"""Adds and drops the operands that an op's regions all see unchanged. They come first among the
regions' inputs: all of a branch's or a call's, and the `consts` of a loop."""

from __future__ import annotations

from collections.abc import Sequence

from autopar.program.ir import Op, Value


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
