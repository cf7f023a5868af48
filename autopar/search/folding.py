"""Makes a large graph small, by letting nodes that should be placed alike share one decision."""

from __future__ import annotations

import re
from collections import Counter
from collections.abc import Hashable, Iterable, Sequence

from autopar.effort import EFFORT
from autopar.search.roles import Roles
from autopar.spmd.graph import Graph, Node, pin_of

_CONTEXT = 2  # how many steps away a difference still tells two heavy ops apart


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
    parts = _Groups(len(graph.nodes))
    for value, (maker, _) in graph.made_by.items():
        for user, _ in graph.used_by[value] if value.ndim else ():
            parts.join(maker.index, user.index)
    sizes = Counter(parts.find(node.index) for node in graph.nodes if node.signature.factors)
    most = EFFORT.exact_nodes
    return max(sizes.values(), default=0) <= most and sizes.total() <= 10 * most


def fold(graph: Graph, roles: Sequence[Roles]) -> list[int]:
    """The number of each node's decision."""
    groups = _Groups(len(graph.nodes))
    first: dict[int, int] = {}
    pairs = [(i, first.setdefault(colour, i)) for i, colour in enumerate(_repeats(graph, roles))]
    for a, b in (*pairs, *_elementwise_runs(graph, roles)):
        groups.join(a, b)
    return _numbered(map(groups.find, range(len(graph.nodes))))


def _numbered(keys: Iterable[Hashable]) -> list[int]:
    numbers: dict[Hashable, int] = {}
    return [numbers.setdefault(key, len(numbers)) for key in keys]


def _repeats(graph: Graph, roles: Sequence[Roles]) -> list[int]:
    """Equal colours for the same op in every layer.

    A heavy op is known by its line and its surroundings, and any other node by its path from the
    nearest heavy op. That tells one weight's update from another's, yet stays local, so the first
    and last layers do not make all the others differ.
    """
    links: list[list[tuple[tuple[int, ...], int]]] = [[] for _ in graph.nodes]
    for value, (maker, made_at) in graph.made_by.items():
        if value.ndim:  # scalars, such as a learning rate, connect everything to everything
            for user, used_at in graph.used_by[value]:
                links[maker.index].append(((0, made_at, used_at), user.index))
                links[user.index].append(((1, made_at, used_at), maker.index))
    own = _numbered(
        (n.kind, n.role, at.helper or at.source, re.sub(r"\d+", "", at.scope), roles[n.index])
        for n in graph.nodes
        for at in [n.op.origin]
    )
    around = own
    for _ in range(_CONTEXT):
        around = _numbered(
            (colour, frozenset((link, around[other]) for link, other in near))
            for colour, near in zip(around, links, strict=True)
        )
    colours = {node.index: around[node.index] for node in graph.nodes if _is_landmark(node)}
    frontier, fresh = list(colours), len(graph.nodes)
    while frontier:
        paths: dict[int, tuple[int, tuple[int, ...]]] = {}
        for index in frontier:
            for link, other in links[index]:
                if other not in colours:
                    path = (colours[index], link)
                    paths[other] = min(path, paths.get(other, path))
        for index, number in zip(
            paths, _numbered((own[i], p) for i, p in paths.items()), strict=True
        ):
            colours[index] = fresh + number
        frontier, fresh = list(paths), fresh + len(paths)
    return [colours.get(index, fresh + colour) for index, colour in enumerate(around)]


def _is_landmark(node: Node) -> bool:
    return bool(node.signature.flops)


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

    joining = [joins(node) for node in graph.nodes]
    for value, (maker, _) in graph.made_by.items():
        for user, _ in graph.used_by[value] if joining[maker.index] else ():
            alike = user.signature.factors == maker.signature.factors
            if joining[user.index] and alike and roles[user.index] == roles[maker.index]:
                yield maker.index, user.index
