"""Readies a traced program for planning, as far as its ops' rules allow."""

from __future__ import annotations

from collections.abc import Callable, Hashable, Mapping
from typing import Any

import numpy as np

from autopar.layouts.mesh import MeshShape
from autopar.program.ir import Op, Program, Value
from autopar.spmd.rewriter import Rewriter
from autopar.spmd.rule import Behaviour, RuleTable

RuleOf = Callable[[Op], Behaviour]


def simplify(
    program: Program, rules: RuleTable, mesh: MeshShape, constants: Mapping[Value, Any]
) -> None:
    """`constants` are the inputs whose contents are known: NumPy arrays that were closed over."""

    def behaviour(op: Op) -> Behaviour:
        return rules.rule_for(op).behaviour

    known: dict[Value, np.ndarray | None] = dict(constants)
    for block in list(program.blocks()):
        rewriter = Rewriter(mesh, lambda op: behaviour(op).evaluate, known, rules.__contains__)
        _rewrite_and_merge(block, behaviour, rewriter)
        _copy_cheap_ops(block, behaviour)
        _drop_dead_ops(block)


def _rewrite_and_merge(block: Program, behaviour: RuleOf, rewriter: Rewriter) -> None:
    """XLA merges repeated work, collectives included, so the forecast must do so first."""
    replaced: dict[Value, Value] = {}
    seen: dict[Hashable, Op] = {}
    for op in block.ops:
        op.operands = [replaced.get(value, value) for value in op.operands]
        if not (op.has_effects or op.regions or behaviour(op).ports):
            first = seen.setdefault((op.kind(), *op.operands), op)
            if first is not op:
                earlier = (replaced.get(value, value) for value in first.results)
                replaced.update(zip(op.results, earlier, strict=True))
                continue
        rewrite = behaviour(op).rewrite
        results = rewrite(op, rewriter) if rewrite and not op.result_pin else None
        if results is None:
            rewriter.add(op)
        else:
            replaced.update(zip(op.results, results, strict=True))
    block.ops = rewriter.ops
    block.outputs = [replaced.get(value, value) for value in block.outputs]


def _copy_cheap_ops(block: Program, behaviour: RuleOf) -> None:
    """Gives each consumer its own constant, iota or broadcast, made just before it."""
    ops: list[Op] = []

    def is_cheap(op: Op) -> bool:
        return behaviour(op).cheap and bool(op.results[0].shape) and not op.result_pin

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
