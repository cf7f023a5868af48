"""What one device holds over a step, by the liveness of a schedule's buffers."""

from __future__ import annotations

import bisect
from collections import Counter
from collections.abc import Iterable, Iterator, Mapping, Sequence
from typing import NamedTuple

import numpy as np

from autopar.cost.machine import Machine
from autopar.cost.prices import copied_share
from autopar.schedule.fusion import Fusion, Kernel, aliases, fuses, with_gradients_last
from autopar.schedule.ir import (
    Barrier,
    Block,
    Buffer,
    Instruction,
    Run,
    Schedule,
    is_heavy,
    moves_of,
    regions_of,
)
from autopar.spmd.graph import local_bytes
from autopar.spmd.routing import COLLECT, DISPATCH

GATHERED, _COPIES = "gathered copies", "compiler's copies"


class Held(NamedTuple):
    """For the compiler's copies, `buffer` is the one that they are copies of, or scratch for."""

    buffer: Buffer
    bytes: int
    kind: str  # arguments, results, activations, gradients, gathered copies or compiler's copies
    last_use: Instruction | None
    maker: Instruction | None


class Offloaded(NamedTuple):
    """The bytes that a host holds for one device."""

    state: int = 0  # arguments
    activations: int = 0


class Usage(NamedTuple):
    peak: int
    at_peak: list[Held]
    timeline: list[tuple[Instruction, int]]
    results: int = 0  # those that take no argument's place
    offloaded: Offloaded = Offloaded()

    @property
    def on_host(self) -> int:
        return sum(self.offloaded)

    @property
    def arguments(self) -> int:
        return sum(held.bytes for held in self.at_peak if held.kind == "arguments")

    @property
    def stacks(self) -> int:
        """The bytes at the peak that the scans of a forward pass have made."""
        made = ((x.bytes, x.maker) for x in self.at_peak if isinstance(x.maker, Run))
        return sum(size for size, run in made if run.traits.sliced and run.op.origin.is_forward)

    def by_kind(self) -> dict[str, int]:
        totals: Counter[str] = Counter()
        for held in self.at_peak:
            totals[held.kind] += held.bytes
        return dict(totals.most_common())


class _Life(NamedTuple):
    """Memory that is held from one kernel of a block to another, both included."""

    first: int
    last: int
    held: Held


_NOTHING = Usage(0, [], [])


def memory_usage(schedule: Schedule, machine: Machine) -> Usage:
    """Arguments count throughout. A result that replaces a donated one takes no room of its own."""
    root, model = schedule.root, _Model(schedule, machine)
    in_place = {
        root.outputs[result]: root.inputs[argument]
        for result, argument in schedule.graph.boundary.donated.items()
        if root.outputs[result].layout is root.inputs[argument].layout
    }
    arguments = [
        Held(buffer, model.size(buffer), "arguments", None, None) for buffer in root.inputs
    ]
    inner, base = model.usage(root, in_place), sum(held.bytes for held in arguments)
    timeline = [(instruction, base + held) for instruction, held in inner.timeline]
    results = sum(model.size(buffer) for buffer in root.outputs if buffer not in in_place)
    on_host = _on_host(schedule, in_place)
    return Usage(base + inner.peak, arguments + inner.at_peak, timeline, results, on_host)


def _on_host(schedule: Schedule, in_place: Mapping[Buffer, Buffer]) -> Offloaded:
    """All that is ever there counts at once, as residuals and state do at the turn of a step."""
    runs = (each for each, _ in schedule.walk() if isinstance(each, Run) and not aliases(each))
    made = (buffer for run in runs for buffer in run.outputs if buffer.value.on_host)
    given = (buffer for buffer in schedule.root.inputs if buffer.value.on_host)
    replacing = (buffer for buffer in in_place if buffer.value.on_host)
    state, results, twice = (
        sum(local_bytes(b.value, b.layout, schedule.mesh) for b in part)
        for part in (given, made, replacing)
    )
    return Offloaded(state, max(results - twice, 0))


