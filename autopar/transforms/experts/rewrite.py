"""Copies a program, with each sort that was tracked, and all that is in its order, in blocks."""

from __future__ import annotations

import dataclasses
from collections.abc import Callable, Sequence
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array, lax
from jax.sharding import PartitionSpec

from autopar.ir.program import Op, Program, Value
from autopar.ir.scan import pass_in, prune
from autopar.ir.transform import transform
from autopar.layouts.specs import Pin
from autopar.passes.cheap_ops import copy_cheap_ops
from autopar.passes.rewriting import rewrite_and_merge
from autopar.spmd.placement import Placement
from autopar.spmd.rewriter import Rewriter
from autopar.spmd.routing import Groups, Rows, Sort
from autopar.spmd.rule import value_at
from autopar.spmd.site import Site
from autopar.transforms.experts.blocks import Blocks, put, take
from autopar.transforms.experts.facts import Path
from autopar.transforms.experts.tracking import Order, Role, Tag, Tracker
from autopar.transforms.tiling.cuts import Cut, resizing


def regrouped(writer: Writer) -> Program:
    """`writer` is that of the whole program."""
    graph, program = writer.tracked.graph, writer.write()
    for block in list(program.blocks()):
        for tidy in (rewrite_and_merge, copy_cheap_ops):
            block.drop_dead_ops()
            tidy(block, Rewriter(graph.mesh, graph.rules))
        block.drop_dead_ops()
    prune(program)  # such as the sizes of the whole batch's groups
    return program


