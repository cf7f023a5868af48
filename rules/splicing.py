"""Static slices, pads, concatenations, splits and reversals: ops that only copy boxes.

Along a split dimension each box goes straight to its new owner by permutes. Chains of these ops
fuse into one `splice`, since their intermediate sizes (n - 1, n + 2) seldom divide by the mesh.
"""

from __future__ import annotations

import operator
from collections.abc import Callable, Hashable, Iterable, Iterator, Sequence
from typing import NamedTuple

import jax.numpy as jnp
import numpy as np
from jax import Array, lax

from autopar.exchange.delivery import deliver
from autopar.exchange.routing import Copy, Route, Tiling, plan_route, tiling
from autopar.exchange.transfer import Transfer
from autopar.layouts.layout import Shape
from autopar.program.ir import Op, Value
from autopar.spmd.rewriter import Rewriter
from autopar.spmd.rule import Rule, builtin
from autopar.spmd.signature import Label, Signature, Split, is_number, signature
from autopar.spmd.site import Site

_MOST_FUSED_COPIES = 32
# A result too small to split is left a partial sum of what each device holds of it.
_MOVED = Split("sum", exchange=True, lenient=True)


class Boxes(NamedTuple):
    """An op as copies from its operands to its results. A last, 0-D operand fills the rest."""

    copies: tuple[Copy, ...]
    fills: bool = False
    mirrored: tuple[int, ...] = ()


def _ints(sizes: Iterable[int]) -> Shape:
    return tuple(map(int, sizes))


def _along(axis: int, offset: int, rank: int) -> Shape:
    return tuple(int(offset) if dim == axis else 0 for dim in range(rank))


def _boxes(op: Op) -> Boxes | None:
    """None for other ops, and for those with strides or interior padding."""
    describe = _DESCRIPTIONS.get(op.name)
    return describe(op) if describe and op.results and op.results[0].ndim else None


def _slice_boxes(op: Op) -> Boxes | None:
    if any(stride != 1 for stride in op.params["strides"] or ()):
        return None
    shape = op.results[0].shape
    return Boxes((Copy(0, 0, _ints(op.params["start_indices"]), (0,) * len(shape), shape),))


def _pad_boxes(op: Op) -> Boxes | None:
    low, high, interior = np.array(op.params["padding_config"]).T
    if interior.any():
        return None
    size = np.maximum(op.operands[0].shape + np.minimum(low, 0) + np.minimum(high, 0), 0)
    copy = Copy(0, 0, _ints(np.maximum(-low, 0)), _ints(np.maximum(low, 0)), _ints(size))
    return Boxes((copy,), fills=True)


def _side_by_side(parts: Sequence[Value], axis: int) -> Iterator[tuple[int, Shape, Shape, Shape]]:
    offset = 0
    for index, part in enumerate(parts):
        yield index, (0,) * part.ndim, _along(axis, offset, part.ndim), part.shape
        offset += part.shape[axis]


def _concatenate_boxes(op: Op) -> Boxes:
    parts = _side_by_side(op.operands, op.params["dimension"])
    return Boxes(tuple(Copy(i, 0, zero, start, size) for i, zero, start, size in parts))


def _split_boxes(op: Op) -> Boxes:
    parts = _side_by_side(op.results, op.params["axis"])
    return Boxes(tuple(Copy(0, i, start, zero, size) for i, zero, start, size in parts))


def _rev_boxes(op: Op) -> Boxes:
    shape = op.results[0].shape
    zero = (0,) * len(shape)
    return Boxes((Copy(0, 0, zero, zero, shape),), mirrored=tuple(op.params["dimensions"]))


_DESCRIPTIONS: dict[str, Callable[[Op], Boxes | None]] = {
    "slice": _slice_boxes,
    "pad": _pad_boxes,
    "concatenate": _concatenate_boxes,
    "split": _split_boxes,
    "rev": _rev_boxes,
    "splice": lambda op: op.params["boxes"],
}


def _moved_dims(op: Op, boxes: Boxes) -> list[int]:
    arrays = [value for value in (*op.operands, *op.results) if value.ndim]
    return [
        dim
        for dim, size in enumerate(op.results[0].shape)
        if dim in boxes.mirrored
        or any(value.shape[dim] != size for value in arrays)
        or any(copy.size[dim] != size for copy in boxes.copies)
    ]


