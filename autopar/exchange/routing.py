"""Copies boxes between split arrays by point-to-point permutes.

One mechanism serves slices, pads and concatenations along a split dimension, the halos of
windowed ops, and reshards that no single collective does.
"""

from __future__ import annotations

import functools
import itertools
import math
import operator
from collections import Counter
from collections.abc import Callable, Hashable, Iterator, Sequence
from typing import NamedTuple

from autopar.exchange.transfer import Transfer
from autopar.layouts.layout import Layout, Shape
from autopar.layouts.mesh import Axes, MeshShape

Place = dict[str, int]  # a device's position along some mesh axes


class Span(NamedTuple):
    """Along one dimension, block i of `axes` covers `size` elements from `origin + i * stride`."""

    axes: Axes
    size: int
    stride: int
    origin: int = 0
    mirrored: bool = False  # the last device holds block 0


class Tiling(NamedTuple):
    """Which box of an array each device holds. Over `partial` axes, a target takes only what
    its own devices hold, and their blocks add up to the array."""

    spans: tuple[Span, ...]
    partial: Axes = ()

    @property
    def block(self) -> Shape:
        return tuple(span.size for span in self.spans)


def tiling(shape: Shape, layout: Layout, mesh: MeshShape) -> Tiling:
    block = layout.local_shape(shape, mesh)
    return Tiling(tuple(Span(a, n, n) for a, n in zip(layout.dims, block, strict=True)))


class Copy(NamedTuple):
    """A box of one source array, and its place in one target array."""

    source: int
    target: int
    source_start: Shape
    target_start: Shape
    size: Shape


class Message(NamedTuple):
    """A Copy between two devices' blocks, in those blocks' own coordinates."""

    sender: int
    receiver: int
    copy: Copy


class Round(NamedTuple):
    """Messages in which no device sends or receives twice: one permute, unless it is local."""

    messages: tuple[Message, ...]

    @property
    def window(self) -> Shape:
        return tuple(map(max, zip(*(m.copy.size for m in self.messages), strict=True)))

    @property
    def is_local(self) -> bool:
        return self.messages[0].sender == self.messages[0].receiver


class Route(NamedTuple):
    axes: Axes  # devices are numbered by axis_index over these
    devices: int
    rounds: tuple[Round, ...]
    echoes: tuple[Round, ...]  # local copies from target to target, of what arrived in the rounds

    def transfers(self, itemsize: int) -> list[Transfer]:
        sizes = (math.prod(r.window) * itemsize for r in self.rounds if not r.is_local)
        return [Transfer("collective-permute", self.axes, size) for size in sizes]


@functools.lru_cache(maxsize=4096)
def plan_route(
    copies: tuple[Copy, ...],
    sources: tuple[Tiling, ...],
    targets: tuple[Tiling, ...],
    mesh: MeshShape,
) -> Route:
    """Sources tile their arrays without overlap. No two copies may write the same element."""
    sources, targets = _without_still_dims(copies, sources, targets, mesh)
    axes = mesh.ordered(
        axis
        for tiles in (*sources, *targets)
        for group in (tiles.partial, *(span.axes for span in tiles.spans))
        for axis in group
    )
    places = list(itertools.product(*(range(mesh[axis]) for axis in axes)))
    number = {place: device for device, place in enumerate(places)}
    local: list[Message] = []
    remote: list[Message] = []
    echoes: list[Message] = []
    sent: Counter[int] = Counter()
    for receiver, place in enumerate(places):
        here = dict(zip(axes, place, strict=True))
        arriving: list[tuple[Place, Copy]] = []
        for owner, part in _needed(copies, sources, targets, here, mesh):
            if owner.items() <= here.items():
                local.append(Message(receiver, receiver, part))
            elif echo := _echo(part, [other for whose, other in arriving if whose == owner]):
                echoes.append(Message(receiver, receiver, echo))
            else:
                fixed = {axis: here[axis] for axis in targets[part.target].partial} | owner
                holders = ([fixed[a]] if a in fixed else range(mesh[a]) for a in axes)
                replicas = (number[holder] for holder in itertools.product(*holders))
                sender = min(replicas, key=sent.__getitem__)
                sent[sender] += 1
                remote.append(Message(sender, receiver, part))
                arriving.append((owner, part))
    rounds = (*_rounds_by_copy(local), *_fewest_bytes(remote, places))
    return Route(axes, len(places), rounds, tuple(_rounds_by_copy(echoes)))


def _needed(
    copies: Sequence[Copy],
    sources: Sequence[Tiling],
    targets: Sequence[Tiling],
    here: Place,
    mesh: MeshShape,
) -> list[tuple[Place, Copy]]:
    """The parts that one device must end up with, largest first, and who owns each."""
    needed = [
        (owner, part)
        for copy in copies
        for owner, part in _parts(copy, sources[copy.source], targets[copy.target], here, mesh)
        if all(here[axis] == owner.get(axis, 0) for axis in targets[copy.target].partial)
    ]
    return sorted(needed, key=lambda pair: -math.prod(pair[1].size))


