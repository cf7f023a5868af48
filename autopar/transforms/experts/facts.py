"""What is known of a program's values whatever its inputs: where they come from, and their bounds.

Nothing is evaluated element by element, as a step can have hundreds of millions of rows.
"""

from __future__ import annotations

import math
from collections.abc import Hashable, Sequence
from typing import NamedTuple

import numpy as np

from autopar.ir.program import Op, Value
from autopar.spmd.graph import Graph
from autopar.spmd.intervals import Interval, is_whole, limits
from autopar.spmd.rewriter import Rewriter
from autopar.spmd.routing import Count, Part, Sort
from autopar.transforms.tiling.cuts import Cut, cut_step

Path = tuple[Op, ...]  # the scans that have stacked or sliced a value, in turn
_DEEPEST = 4  # of the ops between a broadcast and a value that is seen to repeat one row


class Known(NamedTuple):
    """Interval on whole numbers. With `cases`, the interval has a row for each group, that is, each
    equal part of the flattened value, and in it two cases, into which its elements fall."""

    interval: Interval
    cases: int = 0  # values with the same number have the same elements in each case
    is_count: bool = False  # each element is its own position


class Facts:
    def __init__(self, graph: Graph, groups: int) -> None:
        self.graph, self.groups = graph, groups
        self.reader = Rewriter(graph.mesh, graph.rules)
        self.known: dict[Value, Known] = {}
        self._cases: dict[Hashable, int] = {}
        self.same: dict[Value, Value] = {}  # an earlier value with its elements, in their order
        self.homes: dict[Value, tuple[Value, Path]] = {}

    def part(self, op: Op) -> Part | None:
        describe = self.reader.meaning(op).routing
        return describe(op) if describe else None

    def repeats(self, op: Op) -> Sequence[int] | None:
        describe = self.reader.meaning(op).repeats
        return describe(op) if describe else None

    def home(self, value: Value) -> tuple[Value, Path]:
        """The value that this one is handed on from, and the way that it took."""
        return self.homes.get(value, (value, ()))

    def of(self, value: Value) -> Known | None:
        home, _ = self.home(value)
        if home in self.known and home.ndim == value.ndim:
            return self.known[home]
        return Known(limits(value.dtype)) if is_whole(value.dtype) else None

    def number(self, value: Value) -> int | None:
        known = self.of(value)
        return known.interval.number() if known else None

    def is_count(self, value: Value, end: int) -> bool:
        known = self.of(value)
        return bool(known and known.is_count and value.size == end)

    def stays_home(self, indices: Value, rows: int, groups: int) -> bool:
        """Whether each group of the indices reaches only its own part of so many rows."""
        known = self.of(indices)
        if not known or not known.cases or rows % groups:
            return False
        ends = (np.broadcast_to(end, (self.groups, 2)) for end in known.interval)
        starts = np.arange(groups)[:, None] * (rows // groups)
        by_group = Interval(*(end.reshape(groups, -1) for end in ends))
        return by_group.within(starts, starts + rows // groups - 1)

    def is_uniform(self, value: Value, dim: int, depth: int = _DEEPEST) -> bool:
        """Whether all its rows along a dimension are equal."""
        if self.number(value) is not None:
            return True
        home, _ = self.home(value)
        node, position = self.graph.made_by[home]
        if not depth or node.role != "op" or home.ndim != value.ndim:
            return False
        if node.traits.stateful or node.op.has_effects:
            return False
        step = cut_step(node, len(node.op.operands) + position, Cut(dim), self.graph.rules)
        if not step or step.by_position or step.size != value.shape[dim]:
            return False
        return all(
            self.is_uniform(x, cut.dim, depth - 1)
            for x, cut in zip(node.op.operands, step.operands, strict=True)
            if isinstance(cut, Cut)
        )

    def learn(self, op: Op) -> None:
        if not op.results or not (y := op.results[-1]).size:
            return
        meaning, part, known, same = self.reader.meaning(op), self.part(op), None, None
        if not y.ndim and (constant := self.reader.scalar(y)) is not None:
            if float(constant).is_integer() and abs(float(constant)) < 2**53:
                known = Known(Interval.of(constant, constant))
        elif isinstance(part, Count):
            known = self._counted(y, part.dim)
        elif isinstance(part, Sort):
            for x, result in zip(op.operands, op.results, strict=True):
                if own := self.of(x):
                    self.known[result] = Known(own.interval.overall())
        elif (repeated := self.repeats(op)) is not None:
            known = self._repeated(op, repeated)
            same = None if repeated else op.operands[0]
        elif meaning.pointwise:
            known, same = self._pointwise(op)
        elif meaning.bounds:  # such as a position, whatever the operands hold
            known = (any_data := meaning.bounds(op, *[None] * len(op.operands))[-1]) and Known(
                any_data
            )
        elif meaning.boxes:
            known = self._copied(op)
        if known and known.interval.within(*limits(y.dtype)):
            self.known[y] = known
            if same:
                self.same[y] = same

    def bounds(self, op: Op, operands: Sequence[Interval]) -> Interval | None:
        """Of a pointwise op on whole numbers, if its result is whole too."""
        meaning = self.reader.meaning(op)
        stays_whole = is_whole(op.results[0].dtype) or meaning.moves_data
        if not (meaning.pointwise and meaning.bounds and stays_whole):
            return None
        with np.errstate(all="ignore"):
            return meaning.bounds(op, *operands)[0]

    def rearranged(self, known: Known, how: Hashable) -> Known:
        """Values that are rearranged alike, such as the copies of a broadcast, stay aligned."""
        return known._replace(cases=known.cases and self._named((known.cases, how)))

    def _named(self, cases: Hashable) -> int:
        return self._cases.setdefault(cases, len(self._cases) + 1)

    def _counted(self, y: Value, dim: int) -> Known:
        """Zero is a case of its own, as floor division tests for it."""
        rows, rest = divmod(y.shape[0], self.groups)
        if rest or dim:
            return Known(Interval.of(0, y.shape[dim] - 1))
        starts = np.arange(self.groups)[:, None] * rows
        firsts, lasts = np.array([[0, min(rows - 1, 1)]]), np.array([[0, rows - 1]])
        interval = Interval.of(starts + firsts, starts + lasts)
        return Known(interval, self._named(y.shape), y.size == y.shape[0])

    def _repeated(self, op: Op, repeated: Sequence[int]) -> Known | None:
        if (known := self.of(op.operands[0])) is None:
            return None
        if not repeated:
            return self.rearranged(known, op.kind())
        if math.prod(op.results[0].shape[: min(repeated)]) % self.groups:
            return Known(known.interval.overall())
        return self.rearranged(known, op.kind())._replace(is_count=False)

    def _copied(self, op: Op) -> Known | None:
        """What the boxes leave out is zero."""
        given = [own.interval.overall() for x in op.operands if (own := self.of(x))]
        ends = [np.zeros(()), *(end for interval in given for end in interval)]
        return Known(Interval.hull(*ends)) if len(given) == len(op.operands) else None

    def _pointwise(self, op: Op) -> tuple[Known | None, Value | None]:
        y = op.results[0]
        known = {x: own for x in op.operands if (own := self.of(x))}
        if not known.keys() >= {*op.operands}:
            return None, None

        def has_cases(x: Value) -> bool:
            by_rows = x.shape[:1] == y.shape[:1] != () and x.shape[0] % self.groups == 0
            return known[x].cases > 0 and (x.shape == y.shape or by_rows)

        cases = next((known[x].cases for x in known if has_cases(x)), 0)
        given: dict[Value | tuple[Value, Path], Interval] = {}
        for x, own in known.items():
            aligned = own.cases == cases and has_cases(x)
            given.setdefault(
                self.home(x), Interval(*own.interval) if aligned else own.interval.overall()
            )
        interval = self.bounds(op, [given[self.home(x)] for x in op.operands])
        if interval is None:
            return None, None
        same = next(
            (x for x in known if given[self.home(x)] is interval and x.size == y.size), None
        )
        return Known(interval, cases, same is not None and known[same].is_count), same