def _is_periodic(op: Op, dim: int) -> bool:
    """Whether a strided slice or an interior pad does the same to every block of a dimension."""
    old, new = op.operands[0].shape[dim], op.results[0].shape[dim]
    if op.name == "slice":
        return bool(old == new * op.params["strides"][dim])
    low, high, interior = op.params["padding_config"][dim]
    return bool(min(low, high) >= 0 and low + high == interior)


def _derive(op: Op) -> Signature:
    boxes, rank = _boxes(op), op.results[0].ndim
    dims: list[Label] = [d if boxes or _is_periodic(op, d) else None for d in range(rank)]
    moved = _moved_dims(op, boxes) if boxes else []
    arrays = [value for value in (*op.operands, *op.results) if value.ndim]
    if not all(value.size and (is_number(value) or value.dtype == bool) for value in arrays):
        dims, moved = [None if dim in moved else dim for dim in dims], []
    sizes: dict[Hashable, int] = {dim: max(value.shape[dim] for value in arrays) for dim in moved}
    return signature(
        op,
        [dims[: value.ndim] for value in op.operands],
        [dims] * len(op.results),
        dict.fromkeys(moved, _MOVED),
        sizes=sizes,
        linear=[range(len(op.operands))],
    )


def _split_moves(site: Site) -> list[int]:
    pairs = zip(site.signature.factors, site.placement.choice, strict=False)
    return [factor.name for factor, axes in pairs if axes and factor.split.exchange]  # type: ignore[misc]


def _route(site: Site, boxes: Boxes) -> Route:
    op, placement, mesh = site.op, site.placement, site.mesh
    sources = []
    for value, layout in zip(op.operands, placement.operands, strict=True):
        if value.ndim:
            spans = enumerate(tiling(value.shape, layout, mesh).spans)
            sources.append(
                Tiling(tuple(s._replace(mirrored=d in boxes.mirrored) for d, s in spans))
            )
    moving = [axis for dim in _split_moves(site) for axis in site.axes(dim)]
    targets = (
        tiling(value.shape, layout, mesh)._replace(
            partial=tuple(axis for axis in moving if axis in layout.partial)
        )
        for value, layout in zip(op.results, placement.results, strict=True)
    )
    copies = tuple(copy for copy in boxes.copies if all(copy.size))
    return plan_route(copies, tuple(sources), tuple(targets), mesh)


def _allows(site: Site) -> bool:
    """A fill value cannot be shared out over a partial sum."""
    boxes, result = _boxes(site.op), site.placement.results[0]
    return not (boxes and boxes.fills) or all(result.dims[dim] for dim in _split_moves(site))


def _exchange(site: Site) -> list[Transfer]:
    boxes = _boxes(site.op) if _split_moves(site) else None
    return _route(site, boxes).transfers(site.op.results[0].itemsize) if boxes else []


def _local(site: Site, *operands: Array) -> Sequence[Array]:
    op, boxes = site.op, _boxes(site.op)
    if boxes and _split_moves(site):
        fill = operands[-1] if boxes.fills else 0
        blank = [jnp.full(site.result_shape(i), fill, y.dtype) for i, y in enumerate(op.results)]
        sources = [lax.rev(x, boxes.mirrored) for x in operands[: len(operands) - boxes.fills]]
        return deliver(_route(site, boxes), sources, blank)
    if op.name == "slice":
        limits = zip(op.params["limit_indices"], site.operand_shape(), strict=True)
        return site.bind(*operands, limit_indices=tuple(min(limit, n) for limit, n in limits))
    return (
        [_assemble(site, boxes, operands)] if boxes and not op.primitive else site.bind(*operands)
    )


def _assemble(site: Site, boxes: Boxes, operands: Sequence[Array]) -> Array:
    """A splice in which nothing leaves its device, in the form that XLA runs best."""
    shape, moved = site.result_shape(), _moved_dims(site.op, boxes)
    copies = sorted(boxes.copies, key=lambda copy: copy.target_start)

    def part(copy: Copy) -> Array:
        stop = map(operator.add, copy.source_start, map(min, copy.size, shape))
        return lax.slice(operands[copy.source], copy.source_start, tuple(stop))

    def stays(copy: Copy) -> bool:
        return operands[copy.source].shape == shape and copy.source_start == copy.target_start

    if len(moved) == 1 and not boxes.fills and not any(map(stays, copies)):
        return lax.concatenate([part(copy) for copy in copies], moved[0])
    base = None if boxes.fills else next((copy.source for copy in copies if stays(copy)), None)
    if base is not None:
        result = operands[base]
    elif boxes.fills:
        result = lax.broadcast(operands[-1], shape)
    else:
        result = jnp.zeros(shape, site.op.results[0].dtype)
    for copy in copies:
        if not (copy.source == base and stays(copy)):
            result = lax.dynamic_update_slice(result, part(copy), copy.target_start)
    return result


