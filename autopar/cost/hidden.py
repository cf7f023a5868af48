"""The values whose reshards can run behind compute, whatever layouts are chosen."""

from __future__ import annotations

from autopar.cost.machine import Machine
from autopar.ir.program import Value
from autopar.spmd.graph import Graph, Node
from autopar.traversal import reachable

_LEAST_SHARE = 0.01  # nothing is free, so that fewer bytes still win


def exposed_shares(graph: Graph, machine: Machine) -> dict[Value, float]:
    """For each such value, the share of a reshard's time that still delays the step.

    They are weights, which are at hand before the matmuls ahead of their use, and their
    gradients, for which no later matmul waits. In a loop, other iterations count too.
    """
    heavy = [node for node in graph.nodes if node.signature.flops]
    if not heavy:
        return {}
    first, last = heavy[0].index, heavy[-1].index
    early = (
        value
        for value in _at_hand(graph)
        if any(
            user.role == "op" and (user.index > first or user.iterations > 1)
            for user, _ in graph.used_by[value]
        )
    )
    awaited = _awaited(graph, heavy)
    spare = (
        value
        for value, (maker, _) in graph.made_by.items()
        if value not in awaited
        and maker.role == "op"
        and (maker.index < last or maker.iterations > 1)
    )
    gather, reduction = (
        max(1 - machine.overlap(kind), _LEAST_SHARE) for kind in ("all-gather", "reduce-scatter")
    )
    return dict.fromkeys(spare, reduction) | dict.fromkeys(early, gather)


def _at_hand(graph: Graph) -> set[Value]:
    """The arguments, and their casts and slices. A carry is not: its port has a later operand."""
    found = set(graph.program.inputs)
    for node in graph.nodes:
        arrays = [value for value in node.op.operands if value.ndim]
        if (node.traits.fuses or node.traits.aliases) and len(arrays) == 1 and arrays[0] in found:
            found.update(node.op.results)
    return found


def _awaited(graph: Graph, heavy: list[Node]) -> set[Value]:
    """All that some matmul needs in this step."""

    def sources(value: Value) -> list[Value]:
        maker = graph.made_by[value].node
        return [] if maker.role == "argument" else maker.op.operands

    return set(reachable((value for node in heavy for value in node.op.operands), sources))
