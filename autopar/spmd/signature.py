"""A Signature names each dimension of one op in factors, and says how each factor may be split."""

from __future__ import annotations

import functools
import math
from collections.abc import Hashable, Iterable, Mapping, Sequence
from typing import Any, NamedTuple, TypeVar

import jax.numpy as jnp

from autopar.exchange.device import has_zero
from autopar.ir.program import Op, Value
from autopar.layouts.layout import Reduction, Shape

# One dimension: None if it must stay whole, a factor's name, or a list of them, major first.
Label = Hashable | list[Any]
Dims = tuple[tuple[int, ...], ...]
_Name = TypeVar("_Name", bound=Hashable)


class Split(NamedTuple):
    """What splitting a factor entails. By default nothing: each device does its share."""

    reduction: Reduction | None = None  # results without the factor are left partial
    exchange: bool = False  # the rule's own code communicates, at the cost that it states
    addends: tuple[int, ...] = ()  # operands added into that partial sum, so partial themselves
    lenient: bool = False  # an array whose dimension the axes do not divide keeps it whole
    disjoint: bool = False  # each element of the sum is one device's, and the others hold zeros


FREE = Split()
SUM = Split("sum")
PICK = Split("sum", disjoint=True)
EXCHANGE = Split(exchange=True)


class Factor(NamedTuple):
    name: Hashable
    size: int  # the number of ways must divide this
    split: Split


class Signature(NamedTuple):
    factors: tuple[Factor, ...]
    operands: tuple[Dims, ...]  # for each dimension, indices into `factors`
    results: tuple[Dims, ...]
    shapes: tuple[Shape, ...]  # operands, then results
    linear: tuple[tuple[int, ...], ...] = ()  # groups of operands that may be partial together
    flops: float = 0.0  # of a matmul, convolution or attention; 0 for ops bound by memory
    row_major: bool = True  # a minor factor can split only once the major ones are split fully


def signature(
    op: Op,
    operands: Iterable[Iterable[Label]],
    results: Iterable[Iterable[Label]],
    splits: Mapping[Hashable, Split] | None = None,
    *,
    sizes: Mapping[Hashable, int] | None = None,
    linear: Iterable[Iterable[int]] = (),
    flops: float = 0.0,
    row_major: bool = True,
) -> Signature:
    """A factor's size is the gcd of the dimensions that it names alone, unless `sizes` gives it."""
    shapes = tuple(value.shape for value in (*op.operands, *op.results))
    arrays = [
        [[] if d is None else d if isinstance(d, list) else [d] for d in labels]
        for labels in (*operands, *results)
    ]
    found: dict[Hashable, int] = {}
    for dims, shape in zip(arrays, shapes, strict=True):
        for names, size in zip(dims, shape, strict=True):
            for name in names:
                found[name] = math.gcd(found.get(name, 0), (size or 1) if len(names) == 1 else 0)
    found |= sizes or {}
    splits = splits or {}
    unfit = {name for name, split in splits.items() if not _can_hold(op.results, split)}
    whole = with_minor_factors(unfit, [names for dims in arrays for names in dims])
    factors = tuple(
        Factor(name, size, splits.get(name, FREE))
        for name, size in found.items()
        if size > 1 and name not in whole
    )
    index = {factor.name: i for i, factor in enumerate(factors)}
    numbered = tuple(
        tuple(tuple(index[name] for name in names if name in index) for names in dims)
        for dims in arrays
    )
    count = len(op.operands)
    groups = tuple(
        group
        for group in map(tuple, linear)
        if all(_keeps_sums(op.operands[i].dtype, y.dtype) for i in group for y in op.results)
    )
    return Signature(factors, numbered[:count], numbered[count:], shapes, groups, flops, row_major)


def with_minor_factors(whole: set[_Name], dims: Sequence[Sequence[_Name]]) -> set[_Name]:
    """A factor that stays whole keeps whole all those that follow it in a dimension."""
    minor = {n for dim in dims for i, major in enumerate(dim) if major in whole for n in dim[i:]}
    return whole if minor <= whole else with_minor_factors(whole | minor, dims)


def _can_hold(results: Sequence[Value], split: Split) -> bool:
    """Whether these results can be left as partial as the split would leave them."""
    if split.reduction != "sum":
        return True
    return all(can_be_summed(y) and (split.disjoint or not _is_coarse(y.dtype)) for y in results)


def _is_coarse(dtype: Any) -> bool:
    """In a float of 8 bits or fewer, a sum of rounded terms is far from the rounded sum."""
    return bool(dtype.itemsize == 1 and jnp.issubdtype(dtype, jnp.floating))


@functools.cache
def _keeps_sums(old: Any, new: Any) -> bool:
    """Partial sums can be far larger than their total, so they are never rounded. Integers wrap
    around, which cancels out only at one width."""
    if _is_coarse(old) or _is_coarse(new):
        return False
    if old == new:
        return _is_number(old)
    if not (jnp.issubdtype(old, jnp.inexact) and jnp.issubdtype(new, jnp.inexact)):
        return False
    was, now = map(jnp.finfo, (old, new))
    return bool(now.nmant >= was.nmant and now.nexp >= was.nexp)


def is_number(value: Value) -> bool:
    return _is_number(value.dtype)


def overflows_soon(value: Value) -> bool:
    """Whether some of a sum's terms may well add up to infinity where all of them do not."""
    return bool(value.dtype == jnp.float16)


def can_be_summed(value: Value) -> bool:
    """Whether devices can pool it by adding their parts to zeros."""
    return has_zero(value.dtype)


@functools.cache
def _is_number(dtype: Any) -> bool:
    return bool(jnp.issubdtype(dtype, jnp.number))


def batched(op: Op, rank: int, linear: Iterable[Iterable[int]] = ()) -> Signature:
    """The first `rank` dimensions of every array are free, and the others whole."""

    def dims(values: Sequence[Value]) -> list[list[Label]]:
        return [[d if d < rank else None for d in range(value.ndim)] for value in values]

    return signature(op, dims(op.operands), dims(op.results), linear=linear)


def whole_signature(op: Op) -> Signature:
    return batched(op, 0)
