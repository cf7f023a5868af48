"""The planner, from top to bottom. Each stage proposes configs, and keeps those that gain."""

from __future__ import annotations

import contextlib
import copy
import dataclasses
import math
from collections.abc import Iterator, Sequence
from typing import Literal, NamedTuple

from autopar import thresholds
from autopar.cost.machine import Machine
from autopar.cost.prices import compute_seconds
from autopar.layouts.mesh import Axes
from autopar.planner.evaluation import Config, Evaluator, Solution, best, is_gain
from autopar.planner.layouts.conflicts import conflicting_axes
from autopar.planner.memory import Budget, fit_in_memory
from autopar.progress import Progress
from autopar.spmd.graph import Graph
from autopar.transforms.attention import FlashAttention
from autopar.transforms.base import Speedup
from autopar.transforms.experts import ExpertGroups, by_batch_rows, for_micro_batches, shares_of
from autopar.transforms.offload import OffloadState
from autopar.transforms.pad import Pad
from autopar.transforms.per_matrix import PerMatrix
from autopar.transforms.pipeline import Pipeline
from autopar.transforms.pipeline.batches import NoPipeline
from autopar.transforms.pipeline.proposals import Layers, Staging, needs_rolling
from autopar.transforms.pipeline.rolling import Roll
from autopar.transforms.regroup import Regroup
from autopar.transforms.remat import Remat
from autopar.transforms.remat.policy import policies_of
from autopar.transforms.shard_scan import ShardScans
from autopar.transforms.sub_axes import SubAxes

STRATEGIES = ("auto", "propagate")
SPEEDUPS = (ShardScans, PerMatrix, ExpertGroups, Pad, Regroup, SubAxes)  # in the order of trying
_BEFORE_PIPELINE = (Pad, Regroup)  # they leave the batch and the mesh as a pipeline needs them
_PROPAGATE = Config(minimises="bytes", propagates=True)


class Goal(NamedTuple):
    strategy: str
    budget: Budget
    pipeline: Pipeline | Literal[False] | None = None
    flash: bool = True


def find_plan(graph: Graph, machine: Machine, goal: Goal, progress: Progress) -> Solution:
    """The best plan within the budget, or else the smallest."""
    planner, is_auto, tried = Evaluator(graph, machine, progress), goal.strategy == "auto", []
    state = OffloadState.as_given(graph)
    progress("finding the quickest plan" if is_auto else "carrying the pins through the program")
    for attention in FlashAttention.propose(graph, machine) if goal.flash else [None]:
        start = (Config() if is_auto else _PROPAGATE)._replace(attention=attention, state=state)
        tried.append(_from(planner, start, goal))
        if tried[-1].usage.peak <= goal.budget.limit:
            break
    return best(tried, goal.budget.limit)


def _from(planner: Evaluator, start: Config, goal: Goal) -> Solution:
    graph, budget = planner.root, goal.budget
    if goal.pipeline and graph.mesh[goal.pipeline.axis] > 1:
        return _with_pipeline(planner, start, goal.pipeline, budget)

    quickest = with_speedups(planner, start, SPEEDUPS)
    if start.propagates:
        return _fitted(planner, quickest, budget)

    chosen = None
    for merged in _coarser_meshes(planner, quickest, budget):
        coarse = with_speedups(planner, start._replace(merged=merged), SPEEDUPS)
        chosen = _fitted(planner, coarse, budget, chosen)
    chosen = _fitted(planner, quickest, budget, chosen)
    if any(pin.layout.split_axes for pin in graph.pins()):
        chosen = _or_propagated(planner, chosen, budget)
    if goal.pipeline is None and may_gain_by_pipeline(
        chosen.totals.compute_seconds, chosen.seconds
    ):
        with contextlib.suppress(NoPipeline):
            chosen = _or_pipelined(planner, quickest, chosen, budget)
    return chosen


# 1. The best layouts of one program, with no limit on memory.


