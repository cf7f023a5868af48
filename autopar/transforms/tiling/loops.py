"""Finds the runs of ops that can be loops: the smallest around a value, and the largest."""

from __future__ import annotations

import functools
import math
from collections.abc import Callable, Collection, Iterable, Iterator, Mapping
from typing import NamedTuple, cast

from autopar.analysis.dimensions import Dim, ends_of
from autopar.ir.program import Op, Origin, Program, Value
from autopar.ir.scan import Tiling
from autopar.spmd.graph import Graph
from autopar.spmd.rule import Slot
from autopar.transforms.tiling.cuts import Cut, Share, cut_step, sum_step
from autopar.transforms.tiling.propagation import Index, Spread
from autopar.traversal import reachable


class Loop(NamedTuple):
    """A connected run of ops in one block that can run piece by piece along one factor."""

    start: Dim  # from which it was found
    size: int  # of the factor; a count of pieces must divide it
    # Each value that then exists only a piece at a time, and its dimension that is cut. A mask
    # that is listed goes only if no other reader needs it whole.
    shrinks: dict[Value, int]
    origin: Origin  # of the largest such value
    block: Program
    ops: tuple[Op, ...]  # in the block's order
    leaving: tuple[Value, ...]  # results that are read after the loop
    # For those ops and all within them. A piece has all of what is not listed.
    made: Mapping[Value, Share]
    wanted: Mapping[Slot, Share]
    by_position: frozenset[Op]

    def walk(self) -> Iterator[Op]:
        return (inner for op in self.ops for inner in op.walk())

    @property
    def cut_bytes(self) -> int:
        return sum(value.nbytes for value in self.shrinks)

    @property
    def tiling(self) -> Tiling:
        """A loop over most of the step is found from an argument, and others from a result."""
        return "micro-batches" if self.start[0].producer is None else "chunks"