def _echo(part: Copy, arriving: Sequence[Copy]) -> Copy | None:
    """`part` as a copy from target to target, if it lies within a box that arrives anyway."""
    for box in arriving:
        offset = [a - b for a, b in zip(part.source_start, box.source_start, strict=True)]
        room = zip(offset, part.size, box.size, strict=True)
        if box.source == part.source and all(0 <= at <= outer - inner for at, inner, outer in room):
            start = tuple(map(operator.add, box.target_start, offset))
            return part._replace(source=box.target, source_start=start)
    return None


def _rounds_by_copy(messages: Sequence[Message]) -> list[Round]:
    return _grouped_rounds(messages, lambda message: (message.copy.source, message.copy.target))


def _fewest_bytes(messages: Sequence[Message], places: Sequence[Shape]) -> list[Round]:
    """A round sends the box that holds all of its messages, so a row and a column, or a large and
    a small message, may be better off apart."""

    def direction(message: Message) -> Hashable:
        return tuple(map(operator.eq, places[message.sender], places[message.receiver]))

    options = [_rounds(messages)]
    if len({message.copy.size for message in messages}) > 1:
        options.append(_grouped_rounds(messages, direction))
        options.append(_grouped_rounds(messages, lambda message: message.copy.size))
    return min(options, key=lambda rounds: sum(math.prod(round_.window) for round_ in rounds))


def _grouped_rounds(messages: Sequence[Message], key: Callable[[Message], Hashable]) -> list[Round]:
    groups: dict[Hashable, list[Message]] = {}
    for message in messages:
        groups.setdefault(key(message), []).append(message)
    return [round_ for group in groups.values() for round_ in _rounds(group)]


def _without_still_dims(
    copies: tuple[Copy, ...],
    sources: tuple[Tiling, ...],
    targets: tuple[Tiling, ...],
    mesh: MeshShape,
) -> tuple[tuple[Tiling, ...], tuple[Tiling, ...]]:
    """Along a dimension where nothing moves all devices act like the first, so plan just that."""
    still = {
        dim
        for dim, span in enumerate(targets[0].spans)
        if all(tiles.spans[dim] == span for tiles in (*sources, *targets))
        and all(copy.size[dim] == span.size * mesh.ways(span.axes) for copy in copies)
    }

    def first_block(tiles: Tiling) -> Tiling:
        spans = (s._replace(axes=()) if d in still else s for d, s in enumerate(tiles.spans))
        return tiles._replace(spans=tuple(spans))

    return tuple(map(first_block, sources)), tuple(map(first_block, targets))


def _parts(
    copy: Copy, source: Tiling, target: Tiling, here: Place, mesh: MeshShape
) -> Iterator[tuple[Place, Copy]]:
    """What one device needs of a copy, cut at the source's block edges, and who owns each part."""
    cuts = []
    for dim, (have, want) in enumerate(zip(source.spans, target.spans, strict=True)):
        block = functools.reduce(lambda i, axis: i * mesh[axis] + here[axis], want.axes, 0)
        base = want.origin + block * want.stride
        shift = copy.source_start[dim] - copy.target_start[dim]
        start = max(base, copy.target_start[dim])
        stop = min(base + want.size, copy.target_start[dim] + copy.size[dim])
        pieces: list[tuple[Place, int, int, int]] = []
        while start < stop:
            index, offset = divmod(start + shift, have.size)
            length = min(stop - start, have.size - offset)
            index = mesh.ways(have.axes) - 1 - index if have.mirrored else index
            owner: Place = {}
            for axis in reversed(have.axes):
                index, owner[axis] = divmod(index, mesh[axis])
            pieces.append((owner, offset, start - base, length))
            start += length
        cuts.append(pieces)
    for cut in itertools.product(*cuts):
        owners, *box = zip(*cut, strict=True)
        owner = {axis: index for part in owners for axis, index in part.items()}
        yield owner, Copy(copy.source, copy.target, *box)


def _rounds(messages: Sequence[Message]) -> list[Round]:
    """Colours the edges of the sender-receiver graph with the fewest colours (Kőnig's theorem).

    Large messages go first, so that they tend to share a round.
    """
    sends: dict[tuple[int, int], Message] = {}
    receives: dict[tuple[int, int], Message] = {}

    def put(message: Message, colour: int) -> None:
        sends[message.sender, colour] = receives[message.receiver, colour] = message

    for message in sorted(messages, key=lambda m: -math.prod(m.copy.size)):
        a = next(c for c in itertools.count() if (message.sender, c) not in sends)
        b = next(c for c in itertools.count() if (message.receiver, c) not in receives)
        if (message.receiver, a) in receives and (message.sender, b) not in sends:
            a = b
        # Free colour a at the receiver, by swapping a and b along the path that starts there.
        path: list[tuple[Message, int]] = []
        step = receives.get((message.receiver, a))
        while step is not None:
            path.append((step, b if len(path) % 2 else a))
            step = (
                sends.get((step.sender, b)) if len(path) % 2 else receives.get((step.receiver, a))
            )
        for moved, colour in path:
            del sends[moved.sender, colour], receives[moved.receiver, colour]
        for moved, colour in path:
            put(moved, a + b - colour)
        put(message, a)
    by_colour: dict[int, list[Message]] = {}
    for (_, colour), message in sorted(sends.items()):
        by_colour.setdefault(colour, []).append(message)
    return [Round(tuple(by_colour[colour])) for colour in sorted(by_colour)]
