"""What one device holds over a step, by the liveness of a schedule's buffers."""

from __future__ import annotations

from collections import Counter
from collections.abc import Iterator, Sequence
from typing import NamedTuple

import numpy as np

from autopar.planning.costs import local_bytes
from autopar.planning.schedule import Block, Buffer, Move, Run, Schedule

Instruction = Move | Run


class Held(NamedTuple):
    buffer: Buffer
    bytes: int
    kind: str  # arguments, results, activations, gradients, or gathered copies
    last_use: Instruction | None
    maker: Instruction | None


class Usage(NamedTuple):
    peak: int
    at_peak: list[Held]
    timeline: list[tuple[Instruction, int]]

    def by_kind(self) -> dict[str, int]:
        totals: Counter[str] = Counter()
        for held in self.at_peak:
            totals[held.kind] += held.bytes
        return dict(totals.most_common())


def memory_usage(schedule: Schedule) -> Usage:
    """Arguments count throughout. A result that replaces a donated one takes no room of its own."""
    root, mesh = schedule.root, schedule.mesh
    in_place = [
        root.outputs[result]
        for result, argument in schedule.graph.boundary.donated.items()
        if root.outputs[result].layout is root.inputs[argument].layout
    ]
    arguments = [
        Held(buffer, local_bytes(buffer.value, buffer.layout, mesh), "arguments", None, None)
        for buffer in root.inputs
    ]
    inner, base = _Liveness(schedule, root, in_place).usage(), sum(held.bytes for held in arguments)
    timeline = [(instruction, base + held) for instruction, held in inner.timeline]
    return Usage(base + inner.peak, arguments + inner.at_peak, timeline)


def _fuses(instruction: Instruction) -> bool:
    if isinstance(instruction, Move):
        return instruction.step.kind in ("slice", "mask")
    return instruction.behaviour.fuses


def _aliases(instruction: Instruction) -> bool:
    return isinstance(instruction, Run) and instruction.behaviour.aliases


