"""Gathers and scatters whose indices are known to stay near home.

If block k of the indices points only into block k of the table, or a few rows past it, one mesh
axis can split both, and devices exchange just those rows.
"""

from __future__ import annotations

import math
from collections.abc import Callable, Hashable, Mapping
from typing import Any, NamedTuple

import numpy as np

from autopar.exchange.routing import Span
from autopar.ir.program import Op, Value
from autopar.rules.access import Access, window_of
from autopar.rules.halos import NEARBY, Halos
from autopar.spmd.intervals import Interval
from autopar.spmd.signature import Label, Signature, Split, signature
from autopar.spmd.site import Site

# It leaves no sum itself, but shares a dimension with a factor whose sum is disjoint.
_TOGETHER = Split(exchange=True, disjoint=True)
# For some numbers of blocks: that number, and how many rows are read before and after a block.
Reaches = tuple[tuple[int, int, int], ...]


class Nearby(NamedTuple):
    dim: int  # of the table
    index_dim: int
    sizes: tuple[int, int]  # of those two. If a pass changes them, the rest no longer holds.
    reaches: Reaches

    @property
    def factor(self) -> str:
        return f"near{self.dim}"


def reaches(starts: np.ndarray, stops: np.ndarray, size: int, devices: int) -> Reaches:
    """For readers along the first dimension, which each read these ranges of `size` rows."""
    most, found = math.gcd(size, len(starts), devices), []
    for ways in (ways for ways in range(2, most + 1) if most % ways == 0):
        edges = np.arange(ways + 1) * (size // ways)
        before = max(int((edges[:-1] - starts.reshape(ways, -1).min(1)).max()), 0)
        after = max(int((stops.reshape(ways, -1).max(1) - edges[1:]).max()), 0)
        if before + after < edges[-2]:  # else a device may as well gather them all
            found.append((ways, before, after))
    return tuple(found)


def find_nearby(
    op: Op, bounds_of: Callable[[Value], Interval | None], devices: int, *, halos: bool
) -> dict[str, Any]:
    """Without `halos`, only indices that stay within their block count."""
    access, (table, indices, *_), window = Access.of(op), op.operands, window_of(op)
    bounds, found = bounds_of(indices), list[Nearby]()
    if bounds is None or not bounds.low.ndim or not all(window) or not table.size:
        return {}
    low, high = np.broadcast_arrays(*bounds)
    for component, dim in enumerate(access.indexed_dims):
        size, taken = table.shape[dim], {*access.index_batch_dims, *(n.index_dim for n in found)}
        # An index that is out of range is clamped, or else reads nothing.
        first, last = (
            np.clip(end[..., component % end.shape[-1]], 0, size - window[dim])
            for end in (low, high)
        )
        for along in (d for d, count in enumerate(first.shape) if count > 1 and d not in taken):
            starts, stops = (np.moveaxis(x, along, 0) for x in (first, last + window[dim]))
            near = reaches(starts, stops, size, devices)
            if near := tuple(row for row in near if halos or not any(row[1:])):
                found.append(Nearby(dim, along, (size, len(starts)), near))
                break
    return {NEARBY: tuple(found)} if found else {}


def _nearby(op: Op) -> list[Nearby]:
    table, indices = op.operands[:2]
    noted: tuple[Nearby, ...] = op.params.get(NEARBY, ())
    return [x for x in noted if x.sizes == (table.shape[x.dim], indices.shape[x.index_dim])]


def with_nearby(
    op: Op,
    dims: tuple[list[Label], list[Label], list[Label]],
    splits: Mapping[Hashable, Split],
    linear: list[list[int]],
) -> Signature:
    """The signature for these dimensions of the table, the indices and the slices. Each Nearby
    adds a factor to all three."""
    (table, indices, slices), nearby = map(list, dims), _nearby(op)
    picks = [dim for dim in range(len(slices)) if dim not in Access.of(op).window_dims]
    sizes: dict[Hashable, int] = {}
    for near in nearby:
        sizes[near.factor] = math.gcd(*near.sizes)
        places = (table, near.dim), (indices, near.index_dim), (slices, picks[near.index_dim])
        for (labels, dim), size in zip(places, (*near.sizes, near.sizes[1]), strict=True):
            own = labels[dim]
            assert not isinstance(own, list)
            sizes |= {} if own is None else {own: size}
            labels[dim] = [near.factor] if own is None else [own, near.factor]
    is_gather = len(op.operands) == 2
    return signature(
        op,
        [table, indices] if is_gather else [table, indices, slices],
        [slices if is_gather else table],
        {**splits, **{near.factor: _TOGETHER for near in nearby}},
        sizes=sizes,
        linear=linear,
        row_major=not nearby,
    )


def allows_nearby(site: Site) -> bool:
    return all(
        any(ways == site.ways(near.factor) for ways, _, _ in near.reaches)
        and not (site.axes(f"t{near.dim}") or site.axes(f"i{near.index_dim}"))
        for near in _nearby(site.op)
        if site.axes(near.factor)
    )


def nearby_spans(site: Site) -> dict[int, Span]:
    """The rows that a device can reach, for each dimension of the table that is so split."""
    block = site.operand_shape()
    return {
        near.dim: Span((), before + block[near.dim] + after, block[near.dim], -before)
        for near in _nearby(site.op)
        for ways, before, after in near.reaches
        if ways == site.ways(near.factor)
    }


def nearby_halos(site: Site) -> Halos:
    return Halos(site, 0, nearby_spans(site))
