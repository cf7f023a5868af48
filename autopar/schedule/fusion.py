"""Which of a block's buffers XLA will really store, and in what order it will make them."""

from __future__ import annotations

import enum
import functools
from collections.abc import Callable, Collection, Iterable, Iterator, Sequence
from typing import NamedTuple

from autopar.exchange.reshard import LOCAL
from autopar.schedule.ir import (
    Barrier,
    Block,
    Buffer,
    Instruction,
    Move,
    Run,
    is_backward,
    is_heavy,
    is_residual,
    regions_of,
)

_SMALL_EXTRAS = 1.1  # an op that also reads a scale or a row of sums still reads "one" array


class Kernel(NamedTuple):
    """An instruction that writes memory, and the stored buffers that it reads."""

    instruction: Instruction
    reads: tuple[Buffer, ...]


def fuses(instruction: Instruction) -> bool:
    if isinstance(instruction, Run):
        return instruction.traits.fuses
    return isinstance(instruction, Move) and instruction.step.kind in LOCAL


def aliases(instruction: Instruction) -> bool:
    return isinstance(instruction, Barrier) or (
        isinstance(instruction, Run) and instruction.traits.aliases
    )


class Fuses(enum.IntEnum):
    """Into which readers a compiler copies a cheap op, besides those that fuse themselves."""

    ELEMENTWISE = 0
    REDUCTIONS = 1
    MATMULS = 2  # and reductions


def _takes_in(reader: Instruction, into: Fuses) -> bool:
    if fuses(reader) or not isinstance(reader, Run) or reader.node is None or reader.traits.kernel:
        return fuses(reader)
    if is_heavy(reader):
        return into >= Fuses.MATMULS
    reduces = any(factor.split.reduction for factor in reader.node.signature.factors)
    return reduces and len(reader.inputs) == 1


