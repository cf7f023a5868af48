"""The check that a sharding survives from one op to another."""

from __future__ import annotations

import difflib

from autopar.errors import AutoparError
from autopar.explain.diagnosis import ADVICE, describe
from autopar.explain.paths import AxisPath, AxisTrace, format_path
from autopar.plan.plan import Plan, checked
from autopar.report.detail import check_axis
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


def follow(plan: Plan, axis: str, through: str, op: str) -> list[AxisPath]:
    """As `assert_reaches`, and returns the paths by which the axis arrives."""
    __tracebackhide__ = True
    schedule = checked(plan)._schedule
    graph = schedule.graph
    check_axis(graph.mesh, axis)
    known = sorted({*RULES, *graph.rules, *(str(each.name) for each in graph.program.walk())})
    for name in (through, op):
        if name not in known:
            close = ", ".join(difflib.get_close_matches(str(name), known, cutoff=0))
            raise AutoparError(f"The op {name!r} is unknown. The nearest names are: {close}.")
    starts, ends = (
        [node for node in graph.nodes if node.role == "op" and str(node.op.name) == name]
        for name in (through, op)
    )
    found = []
    traces = (AxisTrace(schedule, part) for part in graph.mesh.parts((axis,)))
    for route in (route for trace in traces for route in trace.paths(starts, ends)):
        if fault := route.fault:
            raise AssertionError(
                f"{axis!r} does not reach {describe(route.end)} through {through}.\n"
                f"It is dropped by {describe(fault.node)}.\n"
                f"Cause: {fault.text}.\n{ADVICE[fault.kind]}\n"
                f"The path from {through} on to {op}:\n{format_path(schedule, route.hops)}"
            )
        found.append(route)
    if not found:
        raise AssertionError(
            f"No {through} feeds any {op}: the program has {len(starts)} of the first and "
            f"{len(ends)} of the second."
        )
    return found
