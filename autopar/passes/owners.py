"""Deals like jobs out to owners, such as an optimiser's work on each weight.

Their inputs are stacked, and a scan over the stack is split along its length. So one all-to-all
gives each device whole matrices, and another brings the results back.
"""

from __future__ import annotations

from collections.abc import Iterator, Sequence

import jax.numpy as jnp
from jax.extend.core.primitives import scan_p

from autopar.layouts.mesh import Axes
from autopar.passes.lengths import add_split, read_rows
from autopar.passes.twins import find_twins
from autopar.program.ir import Op, Program, Value
from autopar.spmd.graph import Graph
from autopar.spmd.rewriter import Rewriter


def deal_to_owners(graph: Graph, choice: Sequence[Sequence[int]]) -> Program:
    """Each row is the number of a group of twins, and then those of the mesh axes for it."""
    graph = Graph(graph.program.copy(), graph.boundary, graph.rules, graph.mesh, graph)
    groups = find_twins(graph)
    dealt: dict[Program, tuple[Rewriter, dict[Value, Value]]] = {}
    for number, axes in read_rows(choice, len(groups), graph.mesh).items():
        block, jobs = groups[number]
        out, replaced = dealt.setdefault(block, (Rewriter(graph.mesh, graph.rules, {}), {}))
        replaced.update(_deal(jobs, axes, out))
    for block, (out, replaced) in dealt.items():
        for op in (*block.ops, *out.ops):
            op.operands = [replaced.get(x, x) for x in op.operands]
        block.outputs = [replaced.get(y, y) for y in block.outputs]
        block.ops = list(_in_order([*block.ops, *out.ops]))
        block.drop_dead_ops()
    return graph.program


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
    results = [Value((count, *y.shape), y.dtype) for y in body.outputs]
    params = {"length": count, "reverse": False, "unroll": 1, "consts": len(consts), "carry": 0}
    add_split(Op("scan", consts + stacks, results, params, origin, scan_p, (body,)), axes, out)
    for at, stack in enumerate(results):
        rows = out.call(jnp.unstack, [stack], origin)
        yield from ((job.outputs[at], row) for job, row in zip(jobs, rows, strict=False))


def _in_order(ops: Sequence[Op]) -> Iterator[Op]:
    """In their own order, but each after those that it reads."""
    done: set[Op] = set()
    pending = list(reversed(ops))
    while pending:  # not recursive: what leads up to a job can be long
        op = pending[-1]
        makers = [x.producer for x in op.operands if x.producer and x.producer not in done]
        if makers:
            pending += reversed(makers)
        elif pending.pop() not in done:
            done.add(op)
            yield op
