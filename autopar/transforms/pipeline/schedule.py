"""Which layers and which micro-batch each stage works on, tick by tick."""

from __future__ import annotations

import math
from typing import Any, NamedTuple

from autopar.ir.program import Program
from autopar.ir.scan import scans_in

Count = Any  # a number, or an array of them, traced or not


class PipelineSchedule(NamedTuple):
    """The layers are cut into `stages * repeats` groups, and stage s has groups s, s + stages, and
    so on. All micro-batches go round the stages once before any goes round again."""

    axis: str
    stages: int
    microbatches: int
    repeats: int
    layers: int

    @property
    def schedule(self) -> str:
        return "circular" if self.repeats > 1 else "plain"

    @property
    def group(self) -> int:
        """The layers that a stage runs in one tick. The last groups may be padded."""
        return -(-self.layers // (self.stages * self.repeats))

    @property
    def rows(self) -> int:
        """The layers of one stage."""
        return self.group * self.repeats

    @property
    def period(self) -> int:
        """The ticks of one round: a micro-batch must be back before it can start again."""
        return max(self.microbatches, self.stages)

    @property
    def ticks(self) -> int:
        return (self.repeats - 1) * self.period + self.microbatches + self.stages - 1

    @property
    def bubble(self) -> float:
        """The share of its ticks in which a stage has no micro-batch."""
        return 1 - self.repeats * self.microbatches / self.ticks

    @property
    def real_share(self) -> float:
        """Of the layers that run, those that are neither in the bubble nor padding."""
        return (1 - self.bubble) * self.layers / (self.rows * self.stages)

    def work(self, tick: Count, place: Count) -> tuple[Count, Count, Count]:
        """The round and the micro-batch of the stage at this place in line, and whether it has
        one. If it has not, the numbers may be out of range."""
        turn, number = divmod(tick - place, self.period)
        return turn, number, (turn >= 0) & (turn < self.repeats) & (number < self.microbatches)

    def slot(self, group: Count) -> Count:
        """Where its stage keeps a group. The groups that start on one device all have different
        slots, as have those that end on one, so one permute for each slot deals them all."""
        return (group + group // math.lcm(self.stages, self.repeats)) % self.repeats


def pipeline_of(program: Program) -> PipelineSchedule | None:
    """That of the program's pipeline, if it has one."""
    return next((scan.pipeline for scan in scans_in(program.walk()) if scan.pipeline), None)
