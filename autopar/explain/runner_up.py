"""The next best layout of a value: the plan that a search finds if it may not have its own."""

from __future__ import annotations

import functools
import math
from typing import NamedTuple

from autopar.cost.machine import Machine
from autopar.cost.objectives import Time
from autopar.cost.priced import Priced
from autopar.ir.program import Value
from autopar.layouts.layout import Layout
from autopar.planner.layouts.candidates import Candidates
from autopar.planner.layouts.folding import can_be_exact
from autopar.planner.layouts.roles import any_roles
from autopar.planner.layouts.search import Search
from autopar.planner.overlap import overlapped
from autopar.schedule.ir import Schedule
from autopar.schedule.passes import build_schedule


class RunnerUp(NamedTuple):
    """The figures are those of the whole step."""

    layout: Layout
    seconds: float
    peak_bytes: int


class RunnersUp:
    """Of the program as the plan has transformed it, with its pins."""

    def __init__(self, schedule: Schedule, machine: Machine, limit: float, seconds: float) -> None:
        self._seconds = seconds
        self._schedule, self._objective, self._limit = schedule, Time(machine), limit

    @functools.cached_property
    def _search(self) -> Search:
        graph = self._schedule.graph
        return Search(graph, any_roles(graph), Candidates(self._objective), can_be_exact(graph))

    def of(self, value: Value) -> RunnerUp | None:
        """None if the value can have no other layout. To store more of it, and use only the same
        part, does not count as another."""
        own, search = self._schedule.made(value), self._search
        barred = {own}
        while True:
            placements = search.placements(search.solve(barred=(value, barred)))
            schedule = build_schedule(search.graph, placements, self._objective.machine.target)
            if (layout := schedule.made(value)) in barred:
                return None
            plan = overlapped(Priced(schedule, self._objective), self._limit, True, lambda *_: None)
            is_coarser = set(layout.split_axes) < set(own.split_axes)
            if not (is_coarser and math.isclose(plan.seconds, self._seconds)):
                return RunnerUp(layout, plan.seconds, plan.usage.peak)
            barred.add(layout)
