"""Folds a pad before a convolution or a pooling, or a crop after it, into its own padding.

The halo exchange then does the work, and no array of n + 2 rows has to be split.
"""

from __future__ import annotations

from collections import Counter
from collections.abc import Sequence
from typing import NamedTuple

from autopar.exchange.device import neutral
from autopar.exchange.routing import Copy
from autopar.layouts.layout import Reduction
from autopar.program.ir import Op, Program, Value
from autopar.rules.boxes import Splice
from autopar.spmd.rewriter import Rewriter

_PADDED_WITH: dict[str, Reduction] = {
    "conv_general_dilated": "sum",
    "reduce_window_sum": "sum",
    "reduce_window_max": "max",
    "reduce_window_min": "min",
}


class _Slides(NamedTuple):
    """Each list has one entry for each of the op's pairs of paddings."""

    operand_dims: Sequence[int]
    result_dims: Sequence[int]
    dilations: Sequence[int]


def _slides(op: Op) -> _Slides:
    if op.name == "conv_general_dilated":
        x_dims, _, y_dims = op.params["dimension_numbers"]
        return _Slides(x_dims[2:], y_dims[2:], op.params["lhs_dilation"])
    dims = range(op.results[0].ndim)
    return _Slides(dims, dims, op.params["base_dilation"])


def fold_into_padding(block: Program, rewriter: Rewriter) -> None:
    def is_windowed(op: Op) -> bool:
        return op.name in _PADDED_WITH and rewriter.may_restate(op)

    uses = Counter(value for op in block.ops for value in op.operands) + Counter(block.outputs)
    for index, op in enumerate(block.ops):
        if is_windowed(op):
            _fold_pad(op, rewriter)
        elif op.operands and (maker := op.operands[0].producer) and is_windowed(maker):
            cropped = _fold_crop(maker, op, rewriter) if uses[op.operands[0]] == 1 else None
            block.ops[index] = cropped or op


def _one_box(op: Op | None, rewriter: Rewriter) -> tuple[Value, Copy, Value | None] | None:
    """The source, the copy and the fill of an op that pads or crops one array."""
    splice = Splice.of(op, rewriter)
    if op is None or splice is None or len(splice.parts) != 1 or len(op.results) != 1:
        return None
    return *splice.parts[0], splice.fill


def _margins(value: Value, start: Sequence[int], copy: Copy) -> list[tuple[int, int]]:
    """How much of an array lies before and after a box."""
    return [(a, n - a - k) for a, n, k in zip(start, value.shape, copy.size, strict=True)]


def _fold_pad(op: Op, rewriter: Rewriter) -> None:
    padded, slides = op.operands[0], _slides(op)
    if not (box := _one_box(padded.producer, rewriter)):
        return
    x, copy, fill = box
    if fill and rewriter.scalar(fill) != neutral(_PADDED_WITH[op.name], x.dtype):
        return
    added, dropped = _margins(padded, copy.target_start, copy), _margins(x, copy.source_start, copy)
    changed = [dim for dim in range(x.ndim) if any(added[dim] + dropped[dim])]
    helps = any(rewriter.divides_better(x.shape[dim], padded.shape[dim]) for dim in changed)
    if not helps or not set(changed) <= set(slides.operand_dims):
        return
    padding = []
    for dim, step, own in zip(
        slides.operand_dims, slides.dilations, op.params["padding"], strict=True
    ):
        sides = list(zip(own, added[dim], dropped[dim], strict=True))
        if any(less and (more or width > 0) for width, more, less in sides):
            return  # padding would uncover what was dropped
        padding.append(tuple(width + (more - less) * step for width, more, less in sides))
    op.operands[0], op.params = x, op.params | {"padding": tuple(padding)}


def _fold_crop(op: Op, crop: Op, rewriter: Rewriter) -> Op | None:
    box, slides = _one_box(crop, rewriter), _slides(op)
    if not box or box[0] is not op.results[0] or box[1].size != crop.results[0].shape:
        return None
    (y,), copy = op.results, box[1]
    dropped = _margins(y, copy.source_start, copy)
    changed = [dim for dim in range(y.ndim) if any(dropped[dim])]
    helps = any(rewriter.divides_better(copy.size[dim], y.shape[dim]) for dim in changed)
    if not helps or not set(changed) <= set(slides.result_dims):
        return None
    rows = zip(slides.result_dims, op.params["window_strides"], op.params["padding"], strict=True)
    padding = tuple(
        (low - dropped[dim][0] * stride, high - dropped[dim][1] * stride)
        for dim, stride, (low, high) in rows
    )
    cropped = op.copy(list(op.operands), crop.results)
    cropped.params = op.params | {"padding": padding}
    return cropped
