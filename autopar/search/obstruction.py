"""Finds the axes that propagation should be free to move off the dimensions that they reach."""

from __future__ import annotations

from collections import Counter

from autopar.cost.forecast import sent_by
from autopar.program.ir import Value
from autopar.schedule.ir import Move, Run, Schedule
from autopar.spmd.graph import Graph

_NEGLIGIBLE = 0.05  # of the bytes sent over an axis


def obstructed_axes(schedule: Schedule) -> tuple[str, ...]:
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
    return schedule.mesh.ordered(a for a in avoidable if avoidable[a] > _NEGLIGIBLE * total[a])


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
    pending, seen = [value], {value}
    while pending:
        for user, _ in graph.used_by[pending.pop()]:
            if user.signature.flops:
                return True
            fresh = [] if user.role == "argument" else [y for y in user.op.results if y not in seen]
            seen.update(fresh)
            pending += fresh
    return False
