"""Ops that make an array from nothing, or show the same elements in another shape."""

from __future__ import annotations

from collections.abc import Callable, Hashable, Sequence
from typing import Any

import jax.numpy as jnp
import numpy as np
from jax import Array, lax
from jax.core import Tracer

from autopar import ops
from autopar.ir.program import Op
from autopar.layouts.layout import Shape
from autopar.rules.boxes import with_entry
from autopar.rules.contractions import absorb_transpose
from autopar.spmd.examples import Example, example
from autopar.spmd.routing import Count
from autopar.spmd.rule import Padding, Rule, builtin
from autopar.spmd.signature import Label, Signature, batched, signature, whole_signature
from autopar.spmd.site import Site


def _at_local(parameter: str) -> Callable[..., list[Array]]:
    return lambda site, *operands: site.bind(*operands, **{parameter: site.result_shape()})


def _resized(parameter: str) -> Padding:
    return Padding(lambda op: {parameter: op.results[0].shape})


def broadcast_rule(shown: Example, targets: Callable[[Op], Sequence[int]], **traits: Any) -> Rule:
    """`targets` gives the result's dimension for each of the operand's.

    A dimension that the op makes or widens is free too: each device makes only its part.
    """

    def derive(op: Op) -> Signature:
        (x,), (y,) = op.operands, op.results
        kept = [d if n == y.shape[d] else None for d, n in zip(targets(op), x.shape, strict=True)]
        return signature(op, [kept], [range(y.ndim)], linear=[[0]])

    def repeats(op: Op) -> list[int] | None:
        sizes = dict(zip(targets(op), op.operands[0].shape, strict=True))
        wide = [dim for dim, size in enumerate(op.results[0].shape) if size != sizes.get(dim, 1)]
        return wide if list(sizes) == sorted(sizes) else None

    return builtin(
        shown,
        derive,
        local=_at_local("shape"),
        evaluate=_broadcast_constant,
        repeats=repeats,
        padding=_resized("shape"),
        cheap=True,
        moves_data=True,
        fuses=True,
        **traits,
    )


def _broadcast_constant(
    x: np.ndarray, shape: Shape, broadcast_dimensions: Sequence[int] | None = None
) -> np.ndarray:
    if broadcast_dimensions is None:
        return x
    x = x.transpose(np.argsort(broadcast_dimensions))
    return np.expand_dims(x, [d for d in range(len(shape)) if d not in broadcast_dimensions])


def _right_aligned(op: Op) -> range:
    return range(op.results[0].ndim - op.operands[0].ndim, op.results[0].ndim)


def _anywhere(op: Op) -> Signature:
    return batched(op, op.results[0].ndim)


def _iota_local(site: Site) -> Array:
    dim = site.op.params["dimension"]
    if not site.axes(dim):
        return site.bind(shape=site.result_shape())[0]
    index = lax.broadcasted_iota(np.int32, site.result_shape(), dim) + site.result_offset(dim)
    return index.astype(site.op.results[0].dtype)


def _iota_rows(op: Op, dim: int, rows: Array) -> Array:
    shape = with_entry(op.results[0].shape, dim, len(rows))
    return lax.broadcast_in_dim(rows.astype(op.results[0].dtype), shape, [dim])


def _iota_constant(dtype: Any, shape: Shape, dimension: int) -> np.ndarray:
    return np.indices(shape, sparse=True)[dimension]


def _transpose(op: Op) -> Signature:
    return signature(op, [range(op.operands[0].ndim)], [op.params["permutation"]], linear=[[0]])


def _squeeze(op: Op) -> Signature:
    dims = range(op.operands[0].ndim)
    kept = [dim for dim in dims if dim not in op.params["dimensions"]]
    return signature(op, [dims], [kept], linear=[[0]])


def _with_whole(rank: int, axis: int) -> list[Label]:
    return [*range(axis), None, *range(axis, rank)]


def _stack(op: Op) -> Signature:
    rank, count = op.operands[0].ndim, len(op.operands)
    stacked = _with_whole(rank, op.params["axis"])
    return signature(op, [range(rank)] * count, [stacked], linear=[range(count)])


