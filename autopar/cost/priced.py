"""A schedule with its forecasts, which are worked out when they are first asked for."""

from __future__ import annotations

import functools

from autopar import thresholds
from autopar.cost.forecast import Totals, totals
from autopar.cost.memory import Usage, memory_usage
from autopar.cost.objectives import Objective
from autopar.schedule.ir import Schedule


class Priced:
    def __init__(self, schedule: Schedule, objective: Objective) -> None:
        self.schedule, self.objective = schedule, objective
        self.graph, self.machine = schedule.graph, objective.machine

    @functools.cached_property
    def usage(self) -> Usage:
        return memory_usage(self.schedule, self.machine)

    @functools.cached_property
    def totals(self) -> Totals:
        return totals(self.schedule, self.machine)

    @property
    def cost(self) -> float:
        return self.objective.of_totals(self.totals)

    @property
    def seconds(self) -> float:
        return self.totals.seconds

    @property
    def held(self) -> float:
        """The peak with a margin. Arguments are known to the byte, and stacks nearly so."""
        usage = self.usage
        unsure = usage.peak - usage.arguments - usage.stacks
        return usage.peak + thresholds.MARGIN * unsure + thresholds.STACK_MARGIN * usage.stacks
