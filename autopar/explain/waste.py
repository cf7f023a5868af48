"""The time that a plan wastes and a user can win back, as far as the plan itself shows it."""

from __future__ import annotations

from collections import defaultdict
from collections.abc import Iterator, Sequence
from dataclasses import dataclass
from typing import NamedTuple

from autopar.analysis.dimensions import ends_of
from autopar.cost.forecast import Totals, communication
from autopar.cost.machine import Machine
from autopar.cost.prices import fused_seconds, kernel_use, local_flops
from autopar.explain import diagnosis, timing
from autopar.explain.attention import NO_QUICKER, TURNED_OFF, SlowAttention
from autopar.explain.diagnosis import ADVICE, Cause, describe
from autopar.explain.paths import AxisTrace
from autopar.explain.storage import undivided
from autopar.explain.strategy import DATA, FSDP, REPLICATED, SPLIT, ZERO, Strategy
from autopar.explain.timing import Timing
from autopar.ir.program import Value
from autopar.ir.source import short
from autopar.schedule.ir import Move, moves_of
from autopar.sizes import format_bytes
from autopar.spmd.graph import Node
from autopar.traversal import reachable

LEAST_SHARE = 0.03  # of the step, for a cost to be worth a reader's time
LEAST_STEP = 1e-4  # seconds, below which latencies decide and nobody minds
_LIGHT_SHARE = 0.25  # for repeated ops that are no matmuls, which are often cheaper than to send
_LEAST_BUBBLE = 0.2
_WORTH_A_MESH = 0.2  # of the peak
_FOR_A_GROUPED_KERNEL = (
    "The quick kernel takes bfloat16 and widths that 64 divides, and needs autopar[cuda]."
)
_FOR_A_FUSED_KERNEL = "Give it what a fused kernel takes."
_KINDS = {"missing rule": "fallback", "whole dimension": "repeated work"}


@dataclass(frozen=True)
class Finding:
    """`seconds` is the forecast gain of the `fix`, for one step."""

    kind: str
    text: str
    fix: str
    seconds: float
    source: str = ""


class _Culprit(NamedTuple):
    kind: diagnosis.CauseKind
    name: str
    source: str


