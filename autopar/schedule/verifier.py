"""Checks that a Schedule computes its program: each instruction against its placement."""

from __future__ import annotations

import functools
from collections.abc import Sequence

from autopar.errors import AutoparError
from autopar.exchange.reshard import Step
from autopar.ir.program import Op, Program, Value
from autopar.layouts.layout import Layout
from autopar.schedule.ir import (
    Barrier,
    Block,
    Bucket,
    Buffer,
    Instruction,
    Run,
    Schedule,
    is_light,
    moves_of,
)
from autopar.spmd.graph import Node
from autopar.spmd.placement import place


def verify(schedule: Schedule) -> None:
    verifier = _Verifier(schedule)
    for node in schedule.graph.nodes:
        verifier.check_placement(node)
    verifier.check_block(schedule.root, schedule.graph.program)
    if any(buffer.layout.pending for buffer in (*schedule.root.inputs, *schedule.root.outputs)):
        raise _invalid("an argument or a result is a partial sum")


class _Verifier:
    def __init__(self, schedule: Schedule) -> None:
        self.schedule, self.graph = schedule, schedule.graph
        self._fault = functools.cache(lambda layout, shape: layout.fault(shape, schedule.mesh))
        self._placed: set[object] = set()

    def check_placement(self, node: Node) -> None:
        """Its layouts follow from its choice, and the op's rule allows that choice."""
        placement = self.schedule.placements[node.index]
        if (node.kind, placement) in self._placed:
            return
        derived, allows = (
            place(node.signature, placement.choice, self.graph.mesh),
            node.traits.allows,
        )
        if derived != placement or (allows and not allows(self.schedule.site(node))):
            raise _invalid(
                f"the rule of {node.op} does not allow {placement.operands} -> {placement.results}"
            )
        self._placed.add((node.kind, placement))

    def check_block(self, block: Block, program: Program) -> None:
        """Every op runs once, and in order unless it is light. Every buffer is made once, before it
        is read."""
        runs = [each for each in block.body if isinstance(each, Run)]
        light = {run.op for run in runs if is_light(run)}
        in_order = [run.op for run in runs if run.op not in light]
        once = len(runs) == len(program.ops) and {run.op for run in runs} == set(program.ops)
        if not once or in_order != [op for op in program.ops if op not in light]:
            raise _invalid("a block does not run its program's ops, once each and in order")
        self._check_made("a block", block.inputs, program.inputs)
        ready = set(block.inputs)
        for instruction in block.body:
            if not ready.issuperset(instruction.inputs):
                raise _invalid(f"{_name(instruction)} reads a value before it is made")
            if not ready.isdisjoint(instruction.outputs):
                raise _invalid(f"{_name(instruction)} makes a buffer that is already made")
            ready.update(instruction.outputs)
            self._check_instruction(instruction)
        if not ready.issuperset(block.outputs):
            raise _invalid("a block returns a value that it does not make")
        self._check_read(program, block.outputs, program.outputs)
        _check_rings(block)
        for buffer in ready:
            if fault := self._fault(buffer.layout, buffer.value.shape):
                maker = buffer.value.producer or buffer.value.name
                raise _invalid(
                    f"{buffer.value} from {maker} has the layout {buffer.layout}, but {fault}"
                )

    def _check_instruction(self, instruction: Instruction) -> None:
        if isinstance(instruction, Run):
            op = instruction.op
            self._check_read(op, instruction.inputs, op.operands)
            self._check_made(op, instruction.outputs, op.results)
            for region, program in zip(instruction.regions, op.regions, strict=True):
                self.check_block(region, program)
                _check_ahead(instruction, region)
        elif isinstance(instruction, Barrier):
            if _contents(instruction.inputs) != _contents(instruction.outputs):
                raise _invalid("a barrier changes a value or its layout")
        elif isinstance(instruction, Bucket):
            kinds = {
                (m.step.kind, m.step.axes, m.inputs[0].value.dtype, m.bitwise)
                for m in instruction.moves
            }
            if len(kinds) != 1:
                raise _invalid("a bucket holds different kinds of collective")
        for move in moves_of(instruction):
            (source,), (target,), step = move.inputs, move.outputs, move.step
            ends = source.layout is step.before and target.layout is step.after
            if not (ends and _is_sound(step) and self._is(source.value, target.value)):
                raise _invalid(
                    f"{step.kind} over {step.axes} cannot take {source.value} from "
                    f"{source.layout} to {target.layout}"
                )

    def _check_read(
        self, reader: Op | Program, buffers: Sequence[Buffer], values: Sequence[Value]
    ) -> None:
        for position, (buffer, value) in enumerate(zip(buffers, values, strict=True)):
            needed = self.schedule.needed(self.graph.reader[reader, position])
            if buffer.layout is not needed or not self._is(buffer.value, value):
                raise _invalid(
                    f"{reader if isinstance(reader, Op) else 'a block'} needs its {value} as "
                    f"{needed}, but is given {buffer.value} as {buffer.layout}"
                )

    def _check_made(
        self, maker: object, buffers: Sequence[Buffer], values: Sequence[Value]
    ) -> None:
        for buffer, value in zip(buffers, values, strict=True):
            if buffer.value is not value or buffer.layout is not self.schedule.made(value):
                raise _invalid(
                    f"{maker} makes its {value} as {self.schedule.made(value)}, but the schedule "
                    f"has {buffer.value} as {buffer.layout}"
                )

    def _is(self, given: Value, wanted: Value) -> bool:
        """A value may stand in for the hold that keeps it."""
        if given is wanted:
            return True
        maker = self.graph.made_by[wanted].node
        return maker.traits.is_residual and maker.op.operands[0] is given


