"""What to do about a plan that does not fit: other layouts, or a program that holds less."""

from __future__ import annotations

from collections.abc import Callable, Iterator, Sequence
from typing import NamedTuple

from autopar.cost.forecast import totals
from autopar.cost.machine import Machine
from autopar.cost.memory import Usage, memory_usage
from autopar.cost.objectives import Objective, Time
from autopar.cost.prices import compute_seconds
from autopar.effort import EFFORT
from autopar.passes.economies import rewritten
from autopar.passes.recomputation.policy import Policies, Policy
from autopar.program.ir import Op
from autopar.progress import Progress
from autopar.schedule.fusion import Fuses
from autopar.schedule.holds import with_holds
from autopar.schedule.ir import Schedule
from autopar.schedule.prefetch import with_prefetch
from autopar.search.fitting import fit
from autopar.search.search import Scarce, Search
from autopar.search.solution import Solution
from autopar.spmd.graph import Graph
from autopar.spmd.placement import idle_choice, place

# Of the temporaries: the memory model's usual error, which a plan leaves free if it can.
_MARGIN = 0.1

Searching = Callable[[Graph], Search]


class Budget(NamedTuple):
    limit: float  # bytes on each device
    recompute: bool  # whether the program itself may change


def within(
    budget: Budget, quickest: Solution, searching: Searching, progress: Progress
) -> Solution:
    limit, graph, objective = budget.limit, quickest.schedule.graph, quickest.objective
    if _held(quickest) <= limit:
        return quickest
    solutions = [quickest]
    may_do = not budget.recompute or _least_possible(quickest) <= limit
    if may_do:
        solutions += fit(searching(with_holds(graph)), limit, _held, progress)
    # Propagation counts only bytes, to which recomputation is free. So there it is a last resort.
    chosen = best(solutions, limit, objective)
    if not budget.recompute or (not isinstance(objective, Time) and chosen.usage.peak <= limit):
        return chosen
    others = list(_recomputing(graph, limit, searching, objective.machine, progress))
    if not may_do and not others:
        others = fit(searching(with_holds(graph)), limit, _held, progress)
    return best([chosen, *others], limit, Time(objective.machine))


def best(solutions: Sequence[Solution], limit: float, objective: Objective) -> Solution:
    """By the forecast of each schedule, which sees what a sum over nodes and edges cannot."""

    def cost(solution: Solution) -> float:
        return objective.of_totals(solution.totals)

    for held in (_held, lambda solution: solution.usage.peak):
        if fitting := [solution for solution in solutions if held(solution) <= limit]:
            return min(fitting, key=cost)
    return min(solutions, key=lambda solution: (solution.usage.peak, cost(solution)))


def prefetching(
    schedule: Schedule, usage: Usage, machine: Machine, limit: float
) -> tuple[Schedule, Usage]:
    """Prefetch holds more and changes no layout, so it gets only the memory that is left over.

    It also gathers once more, which gains nothing if the links are full already.
    """
    ties = machine.hardware.compiler.fuses_into < Fuses.MATMULS
    early = with_prefetch(schedule, ties) if machine.target.overlaps else schedule
    if early is schedule:
        return schedule, usage
    more, sending = memory_usage(early, machine), totals(early, machine).communication_seconds
    has_room = _with_margin(more) <= limit and sending < totals(schedule, machine).seconds
    return (early, more) if has_room else (schedule, usage)


def _held(solution: Solution) -> float:
    return _with_margin(solution.usage)


def _with_margin(usage: Usage) -> float:
    """Arguments are known to the byte, so the margin is on the rest."""
    return usage.peak + _MARGIN * (usage.peak - usage.arguments)


def _least_possible(solution: Solution) -> float:
    """The same peak, if every value were split over all devices."""
    values = {held.buffer.value for held in solution.usage.at_peak}
    return (
        sum(value.nbytes for value in values if not value.on_host) / solution.schedule.mesh.devices
    )


def _recomputing(
    graph: Graph, limit: float, searching: Searching, machine: Machine, progress: Progress
) -> Iterator[Solution]:
    """Starts from the policy that keeps the least, and spends the memory that is left.

    Layouts pay the same price for memory as residuals do, so that neither wastes it.
    """
    policies = Policies(graph.program, graph.rules, _costly_seconds(graph, machine))
    if not policies.layers:
        return
    unrolled = sum(layer.scans is None for layer in policies.layers) > len(policies.layers) / 2 > 1

    def variant(policy: Policy) -> Graph:
        return rewritten(graph, "recompute", [policy.recomputed])

    def solved(policy: Policy) -> Solution:
        progress("choosing what to compute again")
        search = searching(with_holds(variant(policy)) if unrolled else variant(policy))
        return Solution(search, search.solve(_lasting(search.graph), policies.price))

    low = policies.within(0)
    yield (fitting := solved(low))
    if _held(fitting) > limit:
        yield from fit(searching(with_holds(variant(low))), limit, _held, progress)
        return
    rate, ceiling, tried = (1 + _MARGIN) / graph.mesh.devices, float("inf"), {low}
    for _ in range(EFFORT.policies):
        policy = policies.within(min(low.kept_bytes + (limit - _held(fitting)) / rate, ceiling))
        if policy in tried:
            return
        tried.add(policy)
        yield (solution := solved(policy))
        if _held(solution) <= limit:
            low, fitting = policy, solution
        else:
            rate = (_held(solution) - _held(fitting)) / max(policy.kept_bytes - low.kept_bytes, 1)
            ceiling = policy.kept_bytes - 1


def _costly_seconds(graph: Graph, machine: Machine) -> Callable[[Op], float]:
    """The time of each matmul, convolution or attention on one device."""
    seconds: dict[Op, float] = {}
    for node in graph.nodes:
        if node.signature.flops and (
            whole := place(node.signature, idle_choice(node.signature), graph.mesh)
        ):
            seconds[node.op] = compute_seconds(node, whole, machine)
    return lambda op: (
        seconds.get(op, 0.0) + sum(seconds.get(x, 0.0) for r in op.regions for x in r.walk())
    )


def _lasting(graph: Graph) -> Scarce:
    """What is held for much of the step: arguments, scans' stacks, and residuals."""
    scarce = {}
    for value, (maker, position) in graph.made_by.items():
        op, users = maker.op, (user.op.origin for user, _ in graph.used_by[value])
        is_stack = maker.role == "port" and value.ndim > op.operands[0].ndim
        is_early = not (op.origin.backward or op.origin.recomputed) and value.producer is not None
        is_residual = is_early and not maker.traits.cheap and any(user.backward for user in users)
        if maker.role == "argument" or is_stack or is_residual or maker.traits.holds:
            scarce[maker, len(op.operands) + position] = 1.0
    return scarce