def _best_layouts(planner: Evaluator, config: Config) -> Solution:
    plain = planner.evaluate(config)
    if config.propagates:
        # An axis stays on the dimensions that it reaches, unless it has to be moved anyway.
        freed = planner.evaluate(config._replace(roaming=conflicting_axes(plain.schedule)))
        return freed if freed.cost <= plain.cost - 1 else _with_config(plain, freed.config)
    # A sum over reshards cannot tell whether the links have room behind compute. A simulation can.
    if _waits_for_links(plain) and planner.machine.hardware.overlap:
        config = config._replace(overlaps=True)
        if is_gain(planner.answer(config).cost, planner.search(config).cost(plain.answer)):
            hiding = planner.evaluate(config)
            # A gain is less sure if it rests on hiding more bytes.
            least = thresholds.OVERLAP_GAIN
            sends_more = is_gain(plain.totals.expected_bytes, hiding.totals.expected_bytes, least)
            if is_gain(hiding.seconds, plain.seconds, least if sends_more else 0):
                return hiding
    return plain


def _waits_for_links(plan: Solution) -> bool:
    return is_gain(plan.totals.compute_seconds, plan.seconds, thresholds.OVERLAP_GAIN)


def _with_config(solution: Solution, config: Config) -> Solution:
    """The same plan, whose variants are to be searched in another way."""
    solution = copy.copy(solution)
    solution.config = config
    return solution


# 2. Transforms that save time.


def with_speedups(planner: Evaluator, start: Config, kinds: Sequence[type[Speedup]]) -> Solution:
    """Each kind proposes for the best plan so far."""
    chosen = _best_layouts(planner, start)
    for kind in kinds:
        before = chosen
        if before.graph is not planner.graph(unfused := before.config._replace(owned_rows=None)):
            before = planner.evaluate(unfused)  # whose values a speedup names
        for transform in kind.propose(before):
            planner.progress(f"trying {transform.name}")
            config = start._replace(speedups=(*before.config.speedups, transform))
            # A part of an axis may divide a scan's length, and only the two changes together pay.
            tried = with_speedups(planner, config, [ShardScans] if kind is SubAxes else [])
            if is_gain(*(_merit(planner, x, shares_of(transform) > 1) for x in (tried, chosen))):
                chosen = tried
    return chosen


def _merit(planner: Evaluator, plan: Solution, is_lean: bool) -> float:
    """A share of experts has room for far more rows than it gets, which no good plan stacks."""
    if is_lean and plan.config.minimises == "time":
        plan = _with_lean_stacks(planner, plan, Budget(math.inf, recompute=True, offload=False))
    return plan.cost


# 3. Memory.


def _with_lean_stacks(planner: Evaluator, plan: Solution, budget: Budget) -> Solution:
    """Computes again what is quicker to compute than to store, however much memory there is."""
    config, machine = plan.config, plan.machine
    if not (budget.recompute and machine.compiler.is_bound_by_memory):
        return plan
    stacking = sum(
        node.iterations * compute_seconds(node, placement, machine)
        for node, placement in zip(plan.graph.nodes, plan.schedule.placements, strict=True)
        if (node.role == "port" or node.traits.writes_row) and not node.op.origin.backward
    )
    if not is_gain(plan.seconds - stacking, plan.seconds):
        return plan
    policies, chosen = policies_of(planner.transformed(config.before_residuals), machine), plan
    for gathers_again in (True, False):
        if recomputed := policies.for_time(gathers_again).recomputed:
            lean, is_settled = config._replace(remat=Remat(recomputed)), config.overlaps
            is_settled |= config.propagates or config.stages is not None
            tried = planner.evaluate(lean) if is_settled else _best_layouts(planner, lean)
            chosen = tried if is_gain(tried.seconds, chosen.seconds) else chosen
            if not _waits_for_links(tried):
                break
    return chosen


