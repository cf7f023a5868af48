"""Fits a plan into memory: by layouts, recomputation, offloading, chunks and micro-batches."""

from __future__ import annotations

import contextlib
import math
from collections.abc import Iterator
from typing import NamedTuple

from autopar import thresholds
from autopar.analysis.layers import layer_scans
from autopar.cost.hidden import exposed_shares
from autopar.cost.memory import GATHERED
from autopar.errors import AutoparError
from autopar.ir.program import Value
from autopar.planner.evaluation import Config, Evaluator, Solution, best, is_gain
from autopar.planner.pricing import fit_by_layouts
from autopar.planner.residuals import Keeping, Residuals
from autopar.transforms.experts import by_batch_rows, for_micro_batches, shares_of
from autopar.transforms.offload import OffloadState
from autopar.transforms.pipeline.batches import NoPipeline, batch_loops
from autopar.transforms.pipeline.proposals import Staging
from autopar.transforms.regather import Regather
from autopar.transforms.remat.policy import Policies
from autopar.transforms.tiling import Chunks, MicroBatches, large_values


class Budget(NamedTuple):
    limit: float  # bytes on each device
    recompute: bool  # whether values may be computed again, or in pieces
    offload: bool


def fit_in_memory(
    planner: Evaluator,
    quickest: Solution,
    budget: Budget,
    rival: Solution | None = None,
    staging: Staging | None = None,
) -> Solution:
    """The quickest variant of a plan that fits, or else the smallest.

    If a `rival` fits, no last resort is tried. `staging` proposes the stages of a pipeline.
    """
    limit, config, machine = budget.limit, quickest.config, quickest.machine
    if quickest.held <= limit:
        return quickest
    chosen = _fitted(planner, quickest, budget, rival, staging)
    if not (state := OffloadState.propose(planner.root, _host_bytes(quickest, budget))):
        return chosen
    # The state's copies come after the backward pass, with nothing to hide behind.
    moved = sum(planner.root.program.inputs[at].nbytes for at in state.arguments)
    least = quickest.seconds + machine.host_seconds(2 * moved / machine.mesh.devices)
    fitting = [x.seconds for x in (chosen, rival) if x and x.usage.peak <= limit]
    if not is_gain(least, min(fitting, default=math.inf), thresholds.OVERLAP_GAIN):
        return chosen
    planner.progress("trying the optimizer's state on the host")
    offloaded = planner.evaluate(config._replace(state=state))
    other = _fitted(planner, offloaded, budget, chosen if chosen.held <= limit else rival, staging)
    has_room = other.usage.on_host <= machine.hardware.host_memory_bytes
    return best([chosen, other], limit, lambda x: x.seconds) if has_room else chosen


def _host_bytes(solution: Solution, budget: Budget) -> float:
    """What is left to offload to, for each device."""
    hardware = solution.machine.hardware
    room = hardware.host_memory_bytes / (1 + thresholds.STACK_MARGIN) - solution.usage.on_host
    return max(room, 0.0) if budget.offload and hardware.host_bandwidth else 0.0


def _fitted(
    planner: Evaluator,
    quickest: Solution,
    budget: Budget,
    rival: Solution | None,
    staging: Staging | None,
) -> Solution:
    limit, config, chosen = budget.limit, quickest.config, quickest
    if quickest.held <= limit:
        return quickest
    if not budget.recompute or _least_possible(quickest) <= limit:
        chosen = best([quickest, *fit_by_layouts(planner, config, limit)], limit)
    if not (budget.recompute or _host_bytes(quickest, budget)):
        return chosen
    tried, stored = [chosen], _stored(quickest)
    has_fallback = rival is not None and rival.held <= limit

    def leader() -> Solution:
        return best(tried, limit, lambda solution: solution.seconds)

    def least() -> float:
        return min(solution.usage.peak for solution in tried)

    # Chunks and micro-batches are sized by the room that an aim leaves. The first is the limit.
    aim = limit
    for number in range(1 + thresholds.AIMS):
        tried += _Fitter(planner, quickest, budget._replace(limit=aim), staging).solutions()
        if has_fallback:
            break
        if leader().held > max(aim, limit):
            smallest = min(tried, key=lambda solution: solution.held)
            tried += fit_by_layouts(planner, smallest.config, limit)
        is_missed, aim = number and least() > aim, aim or least()  # 0 asks for the smallest plan
        if least() <= limit or aim <= stored or is_missed:
            break
        aim = stored + (min(aim, least()) - stored) / thresholds.AIM_RATIO
    return leader()


def _stored(solution: Solution) -> float:
    """The arguments' bytes, if they were split over all devices."""
    graph = solution.graph
    return sum(x.nbytes for x in graph.program.inputs if not x.on_host) / graph.mesh.devices


