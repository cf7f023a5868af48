"""Runs a step's repeated layers as stages over a mesh axis.

    scan(layer, x, weights)  ->  for each tick: scan(layer, micro-batch, own weights); pass it on

The forward scan and the backward scan each become such a loop over ticks. The stage axis is manual
in them, as in a shard_map, and the search lays them out over the other axes like any others.
"""

from __future__ import annotations

import dataclasses

from autopar.errors import AutoparError
from autopar.spmd.graph import Graph
from autopar.transforms.base import Transform
from autopar.transforms.pipeline.rewrite import pipelined


@dataclasses.dataclass(frozen=True)
class Pipeline:
    """Runs a step's repeated layers as stages over a mesh axis.

    Args:
        axis: the mesh axis, whose size is the number of stages.
        microbatches: into how many the batch is cut. None is the planner's choice.
        repeats: how often each micro-batch goes round the stages: 1 is the plain schedule, and more
            a circular one. None is the planner's choice.
    """

    axis: str
    microbatches: int | None = None
    repeats: int | None = None

    def __post_init__(self) -> None:
        if not isinstance(self.axis, str):
            raise AutoparError(f"A Pipeline needs the name of one mesh axis, not {self.axis!r}.")
        for name in ("microbatches", "repeats"):
            count = getattr(self, name)
            if count is not None and (type(count) is not int or count < 1):
                raise AutoparError(f"{name} must be an int of at least 1, or None, not {count!r}.")


@dataclasses.dataclass(frozen=True)
class Stages(Transform):
    """A Pipeline with nothing left to choose. `proposals.Staging` proposes them."""

    name = "pipeline"
    axis: str
    microbatches: int
    repeats: int

    def apply(self, graph: Graph) -> Graph:
        return graph.with_program(pipelined(graph, self.axis, self.microbatches, self.repeats))
