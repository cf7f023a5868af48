"""Copies boxes between split arrays by point-to-point permutes.

One mechanism serves slices, pads and concatenations along a split dimension, the halos of
windowed ops, and reshards that no single collective does.
"""

from __future__ import annotations

import functools
import itertools
import math
from collections import Counter
from collections.abc import Iterator, Sequence
from typing import NamedTuple

from autopar.exchange.transfer import Transfer
from autopar.layouts.layout import Layout, Shape
from autopar.layouts.mesh import Axes, MeshShape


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
    messages: list[Message] = []
    sent: Counter[int] = Counter()
    for receiver, place in enumerate(places):
        here = dict(zip(axes, place, strict=True))
        for copy in copies:
            target = targets[copy.target]
            for owner, part in _parts(copy, sources[copy.source], target, here, mesh):
                if any(here[axis] != owner.get(axis, 0) for axis in target.partial):
                    continue
                holders = [
                    [owner[a]]
                    if a in owner
                    else [here[a]]
                    if a in target.partial
                    else range(mesh[a])
                    for a in axes
                ]
                sender = receiver
                if any(here[axis] != index for axis, index in owner.items()):
                    replicas = (number[holder] for holder in itertools.product(*holders))
                    sender = min(replicas, key=sent.__getitem__)
                    sent[sender] += 1
                messages.append(Message(sender, receiver, part))
    local = _rounds([m for m in messages if m.sender == m.receiver])
    remote = _rounds([m for m in messages if m.sender != m.receiver])
    return Route(axes, len(places), (*local, *remote))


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
    copy: Copy, source: Tiling, target: Tiling, here: dict[str, int], mesh: MeshShape
) -> Iterator[tuple[dict[str, int], Copy]]:
    """What one device needs of a copy, cut at the source's block edges, and who owns each part."""
    cuts = []
    for dim, (have, want) in enumerate(zip(source.spans, target.spans, strict=True)):
        block = functools.reduce(lambda i, axis: i * mesh[axis] + here[axis], want.axes, 0)
        base = want.origin + block * want.stride
        shift = copy.source_start[dim] - copy.target_start[dim]
        start = max(base, copy.target_start[dim])
        stop = min(base + want.size, copy.target_start[dim] + copy.size[dim])
        pieces = []
        while start < stop:
            index, offset = divmod(start + shift, have.size)
            length = min(stop - start, have.size - offset)
            index = mesh.ways(have.axes) - 1 - index if have.mirrored else index
            owner = {}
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
