"""Writes the forward layers, the loss and the backward layers as one run of ticks: 1F1B.

All stages tick together, so the ticks in which none goes backwards yet, and those in which none
goes forwards any more, are loops of their own. Nothing waits for a permute until the next tick.
The loss is no stage's own: all of them share it out, as they do the queues of the first stage.
"""

from __future__ import annotations

import functools
from collections.abc import Iterable, Mapping

import jax.numpy as jnp
from jax import Array, lax

from autopar.ir.program import Op, Origin, Value
from autopar.ir.scan import Scan
from autopar.ir.transform import edit
from autopar.spmd.graph import Graph
from autopar.spmd.rewriter import Rewriter
from autopar.transforms.pipeline.control import add_if, add_scan
from autopar.transforms.pipeline.edges import Edges
from autopar.transforms.pipeline.head import Head
from autopar.transforms.pipeline.loops import Pipelined, Tick, joined
from autopar.transforms.pipeline.schedule import Alternating
from autopar.transforms.pipeline.stacks import put_row, take_row
from autopar.transforms.tiling import rows
from autopar.transforms.tiling.body import (
    PieceWriter,
    Setting,
    accumulate,
    start_of,
    write_piece,
)
from autopar.transforms.tiling.cuts import Cut, Share
from autopar.transforms.tiling.loops import Loop
from autopar.traversal import reachable

State = dict[Value, Value]  # what the ticks carry, by the result that each stands for


def alternate(head: Head, layers: Mapping[Scan, Loop], edges: Edges, graph: Graph) -> None:
    """Edits the block in place. All that the three parts read comes before them."""
    block, first = head.loop.block, head.forward.op
    parts = {first, *head.loop.ops, head.backward.op}
    read = reachable(parts, lambda op: filter(None, (x.producer for x in op.operands)))
    early = {*read, *block.ops[: block.ops.index(first)]} - parts
    order = sorted(block.ops, key=lambda op: op not in early)
    made: State = {}

    def visit(op: Op, operands: list[Value]) -> list[Value] | None:
        if op is first:
            made.update(_Ticks(head, layers, edges, graph).write())
        return [made.get(y, y) for y in op.results] if op in parts else None

    edit(block, visit, edges.out, order=order)