def _check_ahead(loop: Run, body: Block) -> None:
    """What runs an iteration early has no effect, and reads only the slices of stacks."""
    known = {body.inputs[i] for i in loop.traits.sliced(loop.op)} if loop.traits.sliced else set()
    for each in body.body[: body.ahead]:
        is_pure = is_light(each) or moves_of(each)
        if not (is_pure and each.inputs and known.issuperset(each.inputs)):
            raise _invalid(f"{_name(each)} cannot run an iteration early")
        known.update(each.outputs)
    later = (buffer for each in body.body[body.ahead :] for buffer in each.outputs)
    if body.ahead_after and body.ahead_after not in later:
        raise _invalid("the next iteration waits for a value that this one does not make")


def _check_rings(block: Block) -> None:
    """Each has a matmul of its own, whose whole result is never made if the ring scatters it."""
    if not (count := sum(move.in_ring for each in block.body for move in moves_of(each))):
        return
    rings = list(block.rings())
    unmade = {ring.run.outputs[0] for ring in rings if not ring.gathers}
    reads = [*block.outputs, *(buffer for each in block.body for buffer in each.inputs)]
    if len({r.run.op for r in rings}) != count or sum(b in unmade for b in reads) != len(unmade):
        raise _invalid("a collective matmul is not next to a matmul that it can cut")


def _contents(buffers: Sequence[Buffer]) -> list[tuple[Value, Layout]]:
    return [(buffer.value, buffer.layout) for buffer in buffers]


@functools.lru_cache(maxsize=16384)
def _is_sound(step: Step) -> bool:
    """Whether a step of this kind, over these axes, makes this change to a layout."""
    before, after, axes = step.before, step.after, set(step.axes)
    changed = [(a, b) for a, b in zip(before.dims, after.dims, strict=True) if a != b]
    settled, opened = (
        set(before.pending) - set(after.pending),
        set(after.pending) - set(before.pending),
    )
    sums = {(axis, "sum") for axis in axes}
    appends = len(changed) == 1 and changed[0][1] == changed[0][0] + step.axes
    match step.kind:
        case "slice":
            return appends and not settled and not opened
        case "mask":
            return not changed and not settled and opened == sums
        case "reduce-scatter":
            return appends and settled == sums and not opened
        case "all-reduce" | "own":
            one_kind = len({how for _, how in settled}) == 1
            return not changed and not opened and one_kind and {a for a, _ in settled} == axes
        case "all-gather":
            drops = len(changed) == 1 and changed[0][0] == changed[0][1] + step.axes
            return drops and not settled and not opened
    moved = {axis for a, b in changed for axis in set(a) ^ set(b)}
    return bool(changed) and moved <= axes and not settled and not opened


def _name(instruction: Instruction) -> object:
    return (
        instruction.op
        if isinstance(instruction, Run)
        else f"a {type(instruction).__name__.lower()}"
    )


def _invalid(what: str) -> AutoparError:
    return AutoparError(f"The plan is invalid: {what}. Check any rule of your own with check_rule.")
