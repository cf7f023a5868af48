"""Tells when two values hold the same array, though they lie in different loops or passes."""

from __future__ import annotations

from collections.abc import Hashable

from autopar.ir.program import Op, Program, Value
from autopar.ir.scan import Scan
from autopar.spmd.graph import Graph, Node
from autopar.traversal import post_order


class Copies:
    """In two scans of one length and depth, values are compared at the same row of the stacks."""

    def __init__(self, graph: Graph) -> None:
        self.graph, blocks = graph, list(graph.program.blocks())
        self.parent = {r: (block, op) for block in blocks for op in block.ops for r in op.regions}
        self.block_of: dict[Op | Value, Program] = {x: b for b in blocks for x in b.inputs}
        self.block_of.update((op, block) for block in blocks for op in block.ops)
        self._numbers: dict[Value, int] = {}
        self._known: dict[Hashable, int] = {}

    def block(self, value: Value) -> Program:
        return self.block_of[value.producer or value]

    def depth(self, block: Program) -> int:
        return 1 + self.depth(self.parent[block][0]) if block in self.parent else 0

    def hands_on(self, node: Node) -> bool:
        """Whether it is a barrier, or the edge of a scan that is no carry."""
        if node.role != "port" or len(node.op.operands) != 1:
            return False
        traits = self.graph.rules[node.op.name].traits
        return bool(traits.sliced or traits.aliases)

    def home(self, value: Value) -> Value:
        """The value that this one was handed on from: out of a stack, too, that a scan made."""
        if not self.hands_on(node := self.graph.made_by[value].node):
            return value
        source = self.home(node.op.operands[0])
        if source.ndim > value.ndim and self.hands_on(maker := self.graph.made_by[source].node):
            row = maker.op.operands[0]
            if row.ndim == value.ndim and self.depth(self.block(row)) == self.depth(
                self.block(value)
            ):
                return self.home(row)
        return source if source.ndim == value.ndim else value

    def number(self, value: Value) -> int:
        """Equal for values that the same ops make from the same values."""
        numbers = self._numbers
        for x in post_order([value], lambda x: () if x in numbers else self._recipe(x)[1]):
            if x not in numbers:
                how, sources = self._recipe(x)
                key = how, *(numbers[source] for source in sources)
                numbers[x] = (
                    numbers[sources[0]]
                    if how is None
                    else self._known.setdefault(key, len(self._known))
                )
        return numbers[value]

    def _recipe(self, value: Value) -> tuple[Hashable, list[Value]]:
        node, position = self.graph.made_by[value]
        if (home := self.home(value)) is not value:
            return None, [home]
        if self.hands_on(node) and not value.producer:  # a row of a stack
            return ("row", self.depth(self.block(value))), node.op.operands
        is_pure = node.role == "op" and not (node.op.has_effects or node.traits.stateful)
        return ((node.kind, position), node.op.operands) if is_pure else (value, [])

    def can_bring(self, source: Program, target: Program) -> bool:
        """Whether scans lead from one block to another, as they do for a residual."""
        if source is target:
            return True
        if self.depth(target) < self.depth(source):
            return False
        outer, reader = self.parent[target]
        if self.depth(target) > self.depth(source):
            return bool(Scan.of(reader)) and self.can_bring(source, outer)
        around, writer = self.parent[source]
        lengths = {scan and scan.length for scan in map(Scan.of, (reader, writer))}
        return len(lengths) == 1 and None not in lengths and self.can_bring(around, outer)