def _fitted(
    planner: Evaluator, quickest: Solution, budget: Budget, rival: Solution | None = None
) -> Solution:
    """The better of a rival and this plan within the budget, whose time now is a lower bound."""
    quickest = _with_lean_stacks(planner, quickest, budget)
    if rival and rival.held <= budget.limit and not is_gain(quickest.cost, rival.cost, 0):
        return rival
    tried = [fit_in_memory(planner, quickest, budget, rival), *([rival] if rival else [])]
    config = quickest.config
    if config.speedups and best(tried, budget.limit).usage.peak > budget.limit:
        # Speedups were chosen with no limit on memory, and may be what makes it hard to fit.
        config = config._replace(speedups=(), remat=None, overlaps=False, roaming=())
        plain = _best_layouts(planner, config)
        tried.append(fit_in_memory(planner, plain, budget))
    return best(tried, budget.limit)


# 4. Rivals, since the search is not always exact.


def _coarser_meshes(
    planner: Evaluator, quickest: Solution, budget: Budget
) -> Iterator[tuple[Axes, ...]]:
    """Each way to see the mesh as two axes. Their plans are this mesh's too, and easier to find."""
    axes = planner.root.mesh.axes
    is_settled = quickest.held <= budget.limit and planner.search(quickest.config).moves_all_axes
    for at in range(1, len(axes)) if len(axes) > 2 and not is_settled else ():
        merged = tuple(part for part in (axes[:at], axes[at:]) if len(part) > 1)
        pinned = ({*dim} for pin in planner.root.pins() for dim in pin.layout.dims)
        if all(dim.isdisjoint(part) or dim.issuperset(part) for dim in pinned for part in merged):
            yield merged


def _or_propagated(planner: Evaluator, chosen: Solution, budget: Budget) -> Solution:
    """On the program that was chosen: trying the others again would take as long."""
    config = chosen.config._replace(
        regather=None, minimises="bytes", overlaps=False, propagates=True, merged=(), memory_price=0
    )
    carried = fit_in_memory(
        planner, _best_layouts(planner, config), Budget(budget.limit, False, False)
    )
    if carried.usage.on_host > max(chosen.usage.on_host, chosen.machine.hardware.host_memory_bytes):
        return chosen
    return best([chosen, carried], budget.limit, lambda solution: solution.seconds)


# 5. Pipelines.


def may_gain_by_pipeline(compute_seconds: float, seconds: float) -> bool:
    """A pipeline saves only the time that a step spends waiting for the links."""
    return is_gain(compute_seconds, seconds, thresholds.OVERLAP_GAIN)


def _with_pipeline(planner: Evaluator, start: Config, wanted: Pipeline, budget: Budget) -> Solution:
    if start.propagates and not wanted.repeats:  # more would send the weights round
        wanted = dataclasses.replace(wanted, repeats=1)
    scanned = _with_scanned_layers(planner, start)
    if in_rows := _in_rows(planner, scanned):
        plain = _best_layouts(planner, in_rows)
    else:
        plain = with_speedups(planner, scanned, _BEFORE_PIPELINE)
    planner.progress("planning the pipeline")
    stagings = _stagings(planner, Layers(plain, plain.graph), plain.config, wanted, budget)
    return _staged(planner, *_quickest_staging(planner, plain.config, stagings, budget), budget)


def _or_pipelined(
    planner: Evaluator, quickest: Solution, rival: Solution, budget: Budget
) -> Solution:
    """Each step costs more than the last, and each gives a time that the next can only exceed."""
    start = Config(quickest.config.attention, state=quickest.config.state)
    if all(isinstance(each, _BEFORE_PIPELINE) for each in quickest.config.speedups):
        plain = quickest
    else:
        has_experts = any(map(shares_of, quickest.config.speedups))
        in_rows = has_experts and _in_rows(planner, _with_scanned_layers(planner, start))
        plain = _best_layouts(planner, in_rows or start)
    config = _with_scanned_layers(planner, plain.config)
    layers, hopes = Layers(plain, planner.graph(config)), dict[Staging, float]()
    # Whatever recomputation the rival needs, a pipeline needs too.
    repeated = max(_flops(rival.graph) / _flops(plain.graph), 1)
    compute = min(rival.totals.compute_seconds, plain.totals.compute_seconds * repeated)
    for axis in filter(layers.suits, layers.graph.mesh.axes):
        with contextlib.suppress(NoPipeline):
            for staging in _stagings(planner, layers, config, Pipeline(axis), budget):
                lost = (staging.seconds - staging.times.unstaged_seconds) * repeated
                hopes[staging] = compute + lost
    bar = (1 + thresholds.ESTIMATE_ERROR) * min(hopes.values(), default=0.0)
    hopeful = [x for x in hopes if hopes[x] < bar and may_gain_by_pipeline(hopes[x], rival.seconds)]
    if not hopeful:
        return rival
    hopeful.sort(key=hopes.__getitem__)
    staging, staged = _quickest_staging(planner, config, hopeful[: thresholds.PIPELINES], budget)
    seconds = rival.seconds if rival.usage.peak <= budget.limit else math.inf
    if may_gain_by_pipeline(staged.seconds, seconds):
        staged = _staged(planner, staging, staged, budget, rival)
    return (
        best([rival, staged], budget.limit)
        if may_gain_by_pipeline(staged.seconds, seconds)
        else rival
    )


