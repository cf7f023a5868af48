"""Chooses what to keep: matmuls by the time that each byte saves, and the rest by a minimum cut."""

from __future__ import annotations

import functools
import math
from collections import Counter
from collections.abc import Hashable, Iterator, Mapping
from typing import NamedTuple, cast

import numpy as np
from scipy import sparse
from scipy.sparse import csgraph

from autopar import thresholds
from autopar.analysis.structure import structure
from autopar.cost.machine import Machine
from autopar.cost.prices import stack_seconds, whole_seconds
from autopar.ir.numbering import numbered_ops, numbers_of
from autopar.ir.program import Op, Program, Value
from autopar.spmd.graph import Graph
from autopar.transforms.remat.segments import Layer, find_layers
from autopar.transforms.remat.split import SplitLayers

_UNCUTTABLE = 2**30  # SciPy's capacities have 32 bits


class Policy(NamedTuple):
    """Bytes and seconds are those of the whole program, as if on one device."""

    recomputed: tuple[int, ...]  # the numbers of ops
    kept_bytes: int
    seconds: float


class _Cut(NamedTuple):
    recomputed: tuple[int, ...]  # positions in the layer
    kept_bytes: int


class _Refused(NamedTuple):
    layer: Layer
    room: float  # as a share of what it needs
    seconds: float  # of the policy until then
    saves: float

    def seconds_with(self, share: float) -> float:
        return self.seconds - share * self.saves


class Policies:
    """From keeping the least to keeping every costly result."""

    def __init__(self, graph: Graph, machine: Machine) -> None:
        self._seconds, self._machine = op_seconds(graph, machine), machine
        in_use = ((op, node.traits.in_use) for op, node in graph.node_of.items())
        self._sparse = {op for op, shares in in_use if shares and shares(op)[-1] < 1}
        self._numbers = numbers_of(numbered_ops(graph.program))
        self.within = functools.cache(self._within)
        self._cuts: dict[Hashable, _Cut] = {}
        self._forms: dict[Layer, int] = {}
        forms: dict[Hashable, int] = {}
        savings = {}
        for layer in find_layers(graph):
            self._forms[layer] = forms.setdefault(_form(layer), len(forms))
            savings[layer] = _residual_bytes(layer) - self._cut(layer, frozenset()).kept_bytes
        saved = sum(saving for saving in savings.values() if saving > 0)
        by_form: Counter[int] = Counter()
        for layer, saving in savings.items():
            by_form[self._forms[layer]] += saving
        self.layers = [
            x for x in savings if by_form[self._forms[x]] > thresholds.LEAST_REMAT_SAVING * saved
        ]
        # In a tie the later layers keep more, since theirs is freed first.
        offers = [
            (self._worth(layer, at), layer, at)
            for layer in reversed(self.layers)
            for at in self._costly(layer)
        ]
        self._offers = sorted(offers, key=lambda offer: (-offer[0], offer[2]))

    @functools.cached_property
    def values(self) -> set[Value]:
        """All whose memory a policy decides on."""
        stacks = (x for layer in self.layers if layer.scans for x in layer.scans.stacks)
        made = (y for layer in self.layers for op in layer.ops for y in op.results)
        return {*stacks, *made}.difference(*(layer.free for layer in self.layers))

    @property
    def are_unrolled(self) -> bool:
        return sum(layer.scans is None for layer in self.layers) > len(self.layers) / 2 > 1

    @property
    def price(self) -> float:
        """The seconds that one more byte of memory would typically save."""
        rates = [rate for rate, _, _ in self._offers if 0 < rate < math.inf]
        return float(np.median(rates)) if rates else 0.0

    @property
    def as_written(self) -> Policy:
        return Policy((), sum(map(_residual_bytes, self.layers)), 0.0)

    def for_time(self, gathers_again: bool) -> Policy:
        """A scan writes each residual to a stack and reads it back, which takes longer than to
        compute an elementwise op again within the kernel that reads it.

        Unless it `gathers_again`, what follows from the weights alone is kept.
        """

        def worth_stacking(layer: Layer) -> Iterator[int]:
            """A stack also takes the rows that an op has room for, and does not use."""
            for at in self._costly(layer):
                op = layer.ops[at]
                size = sum(y.nbytes for y in op.results)
                if op not in self._sparse or self._seconds[op] > stack_seconds(size, self._machine):
                    yield at

        return self._policy(
            {
                layer: frozenset(
                    (*worth_stacking(layer), *(() if gathers_again else _casts(layer)))
                )
                for layer in self.layers
                if layer.scans
            }
        )

    def split(self, budget: float) -> SplitLayers | None:
        """The last layers of a scan, if they have room for a result that not all have room for."""
        _, refused = self._filled(budget)
        if not refused or not (scans := refused.layer.scans):
            return None
        layer = refused.layer
        last = math.floor(layer.copies * refused.room)
        gain = self.within(budget).seconds - refused.seconds_with(last / layer.copies)
        forward = layer.runs * sum(self._seconds.get(op, 0.0) for op in layer.ops)
        is_worth = last and gain > thresholds.SPLIT_GAIN * forward
        return SplitLayers(self._numbers[scans.forward.op], last) if is_worth else None

    def _within(self, budget: float) -> Policy:
        """The quickest that keeps at most so many bytes, or else the one that keeps the least."""
        return self._policy(self._filled(budget)[0])

    def _filled(self, budget: float) -> tuple[dict[Layer, frozenset[int]], _Refused | None]:
        """The ops that each layer keeps, and the best offer that there was no room for."""
        kept, refused = dict.fromkeys(self.layers, frozenset[int]()), None
        total = sum(self._cut(layer, ops).kept_bytes for layer, ops in kept.items())
        for _, layer, at in self._offers:
            before, after = (self._cut(layer, ops) for ops in (kept[layer], kept[layer] | {at}))
            more, room = after.kept_bytes - before.kept_bytes, max(budget - total, 0)
            if more <= room:
                kept[layer], total = kept[layer] | {at}, total + more
            elif not refused:
                saved = self._time(layer, before) - self._time(layer, after)
                refused = _Refused(layer, room / more, self._policy(kept).seconds, saved)
        return kept, refused

    def _policy(self, kept: Mapping[Layer, frozenset[int]]) -> Policy:
        cuts = {layer: self._cut(layer, ops) for layer, ops in kept.items()}
        total = sum(cut.kept_bytes for cut in cuts.values())
        ops = (layer.ops[at] for layer, cut in cuts.items() for at in cut.recomputed)
        numbers = (self._numbers[op] for op in ops if op in self._numbers)
        seconds = sum(self._time(layer, cut) for layer, cut in cuts.items())
        return Policy(tuple(sorted(numbers)), total, seconds)

    def _costly(self, layer: Layer) -> list[int]:
        return [
            at
            for at in self._cut(layer, frozenset()).recomputed
            if self._seconds.get(layer.ops[at])
        ]

    def _time(self, layer: Layer, cut: _Cut) -> float:
        return layer.runs * sum(self._seconds.get(layer.ops[at], 0) for at in cut.recomputed)

    def _worth(self, layer: Layer, at: int) -> float:
        """Seconds for each byte of one op's own results, rounded so that like ops tie."""
        op = layer.ops[at]
        size = layer.copies * sum(value.nbytes for value in op.results)
        return float(f"{layer.runs * self._seconds[op] / max(size, 1):.2g}")

    def _cut(self, layer: Layer, kept: frozenset[int]) -> _Cut:
        key = (self._forms[layer], kept)
        if key not in self._cuts:
            self._cuts[key] = _minimum_cut(layer, kept)
        return self._cuts[key]


