"""`topk`: the k largest or smallest elements along an axis."""

from typing import Any

import jax.numpy as jnp
import numpy as np
from jax import Array, lax
from jax.core import ShapedArray
from jax.typing import ArrayLike

from autopar.errors import AutoparError
from autopar.ops.primitive import (
    as_axis,
    as_flag,
    as_int,
    as_real,
    define,
    like,
    whole_along,
    widened,
)
from autopar.ops.selection import define_derivatives, resized, take


def topk(x: ArrayLike, k: int, axis: int = -1, largest: bool = True) -> tuple[Array, Array]:
    """The `k` largest (or smallest) values along `axis`, best first, and their int32 indices.

    Ties go to the lowest index, and -0.0 ties with 0.0. NaN is greater than every number.

    >>> values, indices = topk(jnp.array([1, 3, 3, 2]), 3)
    >>> values.tolist(), indices.tolist()
    ([3, 3, 2], [1, 2, 3])
    """
    x = as_real("topk", x)
    k, axis = as_int("topk", "k", k), as_axis("topk", axis, x.shape)
    largest = as_flag("topk", "largest", largest)
    least, most = (0, x.shape[axis]) if x.ndim else (1, 1)
    if not least <= k <= most:
        raise AutoparError(
            f"topk: k is {k}, but must be from {least} to {most} on axis {axis} of shape {x.shape}."
        )
    operand = whole_along(x, axis) if x.ndim else x.reshape(1)
    values, indices = topk_p.bind(operand, k=k, axis=axis, largest=largest)
    return (values, indices) if x.ndim else (values.reshape(()), indices.reshape(()))


def _keys(x: Array, largest: bool) -> Array:
    """What `lax.top_k` must see to rank `x` as `topk` does. It is quickest on float32."""
    if jnp.issubdtype(x.dtype, jnp.integer) and x.dtype.itemsize >= 4:
        return x if largest else ~x  # Negation would overflow at the least integer.
    x = x.astype(widened(x.dtype))
    # XLA ranks floats by their bits: -NaN < -inf < -0.0 < 0.0 < inf < NaN.
    nan = np.copysign(np.nan, 1 if largest else -1).astype(x.dtype)
    return jnp.where(jnp.isnan(x), nan, jnp.where(x == 0, 0, x if largest else -x))


def _keys_on_cpu(x: Array, largest: bool) -> Array:
    """Only float32 escapes a full sort here, so pass 32-bit integers as floats of equal rank."""
    keys = _keys(x, largest)
    if keys.dtype == jnp.uint32:
        keys = lax.bitcast_convert_type(keys ^ np.uint32(2**31), jnp.int32)
    if keys.dtype != jnp.int32:
        return keys
    return lax.bitcast_convert_type(jnp.where(keys < 0, keys ^ (2**31 - 1), keys), jnp.float32)


def _select(x: Array, keys: Array, k: int, axis: int) -> tuple[Array, Array]:
    indices = jnp.moveaxis(lax.top_k(jnp.moveaxis(keys, axis, -1), k)[1], -1, axis)
    return take(x, indices, axis=axis), indices


def _result_types(x: ShapedArray, *, k: int, axis: int, **_: Any) -> list[ShapedArray]:
    shape = resized(x.shape, axis, k)
    return [like(x, shape), like(x, shape, jnp.int32)]


topk_p = define(
    "topk",
    lambda x, k, axis, largest: _select(x, _keys(x, largest), k, axis),
    _result_types,
    multiple_results=True,
    on_cpu=lambda x, k, axis, largest: _select(x, _keys_on_cpu(x, largest), k, axis),
)
topk_jvp_p, topk_grad_p = define_derivatives(topk_p, resizes=True)
