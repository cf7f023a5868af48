"""A Schedule as text, for developers."""

from __future__ import annotations

from collections.abc import Iterable, Iterator

from autopar.ir.printing import Names, place_of
from autopar.schedule.ir import (
    Block,
    Bucket,
    Buffer,
    Instruction,
    Run,
    Schedule,
    moves_of,
    regions_of,
)


def format_schedule(schedule: Schedule) -> str:
    names = Names()

    def typed(buffers: Iterable[Buffer]) -> str:
        return ", ".join(f"{names[buffer]}: {buffer.value} {buffer.layout}" for buffer in buffers)

    def lines(block: Block, indent: str) -> Iterator[str]:
        yield f"{indent}block({typed(block.inputs)})"
        for at, each in enumerate(block.body):
            place = place_of(each.op) if isinstance(each, Run) else ""
            name = "an iteration early: " * (at < block.ahead) + _name(each)
            yield f"{indent}  {typed(each.outputs)} = {name}({names.of(each.inputs)}){place}"
            for region in regions_of(each):
                yield from lines(region, indent + "    ")
        if block.ahead_after:
            yield f"{indent}  the next iteration's early part waits for {names[block.ahead_after]}"
        yield f"{indent}  return {names.of(block.outputs)}"

    return "\n".join(lines(schedule.root, ""))


def _name(instruction: Instruction) -> str:
    if isinstance(instruction, Run):
        return instruction.op.name
    if not (moves := moves_of(instruction)):
        return "barrier"
    manner = "bucket of " if isinstance(instruction, Bucket) else "bitwise " * moves[0].bitwise
    manner += "ring " * moves[0].in_ring
    return f"{manner}{moves[0].step.kind}[{'+'.join(moves[0].step.axes)}]"
