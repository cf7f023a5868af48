"""Splits a dropless mixture of experts: one sort of all tokens becomes a sort for each group.

    ragged_dot(x[argsort(keys)], w, sizes)  ->  the same for each device's own tokens

Sorting by expert only brings an expert's rows together. If all that follows treats each row alone
until the rows are put back, any order that does so gives the same result. So each group of tokens
can sort its own. The experts can be dealt out in shares too: each share then has a copy of the
group's rows with its own in front, and so has room for them all, however skewed the routing.
"""

from __future__ import annotations

import math
from collections.abc import Iterator
from dataclasses import dataclass

from autopar.cost.priced import Priced
from autopar.errors import AutoparError
from autopar.spmd.graph import Graph
from autopar.spmd.routing import Groups
from autopar.transforms.base import Speedup
from autopar.transforms.experts.rewrite import regrouped
from autopar.transforms.experts.tracking import track_orders


@dataclass(frozen=True)
class ExpertGroups(Speedup):
    name = "expert groups"
    groups: int  # of tokens
    shares: int  # of the experts

    @classmethod
    def propose(cls, plan: Priced) -> Iterator[ExpertGroups]:
        """A block for each device: the experts stay whole, or take one mesh axis, or take all."""
        graph, mesh = plan.graph, plan.graph.mesh
        products = (
            op
            for op in graph.program.walk()
            if (part := graph.rules.meaning_of(op).routing) and isinstance(part(op), Groups)
        )
        rows = math.gcd(*(op.operands[0].shape[0] for op in products))
        for shares in sorted({1, mesh.devices, *mesh.values()}) if rows else ():
            groups = math.gcd(rows, mesh.devices // shares)
            orders = track_orders(graph, groups, shares).orders.values()
            # Experts that stay where they are save no more than their bytes. In their place a
            # group's tokens are gathered, and their results summed.
            saved = sum(
                order.expert_bytes - 2 * order.token_bytes / order.groups for order in orders
            )
            if orders and (shares == 1 or saved > 0):
                yield cls(groups, shares)

    def apply(self, graph: Graph) -> Graph:
        groups, shares = self.groups, self.shares
        if min(groups, shares) < 1 or not (tracked := track_orders(graph, groups, shares)).orders:
            raise AutoparError(
                f"The program has no sort that can run on {groups} groups of tokens and {shares} "
                "shares of the experts."
            )
        return graph.with_program(regrouped(tracked))
