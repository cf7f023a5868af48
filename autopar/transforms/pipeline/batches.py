"""Finds how each scan over layers can run on a micro-batch, or why it cannot."""

from __future__ import annotations

from collections.abc import Sequence

from autopar.errors import AutoparError
from autopar.ir.program import Op, Program, Value
from autopar.ir.scan import Scan
from autopar.ir.source import short
from autopar.spmd.graph import Graph
from autopar.transforms.tiling.cuts import Cut
from autopar.transforms.tiling.loops import Loop, Loops
from autopar.transforms.tiling.propagation import Index, Spread


class NoPipeline(AutoparError):
    """The step cannot run as the pipeline that was asked for."""


def batch_loops(scans: Sequence[Scan], graph: Graph) -> dict[Scan, Loop]:
    """For each scan, what its body holds of each value when it runs on a micro-batch."""
    cuts: dict[Value, Cut] = {}  # of the rows of residual stacks, which their readers should keep
    loops = {}
    for scan in scans:
        loops[scan] = loop = _batch_loop(scan, graph, cuts)
        for at, stack in scan.split_outputs(enumerate(scan.op.results)).ys:
            if isinstance(share := loop.wanted[scan.body, at], Cut):
                cuts[stack] = share
    return loops


def _batch_loop(scan: Scan, graph: Graph, cuts: dict[Value, Cut]) -> Loop:
    """Along the first dimension of a carry that allows it, which is the batch as a rule."""
    op, carries = scan.op, scan.inputs.carries
    alone = op.copy([x.like() for x in op.operands], [y.like() for y in op.results], op.regions)
    block = Program(alone.operands, [alone], alone.results)
    loops = Loops(graph.of_block(block))
    _check_ops(scan, loops.index)
    given = zip(scan.body.inputs, op.operands, strict=True)
    starts = [(inside, cuts[stack]) for inside, stack in given if stack in cuts][:1]
    for carry in sorted(carries, key=lambda x: -x.size):
        starts += ((carry, Cut(dim)) for dim, size in enumerate(carry.shape) if size > 1)
    reasons = []
    for value, cut in starts:
        spread = Spread(loops.index, block, value, cut)
        if reason := _conflict(alone, spread):
            reasons.append(reason)
        elif loop := loops.of_ops([alone], spread):
            return loop
    if max(carries, key=lambda x: x.size).shape[:1] in ((), (1,)):
        reasons = ["their batch has one row. Use a larger batch"]
    raise refusal(scan, reasons[0] if reasons else "they pass on nothing that has a batch")


def refusal(scan: Scan, reason: str) -> NoPipeline:
    return NoPipeline(
        f"The layers at {short(scan.op.origin.source)} cannot be pipelined: {reason}."
    )


def _check_ops(scan: Scan, index: Index) -> None:
    """A stage in the bubble runs its layers on stale data, and drops the results."""
    ops = list(scan.body.walk())
    for op in (*(op for op in ops if not op.regions), *(op for op in ops if op.regions)):
        traits = index.rules.rule_for(op).traits
        if traits.iterations and not traits.sliced:
            why = "might never end on the stale data of an idle stage. Use lax.scan"
        elif index.may_repeat(op):
            continue
        elif op.origin.manual or "manual" in op.params:
            why = "is in a shard_map. Leave its layout to the plan"
        elif not index.rules.has_rule(op):
            why = "has no rule, so it needs the whole batch. Give it one with ap.custom_op"
        else:
            why = "has effects or uses the host's memory. Move it out of the layers"
        raise refusal(scan, f"{named(op)} {why}")


def _conflict(scan: Op, spread: Spread) -> str | None:
    graph = spread.index.graph
    for node in sorted(spread.steps, key=lambda node: node.index):
        for value in node.op.results:
            for end in graph.used_by[value] if value not in scan.results else ():
                if not spread.joins(value, end):
                    return _clash(named(end.node.op), isinstance(spread.made(value), Cut))
    cut = sum(node.signature.flops * node.iterations for node in spread.steps)
    if 2 * cut < spread.index.flops(scan):
        return "most of their work is not on the batch"
    return None


def _clash(name: str, mixes_rows: bool) -> str:
    if mixes_rows:
        return f"{name} mixes the rows of the batch, so it cannot run on a micro-batch"
    return (
        f"{name} reads a statistic of the whole batch, which a micro-batch does not have. "
        "Use one of each row, such as a layer norm"
    )


def named(op: Op) -> str:
    return f"{op.name} at {short(op.origin.source)}"
