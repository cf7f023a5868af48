"""The passes that hide more of a chosen schedule's collectives. Each is kept only if it pays."""

from __future__ import annotations

import itertools
from collections.abc import Callable

from autopar.cost.forecast import totals
from autopar.cost.machine import Machine
from autopar.cost.memory import memory_usage
from autopar.effort import EFFORT
from autopar.schedule.fusion import Fuses
from autopar.schedule.ir import Schedule
from autopar.schedule.prefetch import with_prefetch
from autopar.schedule.rings import possible_rings, with_rings
from autopar.search.hiding import exposed_shares
from autopar.search.solution import with_margin


def _prefetch(schedule: Schedule, machine: Machine, limit: float) -> Schedule:
    """It holds more and changes no layout, so it gets only the memory that is left over.

    It also gathers once more, which gains nothing if the links are full already.
    """
    ties = machine.hardware.compiler.fuses_into < Fuses.MATMULS
    early = with_prefetch(schedule, ties)
    if early is schedule or with_margin(memory_usage(early, machine)) > limit:
        return schedule
    has_room = totals(early, machine).communication_seconds < totals(schedule, machine).seconds
    return early if has_room else schedule


def _rings(schedule: Schedule, machine: Machine, limit: float) -> Schedule:
    """Gathers and reduce-scatters of each pass are tried apart: some have other work to hide
    behind, and for those a ring only makes the matmul slower. So it is for all of a weight's."""
    if not (found := possible_rings(schedule)):
        return schedule
    hidden = exposed_shares(schedule.graph, machine)
    seconds = totals(schedule, machine).seconds
    for backward, gathers in itertools.product((False, True), repeat=2):
        chosen = {
            ring.move.outputs[0]
            for ring in found
            if (ring.run.op.origin.backward, ring.gathers) == (backward, gathers)
            and ring.move.inputs[0].value not in hidden
        }
        if chosen:
            other = with_rings(schedule, chosen)
            if (less := totals(other, machine).seconds) < (1 - EFFORT.least_variant_gain) * seconds:
                schedule, seconds = other, less
    return schedule


PASSES: dict[str, Callable[[Schedule, Machine, float], Schedule]] = {
    "prefetch": _prefetch,
    "rings": _rings,
}


def overlapped(
    schedule: Schedule, machine: Machine, limit: float, after: Callable[[str, Schedule], None]
) -> Schedule:
    for name, run in PASSES.items():
        schedule = run(schedule, machine, limit) if machine.target.overlaps else schedule
        after(name, schedule)
    return schedule
