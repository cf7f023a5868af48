"""Writes one scan over layers as a loop over ticks, around a loop over a stage's layers."""

from __future__ import annotations

import dataclasses
import functools
from collections.abc import Callable, Container, Sequence
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
from jax import Array, lax

from autopar.analysis.layers import summed_carries
from autopar.ir import divergence
from autopar.ir.program import Op, Origin, Value
from autopar.ir.scan import Scan
from autopar.ops.primitive import widened
from autopar.spmd.rewriter import Rewriter
from autopar.transforms.pipeline.control import add_scan
from autopar.transforms.pipeline.edges import Edges
from autopar.transforms.pipeline.stacks import add_row, put_row, take_row
from autopar.transforms.tiling import rows
from autopar.transforms.tiling.body import Piece
from autopar.transforms.tiling.cuts import Cut, Share


class Tick(NamedTuple):
    """Scalars, which differ from stage to stage."""

    group: Value  # of layers
    number: Value  # of the micro-batch
    is_busy: Value
    place: Value | None = None  # of its residuals, in the stacks that have room for only a few


class _Layer(NamedTuple):
    """Scalars too. A stage in the bubble writes to a stack's spare row."""

    row: Value
    cut_row: Value
    written_row: Value
    written_cut_row: Value
    is_real: Value  # and not padding
    counts: Value