def _unstack(op: Op) -> Signature:
    rank = op.operands[0].ndim - 1
    stacked = _with_whole(rank, op.params["axis"])
    return signature(op, [stacked], [range(rank)] * len(op.results), linear=[[0]])


def _tile(op: Op) -> Signature:
    (x,), repeats = op.operands, op.params["reps"]
    if op.results[0].size == 0:
        return whole_signature(op)
    sizes: dict[Hashable, int] = {f"copy{dim}": count for dim, count in enumerate(repeats)}
    tiled: list[Label] = [[f"copy{dim}", dim] for dim in range(x.ndim)]
    return signature(op, [range(x.ndim)], [tiled], sizes=sizes, linear=[[0]])


def _tile_local(site: Site, x: Array) -> list[Array]:
    repeats = site.op.params["reps"]
    return site.bind(x, reps=tuple(n // site.ways(f"copy{dim}") for dim, n in enumerate(repeats)))


def common_leading_dims(op: Op) -> Signature:
    """For ops that add or drop trailing dimensions, such as the bytes of an element."""
    return batched(op, min(value.ndim for value in (*op.operands, *op.results)))


def _literal(site: Site) -> Any:
    """As plain NumPy, since JAX's own literals carry the mesh on which they were traced."""
    value = site.op.params["value"]
    return value if isinstance(value, Array) else np.asarray(value, site.op.results[0].dtype)


def _empty(site: Site) -> Array:
    return jnp.zeros(site.result_shape(), site.op.results[0].dtype)


_MADE = {"cheap": True, "fuses": True}

RULES = {
    "literal": builtin(
        example("-> 8"),
        whole_signature,
        local=_literal,
        evaluate=lambda value: None if isinstance(value, Tracer) else value,
        **_MADE,
    ),
    "iota": builtin(
        example("-> 8", shape=(8,), dimension=0),
        _anywhere,
        local=_iota_local,
        at_rows=_iota_rows,
        evaluate=_iota_constant,
        routing=lambda op: Count(op.params["dimension"]),
        padding=_resized("shape")._replace(allows=lambda op, dim: dim != op.params["dimension"]),
        **_MADE,
    ),
    **dict.fromkeys(
        ("empty", "empty2"), builtin(example("-> 8", shape=(8,)), _anywhere, local=_empty, **_MADE)
    ),
    "broadcast_in_dim": broadcast_rule(
        example("4 1 -> 2 4 8", shape=(2, 4, 8), broadcast_dimensions=(1, 2)),
        lambda op: op.params["broadcast_dimensions"],
    ),
    "expand": broadcast_rule(
        example("4 1 -> 2 4 8", shape=(2, 4, 8)), _right_aligned, call=ops.expand
    ),
    "squeeze": builtin(
        example("4 1 8 -> 4 8", dimensions=(1,)),
        _squeeze,
        evaluate=lambda x, dimensions: x.squeeze(dimensions),
        repeats=lambda op: (),
        padding=Padding(),
        moves_data=True,
        fuses=True,
    ),
    "transpose": builtin(
        example("4 8 -> 8 4", permutation=(1, 0)),
        _transpose,
        rewrite=absorb_transpose,
        evaluate=lambda x, permutation: x.transpose(permutation),
        padding=Padding(),
        moves_data=True,
        fuses=True,
        permutes=lambda op: op.params["permutation"],
    ),
    "stack": builtin(
        example("4 8, 4 8 -> 4 2 8", axis=1),
        _stack,
        evaluate=lambda *parts, axis: np.stack(parts, axis),
        padding=Padding(),
        moves_data=True,
        fuses=True,
    ),
    "unstack": builtin(
        example("4 2 8 -> 4 8, 4 8", axis=1),
        _unstack,
        padding=Padding(),
        moves_data=True,
        fuses=True,
    ),
    "tile": builtin(
        example("4 8 -> 4 16", reps=(1, 2)),
        _tile,
        local=_tile_local,
        pieces=Padding(allows=lambda op, factor: isinstance(factor, int)),
        moves_data=True,
        fuses=True,
    ),
    "bitcast_convert_type": builtin(example("8 -> 8 4"), common_leading_dims, fuses=True),
}
