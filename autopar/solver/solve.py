"""Reduce exactly, relax by message passing, and leave what is still open to HiGHS."""

from __future__ import annotations

import math
from collections.abc import Mapping

from autopar.solver import mip
from autopar.solver.messages import Relaxation, relax
from autopar.solver.problem import Costs, Labels, Problem, Reduced

_SOLVED_WHOLE = 40_000  # table entries up to which HiGHS gets every label, and so proves the best
_SHORTLISTED = 8_000  # table entries that it gets otherwise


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
    return mip.solve(problem, spread or 1.0, weights, budget)


def _close_gap(core: Problem, relaxation: Relaxation, *, exact: bool) -> Labels:
    count = max(math.isqrt(_SHORTLISTED // sum(1 for _ in core.edges())), 2)
    if exact and core.size() <= _SOLVED_WHOLE:
        count = _SOLVED_WHOLE
    kept = {
        i: sorted({relaxation.labels[i], *belief.argsort(kind="stable")[:count].tolist()})
        for i, belief in relaxation.beliefs.items()
    }
    found = mip.solve(core.restricted(kept), relaxation.gap)
    return {i: kept[i][label] for i, label in found.items()} if found else relaxation.labels


def _polish(problem: Problem, labels: Labels) -> Labels:
    """Single moves settle the ties that are too fine for the steps before."""
    labels, pending = dict(labels), sorted(problem.costs)
    for _ in range(20 * len(pending)):
        if not pending:
            break
        i = pending.pop()
        costs = problem.given(i, labels)
        if costs.min() < costs[labels[i]]:
            labels[i] = int(costs.argmin())
            pending += problem.tables[i]
    return labels
