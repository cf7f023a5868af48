"""Finds propagation conflicts: axes that should be free to leave the dimensions that they reach."""

from __future__ import annotations

from collections import Counter
from collections.abc import Iterable

from autopar import thresholds
from autopar.cost.forecast import sent_by
from autopar.ir.program import Value
from autopar.schedule.ir import Move, Run, Schedule
from autopar.spmd.graph import Graph, Node
from autopar.traversal import reachable


def conflicting_axes(schedule: Schedule) -> tuple[str, ...]:
    """Axes over which much is sent besides the sums that splitting them has to leave."""
    total: Counter[str] = Counter()
    avoidable: Counter[str] = Counter()
    senders: list[tuple[Run | Move, int]] = [*schedule.moves()]
    senders += ((each, times) for each, times in schedule.walk() if isinstance(each, Run))
    for instruction, times in senders:
        for sent in sent_by(instruction, schedule):
            sizes = dict.fromkeys(sent.axes, round(sent.bytes * times))
            total.update(sizes)
            summed = sent.kind in ("all-reduce", "reduce-scatter")
            if not summed or (
                isinstance(instruction, Move) and _is_wasteful(schedule, instruction)
            ):
                avoidable.update(sizes)
    return schedule.mesh.ordered(
        a for a in avoidable if avoidable[a] > thresholds.AVOIDABLE_BYTES * total[a]
    )


def _is_wasteful(schedule: Schedule, move: Move) -> bool:
    """Whether a sum in the middle of the work is larger than the operands that it comes from."""
    graph, value = schedule.graph, move.inputs[0].value
    maker = graph.made_by[value].node
    while maker.role == "op" and not maker.signature.flops and maker.op.operands:
        maker = graph.made_by[max(maker.op.operands, key=lambda x: x.nbytes)].node
    larger = value.size >= sum(operand.size for operand in maker.op.operands)
    suspect = bool(maker.signature.flops) and larger
    return suspect and _feeds_heavy_op(graph, value)


def _feeds_heavy_op(graph: Graph, value: Value) -> bool:
    def users(values: Iterable[Value]) -> list[Node]:
        return [user for x in values for user, _ in graph.used_by[x] if user.role != "argument"]

    later = reachable(users([value]), lambda node: users(node.op.results))
    return any(node.signature.flops for node in later)
