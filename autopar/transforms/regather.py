"""Lets the backward pass gather a value again, instead of keeping the forward pass's copy.

    y = x @ w; ...; dx = dy @ w.T  ->  y = x @ w; ...; dx = dy @ residual(w).T

Reshards are not shared across a `residual`, and only its own layout stays in memory.
"""

from __future__ import annotations

import dataclasses
from dataclasses import dataclass

from autopar.ir.builder import Builder
from autopar.ir.program import Op, Program, Value
from autopar.ir.transform import transform
from autopar.spmd.examples import example
from autopar.spmd.graph import Graph
from autopar.spmd.rule import CarriesRule, Rule, RuleTable, builtin
from autopar.spmd.signature import batched
from autopar.transforms.base import Transform


class _Residual(CarriesRule):
    """The op that keeps a value from the forward pass for the backward pass."""

    rule = builtin(
        example("8 -> 8"),
        lambda op: batched(op, op.results[0].ndim),
        local=lambda _, x: x,
        aliases=True,
        is_residual=True,
    )

    def rule_in(self, table: RuleTable, op: Op) -> Rule:
        return self.rule


_PARAMS = {"definition": _Residual()}


@dataclass(frozen=True)
class Regather(Transform):
    """It comes last. The graph's schedule then aims at a low peak before speed."""

    name = "regather"

    def apply(self, graph: Graph) -> Graph:
        program = _with_residuals(graph.program, graph)
        return Graph(program, graph.boundary, graph.rules, graph.mesh, graph, saves_memory=True)


def _with_residuals(block: Program, graph: Graph) -> Program:
    out, values = Builder(graph.mesh), {x: dataclasses.replace(x) for x in block.inputs}
    kept, backward = set[Value](), False

    def visit(op: Op, operands: list[Value]) -> list[Value]:
        nonlocal backward
        backward |= op.origin.backward
        if not backward and graph.is_heavy(op):
            kept.update(op.operands)
        elif backward and not kept.isdisjoint(op.operands):
            for x in filter(kept.__contains__, op.operands):
                kept.remove(x)
                (values[x],) = out.add(Op("residual", [values[x]], [x.like()], _PARAMS, op.origin))
            operands = [values[x] for x in op.operands]
        regions = tuple(_with_residuals(region, graph) for region in op.regions)
        return out.add(op.copy(operands, [y.like() for y in op.results], regions))

    return transform(block, visit, out, values)