def _flops(graph: Graph) -> float:
    return max(sum(node.signature.flops * node.iterations for node in graph.nodes), 1)


def _with_scanned_layers(planner: Evaluator, config: Config) -> Config:
    rolled = config._replace(speedups=(*config.speedups, Roll()))
    return rolled if needs_rolling(planner.graph(config), lambda: planner.graph(rolled)) else config


def _in_rows(planner: Evaluator, config: Config) -> Config | None:
    """With a mixture of experts that sorts each row of the batch by itself, if there is one."""
    experts = by_batch_rows(planner.graph(config), 1, 1)
    return config._replace(speedups=(*config.speedups, experts)) if experts else None


def _stagings(
    planner: Evaluator, layers: Layers, config: Config, wanted: Pipeline, budget: Budget
) -> list[Staging]:
    fewest, *_ = _with_dealt_experts(planner, config, wanted.axis, budget.limit)
    return list(layers.stagings(wanted, max(map(shares_of, fewest.speedups), default=0)))


def _quickest_staging(
    planner: Evaluator, plain: Config, stagings: Sequence[Staging], budget: Budget
) -> tuple[Staging, Solution]:
    """A pipeline gathers weights once a step. There is little compute beside to hide that, and it
    sends so little that by bytes alone it would always beat tensor parallelism."""
    config = Config(plain.attention, plain.speedups, state=plain.state, propagates=plain.propagates)
    tried = []
    for staging in stagings:
        planner.progress(f"trying a pipeline over {staging.wanted.axis}")
        for own in _with_dealt_experts(planner, config, staging.wanted.axis, budget.limit):
            tried.append((staging, planner.evaluate(own._replace(stages=staging.propose()))))
    staging, quickest = min(tried, key=lambda pair: pair[1].seconds)
    return staging, _with_lean_stacks(planner, quickest, budget)


def _with_dealt_experts(
    planner: Evaluator, config: Config, axis: str, limit: float
) -> list[Config]:
    if not (config.speedups and shares_of(config.speedups[-1])):
        return [config]
    before = config._replace(speedups=config.speedups[:-1])
    dealt = for_micro_batches(planner.graph(before), limit, axis)
    return [before._replace(speedups=(*before.speedups, x)) for x in dealt] or [config]


def _staged(
    planner: Evaluator,
    staging: Staging,
    quickest: Solution,
    budget: Budget,
    rival: Solution | None = None,
) -> Solution:
    """A pipeline within the budget. 1F1B comes before computing anything again."""
    tried = []
    if quickest.held > budget.limit and (other := staging.alternating()):
        planner.progress("trying 1F1B")
        with contextlib.suppress(NoPipeline):
            lean = planner.evaluate(quickest.config._replace(stages=other.propose()))
            tried.append(fit_in_memory(planner, lean, budget, rival, other))
            is_as_quick = not is_gain(quickest.seconds, lean.seconds, thresholds.OVERLAP_GAIN)
            if is_as_quick and tried[0].held <= budget.limit:
                return tried[0]
    tried.append(fit_in_memory(planner, quickest, budget, rival, staging))
    return best(tried, budget.limit)
