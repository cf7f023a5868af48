"""Splits a dropless mixture of experts: one sort of all tokens becomes a sort for each group.

Sorting by expert only brings an expert's rows together. If all that follows treats each row alone
until the rows are put back, any order that does so gives the same result. So each group of tokens
can sort its own. The experts can be dealt out in shares too: each share then has a copy of the
group's rows with its own in front, and so has room for them all, however skewed the routing.
"""

from __future__ import annotations

from collections.abc import Sequence

from autopar.errors import AutoparError
from autopar.passes.experts.rewrite import regrouped
from autopar.passes.experts.tracking import track_orders as track_orders
from autopar.program.ir import Program
from autopar.spmd.graph import Graph


def sort_in_groups(graph: Graph, choice: Sequence[Sequence[int]]) -> Program:
    """The one row holds the number of groups of tokens, and that of shares of the experts."""
    if len(choice) != 1 or len(choice[0]) != 2 or min(choice[0]) < 1:
        raise AutoparError(f"{choice} is not a count of groups of tokens and one of experts.")
    groups, shares = choice[0]
    tracked = track_orders(graph, groups, shares)
    if not tracked.orders:
        raise AutoparError(
            f"The program has no sort that can run on {groups} groups of tokens and {shares} "
            "shares of the experts."
        )
    return regrouped(tracked)
