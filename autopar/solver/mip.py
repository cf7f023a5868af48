"""The problem as a mixed-integer program, for HiGHS.

Each label is a binary variable. Each pair of labels on a table is a continuous one, tied to the two
labels by its marginals.
"""

from __future__ import annotations

from collections.abc import Mapping

import highspy
import numpy as np
from scipy import sparse

from autopar import thresholds
from autopar.solver.problem import Costs, Problem


def solve(
    problem: Problem,
    scale: float,
    weights: Mapping[int, Costs] | None = None,
    budget: float = 0.0,
    *,
    relaxed: bool = False,
) -> dict[int, Costs] | None:
    """How much of each label is chosen: all or nothing, unless `relaxed`.

    `scale` is the size of the differences that matter. The chosen `weights` must fit `budget`.
    """
    sizes = [len(costs) for costs in problem.costs.values()]
    starts = dict(zip(problem.costs, np.cumsum([0, *sizes]), strict=False))
    labels = columns = sum(sizes)
    objective = [costs - costs.min() for costs in problem.costs.values()]
    rows = len(sizes)
    entries = [(np.repeat(np.arange(rows), sizes), np.arange(labels), np.ones(labels))]
    for i, j, table in problem.edges():
        pairs = columns + np.arange(table.size)
        for variable, label in zip((i, j), np.indices(table.shape), strict=True):
            own = np.arange(len(problem.costs[variable]))
            entries.append((rows + label.ravel(), pairs, np.ones(table.size)))
            entries.append((rows + own, starts[variable] + own, -np.ones(len(own))))
            rows += len(own)
        objective.append((table - table.min()).ravel())
        columns += table.size
    lower = np.concatenate([np.ones(len(sizes)), np.zeros(rows - len(sizes))])
    upper = lower.copy()
    if weights is not None:
        row = np.concatenate([weights[i] for i in problem.costs])
        entries.append((np.full(labels, rows), np.arange(labels), row / budget))
        lower, upper, rows = np.append(lower, -np.inf), np.append(upper, 1.0), rows + 1
    at_row, at_column, values = map(np.concatenate, zip(*entries, strict=True))
    matrix = sparse.csc_array((values, (at_row, at_column)), shape=(rows, columns))

    model = highspy.HighsLp()
    model.num_col_, model.num_row_ = columns, rows
    # HiGHS's tolerances are absolute, and it dislikes costs that span many orders of magnitude.
    model.col_cost_ = np.minimum(np.concatenate(objective) * (1e4 / scale), 1e9)
    model.col_lower_, model.col_upper_ = np.zeros(columns), np.ones(columns)
    model.row_lower_, model.row_upper_ = lower, upper
    model.a_matrix_.start_, model.a_matrix_.index_ = matrix.indptr, matrix.indices
    model.a_matrix_.value_ = matrix.data

    chosen = _run(model, labels)
    if chosen is not None and not relaxed and np.abs(chosen - chosen.round()).max() > 1e-6:
        kinds = highspy.HighsVarType
        model.integrality_ = [kinds.kInteger] * labels + [kinds.kContinuous] * (columns - labels)
        chosen = _run(model, labels, is_tight=weights is None)
    if chosen is None:
        return None
    return {i: chosen[starts[i] :][: len(c)] for i, c in problem.costs.items()}


def _run(model: highspy.HighsLp, labels: int, is_tight: bool = False) -> Costs | None:
    highs = highspy.Highs()
    options: dict[str, bool | float | str]
    options = {"output_flag": False, "parallel": "off", "mip_max_nodes": thresholds.BRANCH_NODES}
    options |= {"mip_rel_gap": 1e-9, "mip_heuristic_effort": 0.0, "mip_detect_symmetry": False}
    if is_tight:  # With no budget the relaxation is nearly whole, so plain branching is quickest.
        aids = ("rins", "rens", "root_reduced_cost", "feasibility_jump")
        options |= {f"mip_heuristic_run_{name}": False for name in aids}
        options |= {"presolve": "off", "mip_pscost_minreliable": 0}
    for name, value in options.items():
        highs.setOptionValue(name, value)
    highs.passModel(model)
    highs.run()
    if highs.getInfo().primal_solution_status != highspy.kSolutionStatusFeasible:
        return None
    return np.array(highs.getSolution().col_value[:labels])
