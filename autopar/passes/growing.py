"""Pads a dimension at its end, to a size that the mesh divides.

The spare rows hold garbage, which whatever reduces over the dimension masks first. A dimension of
which it is the major part, such as heads times their width, grows in the same ratio.
"""

from __future__ import annotations

import dataclasses
import functools
import math
from collections.abc import Iterator, Mapping, Sequence
from fractions import Fraction

import jax.numpy as jnp
import numpy as np
from jax import Array, lax

from autopar.errors import AutoparError
from autopar.exchange.device import neutral
from autopar.layouts.specs import Pin
from autopar.passes.recoding import Recoding, dimension_at, numbered, places_of
from autopar.program.ir import Op, Origin, Program, Value
from autopar.rules.boxes import Splice, with_entry
from autopar.rules.spare import masked
from autopar.spmd.graph import Graph, Node, pin_of
from autopar.spmd.rewriter import Rewriter
from autopar.spmd.signature import can_be_summed


def grow(graph: Graph, choice: Sequence[Sequence[int]]) -> Program:
    """Each row is a value's number, one of its dimensions, and the size that it grows to."""
    growing, values = Growing(graph), numbered(graph)
    for row in choice:
        value, dim = dimension_at(values, row, 3)
        if not 0 < value.shape[dim] < row[2] <= value.shape[dim] + graph.mesh.devices:
            raise AutoparError(f"Dimension {dim} of {value} cannot be padded to {row[2]}.")
        growing.spread(value, dim, Fraction(row[2], value.shape[dim]))
    return growing.program()


def with_even_pins(graph: Graph) -> Graph:
    """Pads what a constraint's axes do not divide. One row cannot be split, and stays whole."""
    if not (uneven := list(_uneven_pins(graph))):
        return graph
    growing = Growing(graph)
    for op, dim, spare in uneven:
        size = op.results[0].shape[dim]
        growing.spread(op.results[0], dim, Fraction(size + spare, size))
    graph = Graph(growing.program(), graph.boundary, graph.rules, graph.mesh)
    for op, dim, _ in list(_uneven_pins(graph)):
        pin = op.result_pin
        assert pin is not None
        if op.results[0].shape[dim] > 1:
            raise AutoparError(
                f"{pin.origin}: {pin.layout} does not divide dimension {dim} of {op.results[0]}, "
                "which cannot be padded here. Pad it yourself, or leave the dimension whole."
            )
        op.result_pin = Pin((*pin.dims[:dim], (), *pin.dims[dim + 1 :]), pin.origin)
    return Graph(graph.program, graph.boundary, graph.rules, graph.mesh)


def _uneven_pins(graph: Graph) -> Iterator[tuple[Op, int, int]]:
    """Each with its dimension, and the rows that this lacks."""
    for op in graph.program.walk():
        for dim, axes in enumerate(op.result_pin.layout.dims if op.result_pin else ()):
            if spare := -op.results[0].shape[dim] % graph.mesh.ways(axes):
                yield op, dim, spare