def _least_possible(solution: Solution) -> float:
    """The same peak, if every value were split over all devices."""
    graph, values = solution.graph, dict.fromkeys(x.buffer.value for x in solution.usage.at_peak)

    def least(value: Value) -> float:
        manual = graph.mesh.ordered(graph.made_by[value].node.op.origin.manual)
        return value.nbytes * graph.mesh.ways(manual) / graph.mesh.devices

    return sum(least(x) for x in values if not x.on_host)


def _unreduced_gradients(solution: Solution) -> float:
    """The bytes in which micro-batches would add up the weights' gradients, to send them once."""
    graph, of_weights = solution.graph, exposed_shares(solution.graph, solution.machine)
    sums = {
        move.inputs[0].value: times / graph.mesh.ways(move.step.before.split_axes)
        for move, times in reversed(list(solution.schedule.moves()))
        if move.step.before.pending and move.inputs[0].value in of_weights
    }
    return sum(x.size * max(x.itemsize, 4) * share for x, share in sums.items())


def _growth(policies: Policies) -> float:
    """What a byte of residuals counts, with its margin."""
    return 1 + (thresholds.MARGIN if policies.are_unrolled else thresholds.STACK_MARGIN)


class _Attempt(NamedTuple):
    solution: Solution
    keeping: Keeping

    @property
    def repeated(self) -> float:
        """Seconds of matmuls and attention that each device runs a second time."""
        return self.keeping.seconds / self.solution.graph.mesh.devices

    def is_far_from(self, quickest: Solution) -> bool:
        """Whether more than recomputation slows it. Then keeping more is not always quicker."""
        return is_gain(
            quickest.seconds, self.solution.seconds - self.repeated, thresholds.ESTIMATE_ERROR
        )

    def may_gain(self, rival: Solution, least: float) -> bool:
        """The lower bound: more memory can save this plan only what it computes again."""
        return is_gain(self.solution.seconds - self.repeated, rival.seconds, least)