class Fusion:
    def __init__(
        self, block: Block, size: Callable[[Buffer], int], into: Fuses = Fuses.ELEMENTWISE
    ) -> None:
        self.size, self._into = functools.cache(size), into
        self._outputs = set(block.outputs)
        self.readers: dict[Buffer, list[Instruction]] = {}
        for instruction in block.body:
            for buffer in dict.fromkeys(instruction.inputs):
                self.readers.setdefault(buffer, []).append(instruction)
        # The stored buffers that each buffer is, or is computed from wherever it is read.
        self.backing: dict[Buffer, tuple[Buffer, ...]] = dict.fromkeys(block.inputs, ())
        self.kernels: list[Kernel] = []
        turn = next((i for i, x in enumerate(block.body) if is_backward(x)), len(block.body))
        for instruction in block.body[:turn]:
            self._add(instruction)
        self._remake_for(block.body[turn:])
        for instruction in block.body[turn:]:
            self._add(instruction)

    def stored(self, buffers: Iterable[Buffer]) -> tuple[Buffer, ...]:
        found: list[Buffer] = []
        for buffer in buffers:
            found += self.backing.get(buffer, ())
        return tuple(dict.fromkeys(found) if len(found) > 1 else found)

    def _add(self, instruction: Instruction) -> None:
        reads, outputs = self.stored(instruction.inputs), instruction.outputs
        if aliases(instruction):
            for source, alias in zip(instruction.inputs, outputs, strict=True):
                self.backing[alias] = self.backing[source]
        elif fuses(instruction) and all(self._is_inlined(buffer, reads) for buffer in outputs):
            self.backing.update(dict.fromkeys(outputs, reads))
        else:
            self.backing.update((buffer, (buffer,)) for buffer in outputs)
            self.kernels.append(Kernel(instruction, reads))

    def _is_inlined(self, buffer: Buffer, reads: Collection[Buffer]) -> bool:
        readers = self.readers.get(buffer, [])
        if buffer in self._outputs:
            return False
        if len(readers) == 1 and fuses(readers[0]):  # by far the commonest case
            return True
        read, size = sum(map(self.size, reads)), self.size(buffer)
        cheap = self._into and read <= _SMALL_EXTRAS * size
        if cheap and all(_takes_in(reader, self._into) for reader in readers):
            return True
        if not all(map(fuses, readers)):
            return False
        if len(set(map(is_backward, readers))) > 1:  # a residual, unless it is mostly a broadcast
            return 2 * read <= size
        return len(readers) < 2 or read <= size

    def _remake_for(self, backward: Sequence[Instruction]) -> None:
        """A backward matmul needs its operand turned, and XLA repeats a cheap op while turning it,
        if what that op reads is kept till then anyway."""
        kept = set(self.stored(buffer for instruction in backward for buffer in instruction.inputs))
        in_backward = set(map(id, backward))
        for instruction, reads in self.kernels:
            if not (fuses(instruction) and reads and len(instruction.outputs) == 1):
                continue
            (buffer,), largest = instruction.outputs, max(reads, key=self.size)
            cheap = sum(map(self.size, reads)) <= _SMALL_EXTRAS * self.size(buffer)
            late = (r for r in self._real_readers(buffer) if id(r) in in_backward)
            if (
                cheap
                and largest in kept
                and buffer not in self._outputs
                and all(map(is_heavy, late))
            ):
                self.backing[buffer] = self.stored(reads)
                kept.discard(buffer)

    def _real_readers(self, buffer: Buffer) -> Iterator[Instruction]:
        for reader in self.readers.get(buffer, ()):
            if is_residual(reader) or isinstance(reader, Barrier):
                yield from self._real_readers(reader.outputs[reader.inputs.index(buffer)])
            else:
                yield reader

    def in_order(self, free: Collection[Buffer], matmuls_stay: bool) -> list[Kernel]:
        """Program order, but what frees as much as it makes runs as soon as it can.

        That updates each weight, and frees its gradient, during the backward pass. Buffers in
        `free` take no room. The `matmuls_stay` in place if collectives are to hide behind them.
        """
        users: dict[Buffer, set[int]] = {}
        for index, kernel in enumerate(self.kernels):
            for buffer in kernel.reads:
                users.setdefault(buffer, set()).add(index)
        missing = [len(kernel.reads) for kernel in self.kernels]

        def is_eager(index: int) -> bool:
            instruction, reads = self.kernels[index]
            if matmuls_stay and is_heavy(instruction):
                return False
            made = sum(self.size(b) for b in instruction.outputs if b not in free)
            freed = sum(self.size(b) for b in reads if len(users[b]) == 1 and b not in free)
            return bool(reads) and not missing[index] and made <= freed

        order: dict[int, Kernel] = {}
        for first in range(len(self.kernels)):
            pending = [first]
            while pending:
                index = pending.pop()
                if index in order or not (index == first or is_eager(index)):
                    continue
                order[index] = kernel = self.kernels[index]
                for buffer in kernel.reads:
                    users[buffer].discard(index)
                    pending += users[buffer] if len(users[buffer]) == 1 else ()
                for buffer in kernel.instruction.outputs:
                    for user in sorted(users.get(buffer, ()), reverse=True):
                        missing[user] -= 1
                        pending.append(user)
        return list(order.values())


def with_gradients_last(order: Sequence[Kernel]) -> list[Kernel]:
    """Puts off all of a backward pass that leads to no further matmul, such as a weight's gradient.

    Barriers keep it from passing a loop.
    """
    wanted: set[Buffer] = set()
    for instruction, reads in reversed(order):
        computes = is_heavy(instruction) or regions_of(instruction)
        if computes or not wanted.isdisjoint(instruction.outputs):
            wanted.update(reads)
    early, late, delayed = list[Kernel](), list[Kernel](), set[Buffer]()
    for kernel in order:
        instruction, reads = kernel
        can_wait = is_backward(instruction) and wanted.isdisjoint(instruction.outputs)
        if regions_of(instruction):
            early += [*late, kernel]
            late, delayed = [], set()
        elif can_wait or not delayed.isdisjoint(reads):
            late.append(kernel)
            delayed.update(instruction.outputs)
        else:
            early.append(kernel)
    return early + late
