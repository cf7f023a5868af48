"""Pads or reorders a dimension in every op whose rule allows it.

Any other op gets the dimension as it was written, by a conversion just before it.
"""

from __future__ import annotations

import abc
import functools
from collections import defaultdict
from collections.abc import Hashable, Mapping, Sequence
from typing import Generic, TypeVar

from autopar.analysis.dimensions import Dim, factors_at, flood, made_at, places_of
from autopar.analysis.rows import ignores_position, resizing
from autopar.ir.program import Op, Origin, Program, Value
from autopar.ir.transform import transform
from autopar.passes.cheap_ops import tidy
from autopar.spmd.graph import End, Graph, Node
from autopar.spmd.rewriter import Rewriter
from autopar.spmd.rule import Padding, Slot

Form = TypeVar("Form", bound=Hashable)  # how one dimension is padded or ordered


class DimensionRewrite(abc.ABC, Generic[Form]):
    """Call `spread` for each dimension, and then `program`."""

    def __init__(self, graph: Graph) -> None:
        self.graph, self.reader = graph, Rewriter(graph.mesh, graph.rules)
        self.may_change = functools.cache(self._may_change)
        self.factors: defaultdict[Node, dict[int, Form]] = defaultdict(dict)
        # For each array of a node, its dimensions that change.
        self.forms: defaultdict[Node, defaultdict[int, dict[int, Form]]]
        self.forms = defaultdict(lambda: defaultdict(dict))

    @abc.abstractmethod
    def takes(self, node: Node, factor: int, form: Form) -> bool:
        """Whether the node can work with this factor in this form."""

    @abc.abstractmethod
    def size(self, size: int, form: Form) -> int:
        """Of a dimension in this form."""

    @abc.abstractmethod
    def convert(
        self,
        out: Rewriter,
        x: Value,
        original: Value,
        forms: tuple[Mapping[int, Form], Mapping[int, Form]],
        origin: Origin,
    ) -> Value:
        """`x` is the original in the first of the forms, and the result has the second."""

    @abc.abstractmethod
    def add(self, out: Rewriter, node: Node, new: Op) -> Sequence[Value]:
        """Adds the node's op. `new` is a copy with the new arrays and the old parameters."""

    def ignores_position(self, node: Node, factor: int) -> bool:
        return ignores_position(node.op, node.signature.factors[factor], self.resizing(node))

    def resizing(self, node: Node) -> Padding | None:
        return resizing(self.graph.rules.meaning_of(node.op)) if node.role == "op" else Padding()

    def _may_change(self, node: Node, factor: int) -> bool:
        """Arguments and results keep their shapes, and so does what others can see."""
        is_fixed = node.role in ("argument", "result") or node.op.origin.manual
        return not (is_fixed or node.op.has_effects) and all(
            factors_at(end, dim)[0] == factor and not value.on_host
            for end, value, dim in places_of(node, factor)
        )

    def is_alone(self, node: Node, factor: int) -> bool:
        """Whether each dimension that has the factor is that factor and no more."""
        return all(
            factors_at(end, dim) == (factor,)
            and value.shape[dim] == node.signature.factors[factor].size
            for end, value, dim in places_of(node, factor)
        )

    def set_form(self, node: Node, factor: int, form: Form) -> None:
        self.factors[node][factor] = form
        for end, _, dim in places_of(node, factor):
            self.forms[node][end.position][dim] = form

    def spread(self, start: Dim, form: Form) -> None:
        """Gives the form to every op that shares the dimension and can take it."""

        def may_cross(end: End, dim: int, factor: int) -> bool:
            node = end.node
            is_open = factor not in self.factors.get(node, ()) and self.may_change(node, factor)
            if crosses := is_open and self.takes(node, factor, form):
                self.set_form(node, factor, form)
            return crosses

        list(flood(self.graph, [start], may_cross))

    def forms_at(self, end: End) -> Mapping[int, Form]:
        return self.forms[end.node][end.position] if end.node in self.forms else {}

    def shape(self, value: Value, forms: Mapping[int, Form]) -> tuple[int, ...]:
        return tuple(self.size(n, forms[d]) if d in forms else n for d, n in enumerate(value.shape))

    def program(self) -> Program:
        """A new program, with the same inputs."""
        nodes, old = {node.op: node for node in self.graph.nodes}, self.graph.program
        return tidy(self._block(old, old.inputs, nodes), self.reader)

    def _block(self, block: Program, inputs: list[Value], nodes: Mapping[Op, Node]) -> Program:
        graph, out = self.graph, Rewriter(self.graph.mesh, self.graph.rules)
        converted: dict[Hashable, Value] = {}

        def read(slot: Slot, old: Value, x: Value, origin: Origin) -> Value:
            forms = self.forms_at(made_at(graph, old)), self.forms_at(graph.reader[slot])
            if forms[0] == forms[1]:
                return x
            if (key := (old, *sorted(forms[1].items()))) not in converted:
                converted[key] = self.convert(out, x, old, forms, origin)
            return converted[key]

        def visit(op: Op, given: list[Value]) -> Sequence[Value]:
            operands = [read((op, i), op.operands[i], x, op.origin) for i, x in enumerate(given)]
            regions = tuple(self._block(r, self._typed(r.inputs), nodes) for r in op.regions)
            new = op.copy(operands, self._typed(op.results), regions)
            return self.add(out, nodes[op], new) if op in nodes else out.add(new)

        new = transform(block, visit, out, dict(zip(block.inputs, inputs, strict=True)))
        for at, old in enumerate(block.outputs):
            origin = old.producer.origin if old.producer else Origin()
            new.outputs[at] = read((block, at), old, new.outputs[at], origin)
        return new

    def _typed(self, values: Sequence[Value]) -> list[Value]:
        shapes = ((x, self.shape(x, self.forms_at(made_at(self.graph, x)))) for x in values)
        return [Value(shape, x.dtype, on_host=x.on_host) for x, shape in shapes]
