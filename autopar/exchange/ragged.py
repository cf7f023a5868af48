"""An all-to-all in which every device sends any number of rows to each of the others."""

from __future__ import annotations

import functools
from collections.abc import Hashable
from typing import NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array, lax

from autopar.exchange.bits import on_bits

_NOWHERE = np.iinfo(np.int32).max


class Slices(NamedTuple):
    """The runs of rows that move, the same on all devices. Each is `[senders, receivers, runs]`."""

    sizes: Array
    sources: Array  # where a run starts among its sender's rows
    targets: Array  # and among its receiver's

    def reversed(self) -> Slices:
        return Slices(*(x.swapaxes(0, 1) for x in (self.sizes, self.targets, self.sources)))


def ragged_all_to_all(x: Array, into: Array, slices: Slices, axes: Hashable) -> Array:
    """`into`, with the rows that arrive written over it."""
    natively = functools.partial(_natively, axes)
    moved: Array = lax.platform_dependent(
        x, into, slices, cpu=functools.partial(in_rounds, axes), default=natively
    )
    return moved


def _natively(axes: Hashable, x: Array, into: Array, slices: Slices) -> Array:
    me = lax.axis_index(axes)
    sizes, sources, targets = (table[me].ravel() for table in slices)
    arriving = slices.sizes[:, me].ravel()
    moved: Array = lax.ragged_all_to_all(x, into, sources, sizes, targets, arriving, axis_name=axes)
    return moved


def in_rounds(axes: Hashable, x: Array, into: Array, slices: Slices) -> Array:
    """By plain all-to-alls, each of as many rows as an even exchange has, until all have moved."""
    me, count = lax.axis_index(axes), len(slices.sizes)
    rows = max(min(len(x), len(into)) // count, 1)  # for each receiver

    @functools.partial(jax.vmap, in_axes=(0, 0, None))
    def places(starts: Array, sizes: Array, first: Array) -> Array:
        """Of some consecutive rows of those that pass between two devices."""
        ends, wanted = lax.cumsum(sizes), first + lax.iota(np.int32, rows)
        run = jnp.sum(ends[:-1] <= wanted[:, None], 1)
        return jnp.where(wanted < ends[-1], (starts + sizes - ends)[run] + wanted, _NOWHERE)

    def one_round(number: Array, into: Array) -> Array:
        first = number.astype(np.int32) * rows
        sent = jnp.take(x, places(slices.sources[me], slices.sizes[me], first), 0, mode="clip")
        arrived = on_bits(lambda bits: lax.all_to_all(bits, axes, 0, 0), sent)
        at = places(slices.targets[:, me], slices.sizes[:, me], first)
        return into.at[at].set(arrived, mode="drop")

    rounds = -(-slices.sizes.sum(2, dtype=np.int32).max() // rows)
    moved: Array = lax.fori_loop(np.int32(0), rounds, one_round, into)
    return moved
