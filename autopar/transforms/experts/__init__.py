"""Splits a dropless mixture of experts: one sort of all tokens becomes a sort for each group.

    ragged_dot(x[argsort(keys)], w, sizes)  ->  the same for each device's own tokens

Sorting by expert only brings an expert's rows together. If all that follows treats each row alone
until the rows are put back, any order that does so gives the same result. So each group of tokens
can sort its own. The experts can be dealt out in shares too. A share then gets the rows of its own
experts by an all-to-all, or picks them from a copy of the group's tokens. Either way it has room
for all the group's rows, however skewed the routing.
"""

from __future__ import annotations

import math
from collections.abc import Iterator
from dataclasses import dataclass

import numpy as np

from autopar import thresholds
from autopar.analysis.dimensions import flood
from autopar.cost.priced import Priced
from autopar.errors import AutoparError
from autopar.ir.program import Op
from autopar.spmd.graph import Graph
from autopar.spmd.routing import Groups, Sort
from autopar.transforms.base import Speedup, Transform
from autopar.transforms.experts.exchange import Exchanging
from autopar.transforms.experts.rewrite import Writer, regrouped
from autopar.transforms.experts.tracking import Tracker, track_orders

_BYTES_HELD = 6  # for each weight: a copy in bfloat16, and its gradient's sum in float32


@dataclass(frozen=True)
class ExpertGroups(Speedup):
    name = "expert groups"
    groups: int  # of tokens
    shares: int  # of the experts

    @classmethod
    def propose(cls, plan: Priced) -> Iterator[Transform]:
        """A block for each device: the experts stay whole, or take one mesh axis, or take all."""
        graph, mesh = plan.graph, plan.graph.mesh
        rows = _sorted_rows(graph)
        for shares in sorted({1, mesh.devices, *mesh.values()}) if rows else ():
            groups = math.gcd(rows, mesh.devices // shares)
            orders = track_orders(graph, groups, shares).orders.values()
            exchange = ExpertExchange(mesh.devices // shares, shares, 1)
            if exchanges := bool(orders and exchange.tracked(graph)):
                yield exchange
            # Experts that stay where they are save no more than their bytes. In their place a
            # group's tokens are gathered, and their results summed.
            saved = sum(
                order.expert_bytes - 2 * order.token_bytes / order.groups for order in orders
            )
            sends_more = exchanges and all(x.rows < x.tokens * shares for x in orders)
            if orders and (shares == 1 or (saved > 0 and not sends_more)):
                yield cls(groups, shares)

    def apply(self, graph: Graph) -> Graph:
        groups, shares, program = self.groups, self.shares, graph.program
        if min(groups, shares) < 1 or not (tracked := track_orders(graph, groups, shares)).orders:
            raise _no_such_sort(groups, shares)
        return graph.with_program(regrouped(Writer(tracked, program, program.inputs)))


@dataclass(frozen=True)
class ExpertExchange(Transform):
    """The tokens lie in blocks, `[groups, shares, pieces]`. Those that differ only in their share
    send each other rows. Micro-batches take the pieces."""

    name = "expert exchange"
    groups: int
    shares: int
    pieces: int

    def tracked(self, graph: Graph) -> Tracker | None:
        """None if the program does not allow it."""
        blocks = self.groups * self.shares * self.pieces
        if self.shares < 2 or blocks < 1 or _sorted_rows(graph) % blocks:
            return None
        tracked = track_orders(graph, blocks, self.shares)
        can_move = all(isinstance(x.dtype, np.dtype) and x.size for x in tracked.tags)
        are_split = {order.groups for order in tracked.orders.values()} == {blocks}
        return tracked if can_move and are_split else None

    def apply(self, graph: Graph) -> Graph:
        if not (tracked := self.tracked(graph)):
            raise _no_such_sort(self.groups * self.shares * self.pieces, self.shares)
        writer = Exchanging(tracked, graph.program, graph.program.inputs, self.pieces)
        return graph.with_program(regrouped(writer))


def shares_of(transform: Transform) -> int:
    """Of the experts. 0 for any other transform."""
    return transform.shares if isinstance(transform, ExpertGroups | ExpertExchange) else 0


def by_batch_rows(graph: Graph, devices: int, shares: int) -> Transform | None:
    """A block for each row of the batch, so that micro-batches can be cut from it. `devices` split
    the batch."""
    lengths = {op.operands[0].shape[:1] for op in grouped_products(graph)}
    keys = (op.operands[0] for op in (_playing(graph, Sort) if lengths else ()))
    dims = flood(graph, [(x, 0) for x in keys if x.shape in lengths])
    if (rows := math.gcd(*(value.shape[dim] for value, dim in dims))) < 2:
        return None
    if shares == 1:
        return ExpertGroups(rows, 1) if track_orders(graph, rows, 1).orders else None
    exchange = ExpertExchange(devices // shares, shares, rows // devices)
    is_even = rows % devices == devices % shares == 0
    return exchange if is_even and exchange.tracked(graph) else None


def for_micro_batches(graph: Graph, limit: float, stages: str | None = None) -> list[Transform]:
    """Micro-batches gather the weights once, and reduce their gradients once. These are the fewest
    shares that leave room for that, and the next. They take the last axes, but for a pipeline's."""
    sizes = [graph.mesh[axis] for axis in graph.mesh.axes if axis != stages]
    matrices = sum(
        graph.node_of[op].iterations * op.operands[1].size
        for op in grouped_products(graph)
        if op.origin.is_forward
    )
    held = matrices * _BYTES_HELD * math.prod(sizes) / graph.mesh.devices
    counts = sorted({math.prod(sizes[at:]) for at in range(len(sizes) + 1)})
    possible = [x for n in counts if (x := by_batch_rows(graph, counts[-1], n))]
    roomy = [x for x in possible if held <= thresholds.EXPERTS_SHARE * limit * shares_of(x)]
    return roomy[:2] or possible[-1:]


def grouped_products(graph: Graph) -> Iterator[Op]:
    return _playing(graph, Groups)


def _sorted_rows(graph: Graph) -> int:
    """What divides the rows of every grouped product. 0 if there is none."""
    return math.gcd(*(op.operands[0].shape[0] for op in grouped_products(graph)))


def _playing(graph: Graph, kind: type) -> Iterator[Op]:
    for op in graph.program.walk():
        if (part := graph.rules.meaning_of(op).routing) and isinstance(part(op), kind):
            yield op


def _no_such_sort(groups: int, shares: int) -> AutoparError:
    return AutoparError(
        f"The program has no sort that can run on {groups} groups of tokens and {shares} shares "
        "of the experts."
    )
