"""Chooses a pipeline's axis, micro-batches and repeats, and searches the step with it."""

from __future__ import annotations

import contextlib
import dataclasses
import math
from collections.abc import Callable, Iterator, Sequence
from typing import Literal

from autopar.cost.forecast import Totals
from autopar.cost.stages import StageTimes
from autopar.effort import EFFORT
from autopar.errors import AutoparError
from autopar.passes.chunking.shares import Cut
from autopar.passes.pipelining.finding import (
    NoPipeline,
    batch_loops,
    layer_scans,
    refusal,
    work_of_ops,
)
from autopar.passes.pipelining.rewrite import check
from autopar.passes.pipelining.timetable import Timetable, timetable_of
from autopar.passes.variants import rewritten
from autopar.program.ir import Op
from autopar.progress import Progress
from autopar.schedule.holds import with_holds
from autopar.search.economies import Budget, within
from autopar.search.solution import Solution
from autopar.search.variants import Found
from autopar.spmd.graph import Graph

Solve = Callable[[Graph], Found]


@dataclasses.dataclass(frozen=True)
class Pipeline:
    """Runs a step's repeated layers as stages over a mesh axis.

    Args:
        axis: the mesh axis, whose size is the number of stages.
        microbatches: into how many the batch is cut. None is the planner's choice.
        repeats: how often each micro-batch goes round the stages: 1 is the plain schedule, and more
            a circular one. None is the planner's choice.
    """

    axis: str
    microbatches: int | None = None
    repeats: int | None = None

    def __post_init__(self) -> None:
        if not isinstance(self.axis, str):
            raise AutoparError(f"A Pipeline needs the name of one mesh axis, not {self.axis!r}.")
        for name in ("microbatches", "repeats"):
            count = getattr(self, name)
            if count is not None and (type(count) is not int or count < 1):
                raise AutoparError(f"{name} must be an int of at least 1, or None, not {count!r}.")


Wanted = Pipeline | Literal[False] | None


def check_is_wanted(wanted: Wanted, saved: Graph) -> None:
    table = timetable_of(saved.program)
    if wanted and saved.mesh.whole[wanted.axis] > 1:
        asked = dataclasses.asdict(wanted).items()
        agrees = table and all(value in (None, getattr(table, name)) for name, value in asked)
    else:
        agrees = wanted is None or not table
    if not agrees:
        has = Pipeline(table.axis, table.microbatches, table.repeats) if table else "no pipeline"
        raise AutoparError(f"The saved plan has {has}. Drop pipeline={wanted}, or plan again.")


def scanned(graph: Graph) -> Graph:
    """The program with its layers in a scan."""
    work = work_of_ops(graph)
    total, scans = sum(map(work.__getitem__, graph.program.ops)), layer_scans(graph)
    # A scan with little of the work may be a part of one unrolled layer, such as its attention.
    if scans and 2 * sum(map(work.__getitem__, scans)) >= total and _runs_once(scans):
        return graph
    try:
        if layer_scans(rolled := rewritten(graph, "roll", [])):
            return rolled
        raise NoPipeline("The step cannot be pipelined: no repeated layer reads the one before it.")
    except NoPipeline:
        if not scans:
            raise
    return graph


def _runs_once(scans: Sequence[Op]) -> bool:
    return sum(not (scan.origin.backward or scan.origin.recomputed) for scan in scans) == 1


class Layers:
    """The repeated layers of a plan that has no pipeline yet."""

    def __init__(self, plain: Solution) -> None:
        self.plain, self.graph = plain, plain.schedule.graph
        self.scans = layer_scans(self.graph)
        self.loops = dict(zip(self.scans, batch_loops(self.scans, self.graph.rules), strict=True))
        self.batch = math.gcd(*(loop.size for loop in self.loops.values()))

    def most_microbatches(self, axis: str) -> int:
        """With more, a pin could not split a micro-batch as it asks."""
        most = self.batch
        for scan, loop in self.loops.items():
            for op in scan.regions[0].walk():
                if (pin := op.result_pin) and isinstance(cut := loop.made.get(op.results[0]), Cut):
                    axes = tuple(a for a in pin.layout.dims[cut.dim] if a != axis)
                    most = math.gcd(
                        most, op.results[0].shape[cut.dim] // self.graph.mesh.ways(axes)
                    )
        return most

    def suits(self, axis: str) -> bool:
        """Whether the layers can take the axis with no pin of the user's set aside."""
        ops = [op for scan in self.scans for op in scan.regions[0].walk()]
        pins = (op.result_pin.layout.split_axes for op in ops if op.result_pin)
        branches = any(self.graph.rules.rule_for(op).traits.alternatives for op in ops)
        return not branches and all(axis not in axes for axes in pins)


