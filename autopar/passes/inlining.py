"""Replaces an op that has no rule with the ordinary JAX that it lowers to."""

from __future__ import annotations

import contextlib
from collections.abc import Callable
from typing import Any

import jax

from autopar.program import divergence
from autopar.program.context import traced_mesh
from autopar.program.definitions import lowered_function, traced_like
from autopar.program.ir import Op, Program, Value
from autopar.program.names import ForeignName
from autopar.program.trace import inlined
from autopar.rules import RULES
from autopar.spmd.rewriter import Rewriter

_DEEPEST = 32  # definitions within definitions


class _Endless(Exception):
    """An op is defined by itself."""


def inline_definitions(block: Program, rewriter: Rewriter, depth: int = 0) -> None:
    ops: list[Op] = []
    replaced: dict[Value, Value] = {}
    for op in block.ops:
        op.operands, body = [replaced.get(value, value) for value in op.operands], None
        with contextlib.suppress(*(() if depth else (_Endless,))):  # the outermost op stays
            body = _body(op, rewriter, depth)
        ops += body.ops if body else [op]
        if body:
            replaced.update(zip(op.results, body.outputs, strict=True))
    block.ops, block.outputs = ops, [replaced.get(value, value) for value in block.outputs]


def _body(op: Op, rewriter: Rewriter, depth: int) -> Program | None:
    """The ops that take this one's place, which read its very operands."""
    if (fn := _definition(op, rewriter)) is None:
        return None
    if depth > _DEEPEST:
        raise _Endless
    with jax.sharding.use_abstract_mesh(traced_mesh(op.origin)):
        if (closed := traced_like(op, fn, rewriter.mesh)) is None:
            return None
        body = inlined(closed, op.operands, op.origin, rewriter.mesh)
    if op.origin.divergent:
        for inner in body.ops:
            divergence.mark_divergent(inner)
    elif op.origin.manual and not op.origin.manual >= set(rewriter.mesh.axes):
        divergence.mark_all_divergent(body.ops)
    for block in list(body.blocks()):
        inline_definitions(block, rewriter, depth + 1)
    return body


def _definition(op: Op, rewriter: Rewriter) -> Callable[..., Any] | None:
    if define := rewriter.meaning(op).definition:
        return define(op, rewriter.mesh)
    taken_away = not isinstance(op.name, ForeignName) and op.name in RULES
    return None if rewriter.has_rule(op) or taken_away else lowered_function(op)
