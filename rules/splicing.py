"""Static slices, pads, concatenations, splits and reversals: ops that only copy boxes.

Along a split dimension each box goes straight to its new owner by permutes. A `splice` is any set
of such copies; the rewrites make them.
"""

from __future__ import annotations

import dataclasses
import math
from collections.abc import Callable, Hashable, Sequence
from typing import Any

import jax.numpy as jnp
import numpy as np
from jax import Array, lax

from autopar.exchange.bits import from_bits, to_bits
from autopar.exchange.delivery import deliver
from autopar.exchange.routing import Copy, Route, Tiling, plan_route, tiling
from autopar.exchange.transfer import Transfer
from autopar.ir.program import Op, Value
from autopar.layouts.layout import Shape
from autopar.rules.boxes import (
    concatenate_boxes,
    moved_dims,
    pad_boxes,
    rev_boxes,
    slice_boxes,
    split_boxes,
    with_entry,
)
from autopar.rules.rewrites import strides
from autopar.rules.rewrites.fusion import cancel_reversals, fuse, skip_whole_part
from autopar.spmd.examples import Example, example
from autopar.spmd.geometry import Boxes
from autopar.spmd.rewriter import SPLICE
from autopar.spmd.rule import Padding, Rewrite, Rule, builtin
from autopar.spmd.signature import Label, Signature, Split, can_be_summed, signature
from autopar.spmd.site import Site

# A result too small to split is left a partial sum of what each device holds of it.
_MOVED = Split("sum", exchange=True, lenient=True, disjoint=True)


def _derive(op: Op, boxes: Boxes | None, is_periodic: strides.Periodic) -> Signature:
    rank = op.results[0].ndim
    dims: list[Label] = [d if boxes or is_periodic(op, d) else None for d in range(rank)]
    moved = moved_dims(op, boxes) if boxes else []
    arrays = [value for value in (*op.operands, *op.results) if value.ndim]
    if not all(value.size and can_be_summed(value) for value in arrays):
        dims, moved = [None if dim in moved else dim for dim in dims], []
    sizes: dict[Hashable, int] = {dim: _most_ways([x.shape[dim] for x in arrays]) for dim in moved}
    return signature(
        op,
        [dims[: value.ndim] for value in op.operands],
        [dims] * len(op.results),
        dict.fromkeys(moved, _MOVED),
        sizes=sizes,
        linear=[range(len(op.operands))],
    )


def _most_ways(sizes: Sequence[int]) -> int:
    """A moved dimension can be split if the mesh divides it in any one array."""
    return math.lcm(*sizes)


def _split_moves(site: Site, boxes: Boxes | None) -> list[int]:
    return [dim for dim in moved_dims(site.op, boxes) if site.axes(dim)] if boxes else []


def _route(site: Site, boxes: Boxes) -> Route:
    op, placement, mesh = site.op, site.placement, site.mesh
    sources = []
    for value, layout in zip(op.operands, placement.operands, strict=True):
        if value.ndim:
            spans = enumerate(tiling(value.shape, layout, mesh).spans)
            mirrored = (span._replace(mirrored=dim in boxes.mirrored) for dim, span in spans)
            sources.append(Tiling(tuple(mirrored)))
    moving = [axis for dim in _split_moves(site, boxes) for axis in site.axes(dim)]
    targets = (
        tiling(value.shape, layout, mesh)._replace(
            partial=tuple(axis for axis in moving if axis in layout.partial)
        )
        for value, layout in zip(op.results, placement.results, strict=True)
    )
    copies = tuple(copy for copy in boxes.copies if all(copy.size))
    return plan_route(copies, tuple(sources), tuple(targets), mesh)


def _allows(site: Site, boxes: Boxes | None) -> bool:
    """Each axis must split some array, and a fill value cannot be shared out over a partial sum."""
    _, operands, results = site.placement
    for dim in _split_moves(site, boxes):
        if not any(layout.dims and layout.dims[dim] for layout in (*operands, *results)):
            return False
        if boxes and boxes.fills and not all(layout.dims[dim] for layout in results):
            return False
    return True