class _Ticks:
    def __init__(self, head: Head, layers: Mapping[Scan, Loop], edges: Edges, graph: Graph) -> None:
        assert isinstance(edges.table, Alternating)
        self.head, self.edges, self.table, self.out = head, edges, edges.table, edges.out
        self._layers, self._graph, self._leaving = layers, graph, set(head.loop.leaving)
        cut = (y for y in head.forward.results.ys if isinstance(head.loop.made.get(y), Cut))
        self._rings = set(cut) - self._leaving
        self.passes = self.forward, self.backward = [*map(self._pass, head[:2])]
        self.origin = self.forward.origin
        within = {head.forward.op, *head.loop.ops}
        self.given = {
            each: [x if x.producer in within else each.given(at) for at, x in enumerate(operands)]
            for each in self.passes
            for operands in [each.scan.op.operands]
        }
        self._from_head = {x for x in head.backward.operands.carries if x.producer in within}
        self._stacks: dict[tuple[Value, Cut], Value] = {}  # of what the loss reads, by micro-batch
        # A moving carry that is read afterwards is collected in a queue.
        self._queues = {
            y: y.like() for each in self.passes for y in self._moving(each) if y in self._leaving
        }

    def _pass(self, scan: Scan) -> Pipelined:
        piece = write_piece(self._layers[scan], self.table.microbatches, self._graph)
        return Pipelined(scan, piece, self.edges, self._rings)

    def _moving(self, each: Pipelined) -> list[Value]:
        return [each.scan.op.results[at] for at in each.moving]

    def write(self) -> State:
        """Adds the ops, and gives what stands in for the results that are read afterwards."""
        table, state = self.table, self._starts(self.forward)
        state |= self._loop(range(table.lag), state, state, forwards=True, backwards=False)
        late = self._starts(self.backward)
        state |= late | self._starts_of_head()
        state |= self._loop(range(table.lag, table.ticks), state, state, True, True)
        last = range(table.ticks, table.ticks + table.lag)
        state |= self._loop(last, state, late, forwards=False, backwards=True)
        return {y: self._result(y, state) for y in self.head.loop.leaving}

    def _starts(self, each: Pipelined) -> State:
        results, state = each.scan.op.results, {}
        for at in each.moving:
            y, row = results[at], each.piece.body.outputs[at]
            state[y] = each.zeros(self.out, row.shape, row.dtype)
            if y in self._queues:
                state[self._queues[y]] = self._empty_queue(row)
        return state | {results[at]: each.empty_stack(at) for at in each.kept}

    def _starts_of_head(self) -> State:
        state, loop = {}, self.head.loop
        for y in (y for op in loop.ops for y in op.results if y in self._leaving):
            if isinstance(share := loop.made.get(y), Cut):
                row = Value(share.shape(y.shape, self.table.microbatches), y.dtype)
                state[y] = self._empty_queue(row)
            else:
                total, _ = accumulate(
                    Rewriter(self.out.mesh, self.out.rules), y, share, self.origin
                )
                state[y] = start_of(self.out, total, share, self.origin)
        return state

    def _empty_queue(self, row: Value) -> Value:
        queue = Value((self.table.microbatches, *row.shape), row.dtype)
        return start_of(self.out, queue, None, self.origin)

    def _result(self, y: Value, state: State) -> Value:
        share: Share = self.head.loop.made.get(y)
        if each := next((x for x in self.passes if x.scan.op is y.producer), None):
            at = each.scan.op.results.index(y)
            if y not in self._queues:
                return each.result(at, state[y])
            whole, y = functools.partial(joined, each.piece.results[at]), self._queues[y]
        elif isinstance(share, Cut):
            whole = functools.partial(joined, share)
        else:
            whole = functools.partial(lax.convert_element_type, new_dtype=y.dtype)
        origin = y.producer.origin if y.producer else self.backward.origin
        return self.out.call(whole, [state[y]], origin)[0]

    def _loop(
        self, ticks: range, state: State, carried: Iterable[Value], forwards: bool, backwards: bool
    ) -> State:
        names, origin = list(carried), (self.backward if backwards else self.forward).origin

        def tick(out: Rewriter, number: Value, carries: list[Value]) -> list[Value]:
            now = state | dict(zip(names, carries, strict=True))
            early, late = out.call(
                lambda x: (x + ticks.start, x + (ticks.start - self.table.lag)), [number], origin
            )
            cotangents: State = {}
            if backwards:
                self._pass_on(out, self.backward, now)
            if forwards:
                self._run(out, self.forward, early, now, {})
                ends = {y: now[y] for y in self._moving(self.forward)}
                self._pass_on(out, self.forward, now)
                cotangents = self._loss(out, early, ends, now) if backwards else {}
            if backwards:
                self._run(out, self.backward, late, now, cotangents)
            return [now[name] for name in names]

        starts = [state[name] for name in names]
        ends = add_scan(self.out, len(ticks), starts, tick, origin, pipeline=self.table)
        return dict(zip(names, ends, strict=True))

    def _pass_on(self, out: Rewriter, each: Pipelined, now: State) -> None:
        moving = self._moving(each)
        now.update(zip(moving, each.passed_on(out, [now[y] for y in moving]), strict=True))

    def _run(
        self, out: Rewriter, each: Pipelined, tick: Value, now: State, cotangents: State
    ) -> None:
        """One group of layers on every stage."""
        scan, given = each.scan, [now.get(x, x) for x in self.given[each]]
        *position, is_new = each.on_stage(out, functools.partial(self._position, each), tick)
        entering = self._at_end(out, tick, first=True)[0]
        names, state = [scan.op.results[at] for at in (*each.moving, *each.kept)], []
        for at, y in zip(each.moving, names, strict=False):
            x = scan.operands.carries[at]
            new = cotangents.get(x)  # the last ticks have none, and start nothing
            if x not in self._from_head:
                new = take_row(out, given[each.consts + at], entering, each.origin)
            state.append(each.either(out, is_new, new, now[y]) if new else now[y])
        given[: each.consts] = each.consts_of(out, given, position[1])
        state += [now[y] for y in names[len(state) :]]
        # Each loop needs ops of its own.
        ends = self._pass(scan).layers(out, given, Tick(*position), state)
        now.update(zip(names, ends, strict=True))
        for y in filter(self._queues.__contains__, self._moving(each)):
            number, is_done = self._at_end(out, tick, first=False)
            row, queue = (
                self._of_last(out, each, self._of_all(out, each, now[y])),
                now[self._queues[y]],
            )
            old = take_row(out, queue, number, each.origin)
            (row,) = out.call(lax.select, [is_done, row, old], each.origin)
            now[self._queues[y]] = put_row(out, queue, row, number, each.origin)

    def _position(self, each: Pipelined, tick: Array) -> tuple[Array, ...]:
        """A Tick, and whether the stage starts a micro-batch on its way."""
        table = self.table
        group, number, is_busy, place = each.position(tick)
        turn = table.work(tick, place)[0]
        # The table counts along the forward pass, whichever way its scan runs.
        at = (
            (place, turn)
            if each is self.forward
            else (table.stages - 1 - place, table.repeats - 1 - turn)
        )
        kept = jnp.asarray(table.places())[(*at, number)]
        return group, number, is_busy, kept, (place == 0) & (turn == 0)

    def _at_end(self, out: Rewriter, tick: Value, first: bool) -> list[Value]:
        """The micro-batch that enters a pass, or that leaves it, and whether one does."""
        table = self.table

        def numbers(tick: Array) -> tuple[Array, Array]:
            turn, number, is_busy = table.work(tick, 0 if first else table.stages - 1)
            is_there = is_busy & (turn == (0 if first else table.repeats - 1))
            return jnp.where(is_there, number, 0), is_there

        return out.call(numbers, [tick], self.origin)

    def _of_all(self, out: Rewriter, each: Pipelined, own: Value) -> Value:
        return Edges(out, self.table).of_all_stages(own, each.origin)

    def _of_last(self, out: Rewriter, each: Pipelined, stack: Value) -> Value:
        last = 0 if each.scan.reverse else self.table.stages - 1
        return Edges(out, self.table).pick(stack, last, each.origin)

    def _loss(self, out: Rewriter, tick: Value, ends: State, now: State) -> State:
        """Runs the head on what the last stage has made, and gives the backward pass's carries."""
        loop, table, pieces = self.head.loop, self.table, self.table.microbatches
        number, is_there = self._at_end(out, tick, first=False)
        stacks = {y: self._of_all(out, self.forward, own) for y, own in ends.items()}
        results = [y for op in loop.ops for y in op.results if y in self._leaving]
        wanted = [x for x in self.head.backward.operands.carries if x in self._from_head]

        def run(out: Rewriter, state: list[Value]) -> list[Value]:
            writer = _HeadWriter(self, out, number)
            writer.values = {y: self._of_last(out, self.forward, x) for y, x in stacks.items()}
            totals = dict(zip(results, state, strict=False))
            for op in loop.ops:
                writer.add(op)
                for y in filter(totals.__contains__, op.results):
                    part, share = writer.values[y], loop.made.get(y)
                    if isinstance(share, Cut):
                        totals[y] = put_row(out, totals[y], part, number, op.origin)
                    else:
                        totals[y] = accumulate(out, part, share, op.origin, totals[y])[1]
            return [*totals.values(), *(writer.values[x] for x in wanted)]

        state = [now[y] for y in results]
        if table.repeats == 1:
            made = run(out, state)
        else:
            types = (_HeadWriter(self, out, number).typed(x, loop.made.get(x)) for x in wanted)
            state += [start_of(out, x, None, self.origin) for x in types]
            made = add_if(
                out, is_there, state, run, self.origin, pieces / (table.ticks - table.lag)
            )
        now.update(zip(results, made, strict=False))
        return dict(zip(wanted, made[len(results) :], strict=True))

    def by_micro_batch(self, value: Value, cut: Cut, origin: Origin) -> Value:
        if (value, cut) not in self._stacks:
            stack = functools.partial(rows.stacked, cut=cut, pieces=self.table.microbatches)
            (self._stacks[value, cut],) = self.out.call(stack, [value], origin)
        return self._stacks[value, cut]


class _HeadWriter(PieceWriter):
    """It reads what it lacks from the block around the ticks."""

    def __init__(self, ticks: _Ticks, out: Rewriter, number: Value) -> None:
        head = ticks.head
        super().__init__(head.loop, ticks.table.microbatches, Setting(head.within, out.mesh, ()))
        self.ticks, self.out, self.number = ticks, out, number

    def whole(self, value: Value, origin: Origin) -> Value:
        return self.values.get(value, value)

    def rows_of(self, value: Value, cut: Cut, origin: Origin) -> Value:
        if value in self.values:
            return super().rows_of(value, cut, origin)
        stack = self.ticks.by_micro_batch(value, cut, origin)
        return take_row(self.out, stack, self.numbered(), origin)
