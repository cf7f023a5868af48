"""Keeps XLA from reordering a schedule in ways that would hold more memory.

Left alone, it may put off a weight's gradient until after the next loop, or the loss until the
backward pass, and keep their operands that long. It also hoists a gather, or merges it with the
forward pass's, and so keeps the copy. Passing an operand through one barrier with the values that
have just been computed prevents all that.
"""

from __future__ import annotations

from collections.abc import Collection

from autopar.schedule.fusion import Fusion
from autopar.schedule.ir import (
    Barrier,
    Block,
    Buffer,
    Instruction,
    Move,
    Run,
    Schedule,
    grows,
    is_backward,
    is_heavy,
    is_residual,
    regions_of,
    with_inputs,
)
from autopar.spmd.graph import local_bytes


def insert_barriers(block: Block, schedule: Schedule, free: Collection[Buffer]) -> Block:
    """Gathers wait only in a plan that saves memory, and not those whose results are `free`."""
    anchors = _anchors(block, schedule, free)
    urgent = _cut_at_once(block) if schedule.graph.saves_memory else set()
    if not anchors and not urgent:
        return block
    latest: dict[Buffer, Buffer] = {}  # what has come out of a barrier in a buffer's place
    body: list[Instruction] = []

    def barrier(*buffers: Buffer) -> tuple[Buffer, ...]:
        outputs = tuple(Buffer(buffer.value, buffer.layout) for buffer in buffers)
        body.append(Barrier(tuple(latest.get(buffer, buffer) for buffer in buffers), outputs))
        return outputs

    for at, instruction in enumerate(block.body):
        inputs = [latest.get(buffer, buffer) for buffer in instruction.inputs]
        if at in anchors:
            position, awaited = anchors[at]
            inputs[position], *passed = barrier(instruction.inputs[position], *awaited)
            latest.update(zip(awaited, passed, strict=True))
        body.append(with_inputs(instruction, tuple(inputs)))
        if isinstance(instruction, Move) and (made := instruction.outputs[0]) in urgent:
            (whole,) = instruction.inputs
            latest[made], latest[whole] = barrier(made, whole)
    return Block(block.inputs, body, tuple(latest.get(buffer, buffer) for buffer in block.outputs))


def _anchors(
    block: Block, schedule: Schedule, free: Collection[Buffer]
) -> dict[int, tuple[int, list[Buffer]]]:
    """For each instruction that must wait: which of its operands does, and for which buffers.

    Those are all that were made since the last instruction that waited, and that are read
    afterwards, or XLA would drop them from the barrier.
    """
    waiting = [_waiting_operand(instruction, schedule, free) for instruction in block.body]
    turn = next(
        (at for at, each in enumerate(block.body) if is_backward(each) and each.inputs), None
    )
    if turn is None and all(position is None for position in waiting):
        return {}
    kernels = Fusion(block, lambda b: local_bytes(b.value, b.layout, schedule.mesh)).kernels
    stored = {buffer for kernel in kernels for buffer in kernel.instruction.outputs}
    last_read = {b: at for at, instruction in enumerate(block.body) for b in instruction.inputs}
    last_read |= dict.fromkeys(block.outputs, len(block.body))
    timely: set[Buffer] = set()  # cannot be had before the matmuls of the current pass
    recent: list[Buffer] = []
    found = {}
    for at, instruction in enumerate(block.body):
        if (position := waiting[at]) is not None or at == turn:
            recent = [b for b in recent if last_read.get(b, -1) > at]
            # What passes a barrier is stored, which is worth it for a loop but not for a gather.
            awaited = [b for b in recent if b in stored or (regions_of(instruction) and at != turn)]
            if at == turn and position is None:
                position, awaited = 0, [b for b in awaited if not b.value.ndim]
            if position is not None and (
                awaited := [b for b in awaited if b not in instruction.inputs]
            ):
                found[at] = position, awaited
            recent = [b for b in recent if b in stored][-1:]
        if at == turn:
            timely = set()
        computes = is_heavy(instruction) or regions_of(instruction)
        if computes or not timely.isdisjoint(instruction.inputs):
            timely.update(instruction.outputs)
            recent += instruction.outputs
    return found


def _cut_at_once(block: Block) -> set[Buffer]:
    """The slices that are held for the backward pass. XLA would keep the whole, and cut it then."""
    held = {instruction.inputs[0] for instruction in block.body if is_residual(instruction)}
    moves = (instruction for instruction in block.body if isinstance(instruction, Move))
    return {move.outputs[0] for move in moves if move.step.kind == "slice"} & held


def _waiting_operand(
    instruction: Instruction, schedule: Schedule, free: Collection[Buffer]
) -> int | None:
    graph = schedule.graph
    if isinstance(instruction, Move) and graph.saves_memory:
        holds = graph.made_by[instruction.outputs[0].value].node.traits.is_residual
        repeats = holds and instruction.step.kind != "slice"
        gathers = grows(instruction.step, schedule.mesh) and instruction.outputs[0] not in free
        return 0 if repeats or gathers else None
    if isinstance(instruction, Run) and instruction.traits.iterations and is_backward(instruction):
        ports = (graph.reader[instruction.op, i].node for i in range(len(instruction.inputs)))
        return next((i for i, port in enumerate(ports) if len(port.op.operands) > 1), None)
    return None
