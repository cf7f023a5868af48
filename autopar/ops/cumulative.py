"""`cummax` and `cummin`: the running extreme, and where it was last seen."""

import operator
from collections.abc import Callable
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array, lax
from jax.core import ShapedArray
from jax.extend.core import Primitive
from jax.typing import ArrayLike, DTypeLike

from autopar.errors import AutoparError
from autopar.ops.primitive import as_axis, as_real, define, like, whole_along
from autopar.ops.selection import define_derivatives


def cummax(
    x: ArrayLike, axis: int | None = None, dtype: DTypeLike = "int32"
) -> tuple[Array, Array]:
    """The running maximum along `axis`, and the last index at which it was seen.

    `axis=None` flattens `x`, and `dtype` is the type of the indices. A NaN sticks, and a later NaN
    takes the index, as any tie does.

    >>> values, indices = cummax(jnp.array([1, 3, 3, 2, 3, 5]))
    >>> values.tolist(), indices.tolist()
    ([1, 3, 3, 3, 3, 5], [0, 1, 2, 2, 4, 5])
    """
    return _apply(cummax_p, x, axis, dtype)


def cummin(
    x: ArrayLike, axis: int | None = None, dtype: DTypeLike = "int32"
) -> tuple[Array, Array]:
    """The running minimum along `axis`, and the last index at which it was seen. See `cummax`."""
    return _apply(cummin_p, x, axis, dtype)


def _apply(primitive: Primitive, x: ArrayLike, axis: int | None, dtype: Any) -> tuple[Array, Array]:
    op = primitive.name
    x = as_real(op, x)
    if dtype not in ("int32", "int64", jnp.int32, jnp.int64, np.int32, np.int64):
        raise AutoparError(f"{op}: dtype is the indices' type, 'int32' or 'int64', not {dtype!r}.")
    if axis is None:
        for dim in range(1, x.ndim):
            x = whole_along(x, dim)
        x, axis = x.reshape(x.size), 0
    params = {"axis": as_axis(op, axis, x.shape), "dtype": jax.dtypes.canonicalize_dtype(dtype)}
    values, indices = primitive.bind(x if x.ndim else x.reshape(1), **params)
    return (values, indices) if x.ndim else (values.reshape(()), indices.reshape(()))


def _define(
    name: str, running: Callable[[Array, int], Array], matches_or_beats: Callable[..., Array]
) -> Primitive:
    def in_parallel(x: Array, *, axis: int, dtype: Any) -> tuple[Array, Array]:
        ordered = x.astype(jnp.uint8) if x.dtype == jnp.bool else x
        values = running(ordered, axis).astype(x.dtype)
        position = lax.broadcasted_iota(dtype, x.shape, axis)
        return values, lax.cummax(jnp.where((x == values) | jnp.isnan(x), position, 0), axis)

    def in_one_pass(x: Array, *, axis: int, dtype: Any) -> tuple[Array, Array]:
        """A CPU runs, and compiles, one sequential loop quicker than two parallel scans."""
        if x.size == 0:
            return x, jnp.zeros(x.shape, dtype)

        def step(state: tuple[Array, Array, Array], item: Array) -> Any:
            best, index, position = state
            wins = matches_or_beats(item, best) | jnp.isnan(item)
            best, index = jnp.where(wins, item, best), jnp.where(wins, position, index)
            return (best, index, position + 1), (best, index)

        items = jnp.moveaxis(x, axis, 0)
        start = (items[0], jnp.zeros(items.shape[1:], dtype), jnp.zeros((), dtype))
        _, (values, indices) = lax.scan(step, start, items)
        return jnp.moveaxis(values, 0, axis), jnp.moveaxis(indices, 0, axis)

    def result_types(x: ShapedArray, *, axis: int, dtype: Any) -> list[ShapedArray]:
        return [like(x), like(x, dtype=dtype)]

    return define(name, in_parallel, result_types, multiple_results=True, on_cpu=in_one_pass)


cummax_p = _define("cummax", lax.cummax, operator.ge)
cummin_p = _define("cummin", lax.cummin, operator.le)
cummax_jvp_p, cummax_grad_p = define_derivatives(cummax_p, resizes=False)
cummin_jvp_p, cummin_grad_p = define_derivatives(cummin_p, resizes=False)
