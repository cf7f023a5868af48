"""Why a value stops being split over an axis, and which op is to blame."""

from __future__ import annotations

import itertools
from collections.abc import Iterator
from typing import Literal, NamedTuple

from autopar.analysis.dimensions import factors_at, places_of
from autopar.ir.program import Op, Value
from autopar.ir.source import short
from autopar.layouts.specs import Pin
from autopar.schedule.ir import Move, Schedule
from autopar.spmd.graph import End, Graph, Node, pin_of
from autopar.spmd.placement import IDLE
from autopar.traversal import reachable

CauseKind = Literal["missing rule", "pin", "whole dimension", "size", "conflict", "cost"]
Positions = tuple[int | None, ...]  # the dimension, and then the operand, that a text names

# What a user can do about each cause, starting with the one that is most often a mistake.
ADVICE: dict[CauseKind, str] = {
    "missing rule": "Give the op a rule: ap.custom_op, or rules=ap.RULES | {name: ap.Rule(...)}.",
    "pin": "If that is not meant, add the axis to the spec, or leave the dimension UNCONSTRAINED.",
    "whole dimension": "Split another dimension here, or use an op whose rule can split this one.",
    "size": "Pad the dimension to a multiple of the axis, or use a smaller axis.",
    "conflict": "An axis serves one dimension of an op. FSDP means this; if not, use two axes.",
    "cost": "The plan chose this as the cheapest way. To choose otherwise, use op_specs.",
}
_HORIZON = 300  # how many uses are searched for a culprit


class Cause(NamedTuple):
    kind: CauseKind
    node: Node
    text: str
    positions: Positions = ()


def scope_of(op: Op) -> str:
    """The user's scopes, without the one that jnp.einsum names after its subscripts."""
    return "/".join(part for part in op.origin.scope.split("/") if "->" not in part)


def path_of(op: Op) -> str:
    return f"{scope}/{op.name}" if (scope := scope_of(op)) else op.name


def describe(node: Node) -> str:
    op = node.op
    if node.role == "argument":
        return op.results[0].name
    if node.role == "result":
        return "a result"
    return f"{path_of(op)} at {short(op.origin.source)}" if op.origin.source else path_of(op)


def describe_pin(pin: Pin) -> str:
    return f"{pin.origin} asks for {pin.layout}"


def argument_behind(graph: Graph, value: Value) -> Value | None:
    """The argument of which a value is a cast, a reshape or a loop's slice, if there is one."""
    while not value.name:
        node = graph.made_by[value].node
        if len(node.op.operands) != 1 or node.signature.flops:
            return None
        if node.role == "op" and node.op.operands[0].size != value.size:
            return None
        value = node.op.operands[0]
    return value


def lost_axes(schedule: Schedule, move: Move) -> list[str]:
    kept = (*move.step.after.split_axes, *schedule.needed(move.wanted_by).split_axes)
    return [axis for axis in move.step.before.split_axes if axis not in kept]


def why_moved(schedule: Schedule, use: End, dim: int, axis: str) -> Cause:
    """A plan gathers where that is cheapest, which may be well before the op that forces it.

    So follow the dimension on through the ops that run whole, to those that could not do otherwise.
    """
    causes = []

    def onwards(place: tuple[End, int]) -> Iterator[tuple[End, int]]:
        end, dim = place
        if cause := blocker(end.node, axis) or _hindrance(schedule, end, dim, axis):
            causes.append(cause)
            return
        for factor in factors_at(end, dim):
            for other, value, at in places_of(end.node, factor):
                is_result = other.position >= len(end.node.op.operands)
                users = schedule.graph.used_by[value] if is_result else ()
                yield from ((x, at) for x in users if axis not in schedule.needed(x).dims[at])

    list(itertools.islice(reachable([(use, dim)], onwards), _HORIZON))
    if causes:
        return min(causes, key=lambda cause: list(ADVICE).index(cause.kind))
    text = f"cost: it is cheaper to run {describe(use.node)} without that split"
    return Cause("cost", use.node, text)


def blocker(node: Node, axis: str) -> Cause | None:
    """What keeps an axis off a node whatever its neighbours do."""
    if node.is_fallback:
        text = f"missing rule: {describe(node)} has no rule, so it runs whole"
        return Cause("missing rule", node, text)
    if node.op.origin.divergent:
        text = f"{describe(node)} runs whole, as the shards of a shard_map may part ways there"
        return Cause("whole dimension", node, text)
    pinned = pin_of(node)
    if pinned and None not in pinned[0].dims and axis not in pinned[0].layout.used_axes:
        return Cause("pin", node, f"pin: {describe_pin(pinned[0])}")
    return None


def _hindrance(schedule: Schedule, use: End, dim: int, axis: str) -> Cause | None:
    """What keeps an axis off one dimension of one operand."""
    node, position = use
    signature, placement = node.signature, schedule.placements[node.index]
    factors = signature.operands[position][dim]
    what = f"dimension {dim} of {node.op.operands[position]}"
    if pinned := pin_of(node):
        pin, dims = pinned
        fixed = (own for axes, own in zip(pin.dims, dims, strict=True) if axes is not None)
        if any(set(factors).intersection(own) for own in fixed):
            return Cause("pin", node, f"pin: {describe_pin(pin)}")
    if node.role == "argument":
        text = f"conflict: it replaces the donated {describe(node)}, and takes its layout"
        return Cause("conflict", node, text)
    if not factors:
        return Cause("whole dimension", node, f"{describe(node)} needs {what} whole", (dim,))
    if placement.role(axis) not in (IDLE, *factors):
        return conflict(schedule, node, axis)
    size, others = signature.factors[factors[0]].size, placement.choice[factors[0]]
    if axis not in others and size % (ways := schedule.mesh.ways((*others, axis))):
        return Cause("size", node, f"{describe(node)} cannot split {what} {ways} ways", (dim,))
    return None


def conflict(schedule: Schedule, node: Node, axis: str) -> Cause:
    """For a node that has another use for the axis."""
    placement = schedule.placements[node.index]
    text = f"conflict: {describe(node)} uses {axis!r} for"
    for operand, layout in (
        *enumerate(placement.operands),
        *((None, y) for y in placement.results),
    ):
        if (dim := layout.dim_of(axis)) is not None:
            array = "its result" if operand is None else f"operand {operand}"
            return Cause("conflict", node, f"{text} dimension {dim} of {array}", (dim, operand))
    return Cause("conflict", node, f"{text} a partial sum")