class Writer:
    """Of one block."""

    def __init__(self, tracked: Tracker, block: Program, inputs: list[Value]) -> None:
        self.tracked, self.facts, self.block = tracked, tracked.facts, block
        self.out = Rewriter(tracked.graph.mesh, tracked.graph.rules)
        self.values = dict(zip(block.inputs, inputs, strict=True))
        # What travels with sorted values: each block's sizes, and with shares, its count of rows.
        self.counts: dict[tuple[Order, Path], list[Value]] = {}

    def write(self) -> Program:
        orders, ops = self.tracked.orders, dict[Op, None]()
        for op in self.block.ops:
            ops.update(dict.fromkeys([*((orders[op].early or ()) if op in orders else ()), op]))
        return transform(self.block, self._visit, self.out, self.values, ops)

    def _of_region(self, region: Program, inputs: list[Value]) -> Writer:
        return Writer(self.tracked, region, inputs)

    def _blocks(self, op: Op, order: Order, operands: list[Value]) -> Blocks:
        """Those in which an op runs. It may put other forms of the operands in their place."""
        shares = (self.tracked.shares,) if self.tracked.shares > 1 else ()
        return Blocks(shares, order.groups, order.rows // order.groups)

    def _counts(self, op: Op, tag: Tag) -> list[Value]:
        """Of the blocks in which products run."""
        return self.counts[tag.run]

    def _needs_zeros(self, order: Order) -> bool:
        """Whether anything may read a product's rows after its last group."""
        return True

    def _visit(self, op: Op, operands: list[Value]) -> Sequence[Value]:
        if (role := self.tracked.roles.get(op)) is Role.DEAD:
            return op.results  # which only other dead ops read
        return self._in_blocks(op, role, operands) if role else self._copy(op, operands)

    def _copy(self, op: Op, operands: list[Value]) -> list[Value]:
        """A tagged value that crosses a port changes its shape on both sides."""
        tags, ports = self.tracked.tags, self.out.traits(op).ports
        if not ports:
            return self.out.add(op.copy(operands, [y.like() for y in op.results]))
        sources = {y: value_at(port.sources[0]) for port in ports(op) for y in port.targets}

        def across(y: Value, side: Writer) -> Value:
            return _crossed(side.values[sources[y]], sources[y], y) if y in tags else y.like()

        inner = [self._of_region(r, [across(x, self) for x in r.inputs]) for r in op.regions]
        given: list[tuple[Value, Value]] = []
        for writer in inner:
            for x in writer.block.inputs:
                if x in tags and tags[x].run not in writer.counts:
                    outside = self.counts[tags[sources[x]].run]
                    inside = [_crossed(each, sources[x], x) for each in outside]
                    writer.counts[tags[x].run] = inside
                    given += zip(outside, inside, strict=True)
        regions = tuple(writer.write() for writer in inner)
        results = [across(y, inner[0] if inner else self) for y in op.results]
        all_results = list(results)
        for y in op.results:
            if y in tags and tags[y].run not in self.counts:
                inside = inner[0].counts[tags[sources[y]].run]
                self.counts[tags[y].run] = [_crossed(each, sources[y], y) for each in inside]
                regions[0].outputs += inside
                all_results += self.counts[tags[y].run]
        new = op.copy(operands, all_results, regions)
        for theirs, ours in given:
            if theirs.ndim == ours.ndim:
                pass_in(new, theirs, [ours])
            else:
                new.operands.append(theirs)
                regions[0].inputs.append(ours)
        self.out.add(new)
        return results

    def _in_blocks(self, op: Op, role: Role, operands: list[Value]) -> list[Value]:
        tags, (first, *_) = self.tracked.tags, op.results
        if role is Role.NUMBER:
            number = np.array(self.facts.number(first), first.dtype)
            return self._call(op, lambda: jnp.full(first.shape, number))
        tag = next(tags[x] for x in (*op.operands, first) if x in tags)
        blocks = self._blocks(op, tag.order, operands)
        if role is Role.SAME:
            shape = (*blocks.shares, *first.shape) if first in tags else first.shape
            return self._call(op, lambda x: x.reshape(shape), self.values[self.facts.same[first]])
        operands[0] = self._pinned(op, operands[0], op.operand_pin)
        write = {
            Role.SORT: self._sort,
            Role.EACH_ROW: self._each_row,
            Role.PRODUCT: self._product,
            Role.UNSORT: self._unsort,
            Role.INVERT: self._invert,
            Role.BY_RANK: self._by_rank,
        }[role]
        result, *others = write(op, tag, blocks, operands)
        return [self._pinned(op, result, op.result_pin), *others]

    def _call(self, op: Op, fn: Callable[..., Any], *operands: Value) -> list[Value]:
        return self.out.call(fn, operands, op.origin)

    def _pinned(self, op: Op, value: Value, pin: Pin | None) -> Value:
        if pin is None:
            return value
        dims = (None,) * (value.ndim - len(pin.dims)) + pin.dims
        spec = PartitionSpec(
            *(PartitionSpec.UNCONSTRAINED if d is None else d or None for d in dims)
        )
        pinned = self.out.pinned(value, spec, "", op.origin)
        self.out.ops[-1].result_pin = dataclasses.replace(pin, dims=dims)
        return pinned

    def _as_sorted(self, op: Op, at: int, blocks: Blocks, operands: Sequence[Value]) -> Value:
        """An operand that is sorted, or that repeats one row."""
        if op.operands[at] in self.tracked.tags or not blocks.shares:
            return operands[at]
        return self._call(op, blocks.for_each_share, operands[at])[0]

    def _sort(self, op: Op, tag: Tag, blocks: Blocks, operands: list[Value]) -> list[Value]:
        part, (sizes, *_) = self.facts.part(op), tag.order.sizes
        assert isinstance(part, Sort)
        if tag.order.early is None:
            counts = self._call(op, lambda keys: blocks.bincount(keys, sizes.size), operands[0])
        else:
            counts = self._call(op, lambda x: x.astype(np.int32)[None], self.values[sizes])

        def sort(sizes: Array, *arrays: Array) -> list[Array]:
            rows = part.each_row(*(blocks.split(x, shared=False) for x in arrays))
            made = blocks.dealt(sizes, rows) if blocks.shares else [sizes, *rows]
            return [*made[: -len(rows)], *map(blocks.joined, made[-len(rows) :])]

        made = self._call(op, sort, *counts, *operands)
        self.counts[tag.run] = made[: -len(operands)]
        return made[-len(operands) :]

    def _product(self, op: Op, tag: Tag, blocks: Blocks, operands: list[Value]) -> list[Value]:
        part = self.facts.part(op)
        assert isinstance(part, Groups)
        for at in range(1 + part.contracts):
            (operands[at],) = self._call(
                op, blocks.split, self._as_sorted(op, at, blocks, operands)
            )
        sizes, zeroes = self._counts(op, tag)[0], self._needs_zeros(tag.order)
        result = part.in_blocks(self.out, operands[0], operands[1], sizes, zeroes)
        return [result] if part.contracts else self._call(op, blocks.joined, result)

    def _unsort(self, op: Op, tag: Tag, blocks: Blocks, operands: list[Value]) -> list[Value]:
        """Every row is written, so what the table held does not matter."""
        (y,) = op.results
        (zeros,) = self._call(op, lambda: jnp.zeros(y.shape, y.dtype))
        return self._put(op, tag, blocks, [zeros, *operands[1:]], adds=bool(blocks.shares))

    def _put(
        self, op: Op, tag: Tag, blocks: Blocks, operands: list[Value], *, adds: bool
    ) -> list[Value]:
        def scatter(table: Array, indices: Array, rows: Array, *owned: Array) -> Array:
            at = blocks.only_owned(blocks.local(indices, len(table)), owned)
            table = put(blocks.split(table, shared=False), at, blocks.split(rows), 1, adds=adds)
            return blocks.joined(table, shared=False)

        rows = self._as_sorted(op, 2, blocks, operands)
        return self._call(op, scatter, *operands[:2], rows, *self.counts[tag.run][1:])

    def _invert(self, op: Op, tag: Tag, blocks: Blocks, operands: list[Value]) -> list[Value]:
        """A rank counts from its block's start, and is out of bounds in the other shares."""
        is_sort = isinstance(self.facts.part(op), Sort)

        def ranks(order: Array, *owned: Array) -> list[Array]:
            at, places = blocks.local(order, tag.order.rows), blocks.iota()
            found = put(jnp.zeros_like(at), at, blocks.only_owned(places, owned), at.ndim - 1)
            keys = [lax.iota(order.dtype, tag.order.rows)] if is_sort else []
            return [*keys, found.reshape(*blocks.shares, *op.results[-1].shape)]

        return self._call(op, ranks, operands[0 if is_sort else 1], *self.counts[tag.run][1:])

    def _by_rank(self, op: Op, tag: Tag, blocks: Blocks, operands: list[Value]) -> list[Value]:
        part, outer = self.facts.part(op), (*blocks.shares, blocks.groups)
        assert isinstance(part, Rows)

        def reach(table: Array, ranks: Array, *updates: Array) -> Array:
            table, at = blocks.split(table), ranks.reshape(*outer, blocks.rows)
            if updates and not blocks.shares:  # each row is written once, so it can be a gather
                order = put(jnp.zeros_like(at), at, blocks.iota(), 1)
                rows = take(updates[0].reshape(table.shape), order, 1)
                return blocks.joined(table + rows if part.how == "add" else rows)
            if updates:
                rows = blocks.for_each_share(updates[0].reshape(table.shape[len(blocks.shares) :]))
                return blocks.joined(put(table, at, rows, len(outer), adds=part.how == "add"))
            if not blocks.shares:
                return take(table, at, 1).reshape(op.results[0].shape)
            rows = take(table, at, 2, mode="fill", fill_value=0)
            return rows.sum(0, rows.dtype).reshape(op.results[0].shape)

        return self._call(op, reach, self._as_sorted(op, 0, blocks, operands), *operands[1:])

    def _each_row(self, op: Op, tag: Tag, blocks: Blocks, operands: list[Value]) -> list[Value]:
        part, step = self.facts.part(op), self.tracked.steps[op]
        if isinstance(part, Rows) and self._stays_home(op, blocks):
            if part.how == "add":
                return self._put(op, tag, blocks, operands, adds=True)

            def gather(table: Array, indices: Array) -> Array:
                at = blocks.local(indices, len(table))
                return blocks.joined(take(blocks.split(table, shared=False), at, 1))

            return self._call(op, gather, *operands)
        for at, cut in enumerate(step.operands):
            if isinstance(cut, Cut):
                operands[at] = self._as_sorted(op, at, blocks, operands)
        # The parameters for any rows, so without promises such as that indices are sorted.
        how = resizing(op, self.tracked.graph.rules)
        new = op.copy(operands, [y.like() for y in op.results])
        new.params = op.params | (how.params(op) if how else {})
        new.operand_pin = new.result_pin = None
        if self.out.traits(op).aliases and op.primitive is None:
            return operands
        if not blocks.shares:
            return self.out.add(new)
        if op.primitive is None:
            return self._copy_in_each_share(new, *blocks.shares)
        return self._in_each_share(op, new, tag, blocks)

    def _stays_home(self, op: Op, blocks: Blocks) -> bool:
        table, indices = op.operands[:2]
        is_plain = indices.ndim == 2 and indices in self.tracked.tags
        return is_plain and self.facts.stays_home(indices, table.shape[0], blocks.groups)

    def _copy_in_each_share(self, new: Op, shares: int) -> list[Value]:
        """A splice, which is the one op of several rows that JAX cannot map."""
        boxes = self.out.boxes(new)
        assert boxes is not None
        copies = (
            copy._replace(
                source_start=(0, *copy.source_start),
                target_start=(0, *copy.target_start),
                size=(shares, *copy.size),
            )
            for copy in boxes.copies
        )
        new = new.copy(new.operands, [Value((shares, *y.shape), y.dtype) for y in new.results])
        new.params = {"boxes": boxes._replace(copies=tuple(copies))}
        return self.out.add(new)

    def _in_each_share(self, op: Op, new: Op, tag: Tag, blocks: Blocks) -> list[Value]:
        """In a sum over the rows, each share counts those that it owns."""
        step = self.tracked.steps[op]
        site = Site(new, self.out.signature(op), Placement((), (), ()), self.out.mesh)
        mapped = jax.vmap(
            site.bind, tuple(0 if isinstance(c, Cut) else None for c in step.operands)
        )

        def run(owned: Array, *operands: Array) -> list[Array]:
            given, addends = list(operands), []
            for at, share in enumerate(step.operands):
                if share == "sum":
                    addends.append(given[at])
                    given[at] = jnp.zeros_like(given[at])
                elif isinstance(share, Cut) and "sum" in step.results:
                    given[at] = blocks.masked(given[at], share.dim, owned)
            return [
                sum(addends, y.sum(0, y.dtype)) if share == "sum" else y
                for y, share in zip(mapped(*given), step.results, strict=True)
            ]

        return self._call(op, run, self._counts(op, tag)[1], *new.operands)


def _crossed(value: Value, source: Value, target: Value) -> Value:
    """What a value becomes by crossing as the source does to become the target."""
    shape = value.shape[1:] if target.ndim < source.ndim else value.shape
    return Value((*target.shape[: max(target.ndim - source.ndim, 0)], *shape), value.dtype)
