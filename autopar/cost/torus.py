"""The torus of a TPU slice: its shape, and the links that a group of its devices can use."""

from __future__ import annotations

import functools
import math
from dataclasses import dataclass
from typing import NamedTuple

import numpy as np
from jax.experimental import mesh_utils

_CUBE = 4  # the side of the cubes of which large three-dimensional slices are built


class Side(NamedTuple):
    """A group's extent along one dimension of the torus."""

    devices: int
    stride: float  # hops between neighbours, and so how many groups share each link
    directions: int  # 2 round a ring, and 1 along a line


@dataclass(frozen=True)
class _Chip:
    """As much of a device as `create_device_mesh` reads."""

    coords: tuple[int, ...]
    device_kind: str
    platform: str = "tpu"
    core_on_chip: int = 0


def slice_shape(chips: int, dimensions: int) -> tuple[int, ...]:
    """The most compact slice. In three dimensions, large ones are whole cubes."""
    cubic = dimensions == 3 and chips % _CUBE**3 == 0
    sides = [_CUBE if cubic else 1] * dimensions
    rest, factor, primes = chips // math.prod(sides), 2, []
    while rest > 1:
        if rest % factor:
            factor += 1
        else:
            primes.append(factor)
            rest //= factor
    for prime in reversed(primes):
        sides[sides.index(min(sides))] *= prime
    return tuple(sorted(sides, key=lambda side: (side == 1, side)))


def spans(
    laid: tuple[int, ...],
    sizes: tuple[int, ...],
    along: tuple[bool, ...],
    dimensions: int,
    ring: int,
) -> list[Side]:
    """Of the first group `along` some axes of a mesh that fills a slice. Its `sizes` are cut
    from those with which it was `laid` on the torus.

    A side wraps round if it is a multiple of `ring`; in three dimensions, only if all are.
    """
    sides = slice_shape(math.prod(sizes), dimensions)
    wraps = [side % ring == 0 for side in sides]
    grid = _coordinates(laid, dimensions).reshape(*sizes, 3)
    group = grid[tuple(slice(None) if used else 0 for used in along)]
    found = []
    for dim, side in enumerate(sides):
        places = np.unique(group[..., dim])
        if (count := len(places)) > 1:
            stride = float(np.ptp(places)) / (count - 1)
            closed = (all(wraps) if dimensions == 3 else wraps[dim]) and count * stride == side
            found.append(Side(count, stride, 2 if closed else 1))
    return found


@functools.lru_cache(maxsize=256)
def _coordinates(sizes: tuple[int, ...], dimensions: int) -> np.ndarray:
    """Where JAX puts each device of such a mesh. It has orders of its own for small flat slices."""
    sides = (*slice_shape(math.prod(sizes), dimensions), 1, 1)[:3]
    kind = "TPU v5 lite" if dimensions == 2 else "TPU v5"
    chips = [_Chip(coords, kind) for coords in np.ndindex(sides)]
    grid = mesh_utils.create_device_mesh(sizes, chips, allow_split_physical_axes=True)
    return np.array([chip.coords for chip in grid.flat]).reshape(*sizes, 3)
