"""Copies a program so that each row travels to the device of its expert, and back.

Each block of tokens sorts its own rows at home. A product runs away from home, on the rows that
have arrived for one share of the experts, and so does what lies between two products.
"""

from __future__ import annotations

import functools

import jax.numpy as jnp
from jax import Array

from autopar.ir.program import Op, Program, Value
from autopar.spmd.routing import COLLECT, DISPATCH, Rows
from autopar.transforms.experts.blocks import Blocks
from autopar.transforms.experts.facts import Path
from autopar.transforms.experts.rewrite import Writer
from autopar.transforms.experts.tracking import Order, Role, Tag, Tracker


def arrived(table: Array) -> tuple[Array, Array]:
    """For each block away from home, the sizes of its groups and how many rows it owns."""
    groups, shares, pieces, _ = table.shape
    totals = table.sum(1, dtype=table.dtype).reshape(groups * pieces, -1)
    sizes = totals[:, :-1].reshape(groups * pieces, shares, -1).swapaxes(0, 1)
    is_last = jnp.arange(shares)[:, None, None] == shares - 1
    return sizes, sizes.sum(2, keepdims=True, dtype=table.dtype) + is_last * totals[None, :, -1:]


class Exchanging(Writer):
    """A value leaves a block in the form that it took last, as that is what its readers wanted."""

    def __init__(self, tracked: Tracker, block: Program, inputs: list[Value], pieces: int) -> None:
        super().__init__(tracked, block, inputs)
        self._pieces, self._own = pieces, set(block.ops)
        self._earlier: dict[Value, Value] = {}  # the other form of a value that has both
        self._tables: dict[tuple[Order, Path], Value] = {}
        self._for_products: set[Value] = set()
        for op in reversed(block.ops):
            role, leads_there = tracked.roles.get(op), self._for_products.intersection(op.results)
            if role is Role.PRODUCT or (role is Role.EACH_ROW and leads_there):
                self._for_products.update(op.operands)

    def _of_region(self, region: Program, inputs: list[Value]) -> Writer:
        return Exchanging(self.tracked, region, inputs, self._pieces)

    def _blocks(self, op: Op, order: Order, operands: list[Value]) -> Blocks:
        is_away = self._runs_away(op, order)
        if self.tracked.roles[op] is not Role.SAME:
            operands[:] = self._operands(op, is_away)
        return self._of(order, is_away)

    def _operands(self, op: Op, is_away: bool) -> list[Value]:
        tags = self.tracked.tags
        return [self._moved(x, op, is_away) if x in tags else self.values[x] for x in op.operands]

    def _of(self, order: Order, is_away: bool) -> Blocks:
        ways = self.tracked.shares if is_away else 1
        return Blocks((ways,) * is_away, order.groups // ways, order.rows // order.groups * ways)

    def _runs_away(self, op: Op, order: Order) -> bool:
        if (role := self.tracked.roles[op]) is Role.PRODUCT:
            return True
        if role is not Role.EACH_ROW or not self._may_leave(op, order):
            return False
        rows = [x for x in op.operands if x in self.tracked.tags]
        if all(self._form(x, is_away=False) for x in rows):
            return False
        is_there = all(self._form(x, is_away=True) for x in rows)
        return is_there or not self._for_products.isdisjoint(op.results)

    def _may_leave(self, op: Op, order: Order) -> bool:
        has_indices = isinstance(self.facts.part(op), Rows)
        reaches_tokens = has_indices and self._stays_home(op, self._of(order, is_away=False))
        return not (reaches_tokens or op.result_pin or op.operand_pin)

    def _stays_home(self, op: Op, blocks: Blocks) -> bool:
        return not blocks.shares and super()._stays_home(op, blocks)

    def _form(self, x: Value, is_away: bool) -> Value | None:
        forms = filter(None, (self.values[x], self._earlier.get(x)))
        return next((form for form in forms if (form.ndim > x.ndim) == is_away), None)

    def _moved(self, x: Value, reader: Op, is_away: bool) -> Value:
        if (form := self._form(x, is_away)) is None:
            form = (is_away and self._made_there(x)) or self._sent(x, reader, is_away)
            self._earlier[x], self.values[x] = self.values[x], form
        return form

    def _made_there(self, x: Value) -> Value | None:
        """Such as an expert's bias for each row, which is larger than what it is made of."""
        tags, op = self.tracked.tags, x.producer
        if op is None or op not in self._own or self.tracked.roles.get(op) is not Role.EACH_ROW:
            return None
        is_larger = sum(each.nbytes for each in op.operands if each in tags) < x.nbytes
        if not (is_larger and len(op.results) == 1 and self._may_leave(op, tags[x].order)):
            return None
        blocks = self._of(tags[x].order, is_away=True)
        return self._each_row(op, tags[x], blocks, self._operands(op, is_away=True))[0]

    def _sent(self, x: Value, reader: Op, is_away: bool) -> Value:
        tag = self.tracked.tags[x]
        source, target = self._of(tag.order, not is_away), self._of(tag.order, is_away)

        def split(x: Array) -> Array:
            at = len(source.shares)
            return source.split(jnp.moveaxis(x, at + tag.dim, at))

        def joined(x: Array) -> Array:
            at = len(target.shares)
            return jnp.moveaxis(target.joined(x), at, at + tag.dim)

        operands = [*self._call(reader, split, self.values[x]), self._table(reader, tag)]
        rest = x.shape[: tag.dim] + x.shape[tag.dim + 1 :]
        result = Value((*target.shares, target.groups, target.rows, *rest), x.dtype)
        self.out.add(Op(DISPATCH if is_away else COLLECT, operands, [result], {}, reader.origin))
        return self._call(reader, joined, result)[0]

    def _table(self, reader: Op, tag: Tag) -> Value:
        def table(sizes: Array, rows: int) -> Array:
            rest = rows - sizes.sum(1, keepdims=True, dtype=sizes.dtype)
            shape = -1, self.tracked.shares, self._pieces, sizes.shape[1] + 1
            return jnp.concatenate([sizes, rest], 1).reshape(shape)

        if tag.run not in self._tables:
            own = functools.partial(table, rows=tag.order.rows // tag.order.groups)
            (self._tables[tag.run],) = self._call(reader, own, *self.counts[tag.run])
        return self._tables[tag.run]

    def _counts(self, op: Op, tag: Tag) -> list[Value]:
        return self._call(op, arrived, self._table(op, tag))

    def _needs_zeros(self, order: Order) -> bool:
        """Only a row that has no expert is owned, and in no group."""
        keys, (sizes, *_) = self.facts.of(order.sort.operands[0]), order.sizes
        return not (keys and keys.interval.overall().high < sizes.size)
