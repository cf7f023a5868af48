"""Slices, pads, concatenations, splits and reversals, all described as copies of boxes."""

from __future__ import annotations

import math
from collections.abc import Iterable, Sequence
from typing import NamedTuple

import numpy as np

from autopar.exchange.routing import Copy
from autopar.ir.program import Op, Origin, Value
from autopar.layouts.layout import Shape
from autopar.spmd.geometry import Boxes
from autopar.spmd.rewriter import SPLICE, Rewriter

Part = tuple[Value, Copy]  # a copy, with the array that it reads
# An op with more arrays is left as it is: reading all of it for each of them would be quadratic.
_MOST_ARRAYS = 64


def moved_dims(op: Op, boxes: Boxes) -> list[int]:
    """The dimensions along which some element changes its place, or is dropped."""
    arrays = [value for value in (*op.operands, *op.results) if value.ndim]
    return [
        dim
        for dim, size in enumerate(op.results[0].shape)
        if dim in boxes.mirrored
        or any(value.shape[dim] != size for value in arrays)
        or any(copy.size[dim] != size for copy in boxes.copies)
    ]


class Splice(NamedTuple):
    """Boxes apart from any op, as rewrites handle them."""

    parts: Sequence[Part]
    fill: Value | None = None

    @staticmethod
    def of(op: Op | None, rewriter: Rewriter) -> Splice | None:
        """None unless `op` copies boxes forwards, and may be restated."""
        if op is None or len(op.operands) + len(op.results) > _MOST_ARRAYS:
            return None
        if (boxes := rewriter.boxes(op)) is None or boxes.mirrored or not rewriter.may_restate(op):
            return None
        parts = [(op.operands[copy.source], copy) for copy in boxes.copies if all(copy.size)]
        if not parts or not all(result.size for result in op.results):
            return None
        return Splice(parts, op.operands[-1] if boxes.fills else None)

    def making(self, results: list[Value], origin: Origin) -> Op:
        parts = [(value, copy) for value, copy in self.parts if all(copy.size)]
        sources = list(dict.fromkeys(value for value, _ in parts))
        copies = tuple(copy._replace(source=sources.index(value)) for value, copy in parts)
        covered = sum(math.prod(copy.size) for copy in copies) == sum(y.size for y in results)
        rest = [] if self.fill is None or covered else [self.fill]
        params = {"boxes": Boxes(copies, fills=bool(rest))}
        return Op(SPLICE, [*sources, *rest], results, params, origin)


def all_of(shape: Shape, source: int = 0, target: int = 0) -> Copy:
    """The copy of a whole array to the start of another."""
    return Copy(source, target, (0,) * len(shape), (0,) * len(shape), shape)


def with_entry(sizes: Shape, dim: int, size: int) -> Shape:
    return (*sizes[:dim], int(size), *sizes[dim + 1 :])


def as_shape(sizes: Iterable[int]) -> Shape:
    return tuple(map(int, sizes))


def slice_boxes(op: Op) -> Boxes | None:
    if not op.results[0].ndim or any(stride != 1 for stride in op.params["strides"] or ()):
        return None
    start = as_shape(op.params["start_indices"])
    return Boxes((all_of(op.results[0].shape)._replace(source_start=start),))


def pad_boxes(op: Op) -> Boxes | None:
    if not op.results[0].ndim:
        return None
    low, high, interior = np.array(op.params["padding_config"]).T
    if interior.any():
        return None
    size = op.operands[0].shape + np.minimum(low, 0) + np.minimum(high, 0)
    box = (as_shape(np.maximum(row, 0)) for row in (-low, low, size))
    return Boxes((Copy(0, 0, *box),), fills=True)


def _side_by_side(parts: Sequence[Value], axis: int) -> list[Shape]:
    """Where each part starts."""
    offsets = np.cumsum([0, *(part.shape[axis] for part in parts[:-1])])
    return [with_entry((0,) * parts[0].ndim, axis, offset) for offset in offsets]


def concatenate_boxes(op: Op) -> Boxes:
    starts = _side_by_side(op.operands, op.params["dimension"])
    copies = (all_of(x.shape, source=i) for i, x in enumerate(op.operands))
    return Boxes(tuple(copy._replace(target_start=starts[copy.source]) for copy in copies))


def split_boxes(op: Op) -> Boxes:
    starts = _side_by_side(op.results, op.params["axis"])
    copies = (all_of(y.shape, target=i) for i, y in enumerate(op.results))
    return Boxes(tuple(copy._replace(source_start=starts[copy.target]) for copy in copies))


def rev_boxes(op: Op) -> Boxes | None:
    shape = op.results[0].shape
    return Boxes((all_of(shape),), mirrored=tuple(op.params["dimensions"])) if shape else None
