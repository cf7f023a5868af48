"""Exact interval arithmetic for elementwise ops on whole numbers.

Unlike that of bounds.py it knows when a result is one of its operands, and it works case by case
instead of element by element, so it can prove facts about hundreds of millions of rows.
"""

from __future__ import annotations

import functools
import itertools
import operator
from collections.abc import Callable
from typing import Any

import numpy as np

from autopar.program.ir import Op
from autopar.spmd.intervals import Bounding, Interval, is_whole


def monotonic(function: Callable[..., Any]) -> Bounding:
    """For a function that only rises or only falls with each operand while the others hold."""

    def bounds(op: Op, *operands: Interval) -> Interval | None:
        if not all(is_whole(x.dtype) for x in op.operands):
            return None
        each = np.frompyfunc(lambda *ends: int(function(*ends)), len(operands), 1)
        corners = [np.asarray(each(*ends), object) for ends in itertools.product(*operands)]
        least, most = (np.frompyfunc(pick, 2, 1) for pick in (min, max))
        return Interval(functools.reduce(least, corners), functools.reduce(most, corners))

    return bounds


def logical(function: Callable[..., Any]) -> Bounding:
    on_flags = monotonic(function)
    return lambda op, *operands: on_flags(op, *operands) if op.results[0].dtype == bool else None


def extreme(pick: Callable[..., Any]) -> Bounding:
    def bounds(op: Op, a: Interval, b: Interval) -> Interval | None:
        for mine, other in ((a, b), (b, a)):
            if np.all(mine.low >= other.high if pick is max else mine.high <= other.low):
                return mine
        return monotonic(pick)(op, a, b)

    return bounds


def equal(op: Op, a: Interval, b: Interval) -> Interval:
    if a is b:
        return Interval(1, 1)
    surely = (a.low == b.high) & (a.high == b.low)
    return Interval.of(surely, (a.low <= b.high) & (b.low <= a.high))


def unequal(op: Op, a: Interval, b: Interval) -> Interval:
    low, high = equal(op, a, b)
    return Interval(1 - high, 1 - low)


def quotient(op: Op, a: Interval, b: Interval) -> Interval | None:
    if not np.all(b.low > 0):
        return None
    return monotonic(lambda a, b: a // b if a >= 0 else -(-a // b))(op, a, b)


def remainder(op: Op, a: Interval, b: Interval) -> Interval | None:
    if not (np.all(a.low >= 0) and np.all(b.low > 0)):
        return None
    return Interval(0, np.frompyfunc(min, 2, 1)(a.high, b.high - 1))


def selected(op: Op, which: Interval, *cases: Interval) -> Interval | None:
    if len(cases) != 2 or not which.within(0, 1):
        return None
    if (number := which.number()) is not None:
        return cases[number]
    either = np.frompyfunc(lambda pick, i, j, *ends: pick(ends[i], ends[j]), 5, 1)
    lows, highs = zip(*cases, strict=True)
    return Interval(either(min, *which, *lows), either(max, *which, *highs))


ELEMENTWISE: dict[str, Bounding] = {
    **{
        name: monotonic(getattr(operator, name))
        for name in ("lt", "le", "gt", "ge", "add", "sub", "mul")
    },
    "sign": monotonic(lambda x: (x > 0) - (x < 0)),
    "eq": equal,
    "ne": unequal,
    "and": logical(operator.and_),
    "or": logical(operator.or_),
    "max": extreme(max),
    "min": extreme(min),
    "div": quotient,
    "rem": remainder,
    "select_n": selected,
    "convert_element_type": lambda op, x: x,
}