class Staging:
    """One axis as the stages. A micro-batch either keeps the rows that the other axes split in the
    plan without a pipeline, or with `finest` has as few as the pins allow."""

    def __init__(self, layers: Layers, wanted: Pipeline, finest: bool = False) -> None:
        self.layers, self.wanted, plain = layers, wanted, layers.plain
        self.times = StageTimes(plain.schedule, plain.objective.machine, layers.loops, wanted.axis)
        most = layers.most_microbatches(wanted.axis)
        rows = math.gcd(layers.batch, layers.graph.mesh.ways(self.times.batch_axes))
        coarse = math.gcd(most, layers.batch // rows)
        self._most = most if finest or coarse == 1 else coarse

    def timetable(self, rounds: int = 1) -> Timetable:
        """The quickest by estimate, for a batch that comes in so many rounds."""
        wanted, layers = self.wanted, self.layers
        stages, length = layers.graph.mesh[wanted.axis], layers.scans[0].params["length"]
        most = self._most // math.gcd(self._most, rounds)
        counts = [wanted.microbatches] if wanted.microbatches else _divisors(most)[1:]
        if not counts:
            reason = f"a batch of {layers.batch} is too small to cut, split as it is pinned"
            raise refusal(layers.scans[0], f"{reason}. Use a larger batch")
        repeats = [wanted.repeats] if wanted.repeats else range(1, max(length // stages, 1) + 1)
        tables = [Timetable(wanted.axis, stages, m, r, length) for m in counts for r in repeats]
        check(tables[0], layers.loops)
        return min(tables, key=lambda table: self.times.seconds(table, rounds))

    def staged(self, graph: Graph) -> Graph:
        """Any form of the program that fitting it into memory leads to, with the pipeline."""
        if timetable_of(graph.program):
            return graph
        rounds = math.prod(rows[0][-1] for name, rows in graph.rewrites if name == "micro-batches")
        table = self.timetable(rounds)
        row = [graph.mesh.axes.index(table.axis), table.microbatches, table.repeats]
        new = rewritten(graph.without_holds, "pipeline", [row])
        return with_holds(new) if graph.saves_memory else new

    def search(self, solve: Solve) -> Found:
        solution, searching = solve(self.staged(self.layers.graph))
        return Found(solution, lambda graph: searching(self.staged(graph)))


def as_asked(
    layers: Layers, wanted: Pipeline, solve: Solve, budget: Budget, progress: Progress
) -> Solution:
    progress("planning the pipeline")
    tried = [staging.search(solve) for staging in _stagings(layers, wanted)]
    found = min(tried, key=lambda found: found.solution.totals.seconds)
    return within(budget, *found, progress, layers.graph)


def _stagings(layers: Layers, wanted: Pipeline) -> Iterator[Staging]:
    yield (coarse := Staging(layers, wanted))
    fine = Staging(layers, wanted, finest=True)
    seconds = [each.times.seconds(each.timetable()) for each in (coarse, fine)]
    if seconds[1] < (1 - EFFORT.least_pipeline_gain) * seconds[0]:
        yield fine


def may_pay(totals: Totals) -> bool:
    """A pipeline saves only the time that a step spends waiting for the links."""
    return totals.seconds - totals.compute_seconds > EFFORT.least_pipeline_gain * totals.seconds


def if_quicker(
    layers: Layers, rival: Solution, solve: Solve, budget: Budget, progress: Progress
) -> Solution | None:
    """The most promising pipeline, if it is clearly quicker than the best plan without one.

    Each step costs more than the last, and each gives a time that the next can only exceed.
    """
    goal = (1 - EFFORT.least_pipeline_gain) * rival.totals.seconds
    # Whatever recomputation the rival needs, a pipeline needs too.
    repeated = max(rival.totals.compute_seconds / layers.plain.totals.compute_seconds, 1)
    hopes: dict[Staging, float] = {}
    for axis in filter(layers.suits, layers.graph.mesh.axes):
        with contextlib.suppress(NoPipeline):
            for staging in _stagings(layers, Pipeline(axis)):
                times = staging.times
                lost = (times.seconds(staging.timetable()) - times.unstaged_seconds) * repeated
                hopes[staging] = rival.totals.compute_seconds + lost
    bar = min(goal, (1 + EFFORT.estimate_error) * min(hopes.values(), default=0.0))
    hopeful = sorted((each for each in hopes if hopes[each] < bar), key=hopes.__getitem__)
    tried = []
    for staging in hopeful[: EFFORT.pipelines]:
        progress(f"trying a pipeline over {staging.wanted.axis}")
        tried.append(staging.search(solve))
    found = min(tried, key=lambda found: found.solution.totals.seconds, default=None)
    if found is None:
        return None
    if rival.usage.peak > budget.limit:
        goal = math.inf
    if found.solution.totals.seconds >= goal:
        return None
    solution = within(budget, *found, progress, layers.graph)
    return solution if solution.totals.seconds < goal else None


def _divisors(count: int) -> list[int]:
    small = [n for n in range(1, math.isqrt(count) + 1) if count % n == 0]
    return sorted({*small, *(count // n for n in small)})
