"""Runs the pointwise ops between a share's products only on the rows that it owns.

A share has room for all rows of its group, and as a rule owns few. XLA would work on them all.
"""

from __future__ import annotations

from collections.abc import Sequence
from dataclasses import dataclass

import jax.numpy as jnp
from jax import Array

from autopar.ir.program import Op, Program, Value
from autopar.ir.transform import edit
from autopar.passes.cheap_ops import tidy
from autopar.spmd.graph import Graph
from autopar.spmd.placement import Placement
from autopar.spmd.rewriter import Rewriter
from autopar.spmd.routing import COLLECT, ON_OWNED_ROWS, UNTOUCHED
from autopar.spmd.site import Site
from autopar.transforms.base import Transform
from autopar.transforms.experts.exchange import arrived
from autopar.traversal import post_order


@dataclass(frozen=True)
class OwnedRows(Transform):
    """It comes after recomputation, which decides on each of those ops."""

    name = "owned rows"

    def apply(self, graph: Graph) -> Graph:
        program, out = graph.program.copy(), Rewriter(graph.mesh, graph.rules)
        for block in list(program.blocks()):
            _Fuser(out).write(block)
        return graph.with_program(tidy(program, out))


class _Fuser:
    def __init__(self, out: Rewriter) -> None:
        self.out, self._fused = out, dict[tuple[Value, bool], Value]()

    def write(self, block: Program) -> None:
        def visit(op: Op, operands: list[Value]) -> list[Value] | None:
            op.operands = operands
            if (x := _reshaped(op)) and (first := _reshaped(x.producer)):
                return [first] if first.shape == op.results[0].shape else None
            for at, x in enumerate(operands):
                flat = _reshaped(x.producer) if self._is_sparse(op, at) else None
                if flat and flat.ndim == x.ndim - 1 and self._is_plain(flat):
                    if (key := (flat, op.name == COLLECT)) not in self._fused:
                        self._fused[key] = self._fuse(flat, x, op)
                    operands[at] = self._fused[key]
            return None

        edit(block, visit, self.out)
        sparse = {
            x
            for op in block.ops
            for at, x in enumerate((*op.operands, *op.results))
            if self._is_sparse(op, at)
        }
        for op in block.ops:
            if _reshaped(op) and not sparse.isdisjoint((*op.operands, *op.results)):
                op.params = op.params | {UNTOUCHED: True}

    def _is_sparse(self, op: Op, array: int) -> bool:
        in_use = self.out.traits(op).in_use
        return bool(in_use and in_use(op)[array] < 1)

    def _is_plain(self, value: Value) -> bool:
        """Whether a pointwise op makes it, which JAX can run at any size."""
        if (op := value.producer) is None or op.result_pin or op.has_effects:
            return False
        traits = self.out.meaning(op)
        return traits.pointwise and not traits.local and len(op.results) == 1

    def _source(self, value: Value) -> Value:
        """The scalar that a value repeats, or else the value."""
        x = value
        while x.ndim and (op := x.producer) and self.out.meaning(op).repeats and not op.result_pin:
            x = op.operands[0]
        return value if x.ndim else x

    def _fuse(self, flat: Value, like: Value, reader: Op) -> Value:
        """`flat` is `[shares, rows, ...]`, and `like` the same in blocks."""

        def needs(x: Value) -> Sequence[Value]:
            is_inside = x.shape == flat.shape and self._is_plain(x)
            return x.producer.operands if x.producer and is_inside else ()

        values, out = list(post_order([flat], needs)), self.out
        ops, roots = [x.producer for x in values if needs(x)], [x for x in values if not needs(x)]
        given = [self._in_blocks(self._source(x), like, reader) for x in roots]
        if all(x.shape != like.shape for x in given):
            return like
        # Later passes give the ops themselves other operands.
        steps = [(self._site(op), [*op.operands], op.results[0]) for op in filter(None, ops)]

        def function(*parts: Array) -> list[Array]:
            made = dict(zip(roots, parts, strict=True))
            shape = jnp.broadcast_shapes(*(part.shape for part in parts))
            for site, operands, result in steps:
                (made[result],) = site.bind(*(jnp.broadcast_to(made[x], shape) for x in operands))
            return [made[flat]]

        count, origin = _owned if reader.name == COLLECT else _covered, steps[-1][0].op.origin
        operands = [*out.call(count, reader.operands[-1:], reader.origin), *given]
        op = Op(ON_OWNED_ROWS, operands, [like.like()], {"function": function}, origin)
        return out.add(op)[0]

    def _site(self, op: Op) -> Site:
        return Site(op, self.out.signature(op), Placement((), (), ()), self.out.mesh)

    def _in_blocks(self, x: Value, like: Value, reader: Op) -> Value:
        if not x.ndim:
            return x
        shape = (x.shape[0], *(like.shape[1:3] if x.shape[1] > 1 else (1, 1)), *x.shape[2:])
        if (blocks := _reshaped(x.producer)) and blocks.shape == shape:
            return blocks
        return self.out.call(lambda rows: rows.reshape(shape), [x], reader.origin)[0]


def _reshaped(op: Op | None) -> Value | None:
    """The operand of a plain reshape."""
    return op.operands[0] if op and op.name == "reshape" and not op.params["dimensions"] else None


def _owned(table: Array) -> Array:
    return arrived(table)[1][..., 0]


def _covered(sizes: Array) -> Array:
    return sizes.sum(2, dtype=sizes.dtype)
