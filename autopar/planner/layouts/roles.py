"""What each mesh axis may do at each node: stay idle, split a factor, or pass a partial sum."""

from __future__ import annotations

import functools
from collections.abc import Collection, Hashable, Iterable, Iterator, Sequence
from typing import NamedTuple

from autopar.analysis.reach import Reach, can_split
from autopar.ir.program import Value
from autopar.layouts.mesh import Axes
from autopar.spmd.graph import Graph, Node
from autopar.spmd.placement import IDLE
from autopar.spmd.signature import overflows_soon
from autopar.transforms.pipeline.schedule import pipeline_of
from autopar.traversal import reachable


class Roles(NamedTuple):
    allowed: tuple[tuple[str, tuple[int, ...]], ...]  # for each axis
    required: Axes = ()  # axes that must share out the work, if they can


def any_roles(graph: Graph) -> list[Roles]:
    everywhere = [_splittable(graph, axis) for axis in graph.mesh.axes]
    return _with_passes(graph, everywhere, [()] * len(graph.nodes))


def propagated_roles(graph: Graph, roaming: Collection[str] = ()) -> list[Roles]:
    """Axes split only the factors that they reach from the pins, and heavy ops must use them.

    Axes in `roaming` may split any factor, except of an argument. So may a pipeline's axis, which
    every heavy op outside the layers must use.
    """
    reaches = {axis: Reach(graph, axis) for axis in graph.mesh.axes}
    reached = {axis: list(map(frozenset, reach.factors)) for axis, reach in reaches.items()}
    staged = [table.axis] if (table := pipeline_of(graph.program)) else []

    def binds(axis: str, node: Node) -> bool:
        return bool(node.signature.flops) if axis in staged else reaches[axis].binds(node)

    required = [tuple(axis for axis in reaches if binds(axis, node)) for node in graph.nodes]
    for axis in (*roaming, *staged):
        anywhere = _splittable(graph, axis)
        for node in graph.nodes:
            if node.role != "argument":
                reached[axis][node.index] = anywhere[node.index]
    return _with_passes(graph, list(reached.values()), required)


def _splittable(graph: Graph, axis: str) -> list[frozenset[int]]:
    by_kind: dict[int, frozenset[int]] = {}
    for node in graph.nodes:
        if node.kind not in by_kind:
            factors = range(len(node.signature.factors))
            by_kind[node.kind] = frozenset(f for f in factors if can_split(graph, node, f, axis))
    return [by_kind[node.kind] for node in graph.nodes]


def _with_passes(
    graph: Graph, factors: Sequence[Sequence[frozenset[int]]], required: Sequence[Axes]
) -> list[Roles]:
    axes, known = graph.mesh.axes, dict[Hashable, Roles]()
    passes = [_useful_passes(graph, *pair) for pair in zip(axes, factors, strict=True)]

    def roles(node: Node, own: Sequence[frozenset[int]], needed: Axes) -> Roles:
        passing = tuple([each.get(node, ()) for each in passes])
        if (key := (own, passing, needed)) not in known:
            allowed = zip(axes, own, passing, strict=True)
            known[key] = Roles(tuple((a, (IDLE, *sorted(f), *p)) for a, f, p in allowed), needed)
        return known[key]

    by_node = zip(*factors, strict=True) if axes else [()] * len(graph.nodes)
    return list(map(roles, graph.nodes, by_node, required))


def _useful_passes(
    graph: Graph, axis: str, splittable: Sequence[frozenset[int]]
) -> dict[Node, tuple[int, ...]]:
    """Where putting off a sum can pay: on the way to a smaller value, another sum, or a loop."""

    examples = {node.kind: node.signature for node in graph.nodes}

    @functools.cache
    def summed(kind: int) -> set[int]:
        return {at for at, x in enumerate(examples[kind].factors) if x.split.reduction == "sum"}

    def sums(node: Node) -> bool:
        return not splittable[node.index].isdisjoint(summed(node.kind))

    def can_wait(value: Value) -> bool:
        uses = graph.used_by[value]
        only_moved = (user.traits.moves_data or user.traits.aliases for user, _ in uses)
        if overflows_soon(value) and not all(only_moved):
            return False
        return all(any(at in group for group in user.signature.linear) for user, at in uses)

    def made_by(nodes: Iterable[Node]) -> list[Value]:
        return [y for node in nodes for y in node.op.results if can_wait(y)]

    def users(value: Value) -> Iterator[Node]:
        return (user for user, _ in graph.used_by[value])

    def pays(node: Node) -> bool:
        read = sum(x.nbytes for x in node.op.operands if x in partial)
        return sum(y.nbytes for y in node.op.results) < read or node.role == "port" or sums(node)

    def makers(node: Node) -> Iterator[Node]:
        return (graph.made_by[x].node for x in node.op.operands if x in partial)

    partial = set(reachable(made_by(filter(sums, graph.nodes)), lambda x: made_by(users(x))))
    useful = reachable((node for x in partial for node in users(x) if pays(node)), makers)
    return {
        node: tuple(
            len(node.signature.factors) + slot
            for slot, group in enumerate(node.signature.linear)
            if any(node.op.operands[position] in partial for position in group)
        )
        for node in useful
        if axis not in node.op.origin.manual and not node.op.origin.divergent
    }
