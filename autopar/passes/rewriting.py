"""Applies each rule's own rewrite, and merges equal ops.

    concatenate([x[1:], x[:1]])  ->  splice(x)
    sin(x) + sin(x)              ->  y = sin(x); y + y

XLA merges repeated work, collectives included, so the forecast must do so first.
"""

from __future__ import annotations

from collections.abc import Hashable

from autopar.ir.program import Op, Program, Value
from autopar.ir.transform import Replacements, edit
from autopar.spmd.rewriter import Rewriter


def rewrite_and_merge(block: Program, rewriter: Rewriter) -> None:
    replaced = Replacements()
    seen: dict[Hashable, list[Value]] = {}

    def visit(op: Op, operands: list[Value]) -> list[Value]:
        op.operands, traits = operands, rewriter.traits(op)
        if op.has_effects or op.regions or traits.ports or traits.stateful:
            return rewriter.add(op)
        if (results := seen.get(key := (op.kind(), *operands))) is None:
            rewrite = None if op.result_pin else rewriter.meaning(op).rewrite
            new = rewrite(op, rewriter) if rewrite else None
            seen[key] = results = rewriter.add(op) if new is None else list(new)
        return results

    def revisit(op: Op) -> list[Value]:
        results = visit(op, [replaced[x] for x in op.operands])
        replaced.update(zip(op.results, results, strict=True))
        return results

    rewriter.uses.update([*block.outputs, *(value for op in block.ops for value in op.operands)])
    rewriter.revisit = revisit
    edit(block, visit, rewriter, replaced)
    rewriter.revisit = None
