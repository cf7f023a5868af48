"""The check that a sharding survives from one op to another."""

from __future__ import annotations

import difflib

from autopar.errors import AutoparError
from autopar.plan import Plan
from autopar.planning.paths import Journey, format_path, journeys
from autopar.rules import RULES


def assert_reaches(plan: Plan, axis: str, through: str, op: str) -> None:
    """Passes if some `through` op feeds an `op`, and every `op` so fed

    - runs split over `axis`,
    - has a path from a `through` result on which every value is split or partial over `axis`, and
    - is fed by no `through` op that gathers `axis` from its operand.

    The axis may start at a dimension that the `through` op makes.
    """
    __tracebackhide__ = True
    follow(plan, axis, through, op)


def follow(plan: Plan, axis: str, through: str, op: str) -> list[Journey]:
    """As `assert_reaches`, and returns the paths by which the axis arrives."""
    __tracebackhide__ = True
    if not isinstance(plan, Plan):
        raise AutoparError(f"Expected a Plan, from step.plan(...), but got {type(plan).__name__}.")
    schedule = plan._schedule
    graph = schedule.graph
    if axis not in graph.mesh.axes:
        fault = "has size 1, so it splits nothing" if axis in graph.mesh else "is unknown"
        raise AutoparError(f"The axis {axis!r} {fault}. The mesh is {graph.mesh}.")
    known = {*RULES, *graph.rules, *(known.name for known in graph.program.walk())}
    for name in (through, op):
        if name not in known:
            close = ", ".join(difflib.get_close_matches(str(name), known, cutoff=0.4))
            raise AutoparError(f"The op {name!r} is unknown. The nearest names are: {close}.")
    starts = [node for node in graph.nodes if node.role == "op" and node.op.name == through]
    found = journeys(schedule, axis, starts, op)
    if not found:
        count = sum(node.op.name == op for node in graph.nodes)
        raise AssertionError(
            f"No {through} feeds any {op}: the program has {len(starts)} of the first and {count} "
            "of the second."
        )
    for path, fault in found:
        if fault:
            raise AssertionError(
                f"{axis!r} does not reach {path[-1].use.node.op} through {through}.\n"
                f"It is dropped by {fault.node.op}.\nCause: {fault.text}.\n"
                f"The path from {through} on to {op}:\n{format_path(schedule, path)}"
            )
    return found
