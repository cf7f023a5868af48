"""Takes arrays apart into the pieces of a Cut, and puts them together again."""

from __future__ import annotations

import jax.numpy as jnp
import numpy as np
from jax import Array, lax

from autopar.layouts.layout import Shape
from autopar.transforms.tiling.cuts import Cut


def numbers(piece: Array, size: int, cut: Cut, pieces: int) -> Array:
    """Which of a dimension's rows a piece has."""
    own = lax.iota(np.int32, size // pieces)
    major = own if cut.stride == 1 else lax.div(own, np.int32(cut.stride))
    return own + (major * (pieces - 1) + piece) * cut.stride


def one_piece(piece: Array, x: Array, cut: Cut, pieces: int) -> Array:
    rows: Array = lax.dynamic_index_in_dim(_apart(x, cut, pieces), piece, cut.dim + 1)
    return rows.reshape(cut.shape(x.shape, pieces))


def _apart(x: Array, cut: Cut, pieces: int) -> Array:
    """With the piece's number as a dimension of its own, after `cut.dim`."""
    middle = (x.shape[cut.dim] // (pieces * cut.stride), pieces, *_minor(cut))
    return lax.reshape(x, (*x.shape[: cut.dim], *middle, *x.shape[cut.dim + 1 :]))


def _minor(cut: Cut) -> Shape:
    return (cut.stride,) if cut.stride > 1 else ()


def stacked(x: Array, cut: Cut, pieces: int) -> Array:
    """All the pieces, along a new first dimension."""
    stack = jnp.moveaxis(_apart(x, cut, pieces), cut.dim + 1, 0)
    return stack.reshape(pieces, *cut.shape(x.shape, pieces))


def joined(stack: Array, cut: Cut) -> Array:
    """The inverse of `stacked`."""
    pieces, *shape = stack.shape
    before, rows, after = shape[: cut.dim], shape[cut.dim], shape[cut.dim + 1 :]
    apart = stack.reshape(pieces, *before, rows // cut.stride, *_minor(cut), *after)
    return jnp.moveaxis(apart, 0, cut.dim + 1).reshape(*before, rows * pieces, *after)
