"""How ops keep clear of the spare rows of a dimension that has been padded at its end."""

from __future__ import annotations

from collections.abc import Callable, Sequence
from typing import Any

import jax.numpy as jnp
import numpy as np
from jax import Array, lax
from jax.lax import GatherScatterMode

from autopar.exchange.device import neutral
from autopar.ir.program import Op
from autopar.layouts.layout import Reduction
from autopar.rules.access import Access, window_of

_FAR = np.iinfo(np.int32).max


def masked(x: Array, shape: Sequence[int], fill: Any) -> Array:
    """With `fill` in all that lies beyond this shape."""
    for dim, size in enumerate(shape):
        x = masked_rows(x, dim, range(size), fill) if size < x.shape[dim] else x
    return x


def masked_rows(x: Array, dim: int, rows: range, fill: Any) -> Array:
    """With `fill` in all but these rows."""
    row = lax.broadcasted_iota(np.int32, x.shape, dim)
    real = (row >= rows.start) & (row < rows.stop) if rows.start else row < rows.stop
    return lax.select(real, x, lax.full(x.shape, fill, x.dtype))


def neutral_to(how: Reduction) -> Callable[..., list[Array]]:
    """For an op in which rows that are neutral to this reduction have no say."""
    return lambda op, *operands: [
        masked(x, value.shape, neutral(how, x.dtype))
        for x, value in zip(operands, op.operands, strict=True)
    ]


def within_table(op: Op, table: Array, indices: Array, *updates: Array) -> list[Array]:
    """An index that was out of bounds is clamped to the real rows, or stays out of bounds."""
    last = np.subtract(op.operands[0].shape, window_of(op))[list(Access.of(op).indexed_dims)]
    if indices.dtype.itemsize >= 4:  # saturate, so that narrowing cannot wrap into range
        indices = jnp.clip(
            indices, -1 if jnp.issubdtype(indices.dtype, jnp.signedinteger) else 0, _FAR
        )
    indices, mode = indices.astype(np.int32), op.params["mode"]
    # XLA clamps a gather that was promised to be in bounds, and drops such a scatter.
    clamps = mode == GatherScatterMode.CLIP if updates else mode != GatherScatterMode.FILL_OR_DROP
    for column, size in enumerate(last.tolist()):
        is_beyond = indices > size
        if len(last) > 1:
            is_beyond &= lax.broadcasted_iota(np.int32, indices.shape, indices.ndim - 1) == column
        indices = jnp.where(is_beyond, size if clamps else _FAR, indices)
    return [table, indices, *updates]
