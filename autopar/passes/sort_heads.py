"""Sorts in blocks where only the first or last few of the result are read, as top-k does.

    sort(x)[:k]  ->  sort(sort(x in blocks)[:, :k])[:k]

Each device then sends its best k alone. Ties and NaNs fall as in the one sort, since these are
sorts too, and the blocks keep their order.
"""

from __future__ import annotations

import math
from collections import defaultdict
from collections.abc import Sequence

import jax.numpy as jnp
from jax import Array, lax

from autopar.ir.program import Op, Program, Value
from autopar.ir.transform import edit
from autopar.rules.access import Access
from autopar.rules.boxes import with_entry
from autopar.rules.rewrites.fusion import reversed_dims
from autopar.spmd.rewriter import Rewriter


def sort_in_blocks(block: Program, rewriter: Rewriter) -> None:
    sorts = [op for op in block.ops if op.name == "sort" and rewriter.may_restate(op)]
    if not sorts:
        return
    readers: defaultdict[Value, list[Op | None]] = defaultdict(list)
    for op in (*block.ops, None):
        for x in op.operands if op else block.outputs:
            readers[x].append(op)
    every = (_Head(op, readers, rewriter) for op in sorts)
    heads = {head.sort: head for head in every if rewriter.is_few(head.count, head.size)}
    owner = {op: head for head in heads.values() for op in head.cuts}

    def visit(op: Op, operands: list[Value]) -> Sequence[Value] | None:
        op.operands = operands
        if op in heads:
            return heads[op].write()
        if op in owner:
            return owner[op].cut(op)
        found = (head.sorted_key(op) for head in heads.values() if op.name == "gather")
        return next(filter(None, found), None)

    if heads:
        edit(block, visit, rewriter)


