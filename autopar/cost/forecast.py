"""What a schedule will send, and how long it should take."""

from __future__ import annotations

from collections.abc import Hashable, Sequence
from typing import NamedTuple

from autopar.cost.machine import Machine
from autopar.cost.prices import (
    compute_seconds,
    copied_share,
    exchanged,
    host_bytes,
    seconds_in_pieces,
)
from autopar.cost.simulation import Stream, Task, events, simulate
from autopar.exchange.reshard import transfers
from autopar.exchange.transfer import Transfer
from autopar.schedule.ir import (
    Block,
    Buffer,
    Instruction,
    Move,
    Ring,
    Run,
    Schedule,
    is_heavy,
    known_iterations,
    moves_of,
    regions_of,
)
from autopar.spmd.graph import expected_runs, local_bytes


class Totals(NamedTuple):
    """For one device. Loops and branches count as often as they are expected to run."""

    expected_bytes: float = 0.0
    communication_seconds: float = 0.0
    compute_seconds: float = 0.0
    model_flops: float = 0.0  # of the whole function on all devices, less padding and recomputation
    seconds: float = 0.0  # from start to end, with what overlaps counted once
    host_seconds: float = 0.0  # of copies to and from the host


class Sent(NamedTuple):
    by: Move | Run
    transfer: Transfer
    seconds: float


def sent_by(instruction: Move | Run, schedule: Schedule) -> list[Transfer]:
    if isinstance(instruction, Move):
        value = instruction.inputs[0].value
        sent = transfers(instruction.step, value.shape, value.itemsize, schedule.mesh)
        if not instruction.in_ring:
            return sent
        hops = schedule.mesh.ways(sent[0].axes) - 1
        return [Transfer("collective-permute", sent[0].axes, sent[0].bytes / hops)] * hops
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


def totals(schedule: Schedule, machine: Machine) -> Totals:
    entry = _of_edges(schedule.root.inputs, schedule, machine)
    total = _sum([entry, _of_block(schedule.root, 1, schedule, machine)])
    # The simulation keeps within these bounds but for rounding.
    parts = total.compute_seconds, total.communication_seconds, total.host_seconds
    return total._replace(seconds=min(max(total.seconds, *parts), sum(parts)))


def _of_block(block: Block, runs: float, schedule: Schedule, machine: Machine) -> Totals:
    rows = _rows(block, schedule, machine)
    total = _sum([Totals(*(runs * x for x in _sum(rows))), *rows[: block.ahead]])
    if not (total.communication_seconds or total.host_seconds):
        return total
    tasks = [_task(each, row, machine) for each, row in zip(block.body, rows, strict=True)]
    carried = _carried(block, schedule) if runs > 1 else {}
    return total._replace(seconds=simulate(tasks, runs, carried))


def _rows(block: Block, schedule: Schedule, machine: Machine) -> list[Totals]:
    rings = {id(ring.move): _of_ring(ring, schedule, machine) for ring in block.rings()}
    known: dict[Hashable, Totals] = {}

    def row(each: Instruction) -> Totals:
        """Like instructions cost the same, so of repeated layers only one is priced."""
        key: Hashable
        if isinstance(each, Run) and (node := each.node):
            at = node.op.origin
            key = node.kind, id(schedule.placements[node.index]), at.recomputed, at.real_share
        elif isinstance(each, Move) and not each.in_ring:
            key = each.step, each.inputs[0].value.shape, each.inputs[0].value.itemsize
        else:
            return rings.get(id(each)) or _of_instruction(each, schedule, machine)
        return known.get(key) or known.setdefault(key, _of_instruction(each, schedule, machine))

    return list(map(row, block.body))


class Activity(NamedTuple):
    """A stretch of time on one lane. In a loop's, the lane is busy for only a `share` of it."""

    instruction: Instruction
    stream: Stream
    start: float
    end: float
    share: float = 1.0


def timeline(block: Block, schedule: Schedule, machine: Machine) -> list[Activity]:
    rows, found = _rows(block, schedule, machine), []
    tasks = [_task(each, row, machine) for each, row in zip(block.body, rows, strict=True)]
    for at, stream, start, end in (event for event in events(tasks) if event.end > event.start):
        each, row = block.body[at], rows[at]
        if regions_of(each):
            busy = enumerate((row.compute_seconds, row.communication_seconds, row.host_seconds))
            found += [
                Activity(each, Stream(i), start, end, min(s / row.seconds, 1)) for i, s in busy if s
            ]
        else:
            found.append(Activity(each, stream, start, end))
    return found


