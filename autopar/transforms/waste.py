"""Finds what a plan sends or repeats, so that a transform can propose to remove its cause."""

from __future__ import annotations

import itertools
from collections import defaultdict
from collections.abc import Callable, Hashable, Iterable, Iterator
from typing import Generic, NamedTuple, TypeVar

from autopar import thresholds
from autopar.analysis.dimensions import Dim, ends_of, factors_at, flood
from autopar.cost.forecast import communication
from autopar.cost.objectives import Time
from autopar.cost.priced import Priced
from autopar.cost.prices import compute_seconds
from autopar.ir.program import Value
from autopar.layouts.layout import Layout
from autopar.layouts.mesh import Axes
from autopar.schedule.ir import Run
from autopar.spmd.graph import End, Graph, Node

Row = TypeVar("Row", bound=Hashable)


class Waste(NamedTuple):
    """A value that is sent over some axes, or that every device along them works on."""

    value: Value
    layout: Layout
    axes: Axes
    share: float  # of the plan's cost


class Remedy(NamedTuple, Generic[Row]):
    kind: Hashable  # those of one kind are tried together
    row: Row  # of a config


def proposals(
    plan: Priced, remedies: Callable[[Waste], Iterable[Remedy[Row]]]
) -> Iterator[tuple[Row, ...]]:
    """The rows of the kind with the most at stake, and then of all kinds that have enough."""
    rows: defaultdict[Hashable, dict[Row, None]] = defaultdict(dict)
    stakes: defaultdict[Hashable, float] = defaultdict(float)
    for waste in _wastes(plan):
        found = list(remedies(waste))
        for kind, row in found:
            rows[kind][row] = None
        for kind in dict(found):
            stakes[kind] += waste.share
    kinds = [kind for kind in stakes if stakes[kind] >= thresholds.WASTE]
    kinds.sort(key=lambda kind: -stakes[kind])
    for count in dict.fromkeys((1, len(kinds))) if kinds else ():
        yield tuple(row for kind in kinds[:count] for row in rows[kind])


def _wastes(plan: Priced) -> list[Waste]:
    """None if all together are too little. Several transforms ask, so they are kept."""
    if (Waste, plan) not in (kept := plan.graph.analyses):
        found = list(_find_wastes(plan))
        kept[Waste, plan] = found if sum(x.share for x in found) >= thresholds.WASTE else []
    return list(kept[Waste, plan])


def _find_wastes(plan: Priced) -> Iterator[Waste]:
    schedule, totals, machine, whole = plan.schedule, plan.totals, plan.machine, plan.cost
    graph, is_timed = schedule.graph, isinstance(plan.objective, Time)
    if not whole:
        return
    exposed = (totals.seconds - totals.compute_seconds) / (totals.communication_seconds or 1)
    for instruction, _ in schedule.walk():
        if isinstance(instruction, Run) and not instruction.traits.exchange:
            continue
        for by, transfer, seconds in communication(instruction, schedule, machine):
            ends = (*by.inputs, *by.outputs)
            for end in ends:
                cost = graph.iterations_of[end.value] * (
                    seconds * exposed if is_timed else transfer.bytes
                )
                yield Waste(end.value, end.layout, transfer.axes, cost / whole / len(ends))
    for node, placement in zip(graph.nodes, schedule.placements, strict=True) if is_timed else ():
        used = {axis for axes in placement.choice for axis in axes}
        idle = tuple(axis for axis in graph.mesh.axes if axis not in used)
        if idle and node.role == "op" and node.op.results and node.op.results[0].ndim:
            repeated = compute_seconds(node, placement, machine) * (1 - 1 / graph.mesh.ways(idle))
            if share := node.iterations * repeated / whole:
                yield Waste(node.op.results[0], placement.results[0], idle, share)


def factors_near(
    graph: Graph, start: Dim, most: int = thresholds.WASTE_REACH
) -> Iterator[tuple[Node, int]]:
    """The ops around the nearest values that share a dimension, each with its major factor."""
    for value, dim in itertools.islice(flood(graph, [start], _limited()), most):
        for end in ends_of(graph, value)[: thresholds.WASTE_REACH]:
            yield from ((end.node, factor) for factor in factors_at(end, dim)[:1])


def _limited() -> Callable[[End, int, int], bool]:
    """Keeps each flood short, however many readers a value has."""
    asked = itertools.count()
    return lambda *_: next(asked) < thresholds.WASTE_REACH**2
