"""The array code for rows that are sorted in blocks: one for each group of tokens, or for each pair
of a share of the experts and a group."""

from __future__ import annotations

from collections.abc import Sequence
from typing import Any, NamedTuple

import jax.numpy as jnp
import numpy as np
from jax import Array, lax

from autopar.layouts.layout import Shape


class Blocks(NamedTuple):
    """A sorted value keeps its shape, behind a dimension for the shares if there are several."""

    shares: Shape  # empty, or their number
    groups: int
    rows: int  # in each block

    def split(self, x: Array, *, shared: bool = True) -> Array:
        at = len(self.shares) * shared
        return x.reshape(*x.shape[:at], self.groups, x.shape[at] // self.groups, *x.shape[at + 1 :])

    def joined(self, x: Array, *, shared: bool = True) -> Array:
        at = len(self.shares) * shared
        return x.reshape(*x.shape[:at], self.groups * x.shape[at + 1], *x.shape[at + 2 :])

    def for_each_share(self, x: Array) -> Array:
        return lax.broadcast(x, self.shares)

    def iota(self, dim: int = -1) -> Array:
        shape = (*self.shares, self.groups, self.rows)
        return lax.broadcasted_iota(np.int32, shape, dim % len(shape))

    def bincount(self, keys: Array, experts: int) -> Array:
        """Of each group."""
        keys = keys.astype(np.int32) if keys.dtype.itemsize < 4 else keys
        at = self.split(jnp.clip(keys, 0, experts).astype(np.int32), shared=False)
        return put(jnp.zeros((self.groups, experts), np.int32), at, jnp.ones_like(at), 1, adds=True)

    def dealt(self, sizes: Array, arrays: Sequence[Array]) -> list[Array]:
        """The sizes of each block, how many rows it owns, and the arrays with those rows first.

        Rows that have no expert go with the last share.
        """
        (shares,), edges = self.shares, jnp.minimum(lax.cumsum(sizes, 1), self.rows)
        edges = jnp.pad(edges, ((0, 0), (1, 0)))
        begins, ends = (
            part.reshape(self.groups, shares, -1).swapaxes(0, 1)
            for part in (edges[:, :-1], edges[:, 1:])
        )
        first = begins[..., :1]
        is_last = lax.broadcasted_iota(np.int32, first.shape, 0) == shares - 1
        owned = jnp.where(is_last, self.rows, ends[..., -1:]) - first
        at = lax.rem(self.iota() + first, np.int32(self.rows))
        return [ends - begins, owned, *(take(x, at, 1) for x in arrays)]

    def local(self, indices: Array, rows: int) -> Array:
        """Sorted indices into so many rows, as indices into their group's part of those."""
        at = indices.astype(np.int32).reshape(*self.shares, self.groups, self.rows)
        return at - self.iota(-2) * (rows // self.groups)

    def only_owned(self, at: Array, owned: Sequence[Array]) -> Array:
        """Indices, with those of the rows that a share does not own out of bounds."""
        return jnp.where(self.iota() < owned[0], at, np.iinfo(np.int32).max) if owned else at

    def masked(self, x: Array, dim: int, owned: Array) -> Array:
        mine = lax.broadcast_in_dim(self.joined(self.iota() < owned), x.shape, (0, dim + 1))
        return lax.select(mine, x, jnp.zeros_like(x))


def _numbers(table: Array, at: Array, blocks: int) -> tuple[Shape, ...]:
    """The table's first dimensions, so many, are the last that the indices have before the rows."""
    window = tuple(range(at.ndim, at.ndim + table.ndim - blocks - 1))
    batch = tuple(range(at.ndim - 1 - blocks, at.ndim - 1))
    return window, (blocks,), (blocks,), tuple(range(blocks)), batch


def take(table: Array, at: Array, blocks: int, **options: Any) -> Array:
    numbers = lax.GatherDimensionNumbers(*_numbers(table, at, blocks))
    sizes = (1,) * (blocks + 1) + table.shape[blocks + 1 :]
    return lax.gather(table, at[..., None], numbers, sizes, **(options or {"mode": "clip"}))


def put(table: Array, at: Array, rows: Array, blocks: int, *, adds: bool = False) -> Array:
    numbers = lax.ScatterDimensionNumbers(*_numbers(table, at, blocks))
    scatter = lax.scatter_add if adds else lax.scatter
    return scatter(table, at[..., None], rows, numbers, mode="drop")
