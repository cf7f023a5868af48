"""Where a mesh axis can be carried from the pins, forwards and backwards."""

from __future__ import annotations

from collections.abc import Iterable, Iterator, Sequence

from autopar.program.ir import Value
from autopar.spmd.graph import Graph, Node, pin_of

Dim = tuple[Value, int]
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
        pending, met = list(starts), set[NodeFactor]()
        dims = set(pending)
        while pending:
            for meeting in self._factors_on(*pending.pop()):
                if meeting in met or not can_split(self.graph, *meeting, self.axis):
                    continue
                met.add(meeting)
                if meeting not in self._barred and (across_sums or not _is_contraction(meeting)):
                    fresh = [dim for dim in _dims_of(meeting) if dim not in dims]
                    dims.update(fresh)
                    pending += fresh
        return met, dims

    def _factors_on(self, value: Value, dim: int) -> Iterator[NodeFactor]:
        """Of every node that makes or uses a value. A minor factor needs small major ones."""
        maker, position = self.graph.made_by[value]
        named = [(maker, maker.signature.results[position][dim])]
        named += [
            (user, user.signature.operands[at][dim]) for user, at in self.graph.used_by[value]
        ]
        devices = self.graph.mesh.devices
        for node, factors in named:
            ways = 1
            for factor in factors:
                if node.signature.row_major and (devices % ways or ways == devices):
                    break
                yield node, factor
                ways *= node.signature.factors[factor].size


def _dims_of(meeting: NodeFactor) -> Iterator[Dim]:
    node, factor = meeting
    arrays = (*node.signature.operands, *node.signature.results)
    for value, dims in zip((*node.op.operands, *node.op.results), arrays, strict=True):
        yield from ((value, dim) for dim, factors in enumerate(dims) if factor in factors)


def _is_contraction(meeting: NodeFactor) -> bool:
    """In the forward pass, that is: the backward pass contracts the batch."""
    node, factor = meeting
    summed = node.signature.factors[factor].split.reduction is not None
    return summed and bool(node.signature.flops) and not node.op.origin.backward
