"""A grouped matmul that gets its kernel when it is lowered, and so when the device is known."""

import warnings
from functools import partial
from typing import Any

import jax.numpy as jnp
import numpy as np
from jax import Array
from jax.interpreters import mlir

from autopar.errors import AutoparWarning
from autopar.ops.grouped import tiles
from autopar.ops.grouped.call import Call
from autopar.ops.grouped.choice import choose, implementation
from autopar.ops.primitive import bind, define, like, lower
from autopar.ops.target import lower_kernel, lowered_for

_grouped_matmul_p = define(
    "grouped_matmul",
    lambda *operands, call: tiles.product(call, *operands),
    lambda x, *_, call: like(
        x, call.result_shape, call.dtypes[2], spec=[None] * len(call.result_shape)
    ),
    built_in=False,
)


def grouped_matmul(call: Call, x: Array, y: Array, sizes: Array) -> Array:
    """The groups end with the rows, whatever their sizes."""
    edges = jnp.cumulative_sum(sizes.astype(np.int32), include_initial=True, dtype=np.int32)
    sizes = jnp.diff(jnp.clip(edges, 0, call.rows))
    result: Array = bind(_grouped_matmul_p, x, y, sizes, call=call)
    return result


def _lower_for_gpu(
    platform: str, context: mlir.LoweringRuleContext, *values: Any, call: Call
) -> Any:
    target = lowered_for(platform, context)
    kernel, reason = choose(call, target)
    compute = implementation(kernel, call, target)
    if kernel != "tiles":
        return lower_kernel("tokamax", target, compute, context, *values)
    message = f"ragged_dot runs as a slow loop of dense matmuls on {platform}: {reason}."
    warnings.warn(message, AutoparWarning, stacklevel=1)
    return lower(compute, context, *values)


for _platform in ("cuda", "rocm"):
    mlir.register_lowering(_grouped_matmul_p, partial(_lower_for_gpu, _platform), _platform)
