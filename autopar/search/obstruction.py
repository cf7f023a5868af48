"""Finds the axes that propagation should be free to move off the dimensions that they reach."""

from __future__ import annotations

from collections import Counter

from autopar.cost.forecast import sent_by
from autopar.program.ir import Value
from autopar.schedule.ir import Move, Schedule
from autopar.search.folding import is_small
from autopar.spmd.graph import Graph

_NEGLIGIBLE = 0.05  # of the bytes sent over an axis


def obstructed_axes(schedule: Schedule) -> tuple[str, ...]:
    """Axes over which much is sent besides the sums that splitting them has to leave."""
    total: Counter[str] = Counter()
    avoidable: Counter[str] = Counter()
    for instruction, times in schedule.walk():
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
    """A sum in the middle of the work, as tensor parallelism leaves, may cost more than gathering.

    In a small graph, where a reader expects the textbook plan, only if it outweighs its operands.
    """
    graph, value = schedule.graph, move.inputs[0].value
    maker = graph.made_by[value].node
    while maker.role == "op" and not maker.signature.flops and maker.op.operands:
        maker = graph.made_by[max(maker.op.operands, key=lambda x: x.nbytes)].node
    larger = value.size >= sum(operand.size for operand in maker.op.operands)
    suspect = bool(maker.signature.flops) and (larger or not is_small(graph))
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
