"""Static slices, pads, concatenations, splits and reversals: ops that only copy boxes.

Along a split dimension each box goes straight to its new owner by permutes. A `splice` is any set
of such copies; the rewrites make them.
"""

from __future__ import annotations

import math
from collections.abc import Hashable, Sequence
from typing import Any

import jax.numpy as jnp
import numpy as np
from jax import Array, lax

from autopar.exchange.bits import from_bits, to_bits
from autopar.exchange.delivery import deliver
from autopar.exchange.routing import Copy, Route, Tiling, plan_route, tiling
from autopar.exchange.transfer import Transfer
from autopar.layouts.layout import Shape
from autopar.passes.framing import frame_uneven_dims
from autopar.passes.padding import fold_into_padding
from autopar.program.ir import Op
from autopar.rules.boxes import Boxes, boxes_of, moved_dims
from autopar.rules.rewrites.fusion import (
    cancel_reversals,
    fuse,
    fuse_or_unstride,
    is_periodic,
    merge_siblings,
)
from autopar.spmd.rule import Rewrite, Rule, builtin
from autopar.spmd.signature import Label, Signature, Split, can_be_summed, signature
from autopar.spmd.site import Site

# A result too small to split is left a partial sum of what each device holds of it.
_MOVED = Split("sum", exchange=True, lenient=True, disjoint=True)


def _derive(op: Op) -> Signature:
    boxes, rank = boxes_of(op), op.results[0].ndim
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


def _allows(site: Site) -> bool:
    """Each axis must split some array, and a fill value cannot be shared out over a partial sum."""
    boxes, (_, operands, results) = boxes_of(site.op), site.placement
    for dim in _split_moves(site, boxes):
        if not any(layout.dims and layout.dims[dim] for layout in (*operands, *results)):
            return False
        if boxes and boxes.fills and not all(layout.dims[dim] for layout in results):
            return False
    return True


def _exchange(site: Site) -> list[Transfer]:
    if not (boxes := boxes_of(site.op)) or not _split_moves(site, boxes):
        return []
    return _route(site, boxes).transfers(site.op.results[0].itemsize)


def _local(site: Site, *operands: Array) -> Sequence[Array]:
    op, boxes = site.op, boxes_of(site.op)
    if boxes and _split_moves(site, boxes):
        fill = operands[-1] if boxes.fills else 0
        blank = [jnp.full(site.result_shape(i), fill, y.dtype) for i, y in enumerate(op.results)]
        sources = [lax.rev(x, boxes.mirrored) for x in operands[: len(operands) - boxes.fills]]
        # As bits, since XLA may select narrow floats as wider ones, which changes their NaNs.
        bits = deliver(_route(site, boxes), [*map(to_bits, sources)], [*map(to_bits, blank)])
        return [from_bits(y, op.results[0].dtype) for y in bits]
    if op.name == "slice":
        limits = map(min, op.params["limit_indices"], site.operand_shape())
        return site.bind(*operands, limit_indices=tuple(limits))
    if boxes and op.primitive is None:
        return [_assemble(site, boxes, operands, index) for index in range(len(op.results))]
    return site.bind(*operands)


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


def _sliced_constant(
    x: np.ndarray, start_indices: Shape, limit_indices: Shape, strides: Shape = ()
) -> np.ndarray:
    return x[tuple(map(slice, start_indices, limit_indices, strides or [1] * x.ndim))]


def _rule(notation: str, rewrite: Rewrite = fuse, **traits: Any) -> Rule:
    return builtin(
        f"{notation}  [s: exchange, linear]",
        _derive,
        local=_local,
        exchange=_exchange,
        allows=_allows,
        rewrite=rewrite,
        moves_data=True,
        fuses=True,
        **traits,
    )


RULES = {
    "slice": _rule("a s -> a s", fuse_or_unstride, evaluate=_sliced_constant),
    "pad": _rule("a s, -> a s", fuse_or_unstride),
    "concatenate": _rule(
        "a s, a s -> a s",
        evaluate=lambda *parts, dimension: np.concatenate(parts, dimension),
        call=lambda *parts, dimension: lax.concatenate(parts, dimension),
    ),
    "split": _rule("a s -> a s, a s"),
    "rev": _rule(
        "a s -> a s", cancel_reversals, evaluate=lambda x, dimensions: np.flip(x, dimensions)
    ),
    "splice": _rule(
        "a s, a s -> a s", passes=(fold_into_padding, frame_uneven_dims, merge_siblings)
    ),
}
