"""Replaces an op that has no rule with the ordinary JAX that it lowers to.

y = my_square_p.bind(x)  ->  y = mul(x, x)
"""

from __future__ import annotations

import contextlib
from collections.abc import Callable
from typing import Any

import jax

from autopar.ir import divergence
from autopar.ir.builder import Builder
from autopar.ir.context import traced_mesh
from autopar.ir.definitions import lowered_function, traced_like
from autopar.ir.names import ForeignName
from autopar.ir.program import Op, Program, Value
from autopar.ir.trace import inlined
from autopar.ir.transform import edit
from autopar.rules import RULES
from autopar.spmd.rewriter import Rewriter

_DEEPEST = 32  # definitions within definitions


class _Endless(Exception):
    """An op is defined by itself."""


def inline_definitions(block: Program, rewriter: Rewriter, depth: int = 0) -> None:
    out = Builder(rewriter.mesh)

    def visit(op: Op, operands: list[Value]) -> list[Value] | None:
        op.operands, body = operands, None
        with contextlib.suppress(*(() if depth else (_Endless,))):  # the outermost op stays
            body = _body(op, rewriter, depth)
        out.ops += body.ops if body else ()
        return body.outputs if body else None

    edit(block, visit, out)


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
