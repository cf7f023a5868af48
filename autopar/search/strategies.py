"""The two ways to choose a plan: carry the user's splits along, or search for the quickest."""

from __future__ import annotations

import contextlib
import dataclasses
import functools
from collections.abc import Callable, Sequence

from autopar.cost.machine import Machine
from autopar.cost.objectives import Time, Traffic
from autopar.passes.pipelining.finding import NoPipeline
from autopar.progress import Progress
from autopar.search.candidates import Candidates
from autopar.search.economies import Budget, within
from autopar.search.obstruction import obstructed_axes
from autopar.search.pipelines import Layers, Solve, Wanted, as_asked, if_quicker, may_pay, scanned
from autopar.search.roles import Roles, any_roles, propagated_roles
from autopar.search.search import Search
from autopar.search.solution import Solution, best
from autopar.search.variants import Found, best_variant
from autopar.spmd.graph import Graph, pin_of

# Of the step: overlap is less sure than bytes, so a smaller gain is not worth sending more.
_CLEAR_GAIN = 0.03
# The forms of a program that leave its batch and its mesh as a pipeline needs them.
_BEFORE_PIPELINE = ("pad", "regroup")

STRATEGIES = ("auto", "propagate")


def choose(
    strategy: str,
    graph: Graph,
    machine: Machine,
    budget: Budget,
    progress: Progress,
    pipeline: Wanted = False,
) -> Solution:
    """The best plan within the budget, or else the smallest."""
    is_auto = strategy == "auto"
    progress("finding the quickest plan" if is_auto else "carrying the pins through the program")
    solve = functools.cache(functools.partial(_quickest if is_auto else _fewest_bytes, machine))
    # A pipeline gathers weights once a step. There is little compute beside to hide that, and it
    # sends so little that by bytes alone it would always beat tensor parallelism.
    solve_staged = functools.partial(_solved, machine, any_roles if is_auto else propagated_roles)
    if pipeline and graph.mesh[pipeline.axis] > 1:
        if not is_auto and not pipeline.repeats:  # more would send the weights round
            pipeline = dataclasses.replace(pipeline, repeats=1)
        layers = Layers(best_variant(scanned(graph), solve, progress, _BEFORE_PIPELINE).solution)
        return as_asked(layers, pipeline, solve_staged, budget, progress)
    found = best_variant(graph, solve, progress)
    chosen = _fitted(graph, found, solve, budget, progress)
    if not is_auto:
        return chosen
    chosen = _or_propagated(graph, chosen, machine, budget, progress)
    if pipeline is None and may_pay(chosen.totals):
        varied = found.solution.schedule.graph
        start = varied if all(name in _BEFORE_PIPELINE for name, _ in varied.rewrites) else graph
        with contextlib.suppress(NoPipeline):
            layers = Layers(solve(scanned(start)).solution)
            if staged := if_quicker(layers, chosen, solve_staged, budget, progress):
                return best([chosen, staged], budget.limit, chosen.objective)
    return chosen


def _fitted(
    graph: Graph, found: Found, solve: Solve, budget: Budget, progress: Progress
) -> Solution:
    """Forms are compared with no limit on memory, and the best may be the harder one to fit."""
    solution = within(budget, *found, progress)
    if solution.usage.peak <= budget.limit or not found.solution.schedule.graph.rewrites:
        return solution
    plain = within(budget, *solve(graph), progress)
    return best([solution, plain], budget.limit, solution.objective)


def _fewest_bytes(machine: Machine, graph: Graph) -> Found:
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


def _or_propagated(
    graph: Graph, chosen: Solution, machine: Machine, budget: Budget, progress: Progress
) -> Solution:
    """The search is not always exact, so propagation competes too."""
    if not any(pinned[0].layout.split_axes for node in graph.nodes if (pinned := pin_of(node))):
        return chosen
    # On the program that the search chose: trying the others again would take as long.
    carried = _fewest_bytes(machine, chosen.schedule.graph.without_holds)
    fitted = within(budget._replace(recompute=False), *carried, progress)
    return best([chosen, fitted], budget.limit, chosen.objective)


def _quickest(machine: Machine, graph: Graph) -> Found:
    """Counts every reshard in full, unless counting on overlap gives a clearly quicker schedule.

    A sum over reshards cannot tell whether the links have room behind compute. A simulation can.
    """
    plain = _solved(machine, any_roles, graph)
    goal = (1 - _CLEAR_GAIN) * plain.solution.totals.seconds
    if not machine.hardware.overlap or plain.solution.totals.compute_seconds >= goal:
        return plain
    hiding = _solved(machine, any_roles, graph, hides=True)
    return hiding if hiding.solution.totals.seconds < goal else plain


def _solved(
    machine: Machine, roles: Callable[[Graph], list[Roles]], graph: Graph, hides: bool = False
) -> Found:
    candidates = Candidates(graph, Time(machine.on(graph.mesh), hides))

    def searching(graph: Graph) -> Search:
        return Search(graph, roles(graph), candidates)

    return Found(Solution.best_of(searching(graph)), searching)
