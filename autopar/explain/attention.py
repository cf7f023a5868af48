"""What became of attention that is written out: a kernel, or why not and what that costs."""

from __future__ import annotations

import functools
from collections import defaultdict
from typing import NamedTuple

from autopar.cost.machine import Machine
from autopar.cost.prices import compute_seconds, fused_seconds, kernel_use, local_flops
from autopar.schedule.ir import Schedule
from autopar.spmd.graph import Graph
from autopar.transforms.attention.replacement import why_not_fused
from autopar.transforms.attention.sites import Site, find_sites

_WORTH_SAYING = 0.05  # of the step
_BACKWARD = 5 / 4  # a flash kernel's backward pass makes the scores again, beside four matmuls
TURNED_OFF, NO_QUICKER = "flash=False", "no kernel is forecast to be quicker"


class Swap(NamedTuple):
    source: str
    kernel: str


class SlowAttention(NamedTuple):
    """For one device and one step. The kernel is taken to skip no masked scores."""

    source: str
    seconds: float
    flash_seconds: float
    reason: str


def swaps(asked: Graph, schedule: Schedule, machine: Machine) -> list[Swap]:
    """`asked` is the graph as the user wrote it. A kernel has the origin of the scores' matmul."""
    written = {site.scores.origin.traceback for site in find_sites(asked)}
    found = (
        Swap(node.op.origin.source, str(kernel_use(node, schedule.placements[node.index], machine)))
        for node in schedule.graph.nodes
        if node.traits.attends and node.op.origin.traceback in written
    )
    return list(dict.fromkeys(found))


def slow_attention(
    asked: Graph, schedule: Schedule, machine: Machine, step_seconds: float, may_swap: bool
) -> list[SlowAttention]:
    """The greatest saving first. A CPU has no kernel that would be quicker."""
    sites = find_sites(asked) if machine.hardware.platform != "cpu" else []
    swapped = {node.op.origin.traceback for node in schedule.graph.nodes if node.traits.attends}

    @functools.cache
    def reason(site: Site) -> str:
        if site.reason or not may_swap:
            return site.reason or TURNED_OFF
        why = why_not_fused(site, asked, machine)
        return f"{NO_QUICKER}, as {why}" if why else NO_QUICKER

    # The ops that the backward pass derives from an op, or runs again, have its traceback.
    rows = {
        node.op.origin.traceback: (site.scores.origin.source, reason(site))
        for site in sorted(sites, key=lambda site: bool(site.reason))
        if site.reason or site.scores.origin.traceback not in swapped
        for node in site.nodes
        if node.op.origin.traceback
    }
    plain, flash = (defaultdict[tuple[str, str], float](float) for _ in range(2))
    for node in schedule.graph.nodes if rows else ():
        origin, placement = node.op.origin, schedule.placements[node.index]
        if (row := rows.get(origin.traceback)) and not node.traits.attends:
            plain[row] += node.iterations * compute_seconds(node, placement, machine)
            if node.traits.contracts:
                share = 0 if origin.recomputed else _BACKWARD if origin.backward else 1
                flops = share * local_flops(node, placement, schedule.mesh)
                flash[row] += node.iterations * fused_seconds(node.op, flops, machine)
    found = [SlowAttention(row[0], plain[row], flash[row], row[1]) for row in flash]
    found.sort(key=lambda row: row.flash_seconds - row.seconds)
    return [row for row in found if row.seconds - row.flash_seconds > _WORTH_SAYING * step_seconds]
