"""The derivatives of an op that selects elements along an axis and returns their indices.

The tangent gathers at the indices and the gradient scatter-adds at them. Both are linear and each
is the other's transpose, which gives every order of derivative in both modes.
"""

from collections.abc import Sequence
from typing import Any

import jax
import jax.numpy as jnp
from jax import Array, lax
from jax.core import ShapedArray
from jax.extend.core import Primitive
from jax.interpreters import ad

from autopar.ops.primitive import bind, define, like, widened


def take(x: Array, indices: Array, *, axis: int) -> Array:
    """`x` at `indices` along `axis`, and 0 where an index is negative or too large."""
    if x.size == 0:
        return jnp.zeros(indices.shape, x.dtype)
    others = tuple(dim for dim in range(x.ndim) if dim != axis)
    numbers = lax.GatherDimensionNumbers((), (axis,), (axis,), others, others)
    return lax.gather(x, indices[..., None], numbers, (1,) * x.ndim, mode="fill", fill_value=0)


def _add_at(g: Array, indices: Array, *, axis: int, size: int | None = None) -> Array:
    others = tuple(dim for dim in range(g.ndim) if dim != axis)
    numbers = lax.ScatterDimensionNumbers((), (axis,), (axis,), others, others)
    total = jnp.zeros(resized(g.shape, axis, size), widened(g.dtype))
    if total.size:
        updates = g.astype(total.dtype)
        total = lax.scatter_add(total, indices[..., None], updates, numbers, mode="drop")
    return total.astype(g.dtype)


def resized(shape: Sequence[int], axis: int, size: int | None) -> tuple[int, ...]:
    return tuple(shape) if size is None else (*shape[:axis], size, *shape[axis + 1 :])


def define_derivatives(selector: Primitive, *, resizes: bool) -> tuple[Primitive, Primitive]:
    """Make `selector` differentiable, and return its `_jvp` and `_grad` primitives.

    If it `resizes` the axis, the gradient takes the operand's length as the param `size`.
    """

    def tangent_type(t: ShapedArray, indices: ShapedArray, *, axis: int) -> ShapedArray:
        return like(t, indices.shape)

    def gradient_type(g: ShapedArray, _: Any, *, axis: int, size: int | None = None) -> ShapedArray:
        return like(g, resized(g.shape, axis, size))

    tangent_p = define(f"{selector.name}_jvp", take, tangent_type)
    gradient_p = define(f"{selector.name}_grad", _add_at, gradient_type)

    def jvp(primals: Sequence[Array], tangents: Sequence[Array], **params: Any) -> Any:
        values, indices = selector.bind(*primals, **params)
        tangent = bind(tangent_p, *tangents, indices, axis=params["axis"])
        return (values, indices), (tangent, ad.Zero(jax.typeof(indices).to_tangent_aval()))

    def transpose_tangent(g: Array, t: ad.UndefinedPrimal, indices: Array, *, axis: int) -> Any:
        size = {"size": t.aval.shape[axis]} if resizes else {}
        return bind(gradient_p, g, indices, axis=axis, **size), None

    def transpose_gradient(t: Array, g: Any, indices: Array, *, axis: int, **_: Any) -> Any:
        return bind(tangent_p, t, indices, axis=axis), None

    ad.primitive_jvps[selector] = jvp
    ad.deflinear2(tangent_p, transpose_tangent)
    ad.deflinear2(gradient_p, transpose_gradient)
    for linear in (
        tangent_p,
        gradient_p,
    ):  # in the first operand only: the indices stay as they are
        ad.defjvp(linear, lambda t, _, indices, p=linear, **kw: bind(p, t, indices, **kw), None)
    return tangent_p, gradient_p
