"""An answer of the search, written out as a schedule so that it can be priced in full."""

from __future__ import annotations

import functools
from collections.abc import Callable, Sequence

from autopar.cost.forecast import Totals, totals
from autopar.cost.memory import Usage, memory_usage
from autopar.cost.objectives import Objective
from autopar.schedule.passes import build_schedule
from autopar.search.search import Answer, Search

# Of the temporaries: the memory model's usual error, which a plan leaves free if it can.
MARGIN = 0.1


class Solution:
    def __init__(self, search: Search, answer: Answer) -> None:
        self.answer, self.objective = answer, search.candidates.objective
        self._machine = self.objective.machine
        placements = search.placements(answer)
        self.schedule = build_schedule(search.graph, placements, self._machine.target)

    @classmethod
    def best_of(cls, search: Search) -> Solution:
        return cls(search, search.solve())

    @functools.cached_property
    def usage(self) -> Usage:
        return memory_usage(self.schedule, self._machine)

    @functools.cached_property
    def totals(self) -> Totals:
        return totals(self.schedule, self._machine)

    @property
    def cost(self) -> float:
        return self.objective.of_totals(self.totals)

    @property
    def held(self) -> float:
        return with_margin(self.usage)


def with_margin(usage: Usage) -> float:
    """The peak with a margin. Arguments are known to the byte, so the margin is on the rest."""
    return usage.peak + MARGIN * (usage.peak - usage.arguments)


def best(solutions: Sequence[Solution], limit: float, objective: Objective) -> Solution:
    """By the forecast of each schedule, which sees what a sum over nodes and edges cannot."""

    def cost(solution: Solution) -> float:
        return objective.of_totals(solution.totals)

    measures: tuple[Callable[[Solution], float], ...] = (lambda s: s.held, lambda s: s.usage.peak)
    for measure in measures:
        if fitting := [solution for solution in solutions if measure(solution) <= limit]:
            return min(fitting, key=cost)
    return min(solutions, key=lambda solution: (solution.usage.peak, cost(solution)))
