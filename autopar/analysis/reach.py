"""Where a mesh axis can be carried from the pins, forwards and backwards."""

from __future__ import annotations

import math
from collections.abc import Iterable, Sequence

from autopar.analysis.dimensions import Dim, ends_of, factors_at, flood, places_of
from autopar.ir.program import Value
from autopar.spmd.graph import End, Graph, Node, pin_of

NodeFactor = tuple[Node, int]


def can_split(graph: Graph, node: Node, factor: int, axis: str) -> bool:
    size = node.signature.factors[factor].size
    origin = node.op.origin
    return size % graph.mesh[axis] == 0 and axis not in origin.manual and not origin.divergent


class Reach:
    """`factors` has, for each node, those that the axis gets to."""

    def __init__(self, graph: Graph, axis: str) -> None:
        self.graph, self.axis = graph, axis
        seeds: list[NodeFactor] = []
        self._barred: set[NodeFactor] = set()
        for node in graph.nodes:
            if (pinned := pin_of(node)) and pinned[0].silent_on != axis:
                for axes, factors in zip(pinned[0].dims, pinned[1], strict=True):
                    if axes is not None:
                        add = seeds.extend if axis in axes else self._barred.update
                        add((node, factor) for factor in factors)
        starts = [dim for seed in seeds for dim in _dims_of(seed)]
        self.factors: list[set[int]] = [set() for _ in graph.nodes]
        for node, factor in self._flood(starts, across_sums=True)[0] - self._barred:
            self.factors[node.index].add(factor)
        self._disputed = self._find_disputed(starts)

    def reaches(self, value: Value, dim: int) -> bool:
        ends = ends_of(self.graph, value)
        return any(self.factors[end.node.index] & {*factors_at(end, dim)} for end in ends)

    def binds(self, node: Node) -> bool:
        """Whether this is a heavy op that has to use the axis."""
        factors = self.factors[node.index] if node.signature.flops else ()
        return any((node, factor) not in self._disputed for factor in factors)

    def _find_disputed(self, starts: Sequence[Dim]) -> set[NodeFactor]:
        """Where one side of a contraction is pinned split and the other whole, the pins disagree,
        and either may give way."""
        reached, dims = self._flood(starts, across_sums=False)
        disputed: set[NodeFactor] = set()
        for contraction in sorted(
            filter(_is_contraction, reached), key=lambda m: (m[0].index, m[1])
        ):
            unreached = [dim for dim in _dims_of(contraction) if dim not in dims]
            if unreached and contraction not in disputed:
                other_side, _ = self._flood(unreached, across_sums=False)
                if any(node.role == "argument" for node, _ in other_side & self._barred):
                    disputed |= self._flood(_dims_of(contraction), across_sums=False)[0]
        return disputed

    def _flood(
        self, starts: Iterable[Dim], *, across_sums: bool
    ) -> tuple[set[NodeFactor], set[Dim]]:
        """The factors that are met, those that stop the flood included, and the dimensions."""
        graph, met = self.graph, set[NodeFactor]()

        def may_cross(end: End, dim: int, factor: int) -> bool:
            meeting, factors, signature = (
                (end.node, factor),
                factors_at(end, dim),
                end.node.signature,
            )
            ways = math.prod(signature.factors[f].size for f in factors[: factors.index(factor)])
            if signature.row_major and (graph.mesh.devices % ways or ways == graph.mesh.devices):
                return False  # a minor factor needs small major ones
            if not can_split(graph, *meeting, self.axis):
                return False
            met.add(meeting)
            return meeting not in self._barred and (across_sums or not _is_contraction(meeting))

        dims = set(flood(graph, starts, may_cross, minor=True))
        return met, dims


def _dims_of(meeting: NodeFactor) -> list[Dim]:
    return [(value, dim) for _, value, dim in places_of(*meeting)]


def _is_contraction(meeting: NodeFactor) -> bool:
    """In the forward pass, that is: the backward pass contracts the batch."""
    node, factor = meeting
    summed = node.signature.factors[factor].split.reduction is not None
    return summed and bool(node.signature.flops) and not node.op.origin.backward
