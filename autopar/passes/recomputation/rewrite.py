"""Copies the chosen ops of the forward pass into the backward pass, just before they are needed."""

from __future__ import annotations

import dataclasses
from collections.abc import Callable, Collection, Iterable, Sequence

from autopar.passes.recomputation.layers import Layer, Scans, find_layers, first_stack
from autopar.program.ir import Op, Program, Value
from autopar.spmd.rule import RuleTable


def recompute(program: Program, rules: RuleTable, positions: Collection[int]) -> Program:
    """A new program, in which the ops at these positions of `program.walk()` run twice."""
    program, wanted = program.copy(), set(positions)
    chosen = {op for at, op in enumerate(program.walk()) if at in wanted}
    unrolled: dict[Program, list[_Repeat]] = {}
    for layer in list(find_layers(program, rules)):
        if ops := [op for op in layer.ops if op in chosen and op not in layer.fixed]:
            if layer.scans:
                _rewrite_scans(layer.scans, _Repeat(layer, ops))
            else:
                unrolled.setdefault(layer.block, []).append(_Repeat(layer, ops))
    for block, repeats in unrolled.items():
        _rewrite_unrolled(block, repeats, rules)
    for block in reversed(list(program.blocks())):
        block.drop_dead_ops()
    return program


class _Repeat:
    """One layer's second run. Each of its ops is copied when a result of it is first read."""

    def __init__(self, layer: Layer, ops: Sequence[Op]) -> None:
        self.ops, self._order = ops, {op: at for at, op in enumerate(ops)}
        self.made = {value: op for op in ops for value in op.results if value not in layer.free}
        self._again: dict[Value, Value] = {}

    def read(self, value: Value, kept: Callable[[Value], Value], into: list[Op]) -> Value:
        """`kept` gives the backward pass's form of a value that is not computed again."""
        missing: set[Op] = set()
        pending = [value]
        while pending:
            if (
                (x := pending.pop()) in self.made
                and x not in self._again
                and self.made[x] not in missing
            ):
                missing.add(self.made[x])
                pending += self.made[x].operands
        for op in sorted(missing, key=self._order.__getitem__):
            operands = [self._again[x] if x in self.made else kept(x) for x in op.operands]
            again = op.copy(
                operands, [y.like() for y in op.results], tuple(r.copy() for r in op.regions)
            )
            for each in (again, *(inner for region in again.regions for inner in region.walk())):
                each.origin = dataclasses.replace(each.origin, recomputed=True)
            self._again.update(zip(op.results, again.results, strict=True))
            into.append(again)
        return self._again[value] if value in self.made else kept(value)


def _rewrite_scans(scans: Scans, repeat: _Repeat) -> None:
    """The backward scan reads the stacks that are still kept, and the forward scan's operands."""
    forward, backward, stacks = scans
    (body,), (later,) = forward.regions, backward.regions
    carry, count = forward.params["carry"], backward.params["consts"]
    given = list(zip(backward.operands, later.inputs, strict=True))
    consts, carried, sliced = (
        given[:count],
        given[count : first_stack(backward)],
        given[first_stack(backward) :],
    )
    stacked = list(zip(forward.results, body.outputs, strict=True))[carry:]
    residual = {stack: value for stack, value in stacked if stack in set(stacks)}
    stale = {inside: residual[stack] for stack, inside in sliced if stack in residual}
    sliced = [(stack, inside) for stack, inside in sliced if stack not in residual]
    stacked = [(stack, value) for stack, value in stacked if stack not in residual]
    outside = dict(zip(body.inputs, forward.operands, strict=True))
    constants = set(body.inputs[: forward.params["consts"]])
    scanned = set(body.inputs[first_stack(forward) :])

    def kept(value: Value) -> Value:
        if value in constants or value in scanned:
            source = outside[value]
        elif (source := next((stack for stack, x in stacked if x is value), value)) is value:
            source = Value((forward.params["length"], *value.shape), value.dtype, forward)
            stacked.append((source, value))
        operands = consts if value in constants else sliced
        if (inside := next((x for operand, x in operands if operand is source), None)) is None:
            operands.append((source, inside := value.like()))
        return inside

    ops: list[Op] = []

    def renewed(values: Iterable[Value]) -> list[Value]:
        return [repeat.read(stale[x], kept, ops) if x in stale else x for x in values]

    for op in later.ops:
        op.operands = renewed(op.operands)
        ops.append(op)
    later.ops, later.outputs = ops, renewed(later.outputs)
    backward.operands, later.inputs = map(list, zip(*consts, *carried, *sliced, strict=True))
    backward.params = backward.params | {"consts": len(consts)}
    forward.results = [*forward.results[:carry], *(stack for stack, _ in stacked)]
    body.outputs = [*body.outputs[:carry], *(value for _, value in stacked)]


def _rewrite_unrolled(block: Program, repeats: Sequence[_Repeat], rules: RuleTable) -> None:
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
        barrier = Op("optimization_barrier", given, [x.like() for x in given], {}, reader.origin)
        ops.append(barrier)
        operands[repeat] = dict(zip(needed, barrier.results, strict=False))
        newest.update(operands[repeat])
        passed.update(zip(gradients, barrier.results[len(needed) :], strict=True))
        recent.clear()

    for at, op in enumerate(block.ops):
        is_late = op.origin.backward or op.origin.recomputed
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
        if op.origin.backward and not rules.rule_for(op).traits.cheap:
            recent += (value for value in op.results if value.ndim and not value.on_host)
    block.ops, block.outputs = ops, [passed.get(value, value) for value in block.outputs]