def _task(instruction: Instruction, row: Totals, machine: Machine) -> Task:
    if isinstance(instruction, Run):
        if instruction.regions:  # no collective runs across its edge, so it holds the links
            return Task(instruction, 0.0, row.seconds, keeps_its_place=True)
        if row.host_seconds:  # an engine of its own copies, so no core is held up
            overlap = float(machine.target.overlaps)
            return Task(
                instruction, row.compute_seconds, row.host_seconds, overlap, False, Stream.HOST
            )
        stays = bool(row.communication_seconds) or is_heavy(instruction)
        return Task(instruction, row.compute_seconds, row.communication_seconds, 0.0, stays)
    if isinstance(instruction, Move) and instruction.in_ring:  # what it hides is not in its row
        return Task(instruction, row.compute_seconds, row.seconds - row.compute_seconds)
    overlap = min((machine.overlap(move.step.kind) for move in moves_of(instruction)), default=0.0)
    return Task(instruction, row.compute_seconds, row.communication_seconds, overlap)


def _of_instruction(instruction: Instruction, schedule: Schedule, machine: Machine) -> Totals:
    copying = 0.0
    if not isinstance(instruction, Run):
        compute, own = machine.compute_seconds(0, _copied_bytes(instruction, schedule)), 0.0
    elif node := instruction.node:
        placement, origin = schedule.placements[node.index], node.op.origin
        compute = compute_seconds(node, placement, machine)
        copying = machine.host_seconds(host_bytes(node, placement, schedule.mesh))
        own = 0.0 if origin.recomputed else node.signature.flops * origin.real_share
        own *= schedule.mesh.ways(schedule.mesh.ordered(origin.manual))
    else:
        runs = expected_runs(instruction.op, instruction.traits)
        regions = (_of_block(region, runs, schedule, machine) for region in instruction.regions)
        return _sum([*regions, _of_edges(instruction.outputs, schedule, machine)])
    sent = communication(instruction, schedule, machine)
    size, sending = sum(x.transfer.bytes for x in sent), sum(x.seconds for x in sent)
    return Totals(size, sending, compute, own, compute + sending + copying, copying)


def _of_edges(buffers: Sequence[Buffer], schedule: Schedule, machine: Machine) -> Totals:
    """What it costs to take these in as arguments, or to hand them out of a loop."""
    nodes = (schedule.graph.made_by[buffer.value].node for buffer in buffers)
    seconds = sum(compute_seconds(n, schedule.placements[n.index], machine) for n in nodes)
    return Totals(compute_seconds=seconds, seconds=seconds)


def _of_ring(ring: Ring, schedule: Schedule, machine: Machine) -> Totals:
    """What it adds to its matmul: smaller pieces, a copy, and the hops that a piece cannot hide."""
    node, mesh, result = ring.run.node, schedule.mesh, ring.run.outputs[0]
    assert node is not None
    placement, count = schedule.placements[node.index], mesh.ways(ring.move.step.axes)
    cut = seconds_in_pieces(node, placement, machine, ring.operand, count)
    copy = machine.compute_seconds(0, 2 * local_bytes(result.value, result.layout, mesh))
    extra = cut - compute_seconds(node, placement, machine) + copy
    sent = communication(ring.move, schedule, machine)
    sending = sum(each.seconds for each in sent)
    hidden = machine.overlap("collective-permute") * min(sending, cut * (count - 1) / count)
    size = sum(each.transfer.bytes for each in sent)
    return Totals(size, sending, extra, 0.0, extra + sending - hidden)


def _sum(rows: list[Totals]) -> Totals:
    return Totals(*map(sum, zip(Totals(), *rows, strict=True)))


def _carried(body: Block, schedule: Schedule) -> dict[Buffer, Buffer]:
    """The carries of a loop's body, each with the output that it was in the iteration before."""
    outputs = {buffer.value: buffer for buffer in body.outputs}
    return {
        buffer: outputs[value]
        for buffer in body.inputs
        for value in schedule.graph.made_by[buffer.value].node.op.operands[1:]
        if value in outputs
    }


def _copied_bytes(instruction: Instruction, schedule: Schedule) -> float:
    """A bucket copies each block, and transposes it in the same pass."""
    moves, mesh = moves_of(instruction), schedule.mesh
    if len(moves) == 1:
        return copied_share(moves[0].step, mesh) * moves[0].inputs[0].value.nbytes
    ends = ((*move.inputs, *move.outputs) for move in moves)
    return sum(max(local_bytes(b.value, b.layout, mesh) for b in pair) for pair in ends)


def wire_bytes(schedule: Schedule, block: Block | None = None) -> float:
    """As one counts a compiled program: the costliest branch, and one iteration of an open loop."""
    total = 0.0
    for instruction in (block or schedule.root).body:
        senders = (instruction,) if isinstance(instruction, Run) else moves_of(instruction)
        total += sum(sent.bytes for sender in senders for sent in sent_by(sender, schedule))
        if isinstance(instruction, Run) and instruction.regions:
            inner = [wire_bytes(schedule, region) for region in instruction.regions]
            total += (
                max(inner)
                if instruction.traits.alternatives
                else known_iterations(instruction) * sum(inner)
            )
            for region in instruction.regions:
                total += wire_bytes(schedule, Block((), region.body[: region.ahead], ()))
    return total
