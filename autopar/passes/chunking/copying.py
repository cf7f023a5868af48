"""Copies a program, with a scan in place of the ops of each of some loops."""

from __future__ import annotations

import dataclasses
from collections.abc import Iterator, Sequence

from autopar.errors import AutoparError
from autopar.layouts.mesh import MeshShape
from autopar.passes.cheap_ops import copy_cheap_ops
from autopar.passes.chunking.body import Setting, write_loop
from autopar.passes.chunking.finding import Loop
from autopar.passes.chunking.regions import drop_unread, pass_in
from autopar.passes.chunking.spreading import Index
from autopar.program.ir import Op, Program, Value
from autopar.program.source import short
from autopar.spmd.rewriter import Rewriter
from autopar.spmd.rule import RuleTable


class _Values(dict[Value, Value]):
    """One block's new value for each original. JAX moves masks out of a scan at their full size;
    a loop within that makes them again asks here for what they are made from."""

    def __init__(self) -> None:
        super().__init__()
        self.from_outside: list[Value] = []

    def __missing__(self, value: Value) -> Value:
        self.from_outside.append(value)
        return self.setdefault(value, value.like())


def run_all_in_pieces(
    program: Program, rules: RuleTable, mesh: MeshShape, loops: Sequence[tuple[Loop, int]]
) -> Program:
    """A new program. The loops must share no op, and none may lie within another."""
    index = Index(program, rules)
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
        for op in Program([], list(loop.ops), []).walk() if pieces > 1 else ():
            if op in heads:
                raise _entangled(loop)
            heads[op] = loop.ops[0]

    setting = Setting(index, mesh, heads)

    def copy(block: Program, values: _Values) -> Program:
        out = Rewriter(mesh, rules, {})
        values.update((x, dataclasses.replace(x)) for x in block.inputs)
        for op in _in_order(block, heads, chosen, index):
            if op in chosen:
                write_loop(*chosen[op], setting, out, values)
                continue
            operands, results = [values[x] for x in op.operands], [y.like() for y in op.results]
            inner = [_Values() for _ in op.regions]
            new = op.copy(operands, results, tuple(map(copy, op.regions, inner)))
            for x in dict.fromkeys(x for own in inner for x in own.from_outside):
                pass_in(new, values[x], [own[x] for own in inner])
            values.update(zip(op.results, out.add(new), strict=True))
        return Program(
            [values[x] for x in block.inputs], out.ops, [values[y] for y in block.outputs]
        )

    new = copy(program, _Values())
    for block in reversed(list(new.blocks())):
        for op in block.ops:
            if op.regions:
                drop_unread(op)
        copy_cheap_ops(block, Rewriter(mesh, rules, {}))
        block.drop_dead_ops()
    return new


def _in_order(
    block: Program, heads: dict[Op, Op], chosen: dict[Op, tuple[Loop, int]], index: Index
) -> Iterator[Op]:
    """The block's ops, with each loop as its first op alone, after all that it reads."""

    def needs(op: Op) -> list[Op]:
        operands: list[Value] = [
            x for own in (chosen[op][0].ops if op in chosen else [op]) for x in own.operands
        ]
        makers = {heads.get(x.producer, x.producer) for x in operands if x.producer}
        return sorted(makers - done - {op}, key=index.position.__getitem__, reverse=True)

    done: set[Op] = set()
    waiting: set[Op] = set()
    pending = [op for op in reversed(block.ops) if heads.get(op, op) is op]
    while pending:  # not recursive: what leads up to a loop can be long
        op = pending[-1]
        if op in done:
            pending.pop()
        elif missing := needs(op):
            if not waiting.isdisjoint(missing):
                raise _entangled(next(chosen[head][0] for head in waiting if head in chosen))
            waiting.add(op)
            pending += missing
        else:
            waiting.discard(op)
            done.add(op)
            yield op


def _entangled(loop: Loop) -> AutoparError:
    return AutoparError(
        f"The loop at {_line(loop)} overlaps another, or each needs the other's results. "
        "Run one in pieces, and look for the other in the new program."
    )


def _line(loop: Loop) -> str:
    return short(loop.origin.source)
