"""The problem, and the exact reductions that shrink it."""

from __future__ import annotations

from collections.abc import Iterator, Mapping, Sequence

import numpy as np
from numpy.typing import NDArray

from autopar import thresholds

Costs = NDArray[np.float64]
Labels = dict[int, int]


class Problem:
    """`tables[i][j][a, b]` is the cost of labels a at i and b at j, stored from both sides."""

    def __init__(self) -> None:
        self.costs: dict[int, Costs] = {}
        self.tables: dict[int, dict[int, Costs]] = {}

    def add_variable(self, i: int, costs: Costs) -> None:
        self.costs[i], self.tables[i] = costs, {}

    def add_table(self, i: int, j: int, table: Costs) -> None:
        if i == j:
            self.costs[i] = self.costs[i] + table.diagonal()
            return
        if j in self.tables[i]:
            table = table + self.tables[i][j]
        self.tables[i][j], self.tables[j][i] = table, table.T

    def edges(self) -> Iterator[tuple[int, int, Costs]]:
        return ((i, j, t) for i, near in self.tables.items() for j, t in near.items() if i < j)

    def size(self) -> int:
        return sum(table.size for _, _, table in self.edges())

    def energy(self, labels: Mapping[int, int]) -> float:
        own = sum(costs[labels[i]] for i, costs in self.costs.items())
        return float(own + sum(table[labels[i], labels[j]] for i, j, table in self.edges()))

    def given(self, i: int, labels: Mapping[int, int]) -> Costs:
        """The cost of each label of i, with its neighbours' labels fixed."""
        return _given(self.costs[i], self.tables[i], labels)

    def restricted(self, kept: Mapping[int, Sequence[int]]) -> Problem:
        smaller = Problem()
        for i, costs in self.costs.items():
            smaller.add_variable(i, costs[list(kept[i])])
        for i, j, table in self.edges():
            smaller.add_table(i, j, table[np.ix_(kept[i], kept[j])])
        return smaller


class Reduced:
    """A problem less each variable that has one label or at most two neighbours.

    Such a variable's best label is a function of its neighbours', so nothing is lost.
    """

    def __init__(self, problem: Problem) -> None:
        self.core = core = Problem()
        core.costs = dict(problem.costs)
        core.tables = {i: dict(near) for i, near in problem.tables.items()}
        self._removed: list[tuple[int, Costs, dict[int, Costs]]] = []
        pending = list(core.costs)[::-1]
        while pending:
            i = pending.pop()
            if i in core.costs and self._is_removable(i):
                pending += core.tables[i]
                self._remove(i)
        core.costs = {i: costs - costs.min() for i, costs in core.costs.items()}

    def _is_removable(self, i: int) -> bool:
        count, near = len(self.core.costs[i]), list(self.core.tables[i].values())
        if count == 1 or len(near) < 2:
            return True
        return len(near) == 2 and near[0].size * near[1].shape[1] <= thresholds.LARGEST_ELIMINATION

    def _remove(self, i: int) -> None:
        core = self.core
        costs, near = core.costs.pop(i), core.tables.pop(i)
        self._removed.append((i, costs, near))
        for j in near:
            del core.tables[j][i]
        costs = costs - costs.min()  # small sums keep the tie-breaking terms
        if len(costs) > 1 and len(near) == 2:
            (j, to_j), (k, to_k) = near.items()
            core.add_table(j, k, ((to_j + costs[:, None])[:, :, None] + to_k[:, None, :]).min(0))
            return
        for j, table in near.items():
            best = (table + costs[:, None]).min(0)
            core.costs[j] = core.costs[j] + (best - best.min())

    def complete(self, core_labels: Mapping[int, int]) -> Labels:
        labels = dict(core_labels)
        for i, costs, near in reversed(self._removed):
            labels[i] = int(_given(costs, near, labels).argmin()) if len(costs) > 1 else 0
        return labels


def _given(costs: Costs, near: Mapping[int, Costs], labels: Mapping[int, int]) -> Costs:
    for j, table in near.items():
        costs = costs + table[:, labels[j]]
    return costs
