"""What one device holds over a step, by the liveness of a schedule's buffers."""

from __future__ import annotations

from collections import Counter
from collections.abc import Sequence
from typing import NamedTuple

import numpy as np

from autopar.cost.machine import Machine
from autopar.schedule.fusion import Fusion, fuses
from autopar.schedule.ir import Block, Buffer, Instruction, Run, Schedule, is_heavy, moves_of
from autopar.spmd.graph import local_bytes

_LAYOUT_COPIES = 0.08  # what XLA adds to a large program's temporaries, by turning arrays


class Held(NamedTuple):
    buffer: Buffer
    bytes: int
    kind: str  # arguments, results, activations, gradients, or gathered copies
    last_use: Instruction | None
    maker: Instruction | None


class Usage(NamedTuple):
    peak: int
    at_peak: list[Held]
    timeline: list[tuple[Instruction, int]]

    @property
    def arguments(self) -> int:
        return sum(held.bytes for held in self.at_peak if held.kind == "arguments")

    def by_kind(self) -> dict[str, int]:
        totals: Counter[str] = Counter()
        for held in self.at_peak:
            totals[held.kind] += held.bytes
        if unlisted := self.peak - totals.total():
            totals["compiler's copies"] = unlisted
        return dict(totals.most_common())


_NOTHING = Usage(0, [], [])


def memory_usage(schedule: Schedule, machine: Machine) -> Usage:
    """Arguments count throughout. A result that replaces a donated one takes no room of its own."""
    root, mesh = schedule.root, schedule.mesh
    in_place = [
        root.outputs[result]
        for result, argument in schedule.graph.boundary.donated.items()
        if root.outputs[result].layout is root.inputs[argument].layout
    ]
    arguments = [
        Held(buffer, local_bytes(buffer.value, buffer.layout, mesh), "arguments", None, None)
        for buffer in root.inputs
    ]
    inner, base = _block_usage(schedule, root, in_place), sum(held.bytes for held in arguments)
    scale = 1
    timeline = [(instruction, base + int(scale * held)) for instruction, held in inner.timeline]
    return Usage(base + int(scale * inner.peak), arguments + inner.at_peak, timeline)


def _block_usage(schedule: Schedule, block: Block, in_place: Sequence[Buffer] = ()) -> Usage:
    """One block, less its inputs, which its caller holds."""
    fusion = Fusion(block, schedule.mesh)
    free = set(fusion.stored(in_place))
    order = fusion.in_order(free)
    if not order:
        return _NOTHING
    made = ((b, time) for time, kernel in enumerate(order) for b in kernel.instruction.outputs)
    born = {buffer: time for buffer, time in made if buffer not in free}
    last = dict(born)
    for time, kernel in enumerate(order):
        last.update((buffer, time) for buffer in kernel.reads if buffer in born)
    results = set(fusion.stored(block.outputs))
    last.update(dict.fromkeys(results, len(order)))
    for time, kernel in enumerate(order):
        dying = [buffer for buffer in kernel.reads if last.get(buffer) == time]
        for buffer in _overwritten(schedule, fusion, kernel.instruction, dying):
            last[buffer] -= 1

    change = np.zeros(len(order) + 2, np.int64)
    for buffer, time in born.items():
        change[time] += fusion.size(buffer)
        change[last[buffer] + 1] -= fusion.size(buffer)
    outer = change.cumsum()[: len(order)].tolist()
    inner = [_regions_usage(schedule, kernel.instruction) for kernel in order]
    peak = max(range(len(order)), key=lambda time: outer[time] + inner[time].peak)

    def held(buffer: Buffer) -> Held:
        maker, readers = order[born[buffer]].instruction, fusion.readers.get(buffer)
        kind = "results" if buffer in results and block is schedule.root else _kind(buffer, maker)
        return Held(buffer, fusion.size(buffer), kind, readers[-1] if readers else None, maker)

    alive = [held(buffer) for buffer in born if born[buffer] <= peak <= last[buffer]]
    timeline = [
        (instruction, around + within)
        for kernel, around, usage in zip(order, outer, inner, strict=True)
        for instruction, within in usage.timeline or [(kernel.instruction, 0)]
    ]
    return Usage(outer[peak] + inner[peak].peak, alive + inner[peak].at_peak, timeline)


def _overwritten(
    schedule: Schedule, fusion: Fusion, instruction: Instruction, dying: Sequence[Buffer]
) -> list[Buffer]:
    """Those of an instruction's dying operands over which it writes its results."""
    if isinstance(instruction, Run) and instruction.regions:
        ports = (schedule.graph.reader[instruction.op, i] for i in range(len(instruction.inputs)))
        pairs = zip(instruction.inputs, ports, strict=True)
        carried = fusion.stored(b for b, port in pairs if len(port.node.op.operands) > 1)
        return [buffer for buffer in dying if buffer in carried]
    is_collective = bool(moves_of(instruction)) and not fuses(instruction)
    if is_heavy(instruction) or is_collective or not instruction.outputs:
        return []
    return [b for b in dying if fusion.size(b) == fusion.size(instruction.outputs[0])][:1]


def _regions_usage(schedule: Schedule, instruction: Instruction) -> Usage:
    regions = instruction.regions if isinstance(instruction, Run) else ()
    usages = (_block_usage(schedule, region) for region in regions)
    return max(usages, key=lambda usage: usage.peak, default=_NOTHING)


def _kind(buffer: Buffer, maker: Instruction) -> str:
    if any(move.step.kind == "all-gather" for move in moves_of(maker)):
        return "gathered copies"
    op = buffer.value.producer
    return "gradients" if op and op.origin.backward else "activations"
