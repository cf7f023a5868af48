"""Why a value stops being split over an axis, and which op is to blame."""

from __future__ import annotations

from collections import deque
from typing import Literal, NamedTuple

from autopar.planning.graph import End, Node
from autopar.planning.roles import pin_of
from autopar.planning.schedule import Move, Schedule
from autopar.program.source import short
from autopar.spmd.placement import IDLE

CauseKind = Literal["missing rule", "pin", "conflict", "whole dimension", "size", "cost"]

_BY_INTEREST: tuple[CauseKind, ...] = ("missing rule", "pin", "whole dimension", "size", "conflict")
_HORIZON = 300  # nodes


class Cause(NamedTuple):
    kind: CauseKind
    node: Node
    text: str


def describe(node: Node) -> str:
    op = node.op
    if node.role == "argument":
        return op.results[0].name
    if node.role == "result":
        return "a result"
    return f"{op.path} at {short(op.origin.source)}" if op.origin.source else op.path


def lost_axes(schedule: Schedule, move: Move) -> list[str]:
    kept = (*move.step.after.split_axes, *schedule.needed(move.wanted_by).split_axes)
    return [axis for axis in move.step.before.split_axes if axis not in kept]


def why_moved(schedule: Schedule, use: End, dim: int, axis: str) -> Cause:
    """A plan gathers where that is cheapest, which may be well before the op that forces it.

    So follow the dimension on through the ops that run whole, to those that could not do otherwise.
    """
    graph, causes = schedule.graph, []
    pending, seen = deque([(use, dim)]), {(use, dim)}
    while pending and len(seen) < _HORIZON:
        (node, position), dim = pending.popleft()
        factors = node.signature.operands[position][dim]
        if cause := blocker(schedule, node, axis) or _obstacle(
            schedule, End(node, position), dim, axis
        ):
            causes.append(cause)
            continue
        for value, dims in zip(node.op.results, node.signature.results, strict=True):
            for step in (
                (u, d)
                for d, own in enumerate(dims)
                for u in graph.used_by[value]
                if {*own} & {*factors}
            ):
                if step not in seen and axis not in schedule.needed(step[0]).dims[step[1]]:
                    seen.add(step)
                    pending.append(step)
    if causes:
        return min(causes, key=lambda cause: _BY_INTEREST.index(cause.kind))
    node = use.node
    return Cause("cost", node, f"it costs less to run {describe(node)} without {axis!r} there")


def blocker(schedule: Schedule, node: Node, axis: str) -> Cause | None:
    """What keeps an axis off a node whatever its neighbours do."""
    if node.is_fallback:
        text = f"missing rule: {describe(node)} has no rule, so it runs whole"
        return Cause("missing rule", node, text)
    if (
        (pinned := pin_of(node))
        and None not in pinned[0].dims
        and axis not in pinned[0].layout.used_axes
    ):
        return _pinned(node)
    return None


def _pinned(node: Node) -> Cause:
    pinned = pin_of(node)
    assert pinned is not None
    return Cause("pin", node, f"a pin: {pinned[0].origin} asks for {pinned[0].layout}")


def _obstacle(schedule: Schedule, use: End, dim: int, axis: str) -> Cause | None:
    node, position = use
    signature, placement = node.signature, schedule.placements[node.index]
    factors, what = (
        signature.operands[position][dim],
        f"dimension {dim} of {node.op.operands[position]}",
    )
    if (pinned := pin_of(node)) and any(
        axes is not None and {*own} & {*factors}
        for axes, own in zip(pinned[0].dims, pinned[1], strict=True)
    ):
        return _pinned(node)
    if node.role == "argument":
        return Cause("conflict", node, f"a conflict: it replaces the donated {describe(node)}")
    if not factors:
        return Cause("whole dimension", node, f"the rule of {describe(node)} needs {what} whole")
    if placement.role(axis) not in (IDLE, *factors):
        text = f"a conflict: {describe(node)} uses {axis!r} for another dimension"
        return Cause("conflict", node, text)
    size, others = signature.factors[factors[0]].size, placement.choice[factors[0]]
    if axis not in others and size % (ways := schedule.mesh.ways((*others, axis))):
        return Cause("size", node, f"{describe(node)} cannot split {what} {ways} ways")
    return None


def reason(schedule: Schedule, move: Move) -> str:
    step, value = move.step, move.inputs[0].value
    if step.kind in ("all-reduce", "reduce-scatter"):
        maker = describe(schedule.graph.made_by[value].node)
        return f"completes the partial {step.before.partial[step.axes[0]]} from {maker}"
    axis = next(a for a in step.axes if a in step.before.split_axes)
    dim = step.before.dim_of(axis)
    assert dim is not None
    return why_moved(schedule, move.wanted_by, dim, axis).text
