"""What a schedule will send, and how long it should take."""

from __future__ import annotations

from typing import NamedTuple

from autopar.cost.machine import Machine
from autopar.cost.prices import compute_seconds, copied_share, exchanged
from autopar.exchange.reshard import transfers
from autopar.exchange.transfer import Transfer
from autopar.schedule.ir import Block, Instruction, Move, Run, Schedule, known_trips, moves_of
from autopar.spmd.graph import expected_runs, local_bytes


class Totals(NamedTuple):
    """For one device. Loops and branches count as often as they are expected to run."""

    expected_bytes: float = 0.0
    communication_seconds: float = 0.0
    compute_seconds: float = 0.0
    model_flops: float = 0.0  # of the whole function on all devices, less what is recomputed

    @property
    def seconds(self) -> float:
        return self.compute_seconds + self.communication_seconds


class Sent(NamedTuple):
    by: Move | Run
    transfer: Transfer
    seconds: float


def sent_by(instruction: Move | Run, schedule: Schedule) -> list[Transfer]:
    if isinstance(instruction, Move):
        value = instruction.inputs[0].value
        return transfers(instruction.step, value.shape, value.itemsize, schedule.mesh)
    node = instruction.node
    return exchanged(node, schedule.site(node)) if node and node.traits.exchange else []


def communication(instruction: Instruction, schedule: Schedule, machine: Machine) -> list[Sent]:
    """The moves of a bucket share one latency."""
    senders = (instruction,) if isinstance(instruction, Run) else moves_of(instruction)
    return [
        Sent(sender, transfer, transfer.bytes * per_byte + latency / len(senders))
        for sender in senders
        for transfer in sent_by(sender, schedule)
        for per_byte, latency in [machine.rates(transfer)]
    ]


def totals(schedule: Schedule, machine: Machine, block: Block | None = None) -> Totals:
    rows = [Totals()]
    if block is None:
        arguments = (schedule.graph.made_by[buffer.value].node for buffer in schedule.root.inputs)
        seconds = sum(compute_seconds(n, schedule.placements[n.index], machine) for n in arguments)
        rows.append(Totals(compute_seconds=seconds))
    for instruction in (block or schedule.root).body:
        sent = communication(instruction, schedule, machine)
        rows += (Totals(each.transfer.bytes, each.seconds) for each in sent)
        if not isinstance(instruction, Run):
            copied = _copied_bytes(instruction, schedule)
            rows.append(Totals(compute_seconds=machine.compute_seconds(0, copied)))
        elif node := instruction.node:
            seconds = compute_seconds(node, schedule.placements[node.index], machine)
            own = 0.0 if node.op.origin.recomputed else node.signature.flops
            rows.append(Totals(compute_seconds=seconds, model_flops=own))
        else:
            for region in instruction.regions:
                runs = expected_runs(instruction.op, instruction.traits)
                rows.append(Totals(*(runs * x for x in totals(schedule, machine, region))))
    return Totals(*map(sum, zip(*rows, strict=True)))


def _copied_bytes(instruction: Instruction, schedule: Schedule) -> float:
    """A bucket copies each block, and transposes it in the same pass."""
    moves, mesh = moves_of(instruction), schedule.mesh
    if len(moves) == 1:
        return copied_share(moves[0].step, mesh) * moves[0].inputs[0].value.nbytes
    ends = ((*move.inputs, *move.outputs) for move in moves)
    return sum(max(local_bytes(b.value, b.layout, mesh) for b in pair) for pair in ends)


def wire_bytes(schedule: Schedule, block: Block | None = None) -> float:
    """As one counts a compiled program: the costliest branch, and one trip of an open loop."""
    total = 0.0
    for instruction in (block or schedule.root).body:
        senders = (instruction,) if isinstance(instruction, Run) else moves_of(instruction)
        total += sum(sent.bytes for sender in senders for sent in sent_by(sender, schedule))
        if isinstance(instruction, Run) and instruction.regions:
            inner = [wire_bytes(schedule, region) for region in instruction.regions]
            total += (
                max(inner)
                if instruction.traits.alternatives
                else known_trips(instruction) * sum(inner)
            )
    return total
