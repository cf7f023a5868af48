"""A ragged product as a loop of dense ones, each on a tile of rows that belong to one group."""

from __future__ import annotations

from collections.abc import Callable, Sequence
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array, lax

from autopar.ops.primitive import widened

Multiply = Callable[[Array, Array], Array]
_TILES_IN_A_GROUP = 2  # on average. A group's last tile is partly idle, and small tiles are slow.


class _Tiles:
    def __init__(self, sizes: Array, rows: int, is_sparse: bool) -> None:
        """If `is_sparse`, the groups are expected to cover only a few of the rows."""
        self.rows = -(-rows // (_TILES_IN_A_GROUP * len(sizes)))
        self._last_start = rows - self.rows
        edges = jnp.cumulative_sum(sizes.astype(np.int32), include_initial=True, dtype=np.int32)
        self._edges = jnp.clip(edges, 0, rows)
        counts = -(-jnp.diff(self._edges) // self.rows)
        self._firsts = jnp.cumulative_sum(counts, include_initial=True, dtype=np.int32)
        # A GPU waits for the host after each iteration of a loop whose length it does not know.
        self.count = self._firsts[-1] if is_sparse else rows // self.rows + len(sizes)

    def at(self, tile: Array) -> tuple[Array, Array, Array]:
        """A tile's group, its first row, and which of its rows it has to do."""
        group = jnp.sum(self._firsts[1:-1] <= tile, dtype=np.int32)
        start = self._edges[group] + (tile.astype(np.int32) - self._firsts[group]) * self.rows
        first = jnp.minimum(start, self._last_start)
        rows = first + jnp.arange(self.rows, dtype=np.int32)
        return group, first, (rows >= start) & (rows < self._edges[group + 1])

    def of(self, x: Array, first: Array, dim: int) -> Array:
        return lax.dynamic_slice_in_dim(x, first, self.rows, dim)


def _where(rows: Array, dim: int, x: Array, other: Array) -> Array:
    return lax.select(lax.broadcast_in_dim(rows, x.shape, [dim]), x, other)


def with_zeros(x: Array, y: Array, shape: Sequence[int], dtype: Any) -> tuple[Array, Array, Array]:
    """A product's operands, and zeros to collect it in that cannot be made before them. XLA would
    make all of a layer's zeros at its start, and hold them."""
    x, y, zero = lax.optimization_barrier((x, y, jnp.zeros((), dtype)))
    return x, y, lax.broadcast(zero, shape)


def rows_by_their_matrix(
    multiply: Multiply, x: Array, y: Array, sizes: Array, dims: tuple[int, ...], is_sparse: bool
) -> Array:
    """`dims` are those of the rows of `x`, the groups of `y`, and the rows of the result."""
    along, groups, result_along = dims
    tiles = _Tiles(sizes, x.shape[along], is_sparse)

    def matrix(group: Array | int) -> Array:
        return jnp.asarray(lax.dynamic_index_in_dim(y, group, groups, keepdims=False))

    def step(tile: Array, result: Array) -> Array:
        group, first, own = tiles.at(tile)
        new = multiply(tiles.of(x, first, along), matrix(group))
        new = _where(own, result_along, new, tiles.of(result, first, result_along))
        return lax.dynamic_update_slice_in_dim(result, new, first, result_along)

    like = jax.eval_shape(lambda: multiply(x, matrix(0)))
    x, y, zeros = with_zeros(x, y, like.shape, like.dtype)
    result: Array = lax.fori_loop(0, tiles.count, step, zeros)
    return result


def sum_for_each_group(
    multiply: Multiply, x: Array, y: Array, sizes: Array, dims: tuple[int, ...], is_sparse: bool
) -> Array:
    """`dims` are those of the rows of `x` and of `y`, over which the product sums."""
    tiles, like = _Tiles(sizes, x.shape[dims[0]], is_sparse), jax.eval_shape(multiply, x, y)
    wide = widened(like.dtype) if jnp.issubdtype(like.dtype, jnp.inexact) else like.dtype

    def step(tile: Array, sums: Array) -> Array:
        group, first, own = tiles.at(tile)
        parts = [
            (tiles.of(array, first, dim), dim) for array, dim in zip((x, y), dims, strict=True)
        ]
        term = multiply(*(_where(own, dim, part, jnp.zeros_like(part)) for part, dim in parts))
        total = sums[group] + term.astype(wide)
        return jnp.asarray(lax.dynamic_update_index_in_dim(sums, total, group, 0))

    x, y, zeros = with_zeros(x, y, (len(sizes), *like.shape), wide)
    sums: Array = lax.fori_loop(0, tiles.count, step, zeros)
    return sums.astype(like.dtype)
