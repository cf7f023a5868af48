"""Gives each consumer its own constant, iota or broadcast, made just before it in its layout.

m = iota(n); f(m); g(m)  ->  f(iota(n)); g(iota(n))
"""

from __future__ import annotations

from autopar.ir.program import Op, Program, Value
from autopar.ir.transform import edit
from autopar.spmd.rewriter import Rewriter

_LONGEST_CHAIN = 8  # of ops that are copied for one consumer, so that the program grows linearly


def copy_cheap_ops(block: Program, rewriter: Rewriter) -> None:
    chain: dict[Value, int] = {}  # for each value that is made again, how many ops that takes

    def own_copy(value: Value) -> Value:
        if (op := value.producer) is None or value not in chain:
            return value
        return rewriter.add(op.copy([own_copy(x) for x in op.operands], [value.like()]))[0]

    def visit(op: Op, operands: list[Value]) -> list[Value] | None:
        is_cheap = rewriter.traits(op).cheap and op.results[0].ndim > 0 and not op.result_pin
        if is_cheap and (length := 1 + sum(chain.get(x, 0) for x in operands)) <= _LONGEST_CHAIN:
            chain[op.results[0]] = length
            return op.results
        copies = {x: own_copy(x) for x in dict.fromkeys(operands) if x in chain}
        operands[:] = [copies.get(x, x) for x in operands]
        return None

    edit(block, visit, rewriter)
    block.outputs = [own_copy(y) for y in block.outputs]


def tidy(program: Program, rewriter: Rewriter) -> Program:
    """What every rewrite of a whole program ends with, in place."""
    for block in reversed(list(program.blocks())):
        copy_cheap_ops(block, rewriter)
        block.drop_dead_ops()
    return program
