"""Proposes a pipeline's micro-batches and repeats, by an estimate of its time."""

from __future__ import annotations

import dataclasses
import math
from collections.abc import Callable, Iterator

from autopar import thresholds
from autopar.analysis.layers import flops_of_ops, layer_scans
from autopar.cost.priced import Priced
from autopar.sizes import divisors
from autopar.spmd.graph import Graph
from autopar.transforms.pipeline import Pipeline, Stages
from autopar.transforms.pipeline.batches import NoPipeline, batch_loops, refusal
from autopar.transforms.pipeline.estimate import StageTimes
from autopar.transforms.pipeline.rewrite import check
from autopar.transforms.pipeline.rolling import Roll
from autopar.transforms.pipeline.schedule import SCHEDULES, PipelineSchedule
from autopar.transforms.tiling.cuts import Cut


def needs_rolling(graph: Graph, rolled: Callable[[], Graph] | None = None) -> bool:
    """Whether the layers must be rolled into a scan first. Raises NoPipeline if there are none."""
    work, scans = flops_of_ops(graph), layer_scans(graph)
    # A scan with little of the work may be a part of one unrolled layer, such as its attention.
    has_most = 2 * sum(work[x.op] for x in scans) >= sum(map(work.__getitem__, graph.program.ops))
    if has_most and sum(scan.op.origin.is_forward for scan in scans) == 1:
        return False
    try:
        if layer_scans(rolled() if rolled else Roll().apply(graph)):
            return True
        raise NoPipeline("The step cannot be pipelined: no repeated layer reads the one before it.")
    except NoPipeline:
        if not scans:
            raise
    return False


class Layers:
    """The repeated layers of a plan that has no pipeline yet. `graph` has them in scans."""

    def __init__(self, plan: Priced, graph: Graph) -> None:
        self.plan, self.graph, self.scans = plan, graph, layer_scans(graph)
        self.loops = batch_loops(self.scans, graph)
        self.batch = math.gcd(*(loop.size for loop in self.loops.values()))

    def most_microbatches(self, axis: str) -> int:
        """With more, a pin could not split a micro-batch as it asks."""
        most = self.batch
        for scan, loop in self.loops.items():
            for op in scan.body.walk():
                if (pin := op.result_pin) and isinstance(cut := loop.made.get(op.results[0]), Cut):
                    ways = self.graph.mesh.ways(
                        tuple(a for a in pin.layout.dims[cut.dim] if a != axis)
                    )
                    most = math.gcd(most, op.results[0].shape[cut.dim] // ways)
        return most

    def suits(self, axis: str) -> bool:
        """Whether the layers can take the axis with no pin of the user's set aside."""
        ops = [op for scan in self.scans for op in scan.body.walk()]
        pins = (op.result_pin.layout.split_axes for op in ops if op.result_pin)
        branches = any(self.graph.rules.rule_for(op).traits.alternatives for op in ops)
        return bool(ops) and not branches and all(axis not in axes for axes in pins)

    def stagings(self, wanted: Pipeline, shares: int = 0) -> Iterator[Staging]:
        """A micro-batch keeps the rows that the other axes split in the plan. If that is clearly
        quicker, it also has as few as the pins allow.

        With experts in so many `shares`, it has a row for each device, which multiplies the rows of
        one block at a time anyway.
        """
        mesh = self.graph.mesh
        times = StageTimes(self.plan, self.graph, self.loops, wanted.axis, shares)
        most = self.most_microbatches(wanted.axis)
        count = math.gcd(most, self.batch // math.gcd(self.batch, mesh.ways(times.batch_axes)))
        count = count if count > 1 else most
        yield (coarse := Staging(self, wanted, times, count, count if shares else 2))
        if shares:
            return
        fine = Staging(self, wanted, times, most)
        if fine.seconds < (1 - thresholds.OVERLAP_GAIN) * coarse.seconds:
            yield fine


class Staging:
    """One axis as the stages, with a count of micro-batches in a range."""

    def __init__(
        self, layers: Layers, wanted: Pipeline, times: StageTimes, most: int, least: int = 2
    ) -> None:
        self.layers, self.wanted, self.times = layers, wanted, times
        self._most, self._least = most, least
        self.seconds = times.seconds(self._quickest(1))  # of the layers, by estimate

    def propose(self, rounds: int = 1) -> Stages:
        """For a batch that comes in so many rounds of gradient accumulation."""
        table = self._quickest(rounds)
        return Stages(
            table.axis, table.microbatches, table.repeats, self.wanted.schedule or "gpipe"
        )

    def alternating(self) -> Staging | None:
        """The same under 1F1B, if that is left open and holds fewer residuals."""
        wanted = dataclasses.replace(self.wanted, schedule="1f1b")
        other = Staging(self.layers, wanted, self.times, self._most, self._least)
        table = other._quickest(1)
        return other if not self.wanted.schedule and table.held < table.microbatches else None

    def _quickest(self, rounds: int) -> PipelineSchedule:
        wanted, layers = self.wanted, self.layers
        stages, length = layers.graph.mesh[wanted.axis], layers.scans[0].length
        most = self._most // math.gcd(self._most, rounds)
        counts = [count for count in divisors(most)[1:] if count >= min(self._least, most)]
        counts = [wanted.microbatches] if wanted.microbatches else counts
        if not counts:
            reason = f"a batch of {layers.batch} is too small to cut, split as it is pinned"
            raise refusal(layers.scans[0], f"{reason}. Use a larger batch")
        repeats = [wanted.repeats] if wanted.repeats else range(1, max(length // stages, 1) + 1)
        kind = SCHEDULES[wanted.schedule or "gpipe"]
        tables = [kind(wanted.axis, stages, m, r, length) for m in counts for r in repeats]
        check(tables[0], layers.loops)
        return min(tables, key=lambda table: self.times.seconds(table, rounds))
