"""Fits a plan into memory, by putting a price on the bytes that are held at its peaks."""

from __future__ import annotations

import math

from autopar import thresholds
from autopar.cost.memory import Usage
from autopar.planner.evaluation import Config, Evaluator, Solution, is_gain
from autopar.planner.layouts.search import Answer
from autopar.schedule.ir import is_residual, moves_of
from autopar.spmd.graph import Graph, Node
from autopar.transforms.regather import Regather


def fit_by_layouts(planner: Evaluator, config: Config, limit: float) -> list[Solution]:
    """Solutions that close in on the limit from both sides, or towards the smallest peak.

    Prices only guide the search: every solution is checked by a full liveness pass.
    """
    config = config._replace(regather=Regather(), memory_price=0.0)
    search, progress = planner.search(config), planner.progress
    priced: dict[tuple[Node, int], float] = {
        (node, 0): 1 for node in search.graph.nodes if node.traits.is_residual
    }
    solutions: list[Solution] = []

    def attempt(answer: Answer) -> Solution:
        if (solution := planner.solution(config, answer)) in solutions:
            return solution
        solutions.append(solution)
        if solution.held > limit:
            priced.update(_holders(search.graph, solution.usage))
        return solution

    loose = tight = attempt(planner.answer(config))
    costly = thresholds.ONLY_MEMORY * (loose.answer.cost or 1.0) / max(loose.held, 1)
    for _ in range(thresholds.PEAKS):
        if tight.held <= limit:
            break
        progress("finding the smallest plan")
        count, tight = len(solutions), attempt(search.solve(priced, costly, tight.answer))
        if count == len(solutions):
            break
    if tight.held > limit or tight is loose:
        return solutions

    for _ in range(thresholds.PRICES):
        # At this price the two cost the same, so whatever beats them lies between them.
        saved = search.held(loose.answer, priced) - search.held(tight.answer, priced)
        price = (tight.answer.cost - loose.answer.cost) / saved if saved > 0 else math.nan
        if not price > 0 or not is_gain(
            loose.answer.cost, tight.answer.cost, thresholds.CLOSE_PRICES
        ):
            break
        progress("trading time for memory")
        count, solution = len(solutions), attempt(search.solve(priced, price, tight.answer))
        if count == len(solutions):
            break
        loose, tight = (loose, solution) if solution.held <= limit else (solution, tight)

    for _ in range(thresholds.BLENDS):
        low, high = (search.held(solution.answer, priced) for solution in (tight, loose))
        room = (limit - tight.held) / (loose.held - tight.held)
        progress("using up the memory that is left")
        answer = search.blend(tight.answer, loose.answer, priced, low + room * (high - low))
        count = len(solutions)
        if answer is None or (solution := attempt(answer)).held <= limit or count == len(solutions):
            break
        loose = solution
    return solutions


def _holders(graph: Graph, usage: Usage) -> dict[tuple[Node, int], float]:
    """The array of a node whose layout decides the size of each buffer at the peak."""
    holders: dict[tuple[Node, int], float] = {}
    for held in usage.at_peak:
        if is_residual(held.last_use):
            continue
        moves = moves_of(held.maker) if held.maker else ()
        if move := next((move for move in moves if held.buffer in move.outputs), None):
            holders[move.wanted_by] = 1
        else:
            node, position = graph.made_by[held.buffer.value]
            holders[node, len(node.op.operands) + position] = 1
    return holders
