"""Tries other forms of a program, and keeps each one whose plan costs less."""

from __future__ import annotations

from collections.abc import Callable, Iterable
from typing import NamedTuple

from autopar.effort import EFFORT
from autopar.passes.variants import Choice, rewritten
from autopar.progress import Progress
from autopar.search import obstacles
from autopar.search.experts import expert_groups
from autopar.search.lengths import propose_lengths
from autopar.search.owners import propose_owners
from autopar.search.recomputing import Searching
from autopar.search.solution import Solution
from autopar.spmd.graph import Graph


class Found(NamedTuple):
    """The best plan with no limit on memory, and the way to search a like program under one."""

    solution: Solution
    searching: Searching


# For passes of passes/variants.py, in the order in which they are tried: the choices that may mend
# the best plan so far. Each costs a search, so a plan with nothing to mend gets none.
PROPOSERS: dict[str, Callable[[Solution], Iterable[Choice]]] = {
    "split lengths": lambda best: propose_lengths(best.schedule),
    "owners": lambda best: propose_owners(best.schedule),
    "expert groups": lambda best: expert_groups(best.schedule),
    "pad": obstacles.paddings,
    "regroup": obstacles.regroupings,
    "sub-axes": obstacles.axis_cuts,
}


# A part of an axis may divide a scan's length, and only the two changes together pay.
_THEN = {"sub-axes": ["split lengths"]}


def best_variant(
    graph: Graph,
    solve: Callable[[Graph], Found],
    progress: Progress,
    names: Iterable[str] = PROPOSERS,
) -> Found:
    best = solve(graph)
    for name in names:
        start = best.solution
        for choice in PROPOSERS[name](start):
            progress(f"trying {name}")
            variant = rewritten(start.schedule.graph, name, choice)
            found = best_variant(variant, solve, progress, _THEN.get(name, ()))
            if found.solution.cost < (1 - EFFORT.least_variant_gain) * best.solution.cost:
                best = found
    return best
