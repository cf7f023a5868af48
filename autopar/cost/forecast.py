"""What a schedule will send, and how long it should take."""

from __future__ import annotations

from typing import NamedTuple

from autopar.cost.machine import Machine
from autopar.cost.objectives import compute_seconds, copied_share, exchanged, local_flops
from autopar.exchange.reshard import transfers
from autopar.exchange.transfer import Transfer
from autopar.schedule.ir import Block, Move, Run, Schedule, trips


class Totals(NamedTuple):
    """For one device. A conditional counts as its costliest branch."""

    wire_bytes: float = 0.0
    communication_seconds: float = 0.0
    compute_seconds: float = 0.0
    flops: float = 0.0
    model_flops: float = 0.0  # of the whole function, not of one device

    @property
    def seconds(self) -> float:
        return self.compute_seconds + self.communication_seconds


def sent_by(instruction: Move | Run, schedule: Schedule) -> list[Transfer]:
    if isinstance(instruction, Move):
        value = instruction.inputs[0].value
        return transfers(instruction.step, value.shape, value.itemsize, schedule.mesh)
    node = instruction.node
    if node is None or node.traits.exchange is None:
        return []
    return exchanged(node, schedule.graph.site(node, schedule.placements[node.index]))


def totals(schedule: Schedule, machine: Machine, block: Block | None = None) -> Totals:
    rows = [Totals()]
    for instruction in (block or schedule.root).body:
        rows += (Totals(t.bytes, machine.seconds(t)) for t in sent_by(instruction, schedule))
        if isinstance(instruction, Move):
            copied = (
                copied_share(instruction.step, schedule.mesh) * instruction.inputs[0].value.nbytes
            )
            rows.append(Totals(compute_seconds=machine.compute_seconds(0, copied)))
            continue
        if node := instruction.node:
            placement = schedule.placements[node.index]
            flops = local_flops(node, placement, schedule.mesh)
            rows.append(
                Totals(0, 0, compute_seconds(node, placement, machine), flops, node.signature.flops)
            )
        regions = [totals(schedule, machine, region) for region in instruction.regions]
        if instruction.traits.alternatives:
            regions = [Totals(*map(max, zip(*regions, strict=True)))]
        rows += (Totals(*(trips(instruction) * x for x in region)) for region in regions)
    return Totals(*map(sum, zip(*rows, strict=True)))
