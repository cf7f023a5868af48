"""Finds the scans over a step's layers, and how each can run on a micro-batch, or why it cannot."""

from __future__ import annotations

from collections.abc import Iterator, Sequence

from autopar.errors import AutoparError
from autopar.passes.chunking.finding import Loop, Loops
from autopar.passes.chunking.shares import Cut
from autopar.passes.chunking.spreading import Index, Spread
from autopar.passes.lengths import summed_carries
from autopar.passes.recomputation.layers import first_stack
from autopar.program.ir import Op, Program, Value
from autopar.program.source import short
from autopar.spmd.graph import Graph
from autopar.spmd.rule import RuleTable


class NoPipeline(AutoparError):
    """The step cannot run as the pipeline that was asked for."""


def work_of_ops(graph: Graph) -> dict[Op, float]:
    """The FLOPs of each op in a step, with those of its regions."""
    own = {node.op: node.signature.flops * node.trips for node in graph.nodes}
    return {
        op: sum(own.get(x, 0.0) for x in Program([], [op], []).walk())
        for op in graph.program.walk()
    }


def layer_scans(graph: Graph) -> list[Op]:
    """The forward scan over layers that does the most work, with its backward scan and any other
    run of the same layers, in their order. Empty if there is none."""
    flops = work_of_ops(graph)

    def work(scan: Op) -> tuple[float, int]:
        made = sum(y.size for op in scan.regions[0].walk() for y in op.results)
        return flops[scan], scan.params["length"] * made

    found = list(_sequential_scans(graph.program, graph.rules))
    if not found:
        return []
    first = max(found, key=lambda scan: (not scan.origin.backward, work(scan)))
    stacks = {*first.operands[first_stack(first) :], *first.results[first.params["carry"] :]}

    def is_related(scan: Op) -> bool:
        same_place = (scan.origin.source, scan.origin.scope) == place
        reads = scan.origin.backward and not stacks.isdisjoint(scan.operands[first_stack(scan) :])
        return scan.params["length"] == first.params["length"] and (same_place or reads)

    place = first.origin.source, first.origin.scope
    return list(filter(is_related, found))


def _sequential_scans(block: Program, rules: RuleTable) -> Iterator[Op]:
    """The outermost scans in which each trip needs the last, but for loops over whole steps."""
    for op in block.ops:
        is_scan = op.regions and rules.meaning_of(op).sliced and "pieces" not in op.params
        if is_scan and not all(summed_carries(op, rules)) and not _holds_both_passes(op):
            yield op
        elif not (op.origin.manual or rules.rule_for(op).traits.alternatives):
            for region in op.regions:
                yield from _sequential_scans(region, rules)


def _holds_both_passes(scan: Op) -> bool:
    return not scan.origin.backward and any(op.origin.backward for op in scan.regions[0].walk())


def batch_loops(scans: Sequence[Op], rules: RuleTable) -> list[Loop]:
    """For each scan, what its body holds of each value when it runs on a micro-batch."""
    cuts: dict[Value, Cut] = {}  # of the rows of residual stacks, which their readers should keep
    loops = []
    for scan in scans:
        loop, (body,), carry = _batch_loop(scan, rules, cuts), scan.regions, scan.params["carry"]
        for at, stack in enumerate(scan.results[carry:], carry):
            if isinstance(share := loop.wanted[body, at], Cut):
                cuts[stack] = share
        loops.append(loop)
    return loops


def _batch_loop(scan: Op, rules: RuleTable, cuts: dict[Value, Cut]) -> Loop:
    """Along the first dimension of a carry that allows it, which is the batch as a rule."""
    (body,), operands = scan.regions, [x.like() for x in scan.operands]
    alone = scan.copy(operands, [y.like() for y in scan.results], scan.regions)
    block = Program(operands, [alone], alone.results)
    loops = Loops(block, rules)
    _check_ops(alone, loops.index)
    given = zip(body.inputs, scan.operands, strict=True)
    starts = [(inside, cuts[stack]) for inside, stack in given if stack in cuts][:1]
    carries = body.inputs[scan.params["consts"] : first_stack(scan)]
    for carry in sorted(carries, key=lambda x: -x.size):
        starts += ((carry, Cut(dim)) for dim, size in enumerate(carry.shape) if size > 1)
    reasons = []
    for value, cut in starts:
        spread = Spread(loops.index, block, value, cut)
        if reason := _obstacle(alone, spread):
            reasons.append(reason)
        elif loop := loops.of_op(alone, spread):
            return loop
    if max(carries, key=lambda x: x.size).shape[:1] in ((), (1,)):
        reasons = ["their batch has one row. Use a larger batch"]
    raise refusal(scan, reasons[0] if reasons else "they pass on nothing that has a batch")


def refusal(scan: Op, reason: str) -> NoPipeline:
    return NoPipeline(f"The layers at {short(scan.origin.source)} cannot be pipelined: {reason}.")


def _check_ops(scan: Op, index: Index) -> None:
    """A stage in the bubble runs its layers on stale data, and drops the results."""
    ops = list(scan.regions[0].walk())
    for op in (*(op for op in ops if not op.regions), *(op for op in ops if op.regions)):
        trips = index.rules.rule_for(op).traits.trips
        if trips and trips(op) is None:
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


def _obstacle(scan: Op, spread: Spread) -> str | None:
    graph = spread.index.graph
    for node in sorted(spread.steps, key=lambda node: node.index):
        for value in node.op.results:
            for end in graph.used_by[value] if value not in scan.results else ():
                if not spread.joins(value, end):
                    return _clash(named(end.node.op), isinstance(spread.made(value), Cut))
    cut = sum(node.signature.flops * node.trips for node in spread.steps)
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
