"""Finds where an op treats each row of a dimension alike, so that it can run on any of them."""

from __future__ import annotations

from collections.abc import Sequence
from typing import NamedTuple

from autopar.ir.program import Op, Value
from autopar.rules.boxes import with_entry
from autopar.spmd.rewriter import Rewriter
from autopar.spmd.rule import OpTraits, Padding
from autopar.spmd.signature import Factor


def resizing(traits: OpTraits) -> Padding | None:
    """A built-in op that every device runs as it stands can take any number of rows."""
    if traits.derive and not traits.local:
        return traits.padding or Padding()
    return traits.padding or traits.pieces


def ignores_position(op: Op, factor: Factor, how: Padding | None) -> bool:
    """Whether the op treats each row along a factor alike, wherever it is."""
    split = factor.split
    if how is None or split.exchange or split.disjoint or split.lenient:
        return False
    return how.allows(op, factor.name)


class SharedRows(NamedTuple):
    """The dimension that has the rows in each of an op's arrays, or None where one lacks them."""

    op: Op
    operands: Sequence[int | None]
    result: int | None
    factor: Factor
    how: Padding

    @property
    def repeats(self) -> bool:
        """Whether all rows are equal, as those of a broadcast are."""
        return all(dim is None for dim in self.operands)

    def on(self, operands: Sequence[Value], count: int, out: Rewriter) -> Value:
        """Adds the op again, for operands that have so many rows."""
        (y,) = self.op.results
        shape = y.shape if self.result is None else with_entry(y.shape, self.result, count)
        new = self.op.copy(list(operands), [Value(shape, y.dtype)])
        new.params = new.params | self.how.params(new)
        return out.add(new)[0]


def shared_rows(op: Op, value: Value, dim: int, rewriter: Rewriter) -> SharedRows | None:
    """For a dimension of an operand or the result. None if the op cares where its rows are."""
    arrays = [*op.operands, *op.results]
    if len(op.results) != 1 or op.has_effects or op.origin.manual or not rewriter.may_restate(op):
        return None
    signature, how = rewriter.signature(op), resizing(rewriter.meaning(op))
    labels = [*signature.operands, *signature.results]
    named = {own[dim] for x, own in zip(arrays, labels, strict=True) if x is value}
    if how is None or len(named) != 1 or len(name := named.pop()) != 1:
        return None
    factor, dims = signature.factors[name[0]], list[int | None]()
    for x, own in zip(arrays, labels, strict=True):
        found = [d for d, factors in enumerate(own) if name[0] in factors]
        if (
            x.on_host
            or found[1:]
            or any((own[d], x.shape[d]) != (name, factor.size) for d in found)
        ):
            return None
        dims.append(found[0] if found else None)
    is_alike = ignores_position(op, factor, how)
    return SharedRows(op, dims[:-1], dims[-1], factor, how) if is_alike else None