class Loops:
    """Indexes a program once. Finding a loop around a value then costs about that loop's size."""

    def __init__(self, graph: Graph) -> None:
        self.index = Index(graph)
        self.along = functools.cache(self._along)

    def around(self, value: Value) -> list[Loop]:
        """For each dimension that allows it, the smallest loop that holds the value's whole life
        and that of the values as large as it that it is connected to."""
        return [loop for dim in range(value.ndim) if (loop := self.along(value, dim))]

    def tied_to(self, value: Value) -> Iterator[Value]:
        """The values of its size that are in any loop around it, and so have the same loops."""
        graph = self.index.graph

        def neighbours(x: Value) -> Iterator[Value]:
            ops = (node.op for node, _ in ends_of(graph, x) if node.role == "op")
            near = (y for op in ops for y in (*op.operands, *op.results) if y.size == value.size)
            return (y for y in near if y.producer and not self.index.light_maker(y))

        return reachable([] if self.index.light_maker(value) else [value], neighbours)

    @functools.cached_property
    def micro_batches(self) -> list[Loop]:
        """The loops that hold most of the program's work, its backward pass included."""
        covered: set[tuple[Value, Cut]] = set()
        program, flops = self.index.program, self._flops()
        loops = []
        for value in program.inputs:
            for dim in range(value.ndim):
                if (value, Cut(dim)) not in covered:
                    spread = Spread(self.index, program, value, Cut(dim))
                    covered |= spread.seen
                    loops.append(self._largest(spread, flops))
        return [loop for loop in loops if loop]

    def of_ops(self, ops: Collection[Op], spread: Spread) -> Loop | None:
        """A loop around these ops, which the spread has gone through."""
        return self._loop(spread, set(ops))

    def _flops(self) -> dict[Op, float]:
        """In a program with no matmul, the elements that each op makes stand in for them."""
        flops = {op: self.index.flops(op) for op in self.index.program.ops}
        return flops if any(flops.values()) else {op: _computed(op) for op in flops}

    def _along(self, value: Value, dim: int) -> Loop | None:
        """The loop around a result, or over most of the program from an argument."""
        index, maker = self.index, value.producer
        if maker is None:
            return next((x for x in self.micro_batches if x.start == (value, dim)), None)
        block, ops = index.block_of[maker], {maker}
        while True:
            spread = Spread(index, block, value, Cut(dim), self._large_or_among(value.size, ops))
            large = [y for op in spread.reached for y in op.results if y.size >= value.size]
            users = {
                op for y in large if isinstance(spread.made(y), Cut) for op in index.users(y, block)
            }
            if None in users or spread.made(value) != Cut(dim):
                return None
            hull = self._between({*ops, *spread.reached, *filter(None, users)}, block)
            if hull == ops:
                break
            ops = hull
        if not all(spread.runs(op) and self.follows(op, ops, spread) for op in ops):
            return None
        return self._loop(spread, ops)

    def _large_or_among(self, size: int, ops: Collection[Op]) -> Callable[[Op, Value], bool]:
        """An input of the block is there anyway and a mask is made again, so neither draws in its
        other readers."""

        def enters(op: Op, through: Value) -> bool:
            is_large = through.size >= size and through.producer is not None
            return op in ops or (is_large and not self.index.light_maker(through))

        return enters

    def _between(self, ops: set[Op], block: Program) -> set[Op]:
        """These ops, and all on a path from one of them to another."""
        index = self.index
        last = max(map(index.position.__getitem__, ops))

        def readers(op: Op) -> Iterator[Op]:
            users = (user for y in op.results for user in index.users(y, block))
            return (user for user in users if user and index.position[user] <= last)

        later = set(reachable(ops, readers))
        return set(reachable(ops, lambda op: later.intersection(x.producer for x in op.operands)))

    def follows(self, op: Op, inside: Collection[Op], spread: Spread) -> bool:
        """Whether one piece of the ops `inside` gives this op all that it needs of them."""
        reader = self.index.graph.reader
        return all(
            spread.joins(x, reader[op, position])
            for position, x in enumerate(op.operands)
            if x.producer in inside
        )

    def _largest(self, spread: Spread, flops: dict[Op, float]) -> Loop | None:
        """From the first heavy ops on, all that one piece can do. What leads up to them joins only
        if nothing else reads it, so a count of labels is ready before the loop starts."""
        heavy = {op for op in spread.reached if flops[op]}
        half = sum(flops.values()) / 2
        if sum(flops[op] for op in heavy) <= half:
            return None
        inside: set[Op] = set()
        after: set[Op] = set()
        for op in spread.block.ops:
            makers = {x.producer for x in op.operands}
            if op in heavy or makers & inside or makers & after:
                fits = not makers & after and spread.runs(op) and self.follows(op, inside, spread)
                (inside if fits else after).add(op)
        if any(op.origin.backward for op in heavy & after):
            return None
        if sum(flops[op] for op in heavy & inside) <= half:
            return None
        ops = self._between(inside & spread.reached.keys(), spread.block)
        return self._loop(spread, self.with_feeders(ops, spread))

    def with_feeders(self, ops: Collection[Op], spread: Spread) -> set[Op]:
        """These ops, and those that make pieces for nothing else."""
        found = set(ops)
        for op in reversed(spread.block.ops):
            if op in spread.reached and op not in found and self._only_feeds(op, found, spread):
                found.add(op)
        return found

    def _only_feeds(self, op: Op, ops: Collection[Op], spread: Spread) -> bool:
        index = self.index
        return spread.runs(op) and all(
            index.owner(end.node, spread.block) in ops and spread.joins(y, end)
            for y in op.results
            for end in index.graph.used_by[y]
        )

    def _merge_sums(self, ops: set[Op], spread: Spread) -> None:
        """Takes in what only adds, turns or widens the loop's sums, so that it keeps fewer."""
        index, block = self.index, spread.block

        def is_private_sum(x: Value) -> bool:
            return x.producer in ops and spread.made(x) == "sum" and len(index.users(x, block)) == 1

        pending = sorted(ops, key=index.position.__getitem__)
        while pending:
            for value in filter(is_private_sum, pending.pop().results):
                ((node, position),) = index.graph.used_by[value]
                op = node.op
                if op in ops or index.owner(node, block) is not op or op.result_pin:
                    continue
                if len(op.results) != 1 or not all(map(is_private_sum, op.operands)):
                    continue
                keeps_all = op.results[0].size == value.size and index.may_repeat(op)
                step = sum_step(node, position) if node.signature.linear and keeps_all else None
                if step and all(step.operands):
                    spread.steps[node] = step
                    ops.add(op)
                    pending.append(op)

    def _loop(self, spread: Spread, ops: set[Op]) -> Loop | None:
        index, block = self.index, spread.block
        self._merge_sums(ops, spread)
        order = tuple(sorted(ops, key=index.position.__getitem__))
        steps = {n: spread.steps[n] for op in order for n in index.nodes(op) if n in spread.steps}
        results = (y for op in order for y in op.results)
        leaving = tuple(y for y in results if not ops.issuperset(index.users(y, block)))
        made = {y: share for node in steps for y in node.op.results if (share := spread.made(y))}
        shrinks = {y: share.dim for y, share in made.items() if isinstance(share, Cut)}
        for value in leaving:
            shrinks.pop(value, None)
        size = math.gcd(*(step.size for step in steps.values()))
        if size < 2 or not shrinks:
            return None
        wanted = {slot: spread.wanted(index.graph.reader[slot]) for slot in _slots(order)}
        origin = index.graph.made_by[max(shrinks, key=lambda y: y.nbytes)].node.op.origin
        for op in order:
            for position, x in enumerate(op.operands):
                if x.producer not in ops:
                    shrinks.update(self._remade(x, wanted[op, position]))
        by_position = frozenset(node.op for node, step in steps.items() if step.by_position)
        return Loop(
            spread.start, size, shrinks, origin, block, order, leaving, made, wanted, by_position
        )

    def _remade(self, value: Value, share: Share) -> Iterator[tuple[Value, int]]:
        """The light values of which a piece makes its own rows, and so needs no whole."""
        index = self.index
        if isinstance(share, Cut) and (op := index.light_maker(value)):
            node = index.graph.made_by[op.results[0]].node
            if step := cut_step(node, len(op.operands), share, index.rules):
                yield from ((x, share.dim) for x in (value, *op.results))
                for operand, own in zip(op.operands, step.operands, strict=True):
                    yield from self._remade(operand, own)


def loops_of(graph: Graph) -> Loops:
    """Kept with the graph, so that `propose` and `apply` find each loop once."""
    if Loops not in graph.analyses:
        graph.analyses[Loops] = Loops(graph)
    return cast(Loops, graph.analyses[Loops])


def _computed(op: Op) -> float:
    """An op that only widens its operands, or has none, does no work that a piece would share."""
    made, read = (max((x.size for x in side), default=0) for side in (op.results, op.operands))
    return made if made <= read else 0


def _slots(ops: Iterable[Op]) -> Iterator[Slot]:
    for op in ops:
        yield from ((op, position) for position in range(len(op.operands)))
        for region in op.regions:
            yield from ((region, position) for position in range(len(region.outputs)))
            yield from _slots(region.ops)
