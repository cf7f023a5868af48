"""Runs part of a program in a loop, a few rows at a time, so that it holds less.

    logsumexp(x @ w, 1).sum()  ->  sum(logsumexp(rows @ w, 1).sum() for rows in split(x, 8))

A rule says which of an op's factors are free and which leave a partial sum. A connected run of ops
that share such a factor becomes a scan over pieces of it, with the sums in its carry. Over a whole
step that gives micro-batches; around logits or attention's scores, they are never held whole.
"""

from __future__ import annotations

import math
from collections.abc import Hashable, Iterable, Iterator, Sequence
from dataclasses import dataclass
from typing import NamedTuple

from autopar import thresholds
from autopar.errors import AutoparError
from autopar.ir.numbering import numbered, numbered_values, numbers_of
from autopar.ir.program import Op, Value
from autopar.sizes import divisors
from autopar.spmd.graph import Graph
from autopar.transforms.base import Transform
from autopar.transforms.tiling.loops import Loop, loops_of
from autopar.transforms.tiling.rewrite import run_all_in_pieces


class Tile(NamedTuple):
    """The loop along a dimension of a value, and into how many pieces it cuts that."""

    value: int
    dim: int
    pieces: int


@dataclass(frozen=True)
class MicroBatches(Transform):
    name = "micro-batches"
    tile: Tile  # of an argument

    @classmethod
    def propose(cls, graph: Graph, least: int) -> Iterator[MicroBatches]:
        """So many, or the next count that divides the batch. First along the dimension that cuts
        the most bytes, which is the batch as a rule."""
        for loop in sorted(loops_of(graph).micro_batches, key=lambda loop: -loop.cut_bytes):
            (value, dim), count = loop.start, _divisor(loop.size, least, graph.mesh.devices)
            yield cls(Tile(graph.program.inputs.index(value), dim, count))

    def apply(self, graph: Graph) -> Graph:
        return _tiled(graph, [self.tile])


@dataclass(frozen=True)
class Chunks(Transform):
    name = "chunks"
    tiles: tuple[Tile, ...]

    @classmethod
    def propose(cls, graph: Graph, room: float, batches: Sequence[Loop] = ()) -> Chunks | None:
        """A loop around each large value that can have one, with `room` bytes to work in.

        A pipeline needs the `batches` of its layers for its own micro-batches.
        """
        loops, numbers = loops_of(graph), numbers_of(numbered_values(graph.program))
        tiles: list[Tile] = []
        seen: set[Value] = set()
        taken: set[Op] = set()
        failed: set[Hashable] = set()  # what fails in one layer fails in its like
        for value in large_values(graph, room):
            if value in seen or _likeness(graph, value) in failed:
                continue
            if not (around := loops.around(value)):
                failed.update(_likeness(graph, x) for x in loops.tied_to(value))
            seen.update(other for loop in around for other in loop.shrinks)
            wanted = math.ceil(value.nbytes / graph.mesh.devices / (thresholds.CHUNK * room))
            batch = [layers.made.get(value) for layers in batches]
            free = [x for x in around if taken.isdisjoint(x.walk()) and x.made[value] not in batch]
            # The leading dimension is the batch, as a rule, which the devices want for themselves.
            free.sort(key=lambda x: (x.size < wanted, x.shrinks[value] == 0, _carried(x), -x.size))
            for loop in free[:1]:
                tiles.append(Tile(numbers[value], loop.start[1], _divisor(loop.size, wanted, 1)))
                taken.update(loop.walk())
        return cls(tuple(tiles)) if tiles else None

    def apply(self, graph: Graph) -> Graph:
        return _tiled(graph, self.tiles)


def large_values(graph: Graph, room: float) -> list[Value]:
    """The largest first. A stack of layers is left to recomputation."""
    made = (node for node in graph.nodes if node.role == "op" and not node.traits.cheap)
    least = thresholds.LARGE_VALUE * room * graph.mesh.devices
    large = [y for node in made for y in node.op.results if y.ndim and y.nbytes > least]
    return sorted(large, key=lambda value: -value.nbytes)


def _likeness(graph: Graph, value: Value) -> Hashable:
    """Equal for the same value of layers that are computed and read alike."""
    nodes = (graph.made_by[value].node, *(user for user, _ in graph.used_by[value]))
    origins = ((node.kind, node.op.origin) for node in nodes)
    return tuple((kind, at.source, at.backward, at.recomputed) for kind, at in origins)


def _tiled(graph: Graph, tiles: Iterable[Tile]) -> Graph:
    loops, values, chosen = loops_of(graph), numbered_values(graph.program), []
    for number, dim, pieces in tiles:
        value = numbered(values, number, "value")
        if dim not in range(value.ndim) or not (loop := loops.along(value, dim)):
            raise AutoparError(f"Dimension {dim} of {value} cannot run in pieces.")
        chosen.append((loop, pieces))
    return graph.with_program(run_all_in_pieces(loops.index, chosen))


def _carried(loop: Loop) -> int:
    """The bytes of the sums that every piece reads and writes."""
    return sum(value.nbytes for value in loop.leaving if isinstance(loop.made.get(value), str))


def _divisor(size: int, least: int, devices: int) -> int:
    """If possible one whose pieces can still be split over as many of the devices as the whole."""
    counts = [count for count in divisors(size) if max(least, 2) <= count < size]
    even = (count for count in counts if size // count % math.gcd(size, devices) == 0)
    return next(even, counts[0] if counts else size)
