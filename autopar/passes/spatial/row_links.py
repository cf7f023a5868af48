"""Says which row goes where, for ops that only copy or add up whole rows along one dimension."""

from __future__ import annotations

import math
from collections.abc import Sequence
from typing import NamedTuple

import numpy as np

from autopar.ir.program import Op, Value
from autopar.layouts.layout import Shape
from autopar.rules.boxes import with_entry
from autopar.spmd.geometry import Boxes
from autopar.spmd.rewriter import Rewriter


class Link(NamedTuple):
    """Rows of an operand, and the rows of a result into which they go."""

    operand: Value
    result: Value
    old: np.ndarray
    new: np.ndarray


class Rows(NamedTuple):
    """The rows of any array that has this shape but for its size along `dim`, or is a reshape of
    one."""

    shape: Shape
    dim: int

    def count(self, value: Value) -> int:
        return value.size // math.prod(with_entry(self.shape, self.dim, 1))

    def is_plain(self, value: Value) -> bool:
        return value.shape == with_entry(self.shape, self.dim, self.count(value))

    def lie_along(self, value: Value, dims: Sequence[int]) -> bool:
        """Whether these dimensions of a value, but for those of size 1, are just its rows."""
        wide = [dim for dim in dims if value.shape[dim] > 1]
        if len(wide) != 1:
            return not wide
        before = math.prod(value.shape[: wide[0]]) == math.prod(self.shape[: self.dim])
        return before and value.shape[wide[0]] == self.count(value)

    def links(self, op: Op, rewriter: Rewriter) -> list[Link] | None:
        """None for any other op. The rows that no link writes hold the op's fill, or zeros."""
        if len(op.results) == 0 or not rewriter.may_restate(op):
            return None
        if boxes := rewriter.boxes(op):
            return self._copied(op, boxes)
        traits, y = rewriter.meaning(op), op.results[0]
        every = np.arange(self.count(y))
        if is_sum(op, rewriter):
            return [Link(x, y, every, every) for x in op.operands]
        if len(op.operands) != 1 or not (traits.repeats or traits.sums):
            return None
        (x,) = op.operands
        dims = traits.repeats(op) if traits.repeats else traits.sums and traits.sums(op)
        if dims is None or not self.lie_along(x if traits.sums else y, dims) or not y.size:
            return None
        if x.size == y.size:
            return [Link(x, y, every, every)]
        old = np.arange(self.count(x))
        return [Link(x, y, *np.broadcast_arrays(old, every))]

    def _copied(self, op: Op, boxes: Boxes) -> list[Link] | None:
        dim, links = self.dim, []
        if op.results[0].ndim != len(self.shape):
            return None
        for copy in boxes.copies:
            x, y, rows = op.operands[copy.source], op.results[copy.target], copy.size[dim]
            is_whole = copy.size == with_entry(self.shape, dim, rows) and {*boxes.mirrored} <= {dim}
            if not (is_whole and self.is_plain(x) and self.is_plain(y)):
                return None
            old, new = (start[dim] + np.arange(rows) for start in copy[2:4])
            links.append(Link(x, y, x.shape[dim] - 1 - old if boxes.mirrored else old, new))
        return links


def is_sum(op: Op, rewriter: Rewriter) -> bool:
    """Whether an op adds up arrays of one shape."""
    adds = op.operands and len(rewriter.meaning(op).addends) == len(op.operands)
    return bool(adds) and all(x.shape == op.results[0].shape for x in op.operands)
