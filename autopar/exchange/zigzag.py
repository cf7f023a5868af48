"""Deals a split sequence out so that every device has as many early tokens as late ones.

The first device swaps the second half of its block with the last device, the second with the last
but one, and so on. Each then holds two runs of tokens, in their order in the sequence, that are
as far from its one end as from the other.
"""

from __future__ import annotations

from typing import NamedTuple

import jax.numpy as jnp
from jax import Array, lax

from autopar.exchange import device
from autopar.layouts.mesh import Axes


class Zigzag(NamedTuple):
    axes: Axes
    ways: int
    kept: int  # tokens of a block that stay
    swapped: int  # and those that go. With none, the blocks stay as they are.

    def dealt(self, x: Array, dim: int) -> Array:
        if not self.swapped:
            return x
        kept, given = jnp.split(x, [self.kept], dim)
        return self._in_order(self._holder(0), kept, self._swap(given), dim)

    def returned(self, x: Array, dim: int) -> Array:
        """Undoes `dealt`."""
        if not self.swapped:
            return x
        late = self._is_late(self._holder(0))
        kept = lax.dynamic_slice_in_dim(x, jnp.where(late, self.swapped, 0), self.kept, dim)
        taken = lax.dynamic_slice_in_dim(x, jnp.where(late, 0, self.kept), self.swapped, dim)
        return jnp.concatenate([kept, self._swap(taken)], dim)

    def tokens(self, behind: Array | int = 0) -> Array:
        """Where in the sequence the tokens are that the device so far `behind` this one holds."""
        holder = self._holder(behind)
        runs = (start + jnp.arange(size, dtype=jnp.int32) for start, size in self._runs(holder))
        return self._in_order(holder, next(runs), next(runs), 0)

    def count_up_to(self, last: Array, behind: Array | int) -> Array:
        """How many of those tokens come no later in the sequence than `last`."""
        runs = self._runs(self._holder(behind))
        kept, taken = (jnp.clip(last + 1 - start, 0, size) for start, size in runs)
        return kept + taken

    def _holder(self, behind: Array | int) -> Array:
        own = lax.axis_index(self.axes) if self.axes else jnp.int32(0)
        return (own - jnp.asarray(behind, jnp.int32)) % self.ways

    def _runs(self, holder: Array) -> list[tuple[Array, int]]:
        block = self.kept + self.swapped
        mirror = self.ways - 1 - holder
        return [(holder * block, self.kept), (mirror * block + self.kept, self.swapped)]

    def _is_late(self, holder: Array) -> Array:
        return 2 * holder >= self.ways

    def _in_order(self, holder: Array, kept: Array, taken: Array, dim: int) -> Array:
        orders = jnp.concatenate([taken, kept], dim), jnp.concatenate([kept, taken], dim)
        return jnp.where(self._is_late(holder), *orders)

    def _swap(self, x: Array) -> Array:
        return device.permute(x, self.axes, [(i, self.ways - 1 - i) for i in range(self.ways)])