class Waste:
    def __init__(self, strategy: Strategy, times: Timing, machine: Machine, totals: Totals) -> None:
        self.strategy, self.times, self.machine, self.step = (
            strategy,
            times,
            machine,
            totals.seconds,
        )
        # The share of a collective's time that the step waits for, on average.
        self._exposed = (self.step - totals.compute_seconds) / (totals.communication_seconds or 1)
        self.schedule = strategy.schedule

    def findings(self, peak_bytes: int, slow: Sequence[SlowAttention]) -> list[Finding]:
        """A fallback counts whatever it costs here, since it grows with the mesh."""
        blamed: set[tuple[Node, str]] = set()
        found = [*self._forced(blamed), *self._repeated(blamed), *self._idle(), *self._kernels()]
        found += map(_written_out, slow)
        found = [x for x in found if x.kind == "fallback" or x.seconds >= LEAST_SHARE * self.step]
        stored = undivided(self.schedule)
        if stored and stored.spare_bytes >= _WORTH_A_MESH * peak_bytes:
            fix = f"The mesh {stored.mesh} could hold {format_bytes(stored.spare_bytes)} less."
            found.append(Finding("size", str(stored), fix, 0.0))
        return found

    def _forced(self, blamed: set[tuple[Node, str]]) -> Iterator[Finding]:
        """Gathers that an op or a pin forces, with the work that then runs whole around it."""
        schedule, graph = self.schedule, self.schedule.graph
        causes: dict[_Culprit, list[tuple[Cause, str]]] = defaultdict(list)
        sent: dict[_Culprit, dict[int, float]] = defaultdict(dict)
        traces = {axis: AxisTrace(schedule, axis) for axis in schedule.mesh.axes}
        for instruction, times in schedule.walk():
            for move in moves_of(instruction):
                for axis in diagnosis.lost_axes(schedule, move):
                    cause = traces[axis].why_left(move)
                    if self._is_forced(cause, move, axis):
                        causes[key := _culprit(cause)].append((cause, axis))
                        each = communication(move, schedule, self.machine)
                        sent[key][id(move)] = times * sum(x.seconds for x in each)
        for node in (node for node in graph.nodes if node.is_fallback):
            cause = Cause("missing rule", node, f"{describe(node)} has no rule, so it runs whole")
            causes[_culprit(cause)] += ((cause, axis) for axis in schedule.mesh.axes)
        for culprit, pairs in causes.items():
            seconds = sum(sent[culprit].values()) * self._exposed + self._whole_around(
                pairs, blamed
            )
            axes = " and ".join(map(repr, schedule.mesh.wholes(sorted({a for _, a in pairs}))))
            what = pairs[0][0].text.removeprefix(f"{culprit.kind}: ")
            if culprit.kind != "missing rule":
                what += f", which undoes the split over {axes}"
            kind = _KINDS.get(culprit.kind, culprit.kind)
            yield Finding(kind, what, ADVICE[culprit.kind], min(seconds, self.step), culprit.source)

    def _is_forced(self, cause: Cause, move: Move, axis: str) -> bool:
        """Gathering is what FSDP, ZeRO and tensor parallelism are made of, pinned or not."""
        if cause.kind in ("conflict", "cost"):
            return False
        value, anatomy = move.inputs[0].value, self.strategy.anatomy
        if cause.kind == "missing rule":
            return True
        if anatomy.matmuls and (anatomy.is_weight(value) or anatomy.is_gradient(value)):
            return False
        uses = set(self.strategy.uses[axis])
        return cause.kind != "pin" or bool(uses & {DATA, ZERO, FSDP, SPLIT, REPLICATED})

    def _whole_around(
        self, culprits: Sequence[tuple[Cause, str]], blamed: set[tuple[Node, str]]
    ) -> float:
        graph, mesh = self.schedule.graph, self.schedule.mesh
        own: dict[Node, list[str]] = defaultdict(list)

        def blame(pair: tuple[Node, str]) -> Iterator[tuple[Node, str]]:
            node, axis = pair
            if pair not in blamed and axis in self.times.idle_axes(node):
                blamed.add(pair)
                own[node].append(axis)
                data = filter(self._is_data, (*node.op.operands, *node.op.results))
                yield from ((end.node, axis) for x in data for end in ends_of(graph, x))

        list(reachable(((cause.node, axis) for cause, axis in culprits), blame))
        seconds = self.times.seconds
        return sum(seconds.get(n, 0.0) * (1 - 1 / mesh.ways(tuple(a))) for n, a in own.items())

    def _is_data(self, value: Value) -> bool:
        anatomy = self.strategy.anatomy
        return bool(value.ndim) and not (anatomy.is_weight(value) or anatomy.is_gradient(value))

    def _repeated(self, blamed: set[tuple[Node, str]]) -> Iterator[Finding]:
        mesh = self.schedule.mesh
        groups: dict[tuple[tuple[str, ...], bool], dict[Node, float]] = defaultdict(dict)
        repeats = {
            node: (idle, seconds * (1 - 1 / mesh.ways(idle)))
            for node, seconds in self.times.seconds.items()
            if (idle := tuple(a for a in self.times.idle_axes(node) if (node, a) not in blamed))
        }
        light = sum(wasted for node, (_, wasted) in repeats.items() if not node.signature.flops)
        counts_light = self.step >= LEAST_STEP and light >= _LIGHT_SHARE * self.step
        for node, (idle, wasted) in repeats.items():
            if node.signature.flops or (counts_light and node.op.results):
                is_size = node.signature.factors and self._undivided(node, idle) is not None
                groups[idle, bool(is_size)][node] = wasted
        for (idle, is_size), nodes in groups.items():
            worst, axes = max(nodes, key=nodes.__getitem__), " and ".join(map(repr, idle))
            text = f"all {mesh.ways(idle)} devices along {axes} repeat {describe(worst)}"
            text += " and others" * (len({node.op.origin.source for node in nodes}) > 1)
            fix = f"Pin the batch or the weights on {axes}, or leave them to strategy='auto'."
            if cause := self._why_repeated(worst, idle[0]):
                text, fix = f"{text}: {cause.text}", ADVICE[cause.kind]
            elif is_size:
                text += f", as {mesh.ways(idle)} does not divide {self._undivided(worst, idle)}"
            is_size = is_size and not cause
            kind, fix = ("size", ADVICE["size"]) if is_size else ("repeated work", fix)
            yield Finding(kind, text, fix, sum(nodes.values()), worst.op.origin.source)

    def _why_repeated(self, node: Node, axis: str) -> Cause | None:
        """What keeps the axis off an op that is no matmul, if anything does."""
        if node.signature.flops:
            return None
        if cause := diagnosis.blocker(node, axis):
            return cause
        if not node.signature.factors:
            return Cause("whole dimension", node, "it has no dimension that can be split")
        return None

    def _undivided(self, node: Node, idle: tuple[str, ...]) -> int | None:
        """The op's largest size, if the idle axes divide none of its result's."""
        layout, result = self.schedule.placements[node.index].results[0], node.op.results[0]
        sizes, ways = (
            layout.local_shape(result.shape, self.schedule.mesh),
            self.schedule.mesh.ways(idle),
        )
        return None if any(size % ways == 0 for size in sizes) else max(sizes, default=None)

    def _idle(self) -> Iterator[Finding]:
        parts = {node: self.times.parts_of(node) for node in self.times.seconds}
        padded = {node: own[timing.PADDING] for node, own in parts.items()}
        if total := sum(padded.values()):
            worst = max(padded, key=padded.__getitem__)
            text = f"{describe(worst)} works on padding, as the mesh does not divide its sizes"
            fix = "Choose sizes, or a count of layers, that the mesh's axes divide."
            yield Finding("size", text, fix, total, worst.op.origin.source)
        if (table := self.strategy.table) and table.bubble > _LEAST_BUBBLE:
            text = f"each stage idles for {table.bubble:.0%} of its ticks"
            doubled = table._replace(microbatches=2 * table.microbatches)
            seconds = sum(own[timing.BUBBLE] for own in parts.values()) / table.bubble
            gain = seconds * (1 - doubled.ticks / 2 / table.ticks)
            yield Finding("bubble", text, "Use twice the micro-batches, or fewer stages.", gain)

    def _kernels(self) -> Iterator[Finding]:
        """Attention and grouped matmuls that miss the platform's fused kernels."""
        gains: dict[tuple[str, str, bool], float] = defaultdict(float)
        for node, seconds in self.times.seconds.items():
            placement, attends = self.schedule.placements[node.index], node.traits.attends
            if node.traits.kernel and (use := kernel_use(node, placement, self.machine)).reason:
                flops = local_flops(node, placement, self.machine.mesh)
                fused = node.iterations * fused_seconds(node.op, flops, self.machine, attends)
                gains[node.op.origin.source, str(use), attends] += seconds - fused
        for (source, kernel, attends), gain in gains.items():
            kind = "attention" if attends else "grouped matmul"
            fix = _FOR_A_FUSED_KERNEL if attends else _FOR_A_GROUPED_KERNEL
            yield Finding(kind, f"the {kind} at {short(source)} runs {kernel}", fix, gain, source)


def _written_out(row: SlowAttention) -> Finding:
    text = f"the attention at {short(row.source)} stays as written: {row.reason}"
    fix = "If the model can do without that, it gets a flash kernel."
    if row.reason.startswith((TURNED_OFF, NO_QUICKER)):
        fix = "Drop flash=False." if row.reason == TURNED_OFF else _FOR_A_FUSED_KERNEL
    return Finding("attention", text, fix, row.seconds - row.flash_seconds, row.source)


def _culprit(cause: Cause) -> _Culprit:
    op = cause.node.op
    return _Culprit(cause.kind, str(op.name), op.origin.source)
