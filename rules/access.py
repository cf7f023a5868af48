"""What a gather or a scatter reads or writes, in terms that fit both."""

from __future__ import annotations

from collections.abc import Callable
from typing import Any, Literal, NamedTuple

from jax.lax import GatherScatterMode

from autopar.ir.program import Op, Value
from autopar.layouts.layout import Shape
from autopar.spmd.routing import Rows


class Access(NamedTuple):
    """The dimension numbers of a gather or a scatter, which mirror each other field for field.

    "Slices" are the gather's result or the scatter's updates.
    """

    window_dims: Shape  # of the slices
    dropped_dims: Shape  # of the table: indexed one element at a time, and absent from a slice
    indexed_dims: Shape  # of the table, one for each component of an index
    table_batch_dims: Shape
    index_batch_dims: Shape

    @staticmethod
    def of(op: Op) -> Access:
        return Access(*map(tuple, op.params["dimension_numbers"]))

    def as_numbers_of(self, op: Op) -> Any:
        return type(op.params["dimension_numbers"])(*self)

    def windowed_dims(self, rank: int) -> list[int]:
        """The dimensions of a table that `window_dims` stand for."""
        return [d for d in range(rank) if d not in self.dropped_dims + self.table_batch_dims]


def slices_of(op: Op) -> Value:
    return op.operands[2] if len(op.operands) > 2 else op.results[0]


def window_of(op: Op) -> Shape:
    """The size of one slice, in each of the table's dimensions."""
    access, rank = Access.of(op), op.operands[0].ndim
    sizes = (slices_of(op).shape[dim] for dim in access.window_dims)
    window = dict(zip(access.windowed_dims(rank), sizes, strict=True))
    return tuple(window.get(dim, 1) for dim in range(rank))


def on_rows(how: Literal["get", "set", "add"]) -> Callable[[Op], Rows | None]:
    """Tells `x[indices]` from all the other things that a gather or a scatter can do."""

    def part(op: Op) -> Rows | None:
        table, indices = op.operands[:2]
        trailing = tuple(range(indices.ndim - 1, slices_of(op).ndim))
        if Access.of(op) != (trailing, (0,), (0,), (), ()) or window_of(op)[1:] != table.shape[1:]:
            return None
        applies = how == "set" and op.params["update_jaxpr"] is not None
        return None if applies else Rows(how, op.params["mode"] == GatherScatterMode.FILL_OR_DROP)

    return part
