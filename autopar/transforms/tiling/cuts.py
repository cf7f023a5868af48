"""What one piece of a loop holds of each value, and what an op's rule lets it do with that."""

from __future__ import annotations

from collections.abc import Iterator
from typing import NamedTuple

import jax.numpy as jnp

from autopar.ir.program import Op, Value
from autopar.layouts.layout import Reduction, Shape
from autopar.spmd.graph import Node
from autopar.spmd.rule import Padding, RuleTable
from autopar.spmd.signature import Signature


class Cut(NamedTuple):
    """Row r of a dimension belongs to piece `r // stride % pieces`.

    So the major part of the dimension stays in every piece, and mesh axes can still split it.
    """

    dim: int
    stride: int = 1

    def shape(self, whole: Shape, pieces: int) -> Shape:
        return (*whole[: self.dim], whole[self.dim] // pieces, *whole[self.dim + 1 :])


# Some of its rows, a partial result that awaits this reduction over the pieces, or None for all.
Share = Cut | Reduction | None


class Step(NamedTuple):
    """How a node runs in one piece."""

    operands: tuple[Share, ...]
    results: tuple[Share, ...]
    size: int = 0  # a count of pieces must divide it
    by_position: bool = False  # its rule makes the piece's rows from their numbers


def resizing(op: Op, rules: RuleTable) -> Padding | None:
    """Along which factors an op can run on just some rows. One that every device runs as it
    stands can along all."""
    if rules.rule_for(op).traits.local is None:
        return Padding()
    meaning = rules.meaning_of(op)
    return meaning.pieces or meaning.padding


def cut_step(node: Node, array: int, cut: Cut, rules: RuleTable) -> Step | None:
    """The step in which this array, counting operands and then results, is so cut."""
    signature, count = node.signature, len(node.op.operands)
    for index, unit in _units(signature, array, cut.dim):
        factor = signature.factors[index]
        stride, rest = divmod(cut.stride, unit)
        if not rest and stride < factor.size and factor.size % stride == 0:
            break
    else:
        return None
    # What a reshape sends is for the devices' blocks. A piece has some rows of every part anyway.
    only_reshapes = node.role == "op" and rules.meaning_of(node.op).repeats
    if (factor.split.exchange and not only_reshapes) or factor.split.disjoint:
        return None
    shares: list[Share] = []
    for other, dims in enumerate((*signature.operands, *signature.results)):
        places = [dim for dim, factors in enumerate(dims) if index in factors]
        if not places:
            is_partial = other >= count or other in factor.split.addends
            shares.append(factor.split.reduction if is_partial else None)
        elif len(places) == 1 and (own := dict(_units(signature, other, places[0])).get(index)):
            shares.append(Cut(places[0], stride * own))
        else:
            return None
    step = Step(tuple(shares[:count]), tuple(shares[count:]), factor.size // stride)
    if node.role != "op" or (
        (how := resizing(node.op, rules)) and how.allows(node.op, factor.name)
    ):
        return step
    can_count = rules.meaning_of(node.op).at_rows and not any(step.operands)
    return step._replace(by_position=True) if can_count else None


def _units(signature: Signature, array: int, dim: int) -> Iterator[tuple[int, int]]:
    """The factors of a dimension, each with the number of rows from one of its own to the next."""
    unit = signature.shapes[array][dim]
    factors = (*signature.operands, *signature.results)[array][dim]
    for index in factors if signature.row_major else factors[:1]:
        unit, rest = divmod(unit, signature.factors[index].size)
        if rest or not unit:
            return
        yield index, unit


def sum_step(node: Node, operand: int) -> Step | None:
    """The step in which this operand's partial sum passes through."""
    op = node.op
    groups = [(0,)] if node.role == "op" and _copies(node) else node.signature.linear
    group = next((group for group in groups if operand in group), None)
    if group is None:
        return None
    wanted: list[Share] = ["sum" if i in group else None for i in range(len(op.operands))]
    return Step(tuple(wanted), (wanted[operand],) * len(op.results))


def _copies(node: Node) -> bool:
    """A pin or a cast of a weight's gradient. A piece's share is rounded, as a matmul's is, but it
    must not overflow where the total would not."""
    traits, operands = node.traits, node.op.operands
    if len(operands) != 1 or not (traits.aliases or (traits.moves_data and traits.pointwise)):
        return False
    return 0 < _exponent_bits(operands[0]) <= _exponent_bits(node.op.results[0])


def _exponent_bits(value: Value) -> int:
    is_float = jnp.issubdtype(value.dtype, jnp.floating) and value.itemsize > 1
    return int(jnp.finfo(value.dtype).nexp) if is_float else 0  # type: ignore[no-untyped-call]
