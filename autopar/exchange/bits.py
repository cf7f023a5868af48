"""Floats as integers, for collectives that must neither round nor lose a NaN or a zero's sign."""

from __future__ import annotations

import functools
import operator
from collections.abc import Callable
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array, lax


def to_bits(x: Array) -> Array:
    """Real floats as unsigned integers. Any other array stays as it is."""
    if not jnp.issubdtype(x.dtype, jnp.floating):
        return x
    return lax.bitcast_convert_type(x, jnp.dtype(f"uint{jax.dtypes.itemsize_bits(x.dtype)}"))


def from_bits(bits: Array, dtype: Any) -> Array:
    return bits if bits.dtype == dtype else lax.bitcast_convert_type(bits, dtype)


def on_bits(move: Callable[[Array], Array], x: Array) -> Array:
    """Moves floats as integers. A complex number's parts are a trailing dimension."""
    if jnp.issubdtype(x.dtype, jnp.complexfloating):
        parts = on_bits(move, jnp.stack([lax.real(x), lax.imag(x)], -1))
        return lax.complex(parts[..., 0], parts[..., 1])
    return from_bits(move(to_bits(x)), x.dtype)


def in_words(add: Callable[[Array], Array], bits: Array, spare: int | None = None) -> Array:
    """Has `add` sum narrow integers that never carry, as 32-bit words or else as bytes, since NCCL
    and TPUs have no 16-bit sum. The dimension `spare` is left as it is.

    A word takes its lanes from distant rows, as a short minor dimension would be padded on a TPU.
    """
    width = 8 * bits.dtype.itemsize
    if width >= 32:
        return add(bits)
    shifts = range(0, 32, width)
    dims = (d for d, size in enumerate(bits.shape) if d != spare and size % len(shifts) == 0)
    if (dim := next(dims, None)) is None:
        total = add(lax.bitcast_convert_type(bits, jnp.uint8) if width == 16 else bits)
        return from_bits(total, bits.dtype)
    lanes = jnp.split(bits.astype(jnp.uint32), len(shifts), dim)
    words = add(functools.reduce(operator.or_, map(operator.lshift, lanes, shifts)))
    return jnp.concatenate([(words >> shift).astype(bits.dtype) for shift in shifts], dim)


def on_ranks(pick: Callable[[Array], Array], x: Array, *, nan_is_greatest: bool) -> Array:
    """Has `pick` choose among integers that sort as the floats do, with NaN at one end."""
    if x.dtype.itemsize == 1:  # these formats differ in their signs and NaNs, so list each value
        codes = np.arange(2 ** jax.dtypes.itemsize_bits(x.dtype), dtype=np.uint8)
        numbers = codes.view(x.dtype).astype(np.float32)
        end = np.isnan(numbers) == nan_is_greatest
        order = np.lexsort((~np.signbit(numbers), numbers, end))
        rank_of, code_of = (jnp.asarray(table, jnp.uint8) for table in (np.argsort(order), order))
        return on_bits(
            lambda bits: code_of[pick(rank_of[bits.astype(jnp.int32)])].astype(bits.dtype), x
        )
    integer = jnp.dtype(f"int{8 * x.dtype.itemsize}")
    limits = np.iinfo(integer)

    def flip_negatives(bits: Array) -> Array:
        return jnp.where(bits < 0, bits ^ jnp.array(limits.max, integer), bits)

    nan = jnp.array(limits.max if nan_is_greatest else limits.min, integer)
    ranks = jnp.where(jnp.isnan(x), nan, flip_negatives(lax.bitcast_convert_type(x, integer)))
    return lax.bitcast_convert_type(flip_negatives(pick(ranks)), x.dtype)
