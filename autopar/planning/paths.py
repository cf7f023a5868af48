"""Follows a mesh axis from one op to another."""

from __future__ import annotations

from collections import deque
from collections.abc import Callable, Iterable, Sequence
from typing import NamedTuple

from autopar.layouts.layout import Layout
from autopar.planning.diagnosis import Cause, blocker, describe, why_moved
from autopar.planning.graph import End, Node
from autopar.planning.schedule import Schedule
from autopar.program.ir import Value
from autopar.spmd.placement import split_axes


class Hop(NamedTuple):
    """A value, and the use of it by which a path goes on."""

    value: Value
    use: End


class Journey(NamedTuple):
    """How an axis gets to one op, or where it is dropped on the way."""

    path: list[Hop]
    fault: Cause | None = None


def journeys(schedule: Schedule, axis: str, starts: Sequence[Node], op: str) -> list[Journey]:
    """One for each op of this name that any of `starts` feeds."""

    def carries(node: Node, layout: Layout) -> bool:
        return axis in layout.used_axes or axis in node.op.origin.manual

    def unbroken(hop: Hop) -> bool:
        maker = schedule.graph.made_by[hop.value].node
        return carries(maker, schedule.made(hop.value)) and carries(
            hop.use.node, schedule.needed(hop.use)
        )

    gathering = [node for node in starts if _gathered_operand(schedule, node, axis)]
    fed, spoilt = _explore(schedule, starts), _explore(schedule, gathering)
    carried = _explore(schedule, starts, unbroken)
    found = []
    for node in (node for node in fed if node.role == "op" and node.op.name == op):
        working = split_axes(node.signature, schedule.placements[node.index].choice)
        if node in spoilt:
            path = _path_to(schedule, node, spoilt, gathering)
        elif node not in carried:
            path = _path_to(schedule, node, fed, starts)
        else:
            path = _path_to(schedule, node, carried, starts)
            if axis in working or axis in node.op.origin.manual:
                found.append(Journey(path))
                continue
        found.append(Journey(path, _fault(schedule, axis, path, unbroken)))
    return found


def _explore(
    schedule: Schedule, starts: Iterable[Node], allowed: Callable[[Hop], bool] = lambda hop: True
) -> dict[Node, Hop]:
    """The last hop of the shortest path to each node. A result does not feed the next call."""
    arrivals: dict[Node, Hop] = {}
    pending = deque(starts)
    while pending:
        for value in pending.popleft().op.results:
            for use in schedule.graph.used_by[value]:
                hop = Hop(value, use)
                if use.node not in arrivals and use.node.role != "argument" and allowed(hop):
                    arrivals[use.node] = hop
                    pending.append(use.node)
    return arrivals


def _path_to(
    schedule: Schedule, node: Node, arrivals: dict[Node, Hop], starts: Sequence[Node]
) -> list[Hop]:
    path = [arrivals[node]]
    while (maker := schedule.graph.made_by[path[-1].value].node) not in starts:
        path.append(arrivals[maker])
    return path[::-1]


def _gathered_operand(schedule: Schedule, node: Node, axis: str) -> Hop | None:
    hops = (Hop(value, End(node, position)) for position, value in enumerate(node.op.operands))
    return next((hop for hop in hops if _gathers(schedule, hop, axis)), None)


def _gathers(schedule: Schedule, hop: Hop, axis: str) -> bool:
    had, has = schedule.made(hop.value), schedule.needed(hop.use)
    return axis in had.split_axes and axis not in has.split_axes


def _fault(
    schedule: Schedule, axis: str, path: list[Hop], unbroken: Callable[[Hop], bool]
) -> Cause:
    first = schedule.graph.made_by[path[0].value].node
    for node in (first, *(hop.use.node for hop in path)):
        if cause := blocker(schedule, node, axis):
            return cause
    broken = _gathered_operand(schedule, first, axis) or next(
        (h for h in path if not unbroken(h)), path[-1]
    )
    maker = schedule.graph.made_by[broken.value].node
    if (dim := schedule.made(broken.value).dim_of(axis)) is not None:
        return why_moved(schedule, broken.use, dim, axis)
    if axis in schedule.made(broken.value).partial:
        node = broken.use.node
        return Cause("conflict", node, f"a conflict: {describe(node)} needs the sum over {axis!r}")
    # The value never had the axis. See whether anything after it would have refused it.
    dims = (dim for dim, size in enumerate(broken.value.shape) if size % schedule.mesh[axis] == 0)
    for cause in (why_moved(schedule, broken.use, dim, axis) for dim in dims):
        if cause.kind in ("missing rule", "pin"):
            return cause
    if upstream := _earlier_gather(schedule, maker, axis):
        return upstream
    return Cause("cost", maker, f"no pin brings {axis!r} to the result of {describe(maker)}")


def _earlier_gather(schedule: Schedule, node: Node, axis: str) -> Cause | None:
    pending, seen = deque([node]), {node}
    while pending:
        node = pending.popleft()
        if node.role == "argument":
            continue
        if hop := _gathered_operand(schedule, node, axis):
            dim = schedule.made(hop.value).dim_of(axis)
            assert dim is not None
            return why_moved(schedule, hop.use, dim, axis)
        makers = {schedule.graph.made_by[value].node: None for value in node.op.operands}
        pending += (maker for maker in makers if maker not in seen)
        seen.update(makers)
    return None


def format_path(schedule: Schedule, path: Sequence[Hop]) -> str:
    """One line for each value: its type, its layout, and the op that makes it."""
    rows = []
    for value, use in path:
        made, needed = schedule.made(value), schedule.needed(use)
        layout = f"{made}" if made is needed else f"{made} -> {needed}"
        rows.append((f"{value} {layout}", describe(schedule.graph.made_by[value].node)))
    last = path[-1].use.node
    if results := last.op.results:
        rows.append((f"{results[0]} {schedule.made(results[0])}", describe(last)))
    width = max(len(left) for left, _ in rows)
    return "\n".join(f"  {left:<{width}}  {right}" for left, right in rows)