class _Liveness:
    """One block, less its inputs, which its caller holds."""

    def __init__(self, schedule: Schedule, block: Block, in_place: Sequence[Buffer]) -> None:
        self.schedule, self.block = schedule, block
        self.readers: dict[Buffer, list[Instruction]] = {}
        for instruction in block.body:
            for buffer in dict.fromkeys(instruction.inputs):
                self.readers.setdefault(buffer, []).append(instruction)
        # The buffers in memory that each buffer is, or is computed from wherever it is read.
        self.backing: dict[Buffer, tuple[Buffer, ...]] = dict.fromkeys(block.inputs, ())
        self.outputs = set(block.outputs)
        self.kernels = [instruction for instruction in block.body if self._is_kernel(instruction)]
        self.free = {stored for buffer in in_place for stored in self.backing[buffer]}

    def size(self, buffer: Buffer) -> int:
        return local_bytes(buffer.value, buffer.layout, self.schedule.mesh)

    def reads(self, instruction: Instruction) -> tuple[Buffer, ...]:
        return tuple(
            dict.fromkeys(b for buffer in instruction.inputs for b in self.backing[buffer])
        )

    def _is_kernel(self, instruction: Instruction) -> bool:
        """Whether it writes memory, rather than being an alias or being fused into its readers."""
        if _aliases(instruction):
            for source, alias in zip(instruction.inputs, instruction.outputs, strict=True):
                self.backing[alias] = self.backing[source]
            return False
        if _fuses(instruction) and all(
            self._is_inlined(instruction, b) for b in instruction.outputs
        ):
            self.backing.update(dict.fromkeys(instruction.outputs, self.reads(instruction)))
            return False
        self.backing.update((buffer, (buffer,)) for buffer in instruction.outputs)
        return True

    def _is_inlined(self, maker: Instruction, buffer: Buffer) -> bool:
        readers = self.readers.get(buffer, [])
        if buffer in self.outputs or not all(map(_fuses, readers)):
            return False
        # XLA repeats a producer in several readers when that reads no more than storing it would.
        return len(readers) < 2 or sum(map(self.size, self.reads(maker))) <= self.size(buffer)

    def _ordered(self) -> list[Instruction]:
        """Program order, but what frees as much as it makes runs as soon as it can, as in XLA.

        That updates each weight, and frees its gradient, during the backward pass.
        """
        reads = [self.reads(kernel) for kernel in self.kernels]
        users: dict[Buffer, set[int]] = {}
        for index, buffers in enumerate(reads):
            for buffer in buffers:
                users.setdefault(buffer, set()).add(index)
        missing, order = [len(buffers) for buffers in reads], dict[int, None]()

        def is_eager(index: int) -> bool:
            made = sum(self.size(b) for b in self.kernels[index].outputs if b not in self.free)
            freed = sum(
                self.size(b) for b in reads[index] if len(users[b]) == 1 and b not in self.free
            )
            return bool(reads[index]) and made <= freed

        for first in range(len(self.kernels)):
            pending = [first]
            while pending:
                index = pending.pop()
                if index in order or (index != first and (missing[index] or not is_eager(index))):
                    continue
                order[index] = None
                for buffer in reads[index]:
                    users[buffer].discard(index)
                    pending += users[buffer] if len(users[buffer]) == 1 else ()
                for buffer in self.kernels[index].outputs:
                    for user in sorted(users.get(buffer, ()), reverse=True):
                        missing[user] -= 1
                        pending.append(user)
        return [self.kernels[index] for index in order]

    def usage(self) -> Usage:
        order = self._ordered()
        if not order:
            return Usage(0, [], [])
        born = {
            b: time
            for time, kernel in enumerate(order)
            for b in kernel.outputs
            if b not in self.free
        }
        last = dict(born)
        for time, kernel in enumerate(order):
            last.update((buffer, time) for buffer in self.reads(kernel) if buffer in born)
        results = {b for buffer in self.block.outputs for b in self.backing[buffer] if b in born}
        last.update(dict.fromkeys(results, len(order)))
        for time, kernel in enumerate(order):
            for buffer in self._overwritten(kernel):
                if last.get(buffer) == time:
                    last[buffer] -= 1
                    if _fuses(kernel):
                        break
        change = np.zeros(len(order) + 2, np.int64)
        for buffer, time in born.items():
            change[time] += self.size(buffer)
            change[last[buffer] + 1] -= self.size(buffer)
        outer = change.cumsum()[: len(order)].tolist()
        inner = [self._within(kernel) for kernel in order]
        time = max(range(len(order)), key=lambda t: outer[t] + inner[t].peak)
        alive = (buffer for buffer in born if born[buffer] <= time <= last[buffer])
        at_peak = [self._held(buffer, order[born[buffer]], buffer in results) for buffer in alive]
        timeline = [
            (instruction, held + extra)
            for kernel, held, usage in zip(order, outer, inner, strict=True)
            for instruction, extra in usage.timeline or [(kernel, 0)]
        ]
        return Usage(outer[time] + inner[time].peak, at_peak + inner[time].at_peak, timeline)

    def _overwritten(self, kernel: Instruction) -> Iterator[Buffer]:
        """Operands that a kernel may write its results over, if nothing else needs them."""
        if isinstance(kernel, Run) and kernel.regions:
            for position, buffer in enumerate(kernel.inputs):
                if len(self.schedule.graph.reader[kernel.op, position].node.op.operands) > 1:
                    yield from self.backing[buffer]  # a loop's carry
        elif _fuses(kernel):
            yield from (
                b for b in self.reads(kernel) if self.size(b) == self.size(kernel.outputs[0])
            )

    def _within(self, kernel: Instruction) -> Usage:
        regions = kernel.regions if isinstance(kernel, Run) else ()
        usages = (_Liveness(self.schedule, region, ()).usage() for region in regions)
        return max(usages, key=lambda usage: usage.peak, default=_NOTHING)

    def _held(self, buffer: Buffer, maker: Instruction, is_result: bool) -> Held:
        if is_result and self.block is self.schedule.root:
            kind = "results"
        elif isinstance(maker, Move) and maker.step.kind == "all-gather":
            kind = "gathered copies"
        else:
            op = buffer.value.producer
            kind = "gradients" if op and op.origin.backward else "activations"
        readers = self.readers.get(buffer)
        return Held(buffer, self.size(buffer), kind, readers[-1] if readers else None, maker)


_NOTHING = Usage(0, [], [])
