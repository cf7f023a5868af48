"""The cheapest known sequence of steps from one Layout to another."""

from __future__ import annotations

import functools
import itertools
import math
from collections.abc import Iterator
from typing import Literal, NamedTuple

from autopar.exchange.routing import Copy, Route, plan_route, tiling
from autopar.exchange.transfer import Kind, Transfer, transfer
from autopar.layouts.layout import Layout, Shape
from autopar.layouts.mesh import Axes, MeshShape

MAX_PERMUTES = 8  # beyond this many in a row, latency and program size outweigh the bytes saved
_PER_COLLECTIVE = 1e-9  # of the value's size: among equally cheap sequences, the shortest wins


LOCAL = ("slice", "mask", "own")  # the steps that send nothing


class Step(NamedTuple):
    """`slice` keeps a device's own part; `mask` makes a whole value a sum by zeroing replicas;
    `own` lets a device's partial result stand for the whole."""

    kind: Kind | Literal["slice", "mask", "own"]
    axes: Axes
    before: Layout
    after: Layout


@functools.lru_cache(maxsize=65536)
def reshard_steps(source: Layout, target: Layout, mesh: MeshShape) -> tuple[Step, ...]:
    """Valid for every shape that both layouts divide."""
    room = tuple(
        math.lcm(mesh.ways(a), mesh.ways(b)) for a, b in zip(source.dims, target.dims, strict=True)
    )
    return _cheapest(source, target, room, mesh)[1]


@functools.lru_cache(maxsize=2**18)
def _cheapest(
    layout: Layout, target: Layout, room: Shape, mesh: MeshShape
) -> tuple[float, tuple[Step, ...]]:
    if layout is target:
        return 0.0, ()
    # Whatever comes next, a device must still receive all that its block grows by.
    share, options = 1 / mesh.ways(target.split_axes), []
    for number, step in enumerate(_moves(layout, target, room, mesh)):
        sent = sum(t.bytes + _PER_COLLECTIVE for t in estimate(step, mesh))
        options.append(
            (sent + max(share - 1 / mesh.ways(step.after.split_axes), 0), number, sent, step)
        )
    best: tuple[float, int, tuple[Step, ...]] = (math.inf, 0, ())
    for bound, number, sent, step in sorted(options):
        if bound > best[0] + _PER_COLLECTIVE / 2:
            break
        cost, rest = _cheapest(step.after, target, room, mesh)
        best = min(best, (cost + sent, number, (step, *rest)))
    return best[0], best[2]


def estimate(step: Step, mesh: MeshShape) -> list[Transfer]:
    """What a step sends, as shares of the value's size. For permutes, an upper bound."""
    if step.kind == "slice" or step.kind == "mask" or step.kind == "own":
        return []
    if step.kind != "collective-permute":
        return [transfer(step.kind, step.axes, 1 / mesh.ways(step.before.split_axes), mesh)]
    pieces = _pieces(step.before, step.after, mesh)
    return [Transfer(step.kind, step.axes, 1 / mesh.ways(step.after.split_axes) / pieces)] * pieces


def transfers(step: Step, shape: Shape, itemsize: int, mesh: MeshShape) -> list[Transfer]:
    """What a step sends for one value, in bytes."""
    if step.kind == "collective-permute":
        return permute_route(step, shape, mesh).transfers(itemsize)
    return [t._replace(bytes=t.bytes * math.prod(shape) * itemsize) for t in estimate(step, mesh)]


def permute_route(step: Step, shape: Shape, mesh: MeshShape) -> Route:
    everything = Copy(0, 0, (0,) * len(shape), (0,) * len(shape), shape)
    before, after = tiling(shape, step.before, mesh), tiling(shape, step.after, mesh)
    return plan_route((everything,), (before,), (after,), mesh)


