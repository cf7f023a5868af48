"""The two ways to choose a plan: carry the user's splits along, or search for the quickest."""

from __future__ import annotations

import gc
from collections.abc import Callable, Sequence

from autopar.cost.forecast import totals
from autopar.cost.machine import Machine
from autopar.cost.memory import Usage
from autopar.cost.objectives import Time, Traffic
from autopar.errors import AutoparError
from autopar.program.source import short
from autopar.schedule.holds import with_holds
from autopar.schedule.ir import Schedule
from autopar.search.candidates import Candidates
from autopar.search.fitting import Progress, Solution, fit
from autopar.search.folding import is_small
from autopar.search.obstruction import obstructed_axes
from autopar.search.roles import any_roles, propagated_roles
from autopar.search.search import Search
from autopar.sizes import format_bytes
from autopar.spmd.graph import Graph, pin_of

_ROAMING_MUST_SEND = 0.9  # at most, of the plain plan's bytes, to be worth its longer program
_HEADROOM = 0.92
TIGHTEST = 0  # as a limit: none can meet it, so the smallest plan is taken, without an error


class DoesNotFit(AutoparError):
    pass


def propagate(graph: Graph, machine: Machine, limit: float, progress: Progress) -> Solution:
    """The fewest bytes. An axis stays on the dimensions that it reaches from the pins, unless it
    has to be moved anyway: then it may go wherever that is cheapest."""
    progress("carrying the pins through the program")
    candidates = Candidates(graph, Traffic(graph))
    search = Search(graph, propagated_roles(graph), candidates)
    solution = Solution(search, search.solve())
    if roaming := obstructed_axes(solution.schedule):
        search = Search(graph, propagated_roles(graph, roaming), candidates)
        if (answer := search.solve()).cost <= solution.answer.cost - 1:
            roamed = Solution(search, answer)
            plain, moved = (totals(t.schedule, machine).wire_bytes for t in (solution, roamed))
            if is_small(graph) or moved <= _ROAMING_MUST_SEND * plain:
                solution = roamed
    return _within(
        solution, limit, progress, lambda g: Search(g, propagated_roles(g, roaming), candidates)
    )


def auto(graph: Graph, machine: Machine, limit: float, progress: Progress) -> Solution:
    """The least time. The search is not exact on large graphs, so propagation competes too."""
    candidates = Candidates(graph, Time(graph, machine))

    def searching(graph: Graph) -> Search:
        return Search(graph, any_roles(graph), candidates)

    progress("finding the quickest plan")
    search = searching(graph)
    solutions = [_within(Solution(search, search.solve()), limit, progress, searching)]
    if any(pinned[0].layout.split_axes for node in graph.nodes if (pinned := pin_of(node))):
        solutions.append(propagate(graph, machine, limit, progress))
    return _best(solutions, [limit], lambda solution: totals(solution.schedule, machine).seconds)


STRATEGIES = {"auto": auto, "propagate": propagate}


def choose(
    strategy: str, graph: Graph, machine: Machine, limit: float, progress: Progress
) -> tuple[Schedule, Usage]:
    # A search makes many small objects and few cycles, so collecting garbage only slows it.
    collecting = gc.isenabled()
    gc.disable()
    try:
        solution = STRATEGIES[strategy](graph, machine, limit, progress)
        check_fits(solution.usage, limit, strategy)
    finally:
        if collecting:
            gc.enable()
    return solution.schedule, solution.usage


def _within(
    solution: Solution, limit: float, progress: Progress, searching: Callable[[Graph], Search]
) -> Solution:
    """XLA's own copies can add a little to a large program, so aim below the limit if possible."""
    graph = solution.schedule.graph
    aim = limit if is_small(graph) else limit * _HEADROOM
    if solution.usage.peak <= aim:
        return solution
    solutions = [solution, *fit(searching(with_holds(graph)), aim, progress)]
    return _best(solutions, (aim, limit), lambda solution: solution.answer.cost)


def _best(
    solutions: Sequence[Solution], limits: Sequence[float], cost: Callable[[Solution], float]
) -> Solution:
    """The cheapest within the first of the limits that any meets, or else the smallest."""
    for limit in limits:
        if fitting := [solution for solution in solutions if solution.usage.peak <= limit]:
            return min(fitting, key=cost)
    return min(solutions, key=lambda solution: (solution.usage.peak, cost(solution)))


def check_fits(usage: Usage, limit: float, strategy: str) -> None:
    if limit == TIGHTEST or usage.peak <= limit:
        return
    largest = sorted(usage.at_peak, key=lambda held: -held.bytes)[:5]
    lines = []
    for held in largest:
        value, op = held.buffer.value, held.buffer.value.producer
        what = f"{op.path} at {short(op.origin.source)}" if op else value.name or "a loop's operand"
        lines.append(f"  {format_bytes(held.bytes):>10}  {value} {held.buffer.layout}  {what}")
    kinds = ", ".join(f"{format_bytes(size)} of {kind}" for kind, size in usage.by_kind().items())
    advice = "more devices, a higher memory_limit, donate_argnums for the state, jax.checkpoint on "
    advice += "each layer, a smaller batch or ap.ops.grad_merge, a narrower dtype, or fewer pins"
    raise DoesNotFit(
        f"No plan fits in {format_bytes(limit)} for each device. The smallest peak reached is "
        f"{format_bytes(usage.peak)} ({usage.peak} bytes): {kinds}. Its largest values are:\n"
        + "\n".join(lines)
        + f"\nTry {advice}{', or strategy=auto' if strategy != 'auto' else ''}."
    )
