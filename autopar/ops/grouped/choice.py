"""Which kernel runs a grouped matmul on a GPU, and what that costs.

tokamax's Mosaic kernel has the quickest product of rows. For sums over rows its Triton kernel is
five times as quick, and unlike the Mosaic one never multiplies another group's NaN by zero.
"""

import functools
import importlib
import math
from collections.abc import Callable

import jax
import jax.numpy as jnp
from jax import Array, lax
from jax.experimental.layout import Layout, with_layout_constraint

from autopar.extras import cuda_plugins
from autopar.ops.attention.choice import Choice
from autopar.ops.attention.costs import Work
from autopar.ops.grouped import tiles
from autopar.ops.grouped.call import Call
from autopar.ops.target import AMPERE, HOPPER, Target, failure, why_no_tokamax

_ADAPTER = "autopar.ops.grouped.tokamax"
_TILE = 128  # rows
# From the times on an H100 that tokamax 0.0.18 ships, against the 613 TFLOP/s of a dense matmul:
# about 440 for products of rows, and 570 for sums over them.
_SLOWDOWN = {False: 1.4, True: 1.08}
# Triton starts a program for each tile in each group, and all but one return at once. In the same
# measurements, that takes as long as multiplying a tile so deep.
_IDLE_DEPTH = 12
_KERNELS_IN_A_TILE = 8


def choose(call: Call, target: Target) -> Choice:
    return _best(call, target, why_no_tokamax(_ADAPTER), tried=True)


def foresee(call: Call, target: Target, tried: bool) -> Choice:
    """For a plan. Where JAX has no CUDA plugin, that is for a machine with all of autopar[cuda].

    Args:
        tried: whether to lower and compile a small call of a kernel before it is trusted.
    """
    if target.platform != "cuda" or not cuda_plugins():
        return _best(call, target, None, tried=False)
    return _best(call, target, why_no_tokamax(_ADAPTER), tried)


def _best(call: Call, target: Target, missing: str | None, tried: bool) -> Choice:
    if refusal := _refusal(call, target) or missing:
        return Choice("tiles", refusal)
    reason = None if call.contracts else _why_not_mosaic(call, target)
    small = call._replace(rows=2 * _TILE, k=_few(call.k), n=_few(call.n), groups=3)
    for kernel in ("triton",) if call.contracts or reason else ("mosaic", "triton"):
        if not (tried and (error := _failure(kernel, small, target))):
            return Choice(kernel, reason)
        reason = f"the {kernel} kernel fails to compile ({error})"
    return Choice("tiles", reason)


def _refusal(call: Call, target: Target) -> str | None:
    if target.platform != "cuda":
        return f"{target.platform} has no grouped kernel"
    if target.generation < AMPERE:
        return "the GPU kernels need compute capability 8.0"
    if not {*map(str, call.dtypes)} <= {"bfloat16", "float16", "float32"}:
        return "the kernels take bfloat16, float16 or float32"
    if call.dtypes[0] != call.dtypes[1]:
        return "the kernels take factors of one type"
    return "the kernels take at most 65,535 groups" if call.groups >= 2**16 else None


def _why_not_mosaic(call: Call, target: Target) -> str | None:
    if target.generation != HOPPER:
        return "mosaic needs a Hopper GPU"
    is_default = all(x == lax.Precision.DEFAULT for x in jax.tree.leaves(call.precision))
    if {*map(str, call.dtypes)} not in ({"bfloat16"}, {"float16"}) or not is_default:
        return "mosaic takes and gives one type of 16 bits, at the default precision"
    if call.k % 64 or call.n % 64 or min(call.k, call.rows) < _TILE or call.rows % 8:
        return f"mosaic takes widths that 64 divides, and rows that 8 divides, from {_TILE} on"
    return None


def _few(width: int) -> int:
    """A width that is quick to compile, and is padded as this one is."""
    return min(width, 2 * _TILE + width % _TILE)


@functools.cache
def _failure(kernel: str, call: Call, target: Target) -> str | None:
    return failure("tokamax", target, implementation(kernel, call, target), *call.operands())


def implementation(kernel: str, call: Call, target: Target) -> Callable[..., Array]:
    """The function of `(x, y, sizes)`."""
    if kernel == "tiles":
        return functools.partial(tiles.product, call)
    # Imported only now, since it is slow to import and may be missing.
    product = getattr(importlib.import_module(_ADAPTER), f"by_{kernel}")

    def run(x: Array, y: Array, sizes: Array) -> Array:
        if call.transposed:  # Else XLA may transpose their whole stack, and hold that.
            y = with_layout_constraint(y, Layout((0, 1, 2))).mT
        # Else XLA may cut the matrices out of their stack within the call, and cast all the stack.
        result: Array = product(call, target, x, lax.optimization_barrier(y), sizes)
        if call.contracts or not call.zeroes:
            return result
        is_written = lax.broadcasted_iota(sizes.dtype, result.shape, 0) < sizes.sum()
        return lax.select(is_written, result, jnp.zeros_like(result))

    return run


def work(kernel: str, call: Call) -> Work:
    if kernel != "tiles":
        starts_idle = kernel == "triton" and not call.contracts
        idle = starts_idle * call.groups * call.room * _IDLE_DEPTH / call.k
        return Work(_SLOWDOWN[call.contracts] + idle, 2 * scratch_bytes(kernel, call))
    (rows, count), (x, y, result) = tiles.tiling(call), (t.itemsize for t in call.dtypes)
    # A tile's rows and matrix are copied for its matmul, and its result into place.
    if call.contracts:
        tile = 3 * rows * (call.k * x + call.n * y) + call.k * call.n * (2 * result + 8)
    else:
        tile = 3 * call.k * (rows * x + call.n * y) + 4 * rows * call.n * result
    moved = count * tile + math.prod(call.result_shape) * result
    return Work(count * rows * call.room / call.rows, moved, _KERNELS_IN_A_TILE * count)


def scratch_bytes(kernel: str, call: Call) -> int:
    """The loop's sums in float32, or a kernel's copy of transposed matrices."""
    elements = call.groups * call.k * call.n
    if kernel == "tiles":
        return 4 * elements * (call.contracts and call.dtypes[2].itemsize < 4)
    return elements * int(call.dtypes[1].itemsize) * call.transposed
