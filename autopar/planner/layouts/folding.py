"""Makes a large graph small, by letting nodes that should be placed alike share one decision."""

from __future__ import annotations

from collections import Counter
from collections.abc import Iterable, Sequence

from autopar import thresholds
from autopar.analysis.layers import like_nodes
from autopar.analysis.structure import labelled
from autopar.planner.layouts.roles import Roles
from autopar.spmd.graph import Graph, Node, pin_of


class _Groups:
    """Union-find, in which a group is known by its least member."""

    def __init__(self, count: int) -> None:
        self._leader = list(range(count))

    def find(self, index: int) -> int:
        leader = self._leader
        while leader[index] != index:
            leader[index] = index = leader[leader[index]]
        return index

    def join(self, a: int, b: int) -> None:
        low, high = sorted((self.find(a), self.find(b)))
        self._leader[high] = low


def can_be_exact(graph: Graph) -> bool:
    """Whether each node can decide for itself. Scalars have no layout, so they join nothing."""
    most, parts = thresholds.EXACT_NODES, _Groups(len(graph.nodes))
    if sum(bool(node.signature.factors) for node in graph.nodes) > 10 * most:
        return False
    for value, (maker, _) in graph.made_by.items():
        for user, _ in graph.used_by[value] if value.ndim else ():
            parts.join(maker.index, user.index)
    sizes = Counter(parts.find(node.index) for node in graph.nodes if node.signature.factors)
    return max(sizes.values(), default=0) <= most


def fold(graph: Graph, roles: Sequence[Roles]) -> list[int]:
    """The number of each node's decision. Equal roles are one object."""
    groups = _Groups(len(graph.nodes))
    first: dict[int, int] = {}
    pairs = [
        (i, first.setdefault(colour, i))
        for i, colour in enumerate(like_nodes(graph, list(map(id, roles))))
    ]
    for a, b in (*pairs, *_elementwise_runs(graph, roles)):
        groups.join(a, b)
    return labelled(map(groups.find, range(len(graph.nodes))))


def _elementwise_runs(graph: Graph, roles: Sequence[Roles]) -> Iterable[tuple[int, int]]:
    """Neighbouring elementwise ops gain little from different layouts, unless one narrows a value
    (worth doing before a gather) or may pass a partial sum."""

    def joins(node: Node) -> bool:
        signature, op = node.signature, node.op
        if not node.traits.pointwise or pin_of(node):
            return False
        passes = any(
            max(allowed) >= len(signature.factors) for _, allowed in roles[node.index].allowed
        )
        casts = len(op.operands) == 1 and op.operands[0].itemsize != op.results[0].itemsize
        return not (passes or casts)

    like = {(node.kind, id(roles[node.index])): node for node in graph.nodes}
    known = {key: joins(node) for key, node in like.items()}
    joining = [known[node.kind, id(roles[node.index])] for node in graph.nodes]
    for value, (maker, _) in graph.made_by.items():
        for user, _ in graph.used_by[value] if joining[maker.index] else ():
            alike = user.signature.factors == maker.signature.factors
            if joining[user.index] and alike and roles[user.index] is roles[maker.index]:
                yield maker.index, user.index
