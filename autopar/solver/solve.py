"""Reduce exactly, relax by message passing, and leave what is still open to HiGHS."""

from __future__ import annotations

import math
from collections.abc import Mapping

import numpy as np

from autopar import thresholds
from autopar.solver import mip
from autopar.solver.messages import Relaxation, relax
from autopar.solver.problem import Costs, Labels, Problem, Reduced


def minimise(problem: Problem, tolerance: float = 0.0) -> Labels:
    """Labels of the least cost, or within that share of it, as far as bounded work can get."""
    reduced = Reduced(problem)
    core = reduced.core
    if not core.costs:
        return reduced.complete({})
    relaxation = relax(core, tolerance)
    labels = relaxation.labels
    if relaxation.gap > (tolerance + 1e-12) * core.energy(labels):
        labels = min(labels, _close_gap(core, relaxation, exact=not tolerance), key=core.energy)
    return reduced.complete(_polish(core, labels))


def minimise_within(problem: Problem, weights: Mapping[int, Costs], budget: float) -> Labels | None:
    """The same, under one constraint. For problems with few labels to a variable."""
    spread = sum(float(costs.max() - costs.min()) for costs in problem.costs.values())
    spread += sum(float(table.max() - table.min()) for _, _, table in problem.edges())
    chosen = mip.solve(problem, spread or 1.0, weights, budget)
    return None if chosen is None else {i: int(shares.argmax()) for i, shares in chosen.items()}


def _close_gap(core: Problem, relaxation: Relaxation, *, exact: bool) -> Labels:
    """A small problem goes to HiGHS whole. Of a large one, it relaxes the likeliest labels, and the
    few that it then mixes make a small problem."""
    whole = exact and core.size() <= thresholds.SOLVED_WHOLE
    count = (
        thresholds.SOLVED_WHOLE
        if whole
        else max(math.isqrt(thresholds.SHORTLISTED // len([*core.edges()])), 2)
    )
    kept = {
        i: sorted({relaxation.labels[i], *belief.argsort(kind="stable")[:count].tolist()})
        for i, belief in relaxation.beliefs.items()
    }
    chosen = mip.solve(core.restricted(kept), relaxation.gap, relaxed=not whole)
    if chosen is None:
        return relaxation.labels
    used = {i: [kept[i][k] for k in np.flatnonzero(shares > 1e-6)] for i, shares in chosen.items()}
    mixed = Reduced(core.restricted(used))
    chosen = mip.solve(mixed.core, relaxation.gap) if mixed.core.costs else {}
    if chosen is None:
        return relaxation.labels
    labels = mixed.complete({i: int(shares.argmax()) for i, shares in chosen.items()})
    return {i: used[i][label] for i, label in labels.items()}


def _polish(problem: Problem, labels: Labels) -> Labels:
    """Single moves settle the ties that are too fine for the steps before."""
    labels, pending = dict(labels), sorted(problem.costs)
    for _ in range(thresholds.POLISH_VISITS * len(pending)):
        if not pending:
            break
        i = pending.pop()
        costs = problem.given(i, labels)
        if costs.min() < costs[labels[i]]:
            labels[i] = int(costs.argmin())
            pending += problem.tables[i]
    return labels
