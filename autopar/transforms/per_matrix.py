"""Gives each device whole matrices for work that is done alike on many, as an optimizer's can be.

    [orthogonalize(g) for g in grads]  ->  unstack(sharded lax.map(orthogonalize, stack(grads)))

So one all-to-all deals the matrices out, and another brings the results back.
"""

from __future__ import annotations

from collections import defaultdict
from collections.abc import Iterator, Sequence
from dataclasses import dataclass

import jax.numpy as jnp

from autopar.analysis.isomorphic import find_like_jobs, heavy_nodes
from autopar.cost.priced import Priced
from autopar.exchange.reshard import estimate
from autopar.ir.program import Op, Program, Value
from autopar.ir.scan import Inputs, Scan
from autopar.ir.transform import Replacements, edit
from autopar.layouts.mesh import Axes
from autopar.spmd.graph import Graph
from autopar.spmd.placement import split_axes
from autopar.spmd.rewriter import Rewriter
from autopar.transforms.base import Speedup
from autopar.transforms.shard_scan import Sharded, add_sharded, chosen
from autopar.traversal import post_order


@dataclass(frozen=True)
class PerMatrix(Speedup):
    name = "one matrix for each device"
    groups: tuple[Sharded, ...]

    @classmethod
    def propose(cls, plan: Priced) -> Iterator[PerMatrix]:
        """Jobs that send more than dealing them out would, then also those that are repeated."""
        schedule, graph, mesh = plan.schedule, plan.graph, plan.graph.mesh
        groups = find_like_jobs(graph)
        if not groups:
            return
        group_of: dict[Op | None, int] = {
            op: number
            for number, (_, jobs) in enumerate(groups)
            for job in jobs
            for op in job.walk()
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
                sent[number] += each.bytes * value.nbytes * graph.iterations_of[value]
                sent_over[number].update(each.axes)
        saving: list[Sharded] = []
        repeated: list[Sharded] = []
        for number, (_, jobs) in enumerate(groups):
            job, idle = jobs[0], set[str]()
            for node in heavy_nodes(job.ops, graph):
                choice = schedule.placements[node.index].choice
                idle.update(set(mesh.axes) - set(split_axes(node.signature, choice)))
            axes = mesh.ordered(sent_over[number] | idle)
            row = Sharded(number, axes)
            own = [x for x, other in zip(job.inputs, jobs[1].inputs, strict=True) if x is not other]
            # Of each job that it owns, a device gets all but its own share, and sends as much back.
            rounds = -(-len(jobs) // mesh.ways(axes)) * (1 - 1 / mesh.ways(axes))
            dealing = sum(x.nbytes * graph.iterations_of[x] for x in (*own, *job.outputs)) * rounds
            if sent[number] > dealing * mesh.ways(axes) / mesh.devices:
                saving.append(row)
            elif idle:
                repeated.append(row)
        if saving:
            yield cls(tuple(saving))
        if repeated:
            yield cls(tuple(sorted(saving + repeated)))

    def apply(self, graph: Graph) -> Graph:
        graph = graph.with_program(graph.program.copy())
        dealt: dict[Program, tuple[Rewriter, dict[Value, Value]]] = {}
        for (block, jobs), axes in chosen(self.groups, find_like_jobs(graph), graph.mesh):
            out, replaced = dealt.setdefault(block, (Rewriter(graph.mesh, graph.rules), {}))
            replaced.update(_deal(jobs, axes, out))
        for block, (out, replaced) in dealt.items():
            block.ops += out.ops
            edit(block, lambda op, operands: None, out, Replacements(replaced))
            block.ops = list(post_order(block.ops, _makers))
            block.drop_dead_ops()
        return graph.with_program(graph.program)


def _makers(op: Op) -> list[Op]:
    return [x.producer for x in op.operands if x.producer]


def _deal(jobs: Sequence[Program], axes: Axes, out: Rewriter) -> Iterator[tuple[Value, Value]]:
    """Each output of the jobs, with the value that replaces it."""
    # A device with no job repeats one. On zeros, an iteration might never converge.
    count = len(jobs) + -len(jobs) % out.mesh.ways(axes)
    columns = list(zip(*(jobs[at % len(jobs)].inputs for at in range(count)), strict=True))
    body, origin = jobs[0].copy(), jobs[0].ops[-1].origin
    order = sorted(range(len(columns)), key=lambda at: len(set(columns[at])) > 1)
    body.inputs = [body.inputs[at] for at in order]
    for x in body.inputs:
        x.producer = None
    consts = [column[0] for column in columns if len(set(column)) == 1]
    stacks = [
        out.call(lambda *xs: jnp.stack(xs), columns[at], origin)[0] for at in order[len(consts) :]
    ]
    results = add_sharded(Scan.build(Inputs(consts, [], stacks), body, count, origin), axes, out)
    for at, stack in enumerate(results):
        rows = out.call(jnp.unstack, [stack], origin)
        yield from ((job.outputs[at], row) for job, row in zip(jobs, rows, strict=False))
