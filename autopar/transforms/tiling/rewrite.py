"""Copies a program, with a scan in place of the ops of each of some loops."""

from __future__ import annotations

import dataclasses
from collections.abc import Sequence
from graphlib import CycleError

from autopar.errors import AutoparError
from autopar.ir.program import Op, Program, Value
from autopar.ir.scan import drop_unread, pass_in
from autopar.ir.source import short
from autopar.ir.transform import transform
from autopar.passes.cheap_ops import copy_cheap_ops
from autopar.spmd.rewriter import Rewriter
from autopar.transforms.tiling.body import Setting, write_loop
from autopar.transforms.tiling.loops import Loop
from autopar.transforms.tiling.propagation import Index
from autopar.traversal import post_order


class _Values(dict[Value, Value]):
    """One block's new value for each original. JAX moves masks out of a scan at their full size;
    a loop within that makes them again asks here for what they are made from."""

    def __init__(self) -> None:
        super().__init__()
        self.from_outside: list[Value] = []

    def __missing__(self, value: Value) -> Value:
        self.from_outside.append(value)
        return self.setdefault(value, value.like())


def run_all_in_pieces(index: Index, loops: Sequence[tuple[Loop, int]]) -> Program:
    """A new program. The loops must share no op, and none may lie within another."""
    mesh, rules = index.graph.mesh, index.rules
    for loop, pieces in loops:
        if loop.ops[0] not in index.block_of:
            raise AutoparError(f"The loop at {_line(loop)} was found in another program.")
        if pieces < 1 or loop.size % pieces:
            raise AutoparError(
                f"The work at {_line(loop)} cannot run in {pieces} pieces. "
                f"Use a count that divides {loop.size}."
            )
    chosen = {loop.ops[0]: (loop, pieces) for loop, pieces in loops if pieces > 1}
    heads: dict[Op, Op] = {}  # for each op in a loop, that loop's first
    for loop, pieces in loops:
        for op in loop.walk() if pieces > 1 else ():
            if op in heads:
                raise _entangled(loop)
            heads[op] = loop.ops[0]

    setting = Setting(index, mesh, heads)

    def copy(block: Program, values: _Values) -> Program:
        out = Rewriter(mesh, rules)
        values.update((x, dataclasses.replace(x)) for x in block.inputs)

        def visit(op: Op, operands: list[Value]) -> list[Value]:
            if op in chosen:
                write_loop(*chosen[op], setting, out, values)
                return []
            inner = [_Values() for _ in op.regions]
            regions = tuple(map(copy, op.regions, inner))
            new = op.copy(operands, [y.like() for y in op.results], regions)
            for x in dict.fromkeys(x for own in inner for x in own.from_outside):
                pass_in(new, values[x], [own[x] for own in inner])
            return out.add(new)

        order = post_order((op for op in block.ops if heads.get(op, op) is op), needs)
        return transform(block, visit, out, values, order)

    def needs(op: Op) -> list[Op]:
        """Each loop is its first op alone, and comes after all that it reads."""
        ops = chosen[op][0].ops if op in chosen else [op]
        makers = {heads.get(x.producer, x.producer) for y in ops for x in y.operands if x.producer}
        return sorted(makers - {op}, key=index.position.__getitem__)

    try:
        new = copy(index.program, _Values())
    except CycleError as error:
        raise _entangled(next(chosen[op][0] for op in error.args[1] if op in chosen)) from None
    for block in reversed(list(new.blocks())):
        for op in block.ops:
            if op.regions:
                drop_unread(op)
        copy_cheap_ops(block, Rewriter(mesh, rules))
        block.drop_dead_ops()
    return new


def _entangled(loop: Loop) -> AutoparError:
    return AutoparError(
        f"The loop at {_line(loop)} overlaps another, or each needs the other's results. "
        "Run one in pieces, and look for the other in the new program."
    )


def _line(loop: Loop) -> str:
    return short(loop.origin.source)
