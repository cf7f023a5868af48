"""Answers to questions about a plan: what runs in a scope, why a layout, and where an axis goes."""

from __future__ import annotations

import difflib
import math
import re
from collections.abc import Iterable, Iterator, Sequence

from autopar.errors import AutoparError
from autopar.explain.diagnosis import ADVICE, describe, describe_pin, path_of, scope_of
from autopar.explain.paths import AxisPath, AxisTrace, format_path
from autopar.explain.runner_up import RunnersUp
from autopar.ir.program import Value
from autopar.ir.source import short
from autopar.layouts.mesh import MeshShape
from autopar.paths import matches_end
from autopar.report import digest
from autopar.report.digest import PlanView
from autopar.report.names import count_of, grouped, merged, printable, skeleton
from autopar.report.screen import loss_lines
from autopar.report.text import columns
from autopar.schedule.ir import Schedule
from autopar.sizes import format_bytes, format_seconds
from autopar.spmd.graph import Node, pin_of

_MOST = 8  # answers to one question; a narrower pattern shows the others
# A question may name `state/0/mu/w` as Python does, `state[0].mu['w']`.
_SUBSCRIPT = re.compile(r"""\['((?:[^'\\]|\\.)*)'\]|\["((?:[^"\\]|\\.)*)"\]|\[(\d+)\]|\.(\w+)""")


def check_axis(mesh: MeshShape, axis: str) -> None:
    if axis not in (mesh := mesh.whole).axes:
        fault = "has size 1, so it splits nothing" if axis in list(mesh) else "is unknown"
        raise AutoparError(f"The axis {axis!r} {fault}. The mesh is {mesh}.")


def scope(view: PlanView, pattern: str) -> str:
    """Every op under a scope, with its results and operands."""
    schedule, wanted = view.schedule, pattern.strip("/") or "*"
    nodes = [
        n for n in _ops(schedule) if matches_end(path_of(n.op), f"{wanted}/*") or wanted == "*"
    ]
    if not nodes:
        raise _no_match("scope", pattern, (scope_of(node.op) for node in _ops(schedule)))
    lines = []
    rows = digest.ops(schedule, nodes)
    for group in grouped(sorted(rows, key=lambda row: row.backward), lambda row: row.backward):
        lines.append("Backward" if group[0].backward else "Forward")
        lines += columns(
            (f"{len(row.nodes)}x", row.path, row.source, f"{row.results} <- {row.operands or '()'}")
            for row in group
        )
    return "\n".join(lines)


def why(view: PlanView, pattern: str) -> str:
    """For each axis, why it does or does not split an argument or an op's results."""
    schedule = view.schedule
    inputs = schedule.graph.program.inputs
    wanted = _SUBSCRIPT.sub(lambda key: "/" + key[key.lastindex or 0], pattern)
    found = [
        (schedule.graph.made_by[value].node, value.path, value)
        for value in inputs
        if matches_end(value.path, wanted) or matches_end(value.path, f"{wanted}/*")
    ]
    found += [
        (node, describe(node), value)
        for node in _matching_ops(schedule, pattern)
        for value in node.op.results
    ]
    if not found:
        known = [*(value.path for value in inputs), *(path_of(node.op) for node in _ops(schedule))]
        raise _no_match("why", pattern, known)
    groups = grouped(found, lambda row: (_likeness(row[0]), repr(row[2]), schedule.made(row[2])))
    limit, seconds = view.figures["memory_limit"] or math.inf, view.figures["step_seconds"]
    others = RunnersUp(schedule, view.machine, limit, seconds)

    def answer(name: str, value: Value) -> str:
        first, *lines = _reasons(schedule, name, value)
        axes, other = len(schedule.mesh.axes), _next_best(view, others, value)
        return "\n".join(map(printable, [first, *lines[:axes], *other, *lines[axes:]]))

    answers = (answer(merged(row[1] for row in group), group[0][2]) for group in groups[:_MOST])
    return "\n\n".join([*answers, *_left_out(groups)])


def _next_best(view: PlanView, others: RunnersUp, value: Value) -> list[str]:
    """Nothing for a value that a pin or its rule leaves no choice."""
    pinned = pin_of(view.schedule.graph.made_by[value].node)
    if (pinned and None not in pinned[0].dims) or not value.ndim or not (other := others.of(value)):
        return []
    figures = view.figures
    longer = other.seconds - figures["step_seconds"]
    change = f"{format_seconds(abs(longer))} {'longer' if longer >= 0 else 'shorter'}"
    change = change if abs(longer) > 1e-6 * other.seconds else "the same"
    held = f"{format_bytes(other.peak_bytes)} in place of {format_bytes(figures['peak_bytes'])}"
    over = ", which is over the limit" * (other.peak_bytes > (figures["memory_limit"] or math.inf))
    step = f"a step of {format_seconds(other.seconds)} ({change})"
    rank = "a quicker plan has" if change.endswith("shorter") else "the next best is"
    return [f"  {rank} {other.layout}: {step} that holds {held}{over}"]


