"""From placements to the final Schedule: the passes in their order."""

from __future__ import annotations

import dataclasses
from collections.abc import Callable, Sequence
from typing import NamedTuple

from autopar.ir.verifier import verifies_every_step
from autopar.schedule.barriers import insert_barriers
from autopar.schedule.buckets import fill_buckets
from autopar.schedule.builder import write
from autopar.schedule.disjoint import mark_disjoint
from autopar.schedule.examples import end_loops_locally
from autopar.schedule.ir import Block, Buffer, Run, Schedule, map_blocks
from autopar.schedule.prefetch import advance_gathers, slice_gathers
from autopar.schedule.verifier import verify
from autopar.spmd.graph import Graph
from autopar.spmd.placement import Placement


class Target(NamedTuple):
    """What the passes need to know of the machine."""

    bucket_bytes: int  # the most that are worth a copy into a bucket
    overlaps: bool  # collectives can run behind compute


Pass = Callable[[Schedule, Target], Block]  # gives the new root block


def _buckets(schedule: Schedule, target: Target) -> Block:
    """A bucket holds several copies at once, so a plan that saves memory has none."""
    if schedule.graph.saves_memory or not (most := target.bucket_bytes):
        return schedule.root
    return map_blocks(schedule.root, lambda block: fill_buckets(block, schedule.mesh, most))


def _advance(schedule: Schedule, target: Target) -> Block:
    """Only a plan that saves memory has barriers that would hold its gathers back."""
    if not (schedule.graph.saves_memory and target.overlaps):
        return schedule.root
    return map_blocks(schedule.root, advance_gathers)


def _barriers(schedule: Schedule, target: Target) -> Block:
    free = _free(schedule, target)
    return map_blocks(schedule.root, lambda block: insert_barriers(block, schedule, free))


def _free(schedule: Schedule, target: Target) -> set[Buffer]:
    """A layer's gathered weights last one iteration at most, so XLA may start on them early."""
    if not (schedule.graph.saves_memory and target.overlaps):
        return set()
    return {b for each, _ in schedule.walk() if isinstance(each, Run) for b in slice_gathers(each)}


FIRST = "reshards"  # the name under which the schedule is shown as it was written
PASSES: dict[str, Pass] = {
    "disjoint": lambda schedule, _: mark_disjoint(schedule.root),
    "examples": lambda schedule, _: end_loops_locally(schedule),
    "buckets": _buckets,
    "advance": _advance,
    "barriers": _barriers,
}


def build_schedule(
    graph: Graph,
    placements: Sequence[Placement],
    target: Target,
    after: Callable[[str, Schedule], None] = lambda name, schedule: None,
) -> Schedule:
    schedule = write(graph, placements)
    if verifies_every_step():
        verify(schedule)
    after(FIRST, schedule)
    for name, run in PASSES.items():
        if (root := run(schedule, target)) is not schedule.root:
            schedule = dataclasses.replace(schedule, root=root)
            if verifies_every_step():
                verify(schedule)
        after(name, schedule)
    return schedule
