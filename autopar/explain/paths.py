"""Follows a mesh axis through a schedule: on to an op, or back to the pin that it comes from."""

from __future__ import annotations

from collections.abc import Callable, Collection, Iterable, Iterator, Sequence
from typing import NamedTuple

from autopar.explain.diagnosis import Cause, blocker, conflict, describe, why_moved
from autopar.ir.program import Value
from autopar.layouts.layout import Layout
from autopar.schedule.ir import Move, Schedule
from autopar.spmd.graph import End, Node, pin_of
from autopar.spmd.placement import split_axes
from autopar.traversal import reachable


class Hop(NamedTuple):
    """A value, and the use of it by which a path goes on."""

    value: Value
    use: End


class AxisPath(NamedTuple):
    """How an axis gets to one op, or where it is dropped on the way."""

    hops: list[Hop]
    fault: Cause | None = None

    @property
    def end(self) -> Node:
        return self.hops[-1].use.node


class AxisTrace:
    """One mesh axis, in one schedule."""

    def __init__(self, schedule: Schedule, axis: str) -> None:
        self.schedule, self.graph, self.axis = schedule, schedule.graph, axis
        self._unpinned: set[Node] = set()

    def paths(self, starts: Sequence[Node], ends: Collection[Node]) -> Iterator[AxisPath]:
        """One for each of `ends` that any of `starts` feeds."""
        gathering = [node for node in starts if self._gathered_operand(node)]
        fed, spoilt = self._explore(starts), self._explore(gathering)
        carried, firsts = self._explore(starts, self._is_unbroken), set(starts)
        for node in (node for node in ends if node in fed):
            if node in spoilt:
                path = self._path_to(spoilt[node], spoilt, set(gathering))
            elif node in carried:
                # Of the operands that bring the axis, the largest tells the most.
                hops: Iterable[Hop] = filter(self._is_unbroken, self._reads(node))
                hops = (h for h in hops if (m := self._maker(h.value)) in carried or m in firsts)
                path = self._path_to(max(hops, key=lambda hop: hop.value.size), carried, firsts)
            else:
                path = self._path_to(fed[node], fed, firsts)
            arrives = node in carried and node not in spoilt and self.splits_work(node)
            yield AxisPath(path, None if arrives else self._fault(path))

    def splits_work(self, node: Node) -> bool:
        choice = self.schedule.placements[node.index].choice
        return self.axis in (*split_axes(node.signature, choice), *node.op.origin.manual)

    def pin_behind(self, value: Value) -> Node | None:
        """The nearest pin on this axis that an unbroken run of values ties to this one."""

        def tied(node: Node) -> Iterator[Node]:
            for hop in filter(self._keeps_dimension, (*self._reads(node), *self._onwards(node))):
                yield from (self._maker(hop.value), hop.use.node)

        seen = []
        for node in reachable({self._maker(value)} - self._unpinned, tied):
            if (pinned := pin_of(node)) and self.axis in pinned[0].layout.split_axes:
                return node
            seen.append(node)
        self._unpinned.update(seen)
        return None

    def why_left(self, move: Move) -> Cause:
        """A split that no pin asked for is the plan's own trade, wherever it has to end."""
        dim = move.step.before.dim_of(self.axis)
        assert dim is not None
        cause = why_moved(self.schedule, move.wanted_by, dim, self.axis)
        if cause.kind == "pin" and cause.node.role in ("argument", "result"):
            text = f"cost: it is cheaper to compute {describe(cause.node)} in parts, then gather it"
        elif cause.kind in ("whole dimension", "size"):
            text = f"cost: the split pays, though {cause.text}"
        else:
            return cause
        pinned = self.pin_behind(move.inputs[0].value)
        return cause if pinned else cause._replace(kind="cost", text=text)

    def why_absent(self, value: Value, uses: Iterable[End]) -> Cause:
        """Why a value is made without the axis: what comes after it, or what came before."""
        maker, ways = self._maker(value), self.schedule.mesh[self.axis]
        if cause := blocker(maker, self.axis):
            return cause
        dims = [dim for dim, size in enumerate(value.shape) if size % ways == 0]
        later = [why_moved(self.schedule, use, dim, self.axis) for use in uses for dim in dims]
        earlier = self._earlier_drop(maker)
        refusals = (c for c in (earlier, *later) if c and c.kind in ("missing rule", "pin"))
        if cause := next(refusals, earlier):
            return cause
        if not dims:
            text = f"no dimension of {value} from {describe(maker)} splits {ways} ways"
            return Cause("size", maker, text)
        if cause := next((c for c in later if c.kind == "conflict"), None):
            return cause
        if self.splits_work(maker):
            return conflict(self.schedule, maker, self.axis)
        return Cause("cost", maker, f"nothing brings {self.axis!r} to {describe(maker)}")

    def _fault(self, path: list[Hop]) -> Cause:
        first = self._maker(path[0].value)
        broken = self._gathered_operand(first) or next(
            (hop for hop in path if not self._is_unbroken(hop)), path[-1]
        )
        made, user = self.schedule.made(broken.value), broken.use.node
        dim = made.dim_of(self.axis)
        dropped = None if dim is None else why_moved(self.schedule, broken.use, dim, self.axis)
        if dropped and dropped.kind != "cost":
            return dropped
        # An op further on that would refuse the axis is why it is dropped early, or never starts.
        blockers = (blocker(node, self.axis) for node in (first, *(hop.use.node for hop in path)))
        if cause := next(filter(None, blockers), dropped):
            return cause
        if self.axis in made.partial:
            text = f"conflict: {describe(user)} is not split, as {self.axis!r} holds a partial sum"
            return Cause("conflict", user, text)
        return self.why_absent(broken.value, [broken.use])

    def _earlier_drop(self, node: Node) -> Cause | None:
        for maker in reachable([node], lambda n: (self._maker(x.value) for x in self._reads(n))):
            if hop := self._gathered_operand(maker):
                dim = self.schedule.made(hop.value).dim_of(self.axis)
                assert dim is not None
                return why_moved(self.schedule, hop.use, dim, self.axis)
        return None

    def _maker(self, value: Value) -> Node:
        return self.graph.made_by[value].node

    def _reads(self, node: Node) -> list[Hop]:
        """A result that replaces a donated argument does not feed it within one call."""
        operands = () if node.role == "argument" else node.op.operands
        return [Hop(value, End(node, position)) for position, value in enumerate(operands)]

    def _onwards(self, node: Node) -> list[Hop]:
        return [Hop(value, use) for value in node.op.results for use in self.graph.used_by[value]]

    def _carries(self, node: Node, layout: Layout) -> bool:
        return self.axis in layout.used_axes or self.axis in node.op.origin.manual

    def _is_unbroken(self, hop: Hop) -> bool:
        made, needed = self.schedule.made(hop.value), self.schedule.needed(hop.use)
        return self._carries(self._maker(hop.value), made) and self._carries(hop.use.node, needed)

    def _keeps_dimension(self, hop: Hop) -> bool:
        dim = self.schedule.made(hop.value).dim_of(self.axis)
        return dim is not None and dim == self.schedule.needed(hop.use).dim_of(self.axis)

    def _gathered_operand(self, node: Node) -> Hop | None:
        for hop in self._reads(node):
            had, has = self.schedule.made(hop.value), self.schedule.needed(hop.use)
            if self.axis in had.split_axes and self.axis not in has.split_axes:
                return hop
        return None

    def _explore(
        self, starts: Iterable[Node], allowed: Callable[[Hop], bool] = lambda hop: True
    ) -> dict[Node, Hop]:
        """The last hop of the shortest path to each node."""
        arrivals: dict[Node, Hop] = {}

        def onwards(node: Node) -> Iterator[Node]:
            for hop in self._onwards(node):
                if (
                    (user := hop.use.node) not in arrivals
                    and user.role != "argument"
                    and allowed(hop)
                ):
                    arrivals[user] = hop
                    yield user

        list(reachable(starts, onwards))
        return arrivals

    def _path_to(self, last: Hop, arrivals: dict[Node, Hop], starts: set[Node]) -> list[Hop]:
        path = [last]
        while (maker := self._maker(path[-1].value)) not in starts:
            path.append(arrivals[maker])
        return path[::-1]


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
