"""tokamax's grouped matmuls for NVIDIA GPUs. Neither writes the rows after the last group.

Its public function takes no tile sizes, and without them it tunes or runs at half the speed. Those
here are the ones that most often win in tokamax's own measurements on an H100.
"""

from contextlib import nullcontext
from types import SimpleNamespace
from unittest import mock

from jax import Array
from tokamax._src import config
from tokamax._src.ops.ragged_dot import base, triton
from tokamax._src.ops.ragged_dot import pallas_mosaic_gpu_common as common
from tokamax._src.ops.ragged_dot import pallas_mosaic_gpu_kernel_sm90 as hopper

from autopar.ops.grouped.call import Call
from autopar.ops.target import HOPPER, Target

_H100 = SimpleNamespace(core_count=132)


def by_mosaic(call: Call, target: Target, x: Array, y: Array, sizes: Array) -> Array:
    tiles = common.Config(
        block_m=128, block_n=64, block_k=128, num_stages=4, split_k=1, grid_tile_width=8
    )
    # Each core takes tiles in turn, so any count of cores gives the same result.
    absent = mock.patch.object(hopper, "backend", SimpleNamespace(get_default_device=lambda: _H100))
    with nullcontext() if target.is_live else absent:
        result: Array = hopper.ragged_dot_kernel(x, y, sizes, call.dtypes[2], tiles)
    return result


def by_triton(call: Call, target: Target, x: Array, y: Array, sizes: Array) -> Array:
    is_narrow = x.dtype.itemsize == 2
    is_roomy = call.contracts and is_narrow and target.generation == HOPPER and call.n > 128
    tiles = triton.Config(
        block_m=128,
        block_n=256 if is_roomy else 128,
        block_k=32,
        num_warps=8 if is_roomy else 4,
        num_stages=5 if is_roomy else 4 if is_narrow else 2,
    )
    numbers = base.RAGGED_CONTRACTING_DOT_DIM_NUMS if call.contracts else None
    with config.cross_compile(True):  # The device has been checked, and may not be at hand.
        result: Array = triton.TritonRaggedDot(config=tiles)(
            x,
            y,
            group_sizes=sizes,
            ragged_dot_dimension_numbers=numbers or base.DEFAULT_RAGGED_DOT_DIM_NUMS,
            precision=call.precision,
            preferred_element_type=call.dtypes[2],
        )
    return result
