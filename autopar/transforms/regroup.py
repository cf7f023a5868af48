"""Reorders the rows of a flattened dimension, so that it stays split as its two factors were.

    x: [batch/a, seq/b] -> [tokens], gathered  ->  [tokens/(a b)], with each device's rows together

Only ops that do not care where a row is see the new order.
"""

from __future__ import annotations

import functools
import math
from collections.abc import Iterator, Mapping, Sequence
from dataclasses import dataclass
from typing import NamedTuple

from jax import Array, lax

from autopar.analysis.dimensions import factors_at, places_of
from autopar.cost.priced import Priced
from autopar.errors import AutoparError
from autopar.ir.numbering import numbered, numbered_values, numbers_of
from autopar.ir.program import Op, Origin, Value
from autopar.passes.dimension_rewrite import DimensionRewrite
from autopar.spmd.graph import Graph, Node
from autopar.spmd.rewriter import Rewriter
from autopar.transforms.base import Speedup
from autopar.transforms.waste import Remedy, Waste, factors_near, proposals


class Order(NamedTuple):
    """Rows that were written in the order of these four factors lie with the middle two swapped."""

    major_ways: int
    major_rows: int
    minor_ways: int
    minor_rows: int


class RegroupedDim(NamedTuple):
    value: int
    dim: int
    order: Order


@dataclass(frozen=True)
class Regroup(Speedup):
    name = "regroup"
    dims: tuple[RegroupedDim, ...]

    @classmethod
    def propose(cls, plan: Priced) -> Iterator[Regroup]:
        """For an axis that splits a dimension which is flattened behind another."""
        graph = plan.graph
        numbers = functools.cache(lambda: numbers_of(numbered_values(graph.program)))

        def remedies(waste: Waste) -> Iterator[Remedy[RegroupedDim]]:
            for dim, axes in enumerate(waste.layout.dims):
                if not dim or set(axes).isdisjoint(waste.axes):
                    continue
                outer, inner = map(graph.mesh.ways, waste.layout.dims[dim - 1 : dim + 1])
                for node, factor in factors_near(graph, (waste.value, dim)):
                    for end, flat, at in places_of(node, factor) if node.traits.repeats else ():
                        factors = factors_at(end, at)
                        sizes = [node.signature.factors[f].size for f in factors]
                        major = math.prod(sizes[: factors.index(factor)])
                        minor = flat.shape[at] // major
                        if major > outer and not (major % outer or minor % inner):
                            order = Order(outer, major // outer, inner, minor // inner)
                            yield Remedy(order, RegroupedDim(numbers()[flat], at, order))

        return map(cls, proposals(plan, remedies))

    def apply(self, graph: Graph) -> Graph:
        regrouping, values = _Regrouping(graph), numbered_values(graph.program)
        for number, dim, order in self.dims:
            value = numbered(values, number, "value")
            if not 0 < math.prod(order) == numbered(value.shape, dim, "dimension"):
                raise AutoparError(f"Dimension {dim} of {value} has not the factors {[*order]}.")
            regrouping.spread((value, dim), order)
        return graph.with_program(regrouping.program())


def _only_reshapes(op: Op, rewriter: Rewriter) -> bool:
    repeats = rewriter.meaning(op).repeats
    found = repeats(op) if repeats and not op.result_pin else None
    return found is not None and not found


class _Regrouping(DimensionRewrite[Order]):
    def __init__(self, graph: Graph) -> None:
        super().__init__(graph)
        self._converted: set[Value] = set()

    def size(self, size: int, form: Order) -> int:
        return size

    def takes(self, node: Node, factor: int, form: Order) -> bool:
        return self.is_alone(node, factor) and self.ignores_position(node, factor)

    def convert(
        self,
        out: Rewriter,
        x: Value,
        original: Value,
        forms: tuple[Mapping[int, Order], Mapping[int, Order]],
        origin: Origin,
    ) -> Value:
        have, want = forms
        undone = [(dim, (a, c, b, d)) for dim, (a, b, c, d) in have.items() - want.items()]
        for dim, factors in (*sorted(undone), *sorted(want.items() - have.items())):
            swap = functools.partial(_swapped, shape=original.shape, dim=dim, factors=factors)
            (x,) = out.call(swap, [_before_reshapes(x, out)], origin)
            self._converted.add(x)
        return x

    def add(self, out: Rewriter, node: Node, new: Op) -> Sequence[Value]:
        """The flat form in the written order has no layout, so a reshape goes straight past it."""
        if _only_reshapes(new, out) and new.operands[0] in self._converted:
            reshape = functools.partial(lax.reshape, new_sizes=new.results[0].shape)
            return out.call(reshape, [_before_reshapes(new.operands[0], out)], new.origin)
        if node in self.factors and (how := self.resizing(node)):
            new.params = new.params | how.params(new)
        return out.add(new)


def _before_reshapes(x: Value, out: Rewriter) -> Value:
    while x.producer and _only_reshapes(x.producer, out):
        x = x.producer.operands[0]
    return x


def _swapped(x: Array, shape: Sequence[int], dim: int, factors: Sequence[int]) -> Array:
    return (
        x.reshape(*shape[:dim], *factors, *shape[dim + 1 :])
        .swapaxes(dim + 1, dim + 2)
        .reshape(shape)
    )
