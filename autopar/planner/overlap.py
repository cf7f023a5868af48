"""The passes that hide more of a chosen schedule's collectives. Each is kept only if it pays."""

from __future__ import annotations

import itertools
from collections.abc import Callable

from autopar.cost.hidden import exposed_shares
from autopar.cost.priced import Priced
from autopar.planner.evaluation import is_gain
from autopar.schedule.fusion import Fuses
from autopar.schedule.gradients import with_timely_gradients
from autopar.schedule.ir import Schedule
from autopar.schedule.prefetch import with_prefetch
from autopar.schedule.rings import possible_rings, with_rings


def _prefetch(plan: Priced, limit: float) -> Priced:
    """It holds more and changes no layout, so it gets only the memory that is left over, and half
    of the margin.

    It also gathers once more, which gains nothing if the links are full already.
    """
    ties = plan.machine.hardware.compiler.fuses_into < Fuses.MATMULS
    early = with_prefetch(plan.schedule, ties)
    new = Priced(early, plan.objective)
    if early is plan.schedule or (new.held + new.usage.peak) / 2 > limit:
        return plan
    return new if new.totals.communication_seconds < plan.seconds else plan


def _gradients(plan: Priced, limit: float) -> Priced:
    """For a compiler that stores every product anyway, so that a barrier on one is free."""
    if plan.machine.compiler.fuses_into >= Fuses.MATMULS:
        return plan
    timely = with_timely_gradients(plan.schedule)
    return plan if timely is plan.schedule else Priced(timely, plan.objective)


def _rings(plan: Priced, limit: float) -> Priced:
    """Gathers and reduce-scatters of each pass are tried apart: some have other work to hide
    behind, and for those a ring only makes the matmul slower. So it is for all of a weight's."""
    if not (found := possible_rings(plan.schedule)):
        return plan
    hidden = exposed_shares(plan.graph, plan.machine)
    for backward, gathers in itertools.product((False, True), repeat=2):
        chosen = {
            ring.move.outputs[0]
            for ring in found
            if (ring.run.op.origin.backward, ring.gathers) == (backward, gathers)
            and ring.move.inputs[0].value not in hidden
        }
        if chosen:
            other = Priced(with_rings(plan.schedule, chosen), plan.objective)
            plan = other if is_gain(other.seconds, plan.seconds) else plan
    return plan


PASSES: dict[str, Callable[[Priced, float], Priced]] = {
    "prefetch": _prefetch,
    "rings": _rings,
    "gradients": _gradients,
}


def overlapped(
    plan: Priced, limit: float, rings: bool, after: Callable[[str, Schedule], None]
) -> Priced:
    """Without `rings`, every collective keeps its kind, as one who has ordered them expects."""
    for name, run in PASSES.items():
        if plan.machine.target.overlaps and (rings or run is not _rings):
            plan = run(plan, limit)
        after(name, plan.schedule)
    return plan