def policies_of(graph: Graph, machine: Machine) -> Policies:
    """Kept with the graph, since its minimum cuts serve every budget."""
    if (Policies, machine.hardware) not in graph.analyses:
        graph.analyses[Policies, machine.hardware] = Policies(graph, machine)
    return cast(Policies, graph.analyses[Policies, machine.hardware])


def op_seconds(graph: Graph, machine: Machine) -> dict[Op, float]:
    """The time on one device of each op that needs a kernel of its own or draws random bits, and
    of each op that has some in its regions."""
    seconds, by_kind = {}, dict[int, float]()
    for op, node in graph.node_of.items():
        if node.traits.scratch or not node.traits.fuses:
            if node.kind not in by_kind:
                by_kind[node.kind] = whole_seconds(node, machine)
            seconds[op] = by_kind[node.kind]
    around = (op for op in graph.program.walk() if op.regions)
    return seconds | {op: sum(seconds.get(x, 0.0) for x in op.walk()) for op in around}


def _residual_bytes(layer: Layer) -> int:
    return layer.copies * sum(x.nbytes for x in layer.residuals if x not in layer.free)


def _casts(layer: Layer) -> Iterator[int]:
    """The ops of a scan's body that work on its weights alone."""
    assert layer.scans
    weights = set(layer.scans.forward.inputs.xs)
    for at, op in enumerate(layer.ops):
        if (arrays := [x for x in op.operands if x.ndim]) and weights.issuperset(arrays):
            weights.update(op.results)
            yield at


def _form(layer: Layer) -> Hashable:
    """Equal for layers that have the same cuts."""
    block = Program([], layer.ops, layer.residuals)
    return structure(
        block, layer.fixed.__contains__, lambda x: (x.nbytes, x in layer.free)
    ), layer.copies


def _minimum_cut(layer: Layer, kept: frozenset[int]) -> _Cut:
    """The source's side stays in the forward pass. A value is kept if the cut passes through it.

    An op on the sink's side is computed again, so it needs its operands on that side too.
    """
    source, sink = len(layer.ops), len(layer.ops) + 1
    maker = {value: at for at, op in enumerate(layer.ops) for value in op.results}
    values = dict.fromkeys(
        [*maker, *(x for op in layer.ops for x in op.operands), *layer.residuals]
    )
    node = {value: number for number, value in enumerate(values, sink + 1)}
    unit = max(2 * sum(value.nbytes + 1 for value in values) / _UNCUTTABLE, 1e-3)
    edges = {(node[value], sink): _UNCUTTABLE for value in layer.residuals}
    for at, op in enumerate(layer.ops):
        work = math.ceil(thresholds.REMAT_WORK * sum(value.nbytes for value in op.results) / unit)
        edges[source, at] = _UNCUTTABLE if at in kept or op in layer.fixed else work
        edges |= {(node[value], at): _UNCUTTABLE for value in op.operands}
    for value in values:
        if value not in layer.free:
            edges[maker.get(value, source), node[value]] = int(value.nbytes / unit)
    count = sink + 1 + len(node)
    tails, heads = np.array([*edges], np.int32).T
    capacity = sparse.csr_array(
        (np.array([*edges.values()], np.int32), (tails, heads)), (count, count)
    )
    spare = (capacity - csgraph.maximum_flow(capacity, source, sink).flow) > 0
    late = set(csgraph.breadth_first_order(spare.T, sink, return_predecessors=False).tolist())
    held = (
        x for x in values if node[x] in late and maker.get(x) not in late and x not in layer.free
    )
    recomputed = tuple(at for at in range(len(layer.ops)) if at in late)
    return _Cut(recomputed, layer.copies * sum(value.nbytes for value in held))