def _exchange(site: Site, boxes: Boxes | None) -> list[Transfer]:
    if not boxes or not _split_moves(site, boxes):
        return []
    return _route(site, boxes).transfers(site.op.results[0].itemsize)


def _delivered(site: Site, boxes: Boxes, operands: Sequence[Array]) -> list[Array]:
    fill, results = operands[-1] if boxes.fills else 0, site.op.results
    blank = [jnp.full(site.result_shape(i), fill, y.dtype) for i, y in enumerate(results)]
    sources = [lax.rev(x, boxes.mirrored) for x in operands[: len(operands) - boxes.fills]]
    # As bits, since XLA may select narrow floats as wider ones, which changes their NaNs.
    bits = deliver(_route(site, boxes), [*map(to_bits, sources)], [*map(to_bits, blank)])
    return [from_bits(y, results[0].dtype) for y in bits]


def _slice_in_place(site: Site, x: Array) -> list[Array]:
    return site.bind(x, limit_indices=tuple(map(min, site.op.params["limit_indices"], x.shape)))


def _splice_in_place(site: Site, *operands: Array) -> list[Array]:
    boxes, count = site.op.params["boxes"], len(site.op.results)
    return [_assemble(site, boxes, operands, index) for index in range(count)]


def _assemble(site: Site, boxes: Boxes, operands: Sequence[Array], index: int) -> Array:
    """One result of a splice in which nothing leaves its device, in a form that XLA runs well."""
    shape, dtype = site.result_shape(index), site.op.results[index].dtype
    ours = (copy for copy in boxes.copies if copy.target == index)
    copies = [copy._replace(size=tuple(map(min, copy.size, shape))) for copy in ours]
    copies.sort(key=lambda copy: copy.target_start)
    covered = sum(math.prod(copy.size) for copy in copies) == math.prod(shape)
    cut = [dim for dim, size in enumerate(shape) if any(c.size[dim] != size for c in copies)]

    def part(copy: Copy) -> Array:
        return lax.slice(operands[copy.source], copy.source_start, _end(copy.source_start, copy))

    def stays(copy: Copy) -> bool:
        return operands[copy.source].shape == shape and copy.source_start == copy.target_start

    base = next((copy.source for copy in copies if covered and stays(copy)), None)
    if base is not None:
        result, rest = operands[base], [c for c in copies if c.source != base or not stays(c)]
    elif covered and len(cut) <= 1:
        return lax.concatenate([part(copy) for copy in copies], cut[0] if cut else 0)
    else:
        first, *rest = copies
        widths = zip(first.target_start, _end(first.target_start, first), shape, strict=True)
        fill = operands[-1] if boxes.fills else jnp.zeros((), dtype)
        result = lax.pad(part(first), fill, [(start, n - end, 0) for start, end, n in widths])
    for copy in rest:
        result = lax.dynamic_update_slice(result, part(copy), copy.target_start)
    return result


def _end(start: Shape, copy: Copy) -> Shape:
    return tuple(at + size for at, size in zip(start, copy.size, strict=True))


def _resized_slice(op: Op) -> dict[str, Any]:
    return {"limit_indices": tuple(map(min, op.params["limit_indices"], op.operands[0].shape))}


def _resized_splice(op: Op) -> dict[str, Any]:
    boxes, shapes = op.params["boxes"], [y.shape for y in op.results]
    copies = (c._replace(size=tuple(map(min, c.size, shapes[c.target]))) for c in boxes.copies)
    return {"boxes": boxes._replace(copies=tuple(copies))}


def _sliced_constant(
    x: np.ndarray, start_indices: Shape, limit_indices: Shape, strides: Shape = ()
) -> np.ndarray:
    return x[tuple(map(slice, start_indices, limit_indices, strides or [1] * x.ndim))]


