"""Finds layers that were unrolled: runs of ops that repeat, forwards and backwards."""

from __future__ import annotations

from collections import Counter
from collections.abc import Mapping, Sequence
from typing import NamedTuple

import numpy as np

from autopar.analysis.layers import live_bytes
from autopar.analysis.structure import labelled, structure
from autopar.ir.program import Op, Value

Layers = list[list[Op]]  # in the order in which they run, each with the same kinds of op


class _Repetition(NamedTuple):
    """Ops of which each is like the one a period later."""

    ops: list[Op]
    period: int

    def layers(self, start: int) -> Layers:
        starts = range(start, len(self.ops) - self.period + 1, self.period)
        return [self.ops[at : at + self.period] for at in starts]

    def narrowest(self) -> Layers:
        """As many layers as there are, cut where the least is passed on."""
        passed, slack = self.passed_on(), len(self.ops) % self.period
        return self.layers(min(range(slack + 1), key=lambda start: (passed[start], -start)))

    def passed_on(self) -> np.ndarray:
        """For each start, the bytes that a layer then hands to the next."""
        alive = np.append(0, live_bytes(self.ops))
        return np.array([alive[start :: self.period].max() for start in range(self.period)])


def unrolled_layers(ops: Sequence[Op], flops: Mapping[Op, float]) -> tuple[Layers, Layers]:
    """Those with the most work, and the same layers in the backward pass if it has them.

    A layer that differs is left out, as is the first if its input needs no gradient. Under a
    gradient from outside, the ops are only one of the passes.
    """
    late = [at for at, op in enumerate(ops) if not op.origin.is_forward]
    first, last = (late[0], late[-1]) if late else (len(ops), 0)
    earlier, later = ops[:first], ops[first : last + 1]
    if not any(map(flops.get, earlier)):
        return [], run.narrowest() if (run := _longest_run(later, flops)) else []
    if not (run := _longest_run(earlier, flops)):
        return [], []
    forward = run.narrowest()
    if (run := _longest_run(later, flops)) and len((paired := _paired(forward, run))[0]) > 1:
        return paired
    inner = {y for layer in forward[:-1] for op in layer for y in op.results}
    is_differentiated = any(x in inner for op in later for x in op.operands)
    return [] if is_differentiated else forward, []


def _paired(forward: Layers, run: _Repetition) -> tuple[Layers, Layers]:
    """Cuts the backward run so that each part reads one forward layer only, and keeps the layers
    that both passes have."""
    known: dict[Value, set[int]] = {}  # the layers that make or read each value
    for number, layer in enumerate(forward):
        for op in layer:
            for value in (*op.operands, *op.results):
                known.setdefault(value, set()).add(number)
    reads = {op: [known[x] for x in op.operands if x in known] for op in run.ops}
    options = []
    for start, passed in enumerate(run.passed_on()):
        layers = run.layers(start)
        middle = (len(layers) - 1) // 2
        owners = [numbers for op in layers[middle] for numbers in reads[op]]
        for number in set.intersection(*owners) if owners else ():
            top = number + middle  # the forward layer of the first backward one
            kept = range(max(top - len(layers) + 1, 0), min(top + 1, len(forward)))
            both = [forward[at] for at in kept], [layers[top - at] for at in reversed(kept)]
            options.append(((len(kept), -passed), both))
    return max(options, key=lambda option: option[0])[1] if options else ([], [])


def _longest_run(ops: Sequence[Op], flops: Mapping[Op, float]) -> _Repetition | None:
    """The matmuls give the period. An op that too few layers have, such as a table that they all
    share or a layer's own number, is no part of any."""
    forms = ((op.kind(), op.origin.source, *map(structure, op.regions)) for op in ops)
    label = dict(zip(ops, labelled(forms), strict=True))
    heavy = [op for op in ops if flops.get(op)]
    if not (found := _period([label[op] for op in heavy], [flops[op] for op in heavy])):
        return None
    start, period, count = found
    seen, shared = Counter(label.values()), _shared(ops, label, set(heavy), period + (count > 2))
    common = [op for op in ops if seen[label[op]] >= max(count - 2, 2) and op not in shared]
    middle = start + (count - 1) // 2 * period
    low = high = common.index(heavy[middle])
    period = common.index(heavy[middle + period]) - low
    while low and label[common[low - 1]] == label[common[low - 1 + period]]:
        low -= 1
    while high + period < len(common) and label[common[high]] == label[common[high + period]]:
        high += 1
    return _Repetition(common[low : high + period], period) if high - low >= period else None


def _shared(ops: Sequence[Op], label: Mapping[Op, int], heavy: set[Op], apart: int) -> set[Op]:
    """The ops that like ops so many matmuls apart both read, and those that only feed them."""
    passed = dict(zip(ops, np.cumsum([op in heavy for op in ops]).tolist(), strict=True))
    readers: dict[Op | None, list[Op]] = {}
    found: set[Op] = set()
    for op in reversed(ops):
        last: dict[int, int] = {}
        own = readers.get(op, [])
        spans = (last.setdefault(label[x], passed[x]) - passed[x] for x in own)
        if op not in heavy and own and (max(spans) >= apart or found.issuperset(own)):
            found.add(op)
        for x in op.operands:
            readers.setdefault(x.producer, []).append(op)
    return found


def _period(labels: Sequence[int], weights: Sequence[float]) -> tuple[int, int, int] | None:
    """The start, the period and the count of the repetition that covers the most weight."""
    row, before = np.array(labels), np.cumsum([0.0, *weights])
    best, most = None, 0.0
    for period in range(1, len(labels) // 2 + 1):
        edges = np.flatnonzero(np.diff(row[period:] == row[:-period], prepend=0, append=0))
        for start, end in edges.reshape(-1, 2)[edges[1::2] - edges[::2] >= period].tolist():
            count = (end - start) // period + 1
            if (covered := before[start + count * period] - before[start]) > most * (1 + 1e-9):
                best, most = (start, period, count), covered
    return best
