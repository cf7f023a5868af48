"""Keeps gathers where a plan that saves memory puts them.

Left alone, XLA hoists a gather or merges it with the forward pass's, and so keeps the copy. Passing
its operand through one barrier with a value that has just been computed prevents both.
"""

from __future__ import annotations

from autopar.schedule.fusion import Fusion, is_backward, is_heavy
from autopar.schedule.holds import has_holds
from autopar.schedule.ir import HOLD, Block, Buffer, Move, Run, Schedule, grows


def anchors(schedule: Schedule, block: Block) -> dict[Buffer, Buffer]:
    """For the result of each move that must wait, the buffer that it waits for."""
    if not has_holds(schedule.graph):
        return {}
    # An anchor is stored anyway, and is read afterwards, or XLA would drop it from the barrier.
    stored = {
        b for kernel in Fusion(block, schedule.mesh).kernels for b in kernel.instruction.outputs
    }
    last_read = {b: at for at, instruction in enumerate(block.body) for b in instruction.inputs}
    timely: set[Buffer] = set()  # cannot be had before the matmuls of the current pass
    candidates: list[Buffer] = []
    found, backward = {}, False
    for at, instruction in enumerate(block.body):
        if is_backward(instruction) and not backward:
            timely, backward = set(), True
        while candidates and last_read.get(candidates[-1], -1) <= at:
            candidates.pop()
        if isinstance(instruction, Move) and _must_wait(schedule, instruction):
            usable = (b for b in reversed(candidates) if last_read.get(b, -1) > at)
            if anchor := next((b for b in usable if b is not instruction.inputs[0]), None):
                found[instruction.outputs[0]] = anchor
        loops = isinstance(instruction, Run) and instruction.regions
        if is_heavy(instruction) or loops or not timely.isdisjoint(instruction.inputs):
            timely.update(instruction.outputs)
            candidates += (buffer for buffer in instruction.outputs if buffer in stored)
    return found


def cut_at_once(block: Block) -> set[Buffer]:
    """The slices that are held for the backward pass. XLA would keep the whole, and cut it then."""
    runs = (instruction for instruction in block.body if isinstance(instruction, Run))
    held = {run.inputs[0] for run in runs if run.op.name == HOLD}
    moves = (instruction for instruction in block.body if isinstance(instruction, Move))
    return {move.outputs[0] for move in moves if move.step.kind == "slice"} & held


def _must_wait(schedule: Schedule, move: Move) -> bool:
    maker = move.outputs[0].value.producer
    repeats = maker is not None and maker.name == HOLD and move.step.kind != "slice"
    return repeats or grows(move.step, schedule.mesh)
