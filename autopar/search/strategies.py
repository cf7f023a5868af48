"""The two ways to choose a plan: carry the user's splits along, or search for the quickest."""

from __future__ import annotations

import functools
from collections.abc import Callable, Sequence

from autopar.cost.machine import Machine
from autopar.cost.objectives import Time, Traffic
from autopar.progress import Progress
from autopar.search.candidates import Candidates
from autopar.search.economies import Budget, within
from autopar.search.obstruction import obstructed_axes
from autopar.search.roles import any_roles, propagated_roles
from autopar.search.search import Search
from autopar.search.solution import Solution, best
from autopar.search.variants import Found, best_variant
from autopar.spmd.graph import Graph, pin_of

# Of the step: overlap is less sure than bytes, so a smaller gain is not worth sending more.
_CLEAR_GAIN = 0.03


def propagate(graph: Graph, machine: Machine, budget: Budget, progress: Progress) -> Solution:
    """The fewest bytes."""
    progress("carrying the pins through the program")
    return _best_form(graph, lambda variant: _fewest_bytes(variant, machine), budget, progress)


def _best_form(
    graph: Graph, solve: Callable[[Graph], Found], budget: Budget, progress: Progress
) -> Solution:
    """Forms are compared with no limit on memory, and the best may be the harder one to fit."""
    solve = functools.cache(solve)
    found = best_variant(graph, solve, progress)
    solution = within(budget, *found, progress)
    if solution.usage.peak <= budget.limit or not found.solution.schedule.graph.rewrites:
        return solution
    plain = within(budget, *solve(graph), progress)
    return best([solution, plain], budget.limit, solution.objective)


def _fewest_bytes(graph: Graph, machine: Machine) -> Found:
    """An axis stays on the dimensions that it reaches from the pins, unless it has to be moved
    anyway: then it may go wherever that is cheapest."""
    candidates = Candidates(graph, Traffic(machine.on(graph.mesh)))

    def searching(graph: Graph, free: Sequence[str] = ()) -> Search:
        return Search(graph, propagated_roles(graph, free), candidates)

    solution = Solution.best_of(searching(graph))
    if free := obstructed_axes(solution.schedule):
        freed = Solution.best_of(searching(graph, free))
        if freed.totals.expected_bytes <= solution.totals.expected_bytes - 1:
            solution = freed
    return Found(solution, lambda graph: searching(graph, free))


def auto(graph: Graph, machine: Machine, budget: Budget, progress: Progress) -> Solution:
    """The least time. The search is not always exact, so propagation competes too."""
    progress("finding the quickest plan")
    solutions = [_best_form(graph, lambda variant: _quickest(variant, machine), budget, progress)]
    if any(pinned[0].layout.split_axes for node in graph.nodes if (pinned := pin_of(node))):
        # On the program that the search chose: trying the others again would take as long.
        carried = _fewest_bytes(solutions[0].schedule.graph.without_holds, machine)
        solutions.append(within(budget._replace(recompute=False), *carried, progress))
    return best(solutions, budget.limit, solutions[0].objective)


def _quickest(graph: Graph, machine: Machine) -> Found:
    """Counts every reshard in full, unless counting on overlap gives a clearly quicker schedule.

    A sum over reshards cannot tell whether the links have room behind compute. A simulation can.
    """

    def solved(hides: bool) -> Found:
        candidates = Candidates(graph, Time(machine.on(graph.mesh), hides))

        def searching(graph: Graph) -> Search:
            return Search(graph, any_roles(graph), candidates)

        return Found(Solution.best_of(searching(graph)), searching)

    plain = solved(hides=False)
    goal = (1 - _CLEAR_GAIN) * plain.solution.totals.seconds
    if not machine.hardware.overlap or plain.solution.totals.compute_seconds >= goal:
        return plain
    hiding = solved(hides=True)
    return hiding if hiding.solution.totals.seconds < goal else plain


STRATEGIES = {"auto": auto, "propagate": propagate}


def choose(
    strategy: str, graph: Graph, machine: Machine, budget: Budget, progress: Progress
) -> Solution:
    """The best plan within the budget, or else the smallest."""
    return STRATEGIES[strategy](graph, machine, budget, progress)
