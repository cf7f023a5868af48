"""`log_softmax`, with a gradient that needs only its result."""

from typing import Any

import jax.numpy as jnp
from jax import Array
from jax.core import ShapedArray
from jax.extend.core import Primitive
from jax.interpreters import ad
from jax.typing import ArrayLike

from autopar.ops.primitive import as_axis, as_real, bind, define, like, widened


def log_softmax(x: ArrayLike, axis: int = -1) -> Array:
    """`x - logsumexp(x)` along `axis`, computed in float32 or wider. Integers become floats."""
    x = as_real("log_softmax", x)
    axis = as_axis("log_softmax", axis, x.shape)
    if not jnp.issubdtype(x.dtype, jnp.floating):
        x = x.astype(float)
    y: Array = log_softmax_p.bind(x if x.ndim else x.reshape(1), axis=axis)
    return y if x.ndim else y.reshape(())


def _wide(x: Array) -> Array:
    return x.astype(widened(x.dtype))


def _log_softmax(x: Array, *, axis: int) -> Array:
    shifted = _wide(x) - _wide(x).max(axis, keepdims=True, initial=-jnp.inf)
    return (shifted - jnp.log(jnp.exp(shifted).sum(axis, keepdims=True))).astype(x.dtype)


def _tangent(y: Array, t: Array, *, axis: int) -> Array:
    return (_wide(t) - (jnp.exp(_wide(y)) * _wide(t)).sum(axis, keepdims=True)).astype(t.dtype)


def _gradient(y: Array, g: Array, *, axis: int) -> Array:
    return (_wide(g) - jnp.exp(_wide(y)) * _wide(g).sum(axis, keepdims=True)).astype(g.dtype)


def _result_type(*operands: ShapedArray, axis: int) -> ShapedArray:
    return like(operands[-1])


def _define_linear(primitive: Primitive, transpose: Primitive, along_y: Any) -> None:
    """Differentiate `primitive(y, t)`, which is linear in `t` and changes by `along_y` in `y`."""
    ad.deflinear2(primitive, lambda g, y, _, axis: (None, bind(transpose, y, g, axis=axis)))
    ad.defjvp(primitive, along_y, lambda dt, y, _, axis: bind(primitive, y, dt, axis=axis))


log_softmax_p = define("log_softmax", _log_softmax, _result_type)
log_softmax_jvp_p = define("log_softmax_jvp", _tangent, _result_type)
log_softmax_grad_p = define("log_softmax_grad", _gradient, _result_type)

ad.defjvp2(log_softmax_p, lambda t, y, _, axis: bind(log_softmax_jvp_p, y, t, axis=axis))
_define_linear(
    log_softmax_jvp_p,
    log_softmax_grad_p,
    lambda dy, y, t, axis: jnp.zeros_like(t) - (jnp.exp(y) * t * dy).sum(axis, keepdims=True),
)
_define_linear(
    log_softmax_grad_p,
    log_softmax_jvp_p,
    lambda dy, y, g, axis: -jnp.exp(y) * g.sum(axis, keepdims=True) * dy,
)
