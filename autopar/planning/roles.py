"""What each mesh axis may do at each node: stay idle, split a factor, or pass a partial sum."""

from __future__ import annotations

from collections.abc import Collection, Iterator, Sequence
from typing import NamedTuple

from autopar.layouts.mesh import Axes
from autopar.layouts.specs import Pin
from autopar.planning.graph import Graph, Node
from autopar.program.ir import Value
from autopar.spmd.placement import IDLE
from autopar.spmd.signature import Dims


class Roles(NamedTuple):
    allowed: tuple[tuple[str, tuple[int, ...]], ...]  # for each axis
    required: Axes = ()  # axes that must share out the work, if they can


def pin_of(node: Node) -> tuple[Pin, Dims] | None:
    """A node's pin, with the dimensions of the array that it is on."""
    if node.op.operand_pin:
        return node.op.operand_pin, node.signature.operands[0]
    return (node.op.result_pin, node.signature.results[0]) if node.op.result_pin else None


def any_roles(graph: Graph) -> list[Roles]:
    everywhere = [_splittable(graph, axis) for axis in graph.mesh.axes]
    return _with_passes(graph, everywhere, [()] * len(graph.nodes))


def propagated_roles(graph: Graph, roaming: Collection[str] = ()) -> list[Roles]:
    """Axes split only the factors that they reach from the pins, and heavy ops must use them.

    Axes in `roaming` may split any factor, except of an argument.
    """
    reached = {axis: _reach(graph, axis) for axis in graph.mesh.axes}
    required = [
        tuple(axis for axis in reached if reached[axis][node.index]) if node.signature.flops else ()
        for node in graph.nodes
    ]
    for axis in roaming:
        anywhere = _splittable(graph, axis)
        for node in graph.nodes:
            if node.role != "argument":
                reached[axis][node.index] = anywhere[node.index]
    return _with_passes(graph, list(reached.values()), required)


def _can_split(graph: Graph, node: Node, factor: int, axis: str) -> bool:
    size = node.signature.factors[factor].size
    return size % graph.mesh[axis] == 0 and axis not in node.op.origin.manual


def _splittable(graph: Graph, axis: str) -> list[set[int]]:
    by_kind: dict[int, set[int]] = {}
    for node in graph.nodes:
        if node.kind not in by_kind:
            factors = range(len(node.signature.factors))
            by_kind[node.kind] = {f for f in factors if _can_split(graph, node, f, axis)}
    return [by_kind[node.kind] for node in graph.nodes]


def neighbours(graph: Graph, value: Value) -> Iterator[tuple[Node, Dims]]:
    """Every node that makes or uses a value, with its own names for the value's dimensions."""
    maker, position = graph.made_by[value]
    yield maker, maker.signature.results[position]
    for user, position in graph.used_by[value]:
        yield user, user.signature.operands[position]


def dims_of(node: Node, factor: int) -> Iterator[tuple[Value, int]]:
    """Every dimension of a node's operands and results that is made of this factor."""
    arrays = (*node.signature.operands, *node.signature.results)
    for value, dims in zip((*node.op.operands, *node.op.results), arrays, strict=True):
        yield from ((value, dim) for dim, factors in enumerate(dims) if factor in factors)


def _reach(graph: Graph, axis: str) -> list[set[int]]:
    """For each node, the factors to which the axis can be carried, forwards and backwards."""
    reached: list[set[int]] = [set() for _ in graph.nodes]
    pending: list[tuple[Node, int]] = []
    barred: set[tuple[Node, int]] = set()
    for node in graph.nodes:
        if pinned := pin_of(node):
            for axes, factors in zip(pinned[0].dims, pinned[1], strict=True):
                if axes is not None:
                    (pending.extend if axis in axes else barred.update)((node, f) for f in factors)
    seen: set[tuple[Value, int]] = set()
    while pending:
        node, factor = pending.pop()
        if factor in reached[node.index] or (node, factor) in barred:
            continue
        if not _can_split(graph, node, factor, axis):
            continue
        reached[node.index].add(factor)
        for value, dim in dims_of(node, factor):
            if (value, dim) not in seen:
                seen.add((value, dim))
                for other, dims in neighbours(graph, value):
                    pending += ((other, f) for f in _leading(graph, other, dims[dim]))
    return reached


def _leading(graph: Graph, node: Node, factors: Sequence[int]) -> Iterator[int]:
    """The factors of a dimension that can be split: a minor one only after small major ones."""
    ways = 1
    for factor in factors:
        if node.signature.row_major and (graph.mesh.devices % ways or ways == graph.mesh.devices):
            return
        yield factor
        ways *= node.signature.factors[factor].size


def _with_passes(
    graph: Graph, factors: Sequence[Sequence[set[int]]], required: Sequence[Axes]
) -> list[Roles]:
    passes = [_useful_passes(graph, splittable) for splittable in factors]
    return [
        Roles(
            tuple(
                (axis, (IDLE, *sorted(splittable[node.index]), *passing.get(node, ())))
                for axis, splittable, passing in zip(graph.mesh.axes, factors, passes, strict=True)
            ),
            required[node.index],
        )
        for node in graph.nodes
    ]


def _useful_passes(graph: Graph, splittable: Sequence[set[int]]) -> dict[Node, list[int]]:
    """Where putting off a sum can pay: on the way to a smaller value, another sum, or a loop's edge."""

    def sums(node: Node) -> bool:
        return any(
            node.signature.factors[f].split.reduction == "sum" for f in splittable[node.index]
        )

    def can_wait(value: Value) -> bool:
        uses = graph.used_by[value]
        return all(any(at in group for group in user.signature.linear) for user, at in uses)

    partial: set[Value] = set()
    pending = [value for node in graph.nodes if sums(node) for value in node.op.results]
    while pending:
        if (value := pending.pop()) not in partial and can_wait(value):
            partial.add(value)
            pending += (result for user, _ in graph.used_by[value] for result in user.op.results)

    def pays(node: Node) -> bool:
        operands = [value for value in node.op.operands if value in partial]
        shrinks = sum(y.nbytes for y in node.op.results) < sum(x.nbytes for x in operands)
        return bool(operands) and (shrinks or node.role == "port" or sums(node))

    useful: set[Node] = set()
    nodes = [node for node in graph.nodes if node.signature.linear and pays(node)]
    while nodes:
        if (node := nodes.pop()) not in useful:
            useful.add(node)
            nodes += (graph.made_by[value].node for value in node.op.operands if value in partial)
    return {
        node: [
            len(node.signature.factors) + slot
            for slot, group in enumerate(node.signature.linear)
            if any(node.op.operands[position] in partial for position in group)
        ]
        for node in useful
        if not node.op.origin.manual
    }
