"""Pads a slice that is slightly shorter than its source back to a size that the mesh divides.

    (x[1:] - x[:-1]).sum()  ->  mask(shift(x, 1) - x).sum()

No mesh divides those n - 1 rows. So every value that shares them is padded to n, with the real rows
at the offset where the fewest have to move.
"""

from __future__ import annotations

import heapq
import math
from collections import Counter
from collections.abc import Iterator
from fractions import Fraction
from typing import NamedTuple

from autopar import thresholds
from autopar.analysis.dimensions import Dim, ends_of, flood, places_of
from autopar.ir.program import Op, Program, Value
from autopar.passes.padding import Padded, Padder, offset_of
from autopar.rules.boxes import Splice, moved_dims
from autopar.spmd.graph import Boundary, End, Graph, Node, pin_of
from autopar.spmd.rewriter import Rewriter
from autopar.spmd.signature import can_be_summed


def pad_uneven_slices(program: Program, rewriter: Rewriter) -> None:
    shapes = (
        zip(source.shape, op.results[copy.target].shape, strict=True)
        for op in program.walk()
        for source, copy in _splice(op, rewriter).parts
    )
    if not any(_can_pad(min(x), max(x), rewriter) for pairs in shapes for x in pairs):
        return
    graph = Graph(program, Boundary(), rewriter.rules, rewriter.mesh)
    padder, seen = Padder(graph), set[Dim]()
    pending = [n.index for n in graph.nodes if n.role == "op" and _splice(n.op, rewriter).parts]
    while pending:
        for side in _sides(graph.nodes[heapq.heappop(pending)], padder):
            if side.dim in seen or not _can_pad(side.size, side.other_size, rewriter):
                continue
            region = _Region(padder, side.dim)
            seen.update(region.dims)
            if form := region.best_form():
                for node, factor in region.factors:
                    padder.set_form(node, factor, form)
                for (node, array), dim in region.borders:
                    padder.forms[node][array][dim] = form
                    heapq.heappush(pending, node.index)  # its other side may now be worth padding
    if padder.forms:
        padded = padder.program()
        program.ops, program.outputs = padded.ops, padded.outputs


def _splice(op: Op, rewriter: Rewriter) -> Splice:
    return (not op.origin.manual and Splice.of(op, rewriter)) or Splice(())


def _can_pad(size: int, padded: int, rewriter: Rewriter) -> bool:
    is_near = 0 < padded - size <= padded * thresholds.MOST_PADDING
    return is_near and rewriter.divides_better(padded, size)


class _Side(NamedTuple):
    """One dimension of the source or the target of a box that a splice copies."""

    array: int  # of the splice
    dim: Dim
    size: int
    other_size: int  # as it is padded so far
    offset: int  # with which the box would stay where it is
    row: int  # the elements that move for each row by which the offset differs


def _sides(node: Node, padder: Padder) -> Iterator[_Side]:
    arrays = (*node.op.operands, *node.op.results)
    for _, copy in _splice(node.op, padder.reader).parts:
        source = copy.source, copy.source_start
        target = len(node.op.operands) + copy.target, copy.target_start
        for (own, start), (other, theirs) in ((target, source), (source, target)):
            forms, value = padder.forms_at(End(node, other)), arrays[own]
            for dim, other_size in enumerate(padder.shape(arrays[other], forms)):
                offset = theirs[dim] + offset_of(forms, dim) - start[dim]
                row = math.prod(copy.size) // copy.size[dim]
                yield _Side(own, (value, dim), value.shape[dim], other_size, offset, row)


class _Region:
    """One dimension, through all the ops that can work with spare rows at either end."""

    def __init__(self, padder: Padder, start: Dim) -> None:
        self._padder, self._size = padder, start[0].shape[start[1]]
        self.factors: list[tuple[Node, int]] = []
        self.dims = list(flood(padder.graph, [start], self._enter))
        inside = {(end, d) for node, f in self.factors for end, _, d in places_of(node, f)}
        self.borders: list[tuple[End, int]] = []  # where a splice moves rows into it or out of it
        self._leaving: set[Value] = set()  # which other ops need unpadded
        for value, dim in self.dims:
            for at, end in enumerate(ends_of(padder.graph, value)):
                if self._moves(end.node, dim):
                    self.borders.append((end, dim))
                elif at and (end, dim) not in inside:
                    self._leaving.add(value)

    def _moves(self, node: Node, dim: int) -> bool:
        reader = self._padder.reader
        boxes = node.role == "op" and _splice(node.op, reader).parts and reader.boxes(node.op)
        return dim in moved_dims(node.op, boxes) if boxes else False

    def _enter(self, end: End, dim: int, factor: int) -> bool:
        padder, node = self._padder, end.node
        if node.role != "op" or pin_of(node) or not padder.may_change(node, factor):
            return False
        if _splice(node.op, padder.reader).parts:
            crosses = not self._moves(node, dim)
        else:
            crosses = (
                padder.reader.meaning(node.op).padding is not None
                and padder.is_alone(node, factor)
                and padder.needs_only_a_mask(node, factor)
                and all(can_be_summed(value) for _, value, _ in places_of(node, factor))
            )
        if crosses:
            self.factors.append((node, factor))
        return crosses

    def best_form(self) -> Padded | None:
        """None unless that saves more at the borders than it costs where values leave."""
        padder, reader = self._padder, self._padder.reader
        sides = [
            side
            for (node, array), dim in self.borders
            for side in _sides(node, padder)
            if (side.array, side.dim[1]) == (array, dim)
        ]
        sizes = [s.other_size for s in sides if _can_pad(self._size, s.other_size, reader)]
        if not sizes or all(_splice(node.op, reader).parts for node, _ in self.factors):
            return None
        if sum(x.nbytes for x in self._leaving) >= max(side.dim[0].nbytes for side in sides):
            return None
        size, is_heavy = min(sizes), any(node.signature.flops for node, _ in self.factors)
        if is_heavy and size - self._size > size * thresholds.MOST_OFFSET_PADDING_IN_MATMULS:
            return None
        staying = Counter[int]()
        for side in sides:
            staying[side.offset] += side.row
        offsets = sorted({min(max(offset, 0), size - self._size) for offset in staying})
        best = min(offsets, key=lambda at: sum(abs(x - at) * n for x, n in staying.items()))
        return Padded(Fraction(size, self._size), best)