class _Model:
    def __init__(self, schedule: Schedule, machine: Machine) -> None:
        self.schedule, self.platform = schedule, machine.hardware.platform
        self.compiler = machine.compiler

    def size(self, buffer: Buffer) -> int:
        return self.compiler.stored_bytes(buffer.value, buffer.layout, self.schedule.mesh)

    def usage(
        self, block: Block, in_place: Mapping[Buffer, Buffer], is_scanned: bool = False
    ) -> Usage:
        """One block, less its inputs, which its caller holds."""
        fusion = Fusion(block, self.size, self.compiler.fuses_into)
        free = {*fusion.stored(in_place), *self._updates(block), *self._updated_in_place(block)}
        overlaps = self.compiler.hides_latency and self.schedule.mesh.devices > 1
        order = fusion.in_order(free, overlaps)
        if self.compiler.puts_off_gradients and not self.schedule.graph.saves_memory:
            order = with_gradients_last(order)
        if not order:
            return _NOTHING
        buffers = {life.held.buffer: life for life in self._buffers(block, fusion, order, free)}
        if self.compiler.hides_latency:
            buffers |= dict(self._early_gathers(order, buffers))
            buffers |= dict(self._early_allocations(order, buffers))
            buffers |= dict(self._late_scatters(block, order, buffers) if is_scanned else ())
        lives = [
            *buffers.values(),
            *self._scratch(order),
            *self._unfused(block, order),
            *self._prefetched(block, order, buffers),
            *self._hoisted_casts(order),
            *self._copied_state(fusion, order, in_place),
        ]
        change = np.zeros(len(order) + 2, np.int64)
        for first, last, held in lives:
            change[first] += held.bytes
            change[last + 1] -= held.bytes
        outer = change.cumsum()[: len(order)].tolist()
        inner = [self._regions_usage(kernel.instruction) for kernel in order]
        peak = max(range(len(order)), key=lambda time: outer[time] + inner[time].peak)
        timeline = [
            (instruction, around + within)
            for kernel, around, usage in zip(order, outer, inner, strict=True)
            for instruction, within in usage.timeline or [(kernel.instruction, 0)]
        ]
        alive = [held for first, last, held in lives if first <= peak <= last]
        return Usage(outer[peak] + inner[peak].peak, alive + inner[peak].at_peak, timeline)

    def _updates(self, block: Block) -> dict[Buffer, Buffer]:
        """The buffers that are inputs of the block with some rows written, each with its input."""
        found = {buffer: buffer for buffer in block.inputs}
        for each in block.body:
            pairs: Iterable[tuple[Buffer, Buffer]]
            if isinstance(each, Barrier):
                pairs = zip(each.outputs, each.inputs, strict=True)
            elif isinstance(each, Run) and each.traits.writes_row:
                pairs = [(each.outputs[0], each.inputs[0])]
            elif isinstance(each, Run) and each.traits.sliced:
                (body,) = each.regions
                inner, outer = self._updates(body), dict(zip(body.inputs, each.inputs, strict=True))
                ends = zip(each.outputs, body.outputs, strict=True)
                pairs = ((result, outer[inner[y]]) for result, y in ends if y in inner)
            else:
                continue
            found.update({new: found[old] for new, old in pairs if old in found})
        return {new: old for new, old in found.items() if new is not old}

    def _updated_in_place(self, block: Block) -> set[Buffer]:
        """The later states of an input, such as a K/V cache, which all have that input's memory."""
        states = set(block.inputs)
        for each in block.body:
            if isinstance(each, Run) and each.node and each.node.in_place:
                states.update(each.outputs if each.inputs[0] in states else ())
        return states.difference(block.inputs)

    def _regions_usage(self, instruction: Instruction) -> Usage:
        is_scan = isinstance(instruction, Run) and bool(instruction.traits.sliced)
        usages = (self.usage(region, {}, is_scan) for region in regions_of(instruction))
        return max(usages, key=lambda usage: usage.peak, default=_NOTHING)

    def _buffers(
        self, block: Block, fusion: Fusion, order: Sequence[Kernel], free: set[Buffer]
    ) -> Iterator[_Life]:
        made = ((b, time) for time, kernel in enumerate(order) for b in kernel.instruction.outputs)
        born = {buffer: time for buffer, time in made if buffer not in free}
        last = dict(born)
        for time, kernel in enumerate(order):
            last.update((buffer, time) for buffer in kernel.reads if buffer in born)
        results = set(fusion.stored(block.outputs))
        last.update(dict.fromkeys(results, len(order)))
        for time, kernel in enumerate(order):
            dying = [buffer for buffer in kernel.reads if last.get(buffer) == time]
            if self.compiler.calls_blas:
                dying = [b for b in dying if not is_heavy(order[born[b]].instruction)]
            for buffer in self._overwritten(fusion, kernel.instruction, dying):
                last[buffer] -= 1
        for buffer, time in born.items():
            maker, readers = order[time].instruction, fusion.readers.get(buffer)
            is_result = buffer in results and block is self.schedule.root
            kind = "results" if is_result else _kind(buffer, maker)
            held = Held(buffer, self.size(buffer), kind, readers[-1] if readers else None, maker)
            yield _Life(time, last[buffer], held)

    def _early_gathers(
        self, order: Sequence[Kernel], lives: Mapping[Buffer, _Life]
    ) -> Iterator[tuple[Buffer, _Life]]:
        """A gather starts with the matmul before it, unless it waits for that or for a barrier."""
        start = 0
        for time, (instruction, reads) in enumerate(order):
            if is_heavy(instruction):
                start = time
            elif _is_a("all-gather", instruction) and not self.schedule.graph.saves_memory:
                late = (lives[b] for b in reads if b in lives and lives[b].first >= start)
                if all(_narrows(life.held.maker) for life in late):
                    made = filter(lives.__contains__, instruction.outputs)
                    yield from ((b, lives[b]._replace(first=start)) for b in made)

    def _early_allocations(
        self, order: Sequence[Kernel], lives: Mapping[Buffer, _Life]
    ) -> Iterator[tuple[Buffer, _Life]]:
        """Between a dispatch of tokens and their return, the scheduler may hold them all."""
        runs = [
            (at, x) for at, (x, _) in enumerate(order) if isinstance(x, Run) and x.traits.allocates
        ]
        start, ends = 0, [at for at, run in runs if run.op.name == COLLECT]
        for time, run in runs:
            start = time if run.op.name == DISPATCH else start
            end = next(iter(ends[bisect.bisect_left(ends, time) :]), time)
            for buffer in filter(lives.__contains__, run.outputs):
                life = lives[buffer]
                yield buffer, life._replace(first=start or time, last=max(life.last, end))

    def _late_scatters(
        self, block: Block, order: Sequence[Kernel], lives: Mapping[Buffer, _Life]
    ) -> Iterator[tuple[Buffer, _Life]]:
        """The loop carries what a reduce-scatter reads, unless the iteration waits for the sum."""
        awaited = {b for each in block.body if isinstance(each, Barrier) for b in each.inputs}
        for instruction, reads in reversed(order):
            is_awaited = not awaited.isdisjoint(instruction.outputs)
            if _is_a("reduce-scatter", instruction) and not is_awaited:
                carried = filter(lives.__contains__, reads)
                yield from ((b, lives[b]._replace(first=0, last=len(order))) for b in carried)
            if is_awaited or not fuses(instruction) or len(reads) > 1:
                awaited.update(reads)

    def _overwritten(
        self, fusion: Fusion, instruction: Instruction, dying: Sequence[Buffer]
    ) -> list[Buffer]:
        """Those of an instruction's dying operands over which it writes its results."""
        if isinstance(instruction, Run) and instruction.regions:
            reader = self.schedule.graph.reader
            ports = ((b, reader[instruction.op, i].node) for i, b in enumerate(instruction.inputs))
            carried = set(fusion.stored(b for b, port in ports if len(port.op.operands) > 1))
            return [buffer for buffer in dying if buffer in carried]
        is_collective = bool(moves_of(instruction)) and not fuses(instruction)
        is_collective |= isinstance(instruction, Run) and instruction.traits.allocates
        if is_heavy(instruction) or is_collective or not instruction.outputs:
            return []
        return [b for b in dying if self.size(b) == self.size(instruction.outputs[0])][:1]

    def _scratch(self, order: Sequence[Kernel]) -> Iterator[_Life]:
        """What a kernel or a collective needs while it runs, besides its operands and results."""
        for time, (instruction, _) in enumerate(order):
            size = 0.0
            if isinstance(instruction, Run):
                if instruction.node and not fuses(instruction) and instruction.traits.scratch:
                    site = self.schedule.site(instruction.node)
                    size = instruction.traits.scratch(site, self.platform)
                elif self.compiler.calls_blas and is_heavy(instruction):
                    size = self._widened(instruction.inputs)
            elif self.compiler.transposes_for_collectives:
                shares = (
                    (copied_share(m.step, self.schedule.mesh), m) for m in moves_of(instruction)
                )
                size = sum(share * move.inputs[0].value.nbytes for share, move in shares)
            if size:
                yield _Life(
                    time, time, Held(instruction.outputs[0], int(size), _COPIES, None, instruction)
                )

    def _widened(self, operands: Sequence[Buffer]) -> int:
        widest = max(buffer.value.itemsize for buffer in operands)
        narrow = (buffer for buffer in operands if buffer.value.itemsize < widest)
        return sum(self.size(buffer) // buffer.value.itemsize * widest for buffer in narrow)

    def _unfused(self, block: Block, order: Sequence[Kernel]) -> Iterator[_Life]:
        """The scratch of an op that otherwise fuses, such as random bits. XLA works out a mask from
        that for each of its readers, and so holds it until the last."""
        if not any(isinstance(x, Run) and x.traits.scratch and x.traits.fuses for x in block.body):
            return
        starts = {id(kernel.instruction): time for time, kernel in enumerate(order)}
        lives: dict[Buffer, _Life] = {}
        source: dict[Buffer, Buffer | None] = {}  # of what follows from it and constants alone
        now = 0
        for each in block.body:
            now = starts.get(id(each), now)
            read = {found for buffer in each.inputs if (found := source.get(buffer))}
            lives |= {b: lives[b]._replace(last=max(lives[b].last, now)) for b in read}
            if not (isinstance(each, Run) and each.node and fuses(each) and each.outputs):
                continue
            scratch, made = each.traits.scratch, each.outputs[0]
            if scratch and (size := scratch(self.schedule.site(each.node), self.platform)):
                source[made] = made
                lives[made] = _Life(now, now, Held(made, size, _COPIES, None, each))
            elif len(read) < 2 and all(b in source or not b.value.ndim for b in each.inputs):
                source[made] = next(iter(read), None)
        yield from lives.values()

    def _prefetched(
        self, block: Block, order: Sequence[Kernel], lives: Mapping[Buffer, _Life]
    ) -> Iterator[_Life]:
        """The next iteration's copy. It starts when it may, or takes over this one's memory."""
        after = block.ahead_after
        may_start = lives[after].first if after and after in lives else 0
        for buffer in block.prefetched if block.ahead else ():
            first = min(may_start, lives[buffer].last + 1) if buffer in lives else 0
            yield _Life(
                first, len(order) - 1, Held(buffer, self.size(buffer), GATHERED, None, None)
            )

    def _hoisted_casts(self, order: Sequence[Kernel]) -> Iterator[_Life]:
        """One narrow copy of a stack serves every scan that casts its slices, in both passes."""
        lives: dict[Buffer, _Life] = {}
        for time, (loop, _) in enumerate(order if self.compiler.hoists_casts else ()):
            if not (isinstance(loop, Run) and len(loop.regions) == 1):
                continue
            (body,) = loop.regions
            stacks = dict(zip(body.inputs, loop.inputs, strict=False))
            for cast in body.body:
                stack = stacks.get(cast.inputs[0]) if _narrows(cast) else None
                if stack and stack.value.ndim > cast.inputs[0].value.ndim:
                    size = stack.value.shape[0] * self.size(cast.outputs[0])
                    first = lives[stack].first if stack in lives else time
                    lives[stack] = _Life(first, time, Held(stack, size, _COPIES, None, None))
        yield from lives.values()

    def _copied_state(
        self, fusion: Fusion, order: Sequence[Kernel], in_place: Mapping[Buffer, Buffer]
    ) -> Iterator[_Life]:
        """Copies of donated arguments, which are made first of all and last until their update."""
        replaced = {stored: old for new, old in in_place.items() for stored in fusion.stored([new])}
        for time, (instruction, _) in enumerate(order):
            gathers = _is_a("all-gather", instruction)
            for old in filter(None, map(replaced.get, instruction.outputs)):
                size = self.compiler.reordered_bytes(old.value, old.layout, self.schedule.mesh)
                if gathers and self.compiler.copies_gathered_state:
                    size = size or self.size(old)
                if size:
                    yield _Life(0, max(time - 1, 0), Held(old, size, _COPIES, None, None))


def _is_a(kind: str, instruction: Instruction) -> bool:
    return any(move.step.kind == kind for move in moves_of(instruction))


def _narrows(instruction: Instruction | None) -> bool:
    if not isinstance(instruction, Run) or not instruction.traits.pointwise:
        return False
    widths = [buffer.value.itemsize for buffer in (*instruction.inputs, *instruction.outputs)]
    return widths == [4, 2]


def _kind(buffer: Buffer, maker: Instruction) -> str:
    if _is_a("all-gather", maker):
        return GATHERED
    op = buffer.value.producer
    return "gradients" if op and op.origin.backward else "activations"
