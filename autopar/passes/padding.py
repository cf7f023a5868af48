"""Pads a dimension with spare rows, to a size that the mesh divides.

    logits: [tokens, 50257]; logits.max(1)  ->  logits: [tokens, 50264]; mask(logits).max(1)

The spare rows hold garbage, which whatever reduces over the dimension masks first. A dimension of
which it is the major part, such as heads times their width, grows in the same ratio.
"""

from __future__ import annotations

import dataclasses
import functools
import math
from collections.abc import Iterator, Mapping, Sequence
from fractions import Fraction
from typing import NamedTuple

import jax.numpy as jnp
import numpy as np
from jax import Array, lax

from autopar.analysis.dimensions import places_of
from autopar.errors import AutoparError
from autopar.exchange.device import neutral
from autopar.exchange.routing import Copy
from autopar.ir.program import Op, Origin, Value
from autopar.layouts.specs import Pin
from autopar.passes.dimension_rewrite import DimensionRewrite
from autopar.rules.boxes import Splice
from autopar.rules.spare import masked_rows
from autopar.spmd.graph import Graph, Node, pin_of
from autopar.spmd.rewriter import Rewriter
from autopar.spmd.signature import can_be_summed


class Padded(NamedTuple):
    """The form of a padded dimension."""

    ratio: Fraction
    offset: int = 0  # spare rows before the real ones


def with_even_pins(graph: Graph) -> Graph:
    """Pads what a constraint's axes do not divide. One row cannot be split, and stays whole."""
    if not (uneven := list(_uneven_pins(graph))):
        return graph
    padder = Padder(graph)
    for op, dim, spare in uneven:
        size = op.results[0].shape[dim]
        padder.spread((op.results[0], dim), Padded(Fraction(size + spare, size)))
    graph = graph.with_program(padder.program())
    for op, dim, _ in list(_uneven_pins(graph)):
        pin = op.result_pin
        assert pin is not None
        if op.results[0].shape[dim] > 1:
            raise AutoparError(
                f"{pin.origin}: {pin.layout} does not divide dimension {dim} of {op.results[0]}, "
                "which cannot be padded here. Pad it yourself, or leave the dimension whole."
            )
        op.result_pin = Pin((*pin.dims[:dim], (), *pin.dims[dim + 1 :]), pin.origin)
    return graph.with_program(graph.program)


def _uneven_pins(graph: Graph) -> Iterator[tuple[Op, int, int]]:
    """Each with its dimension, and the rows that this lacks."""
    for op in graph.program.walk():
        for dim, axes in enumerate(op.result_pin.layout.dims if op.result_pin else ()):
            if spare := -op.results[0].shape[dim] % graph.mesh.ways(axes):
                yield op, dim, spare


