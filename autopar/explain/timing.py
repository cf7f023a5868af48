"""Where a step's time goes: to which kind of work, and to which op and line."""

from __future__ import annotations

from collections import defaultdict
from collections.abc import Iterable
from typing import NamedTuple

from autopar.cost.machine import Machine
from autopar.cost.prices import compute_seconds
from autopar.explain.findings import Collective
from autopar.schedule.ir import Schedule
from autopar.spmd.graph import Node
from autopar.spmd.placement import split_axes
from autopar.transforms.pipeline.schedule import pipeline_of

MATMULS, OTHER_OPS, RECOMPUTATION = "matmuls and attention", "other ops", "recomputation"
REPEATED, PADDING, BUBBLE, WAITING = "repeated work", "padding", "bubble", "waiting for the links"


class Line(NamedTuple):
    """Ops of one name from one line, in both passes."""

    op: str
    source: str
    compute_seconds: float
    link_seconds: float


class Timing:
    def __init__(self, schedule: Schedule, machine: Machine) -> None:
        self.schedule, table = schedule, pipeline_of(schedule.graph.program)
        self._table = table
        self.seconds = {
            node: seconds
            for node, placement in zip(schedule.graph.nodes, schedule.placements, strict=True)
            if (seconds := node.iterations * compute_seconds(node, placement, machine))
        }

    def idle_axes(self, node: Node) -> tuple[str, ...]:
        """Those along which every device does the same."""
        choice = self.schedule.placements[node.index].choice
        busy = {*split_axes(node.signature, choice), *node.op.origin.manual}
        return tuple(axis for axis in self.schedule.mesh.axes if axis not in busy)

    def parts_of(self, node: Node) -> dict[str, float]:
        """Only a matmul counts as repeated: a light op is often cheaper to repeat than to send."""
        origin, seconds = node.op.origin, self.seconds[node]
        is_staged = self._table and self._table.axis in origin.manual
        busy = seconds * (1 - self._table.bubble) if self._table and is_staged else seconds
        real = min(seconds * origin.real_share, busy)
        needed = (
            real / self.schedule.mesh.ways(self.idle_axes(node)) if node.signature.flops else real
        )
        kind = (
            RECOMPUTATION if origin.recomputed else MATMULS if node.signature.flops else OTHER_OPS
        )
        return {BUBBLE: seconds - busy, PADDING: busy - real, REPEATED: real - needed, kind: needed}

    def parts(self, compute: float, step: float) -> dict[str, float]:
        """They add up to the step. The largest comes first."""
        found: dict[str, float] = defaultdict(float)
        for node in self.seconds:
            for kind, seconds in self.parts_of(node).items():
                found[kind] += seconds
        found[OTHER_OPS] += max(compute - sum(found.values()), 0)  # the copies around collectives
        found[WAITING] = step - compute
        return {kind: found[kind] for kind in sorted(found, key=lambda k: -found[k]) if found[kind]}

    def lines(self, collectives: Iterable[Collective]) -> list[Line]:
        """The costliest first."""
        found: dict[tuple[str, str], list[float]] = defaultdict(lambda: [0.0, 0.0])
        for node, seconds in self.seconds.items():
            found[str(node.op.name), node.op.origin.source][0] += seconds
        for each in collectives:
            found[each.op, each.source][1] += each.seconds
        rows = (Line(*key, *seconds) for key, seconds in found.items())
        return sorted(rows, key=lambda row: -row.compute_seconds - row.link_seconds)
