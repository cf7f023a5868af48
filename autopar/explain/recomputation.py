"""What a plan computes twice, and what that saves and costs."""

from __future__ import annotations

from collections import defaultdict
from dataclasses import dataclass

from autopar.cost.machine import Machine
from autopar.cost.prices import compute_seconds
from autopar.explain.diagnosis import scope_of
from autopar.schedule.ir import Run, Schedule
from autopar.spmd.graph import local_bytes


@dataclass(frozen=True)
class Recomputed:
    """Ops of one name from one line. Figures are for one device, over all `times` that they run.

    `bytes` is what the backward pass reads of their results, and would otherwise have been kept.
    """

    op: str
    scope: str
    source: str
    times: int
    bytes: int
    seconds: float


def recomputed(schedule: Schedule, machine: Machine) -> list[Recomputed]:
    """The costliest first."""
    rows: dict[tuple[str, str, str], list[tuple[int, int, float]]] = defaultdict(list)
    for run, times in schedule.walk():
        if not (isinstance(run, Run) and run.node and run.op.origin.recomputed):
            continue
        if run.traits.cheap or run.traits.aliases:
            continue
        saved = sum(
            local_bytes(buffer.value, buffer.layout, schedule.mesh)
            for buffer in run.outputs
            if any(user.op.origin.backward for user, _ in schedule.graph.used_by[buffer.value])
        )
        seconds = compute_seconds(run.node, schedule.placements[run.node.index], machine)
        key = (str(run.op.name), scope_of(run.op), run.op.origin.source)
        rows[key].append((times, times * saved, times * seconds))
    found = [Recomputed(*key, *map(sum, zip(*runs, strict=True))) for key, runs in rows.items()]
    return sorted(found, key=lambda row: -row.seconds)
