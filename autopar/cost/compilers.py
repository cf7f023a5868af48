"""What each platform's XLA does with a per-device program, as far as that bears on its cost.

All of it was read from compiled programs and their buffer assignments, which
`python -m benchmarks fit` compares with the forecasts.
"""

from __future__ import annotations

import functools
import itertools
import math
from typing import NamedTuple

from autopar.ir.program import Value
from autopar.layouts.layout import Layout, Shape
from autopar.layouts.mesh import MeshShape
from autopar.schedule.fusion import Fuses


class Compiler(NamedTuple):
    combines_collectives: bool  # it joins small gathers itself, so the schedule needs no buckets
    tile: tuple[int, int] | None = None  # two dimensions are padded to these many 32-bit words
    fuses_into: Fuses = Fuses.ELEMENTWISE
    hoists_casts: bool = False  # it narrows a scan's whole stack before the loop, not each slice
    copies_gathered_state: bool = False  # a donated argument, if a collective writes its successor
    transposes_for_collectives: bool = True  # else it chooses the array's own order to suit
    # A scan's reduce-scatters run one iteration late, and gathers start a matmul early.
    hides_latency: bool = False
    puts_off_gradients: bool = False  # of weights, unless a plan that saves memory has barriers
    # Matmuls are calls of cuBLAS. They take operands of one type, and since they return a workspace
    # too, XLA writes nothing over their results.
    calls_blas: bool = False
    is_bound_by_memory: bool = True  # an elementwise kernel takes as long as its reads and writes

    def stored_bytes(self, value: Value, layout: Layout, mesh: MeshShape) -> int:
        """What one device's block takes in that device's memory."""
        if value.on_host:
            return 0
        if self.tile is None or not value.size:
            return value.nbytes // mesh.ways(layout.split_axes)
        return _tiled(layout.local_shape(value.shape, mesh), value.itemsize, self.tile)

    def reordered_bytes(self, value: Value, layout: Layout, mesh: MeshShape) -> int:
        """An argument that pads less in another order lies so, and is copied to be worked on."""
        if self.tile is None or value.ndim < 2 or not self.stored_bytes(value, layout, mesh):
            return 0
        shape = layout.local_shape(value.shape, mesh)
        plain = _growth(shape[-2], shape[-1], value.itemsize, self.tile)
        is_reordered = plain > _least_growth(shape, value.itemsize, self.tile)
        return round(math.prod(shape) * value.itemsize * plain) if is_reordered else 0


def _tiled(shape: Shape, itemsize: int, tile: tuple[int, int]) -> int:
    if len(shape) < 2:
        return _rounded(math.prod(shape) * itemsize, 4 * tile[1])
    return round(math.prod(shape) * itemsize * _least_growth(shape, itemsize, tile))


@functools.lru_cache(maxsize=65536)
def _least_growth(shape: Shape, itemsize: int, tile: tuple[int, int]) -> float:
    """XLA orders the dimensions as it likes, so the tiles go on the two that they pad the least."""
    return min(_growth(*sides, itemsize, tile) for sides in itertools.permutations(shape, 2))


def _growth(height: int, width: int, itemsize: int, tile: tuple[int, int]) -> float:
    # A short side gets a lower tile, and narrow types pack several rows into a word.
    rows = max(min(tile[0], 1 << (height - 1).bit_length()), 4 // itemsize)
    return _rounded(height, rows) * _rounded(width, tile[1]) / (height * width)


def _rounded(size: int, step: int) -> int:
    return -(-size // step) * step


_GPU = Compiler(combines_collectives=True, fuses_into=Fuses.REDUCTIONS, hides_latency=True)
COMPILERS = {
    "cpu": Compiler(combines_collectives=False, puts_off_gradients=True, is_bound_by_memory=False),
    "cuda": _GPU,
    "rocm": _GPU,
    "tpu": Compiler(
        combines_collectives=True,
        tile=(8, 128),
        fuses_into=Fuses.MATMULS,
        hoists_casts=True,
        copies_gathered_state=True,
        transposes_for_collectives=False,
    ),
}
