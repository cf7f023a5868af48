"""Reshape. Both shapes are cut into common factors, and a device keeps its share of each.

A dimension `(a b)` lies in contiguous blocks, so `b` is free to split only once `a` is split fully.
But where `a` is a handful of parts, such as the three of a fused q, k and v, permutes can deal each
part out over the devices.
"""

from __future__ import annotations

import math
from collections.abc import Hashable, Iterator
from typing import NamedTuple

import jax.numpy as jnp
import numpy as np
from jax import Array

from autopar.exchange.delivery import deliver
from autopar.exchange.routing import Copy, Route, plan_route, tiling
from autopar.exchange.transfer import Transfer
from autopar.ir.program import Op
from autopar.layouts.layout import Layout, Shape
from autopar.layouts.mesh import MeshShape
from autopar.rules.boxes import all_of, with_entry
from autopar.rules.rewrites.reshapes import skip_blocks
from autopar.spmd.examples import example
from autopar.spmd.rule import Padding, builtin
from autopar.spmd.signature import EXCHANGE, Signature, can_be_summed, signature, whole_signature
from autopar.spmd.site import Site

_MOST_PARTS = 4


def _derive(op: Op) -> Signature:
    """Cuts both shapes into the longest common sequence of factors."""
    (x,), (y,) = op.operands, op.results
    if x.size == 0:
        return whole_signature(op)
    labels: tuple[list[list[Hashable]], ...] = ([[] for _ in x.shape], [[] for _ in y.shape])
    order = op.params["dimensions"] or range(x.ndim)
    old = [(dim, x.shape[dim]) for dim in order if x.shape[dim] > 1]
    new = [(dim, size) for dim, size in enumerate(y.shape) if size > 1]
    sizes: dict[Hashable, int] = {}
    while old:
        (i, a), (j, b) = old.pop(0), new.pop(0)
        if (common := math.gcd(a, b)) > 1:
            labels[0][i].append(len(sizes))
            labels[1][j].append(len(sizes))
            sizes[len(sizes)] = common
        if common in (a, b):
            old[:0] = [(i, a // common)] if a > common else []
            new[:0] = [(j, b // common)] if b > common else []
            continue
        while a != b:  # elements interleave until the two shapes meet again
            a, b = (a * old.pop(0)[1], b) if a < b else (a, b * new.pop(0)[1])
    groups = (dim for dims in labels for dim in dims if len(dim) > 1 and can_be_summed(x))
    dealt = {dim[1]: EXCHANGE for dim in groups if sizes[dim[0]] <= _MOST_PARTS}
    return signature(op, labels[:1], labels[1:], dealt, sizes=sizes, linear=[[0]])


class _Deal(NamedTuple):
    """A dimension of the operand or the result that is made of a few parts, each of them split."""

    is_result: bool
    shape: Shape
    layout: Layout
    dim: int
    parts: int

    @property
    def part_shape(self) -> Shape:
        return with_entry(self.shape, self.dim, self.shape[self.dim] // self.parts)

    def route(self, mesh: MeshShape) -> Route:
        """From the operand to its parts, or from its parts to the result."""
        zero, size = (0,) * len(self.shape), self.part_shape
        starts = [with_entry(zero, self.dim, i * size[self.dim]) for i in range(self.parts)]
        joined = (tiling(self.shape, self.layout, mesh),)
        apart = (tiling(size, self.layout, mesh),) * self.parts
        if self.is_result:
            copies = (all_of(size, source=i)._replace(target_start=s) for i, s in enumerate(starts))
            return plan_route(tuple(copies), apart, joined, mesh)
        cuts = tuple(Copy(0, i, start, zero, size) for i, start in enumerate(starts))
        return plan_route(cuts, joined, apart, mesh)

    def run(self, x: Array, mesh: MeshShape) -> Array:
        if self.is_result:
            parts = jnp.split(x, self.parts, self.dim)
            return deliver(self.route(mesh), parts, [jnp.zeros_like(x)])[0]
        blank = jnp.zeros(self.layout.local_shape(self.part_shape, mesh), x.dtype)
        return jnp.concatenate(deliver(self.route(mesh), [x], [blank] * self.parts), self.dim)


def _out_of_order(site: Site) -> Iterator[tuple[int, int, tuple[int, ...]]]:
    """The array, dimension and factors wherever a factor is split ahead of a major one."""
    for array, dims in enumerate((*site.signature.operands, *site.signature.results)):
        for dim, factors in enumerate(dims):
            if not _in_order(site, factors):
                yield array, dim, factors


def _in_order(site: Site, factors: tuple[int, ...]) -> bool:
    choice, known = site.placement.choice, site.signature.factors
    last = max((position for position, f in enumerate(factors) if choice[f]), default=0)
    return all(site.mesh.ways(choice[f]) == known[f].size for f in factors[:last])


def _allows(site: Site) -> bool:
    return all(
        site.signature.factors[parts].size <= _MOST_PARTS
        and not site.placement.choice[parts]
        and _in_order(site, tuple(rest))
        for _, _, (parts, *rest) in _out_of_order(site)
    )


def _deals(site: Site) -> list[_Deal]:
    shapes, (_, operands, results) = site.signature.shapes, site.placement
    layouts, factors = (*operands, *results), site.signature.factors
    return [
        _Deal(array == 1, shapes[array], layouts[array], dim, factors[parts].size)
        for array, dim, (parts, *_) in _out_of_order(site)
    ]


def _exchange(site: Site) -> list[Transfer]:
    itemsize = site.op.results[0].itemsize
    return [sent for deal in _deals(site) for sent in deal.route(site.mesh).transfers(itemsize)]


def _local(site: Site, x: Array) -> Array:
    deals = _deals(site)
    for deal in deals:
        x = x if deal.is_result else deal.run(x, site.mesh)
    (x,) = site.bind(x, new_sizes=site.result_shape())
    for deal in deals:
        x = deal.run(x, site.mesh) if deal.is_result else x
    return x


def _constant(x: np.ndarray, new_sizes: Shape, dimensions: Shape | None = None) -> np.ndarray:
    return (x if dimensions is None else x.transpose(dimensions)).reshape(new_sizes)


RULES = {
    "reshape": builtin(
        example("48 2 -> 8 12", new_sizes=(8, 12), dimensions=None),
        _derive,
        local=_local,
        exchange=_exchange,
        allows=_allows,
        rewrite=skip_blocks,
        evaluate=_constant,
        repeats=lambda op: () if op.params["dimensions"] is None else None,
        padding=Padding(lambda op: {"new_sizes": op.results[0].shape}),
        moves_data=True,
        fuses=True,
    )
}
