"""Stores a dimension in another way, in all the values and ops that share it and do not mind.

Rules say which those are. Any other op gets the dimension as it was written.
"""

from __future__ import annotations

import abc
import dataclasses
from collections import defaultdict
from collections.abc import Hashable, Iterable, Iterator, Mapping, Sequence
from typing import Generic, TypeVar

from autopar.errors import AutoparError
from autopar.passes.cheap_ops import copy_cheap_ops
from autopar.program.ir import Op, Origin, Program, Value
from autopar.spmd.graph import End, Graph, Node
from autopar.spmd.rewriter import Rewriter
from autopar.spmd.rule import Padding, Slot

Code = TypeVar("Code", bound=Hashable)  # how one dimension is stored


def ends_of(graph: Graph, value: Value) -> list[End]:
    """Its maker and its users, with positions that count through operands and then results."""
    maker, position = graph.made_by[value]
    return [End(maker, len(maker.op.operands) + position), *graph.used_by[value]]


def factors_at(end: End, dim: int) -> tuple[int, ...]:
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


def numbered(graph: Graph) -> list[Value]:
    """The values, in the order by which a choice refers to them."""
    return list(graph.made_by)


def dimension_at(values: Sequence[Value], row: Sequence[int], length: int) -> tuple[Value, int]:
    """The first two numbers of a choice's row."""
    if len(row) != length or row[0] >= len(values) or row[1] >= values[row[0]].ndim or 0 in row[2:]:
        raise AutoparError(f"The program has no dimension that suits {list(row)}.")
    return values[row[0]], row[1]


class Recoding(abc.ABC, Generic[Code]):
    def __init__(self, graph: Graph) -> None:
        self.graph = graph
        self.factors: defaultdict[Node, dict[int, Code]] = defaultdict(dict)
        self._codes: defaultdict[End, dict[int, Code]] = defaultdict(dict)

    @abc.abstractmethod
    def takes(self, node: Node, factor: int, code: Code) -> bool:
        """Whether the node can work with this factor so stored."""

    @abc.abstractmethod
    def size(self, size: int, code: Code) -> int:
        """Of a dimension so stored."""

    @abc.abstractmethod
    def convert(
        self,
        out: Rewriter,
        x: Value,
        original: Value,
        codes: tuple[Mapping[int, Code], Mapping[int, Code]],
        origin: Origin,
    ) -> Value:
        """`x` is the original in the first of the codes, and the result has the second."""

    @abc.abstractmethod
    def add(self, out: Rewriter, node: Node, new: Op) -> Sequence[Value]:
        """Adds the node's op. `new` is a copy with the new arrays and the old parameters."""

    def ignores_position(self, node: Node, factor: int) -> bool:
        """Whether the op treats each row along a factor alike, wherever it is."""
        own, how = node.signature.factors[factor], self.resizing(node)
        if how is None or own.split.exchange or own.split.disjoint or own.split.lenient:
            return False
        return how.allows(node.op, own.name)

    def resizing(self, node: Node) -> Padding | None:
        """A built-in op that every device runs as it stands can take any number of rows."""
        traits = self.graph.rules.meaning_of(node.op) if node.role == "op" else None
        if traits is None or (traits.derive and not traits.local):
            return (traits and traits.padding) or Padding()
        return traits.padding or traits.pieces

    def spread(self, start: Value, start_dim: int, code: Code) -> None:
        pending, seen = [(start, start_dim)], {(start, start_dim)}
        while pending:
            value, dim = pending.pop()
            for end in ends_of(self.graph, value):
                for other, shared, at in self._enter(end, dim, code):
                    self._codes[other][at] = code
                    pending += {(shared, at)} - seen
                    seen.add((shared, at))

    def _enter(self, end: End, dim: int, code: Code) -> list[tuple[End, Value, int]]:
        """Only the major factor of a dimension leads on, to dimensions of which it is the major."""
        node, factors = end.node, factors_at(end, dim)
        if not factors or factors[0] in self.factors.get(node, ()):
            return []
        places = list(places_of(node, factors[0]))
        is_fixed = node.role in ("argument", "result") or node.op.origin.manual
        if is_fixed or node.op.has_effects or any(value.on_host for _, value, _ in places):
            return []
        is_major = all(factors_at(other, at)[0] == factors[0] for other, _, at in places)
        if not (is_major and self.takes(node, factors[0], code)):
            return []
        self.factors[node][factors[0]] = code
        return places

    def program(self) -> Program:
        nodes = {node.op: node for node in self.graph.nodes}
        program = self._block(self.graph.program, nodes)
        for block in reversed(list(program.blocks())):
            copy_cheap_ops(block, self._rewriter())
            block.drop_dead_ops()
        return program

    def _block(self, block: Program, nodes: Mapping[Op, Node]) -> Program:
        out = self._rewriter()
        made = {x: self._typed(x) for x in block.inputs}
        converted: dict[Hashable, Value] = {}

        def read(slots: Iterable[tuple[Slot, Value]], origin: Origin | None) -> list[Value]:
            values = []
            for slot, x in slots:
                codes = self._made(x), self._codes.get(self.graph.reader[slot], {})
                if (key := (x, *sorted(codes[1].items()))) not in converted:
                    place = origin or (x.producer.origin if x.producer else Origin())
                    same = codes[0] == codes[1]
                    converted[key] = (
                        made[x] if same else self.convert(out, made[x], x, codes, place)
                    )
                values.append(converted[key])
            return values

        for op in block.ops:
            operands = read((((op, i), x) for i, x in enumerate(op.operands)), op.origin)
            regions = tuple(self._block(region, nodes) for region in op.regions)
            new = op.copy(operands, [self._typed(y) for y in op.results], regions)
            results = self.add(out, nodes[op], new) if op in nodes else out.add(new)
            made.update(zip(op.results, results, strict=True))
        outputs = read((((block, i), y) for i, y in enumerate(block.outputs)), None)
        return Program([made[x] for x in block.inputs], out.ops, outputs)

    def _made(self, value: Value) -> Mapping[int, Code]:
        node, position = self.graph.made_by[value]
        return self._codes.get(End(node, len(node.op.operands) + position), {})

    def _typed(self, value: Value) -> Value:
        return dataclasses.replace(value, shape=self.shape(value, self._made(value)), producer=None)

    def shape(self, value: Value, codes: Mapping[int, Code]) -> tuple[int, ...]:
        return tuple(self.size(n, codes[d]) if d in codes else n for d, n in enumerate(value.shape))

    def _rewriter(self) -> Rewriter:
        return Rewriter(self.graph.mesh, self.graph.rules, {})
