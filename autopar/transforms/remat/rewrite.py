"""Copies the chosen ops of the forward pass into the backward pass, just before they are needed."""

from __future__ import annotations

import dataclasses
from collections.abc import Callable, Collection, Iterable, Sequence
from typing import Any

from autopar.ir.program import Op, Program, Value
from autopar.ir.scan import Inputs, Scan
from autopar.ir.transform import barrier
from autopar.spmd.graph import Graph
from autopar.transforms.remat.segments import find_layers
from autopar.traversal import reachable


def recompute(graph: Graph, chosen: Collection[Op]) -> Program:
    """A new program, in which these ops run twice if their layer can repeat them."""
    copies: dict[Any, Any] = {}
    program, unrolled = graph.program.copy(copies), dict[Program, list[_Repeat]]()
    for layer in find_layers(graph):
        ops = [copies[op] for op in layer.ops if op in chosen and op not in layer.fixed]
        repeat = _Repeat(ops, {copies[x] for x in layer.free})
        if ops and layer.scans:
            forward, backward = (Scan(copies[scan.op]) for scan in layer.scans[:2])
            _rewrite_scans(forward, backward, {copies[x] for x in layer.scans.stacks}, repeat)
        elif ops:
            unrolled.setdefault(copies[layer.block], []).append(repeat)
    for block, repeats in unrolled.items():
        _rewrite_unrolled(block, repeats, graph)
    for block in reversed(list(program.blocks())):
        block.drop_dead_ops()
    return program


class _Repeat:
    """One layer's second run. Each of its ops is copied when a result of it is first read."""

    def __init__(self, ops: Sequence[Op], free: Collection[Value]) -> None:
        self.ops, self._order = ops, {op: at for at, op in enumerate(ops)}
        self.made = {value: op for op in ops for value in op.results if value not in free}
        self._again: dict[Value, Value] = {}

    def read(self, value: Value, kept: Callable[[Value], Value], into: list[Op]) -> Value:
        """`kept` gives the backward pass's form of a value that is not computed again."""

        def makers(values: Iterable[Value]) -> list[Op]:
            return [self.made[x] for x in values if x in self.made and x not in self._again]

        missing = reachable(makers([value]), lambda op: makers(op.operands))
        for op in sorted(missing, key=self._order.__getitem__):
            operands = [self._again[x] if x in self.made else kept(x) for x in op.operands]
            again = op.copy(
                operands, [y.like() for y in op.results], tuple(r.copy() for r in op.regions)
            )
            for each in again.walk():
                each.origin = dataclasses.replace(each.origin, recomputed=True)
            self._again.update(zip(op.results, again.results, strict=True))
            into.append(again)
        return self._again[value] if value in self.made else kept(value)


def _rewrite_scans(forward: Scan, backward: Scan, stacks: set[Value], repeat: _Repeat) -> None:
    """The backward scan reads the stacks that are still kept, and the forward scan's operands."""
    consts, carries, xs = backward.given
    residual = {stack: value for stack, value in forward.made.ys if stack in stacks}
    stale = {inside: residual[stack] for stack, inside in xs if stack in residual}
    xs = [(stack, inside) for stack, inside in xs if stack not in residual]
    ys = [(stack, value) for stack, value in forward.made.ys if stack not in residual]
    given = forward.given
    outside = {inside: operand for operand, inside in (*given.consts, *given.xs)}
    constants = set(forward.inputs.consts)

    def kept(value: Value) -> Value:
        source = outside.get(value) or next((stack for stack, y in ys if y is value), None)
        if source is None:
            source = Value((forward.length, *value.shape), value.dtype, forward.op)
            ys.append((source, value))
        operands = consts if value in constants else xs
        if (inside := next((x for operand, x in operands if operand is source), None)) is None:
            operands.append((source, inside := value.like()))
        return inside

    later, ops = backward.body, list[Op]()

    def renewed(values: Iterable[Value]) -> list[Value]:
        return [repeat.read(stale[x], kept, ops) if x in stale else x for x in values]

    for op in later.ops:
        op.operands = renewed(op.operands)
        ops.append(op)
    later.ops, later.outputs = ops, renewed(later.outputs)
    backward.rewire(Inputs(consts, carries, xs), backward.made.ys)
    forward.rewire(given, ys)


def _rewrite_unrolled(block: Program, repeats: Sequence[_Repeat], graph: Graph) -> None:
    """Each layer's second run starts from a barrier, which the gradients so far pass too.

    Without it XLA would merge the two runs, or start the second at once.
    """
    owner = {value: repeat for repeat in repeats for value in repeat.made}
    last_read = {value: at for at, op in enumerate(block.ops) for value in op.operands}
    last_read |= dict.fromkeys(block.outputs, len(block.ops))
    passed: dict[Value, Value] = {}  # gradients, as they have come out of a barrier
    operands: dict[_Repeat, dict[Value, Value]] = {}  # of each second run, likewise
    newest: dict[Value, Value] = {}  # the same for all layers, for the backward pass to share
    recent: list[Value] = []
    ops: list[Op] = []

    def start(repeat: _Repeat, at: int, reader: Op) -> None:
        needed = dict.fromkeys(x for op in repeat.ops for x in op.operands if x not in repeat.made)
        gradients = [value for value in recent if last_read.get(value, -1) >= at]
        given = [*needed, *(passed.get(value, value) for value in gradients)]
        ops.append(barrier(given, reader.origin))
        operands[repeat] = dict(zip(needed, ops[-1].results, strict=False))
        newest.update(operands[repeat])
        passed.update(zip(gradients, ops[-1].results[len(needed) :], strict=True))
        recent.clear()

    for at, op in enumerate(block.ops):
        is_late = not op.origin.is_forward
        for repeat in filter(None, map(owner.get, op.operands if is_late else ())):
            if repeat not in operands:
                start(repeat, at, op)
        op.operands = [
            owner[x].read(x, operands[owner[x]].__getitem__, ops)
            if is_late and x in owner
            else passed.get(x) or (newest.get(x, x) if is_late else x)
            for x in op.operands
        ]
        ops.append(op)
        if op.origin.backward and not graph.rules.rule_for(op).traits.cheap:
            recent += (value for value in op.results if value.ndim and not value.on_host)
    block.ops, block.outputs = ops, [passed.get(value, value) for value in block.outputs]