def _reasons(schedule: Schedule, name: str, value: Value) -> Iterator[str]:
    layout, uses = schedule.made(value), schedule.graph.used_by[value]
    yield f"{name}: {value} {layout}"
    for axis in schedule.mesh.axes:
        trace, dim = AxisTrace(schedule, axis), layout.dim_of(axis)
        if axis in layout.partial:
            yield f"  {axis!r} holds a partial {layout.partial[axis]}: each device has some terms"
        elif dim is None:
            yield f"  {axis!r} does not split it; {trace.why_absent(value, uses).text}"
        elif (node := trace.pin_behind(value)) and (pinned := pin_of(node)):
            how = "is pinned" if value in node.op.results else "follows from a pin"
            yield f"  {axis!r} on dimension {dim} {how}: {describe_pin(pinned[0])}"
        else:
            yield f"  {axis!r} on dimension {dim} is autopar's choice"
    readers = grouped(uses, lambda use: (_likeness(use.node), schedule.needed(use)))
    for group in readers[:_MOST]:
        yield f"  read as {schedule.needed(group[0])} by {merged(describe(u.node) for u in group)}"
    yield from (f"  {line}" for line in _left_out(readers))


def axis_losses(view: PlanView, axis: str) -> str:
    """The arguments that an axis splits, and every place where it is lost."""
    check_axis(view.schedule.mesh, axis)
    (part, *_) = view.schedule.mesh.parts((axis,))
    split = [p for p in digest.named_arguments(view) if part in p[1].layout.split_axes]
    rows = digest.losses(loss for loss in view.losses if loss.axis == axis)
    heading = (
        f"{axis!r} splits {count_of(len(split), 'argument')}, and is lost in "
        f"{count_of(len(rows), 'kind')} of place."
    )
    return "\n".join(map(printable, [heading, *loss_lines(rows)]))


def axis_path(view: PlanView, axis: str, pattern: str) -> str:
    """The way of an axis from the arguments that it splits to each op that matches."""
    check_axis(view.schedule.mesh, axis)
    parts = view.schedule.mesh.parts((axis,))
    return "\n\n".join(_part_path(view.schedule, part, pattern) for part in parts)


def _part_path(schedule: Schedule, axis: str, pattern: str) -> str:
    ends = _matching_ops(schedule, pattern)
    if not ends:
        raise _no_match("to", pattern, (path_of(node.op) for node in _ops(schedule)))
    trace = AxisTrace(schedule, axis)
    arguments = [node for node in schedule.graph.nodes if node.role == "argument"]
    split = [node for node in arguments if axis in schedule.made(node.op.results[0]).split_axes]
    found = list(trace.paths(split, ends))
    fed = {route.end for route in found}
    found += trace.paths(arguments, [node for node in ends if node not in fed])
    if not found:
        return f"No argument feeds {pattern}."
    found.sort(key=lambda route: route.fault is None)
    groups = grouped(found, lambda j: (_likeness(j.end), j.fault and j.fault.kind))
    answers = (_path_report(schedule, axis, group) for group in groups[:_MOST])
    return "\n\n".join([*answers, *_left_out(groups)])


def _path_report(schedule: Schedule, axis: str, group: Sequence[AxisPath]) -> str:
    (path, fault), end = group[0], merged(describe(route.end) for route in group)
    lines = [f"{axis!r} reaches {end}:"]
    if fault:
        lines = [f"{axis!r} is lost on its way to {end}.", fault.text, f"> {ADVICE[fault.kind]}"]
    return "\n".join(map(printable, [*lines, *format_path(schedule, path).split("\n")]))


def _likeness(node: Node) -> tuple[str, str, str]:
    """Layers fold, but lines do not."""
    name = node.op.results[0].path if node.role == "argument" else path_of(node.op)
    return node.role, skeleton(name), short(node.op.origin.source)


def _ops(schedule: Schedule) -> list[Node]:
    return [node for node in schedule.graph.nodes if node.role == "op"]


def _matching_ops(schedule: Schedule, pattern: str) -> list[Node]:
    """Those of the forward pass first."""
    nodes = (
        node
        for node in _ops(schedule)
        if matches_end(path_of(node.op), pattern) or matches_end(node.op.path, pattern)
    )
    return sorted(nodes, key=lambda node: node.op.origin.backward)


def _left_out(groups: Sequence[object]) -> list[str]:
    return [f"... and {len(groups) - _MOST} more."] if len(groups) > _MOST else []


def _no_match(keyword: str, pattern: str, known: Iterable[str]) -> AutoparError:
    names = [name for name in dict.fromkeys(known) if name]
    nearest = ", ".join(difflib.get_close_matches(pattern, names, n=4, cutoff=0))
    hint = f"The nearest are: {nearest}." if names else "Name scopes with jax.named_scope."
    return AutoparError(printable(f"{keyword}={pattern!r} matches nothing. {hint}"))
