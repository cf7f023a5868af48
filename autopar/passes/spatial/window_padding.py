"""Folds a zero pad before a convolution or a pooling, or a crop after it, into its own padding.

    conv(pad(x, 1), w, "VALID")  ->  conv(x, w, padding=1)

The halo exchange then does the work, and no array of n + 2 rows has to be split.
"""

from __future__ import annotations

from collections import Counter
from collections.abc import Sequence

from autopar.exchange.device import neutral
from autopar.exchange.routing import Copy
from autopar.ir.program import Op, Program, Value
from autopar.rules.boxes import Splice
from autopar.spmd.geometry import Window
from autopar.spmd.rewriter import Rewriter


def fold_into_padding(block: Program, rewriter: Rewriter) -> None:
    def window_of(op: Op) -> Window | None:
        describe = rewriter.meaning(op).window
        return describe(op) if describe and rewriter.may_restate(op) else None

    uses = Counter(value for op in block.ops for value in op.operands) + Counter(block.outputs)
    for index, op in enumerate(block.ops):
        maker = op.operands[0].producer if op.operands and uses[op.operands[0]] == 1 else None
        if window := window_of(op):
            _fold_pad(op, window, rewriter)
        elif maker and (window := window_of(maker)):
            block.ops[index] = _fold_crop(maker, window, op, rewriter) or op


def splits_as_well(size: int, other: int, rewriter: Rewriter) -> bool:
    """Whether the mesh can split `size`, and no fewer ways than `other`. Even a pad that it does
    divide would shift rows from device to device."""
    return rewriter.divides_better(size, 1) and not rewriter.divides_better(other, size)


def _one_box(op: Op | None, rewriter: Rewriter) -> tuple[Value, Copy, Value | None] | None:
    """The source, the copy and the fill of an op that pads or crops one array."""
    splice = Splice.of(op, rewriter)
    if op is None or splice is None or len(splice.parts) != 1 or len(op.results) != 1:
        return None
    return *splice.parts[0], splice.fill


def _margins(value: Value, start: Sequence[int], copy: Copy) -> list[tuple[int, int]]:
    """How much of an array lies before and after a box."""
    return [(a, n - a - k) for a, n, k in zip(start, value.shape, copy.size, strict=True)]


def _fold_pad(op: Op, window: Window, rewriter: Rewriter) -> None:
    padded = op.operands[0]
    if not (box := _one_box(padded.producer, rewriter)):
        return
    x, copy, fill = box
    if fill and rewriter.scalar(fill) != neutral(window.pads_for, x.dtype):
        return
    added, dropped = _margins(padded, copy.target_start, copy), _margins(x, copy.source_start, copy)
    changed = [dim for dim in range(x.ndim) if any(added[dim] + dropped[dim])]
    helps = any(splits_as_well(x.shape[dim], padded.shape[dim], rewriter) for dim in changed)
    if not helps or not set(changed) <= set(window.operand_dims):
        return
    padding = []
    for dim, step, own in zip(window.operand_dims, window.dilations, window.padding, strict=True):
        sides = list(zip(own, added[dim], dropped[dim], strict=True))
        if any(less and (more or width > 0) for width, more, less in sides):
            return  # padding would uncover what was dropped
        low, high = (width + (more - less) * step for width, more, less in sides)
        padding.append((low, high))
    op.operands[0], op.params = x, op.params | window.params(tuple(padding))


def _fold_crop(op: Op, window: Window, crop: Op, rewriter: Rewriter) -> Op | None:
    box = _one_box(crop, rewriter)
    if not box or box[0] is not op.results[0] or box[1].size != crop.results[0].shape:
        return None
    (y,), copy = op.results, box[1]
    dropped = _margins(y, copy.source_start, copy)
    changed = [dim for dim in range(y.ndim) if any(dropped[dim])]
    helps = any(splits_as_well(copy.size[dim], y.shape[dim], rewriter) for dim in changed)
    if not helps or not set(changed) <= set(window.result_dims):
        return None
    rows = zip(window.result_dims, window.strides, window.padding, strict=True)
    padding = tuple(
        (low - dropped[dim][0] * stride, high - dropped[dim][1] * stride)
        for dim, stride, (low, high) in rows
    )
    cropped = op.copy(list(op.operands), crop.results)
    cropped.params = op.params | window.params(padding)
    return cropped
