"""Makes it a decision whether a gathered value is kept for the backward pass or gathered again."""

from __future__ import annotations

from autopar.program.ir import Op, Program, Value
from autopar.schedule.ir import HOLD
from autopar.spmd.graph import Graph
from autopar.spmd.rule import RuleTable, builtin
from autopar.spmd.signature import batched

_RULE = builtin(
    "... -> ...", lambda op: batched(op, op.results[0].ndim), local=lambda _, x: x, aliases=True
)


def with_holds(graph: Graph) -> Graph:
    """A copy in which the backward pass reads each operand of a forward matmul through a `hold`.

    Reshards are not shared across a hold, and only the layout of the hold itself stays in memory.
    """
    heavy = {node.op for node in graph.nodes if node.signature.flops}
    rules = RuleTable({**graph.rules, HOLD: _RULE})
    return Graph(_copy(graph.program, heavy), graph.boundary, rules, graph.mesh, like=graph)


def has_holds(graph: Graph) -> bool:
    return HOLD in graph.rules


def _copy(block: Program, heavy: set[Op]) -> Program:
    new = {value: Value(value.shape, value.dtype, name=value.name) for value in block.inputs}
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
                ops.append(Op(HOLD, [new[value]], [value.like()], origin=op.origin))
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
