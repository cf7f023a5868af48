"""Fits a plan into memory, by putting a price on the bytes that are held at its peaks."""

from __future__ import annotations

import functools
import math
from collections.abc import Callable

from autopar.cost.memory import Usage, memory_usage
from autopar.schedule.ir import HOLD, Move, Run, Schedule
from autopar.search.search import Answer, Search
from autopar.spmd.graph import Graph, Node

_PEAKS = 4  # how many times the tightest plan is sought again, with the last one's peak priced too
_PRICES = 5
_BLENDS = 3
_DEAR = 1e3  # the first plan's memory, in units of its cost, when memory is all that counts

Progress = Callable[[str], None]


class Solution:
    """An answer written out as a schedule, whose memory can then be counted."""

    def __init__(self, search: Search, answer: Answer) -> None:
        self.answer = answer
        self.schedule = Schedule(search.graph, search.placements(answer))

    @functools.cached_property
    def usage(self) -> Usage:
        return memory_usage(self.schedule)


def fit(search: Search, limit: float, progress: Progress) -> list[Solution]:
    """Solutions that close in on the limit from both sides, or towards the smallest peak.

    Prices only guide the search: every solution is checked by a full liveness pass.
    """
    scarce: dict[tuple[Node, int], float] = {
        (node, 0): 1 for node in search.graph.nodes if node.op.name == HOLD
    }
    solutions: list[Solution] = []

    def attempt(answer: Answer) -> Solution:
        for earlier in solutions:
            if earlier.answer.choices == answer.choices:
                return earlier
        solutions.append(solution := Solution(search, answer))
        if solution.usage.peak > limit:
            scarce.update(_holders(search.graph, solution.usage))
        return solution

    progress("finding the quickest plan")
    loose = tight = attempt(search.solve())
    dear = _DEAR * (loose.answer.cost or 1.0) / max(loose.usage.peak, 1)
    for _ in range(_PEAKS):
        if tight.usage.peak <= limit:
            break
        progress("finding the smallest plan")
        count, tight = len(solutions), attempt(search.solve(scarce, dear, tight.answer))
        if count == len(solutions):
            break
    if tight.usage.peak > limit or tight is loose:
        return solutions

    for _ in range(_PRICES):
        # At this price the two cost the same, so whatever beats them lies between them.
        saved = search.held(loose.answer, scarce) - search.held(tight.answer, scarce)
        price = (tight.answer.cost - loose.answer.cost) / saved if saved > 0 else math.nan
        if not price > 0 or tight.answer.cost < 1.002 * loose.answer.cost:
            break
        progress("trading time for memory")
        count, solution = len(solutions), attempt(search.solve(scarce, price, tight.answer))
        if count == len(solutions):
            break
        loose, tight = (loose, solution) if solution.usage.peak <= limit else (solution, tight)

    for _ in range(_BLENDS):
        low, high = (search.held(solution.answer, scarce) for solution in (tight, loose))
        room = (limit - tight.usage.peak) / (loose.usage.peak - tight.usage.peak)
        progress("using up the memory that is left")
        answer = search.blend(tight.answer, loose.answer, scarce, low + room * (high - low))
        count = len(solutions)
        if (
            answer is None
            or (solution := attempt(answer)).usage.peak <= limit
            or count == len(solutions)
        ):
            break
        loose = solution
    return solutions


def _holders(graph: Graph, usage: Usage) -> dict[tuple[Node, int], float]:
    """The array of a node whose layout decides the size of each buffer at the peak."""
    holders: dict[tuple[Node, int], float] = {}
    for held in usage.at_peak:
        if isinstance(held.last_use, Run) and held.last_use.op.name == HOLD:
            continue
        if isinstance(held.maker, Move):
            holders[held.maker.wanted_by] = 1
        else:
            node, position = graph.made_by[held.buffer.value]
            holders[node, len(node.op.operands) + position] = 1
    return holders
