"""Decides whether a chosen schedule gathers each layer's weights during the layer before."""

from __future__ import annotations

from autopar.cost.forecast import totals
from autopar.cost.machine import Machine
from autopar.cost.memory import Usage, memory_usage
from autopar.schedule.fusion import Fuses
from autopar.schedule.ir import Schedule
from autopar.schedule.prefetch import with_prefetch
from autopar.search.solution import with_margin


def prefetching(
    schedule: Schedule, usage: Usage, machine: Machine, limit: float
) -> tuple[Schedule, Usage]:
    """Prefetch holds more and changes no layout, so it gets only the memory that is left over.

    It also gathers once more, which gains nothing if the links are full already.
    """
    ties = machine.hardware.compiler.fuses_into < Fuses.MATMULS
    early = with_prefetch(schedule, ties) if machine.target.overlaps else schedule
    if early is schedule:
        return schedule, usage
    more, sending = memory_usage(early, machine), totals(early, machine).communication_seconds
    has_room = with_margin(more) <= limit and sending < totals(schedule, machine).seconds
    return (early, more) if has_room else (schedule, usage)
