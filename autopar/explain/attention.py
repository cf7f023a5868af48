"""Attention that is written out in matmuls and a softmax, and what a flash kernel would save."""

from __future__ import annotations

from collections import defaultdict
from collections.abc import Hashable, Iterator
from typing import NamedTuple

from jax import lax

from autopar.cost.machine import Machine
from autopar.cost.prices import attention_seconds, compute_seconds, local_flops
from autopar.schedule.ir import Schedule
from autopar.spmd.graph import Graph, Node

_WORTH_SAYING = 0.05  # of the step
_BACKWARD = 2.5  # a flash kernel's backward pass has five matmuls to the forward pass's two
_MOST_OPS = 40  # from scores to their product; a residual stream would lead on through every layer


class SlowAttention(NamedTuple):
    """For one device and one step. The kernel is taken to skip no masked scores."""

    source: str
    seconds: float
    flash_seconds: float


def slow_attention(
    schedule: Schedule, machine: Machine, step_seconds: float
) -> list[SlowAttention]:
    """The greatest saving first. A CPU has no kernel that would be quicker."""
    graph, placements = schedule.graph, schedule.placements
    if machine.hardware.platform == "cpu":
        return []
    flash: defaultdict[str, float] = defaultdict(float)
    # The ops that the backward pass derives from an op, or runs again, have its traceback.
    source_of: dict[Hashable, str] = {}
    for scores, nodes in _attentions(graph):
        source = scores.op.origin.source
        source_of.update((node.op.origin.traceback, source) for node in nodes)
        flops = 2 * local_flops(scores, placements[scores.index], graph.mesh)
        flash[source] += scores.iterations * attention_seconds(scores.op, flops, machine)
    plain = dict.fromkeys(flash, 0.0)
    differentiated = set()
    for node in graph.nodes if source_of else ():
        if node.op.origin.traceback and (source := source_of.get(node.op.origin.traceback, "")):
            plain[source] += node.iterations * compute_seconds(
                node, placements[node.index], machine
            )
            if node.op.origin.backward:
                differentiated.add(source)
    rows = [
        SlowAttention(source, seconds, flash[source] * (1 + _BACKWARD * (source in differentiated)))
        for source, seconds in plain.items()
    ]
    rows.sort(key=lambda row: row.flash_seconds - row.seconds)
    return [row for row in rows if row.seconds - row.flash_seconds > _WORTH_SAYING * step_seconds]


def _attentions(graph: Graph) -> Iterator[tuple[Node, list[Node]]]:
    """Each forward matmul whose result passes a softmax into another, with all those ops."""
    for scores in graph.nodes:
        if not scores.signature.flops or scores.traits.kernel or not _is_forward(scores):
            continue
        size, nodes, pending = scores.op.results[0].size, {scores: None}, [scores]
        while pending and len(nodes) < _MOST_OPS:
            for user in _users(graph, pending.pop()):
                if user not in nodes and _is_forward(user):
                    nodes[user] = None
                    keeps_size = [value.size for value in user.op.results] == [size]
                    pending += [user] if keeps_size and not user.signature.flops else []
        multiplies = sum(node.signature.flops > 0 for node in nodes) > 1
        if multiplies and any(_is_softmax(graph, node) for node in nodes):
            yield scores, list(nodes)


def _is_softmax(graph: Graph, node: Node) -> bool:
    """Whether it is an exponential that is then summed along a dimension."""
    if node.op.primitive is not lax.exp_p:
        return False
    casts = (user for user in _users(graph, node) if user.traits.moves_data)
    readers = (user for each in (node, *casts) for user in _users(graph, each))
    factors = (f for user in readers if not user.signature.flops for f in user.signature.factors)
    return any(factor.split.reduction == "sum" for factor in factors)


def _users(graph: Graph, node: Node) -> Iterator[Node]:
    return (user for y in node.op.results for user, _ in graph.used_by[y] if user.role == "op")


def _is_forward(node: Node) -> bool:
    return not (node.op.origin.backward or node.op.origin.recomputed)
