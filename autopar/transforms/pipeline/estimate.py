"""A quick estimate of a pipeline's time, from a plan that has none. It only chooses what to try."""

from __future__ import annotations

import functools
import math
from collections.abc import Iterator, Mapping

from autopar.cost.priced import Priced
from autopar.cost.prices import compute_seconds, kernel_seconds
from autopar.exchange.transfer import Kind, transfer
from autopar.ir.program import Value
from autopar.ir.scan import Scan
from autopar.layouts.mesh import Axes
from autopar.spmd.graph import Graph, Node
from autopar.spmd.placement import whole_placement
from autopar.transforms.pipeline.schedule import PipelineSchedule
from autopar.transforms.tiling.cuts import Cut
from autopar.transforms.tiling.loops import Loop


class StageTimes:
    """Larger micro-batches fill the matrix units better, and smaller ones the pipeline."""

    def __init__(
        self, plan: Priced, graph: Graph, loops: Mapping[Scan, Loop], axis: str, shares: int
    ) -> None:
        """`graph` is the plan's own, or the same with its layers rolled into scans. If there are
        `shares` of experts, those count for all the weights, and all devices split the batch."""
        self._shares = shares
        self._graph, self._machine, self._loops, self._axis = graph, plan.machine, loops, axis
        self._made = {y: share for loop in loops.values() for y, share in loop.made.items()}
        self._stage = graph.mesh.devices // graph.mesh[axis]  # its devices
        self._layer = functools.cache(self._layer_seconds)
        self._nodes = {x: [*filter(None, map(graph.node_of.get, x.body.walk()))] for x in loops}
        placed = list(zip(plan.graph.nodes, plan.schedule.placements, strict=True))
        own, by_kind = dict(placed), {node.kind: placement for node, placement in placed}
        self._placements = {
            n: own.get(n) or by_kind.get(n.kind) or whole_placement(n.signature, graph.mesh)
            for nodes in self._nodes.values()
            for n in nodes
        }

    @functools.cached_property
    def batch_axes(self) -> Axes:
        """The other axes that split the batch in the plan as it is, at its heaviest op."""
        if self._shares:
            return tuple(axis for axis in self._graph.mesh.axes if axis != self._axis)
        node = max((n for nodes in self._nodes.values() for n in nodes), key=_flops, default=None)
        if node is None:  # the layers only pass their carries on
            return ()
        layouts = self._placements[node].operands
        pairs = zip(map(self._made.get, node.op.operands), layouts, strict=True)
        axes = next((x.dims[cut.dim] for cut, x in pairs if isinstance(cut, Cut)), ())
        return tuple(axis for axis in axes if axis != self._axis)

    @functools.cached_property
    def unstaged_seconds(self) -> float:
        """What the layers' arithmetic takes in the plan as it is."""
        return sum(
            self._as_planned(n) * n.iterations for nodes in self._nodes.values() for n in nodes
        )

    def seconds(self, table: PipelineSchedule, rounds: int = 1) -> float:
        """Of the layers, if the batch first comes in so many `rounds` of gradient accumulation.

        It counts the least that the other axes must send: one sum of the gradients over those that
        split the batch, and one of each layer's result over the rest.
        """
        mesh, pieces, total = self._graph.mesh, table.microbatches * rounds, 0.0
        ways = self._weight_ways(pieces)
        batch = self.batch_axes if ways * mesh.ways(self.batch_axes) == self._stage else ()
        rest = tuple(axis for axis in mesh.axes if axis not in (*batch, self._axis))
        own = table.rows / ways / max(self._shares, 1)  # layers' weights on a device
        for scan, loop in self._loops.items():
            _, carries, rows = scan.inputs
            carried = sum(x.nbytes for x in carries if self._is_cut(x)) / pieces / self._stage
            layer = self._layer(scan, pieces) + self._sent("all-reduce", rest, carried * ways)
            layer += self._exchange_seconds(scan, pieces)
            seconds = table.ticks * (table.group * layer + self._passed_on(carried))
            gradients = sum(y.nbytes for y in self._gradients(scan, loop)) * own
            if table.repeats > 1:
                weights = sum(x.nbytes for x in rows if not self._is_cut(x))
                seconds += self._passed_on(weights * own + gradients)
            total += seconds * rounds * self._graph.iterations_of[scan.op.results[0]]
            total += self._sent("all-reduce", batch, gradients)
        return total

    def _layer_seconds(self, scan: Scan, pieces: int) -> float:
        graph, ways = self._graph, self._weight_ways(pieces)
        iterations, total = graph.iterations_of[scan.body.inputs[0]], 0.0
        for node in self._nodes[scan]:
            if node.signature.flops:
                flops = node.signature.flops / pieces / self._stage
                placement, sizes = self._placements[node], self._sizes(node, pieces)
                once = kernel_seconds(node, placement, flops, sizes, self._machine)
            else:
                once = self._as_planned(node) * graph.mesh[self._axis] / pieces
            total += once * node.iterations / iterations
        added = sum(y.nbytes for y in self._gradients(scan, self._loops[scan])) / ways
        added /= max(self._shares, 1)
        return total + self._machine.compute_seconds(0, 2 * added)

    def _exchange_seconds(self, scan: Scan, pieces: int) -> float:
        """Of a layer's rows going to their experts and back."""
        if self._shares < 2:
            return 0.0
        axes, mesh = self.batch_axes, self._graph.mesh
        last = next(axes[at:] for at in range(len(axes)) if mesh.ways(axes[at:]) == self._shares)
        rows = (n.op.operands[0].nbytes for n in self._nodes[scan] if n.traits.in_use)
        return 2 * self._sent("all-to-all", last, max(rows, default=0) / pieces / self._stage)

    def _sizes(self, node: Node, pieces: int) -> list[int]:
        """The axes that do not split the batch split the weight and the larger activation."""
        arrays, ways = (*node.op.operands, *node.op.results), self._weight_ways(pieces)
        largest = max(filter(self._is_cut, arrays), key=lambda x: x.size, default=None)
        has_weight = not all(map(self._is_cut, arrays))

        def parts(x: Value) -> int:
            rows = pieces * self._stage // ways if self._is_cut(x) else 1
            return rows * (1 if has_weight and self._is_cut(x) and x is not largest else ways)

        return [max(x.size // parts(x), 1) for x in arrays]

    def _weight_ways(self, pieces: int) -> int:
        rows = math.gcd(*(loop.size for loop in self._loops.values())) // pieces
        return self._stage // math.gcd(self._graph.mesh.ways(self.batch_axes), max(rows, 1))

    def _gradients(self, scan: Scan, loop: Loop) -> Iterator[Value]:
        body = scan.body
        return (y for at, y in enumerate(body.outputs) if loop.wanted[body, at] == "sum")

    def _is_cut(self, value: Value) -> bool:
        return isinstance(self._made.get(value), Cut)

    def _as_planned(self, node: Node) -> float:
        return compute_seconds(node, self._placements[node], self._machine)

    def _passed_on(self, size: float) -> float:
        return self._sent("collective-permute", (self._axis,), size)

    def _sent(self, kind: Kind, axes: Axes, size: float) -> float:
        if not (axes and size):
            return 0.0
        sent = transfer(kind, axes, size, self._graph.mesh)
        per_byte, latency = self._machine.rates(sent)
        return sent.bytes * per_byte + latency


def _flops(node: Node) -> float:
    return node.signature.flops
