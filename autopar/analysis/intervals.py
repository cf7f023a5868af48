"""Works out between which numbers each element of a value lies, from its ops' rules.

The bounds hold for any data, and however XLA rounds.
"""

from __future__ import annotations

from collections.abc import Callable, Iterator, Sequence

import numpy as np

from autopar.ir.program import Op, Program, Value
from autopar.spmd.geometry import Boxes
from autopar.spmd.intervals import Interval, limits
from autopar.spmd.rewriter import Rewriter, attributes_for
from autopar.spmd.rule import value_at
from autopar.traversal import post_order

_MOST_ELEMENTS = 2**22  # that have bounds of their own
_DEPTH = 4  # of the ops before a choice that are tried for each sign of a value


class Intervals:
    """An integer always has one. A float has none unless it is sure to be finite."""

    def __init__(self, block: Program, rewriter: Rewriter) -> None:
        self._rewriter = rewriter
        self._known: dict[Value, Interval | None] = {}
        self._passed: dict[Value, Value] = {  # across the edge of a region, but not as a carry
            target: value_at(port.sources[0])
            for op in block.walk()
            if (ports := rewriter.meaning(op).ports)
            for port in ports(op)
            for target in port.targets
            if len(port.sources) == 1
        }

    def of(self, value: Value) -> Interval | None:
        known = self._known
        for x in post_order([value], lambda x: () if x in known else self._needs(x)):
            if x not in known:
                with np.errstate(all="ignore"):
                    known[x] = self._derived(x)
        return known[value]

    def _needs(self, value: Value) -> Sequence[Value]:
        if value in self._passed:
            return [self._passed[value]]
        if (op := value.producer) is None:
            return []
        traits = self._rewriter.meaning(op)
        return op.operands if traits.bounds or traits.moves_data else []

    def _derived(self, value: Value) -> Interval | None:
        if not value.size or getattr(value.dtype, "kind", "") not in ("b", "i", "u", "f"):
            return None
        op, constant = value.producer, self._rewriter.constant(value)
        if constant is not None and value.size <= _MOST_ELEMENTS:
            return _fitted(_exactly(constant), value)
        if source := self._passed.get(value):
            return _fitted(_across_edge(self._known[source], source, value), value)
        if op is None or not all(x.size for x in op.operands):
            return _fitted(None, value)
        found = self._result(op, value, self._known.__getitem__)
        is_choice = op.operands and op.operands[0].dtype == np.bool_ and len(op.operands) > 2
        for pivot in self._pivots(op.operands[0], _DEPTH - 1) if found and is_choice else ():
            found = self._by_sign(value, pivot, found)
        return found

    def _result(
        self, op: Op, value: Value, bounds_of: Callable[[Value], Interval | None]
    ) -> Interval | None:
        traits, found = self._rewriter.meaning(op), None
        operands = [bounds_of(x) for x in self._needs(value)]
        if traits.pointwise and value.size > _MOST_ELEMENTS:
            operands = [x and x.overall() for x in operands]
        if traits.bounds:
            found = traits.bounds(op, *operands)[op.results.index(value)]
        elif not op.operands and traits.evaluate and value.size <= _MOST_ELEMENTS:
            given = attributes_for(op, traits.evaluate)
            contents = None if given is None else traits.evaluate(**given)
            found = None if contents is None else _exactly(np.asarray(contents))
        elif traits.moves_data and all(operands):
            found = self._moved(op, value, [x for x in operands if x])
        return _fitted(found, value)

    def _moved(self, op: Op, value: Value, operands: Sequence[Interval]) -> Interval:
        """The bounds move as the elements do. A new element is a copy of some operand's, or 0."""
        traits, boxes = self._rewriter.meaning(op), self._rewriter.boxes(op)
        if traits.pointwise and len(operands) == 1:
            return operands[0]
        is_small = all(x.size <= _MOST_ELEMENTS for x in op.operands)
        sides = [
            [np.broadcast_to(x[end], of.shape) for x, of in zip(operands, op.operands, strict=True)]
            for end in (0, 1)
        ]
        if boxes and is_small and value.size <= _MOST_ELEMENTS:
            return Interval(
                *(_copied(boxes, side, op.results.index(value), value) for side in sides)
            )
        given = attributes_for(op, traits.evaluate) if traits.evaluate else None
        if traits.evaluate and given is not None and is_small and any(x.low.ndim for x in operands):
            return Interval(*(traits.evaluate(*side, **given) for side in sides))
        ends = [end for x in operands for end in x.overall()]
        return Interval.hull(*ends, *([] if traits.evaluate else [np.zeros(())]))

    def _pivots(self, value: Value, depth: int) -> Iterator[Value]:
        """The integers behind an undecided condition whose sign is not known."""
        op, bounds = value.producer, self._known.get(value)
        if bounds is None or (bounds.low == bounds.high).all():
            return
        if value.dtype.kind in "iu" and (np.sign(bounds.low) != np.sign(bounds.high)).any():
            yield value
        for x in op.operands if depth and op and self._is_arithmetic(op) else ():
            yield from self._pivots(x, depth - 1)

    def _is_arithmetic(self, op: Op) -> bool:
        traits = self._rewriter.meaning(op)
        return traits.pointwise and traits.bounds is not None

    def _by_sign(self, value: Value, pivot: Value, found: Interval | None) -> Interval | None:
        """Narrower bounds, from each sign of the pivot in turn. `//` and `%` choose by sign, and
        intervals alone would allow each of their branches for any operand."""
        whole = self._known[pivot]
        assert whole is not None and found is not None

        def within(case: Interval, x: Value, depth: int) -> Interval | None:
            op = x.producer
            if x is pivot or not depth or op is None or not self._is_arithmetic(op):
                return case if x is pivot else self._known[x]
            return self._result(op, x, lambda operand: within(case, operand, depth - 1))

        below, zero, above = (np.clip(number, *whole) for number in (-1.0, 0.0, 1.0))
        signs = Interval(whole.low, below), Interval(zero, zero), Interval(above, whole.high)
        cases = [within(case, value, _DEPTH) for case in signs]
        if not all(cases):
            return found
        low, high = Interval.hull(*(end for case in cases if case for end in case))
        return Interval(np.maximum(low, found.low), np.minimum(high, found.high))


