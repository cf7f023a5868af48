"""Sequential tree-reweighted message passing (Kolmogorov's TRW-S).

It solves the dual of the problem's linear relaxation, at a fraction of the simplex method's cost.
That gives good labels, a lower bound, and a ranking of each variable's labels.
"""

from __future__ import annotations

from typing import NamedTuple

import numpy as np

from autopar import thresholds
from autopar.solver.problem import Costs, Labels, Problem


class Relaxation(NamedTuple):
    labels: Labels
    gap: float  # the labels cost at most this much more than the best
    beliefs: dict[int, Costs]


def relax(problem: Problem, tolerance: float) -> Relaxation:
    order = sorted(problem.costs)
    # moved[i][j] is the cost that has been moved from the table (i, j) onto i's labels.
    moved = {i: {j: np.zeros(len(problem.costs[i])) for j in problem.tables[i]} for i in order}
    earlier = {i: [j for j in problem.tables[i] if j < i] for i in order}
    later = {i: [j for j in problem.tables[i] if j > i] for i in order}
    beliefs: dict[int, Costs] = {}

    def sweep(
        sequence: list[int], behind: dict[int, list[int]], ahead: dict[int, list[int]]
    ) -> float:
        bound = 0.0
        for i in sequence:
            mine, tables = moved[i], problem.tables[i]
            for j in behind[i]:
                mine[j] = np.minimum.reduce(tables[j] - moved[j][i], axis=1)
            beliefs[i] = belief = sum(mine.values(), problem.costs[i])
            shares = max(len(behind[i]), len(ahead[i]), 1)
            share = belief / shares
            for j in ahead[i]:
                mine[j] = mine[j] - share
            if len(ahead[i]) < shares:
                bound += belief.min() * (1 - len(ahead[i]) / shares)
        return bound

    def decode() -> Labels:
        labels: Labels = {}
        for i in order:
            costs, tables = problem.costs[i], problem.tables[i]
            for j in earlier[i]:
                costs = costs + tables[j][:, labels[j]]
            for j in later[i]:
                costs = costs + np.minimum.reduce(tables[j] - moved[j][i], axis=1)
            labels[i] = int(costs.argmin())
        return labels

    best: Labels = {}
    energy = gap = np.inf
    for _ in range(thresholds.MESSAGE_ROUNDS):
        for _ in range(thresholds.SWEEPS_PER_ROUND):
            sweep(order, earlier, later)
            bound = sweep(order[::-1], later, earlier)
        labels = decode()
        if (found := problem.energy(labels)) < energy:
            best, energy = labels, found
        stalled, gap = energy - bound > (1 - thresholds.STALLED) * gap, energy - bound
        if gap <= tolerance * energy or stalled:
            break
    return Relaxation(best, gap, beliefs)
