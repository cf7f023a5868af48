"""Mirrors the work between two reversals, which then cancel.

    flip(f(flip(x)[:-1]))  ->  f(x[1:])

`lax.associative_scan(reverse=True)` is such work. A reversal sends every row to another device.
"""

from __future__ import annotations

import functools
from collections import defaultdict
from collections.abc import Iterator

from jax import lax

from autopar.analysis.dimensions import Dim
from autopar.analysis.rows import SharedRows, shared_rows
from autopar.ir.program import Op, Program, Value
from autopar.ir.transform import edit
from autopar.rules.rewrites.fusion import reversed_dims
from autopar.spmd.rewriter import Rewriter
from autopar.traversal import reachable


def mirror_between_reversals(block: Program, rewriter: Rewriter) -> None:
    reversals = {op: set(dims) for op in block.ops if (dims := reversed_dims(op, rewriter))}
    starts = [(op.results[0], dim) for op, dims in reversals.items() for dim in sorted(dims)]
    if not (starts := [(x, d) for x, d in starts if rewriter.divides_better(x.shape[d], 1)]):
        return
    ends: defaultdict[Value, list[Op | None]] = defaultdict(list)
    for op in (*block.ops, None):
        for x in (*op.operands, *op.results) if op else (*block.inputs, *block.outputs):
            ends[x].append(op)
    seen, mirrored = set[Dim](), defaultdict[Op, list[int]](list)
    for start in starts:
        if start not in seen:
            region = _Region(start, ends, rewriter)
            seen.update(region.dims)
            if region.is_closed and all(dim in reversals[op] for op, dim in region.borders):
                for op, dim in region.borders:
                    reversals[op] ^= {dim}
                for op, dim in region.movers:
                    mirrored[op].append(dim)
                for rows in region.others:  # a gather's indices, for one, are no longer sorted
                    rows.op.params = rows.op.params | rows.how.params(rows.op)

    def visit(op: Op, operands: list[Value]) -> list[Value] | None:
        op.operands = operands
        if op in reversals and reversals[op] != set(reversed_dims(op, rewriter)):
            left = functools.partial(lax.rev, dimensions=sorted(reversals[op]))
            return rewriter.call(left, operands, op.origin) if reversals[op] else operands
        if op not in mirrored:
            return None
        for dim in mirrored[op]:
            mirror = rewriter.meaning(op).mirror
            assert mirror
            op = mirror(op, dim)
        return rewriter.add(op)

    edit(block, visit, rewriter)


class _Region:
    """One dimension, through all the ops that can work on it backwards, up to its reversals."""

    def __init__(self, start: Dim, ends: dict[Value, list[Op | None]], rewriter: Rewriter) -> None:
        self._ends, self._rewriter = ends, rewriter
        self.is_closed = True  # nothing else reads or makes the dimension
        self.borders: list[tuple[Op, int]] = []  # twice, if the region lies on both sides
        self.movers: dict[tuple[Op, int], None] = {}
        self.others: list[SharedRows] = []
        self.dims = list(reachable([start], self._neighbours))

    def _neighbours(self, place: Dim) -> Iterator[Dim]:
        (value, dim), rewriter = place, self._rewriter
        for op in self._ends[value] if value.shape[dim] > 1 else ():
            if op and not (op.has_effects or any(y.size for y in op.results)):
                continue
            if op and dim in reversed_dims(op, rewriter):
                self.borders.append((op, dim))
            elif op and rewriter.meaning(op).mirror and rewriter.may_restate(op):
                self.movers[op, dim] = None
                yield from ((x, dim) for x in (*op.operands, *op.results) if x.ndim)
            elif op and (rows := shared_rows(op, value, dim, rewriter)):
                self.others.append(rows)
                pairs = zip((*op.operands, *op.results), (*rows.operands, rows.result), strict=True)
                yield from ((x, d) for x, d in pairs if d is not None)
            else:
                self.is_closed = False
