"""Follows a dimension through a graph: from a value to an op's factor, and on to other values."""

from __future__ import annotations

from collections.abc import Callable, Iterable, Iterator

from autopar.ir.program import Value
from autopar.spmd.graph import End, Graph, Node
from autopar.traversal import reachable

Dim = tuple[Value, int]


def made_at(graph: Graph, value: Value) -> End:
    """Its maker, with a position that counts through operands and then results."""
    maker, position = graph.made_by[value]
    return End(maker, len(maker.op.operands) + position)


def ends_of(graph: Graph, value: Value) -> list[End]:
    return [made_at(graph, value), *graph.used_by[value]]


def factors_at(end: End, dim: int) -> tuple[int, ...]:
    """Major first. None if the op needs the dimension whole."""
    signature, at = end.node.signature, end.position - len(end.node.op.operands)
    return (signature.operands if at < 0 else signature.results)[at][dim]


def places_of(node: Node, factor: int) -> Iterator[tuple[End, Value, int]]:
    """Each array of a node, and its dimension, that has this factor."""
    arrays = zip(
        (*node.op.operands, *node.op.results),
        (*node.signature.operands, *node.signature.results),
        strict=True,
    )
    for position, (value, dims) in enumerate(arrays):
        yield from ((End(node, position), value, d) for d, own in enumerate(dims) if factor in own)


def flood(
    graph: Graph,
    starts: Iterable[Dim],
    may_cross: Callable[[End, int, int], bool] = lambda end, dim, factor: True,
    minor: bool = False,
) -> Iterator[Dim]:
    """The starts and the dimensions that share factors with them, the nearest first.

    `may_cross(end, dim, factor)` is asked at each op, until it lets that factor through. A
    dimension of several factors goes with the major one, or if `minor`, with them all.
    """
    crossed: set[tuple[Node, int]] = set()
    count = None if minor else 1

    def neighbours(start: Dim) -> Iterator[Dim]:
        value, dim = start
        for end in ends_of(graph, value):
            for factor in factors_at(end, dim)[:count]:
                if (end.node, factor) not in crossed and may_cross(end, dim, factor):
                    crossed.add((end.node, factor))
                    for other, shared, at in places_of(end.node, factor):
                        if factor in factors_at(other, at)[:count]:
                            yield shared, at

    return reachable(starts, neighbours)
