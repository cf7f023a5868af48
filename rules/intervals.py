"""Interval arithmetic for the ops with which programs work out indices.

Each function takes the Interval of the operands and gives those of the result, or None. Its caller
allows for overflow.
"""

from __future__ import annotations

from collections.abc import Callable, Sequence

import numpy as np

from autopar.ir.program import Op
from autopar.spmd.intervals import Bounding, Interval, is_whole, limits

_EXACT = 2.0**52  # float64 holds the integers up to twice this


def _rounded(x: Interval, op: Op) -> Interval:
    """With room for a float's rounding, and for XLA to divide by multiplying."""
    dtype = op.results[0].dtype
    slack = 4 * float(np.finfo(dtype).eps) if dtype.kind == "f" else 0
    return Interval(x.low - slack * np.abs(x.low), x.high + slack * np.abs(x.high))


def _if_known(function: Callable[..., Interval | None]) -> Bounding:
    return lambda op, *operands: [function(*operands) if all(operands) else None]


def _rising(function: Callable[..., np.ndarray]) -> Bounding:
    """For a function that never falls as an operand rises."""
    return _if_known(lambda *xs: Interval(*(function(*side) for side in zip(*xs, strict=True))))


def _arithmetic(function: Callable[[np.ndarray, np.ndarray], np.ndarray]) -> Bounding:
    """For a function whose extremes are at the corners."""

    def bounds(op: Op, a: Interval | None, b: Interval | None) -> list[Interval | None]:
        if a is None or b is None or op.results[0].dtype == np.bool_:
            return [None]
        result = Interval.hull(*(function(x, y) for x in a for y in b))
        is_exact = all((np.abs(side) < _EXACT).all() for side in (*a, *b, *result))
        return [_rounded(result, op) if is_exact else None]

    return bounds


def _sum(function: Callable[[np.ndarray, np.ndarray], np.ndarray]) -> Bounding:
    """XLA may regroup a sum of floats, so its error goes by the terms and not by the total."""

    def bounds(op: Op, a: Interval | None, b: Interval | None) -> list[Interval | None]:
        (whole,), dtype = _arithmetic(function)(op, a, b), op.results[0].dtype
        if not (whole and a and b) or dtype.kind != "f":
            return [whole]
        error = 4 * np.finfo(dtype).eps * sum(np.maximum(-x.low, x.high) for x in (a, b))
        return [Interval(whole.low - error, whole.high + error)]

    return bounds


def _quotient(op: Op, a: Interval | None, b: Interval | None) -> Sequence[Interval | None]:
    if b is None or ((b.low <= 0) & (b.high >= 0)).any():
        return [None]
    is_integer = op.results[0].dtype.kind in "iu"
    return _arithmetic(lambda x, y: np.trunc(x / y) if is_integer else x / y)(op, a, b)


def _remainder(op: Op, a: Interval | None, b: Interval | None) -> list[Interval | None]:
    """It has the sign of `a`."""
    if a is None or b is None or op.results[0].dtype.kind not in "iu" or (b.low <= 0).any():
        return [None]
    most = np.where(b.high < _EXACT, b.high - 1, b.high)
    return [Interval(np.clip(a.low, -most, 0), np.clip(a.high, 0, most))]


def _less(a: Interval, b: Interval) -> Interval:
    return Interval((a.high < b.low) * 1.0, (a.low < b.high) * 1.0)


def _not(a: Interval) -> Interval:
    return Interval(1 - a.high, 1 - a.low)


def _differs(a: Interval, b: Interval) -> Interval:
    return Interval.of(0, 0) if a is b else Interval(*map(np.maximum, _less(a, b), _less(b, a)))


def _extreme(pick: Callable[..., np.ndarray]) -> Bounding:
    def bounds(a: Interval, b: Interval) -> Interval:
        for mine, other in ((a, b), (b, a)):
            if all((pick(x, y) == x).all() for x in mine for y in other):
                return mine
        return Interval(*map(pick, a, b))

    return _if_known(bounds)


def _and(op: Op, a: Interval, b: Interval) -> list[Interval | None]:
    if op.results[0].dtype == np.bool_:
        return [Interval(*map(np.minimum, a, b))]
    masks = [x.high for x in (a, b) if (x.low >= 0).all()]
    return [Interval(np.zeros(()), Interval.hull(*masks).low) if masks else None]