def _pieces(before: Layout, after: Layout, mesh: MeshShape) -> int:
    """From how many blocks of `before` one block of `after` is put together."""
    pairs = zip(before.dims, after.dims, strict=True)
    return math.prod(math.lcm(mesh.ways(a), mesh.ways(b)) // mesh.ways(b) for a, b in pairs)


def _moves(layout: Layout, target: Layout, room: Shape, mesh: MeshShape) -> Iterator[Step]:
    """The steps worth trying. Each makes progress, so the search ends."""
    owed = {axis: kind for axis, kind in layout.pending if (axis, kind) not in target.pending}
    # What each dimension can take next, and what it must lose first.
    wanted, misplaced = [], []
    for have, want in zip(layout.dims, target.dims, strict=True):
        kept = len(list(itertools.takewhile(lambda p: p[0] == p[1], zip(have, want, strict=False))))
        misplaced.append(have[kept:])
        wanted.append(() if have[kept:] else want[kept:])

    def appending(kind: Kind | Literal["slice"], axes: Axes, dim: int) -> Step:
        grown = layout.with_dim(dim, layout.dims[dim] + axes)
        pending = (p for p in layout.pending if p[0] not in axes)
        return Step(kind, axes, layout, Layout(grown.dims, pending))

    # Shrinking the value towards the target never hurts, so nothing else is tried.
    for dim, axes in enumerate(wanted):
        if idle := tuple(itertools.takewhile(lambda a: a not in layout.used_axes, axes)):
            yield appending("slice", idle, dim)
            return
    for dim, axes in enumerate(wanted):
        if summed := tuple(itertools.takewhile(lambda a: owed.get(a) == "sum", axes)):
            yield appending("reduce-scatter", summed, dim)
            return

    if owed:
        first = next(iter(owed.values()))
        alike = mesh.ordered(axis for axis, kind in owed.items() if kind == first)
        staying = tuple(axis for axis in alike if axis not in target.split_axes)
        for axes in dict.fromkeys((alike, staying or alike)):
            pending = (p for p in layout.pending if p[0] not in axes)
            yield Step("all-reduce", axes, layout, Layout(layout.dims, pending))
        for axis, kind in owed.items():
            for dim, axes in enumerate(layout.dims):
                if kind == "sum" and room[dim] % mesh.ways((*axes, axis)) == 0:
                    yield appending("reduce-scatter", (axis,), dim)
    elif layout.dims == target.dims:
        axes = tuple(axis for axis, _ in target.pending if axis not in layout.used_axes)
        yield Step("mask", axes, layout, target)
        return

    for dim, axes in enumerate(misplaced):
        for count in range(1, len(axes) + 1):
            shrunk = layout.with_dim(dim, layout.dims[dim][:-count])
            yield Step("all-gather", axes[-count:], layout, shrunk)
    yield from _all_to_all(layout, wanted, misplaced, mesh)
    if not owed and any(misplaced):
        yield from _permutes(layout, target, room, mesh)


def _all_to_all(
    layout: Layout, wanted: list[Axes], misplaced: list[Axes], mesh: MeshShape
) -> Iterator[Step]:
    """Moves at once all minor axes that another dimension is ready to take."""
    moving = {axis for axes in misplaced for axis in axes}
    while True:
        leaving = [tuple(itertools.takewhile(moving.__contains__, a[::-1])) for a in misplaced]
        arriving = [tuple(itertools.takewhile(moving.__contains__, axes)) for axes in wanted]
        able = set(itertools.chain(*leaving)) & set(itertools.chain(*arriving))
        if able == moving:
            break
        moving = able
    if moving:
        dims = (
            tuple(axis for axis in have if axis not in moving) + new
            for have, new in zip(layout.dims, arriving, strict=True)
        )
        yield Step("all-to-all", mesh.ordered(moving), layout, Layout(dims, layout.pending))


def _permutes(layout: Layout, target: Layout, room: Shape, mesh: MeshShape) -> Iterator[Step]:
    """Straight to the target, or to the target with surplus axes left minor, to be gathered."""
    with_surplus = tuple(
        want + tuple(axis for axis in have if axis not in target.split_axes)
        for have, want in zip(layout.dims, target.dims, strict=True)
    )
    for dims in dict.fromkeys((target.dims, with_surplus)):
        after = Layout(dims, layout.pending)
        changed = [(a, b) for a, b in zip(layout.dims, dims, strict=True) if a != b]
        nested = all(
            mesh.ways(a) % mesh.ways(b) == 0 or mesh.ways(b) % mesh.ways(a) == 0 for a, b in changed
        )
        fits = after.fault(room, mesh) is None
        if changed and nested and fits and _pieces(layout, after, mesh) <= MAX_PERMUTES:
            axes = mesh.ordered(axis for a, b in changed for axis in a + b)
            yield Step("collective-permute", axes, layout, after)
