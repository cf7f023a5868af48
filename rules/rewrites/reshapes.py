"""Takes pointwise work out from between reshapes that would undo a split.

    square(g.reshape(n, -1)).sum(1)                    ->  square(g).sum((1, 2))
    (w.reshape(12, 32) * scale[:, None]).reshape(384)  ->  w * scale[arange(384) // 32]

A flattened dimension can be split only along its first part, and 8 devices cannot share 12 blocks.
"""

from __future__ import annotations

import math
from collections.abc import Callable, Sequence
from typing import NamedTuple

import jax.numpy as jnp
import numpy as np
from jax import Array, lax

from autopar.ir.program import Op, Value
from autopar.layouts.layout import Shape
from autopar.rules.boxes import with_entry
from autopar.spmd.rewriter import Rewriter
from autopar.traversal import post_order

_MOST_OPS = 16  # that one rewrite moves, so that a long chain takes linear time


class _Formula:
    """The pointwise ops that make a value, down to its `leaves`."""

    def __init__(self, value: Value, rewriter: Rewriter) -> None:
        self._value, self._out, inner = value, rewriter, set[Value]()

        def needs(x: Value) -> Sequence[Value]:
            op = x.producer
            is_plain = op and len(op.results) == 1 and not (op.result_pin or op.has_effects)
            if op and is_plain and x.shape == value.shape and rewriter.meaning(op).pointwise:
                inner.update([x] * (len(inner) < _MOST_OPS))
            return op.operands if op and x in inner else ()

        order = list(post_order([value], needs))
        self._ops = [x.producer for x in order if x in inner and x.producer]
        self.leaves = [x for x in order if x not in inner and x.ndim]
        self.sources = {x: own for x in self.leaves if (own := _before_reshape(x, rewriter))}

    def in_shape(self, shape: Shape, leaves: dict[Value, Value]) -> Value:
        assert self._out.revisit
        new = dict(leaves)
        for op in self._ops:
            (y,) = op.results
            result = Value(shape if any(x in new for x in op.operands) else y.shape, y.dtype)
            (new[y],) = self._out.revisit(op.copy([new.get(x, x) for x in op.operands], [result]))
        return new[self._value]


def _before_reshape(value: Value, rewriter: Rewriter) -> Value | None:
    op = value.producer
    is_plain = op and op.name == "reshape" and op.params["dimensions"] is None
    return op.operands[0] if op and is_plain and rewriter.may_restate(op) else None


def _parts(coarse: Shape, fine: Shape) -> list[range] | None:
    """For each dimension of one shape, those of another that it is made of."""
    found, at = [], 0
    for size in coarse:
        start = at
        while at < len(fine) and (math.prod(fine[start:at]) < size or fine[at] == 1):
            at += 1
        if math.prod(fine[start:at]) != size:
            return None
        found.append(range(start, at))
    return found if at == len(fine) else None


def hides_a_split(x: Value, dim: int, rewriter: Rewriter) -> bool:
    """Whether a reshape made the dimension of several, and the mesh divides a minor one."""
    source = _before_reshape(x, rewriter) if x.size else None
    if not (source and (parts := _parts(x.shape, source.shape))):
        return False
    merged = [source.shape[d] for d in parts[dim] if source.shape[d] > 1]
    return any(rewriter.divides_better(size, 1) for size in merged[1:])


class _Flattened(NamedTuple):
    """An op's operand, as it can be computed before its reshape."""

    formula: _Formula
    shape: Shape
    parts: list[range]

    @staticmethod
    def of(op: Op, dims: Sequence[int], rewriter: Rewriter) -> _Flattened | None:
        """None unless one of these dimensions hides a split."""
        (x,) = op.operands
        formula = _Formula(x, rewriter)
        shapes = {source.shape for source in formula.sources.values()}
        is_whole = all(leaf in formula.sources and leaf.shape == x.shape for leaf in formula.leaves)
        if not (is_whole and len(shapes) == 1 and rewriter.may_restate(op)):
            return None
        (shape,) = shapes
        hides = any(hides_a_split(formula.leaves[0], dim, rewriter) for dim in dims)
        parts = _parts(x.shape, shape) if hides else None
        return _Flattened(formula, shape, parts) if parts else None

    def computed(self) -> Value:
        return self.formula.in_shape(self.shape, self.formula.sources)


