"""What a search minimises: bytes sent, or the time of a step."""

from __future__ import annotations

import abc
from collections.abc import Sequence

import numpy as np

from autopar.cost.forecast import Totals
from autopar.cost.machine import Machine
from autopar.cost.prices import compute_seconds, copied_share, exchanged, host_bytes, made_bytes
from autopar.exchange.reshard import estimate, reshard_steps
from autopar.exchange.transfer import Transfer
from autopar.layouts.layout import Layout
from autopar.solver.problem import Costs
from autopar.spmd.graph import Node
from autopar.spmd.placement import Placement
from autopar.spmd.site import Site


class Objective(abc.ABC):
    """Every objective breaks ties towards less work on each device and fewer reshards."""

    per_second = 1.0  # what a second is worth, in this objective's own unit

    def __init__(self, machine: Machine, tie_per_byte: float) -> None:
        self.machine, self.mesh, self.tie = machine, machine.mesh, tie_per_byte
        self.per_copied_byte = tie_per_byte
        self._pairs: dict[tuple[Layout, Layout], tuple[float, float]] = {}
        self._shapes: dict[object, tuple[float, float]] = {}
        self._tables: dict[object, Costs] = {}

    @abc.abstractmethod
    def of_totals(self, totals: Totals) -> float:
        """The cost of a whole schedule."""

    @abc.abstractmethod
    def _rates(self, sent: Transfer) -> tuple[float, float]:
        """The cost of each byte of a collective, and its fixed cost."""

    def _work(self, node: Node, placement: Placement) -> float:
        return 0.0

    def _repeats(self, iterations: float) -> float:
        """How often a fixed cost is paid in a loop."""
        return iterations

    def of_node(self, node: Node, site: Site) -> float:
        cost = self._work(node, site.placement)
        cost += self.tie * made_bytes(node, site.placement, self.mesh)
        cost += self.tie * sum(len(layout.pending) for layout in site.placement.results)
        for sent in exchanged(node, site):
            per_byte, fixed = self._rates(sent)
            cost += sent.bytes * per_byte + fixed
        return cost

    def of_reshards(
        self, sources: Sequence[Layout], targets: Sequence[Layout], nbytes: int, iterations: float
    ) -> Costs:
        key = (sources, targets)
        if (rates := self._tables.get(key)) is None:
            rows, columns = ({x: i for i, x in enumerate(dict.fromkeys(side))} for side in key)
            known = self._pairs
            distinct = [[known.get((a, b)) or self._pair(a, b) for b in columns] for a in rows]
            picks = np.ix_([rows[a] for a in sources], [columns[b] for b in targets])
            self._tables[key] = rates = np.moveaxis(np.array(distinct)[picks], -1, 0).copy()
        table: Costs = rates[0] * (nbytes * iterations) + rates[1] * self._repeats(iterations)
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


class Traffic(Objective):
    """Bytes sent. In a tie, one more collective weighs as much as making 64 KiB."""

    def __init__(self, machine: Machine) -> None:
        super().__init__(machine, 1e-8)  # the least that float64 still tells apart in a large sum
        self.per_second = machine.hardware.link_bandwidth

    def of_totals(self, totals: Totals) -> float:
        return totals.expected_bytes

    def _rates(self, sent: Transfer) -> tuple[float, float]:
        return 1.0, self.tie * 2**16

    def _repeats(self, iterations: float) -> float:
        return 1  # else gathering a whole stack of layers at once would win the tie


class Time(Objective):
    """Seconds of compute plus seconds of communication; of a schedule, its simulated time."""

    def __init__(self, machine: Machine) -> None:
        super().__init__(machine, 1e-6 / machine.hardware.memory_bandwidth)
        self.per_copied_byte = machine.compute_seconds(0, 1)

    def of_totals(self, totals: Totals) -> float:
        return totals.seconds

    def _rates(self, sent: Transfer) -> tuple[float, float]:
        return self.machine.rates(sent)

    def _work(self, node: Node, placement: Placement) -> float:
        copying = self.machine.host_seconds(host_bytes(node, placement, self.mesh))
        return compute_seconds(node, placement, self.machine) + copying
