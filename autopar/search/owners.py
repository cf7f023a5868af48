"""Proposes which like jobs to deal out to owners, and over which mesh axes."""

from __future__ import annotations

from collections import defaultdict
from collections.abc import Iterator

from autopar.exchange.reshard import estimate
from autopar.passes.twins import find_twins, heavy_nodes
from autopar.program.ir import Op
from autopar.schedule.ir import Schedule
from autopar.spmd.placement import split_axes


def propose_owners(schedule: Schedule) -> Iterator[list[list[int]]]:
    """Jobs that send more than dealing them out would, and then also those that devices repeat."""
    graph, mesh = schedule.graph, schedule.mesh
    groups = find_twins(graph)
    if not groups:
        return
    group_of: dict[Op | None, int] = {
        op: number for number, (_, jobs) in enumerate(groups) for job in jobs for op in job.walk()
    }
    read_by = {
        graph.reader[op, at]: number
        for op, number in group_of.items()
        if op
        for at in range(len(op.operands))
    }
    sent: defaultdict[int | None, float] = defaultdict(float)
    sent_over: defaultdict[int | None, set[str]] = defaultdict(set)
    for move, _ in schedule.moves():
        value = move.inputs[0].value
        number = read_by.get(move.wanted_by, group_of.get(value.producer))
        for each in estimate(move.step, mesh):
            sent[number] += each.bytes * value.nbytes * graph.trips_of[value]
            sent_over[number].update(each.axes)
    saving: list[list[int]] = []
    repeated: list[list[int]] = []
    for number, (_, jobs) in enumerate(groups):
        job, idle = jobs[0], set[str]()
        for node in heavy_nodes(job.ops, graph):
            choice = schedule.placements[node.index].choice
            idle.update(set(mesh.axes) - set(split_axes(node.signature, choice)))
        axes = mesh.ordered(sent_over[number] | idle)
        row = [number, *map(mesh.axes.index, axes)]
        own = [x for x, other in zip(job.inputs, jobs[1].inputs, strict=True) if x is not other]
        # Of each job that it owns, a device gets all but its own share, and sends as much back.
        rounds = -(-len(jobs) // mesh.ways(axes)) * (1 - 1 / mesh.ways(axes))
        dealing = sum(x.nbytes * graph.trips_of[x] for x in (*own, *job.outputs)) * rounds
        if sent[number] > dealing * mesh.ways(axes) / mesh.devices:
            saving.append(row)
        elif idle:
            repeated.append(row)
    if saving:
        yield saving
    if repeated:
        yield sorted(saving + repeated)