def _on_bools(bounds: Bounding) -> Bounding:
    return lambda op, *xs: bounds(op, *xs) if op.results[0].dtype == np.bool_ else [None]


def _selected(op: Op, which: Interval, *cases: Interval | None) -> list[Interval | None]:
    """An index that is out of range picks the last case, or the first."""
    if (number := which.number()) is not None and 0 <= number < len(cases):
        return [cases[number]]
    first, last = which
    stray = (first < 0) | (last >= len(cases))
    low, high = np.array(np.inf), np.array(-np.inf)
    for number, case in enumerate(cases):
        if (may := stray | ((first <= number) & (number <= last))).any():
            if case is None:
                return [None]
            low = np.minimum(low, np.where(may, case.low, np.inf))
            high = np.maximum(high, np.where(may, case.high, -np.inf))
    return [Interval(low, high)]


def _converted(op: Op, x: Interval | None) -> list[Interval | None]:
    kind = op.results[0].dtype.kind
    if x is None or kind == "b":
        return [None]
    if is_whole(op.operands[0].dtype) and x.within(*limits(op.results[0].dtype)):
        return [x]
    return [Interval(*map(np.trunc, x)) if kind in "iu" else _rounded(x, op)]


def running_sum(op: Op, x: Interval | None) -> list[Interval | None]:
    (y,) = op.results
    if x is None or y.dtype.kind not in "iu" or op.params["reverse"] or y.ndim != 1:
        return [None]
    is_exact = max(np.abs(side).max() for side in x) * y.size < _EXACT
    return [
        Interval(*(np.broadcast_to(side, y.shape).cumsum() for side in x)) if is_exact else None
    ]


def summed(op: Op, x: Interval | None) -> list[Interval | None]:
    """Of a sum of floats over some dimensions, in any order."""
    (terms,), dims = op.operands, tuple(op.params["axes"])
    if x is None or terms.dtype.kind != "f" or x.low.shape != terms.shape:
        return [None]
    steps = terms.size // op.results[0].size
    error = 2 * steps * np.finfo(terms.dtype).eps * np.maximum(-x.low, x.high).sum(dims)
    return [Interval(x.low.sum(dims) - error, x.high.sum(dims) + error)]


def position_along(dim: Callable[[Op], int]) -> Bounding:
    """For an op whose last result is a position along this dimension of its operand."""

    def bounds(op: Op, *_: Interval | None) -> list[Interval | None]:
        return [*[None] * (len(op.results) - 1), Interval.of(0, op.operands[0].shape[dim(op)] - 1)]

    return bounds


def reordered(op: Op, *operands: Interval | None) -> list[Interval | None]:
    """For an op whose every result holds the elements of one operand."""
    return [x and x.overall() for x in operands]


ELEMENTWISE: dict[str, Bounding] = {
    "add": _sum(np.add),
    "sub": _sum(np.subtract),
    "mul": _arithmetic(np.multiply),
    "div": _quotient,
    "rem": _remainder,
    "neg": _if_known(lambda x: Interval(-x.high, -x.low)),
    "abs": _if_known(lambda x: Interval(np.abs(np.clip(0, *x)), np.maximum(-x.low, x.high))),
    "max": _extreme(np.maximum),
    "min": _extreme(np.minimum),
    "clamp": _rising(lambda least, x, most: np.minimum(np.maximum(x, least), most)),
    "sign": _rising(np.sign),
    "floor": _rising(np.floor),
    "ceil": _rising(np.ceil),
    "round": _if_known(lambda x: Interval(np.ceil(x.low - 0.5), np.floor(x.high + 0.5))),
    "lt": _if_known(_less),
    "gt": _if_known(lambda a, b: _less(b, a)),
    "ge": _if_known(lambda a, b: _not(_less(a, b))),
    "le": _if_known(lambda a, b: _not(_less(b, a))),
    "ne": _if_known(_differs),
    "eq": _if_known(lambda a, b: _not(_differs(a, b))),
    "and": _and,
    "or": _on_bools(_rising(np.maximum)),
    "not": _on_bools(_if_known(_not)),
    "select_n": _selected,
    "convert_element_type": _converted,
}
