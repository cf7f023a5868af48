"""Gives each consumer its own constant, iota or broadcast, made just before it in its layout."""

from __future__ import annotations

from autopar.program.ir import Op, Program, Value
from autopar.spmd.rewriter import Rewriter

_LONGEST_CHAIN = 8  # of ops that are copied for one consumer, so that the program grows linearly


def copy_cheap_ops(block: Program, rewriter: Rewriter) -> None:
    ops: list[Op] = []
    chain: dict[Value, int] = {}  # for each value that is made again, how many ops that takes

    def own_copy(value: Value) -> Value:
        op = value.producer
        if op is None or value not in chain:
            return value
        operands = [own_copy(operand) for operand in op.operands]
        ops.append(op.copy(operands, [value.like()]))
        return ops[-1].results[0]

    for op in block.ops:
        length = 1 + sum(chain.get(value, 0) for value in op.operands)
        is_cheap = rewriter.traits(op).cheap and op.results[0].ndim > 0 and not op.result_pin
        if is_cheap and length <= _LONGEST_CHAIN:
            chain[op.results[0]] = length
        else:
            copies = {value: own_copy(value) for value in dict.fromkeys(op.operands)}
            op.operands = [copies[value] for value in op.operands]
            ops.append(op)
    block.outputs = [own_copy(value) for value in block.outputs]
    block.ops = ops
