"""Fits a plan into memory, by putting a price on the bytes that are held at its peaks."""

from __future__ import annotations

import math

from autopar.cost.memory import Usage
from autopar.effort import EFFORT
from autopar.progress import Progress
from autopar.schedule.ir import is_hold, moves_of
from autopar.search.search import Answer, Search
from autopar.search.solution import Solution
from autopar.spmd.graph import Graph, Node

_COSTLY = 1e3  # the first plan's memory, in units of its cost, when memory is all that counts


def fit(search: Search, limit: float, progress: Progress) -> list[Solution]:
    """Solutions that close in on the limit from both sides, or towards the smallest peak.

    Prices only guide the search: every solution is checked by a full liveness pass.
    """
    scarce: dict[tuple[Node, int], float] = {
        (node, 0): 1 for node in search.graph.nodes if node.traits.holds
    }
    solutions: list[Solution] = []

    def attempt(answer: Answer) -> Solution:
        for earlier in solutions:
            if earlier.answer.choices == answer.choices:
                return earlier
        solutions.append(solution := Solution(search, answer))
        if solution.held > limit:
            scarce.update(_holders(search.graph, solution.usage))
        return solution

    progress("finding the quickest plan")
    loose = tight = attempt(search.solve())
    costly = _COSTLY * (loose.answer.cost or 1.0) / max(loose.held, 1)
    for _ in range(EFFORT.peaks):
        if tight.held <= limit:
            break
        progress("finding the smallest plan")
        count, tight = len(solutions), attempt(search.solve(scarce, costly, tight.answer))
        if count == len(solutions):
            break
    if tight.held > limit or tight is loose:
        return solutions

    for _ in range(EFFORT.prices):
        # At this price the two cost the same, so whatever beats them lies between them.
        saved = search.held(loose.answer, scarce) - search.held(tight.answer, scarce)
        price = (tight.answer.cost - loose.answer.cost) / saved if saved > 0 else math.nan
        if not price > 0 or tight.answer.cost < 1.002 * loose.answer.cost:
            break
        progress("trading time for memory")
        count, solution = len(solutions), attempt(search.solve(scarce, price, tight.answer))
        if count == len(solutions):
            break
        loose, tight = (loose, solution) if solution.held <= limit else (solution, tight)

    for _ in range(EFFORT.blends):
        low, high = (search.held(solution.answer, scarce) for solution in (tight, loose))
        room = (limit - tight.held) / (loose.held - tight.held)
        progress("using up the memory that is left")
        answer = search.blend(tight.answer, loose.answer, scarce, low + room * (high - low))
        count = len(solutions)
        if answer is None or (solution := attempt(answer)).held <= limit or count == len(solutions):
            break
        loose = solution
    return solutions


def _holders(graph: Graph, usage: Usage) -> dict[tuple[Node, int], float]:
    """The array of a node whose layout decides the size of each buffer at the peak."""
    holders: dict[tuple[Node, int], float] = {}
    for held in usage.at_peak:
        if is_hold(held.last_use):
            continue
        moves = moves_of(held.maker) if held.maker else ()
        if move := next((move for move in moves if held.buffer in move.outputs), None):
            holders[move.wanted_by] = 1
        else:
            node, position = graph.made_by[held.buffer.value]
            holders[node, len(node.op.operands) + position] = 1
    return holders