def reduce_unflattened(op: Op, rewriter: Rewriter) -> list[Value] | None:
    """A reduction over a flattened dimension is one over its parts."""
    (y,), primitive = op.results, op.primitive
    if not (primitive and (flat := _Flattened.of(op, op.params["axes"], rewriter))):
        return None
    axes = tuple(d for dim in sorted(op.params["axes"]) for d in flat.parts[dim])
    params = op.params | {"axes": axes} | dict.fromkeys(op.params.keys() & {"out_sharding"})
    fine = flat.computed()
    return rewriter.call(lambda z: primitive.bind(z, **params).reshape(y.shape), [fine], op.origin)


def top_k_unflattened(op: Op, rewriter: Rewriter) -> list[Value] | None:
    """The best of all rows are among the best of each, as beams are in a beam search."""
    (x,), k = op.operands, op.params["k"]
    dim = op.params["axis"] % x.ndim
    if not (flat := _Flattened.of(op, [dim], rewriter)):
        return None
    width = flat.shape[flat.parts[dim][-1]]
    if not rewriter.is_few(k, width):
        return None

    def best(z: Array) -> list[Array]:
        rows = z.reshape(*x.shape[:dim], -1, width, *x.shape[dim + 1 :])
        candidates, columns = lax.top_k(rows, k, axis=dim + 1)
        joined = with_entry(x.shape, dim, -1)
        values, picks = lax.top_k(candidates.reshape(joined), k, axis=dim)
        places = jnp.take_along_axis(columns.reshape(joined), picks, dim, mode="clip")
        return [values, places + lax.div(picks, np.int32(k)) * np.int32(width)]

    return rewriter.call(best, [flat.computed()], op.origin)


def skip_blocks(op: Op, rewriter: Rewriter) -> list[Value] | None:
    """Blocks that the mesh divides worse than their rows, as those of quantised weights."""
    (x,), (y,) = op.operands, op.results
    parts = _parts(y.shape, x.shape) if x.size and _before_reshape(y, rewriter) else None
    majors = zip(y.shape, (x.shape[own.start] if own else 1 for own in parts or ()), strict=False)
    if not (parts and any(n > 1 and rewriter.divides_better(size, n) for size, n in majors)):
        return None
    formula = _Formula(x, rewriter)
    leaves = {x: source for x, source in formula.sources.items() if source.shape == y.shape}
    small = {x: _unbroadcast(x, rewriter) for x in formula.leaves if x not in leaves}
    if not leaves or any(2 * source.size > y.size for source, _ in small.values()):
        return None
    for leaf, (source, shape) in small.items():
        (leaves[leaf],) = rewriter.call(_for_each_row(shape, x.shape, parts), [source], op.origin)
    return [formula.in_shape(y.shape, leaves)]


def _unbroadcast(x: Value, rewriter: Rewriter) -> tuple[Value, Shape]:
    """What a value repeats, and its own shape with 1 where it does."""
    op = x.producer
    repeats = rewriter.meaning(op).repeats if op and rewriter.may_restate(op) else None
    if op and repeats and (wide := repeats(op)):
        return op.operands[0], tuple(1 if dim in wide else n for dim, n in enumerate(x.shape))
    return x, x.shape


def _for_each_row(small: Shape, blocks: Shape, parts: Sequence[range]) -> Callable[[Array], Array]:
    """Looks up a small operand of the blocks for each element of the merged shape."""

    def look_up(x: Array) -> Array:
        x = x.reshape([math.prod(small[d] for d in own) for own in parts])
        for dim, own in enumerate(parts):
            if 1 < x.shape[dim] < (size := math.prod(blocks[d] for d in own)):
                rows = lax.iota(np.int32, size)
                at = jnp.zeros_like(rows)
                for d in (d for d in own if small[d] > 1):
                    stride = np.int32(math.prod(blocks[d + 1 : own.stop]))
                    at = at * small[d] + lax.rem(lax.div(rows, stride), np.int32(small[d]))
                x = jnp.take(x, at, dim, mode="clip")
        return jnp.broadcast_to(x, [math.prod(blocks[d] for d in own) for own in parts])

    return look_up
