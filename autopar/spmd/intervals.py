"""Exact intervals of whole numbers, as a rule's `interval` takes and gives them."""

from __future__ import annotations

from collections.abc import Callable
from typing import Any, NamedTuple

import jax.numpy as jnp
import numpy as np


class Interval(NamedTuple):
    """Both ends belong to it. They are arrays of Python's integers, with an entry for each case."""

    low: Any
    high: Any

    @staticmethod
    def of(low: Any, high: Any) -> Interval:
        return Interval(np.asarray(low).astype(object) * 1, np.asarray(high).astype(object) * 1)

    def hull(self) -> Interval:
        return Interval(int(np.min(self.low)), int(np.max(self.high)))

    def within(self, low: Any, high: Any) -> bool:
        return bool(np.all(self.low >= low) and np.all(self.high <= high))

    def number(self) -> int | None:
        """The only number that it holds in any case."""
        low, high = self.hull()
        return int(low) if low == high else None


# (op, *the operands' intervals). Operands that are one value come as one object, and if the result
# equals an operand, that operand's object is given back. None if nothing can be said.
Bounding = Callable[..., Interval | None]


def is_whole(dtype: Any) -> bool:
    return bool(jnp.issubdtype(dtype, jnp.integer) or jnp.issubdtype(dtype, jnp.bool_))


def limits(dtype: Any) -> Interval:
    """The whole numbers that a type holds without a gap."""
    if jnp.issubdtype(dtype, jnp.integer):
        info = jnp.iinfo(dtype)  # type: ignore[no-untyped-call]
        return Interval(int(info.min), int(info.max))
    if jnp.issubdtype(dtype, jnp.floating) and dtype.itemsize > 1:
        most = 2 ** (jnp.finfo(dtype).nmant + 1)  # type: ignore[no-untyped-call]
        return Interval(-most, most)
    return Interval(0, 1) if is_whole(dtype) else Interval(1, 0)
