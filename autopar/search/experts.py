"""Proposes how to divide the tokens and the experts of a dropless mixture among the devices."""

from __future__ import annotations

import math
from collections.abc import Iterator

from autopar.passes.experts import track_orders
from autopar.passes.variants import Choice
from autopar.schedule.ir import Schedule
from autopar.spmd.routing import Groups


def expert_groups(schedule: Schedule) -> Iterator[Choice]:
    """A block for each device: the experts stay whole, or take one mesh axis, or take them all."""
    graph, mesh = schedule.graph, schedule.mesh
    products = (
        op
        for op in graph.program.walk()
        if (part := graph.rules.meaning_of(op).routing) and isinstance(part(op), Groups)
    )
    rows = math.gcd(*(op.operands[0].shape[0] for op in products))
    for shares in sorted({1, mesh.devices, *mesh.values()}) if rows else ():
        groups = math.gcd(rows, mesh.devices // shares)
        orders = track_orders(graph, groups, shares).orders.values()
        # Experts that stay where they are save no more than their bytes. In their place a group's
        # tokens are gathered, and their results summed.
        saved = sum(order.expert_bytes - 2 * order.token_bytes / order.groups for order in orders)
        if orders and (shares == 1 or saved > 0):
            yield [[groups, shares]]
