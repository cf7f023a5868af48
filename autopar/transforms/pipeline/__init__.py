"""Runs a step's repeated layers as stages over a mesh axis.

    scan(layer, x, weights)  ->  for each tick: scan(layer, micro-batch, own weights); pass it on

The forward scan and the backward scan each become such a loop over ticks, or under 1F1B they share
one with the loss. The stage axis is manual in the layers, as in a shard_map, and the search lays
them out over the other axes like any others.
"""

from __future__ import annotations

import dataclasses

from autopar.analysis.layers import layer_scans
from autopar.errors import AutoparError
from autopar.spmd.graph import Graph
from autopar.transforms.base import Transform
from autopar.transforms.pipeline.rewrite import pipelined
from autopar.transforms.pipeline.schedule import SCHEDULES, PipelineSchedule


@dataclasses.dataclass(frozen=True)
class Pipeline:
    """Runs a step's repeated layers as stages over a mesh axis.

    Args:
        axis: the mesh axis, whose size is the number of stages.
        microbatches: into how many the batch is cut. None is the planner's choice.
        repeats: how often each micro-batch goes round the stages: 1 is the plain schedule, and more
            a circular or interleaved one. None is the planner's choice.
        schedule: "gpipe" runs all micro-batches forwards and then all backwards. "1f1b" turns each
            back once it has its loss, and so holds the residuals of fewer. None is the planner's
            choice.
    """

    axis: str
    microbatches: int | None = None
    repeats: int | None = None
    schedule: str | None = None

    def __post_init__(self) -> None:
        if not isinstance(self.axis, str):
            raise AutoparError(f"A Pipeline needs the name of one mesh axis, not {self.axis!r}.")
        for name in ("microbatches", "repeats"):
            count = getattr(self, name)
            if count is not None and (type(count) is not int or count < 1):
                raise AutoparError(f"{name} must be an int of at least 1, or None, not {count!r}.")
        if self.schedule not in (None, *SCHEDULES):
            raise AutoparError(f"schedule must be 'gpipe', '1f1b' or None, not {self.schedule!r}.")


@dataclasses.dataclass(frozen=True)
class Stages(Transform):
    """A Pipeline with nothing left to choose. `proposals.Staging` proposes them."""

    name = "pipeline"
    axis: str
    microbatches: int
    repeats: int
    schedule: str = "gpipe"

    def table(self, graph: Graph) -> PipelineSchedule:
        scans, counts = layer_scans(graph), (self.microbatches, self.repeats)
        is_known = self.axis in graph.mesh.axes and self.schedule in SCHEDULES
        if not (scans and is_known and min(counts) > 0):
            raise AutoparError(
                f"The program has no such pipeline over {self.axis!r}, on {graph.mesh}."
            )
        return SCHEDULES[self.schedule](self.axis, graph.mesh[self.axis], *counts, scans[0].length)

    def apply(self, graph: Graph) -> Graph:
        return graph.with_program(pipelined(graph, self.table(graph)))
