"""A Config is all that the planner decides besides layouts. `evaluate` gives its best plan."""

from __future__ import annotations

import functools
from collections.abc import Callable, Iterable
from typing import Literal, NamedTuple

from autopar import thresholds
from autopar.cost.machine import Machine
from autopar.cost.objectives import Time, Traffic
from autopar.cost.priced import Priced
from autopar.ir.verifier import verifies_every_step, verify
from autopar.layouts.mesh import Axes, MeshShape
from autopar.planner.layouts.candidates import Candidates
from autopar.planner.layouts.folding import can_be_exact
from autopar.planner.layouts.roles import any_roles, propagated_roles
from autopar.planner.layouts.search import Answer, Search, long_lived
from autopar.progress import Progress
from autopar.schedule.passes import build_schedule
from autopar.spmd.graph import Graph
from autopar.transforms.attention import FlashAttention
from autopar.transforms.base import Transform
from autopar.transforms.experts import shares_of
from autopar.transforms.experts.owned_rows import OwnedRows
from autopar.transforms.offload import Offload, OffloadState
from autopar.transforms.pipeline import Stages
from autopar.transforms.regather import Regather
from autopar.transforms.remat import Remat
from autopar.transforms.remat.split import SplitLayers
from autopar.transforms.tiling import Chunks, MicroBatches


class Config(NamedTuple):
    # The transforms, in the order in which they are applied.
    attention: FlashAttention | None = None
    speedups: tuple[Transform, ...] = ()
    microbatches: MicroBatches | None = None
    split: SplitLayers | None = None
    remat: Remat | None = None
    offload: Offload | None = None
    chunks: Chunks | None = None
    stages: Stages | None = None
    owned_rows: OwnedRows | None = OwnedRows()  # if the experts are dealt out
    state: OffloadState | None = None
    regather: Regather | None = None

    # How layouts are searched.
    minimises: Literal["time", "bytes"] = "time"
    overlaps: bool = False  # a reshard that can run behind compute costs only what stays exposed
    propagates: bool = False  # an axis splits only what it reaches from the pins,
    roaming: Axes = ()  # but for these
    merged: tuple[Axes, ...] = ()  # axes that act as one, as on a coarser mesh
    memory_price: float = 0.0  # in seconds for each byte that is held for long

    @property
    def transforms(self) -> tuple[Transform, ...]:
        residuals = self.split, self.remat, self.offload
        has_shares = any(shares_of(each) > 1 for each in self.speedups)
        owned = self.owned_rows if has_shares else None
        later = *residuals, self.chunks, self.stages, owned, self.state, self.regather
        return (*self.before_residuals, *filter(None, later))

    @property
    def before_residuals(self) -> tuple[Transform, ...]:
        return (*self.for_speed, self.microbatches) if self.microbatches else self.for_speed

    @property
    def for_speed(self) -> tuple[Transform, ...]:
        """Those that do not depend on the limit on memory."""
        return (self.attention, *self.speedups) if self.attention else self.speedups


class Solution(Priced):
    """An answer of the search, written out as a schedule so that it can be priced in full."""

    def __init__(self, config: Config, search: Search, answer: Answer) -> None:
        self.config, self.answer, objective = config, answer, search.candidates.objective
        placements, target = search.placements(answer), objective.machine.target
        super().__init__(build_schedule(search.graph, placements, target), objective)


class Evaluator:
    """Of one program on one machine. It transforms, searches and prices nothing twice."""

    def __init__(self, graph: Graph, machine: Machine, progress: Progress) -> None:
        self.root, self.machine, self.progress = graph, machine, progress
        self.transformed = functools.cache(self._transformed)
        self._candidates = functools.cache(self._new_candidates)
        self._searches: dict[Config, Search] = {}
        self._answers: dict[Config, Answer] = {}
        self._solutions: dict[object, Solution] = {}

    def graph(self, config: Config) -> Graph:
        return self.transformed(config.transforms)

    def evaluate(self, config: Config) -> Solution:
        return self.solution(config, self.answer(config))

    def answer(self, config: Config) -> Answer:
        if config not in self._answers:
            search = self.search(config)
            price = config.memory_price * search.candidates.objective.per_second
            self._answers[config] = search.solve(long_lived(search.graph) if price else {}, price)
        return self._answers[config]

    def solution(self, config: Config, answer: Answer) -> Solution:
        search = self.search(config)
        if (key := (search, answer.choices)) not in self._solutions:
            self._solutions[key] = Solution(config, search, answer)
        return self._solutions[key]

    def search(self, config: Config) -> Search:
        if (config := config._replace(memory_price=0.0)) in self._searches:
            return self._searches[config]
        graph, plain = self.graph(config), config._replace(overlaps=False, merged=())
        if plain in self._searches:
            search = self._searches[plain]
        else:
            roles = (
                propagated_roles(graph, config.roaming) if config.propagates else any_roles(graph)
            )
            # What saves memory makes a program longer, but its search no less exact.
            exact = can_be_exact(graph if config.stages else self.transformed(config.for_speed))
            search = Search(graph, roles, self._candidates(graph.mesh, config.minimises), exact)
            self._searches[plain] = search
        return self._searches.setdefault(config, search.under(config.overlaps, config.merged))

    def _transformed(self, transforms: tuple[Transform, ...]) -> Graph:
        if not transforms:
            return self.root
        graph = transforms[-1].apply(self.transformed(transforms[:-1]))
        if verifies_every_step():
            verify(graph.program, transforms[-1].name)
        return graph

    def _new_candidates(self, mesh: MeshShape, minimises: str) -> Candidates:
        return Candidates((Time if minimises == "time" else Traffic)(self.machine.on(mesh)))


def best(
    solutions: Iterable[Solution],
    limit: float,
    cost: Callable[[Solution], float] = lambda s: s.cost,
) -> Solution:
    """The cheapest that fits with a margin, or else without. If none does, the smallest."""
    solutions = list(solutions)
    roomy = [solution for solution in solutions if solution.held <= limit]
    if fitting := roomy or [solution for solution in solutions if solution.usage.peak <= limit]:
        return min(fitting, key=cost)
    least = min(solution.usage.peak for solution in solutions)
    return min((solution for solution in solutions if solution.usage.peak == least), key=cost)


def is_gain(new: float, old: float, least: float = thresholds.GAIN) -> bool:
    """Whether a cost, or a lower bound on one, is so far below another as to be worth it."""
    return new < (1 - least) * old
