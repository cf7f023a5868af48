"""From placements to the final Schedule: the passes in their order, each of them verified."""

from __future__ import annotations

import dataclasses
from collections.abc import Callable, Sequence

from autopar.schedule.barriers import insert_barriers
from autopar.schedule.buckets import fill_buckets
from autopar.schedule.builder import write
from autopar.schedule.disjoint import mark_disjoint
from autopar.schedule.ir import Block, Schedule, map_blocks
from autopar.schedule.verifier import verify
from autopar.spmd.graph import Graph
from autopar.spmd.placement import Placement

# Each is given the most bytes that are worth a copy into a bucket, and gives the new root block.
Pass = Callable[[Schedule, int], Block]


def _buckets(schedule: Schedule, bucket_bytes: int) -> Block:
    """A bucket holds several copies at once, so a plan that saves memory has none."""
    if schedule.graph.saves_memory or not bucket_bytes:
        return schedule.root
    return map_blocks(schedule.root, lambda block: fill_buckets(block, schedule.mesh, bucket_bytes))


def _barriers(schedule: Schedule, _: int) -> Block:
    return map_blocks(schedule.root, lambda block: insert_barriers(block, schedule))


FIRST = "reshards"  # the name under which the schedule is shown as it was written
PASSES: dict[str, Pass] = {
    "disjoint": lambda schedule, _: mark_disjoint(schedule.root),
    "buckets": _buckets,
    "barriers": _barriers,
}


def build_schedule(
    graph: Graph,
    placements: Sequence[Placement],
    bucket_bytes: int,
    after: Callable[[str, Schedule], None] = lambda name, schedule: None,
) -> Schedule:
    schedule = write(graph, placements)
    verify(schedule)
    after(FIRST, schedule)
    for name, run in PASSES.items():
        if (root := run(schedule, bucket_bytes)) is not schedule.root:
            schedule = dataclasses.replace(schedule, root=root)
            verify(schedule)
        after(name, schedule)
    return schedule
