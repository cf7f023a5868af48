"""Collectives on one device's arrays, right for every dtype: bools, NaNs and random keys too."""

from __future__ import annotations

import functools
from collections.abc import Callable, Sequence
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array, lax

from autopar.layouts.layout import Reduction
from autopar.layouts.mesh import Axes


def is_key(dtype: Any) -> bool:
    return bool(jnp.issubdtype(dtype, jax.dtypes.prng_key))


def neutral(op: Reduction, dtype: Any) -> Any:
    """The value that leaves any other unchanged under a reduction."""
    if op == "sum":
        return 0
    if dtype == jnp.bool_:
        return op == "min"
    if jnp.issubdtype(dtype, jnp.integer):
        return np.array(np.iinfo(dtype).max if op == "min" else np.iinfo(dtype).min, dtype)
    return np.inf if op == "min" else -np.inf


def on_data(move: Callable[[Array], Array], x: Array) -> Array:
    """Moves a key array as its integers, whose dimensions trail the array's own."""
    if is_key(x.dtype):
        data = move(jax.random.key_data(x))
        keys: Array = jax.random.wrap_key_data(data, impl=jax.random.key_impl(x))
        return keys
    return move(x)


def is_first(axes: Axes) -> Array:
    return lax.axis_index(axes) == 0


def keep_where(keep: Array, x: Array) -> Array:
    """`x` where `keep`, and zeros elsewhere."""
    return on_data(lambda data: jnp.where(keep, data, jnp.zeros_like(data)), x)


def all_reduce(x: Array, axes: Axes, op: Reduction = "sum") -> Array:
    """Bools add as `or`."""
    if op == "sum" and x.dtype != jnp.bool_:
        return on_data(lambda data: lax.psum(data, axes), x)
    if jnp.issubdtype(x.dtype, jnp.floating):
        return _extreme(x, axes, op)
    reduce: Callable[[Array, Axes], Array] = lax.pmin if op == "min" else lax.pmax
    return reduce(x.astype(jnp.uint8), axes) != 0 if x.dtype == jnp.bool_ else reduce(x, axes)


@functools.partial(jax.custom_jvp, nondiff_argnums=(1, 2))
def _extreme(x: Array, axes: Axes, op: Reduction) -> Array:
    reduce: Callable[[Array, Axes], Array] = lax.pmax if op == "max" else lax.pmin
    # pmax and pmin drop NaN, which a maximum on one device keeps. So reduce integers that sort
    # as the floats do, with NaN at the winning end.
    integer = jnp.dtype(f"int{8 * x.dtype.itemsize}")
    limits = np.iinfo(integer)

    def flip_negatives(bits: Array) -> Array:
        return jnp.where(bits < 0, bits ^ jnp.array(limits.max, integer), bits)

    nan = jnp.array(limits.max if op == "max" else limits.min, integer)
    ranks = jnp.where(jnp.isnan(x), nan, flip_negatives(lax.bitcast_convert_type(x, integer)))
    return lax.bitcast_convert_type(flip_negatives(reduce(ranks, axes)), x.dtype)


@_extreme.defjvp
def _extreme_jvp(
    axes: Axes, op: Reduction, primals: tuple[Array], tangents: tuple[Array]
) -> tuple[Array, Array]:
    """Tied devices share the derivative evenly, as tied elements do under jnp.max."""
    (x,), (tangent,) = primals, tangents
    best = _extreme(x, axes, op)
    wins = (x == best).astype(x.dtype)
    return best, lax.psum(tangent * wins, axes) / lax.psum(wins, axes)


def all_gather(x: Array, axes: Axes, dim: int, *, tiled: bool = True) -> Array:
    return on_data(lambda data: lax.all_gather(data, axes, axis=dim, tiled=tiled), x)


def reduce_scatter(x: Array, axes: Axes, dim: int, *, tiled: bool = True) -> Array:
    def scatter(data: Array) -> Any:
        return lax.psum_scatter(data, axes, scatter_dimension=dim, tiled=tiled)

    if x.dtype != jnp.bool_:
        return on_data(scatter, x)
    counter = jnp.uint8 if lax.axis_size(axes) < 256 else jnp.uint32  # must not wrap around to 0
    return jnp.not_equal(scatter(x.astype(counter)), 0)


def all_to_all(x: Array, axes: Axes, split: int, concat: int) -> Array:
    return on_data(lambda data: lax.all_to_all(data, axes, split, concat, tiled=True), x)


def own_part(x: Array, axes: Axes, dim: int) -> Array:
    size = x.shape[dim] // lax.axis_size(axes)
    return lax.dynamic_slice_in_dim(x, lax.axis_index(axes) * size, size, dim)


def permute(x: Array, axes: Axes, pairs: Sequence[tuple[int, int]]) -> Array:
    """Sends along (sender, receiver) pairs of `axis_index(axes)`. Others receive zeros."""
    # ppermute numbers devices in the mesh's order of axes, whatever order it is given.
    mesh = jax.sharding.get_abstract_mesh()
    ordered = tuple(axis for axis in mesh.axis_names if axis in axes)

    def renumber(index: int) -> int:
        place = {}
        for axis in reversed(axes):
            index, place[axis] = divmod(index, mesh.shape[axis])
        return functools.reduce(lambda i, axis: i * mesh.shape[axis] + place[axis], ordered, 0)

    renumbered = [(renumber(sender), renumber(receiver)) for sender, receiver in pairs]
    return on_data(lambda data: lax.ppermute(data, ordered, renumbered), x)
