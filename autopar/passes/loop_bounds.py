"""Reads from a while loop's condition how often it can run. Only forecasts rest on that.

while (i < 2048) & ~done: i += 1  ->  at most 2,048 times
"""

from __future__ import annotations

import math

from autopar.analysis.intervals import Intervals
from autopar.ir.loops import Iterations
from autopar.ir.program import Op, Program, Value
from autopar.spmd.rewriter import Rewriter

_MOST = 10**6  # a larger bound only guards against running for ever
_NEGATED = {"lt": "ge", "le": "gt", "gt": "le", "ge": "lt", "eq": "ne", "ne": "eq"}
_SWAPPED = {"lt": "gt", "le": "ge", "gt": "lt", "ge": "le", "eq": "eq", "ne": "ne"}
_COPIES = ("convert_element_type", "broadcast_in_dim", "reshape", "squeeze")


def bound_loops(program: Program, rewriter: Rewriter) -> None:
    loops = [op for op in program.walk() if op.name == "while" and "_iterations" not in op.params]
    intervals = Intervals(program, rewriter) if loops else None
    for op in loops:
        assert intervals is not None
        if (most := _Loop(op, intervals).most(op.regions[0].outputs[0], True)) <= _MOST:
            op.params = op.params | {"_iterations": Iterations(int(most), "bound")}


class _Loop:
    def __init__(self, op: Op, intervals: Intervals) -> None:
        (test, body), consts, self._intervals = op.regions, op.params["consts"], intervals
        carries = (side[consts:] for side in (test.inputs, op.operands, body.inputs))
        self._carries = {x: rest for x, *rest in zip(*carries, body.outputs, strict=True)}

    def most(self, flag: Value, value: bool) -> float:
        """The iterations for which a flag of the condition can keep this value."""
        if (op := _origin(flag).producer) is None:
            return math.inf
        if op.name in ("not", "reduce_or", "reduce_and"):
            return self.most(op.operands[0], value != (op.name == "not"))
        if op.name in ("and", "or"):
            needs_both = (op.name == "and") == value
            return (min if needs_both else max)(self.most(x, value) for x in op.operands)
        if op.name not in _NEGATED:
            return math.inf
        (a, b), relation = op.operands, op.name if value else _NEGATED[op.name]
        return min(self._counted(a, relation, b), self._counted(b, _SWAPPED[relation], a))

    def _counted(self, counter: Value, relation: str, limit: Value) -> float:
        if (counter := _origin(counter)) not in self._carries:
            return math.inf
        start, old, new = self._carries[counter]
        step = self._step(old, new)
        if not step or relation not in ("ne", *(("lt", "le") if step > 0 else ("gt", "ge"))):
            return math.inf
        if (limit := _origin(limit)) in self._carries:
            limit, *ends = self._carries[limit]
            if self._step(*ends) != 0:
                return math.inf
        if step > 0:  # from a position that is not known, such as a prompt's end, as from 0
            distance = self._range(limit)[1] - (
                low if (low := self._range(start)[0]) > -_MOST else 0
            )
        else:
            distance = self._range(start)[1] - self._range(limit)[0]
        if not math.isfinite(steps := distance / abs(step)):
            return math.inf
        return max(math.floor(steps) + 1 if relation in ("le", "ge") else math.ceil(steps), 0)

    def _step(self, old: Value, new: Value) -> float | None:
        """What an iteration adds to a carry, if that is a constant. An example may also stay."""
        if (new := _origin(new)) is old:
            return 0
        if (op := new.producer) and op.name == "select_n":
            steps = {self._step(old, x) for x in op.operands[1:]}
            return None if None in steps or len(steps - {0}) > 1 else sum(filter(None, steps))
        if op and op.name in ("add", "sub"):
            for own, added in (op.operands, op.operands[::-1])[: 1 + (op.name == "add")]:
                low, high = self._range(added)
                if _origin(own) is old and low == high:
                    return low if op.name == "add" else -low
        return None

    def _range(self, value: Value) -> tuple[float, float]:
        found = self._intervals.of(value)
        return (float(found.low.min()), float(found.high.max())) if found else (-math.inf, math.inf)


def _origin(value: Value) -> Value:
    while (op := value.producer) and op.name in _COPIES:
        value = op.operands[0]
    return value
