"""The rows that every report shows, with repeated layers folded into one."""

from __future__ import annotations

import dataclasses
from collections.abc import Callable, Hashable, Iterable, Sequence
from typing import Any, NamedTuple, TypeVar

from autopar.cost.machine import Machine
from autopar.cost.memory import Usage
from autopar.explain import waste
from autopar.explain.diagnosis import ADVICE, path_of
from autopar.explain.findings import Collective, Fallback, Loss
from autopar.explain.recomputation import Recomputed
from autopar.explain.strategy import Strategy
from autopar.explain.timing import Timing
from autopar.ir.program import Value
from autopar.ir.source import short
from autopar.layouts.layout import Layout
from autopar.layouts.mesh import AnyMesh
from autopar.report.names import grouped, merged, skeleton
from autopar.schedule.ir import Buffer, Schedule
from autopar.spmd.graph import Node, local_bytes

Finding = TypeVar("Finding", Collective, Loss)


class PlanView(NamedTuple):
    """All that a report may know of a plan."""

    mesh: AnyMesh
    schedule: Schedule
    machine: Machine
    usage: Usage
    figures: dict[str, Any]
    result_names: Sequence[str]
    collectives: Sequence[Collective]
    losses: Sequence[Loss]
    fallbacks: Sequence[Fallback]
    recomputed: Sequence[Recomputed]
    name: str
    strategy: Strategy
    timing: Timing
    findings: Callable[[], Sequence[waste.Finding]]  # not yet found, since that may take a search


class Arrays(NamedTuple):
    """Arrays of one type and one layout. `bytes` is what one device holds of them all."""

    names: list[str]
    value: Value
    layout: Layout
    bytes: int


class Ops(NamedTuple):
    """Ops that do the same thing in the same layouts, from one line."""

    path: str
    source: str
    operands: str
    results: str
    backward: bool
    nodes: list[Node]


def named_arguments(view: PlanView) -> list[tuple[str, Buffer]]:
    return [(buffer.value.path, buffer) for buffer in view.schedule.root.inputs]


def named_results(view: PlanView) -> list[tuple[str, Buffer]]:
    return list(zip(view.result_names, view.schedule.root.outputs, strict=True))


def arrays(view: PlanView, named: Iterable[tuple[str, Buffer]]) -> list[Arrays]:
    """The largest first."""
    rows = []
    for group in grouped(named, lambda pair: (repr(pair[1].value), pair[1].layout)):
        value, layout = group[0][1].value, group[0][1].layout
        size = len(group) * local_bytes(value, layout, view.schedule.mesh)
        rows.append(Arrays([name for name, _ in group], value, layout, size))
    return sorted(rows, key=lambda row: -row.bytes)


def arguments(view: PlanView) -> list[tuple[str, Arrays]]:
    """Each with its role. The largest row of every role comes first, and then the others."""
    roles = view.strategy.anatomy.roles
    by_role = grouped(named_arguments(view), lambda pair: roles[pair[1].value])
    rows = [
        (rank > 0, roles[row.value], row)
        for named in by_role
        for rank, row in enumerate(arrays(view, named))
    ]
    return [(role, row) for _, role, row in sorted(rows, key=lambda x: (x[0], -x[2].bytes))]


def collectives(found: Iterable[Collective]) -> list[Collective]:
    """The costliest first."""
    rows = [
        dataclasses.replace(
            _merged(group),
            times=sum(collective.times for collective in group),
            seconds=sum(collective.seconds for collective in group),
        )
        for group in grouped(found, lambda c: (c.kind, c.axes, c.purpose, _likeness(c)))
    ]
    return sorted(rows, key=lambda row: -row.seconds)


def losses(found: Iterable[Loss]) -> list[Loss]:
    """Those that are most often a mistake first, and then the costliest."""
    rows = map(_merged, grouped(found, lambda loss: (loss.axis, loss.cause, _likeness(loss))))
    return sorted(rows, key=lambda row: (list(ADVICE).index(row.cause), -row.bytes))


def flagged(view: PlanView) -> list[Loss]:
    """The losses behind a finding. In a good plan, all are trades instead."""
    lines = {finding.source for finding in view.findings()}
    return [x for x in view.losses if x.source in lines and x.cause not in ("conflict", "cost")]


def fallbacks(found: Iterable[Fallback]) -> list[tuple[Fallback, int]]:
    return [
        (dataclasses.replace(group[0], scope=merged(each.scope for each in group)), len(group))
        for group in grouped(found, lambda each: (each.op, each.source, skeleton(each.scope)))
    ]


def ops(schedule: Schedule, nodes: Iterable[Node]) -> list[Ops]:
    """In program order. An operand that arrives in another layout shows both."""

    def operand(value: Value, needed: Layout) -> str:
        made = schedule.made(value)
        return f"{value} {made}" if made is needed else f"{value} {made} -> {needed}"

    def row(node: Node) -> Ops:
        op, placement = node.op, schedule.placements[node.index]
        operands = ", ".join(map(operand, op.operands, placement.operands))
        results = ", ".join(map("{} {}".format, op.results, placement.results))
        source = short(op.origin.source)
        return Ops(path_of(op), source, operands, results, op.origin.backward, [node])

    return [
        group[0]._replace(
            path=merged(each.path for each in group), nodes=[each.nodes[0] for each in group]
        )
        for group in grouped(map(row, nodes), lambda each: (skeleton(each.path), *each[1:5]))
    ]


def _likeness(finding: Collective | Loss) -> Hashable:
    """Types, layouts and positions must be equal. Names may differ in their numbers."""
    parts = finding._parts
    names = map(skeleton, (finding.scope, finding.reason, parts.argument))
    return finding.op, finding.source, parts._replace(argument=""), *names


def _merged(group: Sequence[Finding]) -> Finding:
    return dataclasses.replace(
        group[0],
        scope=merged(each.scope for each in group),
        value=group[0]._parts.value(merged(each._parts.argument for each in group)),
        reason=merged(each.reason for each in group),
        bytes=sum(each.bytes for each in group),
    )