class Padder(DimensionRewrite[Padded]):
    def __init__(self, graph: Graph) -> None:
        super().__init__(graph)
        self._zeros: set[tuple[Value, int]] = set()  # whose spare rows are known to be zeros

    def size(self, size: int, form: Padded) -> int:
        return int(size * form.ratio)

    def takes(self, node: Node, factor: int, form: Padded) -> bool:
        places, own = list(places_of(node, factor)), node.signature.factors[factor]
        sizes = [own.size, *(value.shape[dim] for _, value, dim in places)]
        if any((size * form.ratio).denominator > 1 for size in sizes):
            return False
        if not all(can_be_summed(value) for _, value, _ in places):  # there is nothing to pad with
            return False
        if pinned := pin_of(node):
            wanted = zip(pinned[0].layout.dims, pinned[1], strict=True)
            ways = math.prod(self.graph.mesh.ways(axes) for axes, fs in wanted if factor in fs)
            if own.size * form.ratio % ways:
                return False
        if node.role != "op":
            return True
        traits = self.graph.rules.meaning_of(node.op)
        if traits.boxes and not Splice.of(node.op, self.reader):
            return False
        return bool(
            self.needs_only_a_mask(node, factor)
            or (traits.avoids_spare and not (own.split.exchange and own.split.disjoint))
            or self._by_position(node, factor)
        )

    def needs_only_a_mask(self, node: Node, factor: int) -> bool:
        """Whether spare rows change nothing, wherever they are, once they hold a neutral value."""
        own, padding = node.signature.factors[factor], self.graph.rules.meaning_of(node.op).padding
        if own.split.exchange and padding and padding.masks:
            return padding.allows(node.op, own.name)
        return self.ignores_position(node, factor)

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
        forms: tuple[Mapping[int, Padded], Mapping[int, Padded]],
        origin: Origin,
    ) -> Value:
        have, want = forms
        shifts = [offset_of(want, dim) - offset_of(have, dim) for dim in range(x.ndim)]
        pad = functools.partial(_padded, shape=self.shape(original, want), shifts=shifts)
        (y,) = out.call(pad, [x], origin)
        self._zeros.update((y, dim) for dim in want.keys() - have.keys())
        return y

    def add(self, out: Rewriter, node: Node, new: Op) -> Sequence[Value]:
        if node not in self.forms:
            return out.add(new)
        op, traits, factors = node.op, out.meaning(node.op), self.factors[node]
        if splice := Splice.of(op, out):
            return out.add(self._padded_splice(splice, node, new))
        hard = [factor for factor in factors if not self.needs_only_a_mask(node, factor)]
        if hard and traits.at_rows:
            return self._at_rows(out, node, new, hard[0])
        if hard and traits.avoids_spare:
            new.operands = out.call(
                functools.partial(traits.avoids_spare, op), new.operands, op.origin
            )
        for factor, form in factors.items():
            self._mask(out, node, new, factor, form.offset)
        share = op.origin.real_share / math.prod(form.ratio for form in factors.values())
        new.origin = dataclasses.replace(op.origin, real_share=float(share))
        how = self.resizing(node)
        new.params = op.params | (how.params(new) if how else {})
        return out.add(new)

    def _mask(self, out: Rewriter, node: Node, new: Op, factor: int, offset: int) -> None:
        split, padding = node.signature.factors[factor].split, out.meaning(node.op).padding
        how = padding.masks if split.exchange and padding else split.reduction
        if how is None or split.disjoint:
            return
        for (_, at), value, dim in places_of(node, factor):
            if at < len(new.operands) and (
                how != "sum" or (new.operands[at], dim) not in self._zeros
            ):
                rows, fill = range(offset, offset + value.shape[dim]), neutral(how, value.dtype)
                mask = functools.partial(masked_rows, dim=dim, rows=rows, fill=fill)
                (new.operands[at],) = out.call(mask, [new.operands[at]], node.op.origin)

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

    def _padded_splice(self, splice: Splice, node: Node, new: Op) -> Op:
        """Its boxes move with the offsets. One whose rows stay put takes the spare ones along."""
        parts = []
        for _, copy in splice.parts:
            source, target = new.operands[copy.source], new.results[copy.target]
            have = self.forms[node][copy.source]
            want = self.forms[node][len(new.operands) + copy.target]
            old = [at + offset_of(have, dim) for dim, at in enumerate(copy.source_start)]
            now = [at + offset_of(want, dim) for dim, at in enumerate(copy.target_start)]
            size = list(copy.size)
            for dim in want:
                fills = size[dim] == node.op.results[copy.target].shape[dim]
                if fills and old[dim] == now[dim] and source.shape[dim] == target.shape[dim]:
                    old[dim], now[dim], size[dim] = 0, 0, target.shape[dim]
            parts.append((source, Copy(copy.source, copy.target, *map(tuple, (old, now, size)))))
        return Splice(parts, splice.fill and new.operands[-1]).making(new.results, new.origin)


def offset_of(forms: Mapping[int, Padded], dim: int) -> int:
    return forms[dim].offset if dim in forms else 0


def _padded(x: Array, shape: Sequence[int], shifts: Sequence[int] | None = None) -> Array:
    """Or cut, where the shape is smaller. Its rows move on by `shifts`."""
    sides = zip(x.shape, shape, shifts or [0] * x.ndim, strict=True)
    widths = [(shift, new - old - shift, 0) for old, new, shift in sides]
    return lax.pad(x, jnp.zeros((), x.dtype), widths) if any(map(any, widths)) else x
