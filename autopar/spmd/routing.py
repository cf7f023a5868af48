"""The parts that ops play where rows are sorted, multiplied in groups and put back."""

from __future__ import annotations

from collections.abc import Callable, Sequence
from typing import TYPE_CHECKING, Literal, NamedTuple

from jax import Array

from autopar.ir.program import Value

if TYPE_CHECKING:
    from autopar.spmd.rewriter import Rewriter

# The ops that only autopar's own transforms make. rules/experts.py says what they do.
DISPATCH, COLLECT, ON_OWNED_ROWS = "dispatch_rows", "collect_rows", "on_owned_rows"
UNTOUCHED = "_untouched"  # notes a reshape between kernels that only use some of its rows


class Count(NamedTuple):
    """Each element is its own index along a dimension."""

    dim: int


class Sum(NamedTuple):
    """The sum of the operand over these dimensions."""

    dims: Sequence[int]


class Sort(NamedTuple):
    """Sorts its operands together, so that the first one rises."""

    each_row: Callable[..., Sequence[Array]]  # the same, along each row of matrices


class Rows(NamedTuple):
    """Whole rows of the first operand, at the indices in the second, are read or written."""

    how: Literal["get", "set", "add"]
    drops: bool  # an index past the end reaches no row


class Groups(NamedTuple):
    """A product that treats each group of consecutive rows apart. Its operands are the rows, a
    second factor, and the groups' sizes."""

    contracts: bool  # the second factor has those rows too, and the result an entry for each group
    # (rewriter, rows, second factor, sizes, whether rows in no group must be zero): the product of
    # rows in blocks, each with sizes of its own. If the sizes have three dimensions, the first
    # deals the groups out in equal shares.
    in_blocks: Callable[[Rewriter, Value, Value, Value, bool], Value]


Part = Count | Sum | Sort | Rows | Groups
