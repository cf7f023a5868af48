"""How long a block takes when its collectives run beside its compute, as XLA schedules them.

There is one stream of compute, one of collectives, and one of copies to and from the host. Matmuls,
attention and loops run in the order of the schedule. A collective or a copy is waited for only when
one of those needs it, and so is any light op that follows from it. It then takes the time for which
its link has been idle since it could start, so of two the one that is needed first goes first.
"""

from __future__ import annotations

import bisect
import enum
import math
from collections.abc import Collection, Mapping, Sequence
from typing import NamedTuple

from autopar.schedule.ir import Barrier, Buffer, Instruction

# A collective starts at most so many matmuls before its place in the schedule, since its result
# takes memory from then on. That is about one layer of a transformer.
_LOOKAHEAD = 8


class Stream(enum.IntEnum):
    COMPUTE = 0
    LINKS = 1
    HOST = 2


class Task(NamedTuple):
    instruction: Instruction
    compute_seconds: float
    link_seconds: float  # a Run holds the links for so long after it has computed
    overlap: float = 0.0  # the share of that time in which other work goes on
    keeps_its_place: bool = False  # a matmul, attention, a loop or an op that sends
    stream: Stream = Stream.LINKS  # of its `link_seconds`

    @property
    def is_collective(self) -> bool:
        return self.link_seconds > 0 and not self.keeps_its_place


def simulate(tasks: Sequence[Task], iterations: float, carried: Mapping[Buffer, Buffer]) -> float:
    """Seconds for some iterations of a block. In all but one, a collective that can move to the
    iteration before or after is waited for only if the links are full.

    `carried` has the inputs that the iteration before makes, each with the output that it was.
    """
    if not any(task.overlap for task in tasks):
        return iterations * sum(task.compute_seconds + task.link_seconds for task in tasks)
    alone = _Timeline(tasks).run()
    if iterations <= 1 or not (moved := _movable(tasks, carried)):
        return iterations * alone
    busy = max(sum(x.link_seconds for x in tasks if x.stream == stream) for stream in Stream)
    steady = max(_Timeline(tasks, moved).run(), busy)
    return alone + (iterations - 1) * min(steady, alone)


class Event(NamedTuple):
    """When a task computes or sends."""

    task: int
    stream: Stream
    start: float
    end: float


def events(tasks: Sequence[Task]) -> list[Event]:
    """Of one iteration of a block, with no help from the iterations before and after."""
    timeline = _Timeline(tasks)
    timeline.run()
    return list(map(Event._make, timeline.events))


def _movable(tasks: Sequence[Task], carried: Mapping[Buffer, Buffer]) -> set[int]:
    """The collectives that need nothing of this iteration's work, or that no work needs."""
    late = set(carried)  # known only once this iteration is under way
    for task in tasks:
        if task.keeps_its_place or not late.isdisjoint(task.instruction.inputs):
            late.update(task.instruction.outputs)

    def feeding(needed: set[Buffer], collectives: bool) -> set[Buffer]:
        for task in reversed(tasks):
            needs = task.keeps_its_place or (collectives and task.is_collective)
            if needs or not needed.isdisjoint(task.instruction.outputs):
                needed.update(task.instruction.inputs)
        return needed

    read = feeding(set(), collectives=True)  # any other carry is an accumulator
    urgent = feeding({new for old, new in carried.items() if old in read}, collectives=False)
    return {
        at
        for at, task in enumerate(tasks)
        if task.is_collective
        and (
            late.isdisjoint(task.instruction.inputs) or urgent.isdisjoint(task.instruction.outputs)
        )
    }


class _Links:
    """The times at which nothing is sent."""

    def __init__(self) -> None:
        self._idle = [(0.0, math.inf)]

    def send(self, earliest: float, seconds: float) -> float:
        """Takes the first idle `seconds` from `earliest` on, and says when they end."""
        at = bisect.bisect_right(self._idle, earliest, key=lambda idle: idle[1])
        while True:
            opens, closes = self._idle[at]
            start = max(opens, earliest)
            end = min(start + seconds, closes)
            left = [(a, b) for a, b in ((opens, start), (end, closes)) if a < b]
            self._idle[at : at + 1] = left
            if start + seconds <= closes:
                return end
            at, seconds = at + len(left), seconds - (end - start)


class _Timeline:
    def __init__(self, tasks: Sequence[Task], moved: Collection[int] = ()) -> None:
        self._tasks, self._moved = tasks, moved
        self._now, self._links = 0.0, {stream: _Links() for stream in Stream}
        self._ready: dict[Buffer, float] = {}
        self._put_off: dict[int, float] = {}  # tasks, and the earliest that each may start
        self._awaited: dict[Buffer, int] = {}  # their results
        self.events: list[tuple[int, Stream, float, float]] = []

    def run(self) -> float:
        starts = [0.0] * _LOOKAHEAD
        for at, task in enumerate(self._tasks):
            inputs = task.instruction.inputs
            if task.keeps_its_place:
                self._catch_up(inputs)
                starts.append(self._now)
                self._do(at, 0.0)
            elif task.is_collective or not self._awaited.keys().isdisjoint(inputs):
                self._put_off[at] = starts[-_LOOKAHEAD]
                self._awaited.update(dict.fromkeys(task.instruction.outputs, at))
            else:
                self._do(at, 0.0)
        for at, earliest in self._put_off.items():
            self._do(at, earliest)
        return max(self._now, max(self._ready.values(), default=0.0))

    def _catch_up(self, buffers: Sequence[Buffer]) -> None:
        """Does all that was put off and that these buffers follow from."""
        due: dict[int, float] = {}
        unseen = list(buffers)
        while unseen:
            at = self._awaited.get(unseen.pop())
            if at is not None and at in self._put_off:
                due[at] = self._put_off.pop(at)
                unseen += self._tasks[at].instruction.inputs
        for at in sorted(due):
            self._do(at, due[at])

    def _do(self, at: int, earliest: float) -> None:
        instruction, compute, sending, overlap, keeps_its_place, stream = self._tasks[at]
        ready, arrays, links = earliest, 0, self._links[stream]
        for buffer in instruction.inputs:
            ready, arrays = (
                max(ready, self._ready.get(buffer, 0.0)),
                arrays + (buffer.value.ndim > 0),
            )
        if sending and not keeps_its_place:
            self._now += compute + (1 - overlap) * sending
            done = ready if at in self._moved else links.send(ready + compute, sending)
            self.events.append((at, stream, done - sending, done))
        else:
            self._now = max(self._now, ready) + compute
            self.events.append((at, Stream.COMPUTE, self._now - compute, self._now))
            if sending:
                self._now = links.send(self._now, sending)
                self.events.append((at, stream, self._now - sending, self._now))
            # A cast or a slice moves forward with the collective that it feeds.
            floats = isinstance(instruction, Barrier) or (arrays < 2 and not keeps_its_place)
            done = ready + compute if floats else self._now
        for buffer in instruction.outputs:
            self._ready[buffer] = done
            self._awaited.pop(buffer, None)
