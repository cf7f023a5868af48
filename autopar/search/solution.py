"""An answer of the search, written out as a schedule so that it can be priced in full."""

from __future__ import annotations

import functools

from autopar.cost.forecast import Totals, totals
from autopar.cost.memory import Usage, memory_usage
from autopar.schedule.passes import build_schedule
from autopar.search.search import Answer, Search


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
