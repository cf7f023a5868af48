"""Works on each part of a concatenation of flattened arrays, as `ravel_pytree` makes them.

    sum(concatenate([a.ravel(), b.ravel()]) ** 2)  ->  sum(a.ravel() ** 2) + sum(b.ravel() ** 2)
    split(concatenate([u, v]) * scale)             ->  u * scale, v * scale

The joined array has no layout that keeps the splits of its parts.
"""

from __future__ import annotations

from collections.abc import Callable, Sequence
from typing import NamedTuple

import jax.numpy as jnp
from jax import Array

from autopar.analysis.rows import SharedRows, shared_rows
from autopar.ir.program import Op, Program, Value
from autopar.ir.transform import edit
from autopar.rules.rewrites.reshapes import hides_a_split
from autopar.spmd.rewriter import Rewriter

_REDUCTIONS: dict[str, Callable[..., Array]] = {"sum": jnp.sum, "max": jnp.max, "min": jnp.min}


class _Parts(NamedTuple):
    dim: int
    values: list[Value]

    @property
    def sizes(self) -> list[int]:
        return [x.shape[self.dim] for x in self.values]

    def are_cut_at(self, dim: int, sizes: Sequence[int]) -> bool:
        return self.dim == dim and self.sizes == list(sizes)


def work_on_parts(block: Program, rewriter: Rewriter) -> None:
    """Each op also stays as it is, and is dropped if nothing else needs the joined array."""
    parts: dict[Value, _Parts] = {}

    def joins_flat(op: Op) -> bool:
        if op.name != "concatenate" or op.origin.manual or not rewriter.may_restate(op):
            return False
        return any(
            x in parts or hides_a_split(x, op.params["dimension"], rewriter) for x in op.operands
        )

    def visit(op: Op, operands: list[Value]) -> Sequence[Value] | None:
        op.operands = operands
        x = next((x for x in operands if x in parts), None)
        if joins_flat(op):
            dim = op.params["dimension"]
            inner = (
                parts[x].values if x in parts and parts[x].dim == dim else [x] for x in operands
            )
            parts[op.results[0]] = _Parts(dim, [x for xs in inner for x in xs])
        elif x is None or not all(parts[x].sizes):
            return None
        elif op.name == "split" and rewriter.may_restate(op):
            undoes = parts[x].are_cut_at(op.params["axis"], op.params["sizes"])
            return parts[x].values if undoes else None
        elif rows := shared_rows(op, x, parts[x].dim, rewriter):
            return _on_each(rows, parts[x].sizes, parts, rewriter)
        return None

    if any(map(joins_flat, block.ops)):
        edit(block, visit, rewriter)


def _on_each(
    rows: SharedRows, sizes: list[int], parts: dict[Value, _Parts], out: Rewriter
) -> list[Value] | None:
    """Notes the parts of a pointwise op's result. For a reduction, gives the whole result."""
    op, split, (y,) = rows.op, rows.factor.split, rows.op.results
    is_exact = y.itemsize >= 4 or y.dtype == jnp.bool_  # a narrow float is rounded for each part
    reduces = rows.result is None and split.reduction and not split.addends and is_exact
    if not (reduces or out.meaning(op).pointwise):
        return None
    columns = []
    for x, dim in zip(op.operands, rows.operands, strict=True):
        if dim is None:
            columns.append([x] * len(sizes))
        elif x in parts and parts[x].are_cut_at(dim, sizes):
            columns.append(parts[x].values)
        elif (maker := x.producer and shared_rows(x.producer, x, dim, out)) and maker.repeats:
            columns.append([maker.on(maker.op.operands, n, out) for n in sizes])
        else:
            return None
    made = [rows.on(own, n, out) for n, *own in zip(sizes, *columns, strict=True)]
    if rows.result is not None:
        parts[y] = _Parts(rows.result, made)
        return None

    def combined(*results: Array) -> Array:
        return _REDUCTIONS[str(split.reduction)](jnp.stack(results), 0).astype(y.dtype)

    return out.call(combined, made, op.origin)