class _Head:
    """The rows at one end of a sort's results, which are all that slices read of them."""

    def __init__(self, sort: Op, readers: dict[Value, list[Op | None]], out: Rewriter) -> None:
        self.sort, self.out, self.dim = sort, out, sort.params["dimension"]
        self.size = sort.results[0].shape[self.dim]
        self.blocks = math.gcd(self.size, out.mesh.devices)
        self.cuts: dict[Op, tuple[int, bool]] = {}  # each slice's result, and if it is reversed
        self.rows: list[int] = []  # of the sort's results, at the ends of all that is read
        self._made: list[Value] = []
        self._pieces: dict[Value, tuple[Op, int]] = {}  # of the slices, as they are now
        for at, y in enumerate(sort.results):
            for op in readers[y]:
                is_reversed = reversed_dims(op, out) == (self.dim,)
                for cut in readers[op.results[0]] if op and is_reversed else [op]:
                    self._read(cut, at, is_reversed)
        self.from_end = self.size - min(self.rows, default=0) < max(self.rows, default=0)
        self.count = self.size - min(self.rows) if self.from_end else max(self.rows, default=0)

    def _read(self, op: Op | None, result: int, is_reversed: bool) -> None:
        if op is None or op.name != "slice" or not self.out.may_restate(op):
            self.rows += 0, self.size
            return
        ends = op.params["start_indices"][self.dim], op.params["limit_indices"][self.dim]
        self.rows += (self.size - end if is_reversed else end for end in ends)
        self.cuts[op] = result, is_reversed

    def write(self) -> list[Value]:
        """A reversed operand is reversed within blocks, and then as the few that are left."""
        sort, dim = self.sort, self.dim
        given = list(map(self._unreversed, sort.operands))
        flips = [x is not y for x, y in zip(given, sort.operands, strict=True)]
        backwards = flips[0]
        options = {name: sort.params[name] for name in ("is_stable", "num_keys")}

        def best(arrays: Sequence[Array], axis: int) -> list[Array]:
            start = arrays[0].shape[axis] - self.count if self.from_end else 0
            ordered = lax.sort(tuple(arrays), axis, **options)
            return [lax.slice_in_dim(y, start, start + self.count, axis=axis) for y in ordered]

        def head(*arrays: Array) -> list[Array]:
            shape = arrays[0].shape
            own = (_flipped(x, dim, f != backwards) for x, f in zip(arrays, flips, strict=True))
            parts = [x.reshape(*shape[:dim], self.blocks, -1, *shape[dim + 1 :]) for x in own]
            few = best([_flipped(x, dim + 1, backwards) for x in parts], dim + 1)
            joined = with_entry(shape, dim, self.blocks * self.count)
            return best([_flipped(x, dim, backwards).reshape(joined) for x in few], dim)

        self._made = self.out.call(head, given, sort.origin)
        return sort.results  # which only dead ops will read

    def cut(self, op: Op, result: int | None = None) -> list[Value]:
        """The slice, from the head of this result or of its own."""
        own, is_reversed = self.cuts[op]
        skipped = (self.size - self.count) * (self.from_end != is_reversed)
        start, limit = (
            with_entry(ends, self.dim, ends[self.dim] - skipped)
            for ends in (op.params["start_indices"], op.params["limit_indices"])
        )

        def cut(x: Array) -> Array:
            return lax.slice(_flipped(x, self.dim, is_reversed), start, limit, op.params["strides"])

        made = self.out.call(cut, [self._made[own if result is None else result]], op.origin)
        if result is None:
            self._pieces[made[0]] = op, own
        return made

    def sorted_key(self, gather: Op) -> list[Value] | None:
        """`take_along_axis(x, argsort(x)[:k])` is the head of the sorted keys, and is at hand."""
        (table, indices), key, dim = gather.operands, self.sort.operands[0], self.dim
        others = tuple(d for d in range(table.ndim) if d != dim and table.shape[d] > 1)
        access, found = Access.of(gather), self._pieces.get(self._bare(indices))
        is_along = access.indexed_dims == access.dropped_dims == (dim,)
        if not (
            found
            and is_along
            and access.table_batch_dims == others
            and self.out.may_restate(gather)
        ):
            return None
        cut, result = found
        if gather.results[0].shape != cut.results[0].shape or access.index_batch_dims != others:
            return None
        if any(cut.results[0].shape[d] != table.shape[d] for d in range(table.ndim) if d != dim):
            return None
        order = self.sort.operands[result]
        if self._unreversed(key) is not key and self._unreversed(order) is not order:
            key, order = self._unreversed(key), self._unreversed(order)
        maker, counter = key.producer, order.producer
        if not (counter and counter.name == "iota" and counter.params["dimension"] == dim):
            return None
        if key is table:
            return self.cut(cut, 0)
        if maker and maker.name == "neg" and maker.operands[0] is table:
            return self.out.call(jnp.negative, self.cut(cut, 0), gather.origin)
        return None

    def _unreversed(self, x: Value) -> Value:
        is_reversed = reversed_dims(x.producer, self.out) == (self.dim,)
        return x.producer.operands[0] if x.producer and is_reversed else x

    def _bare(self, indices: Value) -> Value:
        """Without the reshape, and the wrap of negative indices, that indexing adds."""
        while indices not in self._pieces and (op := indices.producer):
            repeats = self.out.meaning(op).repeats
            if repeats and repeats(op) == ():
                indices = op.operands[0]
            elif op.name == "select_n" and self._wraps(op):
                indices = op.operands[1]
            else:
                break
        return indices

    def _wraps(self, select: Op) -> bool:
        """Whether it changes only negative indices, of which an argsort has none."""
        test, first = select.operands[0].producer, select.operands[1]
        is_less = test and test.name == "lt" and test.operands[0] is first
        return bool(test and is_less and self.out.scalar(test.operands[1]) == 0)


def _flipped(x: Array, dim: int, is_wanted: bool) -> Array:
    return lax.rev(x, [dim]) if is_wanted else x
