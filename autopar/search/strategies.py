"""The two ways to choose a plan: carry the user's splits along, or search for the quickest."""

from __future__ import annotations

import gc
from collections.abc import Callable, Sequence

from autopar.cost.machine import Machine
from autopar.cost.objectives import Objective, Time, Traffic
from autopar.schedule.holds import with_holds
from autopar.search.candidates import Candidates
from autopar.search.fitting import Progress, fit
from autopar.search.obstruction import obstructed_axes
from autopar.search.roles import any_roles, propagated_roles
from autopar.search.search import Search
from autopar.search.solution import Solution
from autopar.spmd.graph import Graph, pin_of

# Of the temporaries: the memory model's usual error, which a plan leaves free if it can.
_MARGIN = 0.1


def propagate(graph: Graph, machine: Machine, limit: float, progress: Progress) -> Solution:
    """The fewest bytes. An axis stays on the dimensions that it reaches from the pins, unless it
    has to be moved anyway: then it may go wherever that is cheapest."""
    progress("carrying the pins through the program")
    candidates = Candidates(graph, Traffic(machine))

    def searching(graph: Graph, free: Sequence[str] = ()) -> Search:
        return Search(graph, propagated_roles(graph, free), candidates)

    solution = Solution.best_of(searching(graph))
    if free := obstructed_axes(solution.schedule):
        freed = Solution.best_of(searching(graph, free))
        if freed.totals.expected_bytes <= solution.totals.expected_bytes - 1:
            solution = freed
    return _within(solution, limit, progress, lambda graph: searching(graph, free))


def auto(graph: Graph, machine: Machine, limit: float, progress: Progress) -> Solution:
    """The least time. The search is not always exact, so propagation competes too."""
    candidates = Candidates(graph, Time(machine))

    def searching(graph: Graph) -> Search:
        return Search(graph, any_roles(graph), candidates)

    progress("finding the quickest plan")
    solutions = [_within(Solution.best_of(searching(graph)), limit, progress, searching)]
    if any(pinned[0].layout.split_axes for node in graph.nodes if (pinned := pin_of(node))):
        solutions.append(propagate(graph, machine, limit, progress))
    return _best(solutions, limit, candidates.objective)


STRATEGIES = {"auto": auto, "propagate": propagate}


def choose(
    strategy: str, graph: Graph, machine: Machine, limit: float, progress: Progress
) -> Solution:
    """The best plan within the limit, or else the smallest."""
    # A search makes many small objects and few cycles, so collecting garbage only slows it.
    collecting = gc.isenabled()
    gc.disable()
    try:
        return STRATEGIES[strategy](graph, machine, limit, progress)
    finally:
        if collecting:
            gc.enable()


def _within(
    solution: Solution, limit: float, progress: Progress, searching: Callable[[Graph], Search]
) -> Solution:
    if _with_margin(solution) <= limit:
        return solution
    search = searching(with_holds(solution.schedule.graph))
    solutions = [solution, *fit(search, limit, _with_margin, progress)]
    return _best(solutions, limit, search.candidates.objective)


def _with_margin(solution: Solution) -> float:
    """Arguments are known to the byte, so the margin is on the rest."""
    usage = solution.usage
    return usage.peak + _MARGIN * (usage.peak - usage.arguments)


def _best(solutions: Sequence[Solution], limit: float, objective: Objective) -> Solution:
    """By the forecast of each schedule, which sees what a sum over nodes and edges cannot."""

    def cost(solution: Solution) -> float:
        return objective.of_totals(solution.totals)

    for held in (_with_margin, lambda solution: solution.usage.peak):
        if fitting := [solution for solution in solutions if held(solution) <= limit]:
            return min(fitting, key=cost)
    return min(solutions, key=lambda solution: (solution.usage.peak, cost(solution)))
