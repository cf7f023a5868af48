"""Proposes the mesh axes over which to split the length of scans."""

from __future__ import annotations

from collections.abc import Iterable, Iterator

from autopar.layouts.mesh import Axes
from autopar.passes.lengths import maps
from autopar.program.ir import Op, Value
from autopar.schedule.ir import Schedule
from autopar.search.reach import Reach
from autopar.spmd.graph import Graph, pin_of


def propose_lengths(schedule: Schedule) -> Iterator[list[list[int]]]:
    """The axes that the pins carry to a scan's length, and then also those that it has no other
    use for. Scans of one length are split alike, as a backward scan must be with its forward."""
    graph = schedule.graph
    scans = list(maps(graph.program, graph.rules))
    if not scans:
        return
    arriving: dict[int, set[str]] = {scan.params["length"]: set() for scan in scans}
    unused: dict[int, set[str]] = {length: set() for length in arriving}
    for axis in graph.mesh.axes:
        reach = Reach(graph, axis)
        for scan in scans:
            length, stacks = scan.params["length"], _stacks(scan)
            if any(_reaches(reach, stack, [0]) for stack in stacks):
                arriving[length].add(axis)
            elif not scan.params["carry"] and not any(
                _reaches(reach, x, range(x.ndim)) for x in (*scan.operands, *scan.results)
            ):
                unused[length].add(axis)
    earlier: list[list[int]] = []
    for spare in (False, True):
        rows = []
        for number, scan in enumerate(scans):
            length = scan.params["length"]
            wanted = [*_in_order(graph, arriving[length])]
            wanted += graph.mesh.ordered(unused[length] - arriving[length]) if spare else ()
            axes: Axes = ()
            for axis in wanted:
                divides = length % graph.mesh.ways((*axes, axis)) == 0
                axes += (axis,) if divides and not _accumulates_over(schedule, scan, axis) else ()
            rows += [[number, *map(graph.mesh.axes.index, axes)]] if axes and length else []
        if rows and rows != earlier:
            yield (earlier := rows)


def _stacks(scan: Op) -> list[Value]:
    consts, carry = scan.params["consts"], scan.params["carry"]
    return [*scan.operands[consts + carry :], *scan.results[carry:]]


def _reaches(reach: Reach, value: Value, dims: Iterable[int]) -> bool:
    maker, position = reach.graph.made_by[value]
    named = [(maker, maker.signature.results[position])]
    named += [(user, user.signature.operands[at]) for user, at in reach.graph.used_by[value]]
    return any(reach.factors[node.index] & {*own[dim]} for dim in dims for node, own in named)


def _accumulates_over(schedule: Schedule, scan: Op, axis: str) -> bool:
    """Whether this is a loop over micro-batches, with weights that the axis splits. It is there to
    save memory, which whole weights and gradients on every device would undo."""
    if not scan.params["carry"] or scan.origin.backward:
        return False
    consts = scan.operands[: scan.params["consts"]]
    return any(axis in schedule.made(x).split_axes for x in consts)


def _in_order(graph: Graph, axes: set[str]) -> Axes:
    """As a pin has them, if one does."""
    pins = (pinned[0] for node in graph.nodes if (pinned := pin_of(node)))
    orders = (dim for pin in pins for dim in pin.layout.dims if set(dim) == axes)
    return next(orders, graph.mesh.ordered(axes)) if len(axes) > 1 else tuple(axes)