def _mirror_boxes(op: Op, dim: int, boxes: Boxes) -> Op:
    def flipped(start: Shape, x: Value, copy: Copy) -> Shape:
        return with_entry(start, dim, x.shape[dim] - start[dim] - copy.size[dim])

    copies = tuple(
        copy._replace(
            source_start=flipped(copy.source_start, op.operands[copy.source], copy),
            target_start=flipped(copy.target_start, op.results[copy.target], copy),
        )
        if all(copy.size)
        else copy
        for copy in boxes.copies
    )
    if copies == boxes.copies:
        return op
    return Op(SPLICE, op.operands, op.results, {"boxes": boxes._replace(copies=copies)}, op.origin)


def _rule(
    shown: Example,
    describe: Callable[[Op], Boxes | None],
    rewrite: Rewrite = fuse,
    in_place: Callable[..., list[Array]] = Site.bind,
    is_periodic: strides.Periodic = lambda op, dim: False,
    resized: Callable[[Op], dict[str, Any]] = lambda op: {},
    mirrored: Callable[[Op, int], dict[str, Any]] = lambda op, dim: {},
    **traits: Any,
) -> Rule:
    """`describe` gives None for an op with strides, whose parameters `mirrored` then turns round.
    `in_place` runs the op if nothing is sent."""

    def mirror(op: Op, dim: int) -> Op:
        if boxes := describe(op):
            return _mirror_boxes(op, dim, boxes)
        return dataclasses.replace(op, params=op.params | mirrored(op, dim))

    def local(site: Site, *operands: Array) -> list[Array]:
        if (boxes := describe(site.op)) and _split_moves(site, boxes):
            return _delivered(site, boxes, operands)
        return in_place(site, *operands)

    return builtin(
        shown,
        lambda op: _derive(op, describe(op), is_periodic),
        local=local,
        exchange=lambda site: _exchange(site, describe(site.op)),
        allows=lambda site: _allows(site, describe(site.op)),
        rewrite=rewrite,
        boxes=describe,
        mirror=mirror,
        pieces=Padding(resized),
        moves_data=True,
        fuses=True,
        **traits,
    )


_ROLL = Boxes((Copy(0, 0, (0, 1), (0, 0), (4, 7)), Copy(0, 0, (0, 0), (0, 7), (4, 1))))

RULES = {
    "slice": _rule(
        example("4 8 -> 4 6", start_indices=(0, 1), limit_indices=(4, 7), strides=None),
        slice_boxes,
        strides.fuse_or(strides.unstride_slice, strides.is_periodic_slice),
        _slice_in_place,
        strides.is_periodic_slice,
        _resized_slice,
        strides.mirrored_slice,
        evaluate=_sliced_constant,
    ),
    "pad": _rule(
        example("4 6, () -> 4 8", padding_config=((0, 0, 0), (1, 1, 0))),
        pad_boxes,
        strides.fuse_or(strides.unstride_pad, strides.is_periodic_pad),
        is_periodic=strides.is_periodic_pad,
        mirrored=strides.mirrored_pad,
    ),
    "concatenate": _rule(
        example("4 2, 4 6 -> 4 8", dimension=1),
        concatenate_boxes,
        evaluate=lambda *parts, dimension: np.concatenate(parts, dimension),
        call=lambda *parts, dimension: lax.concatenate(parts, dimension),
    ),
    "split": _rule(example("4 8 -> 4 2, 4 6", sizes=(2, 6), axis=1), split_boxes, skip_whole_part),
    "rev": _rule(
        example("4 8 -> 4 8", dimensions=(1,)),
        rev_boxes,
        cancel_reversals,
        evaluate=lambda x, dimensions: np.flip(x, dimensions),
    ),
    SPLICE: _rule(
        example("4 8 -> 4 8", boxes=_ROLL),
        lambda op: op.params["boxes"],
        in_place=_splice_in_place,
        resized=_resized_splice,
    ),
}
