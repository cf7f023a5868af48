"""The two ways to choose a plan: carry the user's splits along, or search for the quickest."""

from __future__ import annotations

import gc
from collections.abc import Callable, Sequence

from autopar.errors import AutoparError
from autopar.planning.costs import Time, Traffic
from autopar.planning.fitting import Progress, Trial, fit
from autopar.planning.folding import is_small
from autopar.planning.forecast import totals
from autopar.planning.graph import Graph, pin_of
from autopar.planning.hardware import Machine
from autopar.planning.holds import with_holds
from autopar.planning.memory import Usage
from autopar.planning.menu import Menu
from autopar.planning.obstruction import obstructed_axes
from autopar.planning.roles import any_roles, propagated_roles
from autopar.planning.schedule import Schedule
from autopar.planning.search import Search
from autopar.program.source import short
from autopar.sizes import format_bytes

_ROAMING_MUST_SEND = 0.9  # at most, of the plain plan's bytes, to be worth its longer program
_HEADROOM = 0.92
TIGHTEST = 0  # as a limit: none can meet it, so the smallest plan is taken, without an error


class DoesNotFit(AutoparError):
    pass


def propagate(graph: Graph, machine: Machine, limit: float, progress: Progress) -> Trial:
    """The fewest bytes. An axis stays on the dimensions that it reaches from the pins, unless it
    has to be moved anyway: then it may go wherever that is cheapest."""
    progress("carrying the pins through the program")
    menu = Menu(graph, Traffic(graph))
    search = Search(graph, propagated_roles(graph), menu)
    trial = Trial(search, search.solve())
    if roaming := obstructed_axes(trial.schedule):
        search = Search(graph, propagated_roles(graph, roaming), menu)
        if (answer := search.solve()).cost <= trial.answer.cost - 1:
            roamed = Trial(search, answer)
            plain, moved = (totals(t.schedule, machine).wire_bytes for t in (trial, roamed))
            if is_small(graph) or moved <= _ROAMING_MUST_SEND * plain:
                trial = roamed
    return _within(trial, limit, progress, lambda g: Search(g, propagated_roles(g, roaming), menu))


def auto(graph: Graph, machine: Machine, limit: float, progress: Progress) -> Trial:
    """The least time. The search is not exact on large graphs, so propagation competes too."""
    menu = Menu(graph, Time(graph, machine))

    def searching(graph: Graph) -> Search:
        return Search(graph, any_roles(graph), menu)

    progress("finding the quickest plan")
    search = searching(graph)
    trials = [_within(Trial(search, search.solve()), limit, progress, searching)]
    if any(pinned[0].layout.split_axes for node in graph.nodes if (pinned := pin_of(node))):
        trials.append(propagate(graph, machine, limit, progress))
    return _best(trials, [limit], lambda trial: totals(trial.schedule, machine).seconds)


STRATEGIES = {"auto": auto, "propagate": propagate}


def choose(
    strategy: str, graph: Graph, machine: Machine, limit: float, progress: Progress
) -> tuple[Schedule, Usage]:
    # A search makes many small objects and few cycles, so collecting garbage only slows it.
    collecting = gc.isenabled()
    gc.disable()
    try:
        trial = STRATEGIES[strategy](graph, machine, limit, progress)
        check_fits(trial.usage, limit, strategy)
    finally:
        if collecting:
            gc.enable()
    return trial.schedule, trial.usage


def _within(
    trial: Trial, limit: float, progress: Progress, searching: Callable[[Graph], Search]
) -> Trial:
    """XLA's own copies can add a little to a large program, so aim below the limit if possible."""
    graph = trial.schedule.graph
    aim = limit if is_small(graph) else limit * _HEADROOM
    if trial.usage.peak <= aim:
        return trial
    trials = [trial, *fit(searching(with_holds(graph)), aim, progress)]
    return _best(trials, (aim, limit), lambda trial: trial.answer.cost)


def _best(
    trials: Sequence[Trial], limits: Sequence[float], cost: Callable[[Trial], float]
) -> Trial:
    """The cheapest within the first of the limits that any meets, or else the smallest."""
    for limit in limits:
        if fitting := [trial for trial in trials if trial.usage.peak <= limit]:
            return min(fitting, key=cost)
    return min(trials, key=lambda trial: (trial.usage.peak, cost(trial)))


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