class Pipelined:
    """Micro-batches wait in a queue on the first stage, and return to it from the last. A carry
    that only adds up a sum over the batch does not travel: each stage keeps its own."""

    def __init__(
        self, scan: Scan, piece: Piece, edges: Edges, rings: Container[Value] = ()
    ) -> None:
        """`rings` are the stacks in which a micro-batch takes the place of one that is done."""
        self.scan, self.piece, self.edges, self.table = scan, piece, edges, edges.table
        at = scan.op.origin
        self.origin = Origin(at.source, at.scope, at.backward, recomputed=at.recomputed)
        self.inside = edges.inside(self.origin)
        self.consts, self.carries, _ = map(len, scan.operands)
        summed = summed_carries(scan, edges.out.rules)
        # Positions among the scan's results.
        self.moving = [
            at for at, adds in enumerate(summed) if not adds or piece.results[at] != "sum"
        ]
        self.kept = [at for at in range(len(scan.op.results)) if at not in self.moving]
        self.rings = rings

    def write(self) -> list[Value]:
        """Adds the ops, and gives what stands in for the scan's results."""
        out, table = self.edges.out, self.table
        given = [self.given(at) for at in range(len(self.scan.op.operands))]
        queues = [given[self.consts + at] for at in self.moving]
        starts = [*queues, *(self.zeros(out, x.shape[1:], x.dtype) for x in queues)]
        starts += map(self.empty_stack, self.kept)
        tick = functools.partial(self._tick, given)
        ends = add_scan(out, table.ticks, starts, tick, self.inside, pipeline=table)
        own = dict(zip(self.moving, ends, strict=False))
        own.update(zip(self.kept, ends[2 * len(queues) :], strict=True))
        return [self.result(at, own[at]) for at in range(len(own))]

    def given(self, at: int) -> Value:
        """An operand, as a stage keeps it."""
        out, x, share = self.edges.out, self.scan.op.operands[at], self.piece.operands[at]
        count = self.table.microbatches
        if at >= self.consts + self.carries:
            return self.edges.own_layers(x, share, self.origin)
        if isinstance(share, Cut):
            return out.call(lambda x: rows.stacked(x, share, count), [x], self.origin)[0]
        if at - self.consts in self.moving:
            return out.call(functools.partial(_for_each, share, count), [x], self.origin)[0]
        return x

    def empty_stack(self, at: int) -> Value:
        row, share, count = self.piece.body.outputs[at], self.piece.results[at], self.table.rows
        dtype = row.dtype
        if share == "sum":
            count = 1 if at < self.carries else count
            dtype = widened(dtype) if jnp.issubdtype(dtype, jnp.inexact) else dtype
        elif self.scan.op.results[at] in self.rings:
            count = round(count * self.table.held) + 1
        else:
            count = count * (self.table.microbatches if share else 1) + 1
        return self.zeros(self.edges.out, (count, *row.shape), dtype)

    def result(self, at: int, own: Value) -> Value:
        edges, share, like = self.edges, self.piece.results[at], self.scan.op.results[at]
        if at >= self.carries:
            return edges.all_layers(own, share, like, self.origin)
        if at not in self.moving:
            terms = [self.scan.op.operands[self.consts + at], edges.of_all_stages(own, self.origin)]
            return edges.out.call(_total, terms, self.origin)[0]
        first = self.table.stages - 1 if self.scan.reverse else 0
        queue = edges.of_stage(own, first, self.origin)
        return edges.out.call(functools.partial(joined, share), [queue], self.origin)[0]

    def _tick(
        self, given: Sequence[Value], out: Rewriter, tick: Value, state: list[Value]
    ) -> list[Value]:
        inside, count = self.inside, len(self.moving)
        queues, arrived, stacks = state[:count], state[count : 2 * count], state[2 * count :]
        *now, is_first, arriving, arrives = self.on_stage(out, self._numbers_of_tick, tick)
        consts = self.consts_of(out, given, now[1])
        carries = [
            self.either(out, is_first, take_row(out, queue, now[1], inside), x)
            for queue, x in zip(queues, arrived, strict=True)
        ]
        ends = self.layers(out, [*consts, *given[self.consts :]], Tick(*now), [*carries, *stacks])
        arrived = self.passed_on(out, ends[:count])

        def returned(queue: Value, x: Value) -> Value:
            row = self.either(out, arrives, x, take_row(out, queue, arriving, inside))
            return put_row(out, queue, row, arriving, inside)

        return [*map(returned, queues, arrived), *arrived, *ends[count:]]

    def consts_of(self, out: Rewriter, given: Sequence[Value], number: Value) -> list[Value]:
        """Those of one micro-batch."""
        return [
            take_row(out, x, number, self.inside) if share else x
            for x, share in zip(given[: self.consts], self.piece.operands, strict=False)
        ]

    def layers(
        self, out: Rewriter, given: Sequence[Value], now: Tick, state: list[Value]
    ) -> list[Value]:
        """Runs a group of layers. `state` has the moving carries, and then all that is kept."""
        layer, reverse = functools.partial(self._layer, given, now), self.scan.reverse
        return add_scan(out, self.table.group, state, layer, self.inside, reverse=reverse)

    def passed_on(self, out: Rewriter, carries: Sequence[Value]) -> list[Value]:
        table, step = self.table, -1 if self.scan.reverse else 1
        ring = [(stage, (stage + step) % table.stages) for stage in range(table.stages)]
        pass_on = functools.partial(lax.ppermute, axis_name=table.axis, perm=ring)
        return [self.on_stage(out, pass_on, x)[0] for x in carries]

    def position(self, tick: Array) -> tuple[Array, ...]:
        """This stage's group of layers, its micro-batch, whether it has one, and its place in
        line."""
        table, reverse = self.table, self.scan.reverse
        stage, last = lax.axis_index(table.axis), table.stages - 1
        place = last - stage if reverse else stage
        turn, number, is_busy = table.work(tick, place)
        turn, number = jnp.where(is_busy, turn, 0), jnp.where(is_busy, number, 0)
        group = (table.repeats - 1 - turn if reverse else turn) * table.stages + stage
        return group, number, is_busy, place

    def _numbers_of_tick(self, tick: Array) -> tuple[Array, ...]:
        """With whether it is the first stage, and what the last one is working on, if anything."""
        *now, place = self.position(tick)
        _, arriving, arrives = self.table.work(tick, self.table.stages - 1)
        return *now, place == 0, jnp.where(arrives, arriving, 0), arrives

    def _numbers_of_layer(
        self, at: Array, group: Array, number: Array, is_busy: Array
    ) -> tuple[Array, ...]:
        table = self.table
        row, is_real = table.slot(group) * table.group + at, group * table.group + at < table.layers
        cut_row, cut_rows = number * table.rows + row, table.microbatches * table.rows
        written = jnp.where(is_busy, row, table.rows), jnp.where(is_busy, cut_row, cut_rows)
        return row, cut_row, *written, is_real, is_real & is_busy

    def _row_in_ring(self, at: Array, place: Array, is_busy: Array) -> Array:
        table = self.table
        return jnp.where(is_busy, place * table.group + at, round(table.rows * table.held))

    def _layer(
        self, given: Sequence[Value], now: Tick, out: Rewriter, at: Value, state: list[Value]
    ) -> list[Value]:
        """Rows are read as late and written as early as they can be."""
        piece, inside, body = self.piece, self.inside, self.piece.body
        here = _Layer(*out.call(self._numbers_of_layer, [at, *now[:3]], inside))
        in_ring = now.place and out.call(self._row_in_ring, [at, now.place, now.is_busy], inside)[0]
        operands, results = self.scan.op.operands, self.scan.op.results
        old = dict(zip((*self.moving, *self.kept), state, strict=True))
        new, places = dict(old), {x: at for at, x in enumerate(body.inputs)}

        @functools.cache
        def read(x: Value) -> Value:
            if (at := places.get(x)) is None:
                return now.number if x is piece.number else x
            if at < self.consts:
                return given[at]
            if at >= self.consts + self.carries:
                is_weight = not piece.operands[at]
                row = here.row if is_weight else here.cut_row
                row = in_ring if in_ring and operands[at] in self.rings else row
                return take_row(out, given[at], row, inside, is_weight)
            moves = at - self.consts in self.moving
            return old[at - self.consts] if moves else self.zeros(out, x.shape, x.dtype)

        def store(at: int) -> None:
            y, share = read(body.outputs[at]), piece.results[at]
            if at in self.moving:
                is_padded = self.table.layers % (self.table.stages * self.table.repeats)
                new[at] = self.either(out, here.is_real, y, old[at]) if is_padded else y
            elif share == "sum":  # an index past the end is clamped, as for a carry's one row
                new[at] = add_row(out, old[at], y, here.row, here.counts, inside)
            else:
                row = here.written_cut_row if share else here.written_row
                row = in_ring if in_ring and results[at] in self.rings else row
                new[at] = put_row(out, old[at], y, row, inside)

        self._mark_ops()
        waiting: dict[Op | None, list[int]] = {}
        for position, y in enumerate(body.outputs):
            waiting.setdefault(y.producer, []).append(position)
        for op in (*body.ops, None):
            if op:
                op.operands = list(map(read, op.operands))
                out.add(op)
            for position in waiting.get(op, ()):
                store(position)
        return list(new.values())

    def _mark_ops(self) -> None:
        for op in self.piece.body.walk():
            share = op.origin.real_share * self.table.real_share
            op.origin = dataclasses.replace(op.origin, manual=self.inside.manual, real_share=share)
        if len(self.edges.out.mesh.axes) > 1:
            divergence.mark_all_divergent(self.piece.body.ops)

    def zeros(self, out: Rewriter, shape: Sequence[int], dtype: Any) -> Value:
        return out.call(lambda: lax.full(shape, 0, dtype), [], self.inside)[0]

    def either(self, out: Rewriter, which: Value, x: Value, y: Value) -> Value:
        return out.call(lax.select, [which, x, y], self.inside)[0]

    def on_stage(self, out: Rewriter, fn: Callable[[Array], Any], x: Value) -> list[Value]:
        """As `out.call`, for a function that names the stage axis."""
        traced = jax.make_jaxpr(fn, axis_env=[(self.table.axis, self.table.stages)])
        return out.call_traced(traced(jax.ShapeDtypeStruct(x.shape, x.dtype)), [x], self.inside)


def _total(start: Array, parts: Array) -> Array:
    return (start.astype(parts.dtype) + parts.sum((0, 1), dtype=parts.dtype)).astype(start.dtype)


def _for_each(share: Share, count: int, x: Array) -> Array:
    """A whole value, as each micro-batch has it. Of a sum, the first has it all."""
    if share == "sum":
        return jnp.concatenate([x[None], jnp.zeros((count - 1, *x.shape), x.dtype)])
    return lax.broadcast(x, (count,))


def joined(share: Share, queue: Array) -> Array:
    if isinstance(share, Cut):
        return rows.joined(queue, share)
    return queue.sum(0, dtype=queue.dtype) if share == "sum" else queue[0]
