"""Makes it a decision whether a gathered value is kept for the backward pass or gathered again."""

from __future__ import annotations

import dataclasses

from autopar.program.ir import Op, Program, Value
from autopar.spmd.examples import example
from autopar.spmd.graph import Graph
from autopar.spmd.rule import CarriesRule, Rule, RuleTable, builtin
from autopar.spmd.signature import batched


class _Hold(CarriesRule):
    """The op that keeps a value from the forward pass for the backward pass."""

    rule = builtin(
        example("8 -> 8"),
        lambda op: batched(op, op.results[0].ndim),
        local=lambda _, x: x,
        aliases=True,
        holds=True,
    )

    def rule_in(self, table: RuleTable, op: Op) -> Rule:
        return self.rule


_PARAMS = {"definition": _Hold()}


def with_holds(graph: Graph) -> Graph:
    """A copy in which the backward pass reads each operand of a forward matmul through a `hold`.

    Reshards are not shared across a hold, and only the layout of the hold itself stays in memory.
    """
    program = _copy(graph.program, {node.op for node in graph.nodes if node.signature.flops})
    return Graph(program, graph.boundary, graph.rules, graph.mesh, graph, True, graph.rewrites)


def _copy(block: Program, heavy: set[Op]) -> Program:
    new = {value: dataclasses.replace(value) for value in block.inputs}
    inputs, ops = list(new.values()), []
    kept: set[Value] = set()
    backward = False
    for op in block.ops:
        backward |= op.origin.backward
        if not backward and op in heavy:
            kept.update(op.operands)
        for value in op.operands if backward else ():
            if value in kept:
                kept.remove(value)
                ops.append(Op("hold", [new[value]], [value.like()], _PARAMS, op.origin))
                new[value] = ops[-1].results[0]
        new.update((value, value.like()) for value in op.results)
        ops.append(
            op.copy(
                [new[value] for value in op.operands],
                [new[value] for value in op.results],
                tuple(_copy(region, heavy) for region in op.regions),
            )
        )
    return Program(inputs, ops, [new[value] for value in block.outputs])