def _overlap(inner: Copy, outer: Copy) -> Copy | None:
    """The part of `outer` that reads what `inner` wrote, as one copy from `inner`'s source."""
    start = np.maximum(inner.target_start, outer.source_start)
    stop = np.minimum(
        np.add(inner.target_start, inner.size), np.add(outer.source_start, outer.size)
    )
    if (stop <= start).any():
        return None
    source = start - inner.target_start + inner.source_start
    target = start - outer.source_start + outer.target_start
    return Copy(inner.source, 0, _ints(source), _ints(target), _ints(stop - start))


def _fuse(op: Op, rewriter: Rewriter) -> list[Value] | None:
    """Reads through each operand that was itself cut or joined along a dimension that moves here."""
    boxes = _boxes(op)
    if not boxes or boxes.mirrored or len(op.results) > 1 or not rewriter.has_rule("splice"):
        return None
    fill = op.operands[-1] if boxes.fills else None
    parts: list[tuple[Value, Copy]] = []
    fused = False
    for copy in boxes.copies:
        source = op.operands[copy.source]
        maker = source.producer
        inner = _boxes(maker) if maker and rewriter.has_rule(maker.name) else None
        if (
            maker is None
            or inner is None
            or inner.mirrored
            or maker.result_pin
            or not set(_moved_dims(op, boxes)) & set(_moved_dims(maker, inner))
            or (inner.fills and fill not in (None, maker.operands[-1]))
        ):
            parts.append((source, copy))
            continue
        fill, fused = maker.operands[-1] if inner.fills else fill, True
        ours = (c for c in inner.copies if maker.results[c.target] is source)
        parts += [(maker.operands[c.source], p) for c in ours if (p := _overlap(c, copy))]
    if not fused or not 0 < len(parts) <= _MOST_FUSED_COPIES:
        return None
    return rewriter.add(_splice(op, parts, fill))


def _splice(op: Op, parts: Sequence[tuple[Value, Copy]], fill: Value | None) -> Op:
    parts = [(value, copy) for value, copy in parts if all(copy.size)]
    sources = list(dict.fromkeys(value for value, _ in parts))
    copies = tuple(copy._replace(source=sources.index(value)) for value, copy in parts)
    covered = sum(np.prod(copy.size) for copy in copies) == op.results[0].size
    rest = [] if fill is None or covered else [fill]
    params = {"boxes": Boxes(copies, fills=bool(rest))}
    return Op("splice", [*sources, *rest], [op.results[0].like()], params, op.origin)


def overwrite(op: Op, rewriter: Rewriter, x: Value, update: Value, start: Shape) -> list[Value]:
    """A splice of `x` with `update` written at a known place, to stand in for `op`."""
    parts = [(update, Copy(0, 0, (0,) * x.ndim, start, update.shape))]
    low, size = [0] * x.ndim, list(x.shape)
    for dim, (begin, length) in enumerate(zip(start, update.shape, strict=True)):
        for low[dim], size[dim] in ((0, begin), (begin + length, x.shape[dim] - begin - length)):
            parts.append((x, Copy(0, 0, tuple(low), tuple(low), tuple(size))))
        low[dim], size[dim] = begin, length
    splice = _splice(op, parts, None)
    return _fuse(splice, rewriter) or rewriter.add(splice)


def _rule(notation: str, **behaviour: object) -> Rule:
    return builtin(
        f"{notation}  [s: exchange, linear]",
        _derive,
        local=_local,
        exchange=_exchange,
        allows=_allows,
        rewrite=_fuse,
        fuses=True,
        **behaviour,
    )


RULES = {
    "slice": _rule("a s -> a s"),
    "pad": _rule("a s, -> a s"),
    "concatenate": _rule(
        "a s, a s -> a s",
        evaluate=lambda op, *parts: np.concatenate(parts, op.params["dimension"]),
        call=lambda *parts, dimension: lax.concatenate(parts, dimension),
    ),
    "split": _rule("a s -> a s, a s"),
    "rev": _rule("a s -> a s"),
    "splice": _rule("a s, a s -> a s"),
}