class _Fitter:
    """Transforms a plan's program so that it holds at most `limit` bytes."""

    def __init__(
        self, planner: Evaluator, quickest: Solution, budget: Budget, staging: Staging | None
    ) -> None:
        self.planner, self.quickest, self.budget, self.staging = planner, quickest, budget, staging
        self.limit, self.room = budget.limit, budget.limit - _stored(quickest)

    def solutions(self) -> Iterator[Solution]:
        """Recomputation alone, then with chunks, then with more micro-batches while that pays."""
        planner, config, limit = self.planner, self.quickest.config, self.limit

        planner.progress("choosing what to compute again")
        leader, chunks = self._recomputing(config, False, None), False
        yield leader.solution
        if self.room <= 0 or not self.budget.recompute:
            return

        def is_settled(least: float) -> bool:
            return leader.solution.held <= limit and not leader.may_gain(leader.solution, least)

        if not is_settled(0) and large_values(planner.transformed(config.for_speed), self.room):
            planner.progress("cutting large values into chunks")
            with contextlib.suppress(NoPipeline):  # it cannot run these chunks, and may do without
                yield (chunked := self._recomputing(config, True, leader)).solution
                if self._rank(chunked) < self._rank(leader):
                    leader, chunks = chunked, True
        count, config = 1, self._in_rows(config)
        for _ in range(thresholds.MICRO_BATCH_COUNTS):
            solution = leader.solution
            if solution.held <= limit and (
                self.staging  # a pipeline would fill and drain once for each of them
                or is_settled(thresholds.MICRO_BATCH_GAIN)
                or _unreduced_gradients(self.quickest) > self.room
            ):
                return
            arguments = solution.usage.arguments
            wanted = (solution.held - arguments) / max(limit - arguments, self.room / 2)
            batches = self._micro_batches(config, math.ceil(count * max(wanted, 2)))
            if batches is None or batches.tile.pieces == count:
                return
            count = batches.tile.pieces
            planner.progress(f"trying {count} micro-batches")
            try:
                stages = self.staging.propose(count) if self.staging else None
                tried = self._recomputing(
                    config._replace(microbatches=batches, stages=stages), chunks, leader
                )
            except NoPipeline:  # too few rows are left for its own micro-batches
                return
            yield tried.solution
            if self._rank(tried) < self._rank(leader):
                leader = tried
            elif solution.held <= limit:
                return

    def _rank(self, tried: _Attempt) -> tuple[float, float]:
        return max(tried.solution.held - self.limit, 0), tried.solution.seconds

    def _in_rows(self, config: Config) -> Config:
        """Micro-batches need a mixture of experts to sort each row of the batch by itself."""
        if self.staging or not (config.speedups and (shares := shares_of(config.speedups[-1]))):
            return config
        graph = self.planner.transformed(config.for_speed[:-1])
        fewest = max(map(shares_of, for_micro_batches(graph, self.limit)[:1]), default=1)
        experts = by_batch_rows(graph, graph.mesh.devices, max(shares, fewest))
        return config._replace(speedups=(*config.speedups[:-1], experts)) if experts else config

    def _micro_batches(self, config: Config, least: int) -> MicroBatches | None:
        speedups = config.for_speed
        for batches in MicroBatches.propose(self.planner.transformed(speedups), least):
            with contextlib.suppress(AutoparError):  # a pin does not divide the pieces
                self.planner.transformed((*speedups, batches))
                return batches
        return None

    def _chunks(self, config: Config) -> Chunks | None:
        config = config._replace(stages=None, owned_rows=None, state=None, regather=None)
        graph = self.planner.graph(config)
        batches = batch_loops(layer_scans(graph), graph) if self.staging else {}
        chunks = Chunks.propose(graph, self.room, list(batches.values()))
        with contextlib.suppress(AutoparError):  # a pin does not divide the pieces
            self.planner.graph(config._replace(chunks=chunks))
            return chunks
        return None

    def _recomputing(self, config: Config, chunks: bool, leader: _Attempt | None) -> _Attempt:
        """Finds a policy that fits, and spends the memory that is left.

        Layouts pay the same price for memory as residuals do, so that neither wastes it.
        """
        planner, limit, quickest = self.planner, self.limit, self.quickest
        host_bytes = _host_bytes(quickest, self.budget)
        residuals = Residuals(planner, config, self.budget.recompute, host_bytes)
        policies = residuals.policies
        config = config._replace(regather=Regather() if policies.are_unrolled else None)
        rate, price = _growth(policies) / quickest.graph.mesh.devices, policies.price
        if config.stages:
            table = config.stages.table(planner.transformed(config.before_residuals))
            rate *= table.held / table.microbatches
        tried: dict[Keeping, _Attempt] = {}

        def attempt(budget: float) -> _Attempt:
            keeping = residuals.within(budget)
            own = keeping.into(config)._replace(memory_price=price)
            solution = planner.evaluate(own._replace(chunks=self._chunks(own) if chunks else None))
            if residuals.adjusts_to(keeping, solution, quickest.usage.on_host):
                return attempt(budget)
            tried[keeping] = _Attempt(solution, keeping)
            return tried[keeping]

        def spare(tried: _Attempt) -> float:
            """After a miss it aims as far below the limit, since a second miss costs a try."""
            room = limit - tried.solution.held
            return tried.keeping.kept_bytes + min(room, 2 * room) / rate

        # A guess from an earlier plan's peak saves starting from the policy that keeps the least.
        found, ceiling = attempt(self._guess(config, policies, leader) / rate), math.inf
        if leader and leader.solution.held <= limit and not found.may_gain(leader.solution, 0):
            return found
        if found.solution.held > limit and found.keeping != residuals.within(0):
            ceiling, found = found.keeping.kept_bytes - 1, attempt(spare(found))
        if found.solution.held > limit >= found.solution.usage.peak:  # short of its margin alone
            ceiling, found = found.keeping.kept_bytes - 1, attempt(spare(found))
        if found.solution.held > limit or found.is_far_from(self.quickest):
            guessed, found = found, attempt(0)
            if found.solution.held > limit:
                price, ceiling = price * thresholds.HIGH_PRICE, math.inf
                tried.clear()
                found = attempt(0)
            if guessed.solution.held <= limit:
                found = min(guessed, found, key=self._rank)
        for _ in range(thresholds.POLICIES if found.solution.held <= limit else 0):
            if residuals.within(budget := min(spare(found), ceiling)) in tried:
                break
            more = attempt(budget)
            if more.solution.held > limit:
                added = max(more.keeping.kept_bytes - found.keeping.kept_bytes, 1)
                rate = (more.solution.held - found.solution.held) / added
                ceiling = more.keeping.kept_bytes - 1
            elif more.solution.seconds <= found.solution.seconds:
                found = more
        return found

    def _guess(self, config: Config, policies: Policies, leader: _Attempt | None) -> float:
        """The bytes that each device has for residuals and their margin. 0 if that is not known."""
        if config.microbatches or config.stages:
            return 0.0
        plan, growth = (leader.solution if leader else self.quickest), _growth(policies)
        if leader:  # the same with chunks
            large = set(large_values(plan.graph, self.room))
            freed = sum(x.bytes for x in plan.usage.at_peak if x.buffer.value in large)
            freed += leader.keeping.kept_bytes // plan.graph.mesh.devices
        elif plan.config.remat:
            freed = plan.usage.stacks
        else:
            freed = sum(
                x.bytes
                for x in plan.usage.at_peak
                if x.buffer.value in policies.values or (config.regather and x.kind == GATHERED)
            )
        return self.limit - plan.held + growth * freed
