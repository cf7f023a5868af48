"""Merges the shifts of one array, or a few wide cuts from it, into one op.

    a = roll(x, 1); b = roll(x, 2)  ->  a, b = splice(x)

A halo that several need is then sent once, and their messages share permutes.
"""

from __future__ import annotations

from collections.abc import Hashable

from autopar.ir.program import Op, Program
from autopar.rules.boxes import Splice
from autopar.spmd.rewriter import Rewriter

_MOST_SIBLINGS = 27  # a stencil in three dimensions


def merge_siblings(block: Program, rewriter: Rewriter) -> None:
    groups: dict[Hashable, list[tuple[Op, Splice]]] = {}
    for op in block.ops:
        if (splice := Splice.of(op, rewriter)) and (kind := _sibling_kind(op, splice, rewriter)):
            place = op.origin.backward, op.origin.manual, op.origin.context
            key = (kind, splice.parts[0][0], splice.fill, place)
            groups.setdefault(key, []).append((op, splice))
    replaced: dict[Op, Op | None] = {}
    for group in groups.values():
        (first, splice), results = group[0], [op.results[0] for op, _ in group]
        if 1 < len(group) <= _MOST_SIBLINGS:
            parts = [
                (x, copy._replace(target=target))
                for target, (_, sibling) in enumerate(group)
                for x, copy in sibling.parts
            ]
            replaced |= {op: None for op, _ in group}
            replaced[first] = Splice(parts, splice.fill).making(results, first.origin)
    block.ops = [kept for op in block.ops if (kept := replaced.get(op, op))]


def _sibling_kind(op: Op, splice: Splice, rewriter: Rewriter) -> Hashable:
    """Equal for splices of one array that may be merged, and None if this one stays alone."""
    source, result = splice.parts[0][0], op.results[0]
    if len(op.results) > 1 or any(x is not source for x, _ in splice.parts):
        return None
    cut = tuple(dim for dim, size in enumerate(result.shape) if size != source.shape[dim])
    if not cut:
        return "shift"
    is_wide = all(rewriter.divides_better(result.shape[dim], 1) for dim in cut)
    return cut if is_wide and not splice.fill else None
