"""Applies each rule's own rewrite, and merges equal ops.

XLA merges repeated work, collectives included, so the forecast must do so first.
"""

from __future__ import annotations

from collections.abc import Hashable

from autopar.program.ir import Op, Program, Value
from autopar.spmd.rewriter import Rewriter


def rewrite_and_merge(block: Program, rewriter: Rewriter) -> None:
    replaced: dict[Value, Value] = {}
    seen: dict[Hashable, list[Value]] = {}

    def restate(op: Op) -> list[Value]:
        traits, key = rewriter.traits(op), (op.kind(), *op.operands)
        if op.has_effects or op.regions or traits.ports or traits.stateful:
            return rewriter.add(op)
        if key not in seen:
            rewrite = None if op.result_pin else rewriter.meaning(op).rewrite
            results = rewrite(op, rewriter) if rewrite else None
            seen[key] = rewriter.add(op) if results is None else list(results)
        return seen[key]

    def visit(op: Op) -> list[Value]:
        op.operands = [replaced.get(value, value) for value in op.operands]
        results = restate(op)
        if results is not op.results:
            replaced.update(zip(op.results, results, strict=True))
        return results

    rewriter.uses.update([*block.outputs, *(value for op in block.ops for value in op.operands)])
    rewriter.ops, rewriter.revisit = [], visit
    for op in block.ops:
        visit(op)
    block.ops, rewriter.revisit = rewriter.ops, None
    block.outputs = [replaced.get(value, value) for value in block.outputs]
