"""Keeps gathers where a plan that saves memory puts them.

Left alone, XLA hoists a gather or merges it with the forward pass's, and so keeps the copy. Passing
its operand through one barrier with the values that have just been computed prevents both.
"""

from __future__ import annotations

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
    is_hold,
    regions_of,
)


def insert_barriers(block: Block, schedule: Schedule) -> Block:
    anchors, urgent = _anchors(block, schedule), _cut_at_once(block)
    latest: dict[Buffer, Buffer] = {}  # what has come out of a barrier in a buffer's place
    body: list[Instruction] = []

    def barrier(*buffers: Buffer) -> tuple[Buffer, ...]:
        outputs = tuple(Buffer(buffer.value, buffer.layout) for buffer in buffers)
        body.append(Barrier(tuple(latest.get(buffer, buffer) for buffer in buffers), outputs))
        return outputs

    for instruction in block.body:
        assert isinstance(instruction, Run | Move), "a plan that saves memory has no buckets"
        inputs = tuple(latest.get(buffer, buffer) for buffer in instruction.inputs)
        made = instruction.outputs[0] if isinstance(instruction, Move) else None
        if made and (awaited := anchors.get(made)):
            waiting, *passed = barrier(*instruction.inputs, *awaited)
            latest.update(zip(awaited, passed, strict=True))
            inputs = (waiting,)
        body.append(instruction._replace(inputs=inputs))
        if made and made in urgent:
            (whole,) = instruction.inputs
            latest[made], latest[whole] = barrier(made, whole)
    return Block(block.inputs, body, tuple(latest.get(buffer, buffer) for buffer in block.outputs))


def _anchors(block: Block, schedule: Schedule) -> dict[Buffer, list[Buffer]]:
    """For the result of each move that must wait, the buffers that it waits for.

    Those are all that were made since the last such move, or else XLA may put off a weight's
    gradient, and keep its operands.
    """
    # An anchor is stored anyway, and is read afterwards, or XLA would drop it from the barrier.
    kernels = Fusion(block, schedule.mesh).kernels
    stored = {buffer for kernel in kernels for buffer in kernel.instruction.outputs}
    last_read = {b: at for at, instruction in enumerate(block.body) for b in instruction.inputs}
    last_read |= dict.fromkeys(block.outputs, len(block.body))
    timely: set[Buffer] = set()  # cannot be had before the matmuls of the current pass
    candidates: list[Buffer] = []
    found, backward = {}, False
    for at, instruction in enumerate(block.body):
        if is_backward(instruction) and not backward:
            timely, backward = set(), True
        if isinstance(instruction, Move) and _must_wait(instruction, schedule):
            (source,), (target,) = instruction.inputs, instruction.outputs
            found[target] = [b for b in candidates if last_read.get(b, -1) > at and b is not source]
            candidates = found[target][-1:]
        computes = is_heavy(instruction) or regions_of(instruction)
        if computes or not timely.isdisjoint(instruction.inputs):
            timely.update(instruction.outputs)
            candidates += (buffer for buffer in instruction.outputs if buffer in stored)
    return found


def _cut_at_once(block: Block) -> set[Buffer]:
    """The slices that are held for the backward pass. XLA would keep the whole, and cut it then."""
    held = {instruction.inputs[0] for instruction in block.body if is_hold(instruction)}
    moves = (instruction for instruction in block.body if isinstance(instruction, Move))
    return {move.outputs[0] for move in moves if move.step.kind == "slice"} & held


def _must_wait(move: Move, schedule: Schedule) -> bool:
    maker = schedule.graph.made_by[move.outputs[0].value].node
    repeats = maker.traits.holds and move.step.kind != "slice"
    return repeats or grows(move.step, schedule.mesh)
