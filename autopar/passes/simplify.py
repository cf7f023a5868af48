"""Readies a traced program for planning, as far as its ops' rules allow."""

from __future__ import annotations

from collections.abc import Hashable, Mapping
from typing import Any

from autopar.layouts.mesh import MeshShape
from autopar.program.ir import Op, Program, Value
from autopar.spmd.rewriter import Rewriter
from autopar.spmd.rule import RuleTable


def simplify(
    program: Program, rules: RuleTable, mesh: MeshShape, constants: Mapping[Value, Any]
) -> None:
    """`constants` are the inputs whose contents are known: NumPy arrays that were closed over."""
    rewriter = Rewriter(mesh, rules, constants)
    passes = [run for rule in rules.values() for run in rule.traits.passes]
    for block in list(program.blocks()):
        _rewrite_and_merge(block, rewriter)
        _copy_cheap_ops(block, rewriter)
        _drop_dead_ops(block)
        for run in passes:
            run(block, rewriter)
            _drop_dead_ops(block)


def _rewrite_and_merge(block: Program, rewriter: Rewriter) -> None:
    """XLA merges repeated work, collectives included, so the forecast must do so first."""
    replaced: dict[Value, Value] = {}
    seen: dict[Hashable, list[Value]] = {}

    def restate(op: Op) -> list[Value]:
        traits, key = rewriter.traits(op), (op.kind(), *op.operands)
        if op.has_effects or op.regions or traits.ports or traits.stateful:
            return rewriter.add(op)
        if key not in seen:
            rewrite = None if op.result_pin else traits.rewrite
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


def _copy_cheap_ops(block: Program, rewriter: Rewriter) -> None:
    """Gives each consumer its own constant, iota or broadcast, made just before it."""
    ops: list[Op] = []

    def is_cheap(op: Op) -> bool:
        return rewriter.traits(op).cheap and op.results[0].ndim > 0 and not op.result_pin

    def own_copy(value: Value) -> Value:
        op = value.producer
        if op is None or not is_cheap(op):
            return value
        operands = [own_copy(operand) for operand in op.operands]
        ops.append(op.copy(operands, [value.like()]))
        return ops[-1].results[0]

    for op in block.ops:
        if not is_cheap(op):
            copies = {value: own_copy(value) for value in dict.fromkeys(op.operands)}
            op.operands = [copies[value] for value in op.operands]
            ops.append(op)
    block.outputs = [own_copy(value) for value in block.outputs]
    block.ops = ops


def _drop_dead_ops(block: Program) -> None:
    live, kept = set(block.outputs), []
    for op in reversed(block.ops):
        if op.has_effects or not live.isdisjoint(op.results):
            live.update(op.operands)
            kept.append(op)
    block.ops = kept[::-1]
