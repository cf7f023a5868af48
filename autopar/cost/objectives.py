"""What a search minimises: bytes sent, or the time of a step."""

from __future__ import annotations

import abc
import math
import statistics
from collections.abc import Sequence

import numpy as np

from autopar.cost.machine import Machine
from autopar.exchange.reshard import Step, estimate, reshard_steps
from autopar.exchange.transfer import Transfer
from autopar.layouts.layout import Layout
from autopar.layouts.mesh import MeshShape
from autopar.program.ir import Value
from autopar.search.folding import is_small
from autopar.solver.problem import Costs
from autopar.spmd.graph import Graph, Node
from autopar.spmd.placement import Placement, split_axes
from autopar.spmd.site import Site

_COLLECTIVE_AS_BYTES = 2**16  # in ties, one more collective weighs as much as making this much
_SHARE_OF_A_WEIGHT = 0.25
_SHARE_OF_A_COPY = 0.02


def local_bytes(value: Value, layout: Layout, mesh: MeshShape) -> int:
    return value.nbytes // mesh.ways(layout.split_axes)


def copied_share(step: Step, mesh: MeshShape) -> float:
    """How much of a value is turned in memory, since collectives want their dimension first."""
    if step.kind in ("all-gather", "reduce-scatter") and step.before.dims[0] == step.after.dims[0]:
        return 1 / min(mesh.ways(step.before.split_axes), mesh.ways(step.after.split_axes))
    return 0.0


def exchanged(node: Node, site: Site) -> list[Transfer]:
    return node.traits.exchange(site) if node.traits.exchange else []


def local_flops(node: Node, placement: Placement, mesh: MeshShape) -> float:
    return node.signature.flops / mesh.ways(split_axes(node.signature, placement.choice))


def _made_bytes(node: Node, placement: Placement, mesh: MeshShape) -> int:
    return sum(
        local_bytes(*pair, mesh) for pair in zip(node.op.results, placement.results, strict=True)
    )


def compute_seconds(node: Node, placement: Placement, machine: Machine) -> float:
    """An op that XLA fuses shares one pass over memory with its neighbours."""
    mesh, traits = machine.mesh, node.traits
    if traits.aliases or traits.cheap:
        return 0.0
    touched: float = _made_bytes(node, placement, mesh)
    if traits.fuses:
        return machine.compute_seconds(0, touched / 2)
    operands = zip(node.op.operands, placement.operands, strict=True)
    touched += sum(local_bytes(*pair, mesh) for pair in operands)
    return machine.compute_seconds(local_flops(node, placement, mesh), touched)


class Objective(abc.ABC):
    """Every objective breaks ties towards less work on each device and fewer reshards."""

    def __init__(self, graph: Graph, tie_per_byte: float) -> None:
        self.mesh, self.tie = graph.mesh, tie_per_byte
        self.per_copied_byte = tie_per_byte
        self._pairs: dict[tuple[Layout, Layout], tuple[float, float]] = {}
        self._shapes: dict[object, tuple[float, float]] = {}
        self._tables: dict[object, Costs] = {}

    @abc.abstractmethod
    def _rates(self, sent: Transfer) -> tuple[float, float]:
        """The cost of each byte of a collective, and its fixed cost."""

    def _work(self, node: Node, placement: Placement) -> float:
        return 0.0

    def _repeats(self, trips: int) -> int:
        """How often a fixed cost is paid in a loop."""
        return trips

    def of_node(self, node: Node, site: Site) -> float:
        cost = self._work(node, site.placement)
        cost += self.tie * _made_bytes(node, site.placement, self.mesh)
        cost += self.tie * sum(len(layout.pending) for layout in site.placement.results)
        for sent in exchanged(node, site):
            per_byte, fixed = self._rates(sent)
            cost += sent.bytes * per_byte + fixed
        return cost

    def of_reshards(
        self, sources: Sequence[Layout], targets: Sequence[Layout], nbytes: int, trips: int
    ) -> Costs:
        key = (sources, targets)
        if (rates := self._tables.get(key)) is None:
            rows, columns = (list(dict.fromkeys(side)) for side in key)
            known = self._pairs
            distinct = [[known.get((a, b)) or self._pair(a, b) for b in columns] for a in rows]
            picks = np.ix_([*map(rows.index, sources)], [*map(columns.index, targets)])
            self._tables[key] = rates = np.moveaxis(np.array(distinct)[picks], -1, 0).copy()
        table: Costs = rates[0] * (nbytes * trips) + rates[1] * self._repeats(trips)
        return table

    def _pair(self, source: Layout, target: Layout) -> tuple[float, float]:
        """Past the first, neither the order of dimensions matters nor those that stay whole."""
        pairs = list(zip(source.dims, target.dims, strict=True))
        dims = [*pairs[:1], *sorted(filter(any, pairs[1:]))]
        shape = (*dims, source.pending, target.pending)
        if shape not in self._shapes:
            before = Layout((a for a, _ in dims), source.pending)
            steps = reshard_steps(before, Layout((b for _, b in dims), target.pending), self.mesh)
            priced = [
                (t.bytes, *self._rates(t)) for step in steps for t in estimate(step, self.mesh)
            ]
            copied = sum(copied_share(step, self.mesh) for step in steps)
            self._shapes[shape] = (
                sum(share * per_byte for share, per_byte, _ in priced)
                + copied * self.per_copied_byte,
                sum(fixed for _, _, fixed in priced) + self.tie * len(steps),
            )
        self._pairs[source, target] = self._shapes[shape]
        return self._shapes[shape]


def _all_bytes(graph: Graph) -> float:
    made = (sum(y.nbytes for y in node.op.results) + _COLLECTIVE_AS_BYTES for node in graph.nodes)
    return math.fsum(size * node.trips for size, node in zip(made, graph.nodes, strict=True)) or 1.0


class Traffic(Objective):
    """Bytes sent. All ties together weigh less than a byte, as long as floats can resolve that.

    A large graph can nearly always save a few bytes by dozens of extra collectives, at a loss of
    time. So there each collective also counts as a fraction of a typical weight, and each
    copy that it needs as a fraction of its size.
    """

    def __init__(self, graph: Graph) -> None:
        super().__init__(graph, max(0.25 / _all_bytes(graph), 1e-8))
        self._per_collective = self.tie * _COLLECTIVE_AS_BYTES
        heavy = [node.op for node in graph.nodes if node.signature.flops]
        if heavy and not is_small(graph):
            smallest = (min(x.nbytes for x in (*op.operands, *op.results)) for op in heavy)
            self._per_collective += _SHARE_OF_A_WEIGHT * statistics.median(smallest)
            self.per_copied_byte = _SHARE_OF_A_COPY

    def _rates(self, sent: Transfer) -> tuple[float, float]:
        return 1.0, self._per_collective

    def _repeats(self, trips: int) -> int:
        return 1  # else gathering a whole stack of layers at once would win the tie


class Time(Objective):
    """Seconds of compute plus seconds of communication."""

    def __init__(self, graph: Graph, machine: Machine) -> None:
        super().__init__(graph, 1e-6 / machine.hardware.memory_bandwidth)
        self.machine = machine
        self.per_copied_byte = machine.compute_seconds(0, 1)

    def _rates(self, sent: Transfer) -> tuple[float, float]:
        return self.machine.rates(sent)

    def _work(self, node: Node, placement: Placement) -> float:
        return compute_seconds(node, placement, self.machine)
