"""Prints the IR after the passes that AUTOPAR_PRINT_AFTER names, for developers."""

from __future__ import annotations

import os
import sys

from autopar.cost.machine import Machine
from autopar.errors import AutoparError
from autopar.ir.printing import format_program
from autopar.ir.program import Program
from autopar.passes import simplify as on_programs
from autopar.planner import overlap
from autopar.schedule import passes as on_schedules
from autopar.schedule.ir import Schedule
from autopar.schedule.printing import format_schedule

_VARIABLE = "AUTOPAR_PRINT_AFTER"
STAGES = (
    *("trace", *on_programs.PASSES, "search"),
    *(on_schedules.FIRST, *on_schedules.PASSES, *overlap.PASSES),
)


def print_after(stage: str, ir: Program | Schedule) -> None:
    if stage in _wanted():
        text = format_program(ir) if isinstance(ir, Program) else format_schedule(ir)
        print(f"== after {stage}\n{text}", file=sys.stderr)


def print_passes_of(schedule: Schedule, machine: Machine) -> None:
    """The search builds many schedules. This builds the chosen one again, aloud."""
    if _wanted():
        print_after("search", schedule.graph.program)
        graph, placements = schedule.graph, schedule.placements
        on_schedules.build_schedule(graph, placements, machine.target, print_after)


def _wanted() -> set[str]:
    names = set(os.environ.get(_VARIABLE, "").replace(",", " ").split())
    if unknown := names - {"all", *STAGES}:
        raise AutoparError(
            f"{_VARIABLE} names {min(unknown)!r}. Give all, or some of: {', '.join(STAGES)}."
        )
    return set(STAGES) if "all" in names else names
