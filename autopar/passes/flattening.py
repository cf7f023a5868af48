"""Keeps a flattened dimension split as its two factors were.

With both `batch` and `seq` split, a device's rows of `batch * seq` are not contiguous. Ops that
do not care where a row is can take them in another order: each device's rows together.
"""

from __future__ import annotations

import functools
from collections.abc import Mapping, Sequence
from typing import NamedTuple

from jax import Array, lax

from autopar.errors import AutoparError
from autopar.passes.recoding import Recoding, dimension_at, factors_at, numbered, places_of
from autopar.program.ir import Op, Origin, Program, Value
from autopar.spmd.graph import Graph, Node
from autopar.spmd.rewriter import Rewriter


class Order(NamedTuple):
    """Rows that were written in the order of these four factors lie with the middle two swapped."""

    major_ways: int
    major_rows: int
    minor_ways: int
    minor_rows: int


def regroup(graph: Graph, choice: Sequence[Sequence[int]]) -> Program:
    """Each row is a value's number, its flattened dimension, and an Order."""
    regrouping, values = _Regrouping(graph), numbered(graph)
    for row in choice:
        value, dim = dimension_at(values, row, 6)
        if row[2] * row[3] * row[4] * row[5] != value.shape[dim]:
            raise AutoparError(f"Dimension {dim} of {value} has not the factors {list(row[2:])}.")
        regrouping.spread(value, dim, Order(*row[2:]))
    return regrouping.program()


def only_reshapes(op: Op, rewriter: Rewriter) -> bool:
    repeats = rewriter.meaning(op).repeats
    found = repeats(op) if repeats and not op.result_pin else None
    return found is not None and not found


class _Regrouping(Recoding[Order]):
    def __init__(self, graph: Graph) -> None:
        super().__init__(graph)
        self._converted: set[Value] = set()

    def size(self, size: int, code: Order) -> int:
        return size

    def takes(self, node: Node, factor: int, code: Order) -> bool:
        size = node.signature.factors[factor].size
        alone = all(
            factors_at(end, dim) == (factor,) and value.shape[dim] == size
            for end, value, dim in places_of(node, factor)
        )
        return alone and self.ignores_position(node, factor)

    def convert(
        self,
        out: Rewriter,
        x: Value,
        original: Value,
        codes: tuple[Mapping[int, Order], Mapping[int, Order]],
        origin: Origin,
    ) -> Value:
        have, want = codes
        undone = [(dim, (a, c, b, d)) for dim, (a, b, c, d) in have.items() - want.items()]
        for dim, factors in (*sorted(undone), *sorted(want.items() - have.items())):
            swap = functools.partial(_swapped, shape=original.shape, dim=dim, factors=factors)
            (x,) = out.call(swap, [_before_reshapes(x, out)], origin)
            self._converted.add(x)
        return x

    def add(self, out: Rewriter, node: Node, new: Op) -> Sequence[Value]:
        """The flat form in the written order has no layout, so a reshape goes straight past it."""
        if only_reshapes(new, out) and new.operands[0] in self._converted:
            reshape = functools.partial(lax.reshape, new_sizes=new.results[0].shape)
            return out.call(reshape, [_before_reshapes(new.operands[0], out)], new.origin)
        if node in self.factors and (how := self.resizing(node)):
            new.params = new.params | how.params(new)
        return out.add(new)


def _before_reshapes(x: Value, out: Rewriter) -> Value:
    while x.producer and only_reshapes(x.producer, out):
        x = x.producer.operands[0]
    return x


def _swapped(x: Array, shape: Sequence[int], dim: int, factors: Sequence[int]) -> Array:
    return (
        x.reshape(*shape[:dim], *factors, *shape[dim + 1 :])
        .swapaxes(dim + 1, dim + 2)
        .reshape(shape)
    )
