"""`expand`: a broadcast that keeps its own name in the program."""

from collections.abc import Sequence
from typing import Any

import jax.numpy as jnp
import numpy as np
from jax import Array, lax
from jax.core import ShapedArray
from jax.interpreters import ad
from jax.typing import ArrayLike

from autopar.errors import AutoparError
from autopar.ops.primitive import Operands, Params, as_array, as_int, define, like, spec_of


def expand(x: ArrayLike, shape: Sequence[int]) -> Array:
    """Broadcast `x` to `shape`, aligned on the right. A -1 keeps that dimension of `x`.

    >>> expand(jnp.zeros((3, 1)), (2, -1, 4)).shape
    (2, 3, 4)
    """
    x = as_array("expand", "x", x)
    if not np.iterable(shape):
        raise AutoparError(f"expand: shape must be a sequence of ints, not {shape!r}.")
    sizes = tuple(as_int("expand", "each size in shape", size) for size in shape)
    cannot = f"expand: cannot expand shape {x.shape} to {sizes}"
    new = len(sizes) - x.ndim
    if new < 0:
        raise AutoparError(f"{cannot}: give a size for each of its {x.ndim} dimensions.")
    if any(size < 0 for size in sizes[:new]):
        raise AutoparError(f"{cannot}: a new leading dimension needs a size of 0 or more.")
    kept = [old if size == -1 else size for old, size in zip(x.shape, sizes[new:], strict=True)]
    for dim, (old, size) in enumerate(zip(x.shape, kept, strict=True)):
        if size < 0 or old not in (1, size):
            raise AutoparError(
                f"{cannot}: dimension {dim} of size {old} cannot become {size}. "
                "Only a dimension of size 1 can change; -1 keeps a dimension."
            )
    result: Array = expand_p.bind(x, shape=(*sizes[:new], *kept))
    return result


def _result_type(x: ShapedArray, *, shape: tuple[int, ...]) -> ShapedArray:
    spec = [None] * (len(shape) - x.ndim) + spec_of(x)
    result: ShapedArray = like(x, shape, spec=spec).update(weak_type=x.weak_type)
    return result


def _lift(operands: Operands, params: Params) -> tuple[Operands, Params]:
    (x,) = operands
    shape = (x.shape[0], *params["shape"])
    return [lax.expand_dims(x, range(1, 1 + len(shape) - x.ndim))], {"shape": shape}


def _transpose(cotangent: Any, x: ad.UndefinedPrimal, *, shape: tuple[int, ...]) -> list[Array]:
    new = len(shape) - x.aval.ndim
    grown = [dim for dim, size in enumerate(x.aval.shape) if size != shape[new + dim]]
    summed = (*range(new), *(new + dim for dim in grown))
    total = lax.reduce_sum(cotangent, summed) if summed else cotangent
    return [lax.reshape(total, x.aval.shape) if grown else total]


expand_p = define("expand", lambda x, shape: jnp.broadcast_to(x, shape), _result_type, lift=_lift)
ad.deflinear2(expand_p, _transpose)
