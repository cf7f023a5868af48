"""Finds the sums that only pool data, so that they can keep its bits.

A slice of a split array is left as a partial sum of one device's elements and the others' zeros.
It stays so through ops that only move data, and its terms are then added as integers.
"""

from __future__ import annotations

import jax.numpy as jnp

from autopar.ir.program import Op, Program, Value
from autopar.schedule.ir import Block, Buffer, Instruction, Move, Run, map_blocks

# For each buffer, mesh axes over which, taken together, each element has one term that is not zero.
Disjoint = dict[Buffer, frozenset[str]]
_NONE: frozenset[str] = frozenset()


def mark_disjoint(block: Block) -> Block:
    """Sets `bitwise` on each reduction that completes such a sum of floats.

    It comes before buckets and barriers are made.
    """
    disjoint: Disjoint = dict.fromkeys(block.inputs, _NONE)
    _follow(block, disjoint)
    if not any(disjoint.values()):
        return block

    def marked(each: Instruction) -> Instruction:
        if isinstance(each, Move) and _pools(each, disjoint):
            return each._replace(bitwise=jnp.issubdtype(each.inputs[0].value.dtype, jnp.inexact))
        return each

    return map_blocks(block, lambda each: each._replace(body=list(map(marked, each.body))))


def _pools(move: Move, disjoint: Disjoint) -> bool:
    reduces = move.step.kind in ("all-reduce", "reduce-scatter")
    return reduces and disjoint[move.inputs[0]].issuperset(move.step.axes)


def _follow(block: Block, disjoint: Disjoint) -> None:
    for each in block.body:
        assert isinstance(each, Move | Run)
        if isinstance(each, Move):
            disjoint[each.outputs[0]] = _after_move(each, disjoint)
        elif each.traits.ports:
            _through_ports(each, disjoint)
        else:
            for result in each.outputs:
                disjoint[result] = _after_op(each, result, disjoint)


def _after_move(move: Move, disjoint: Disjoint) -> frozenset[str]:
    step, before = move.step, disjoint[move.inputs[0]]
    if step.kind == "mask":
        return before.union(step.axes)
    if _pools(move, disjoint):
        return before.difference(step.axes)
    return before if step.before.pending == step.after.pending else _NONE


def _after_op(run: Run, result: Buffer, disjoint: Disjoint) -> frozenset[str]:
    if not result.layout.pending or run.node is None:
        return _NONE
    signature, arrays = run.node.signature, (*run.inputs, *run.outputs)
    picked = {
        axis
        for dims, array in zip((*signature.operands, *signature.results), arrays, strict=True)
        for factors, axes in zip(dims, array.layout.dims, strict=True)
        if factors and all(signature.factors[f].split.disjoint for f in factors)
        for axis in axes
    }
    terms = [disjoint[operand] for operand in run.inputs if operand.layout.pending]
    if terms and (run.traits.moves_data or run.traits.aliases):
        picked |= frozenset.intersection(*terms)
    return frozenset(picked.intersection(result.layout.partial))


def _through_ports(run: Run, disjoint: Disjoint) -> None:
    """A loop's carry is taken to be as it starts, then narrowed until the body keeps it so."""
    assert run.traits.ports is not None
    op, ports = run.op, run.traits.ports(run.op)
    read: dict[Op | Program, tuple[Buffer, ...]] = {op: run.inputs}
    made: dict[Value, Buffer] = dict(zip(op.results, run.outputs, strict=True))
    for region, block in zip(op.regions, run.regions, strict=True):
        read[region] = block.outputs
        made.update(zip(region.inputs, block.inputs, strict=True))

    def cross() -> list[frozenset[str]]:
        for port in ports:
            sources = (read[owner][position] for owner, position in port.sources)
            if known := [disjoint[source] for source in sources if source in disjoint]:
                shared = frozenset.intersection(*known)
                disjoint.update((made[target], shared) for target in port.targets)
        return [disjoint[buffer] for block in run.regions for buffer in block.inputs]

    assumed, entering = None, cross()
    while entering != assumed:
        for block in run.regions:
            _follow(block, disjoint)
        assumed, entering = entering, cross()
