"""Slices, pads, concatenations, splits and reversals, all described as copies of boxes."""

from __future__ import annotations

import math
from collections.abc import Callable, Iterable, Sequence
from typing import NamedTuple

import numpy as np

from autopar.exchange.routing import Copy
from autopar.layouts.layout import Shape
from autopar.program.ir import Op, Origin, Value
from autopar.spmd.rewriter import Rewriter


class Boxes(NamedTuple):
    """An op as copies from its operands to its results.

    If it `fills`, a last, 0-D operand fills what no copy writes. Else zeros do.
    """

    copies: tuple[Copy, ...]
    fills: bool = False
    mirrored: tuple[int, ...] = ()  # dimensions in which the operands are read backwards


Part = tuple[Value, Copy]  # a copy, with the array that it reads


def boxes_of(op: Op) -> Boxes | None:
    """None for other ops, and for those with strides or interior padding."""
    describe = _DESCRIPTIONS.get(op.name)
    return describe(op) if describe and op.results and op.results[0].ndim else None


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
        if op is None or op.name not in _DESCRIPTIONS or not rewriter.may_restate(op):
            return None
        if (boxes := boxes_of(op)) is None or boxes.mirrored:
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
        return Op("splice", [*sources, *rest], results, params, origin)


def all_of(shape: Shape, source: int = 0, target: int = 0) -> Copy:
    """The copy of a whole array to the start of another."""
    return Copy(source, target, (0,) * len(shape), (0,) * len(shape), shape)


def with_entry(sizes: Shape, dim: int, size: int) -> Shape:
    return (*sizes[:dim], int(size), *sizes[dim + 1 :])


def as_shape(sizes: Iterable[int]) -> Shape:
    return tuple(map(int, sizes))


def _slice(op: Op) -> Boxes | None:
    if any(stride != 1 for stride in op.params["strides"] or ()):
        return None
    start = as_shape(op.params["start_indices"])
    return Boxes((all_of(op.results[0].shape)._replace(source_start=start),))


def _pad(op: Op) -> Boxes | None:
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


def _concatenate(op: Op) -> Boxes:
    starts = _side_by_side(op.operands, op.params["dimension"])
    copies = (all_of(x.shape, source=i) for i, x in enumerate(op.operands))
    return Boxes(tuple(copy._replace(target_start=starts[copy.source]) for copy in copies))


def _split(op: Op) -> Boxes:
    starts = _side_by_side(op.results, op.params["axis"])
    copies = (all_of(y.shape, target=i) for i, y in enumerate(op.results))
    return Boxes(tuple(copy._replace(source_start=starts[copy.target]) for copy in copies))


def _rev(op: Op) -> Boxes:
    return Boxes((all_of(op.results[0].shape),), mirrored=tuple(op.params["dimensions"]))


_DESCRIPTIONS: dict[str, Callable[[Op], Boxes | None]] = {
    "slice": _slice,
    "pad": _pad,
    "concatenate": _concatenate,
    "split": _split,
    "rev": _rev,
    "splice": lambda op: op.params["boxes"],
}
