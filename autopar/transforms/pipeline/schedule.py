"""Which layers and which micro-batch each stage works on, tick by tick."""

from __future__ import annotations

import functools
import heapq
import math
from typing import Any, NamedTuple

import numpy as np

from autopar.ir.program import Program
from autopar.ir.scan import scans_in

Count = Any  # a number, or an array of them, traced or not


class PipelineSchedule(NamedTuple):
    """The layers are cut into `stages * repeats` groups, and stage s has groups s, s + stages, and
    so on. All micro-batches go round the stages once before any goes round again, and the backward
    pass starts when the forward pass has ended, as in GPipe."""

    axis: str
    stages: int
    microbatches: int
    repeats: int
    layers: int

    @property
    def schedule(self) -> str:
        """As `Pipeline` names it."""
        return "gpipe"

    @property
    def name(self) -> str:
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
    def lag(self) -> int:
        """The ticks by which the backward pass starts after the forward pass."""
        return self.ticks

    @property
    def held(self) -> float:
        """Of how many micro-batches a stage has room for the residuals."""
        return self.microbatches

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


class Alternating(PipelineSchedule):
    """1F1B. As many micro-batches as there are stages go round all their times before the next
    start, and each turns back as soon as it has its loss. In a tick, a stage then runs one forwards
    and one backwards."""

    __slots__ = ()

    @property
    def schedule(self) -> str:
        return "1f1b"

    @property
    def name(self) -> str:
        return self.schedule

    @property
    def ticks(self) -> int:
        waves, last = divmod(self.microbatches - 1, self.stages)
        return ((waves + 1) * self.repeats - 1) * self.stages + last + self.stages

    @property
    def lag(self) -> int:
        return self.stages * self.repeats - 1

    @property
    def held(self) -> float:
        return (int(self.places().max()) + 1) / self.repeats

    def work(self, tick: Count, place: Count) -> tuple[Count, Count, Count]:
        wave, rest = divmod(tick - place, self.stages * self.repeats)
        turn, number = divmod(rest, self.stages)
        number += wave * self.stages
        return turn, number, (wave >= 0) & (number < self.microbatches)

    @functools.cache  # noqa: B019
    def places(self) -> np.ndarray:
        """`[stage, round, micro-batch]`: where the stage keeps that work's residuals."""
        places = np.zeros((self.stages, self.repeats, self.microbatches), np.int32)
        forward, backward = timetable(self, False), timetable(self, True)
        for stage, own in enumerate(places):
            free = list(range(own.size))
            for begins, ends in zip(forward[:, stage], backward[:, stage], strict=True):
                if begins >= 0:
                    own.flat[begins] = heapq.heappop(free)
                if ends >= 0:
                    heapq.heappush(free, int(own.flat[ends]))
        return places


SCHEDULES = {"gpipe": PipelineSchedule, "1f1b": Alternating}


def timetable(table: PipelineSchedule, is_backward: bool) -> np.ndarray:
    """`[tick, stage]` for the whole step: `round * microbatches + micro-batch`, or -1 for none.
    Rounds count as in the forward pass."""
    ticks, stages = np.ogrid[: table.lag + table.ticks, : table.stages]
    if is_backward:
        turn, number, is_busy = table.work(ticks - table.lag, stages[:, ::-1])
        turn = table.repeats - 1 - turn
    else:
        turn, number, is_busy = table.work(ticks, stages)
    return np.where(is_busy, turn * table.microbatches + number, -1)


def pipeline_of(program: Program) -> PipelineSchedule | None:
    """That of the program's pipeline, if it has one."""
    return next((scan.pipeline for scan in scans_in(program.walk()) if scan.pipeline), None)
