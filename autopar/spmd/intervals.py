"""Intervals that hold a value's elements, as a rule's `bounds` takes and gives them."""

from __future__ import annotations

import functools
from collections.abc import Callable, Sequence
from typing import Any, NamedTuple

import jax.numpy as jnp
import numpy as np


class Interval(NamedTuple):
    """Both ends belong to it. They are float64 arrays, with an entry for each element or for each
    case, which broadcast."""

    low: np.ndarray
    high: np.ndarray

    @staticmethod
    def of(low: Any, high: Any) -> Interval:
        return Interval(np.asarray(low, np.float64), np.asarray(high, np.float64))

    @staticmethod
    def hull(*corners: np.ndarray) -> Interval:
        return Interval(
            functools.reduce(np.minimum, corners), functools.reduce(np.maximum, corners)
        )

    def overall(self) -> Interval:
        """For all entries at once."""
        return Interval.of(self.low.min(), self.high.max())

    def within(self, low: Any, high: Any) -> bool:
        return bool(np.all(self.low >= low) and np.all(self.high <= high))

    def number(self) -> int | None:
        """The only whole number that it holds in any entry."""
        low, high = self.overall()
        return int(low) if low == high else None


# (op, *the operands' intervals): those of its results, with None where nothing can be said. If a
# result has an operand's very elements, that operand's object is given back.
Bounding = Callable[..., Sequence[Interval | None]]


def is_whole(dtype: Any) -> bool:
    return bool(jnp.issubdtype(dtype, jnp.integer) or jnp.issubdtype(dtype, jnp.bool_))


def limits(dtype: Any) -> Interval:
    """The whole numbers that a type holds without a gap."""
    if jnp.issubdtype(dtype, jnp.integer):
        info = jnp.iinfo(dtype)  # type: ignore[no-untyped-call]
        return Interval.of(info.min, info.max)
    if jnp.issubdtype(dtype, jnp.floating) and dtype.itemsize > 1:
        most = 2 ** (jnp.finfo(dtype).nmant + 1)  # type: ignore[no-untyped-call]
        return Interval.of(-most, most)
    return Interval.of(0, 1) if is_whole(dtype) else Interval.of(1, 0)