def _exactly(contents: np.ndarray) -> Interval | None:
    numbers = _compact(np.asarray(contents)).astype(np.float64)
    return Interval(numbers, numbers) if (np.abs(numbers) < 2**53).all() else None


def _compact(x: np.ndarray) -> np.ndarray:
    """Without the repeats of a broadcast."""
    return np.asarray(x[tuple(slice(None if stride else 1) for stride in x.strides)])


def _fitted(exact: Interval | None, value: Value) -> Interval | None:
    """Allows for the range of the value's type, beyond which it overflows or wraps around."""
    dtype = value.dtype
    if exact:
        ends = (np.broadcast_to(end, value.shape) if np.ndim(end) else end for end in exact)
        exact = Interval(*map(_compact, np.broadcast_arrays(*ends)))
    if dtype.kind == "f":
        if exact is None or dtype.itemsize < 4:
            return None
        info = np.finfo(dtype)
        low, high = (np.where(np.abs(end) < info.tiny, 0, end) for end in exact)  # may be flushed
        low, high = np.minimum(low, exact.low), np.maximum(high, exact.high)
        return Interval(low, high) if (np.maximum(-low, high) < info.max).all() else None
    return exact if exact and exact.within(*limits(dtype)) else limits(dtype)


def _across_edge(bounds: Interval | None, source: Value, target: Value) -> Interval | None:
    """A scan's stack has one more dimension than its rows, in front."""
    if bounds is None or bounds.low.ndim + bounds.high.ndim == 0 or source.ndim == target.ndim:
        return bounds
    if source.ndim < target.ndim:
        return Interval(bounds.low[None], bounds.high[None])
    return Interval(bounds.low.min(0), bounds.high.max(0))


def _copied(boxes: Boxes, operands: Sequence[np.ndarray], index: int, value: Value) -> np.ndarray:
    result = np.full(value.shape, operands[-1] if boxes.fills else 0.0)
    for copy in boxes.copies:
        if copy.target == index:
            old, new = (tuple(map(slice, at, np.add(at, copy.size))) for at in copy[2:4])
            result[new] = np.flip(operands[copy.source], boxes.mirrored)[old]
    return result
