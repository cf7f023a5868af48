"""Collectives for per-device code (`jax.shard_map`). All take 0-D values and are differentiable.

`axis` is a mesh axis or a tuple of them, and `n` is the number of devices along it.
"""

from __future__ import annotations

import jax
import jax.numpy as jnp
from jax import Array, lax
from jax.typing import ArrayLike

from autopar.errors import AutoparError
from autopar.exchange import device
from autopar.layouts.layout import Reduction
from autopar.layouts.mesh import Axes

__all__ = ["all_gather", "all_reduce", "all_to_all", "broadcast", "reduce_scatter", "scatter"]


def all_gather(x: ArrayLike, axis: str | Axes) -> Array:
    """Every device's `x`, stacked to `[n, ...]`."""
    return device.all_gather(jnp.asarray(x), _bound("all_gather", axis), 0, tiled=False)


def all_reduce(x: ArrayLike, axis: str | Axes, op: Reduction = "sum") -> Array:
    """The "sum", "max" or "min" of every device's `x`. Bools add as `or`, and NaN wins."""
    if op not in ("sum", "max", "min"):
        raise AutoparError(f"all_reduce: op must be 'sum', 'max' or 'min', not {op!r}.")
    return device.all_reduce(jnp.asarray(x), _bound("all_reduce", axis), op)


def reduce_scatter(x: ArrayLike, axis: str | Axes) -> Array:
    """Sums every device's `[n, ...]`, and hands row i to device i."""
    rows, axes = _rows("reduce_scatter", x, axis)
    return device.reduce_scatter(rows, axes, 0, tiled=False)


def all_to_all(x: ArrayLike, axis: str | Axes) -> Array:
    """Row j of device i's `[n, ...]` becomes row i of device j's."""
    return device.all_to_all(*_rows("all_to_all", x, axis), 0, 0)


def broadcast(x: ArrayLike, axis: str | Axes, src: int = 0) -> Array:
    """Device `src`'s `x`, on every device."""
    return _from_source("broadcast", jnp.asarray(x), _bound("broadcast", axis), src, None)


def scatter(x: ArrayLike, axis: str | Axes, src: int = 0) -> Array:
    """Hands row i of device `src`'s `[n, ...]` to device i."""
    rows, axes = _rows("scatter", x, axis)
    return _from_source("scatter", rows, axes, src, 0)[0]


def _bound(name: str, axis: str | Axes) -> Axes:
    axes = tuple(axis) if isinstance(axis, tuple | list) else (axis,)
    try:
        lax.axis_size(axes)
    except NameError as error:
        raise AutoparError(
            f"{name}: the axis {axis!r} is not bound here. "
            "Call it inside jax.shard_map, over a mesh that has this axis."
        ) from error
    return axes


def _rows(name: str, x: ArrayLike, axis: str | Axes) -> tuple[Array, Axes]:
    rows, axes = jnp.asarray(x), _bound(name, axis)
    if rows.shape[:1] != (n := lax.axis_size(axes),):
        raise AutoparError(
            f"{name}: {axis!r} has {n} devices, so the value needs shape [{n}, ...] with one row "
            f"for each, but its shape is {rows.shape}."
        )
    return rows, axes


def _from_source(name: str, x: Array, axes: Axes, src: int, dim: int | None) -> Array:
    """Device `src`'s `x`, whole or scattered along `dim`."""
    if not 0 <= src < (n := lax.axis_size(axes)):
        raise AutoparError(f"{name}: src must be a device from 0 to {n - 1}, not {src}.")
    copy = _differentiable_copy if jnp.issubdtype(x.dtype, jnp.inexact) else _copy
    return copy(x, axes, src, dim)


def _copy(x: Array, axes: Axes, src: int, dim: int | None) -> Array:
    return device.pool(device.keep_where(lax.axis_index(axes) == src, x), axes, dim)


_differentiable_copy = jax.custom_jvp(_copy, nondiff_argnums=(1, 2, 3))


@_differentiable_copy.defjvp
def _copy_jvp(
    axes: Axes, src: int, dim: int | None, primals: tuple[Array], tangents: tuple[Array]
) -> tuple[Array, Array]:
    """The tangent is summed as floats, since a sum of bits has no transpose."""
    mine = jnp.where(lax.axis_index(axes) == src, *tangents, 0)
    total = device.all_reduce(mine, axes) if dim is None else device.reduce_scatter(mine, axes, dim)
    return _differentiable_copy(*primals, axes, src, dim), total
