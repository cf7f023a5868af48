"""A grouped matmul as a loop of dense ones, each on a tile of rows that belong to one group."""

from __future__ import annotations

import functools

import jax.numpy as jnp
import numpy as np
from jax import Array, lax

from autopar.ops.grouped.call import Call
from autopar.ops.primitive import widened, with_zeros

_TILES_IN_A_GROUP = 2  # on average. A group's last tile is partly idle, and small tiles are slow.


def tiling(call: Call) -> tuple[int, int]:
    """The rows of a tile, and the most tiles that the expected rows can take."""
    expected = -(-call.rows // call.room)
    rows = -(-expected // (_TILES_IN_A_GROUP * call.groups))
    return rows, expected // rows + call.groups


class _Tiles:
    def __init__(self, call: Call, sizes: Array) -> None:
        self.rows, most = tiling(call)
        self._last_start = call.rows - self.rows
        self._edges = jnp.cumulative_sum(sizes, include_initial=True, dtype=np.int32)
        counts = -(-sizes // self.rows)
        self._firsts = jnp.cumulative_sum(counts, include_initial=True, dtype=np.int32)
        # A GPU waits for the host after each iteration of a loop whose length it does not know.
        self.count = self._firsts[-1] if call.room > 1 else most

    def at(self, tile: Array) -> tuple[Array, Array, Array]:
        """A tile's group, its first row, and which of its rows it has to do."""
        group = jnp.sum(self._firsts[1:-1] <= tile, dtype=np.int32)
        start = self._edges[group] + (tile.astype(np.int32) - self._firsts[group]) * self.rows
        first = jnp.minimum(start, self._last_start)
        rows = first + jnp.arange(self.rows, dtype=np.int32)
        return group, first, (rows >= start) & (rows < self._edges[group + 1])

    def of(self, x: Array, first: Array) -> Array:
        return lax.dynamic_slice_in_dim(x, first, self.rows)


def _where(rows: Array, x: Array, other: Array) -> Array:
    return lax.select(lax.broadcast_in_dim(rows, x.shape, [0]), x, other)


def product(call: Call, x: Array, y: Array, sizes: Array) -> Array:
    tiles, dtype = _Tiles(call, sizes), call.dtypes[2]
    wide = widened(dtype) if call.contracts and jnp.issubdtype(dtype, jnp.inexact) else dtype
    multiply = functools.partial(
        lax.dot_general,
        dimension_numbers=(((0 if call.contracts else 1,), (int(call.transposed),)), ((), ())),
        precision=call.precision,
        preferred_element_type=dtype,
    )
    x, y, zeros = with_zeros(x, y, call.result_shape, wide)

    def by_its_matrix(tile: Array, result: Array) -> Array:
        group, first, own = tiles.at(tile)
        new = multiply(tiles.of(x, first), lax.dynamic_index_in_dim(y, group, keepdims=False))
        new = _where(own, new, tiles.of(result, first))
        return lax.dynamic_update_slice_in_dim(result, new, first, 0)

    def to_its_sum(tile: Array, sums: Array) -> Array:
        group, first, own = tiles.at(tile)
        parts = (tiles.of(array, first) for array in (x, y))
        term = multiply(*(_where(own, part, jnp.zeros_like(part)) for part in parts))
        total = sums[group] + term.astype(wide)
        return jnp.asarray(lax.dynamic_update_index_in_dim(sums, total, group, 0))

    made: Array = lax.fori_loop(
        0, tiles.count, to_its_sum if call.contracts else by_its_matrix, zeros
    )
    return made.astype(dtype)