class Growing(Recoding[Fraction]):
    def __init__(self, graph: Graph) -> None:
        super().__init__(graph)
        self._zeros: set[tuple[Value, int]] = set()  # whose spare rows are known to be zeros
        self._splices = Rewriter(graph.mesh, graph.rules, {})

    def size(self, size: int, code: Fraction) -> int:
        return int(size * code)

    def takes(self, node: Node, factor: int, code: Fraction) -> bool:
        places, own = list(places_of(node, factor)), node.signature.factors[factor]
        sizes = [own.size, *(value.shape[dim] for _, value, dim in places)]
        if any((size * code).denominator > 1 for size in sizes):
            return False
        if not all(can_be_summed(value) for _, value, _ in places):  # there is nothing to pad with
            return False
        if pinned := pin_of(node):
            wanted = zip(pinned[0].layout.dims, pinned[1], strict=True)
            ways = math.prod(self.graph.mesh.ways(axes) for axes, fs in wanted if factor in fs)
            if own.size * code % ways:
                return False
        if node.role != "op":
            return True
        traits = self.graph.rules.meaning_of(node.op)
        if traits.boxes and not Splice.of(node.op, self._splices):
            return False
        is_masked = own.split.exchange and traits.padding and traits.padding.masks
        return bool(
            self.ignores_position(node, factor)
            or (traits.avoids_spare and not (own.split.exchange and own.split.disjoint))
            or is_masked
            or self._by_position(node, factor)
        )

    def _by_position(self, node: Node, factor: int) -> bool:
        """Whether the rule makes the rows from their numbers. It can for one dimension."""
        in_operands = any(factor in own for dims in node.signature.operands for own in dims)
        at_rows = self.graph.rules.meaning_of(node.op).at_rows
        return bool(at_rows) and not in_operands and set(self.factors.get(node, ())) <= {factor}

    def convert(
        self,
        out: Rewriter,
        x: Value,
        original: Value,
        codes: tuple[Mapping[int, Fraction], Mapping[int, Fraction]],
        origin: Origin,
    ) -> Value:
        (y,) = out.call(
            functools.partial(_padded, shape=self.shape(original, codes[1])), [x], origin
        )
        self._zeros.update((y, dim) for dim in codes[1].keys() - codes[0].keys())
        return y

    def add(self, out: Rewriter, node: Node, new: Op) -> Sequence[Value]:
        op, traits, factors = node.op, out.meaning(node.op), self.factors.get(node)
        if not factors:
            return out.add(new)
        if splice := Splice.of(op, out):
            return out.add(self._grown_splice(splice, node, new))
        hard = [factor for factor in factors if not self.ignores_position(node, factor)]
        if hard and traits.at_rows:
            return self._at_rows(out, node, new, hard[0])
        if hard and traits.avoids_spare:
            new.operands = out.call(
                functools.partial(traits.avoids_spare, op), new.operands, op.origin
            )
        for factor in factors:
            self._mask(out, node, new, factor)
        share = op.origin.real_share / math.prod(factors.values())
        new.origin = dataclasses.replace(op.origin, real_share=float(share))
        how = self.resizing(node)
        new.params = op.params | (how.params(new) if how else {})
        return out.add(new)

    def _mask(self, out: Rewriter, node: Node, new: Op, factor: int) -> None:
        split, padding = node.signature.factors[factor].split, out.meaning(node.op).padding
        how = padding.masks if split.exchange and padding else split.reduction
        if how is None or split.disjoint:
            return
        for (_, at), value, dim in places_of(node, factor):
            if at < len(new.operands) and (
                how != "sum" or (new.operands[at], dim) not in self._zeros
            ):
                x = new.operands[at]
                shape, fill = with_entry(x.shape, dim, value.shape[dim]), neutral(how, x.dtype)
                mask = functools.partial(masked, shape=shape, fill=fill)
                (new.operands[at],) = out.call(mask, [x], node.op.origin)

    def _at_rows(self, out: Rewriter, node: Node, new: Op, factor: int) -> Sequence[Value]:
        (_, _, dim), *_ = places_of(node, factor)
        at_rows, shape = out.meaning(node.op).at_rows, new.results[0].shape
        assert at_rows is not None

        def make(*operands: Array) -> Sequence[Array]:
            made = at_rows(node.op, dim, lax.iota(np.int32, shape[dim]), *operands)
            # Other dimensions may have grown too.
            return [_padded(y, shape) for y in (made if isinstance(made, list) else [made])]

        operands = [
            out.call(functools.partial(_padded, shape=old.shape), [x], node.op.origin)[0]
            for x, old in zip(new.operands, node.op.operands, strict=True)
        ]
        return out.call(make, operands, node.op.origin)

    def _grown_splice(self, splice: Splice, node: Node, new: Op) -> Op:
        """Every box spans the whole of a dimension that grows."""
        twin = dict(zip(node.op.operands, new.operands, strict=True))
        dims = {dim for f in self.factors[node] for _, _, dim in places_of(node, f)}
        shape = new.results[0].shape
        parts = [
            (
                twin[x],
                c._replace(size=tuple(shape[d] if d in dims else n for d, n in enumerate(c.size))),
            )
            for x, c in splice.parts
        ]
        return Splice(parts, splice.fill and twin[splice.fill]).making(new.results, new.origin)


def _padded(x: Array, shape: Sequence[int]) -> Array:
    """Or cut, where the shape is smaller."""
    if tuple(shape) == x.shape:
        return x
    widths = [(0, new - old, 0) for old, new in zip(x.shape, shape, strict=True)]
    return lax.pad(x, jnp.zeros((), x.dtype), widths)
