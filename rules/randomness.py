"""Random numbers, bit for bit those of one device."""

from __future__ import annotations

import math
from collections.abc import Callable, Sequence
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array, lax
from jax.extend.random import threefry2x32_p

from autopar.exchange.device import is_key
from autopar.ir.context import as_written
from autopar.ir.program import Op
from autopar.layouts.layout import Shape
from autopar.rules.elementwise import elementwise, elementwise_signature, high_product
from autopar.rules.shapes import common_leading_dims
from autopar.spmd.examples import example
from autopar.spmd.rule import Padding, Rule, builtin
from autopar.spmd.signature import Signature, batched, whole_signature
from autopar.spmd.site import Site

_WORTH_SPLITTING = 1024  # elements; fewer are made in no time


def _generator(op: Op) -> str:
    key = next(value for value in (*op.operands, *op.results) if is_key(value.dtype))
    return str(key.dtype).removeprefix("key<").removesuffix(">")


def _per_key(op: Op) -> Signature:
    """The rbg generators draw a whole batch from its first key, so their batches stay whole."""
    return batched(op, 0 if "rbg" in _generator(op) else op.operands[0].ndim)


def _fold_in(op: Op) -> Signature:
    return whole_signature(op) if "rbg" in _generator(op) else elementwise_signature(op)


def _bits(op: Op) -> Signature:
    """Threefry hashes each element's own position, so a device can make just its part."""
    words = len(op.results) * -(-op.params["bit_width"] // 32)
    with as_written(op.origin):
        by_position = jax.config.values["jax_threefry_partitionable"]
    if _generator(op) == "fry" and by_position and words <= 2:
        return batched(op, op.results[0].ndim)
    return _per_key(op)


def _one_stream(op: Op) -> str | None:
    if op.results[-1].size < _WORTH_SPLITTING or op.origin.manual:
        return None
    return (
        f"makes all of {op.results[-1]} on every device, since a device cannot make its part of "
        "that generator's stream. Threefry can: use jax.random.key(seed, impl='threefry2x32'), "
        "with jax_threefry_partitionable on."
    )


def _bits_warning(op: Op) -> str | None:
    return None if _bits(op).factors else _one_stream(op)


def _bits_local(site: Site, keys: Array) -> list[Array]:
    shape = site.result_shape()
    if shape[keys.ndim :] == site.op.params["shape"]:
        return site.bind(keys)
    rows = [lax.iota(np.uint32, n) + jnp.uint32(site.result_offset(d)) for d, n in enumerate(shape)]
    return _bits_at(site.op, keys, rows)


def _bits_rows(op: Op, dim: int, own: Array, keys: Array) -> list[Array]:
    rows = [lax.iota(np.uint32, size) for size in op.results[0].shape]
    rows[dim] = own.astype(np.uint32)
    return _bits_at(op, keys, rows)


def _bits_at(op: Op, keys: Array, rows: Sequence[Array]) -> list[Array]:
    """The part of the whole draw that has these rows of each dimension."""
    shape, dtype = tuple(map(len, rows)), op.results[0].dtype
    data = jax.random.key_data(keys)
    key = (lax.broadcast_in_dim(data[..., i], shape, range(keys.ndim)) for i in range(2))
    a, b = threefry2x32_p.bind(*key, *_positions(op.results[0].shape, rows, keys.ndim))
    if len(op.results) == 2:
        return [a.astype(dtype), b.astype(dtype)]
    return [a.astype(dtype) << 32 | b if dtype == np.uint64 else (a ^ b).astype(dtype)]


def _positions(whole: Shape, rows: Sequence[Array], first_dim: int) -> tuple[Array, Array]:
    """Each element's row-major position in the whole draw, as high and low 32 bits."""
    shape = tuple(map(len, rows))
    high = low = jnp.zeros(shape, jnp.uint32)
    for dim in range(first_dim, len(shape)):
        index = lax.broadcast_in_dim(rows[dim], shape, [dim])
        stride_high, stride_low = map(np.uint32, divmod(math.prod(whole[dim + 1 :]), 2**32))
        term = index * stride_low
        low += term
        if math.prod(whole[first_dim:]) > 2**32:
            high += (
                index * stride_high + high_product(index, jnp.asarray(stride_low)) + (low < term)
            )
    return high, low


def _bits_scratch(site: Site, platform: str) -> int:
    """On a CPU, JAX hashes in a loop, which leaves two words for each element."""
    return 8 * math.prod(site.result_shape()) if platform == "cpu" else 0


def _poisson(keys: Array, rates: Array, **_: Any) -> Array:
    """For `infer`, since JAX does not export the primitive."""
    return jax.vmap(_poisson)(keys, rates) if keys.ndim else jax.random.poisson(keys, rates)


def _for_keys(shapes: str, derive: Callable[[Op], Signature] = _per_key, **traits: Any) -> Rule:
    return builtin(example(shapes, of="key", bit_width=32), derive, **traits)


RULES = {
    "random_bits": _for_keys(
        "4 -> 4 8",
        _bits,
        local=_bits_local,
        pieces=Padding(allows=lambda op, dim: dim in range(op.operands[0].ndim)),
        at_rows=_bits_rows,
        scratch=_bits_scratch,
        warning=_bits_warning,
        fuses=True,
    ),
    "random_fold_in": _for_keys("4, 4 -> 4", _fold_in),
    "random_seed": _for_keys("4 -> 4"),
    "random_split": _for_keys("4 -> 4 2"),
    "random_gamma": _for_keys("4, 4 -> 4"),
    "random_poisson": _for_keys("4, 4 -> 4", call=_poisson),
    "raw_bits": _for_keys("4 -> 4 8, 4 8"),
    "random_wrap": _for_keys(
        "4 2 -> 4", common_leading_dims, call=jax.random.wrap_key_data, fuses=True
    ),
    "random_unwrap": _for_keys(
        "4 -> 4 2", common_leading_dims, call=jax.random.key_data, fuses=True
    ),
    "random_clone": elementwise(call=jax.random.clone),
    "threefry2x32": elementwise(4, results=2),
    "threefry4x32": elementwise(8, results=4),
    "philox2x32": elementwise(3, results=2),
    "philox4x32": elementwise(6, results=4),
    # One stream, in which no device can skip ahead.
    "rng_bit_generator": builtin(
        example("4 -> 4, 8", shape=(8,)), whole_signature, warning=_one_stream
    ),
}
