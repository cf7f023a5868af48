import itertools

import numpy as np
import pytest

from autopar.solver import Problem, minimise, minimise_within


def random_problem(seed, variables=7, labels=3):
    """Dense and frustrated, so that neither elimination nor the relaxation settles it alone."""
    rng, problem = np.random.default_rng(seed), Problem()
    for i in range(variables):
        problem.add_variable(i, rng.random(rng.integers(1, labels + 1) if i < 2 else labels))
    for i, j in itertools.combinations(range(variables), 2):
        if rng.random() < 0.8:
            problem.add_table(i, j, 4 * rng.random((len(problem.costs[i]), len(problem.costs[j]))))
    return problem


def every_labelling(problem):
    ranges = (range(len(costs)) for costs in problem.costs.values())
    return (dict(enumerate(labels)) for labels in itertools.product(*ranges))


@pytest.mark.parametrize("seed", range(12))
def test_equals_brute_force(seed):
    problem = random_problem(seed)
    best = min(map(problem.energy, every_labelling(problem)))
    assert problem.energy(minimise(problem)) == pytest.approx(best, rel=1e-9)


@pytest.mark.parametrize("seed", range(4))
def test_equals_brute_force_within_a_budget(seed):
    problem, rng = random_problem(seed), np.random.default_rng(seed)
    weights = {i: rng.random(len(costs)) for i, costs in problem.costs.items()}

    def weight(labels):
        return sum(weights[i][label] for i, label in labels.items())

    lightest = min(map(weight, every_labelling(problem)))
    budget = (lightest + weight(minimise(problem))) / 2 + 1e-6
    best = min(problem.energy(x) for x in every_labelling(problem) if weight(x) <= budget)
    found = minimise_within(problem, weights, budget)
    assert weight(found) <= budget
    assert problem.energy(found) == pytest.approx(best, rel=1e-9)
    assert minimise_within(problem, weights, 0.9 * lightest) is None
