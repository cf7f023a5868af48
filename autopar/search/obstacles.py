"""Finds the sizes that stand in a plan's way, and proposes a form of the program without them."""

from __future__ import annotations

import itertools
import math
from collections import defaultdict, deque
from collections.abc import Hashable, Iterable, Iterator
from typing import NamedTuple

from autopar.cost.forecast import communication
from autopar.cost.objectives import Time
from autopar.cost.prices import compute_seconds
from autopar.effort import EFFORT
from autopar.layouts.layout import Layout
from autopar.layouts.mesh import Axes
from autopar.passes.flattening import Order
from autopar.passes.recoding import ends_of, factors_at, numbered, places_of
from autopar.passes.sub_axes import can_cut_axes
from autopar.passes.variants import Choice
from autopar.program.ir import Value
from autopar.search.solution import Solution
from autopar.spmd.graph import End, Graph

_MOST_SPARE = 1 / 4  # of a padded dimension


class _Waste(NamedTuple):
    """A value that is sent over some axes, or that every device along them works on."""

    value: Value
    layout: Layout
    axes: Axes
    share: float  # of the plan's cost


class _Remedy(NamedTuple):
    kind: Hashable  # those of one kind are tried together
    row: tuple[int, ...]
    waste: _Waste


def paddings(solution: Solution) -> Iterator[Choice]:
    """For a dimension that could take the wasted axes if it were a little longer."""
    graph = solution.schedule.graph
    numbers = _numbers(graph)

    def remedies(waste: _Waste) -> Iterator[_Remedy]:
        for dim, (size, own) in enumerate(zip(waste.value.shape, waste.layout.dims, strict=True)):
            sets = (waste.axes, *((axis,) for axis in waste.axes))
            spares = (-size % graph.mesh.ways(graph.mesh.ordered((*own, *axes))) for axes in sets)
            spare = next((n for n in spares if 0 < n <= _MOST_SPARE * (size + n)), 0)
            if spare and any(factors_at(end, dim) for end in ends_of(graph, waste.value)):
                yield _Remedy((size, spare), (numbers[waste.value], dim, size + spare), waste)

    return _choices(remedy for waste in _wastes(solution) for remedy in remedies(waste))


def regroupings(solution: Solution) -> Iterator[Choice]:
    """For an axis that splits a dimension which is flattened behind another."""
    graph = solution.schedule.graph
    numbers = _numbers(graph)

    def remedies(waste: _Waste) -> Iterator[_Remedy]:
        for dim, axes in enumerate(waste.layout.dims):
            if not dim or set(axes).isdisjoint(waste.axes):
                continue
            major_ways, minor_ways = map(graph.mesh.ways, waste.layout.dims[dim - 1 : dim + 1])
            for (node, _), factor in _onwards(graph, waste.value, dim):
                for end, flat, at in places_of(node, factor) if node.traits.repeats else ():
                    factors = factors_at(end, at)
                    sizes = [node.signature.factors[f].size for f in factors]
                    major = math.prod(sizes[: factors.index(factor)])
                    minor = flat.shape[at] // major
                    if major > major_ways and not (major % major_ways or minor % minor_ways):
                        order = Order(
                            major_ways, major // major_ways, minor_ways, minor // minor_ways
                        )
                        yield _Remedy(order, (numbers[flat], at, *order), waste)

    return _choices(remedy for waste in _wastes(solution) for remedy in remedies(waste))


def axis_cuts(solution: Solution) -> Iterator[Choice]:
    """For an axis that meets a factor which only a part of it divides."""
    graph = solution.schedule.graph

    def remedies(waste: _Waste) -> Iterator[_Remedy]:
        for axis in waste.axes:
            on = waste.layout.dim_of(axis)
            for dim in range(waste.value.ndim) if on is None else [on]:
                own, ways = waste.layout.dims[dim], graph.mesh[axis]
                taken = graph.mesh.ways(own if on is None else own[: own.index(axis)])
                found = _onwards(
                    graph, waste.value, dim, 1 if on is None else EFFORT.obstacle_reach
                )
                for size in {end.node.signature.factors[factor].size for end, factor in found}:
                    if size % taken == 0 and 1 < (part := math.gcd(size // taken, ways)) < ways:
                        yield _Remedy((axis, part), (list(graph.mesh).index(axis), part), waste)

    wastes = _wastes(solution) if can_cut_axes(graph) else ()
    # Each cut adds an axis to the search, so only the likeliest is tried.
    return itertools.islice(_choices(each for waste in wastes for each in remedies(waste)), 1)


def _choices(remedies: Iterable[_Remedy]) -> Iterator[Choice]:
    """The kind with the most at stake, and then all kinds that have enough."""
    rows: defaultdict[Hashable, dict[tuple[int, ...], None]] = defaultdict(dict)
    wastes: defaultdict[Hashable, dict[int, _Waste]] = defaultdict(dict)  # by identity
    for kind, row, waste in remedies:
        rows[kind][row], wastes[kind][id(waste)] = None, waste
    stakes = {kind: sum(waste.share for waste in own.values()) for kind, own in wastes.items()}
    kinds = [kind for kind in stakes if stakes[kind] >= EFFORT.least_stake]
    kinds.sort(key=lambda kind: -stakes[kind])
    for count in dict.fromkeys((1, len(kinds))) if kinds else ():
        yield [row for kind in kinds[:count] for row in rows[kind]]


def _wastes(solution: Solution) -> Iterator[_Waste]:
    schedule, totals, machine = solution.schedule, solution.totals, solution.objective.machine
    graph, is_timed = schedule.graph, isinstance(solution.objective, Time)
    if not solution.cost:
        return
    exposed = (totals.seconds - totals.compute_seconds) / (totals.communication_seconds or 1)
    for instruction, _ in schedule.walk():
        for by, transfer, seconds in communication(instruction, schedule, machine):
            ends = (*by.inputs, *by.outputs)
            for end in ends:
                cost = graph.trips_of[end.value] * (
                    seconds * exposed if is_timed else transfer.bytes
                )
                yield _Waste(end.value, end.layout, transfer.axes, cost / solution.cost / len(ends))
    for node, placement in zip(graph.nodes, schedule.placements, strict=True) if is_timed else ():
        idle = tuple(
            axis for axis in graph.mesh.axes if not any(axis in c for c in placement.choice)
        )
        if idle and node.role == "op" and node.op.results:
            repeated = compute_seconds(node, placement, machine) * (1 - 1 / graph.mesh.ways(idle))
            if share := node.trips * repeated / solution.cost:
                yield _Waste(node.op.results[0], placement.results[0], idle, share)


def _onwards(
    graph: Graph, value: Value, dim: int, most: int = EFFORT.obstacle_reach
) -> Iterator[tuple[End, int]]:
    """The ops around the nearest values that share a dimension, each with its major factor."""
    pending, seen = deque([(value, dim)]), {(value, dim)}
    for _ in range(most):
        if not pending:
            return
        value, dim = pending.popleft()
        for end in ends_of(graph, value)[: EFFORT.obstacle_reach]:
            for factor in factors_at(end, dim)[:1]:
                yield end, factor
                for other, shared, at in places_of(end.node, factor):
                    if factors_at(other, at)[0] == factor and (shared, at) not in seen:
                        seen.add((shared, at))
                        pending.append((shared, at))


def _numbers(graph: Graph) -> dict[Value, int]:
    return {value: number for number, value in enumerate(numbered(graph))}
