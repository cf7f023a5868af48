"""Merges the shifts of one array, or a few wide cuts from it, into one op.

    a = roll(x, 1); b = roll(x, 2)  ->  a, b = splice(x)

A halo that several need is then sent once, and their messages share permutes.
"""

from __future__ import annotations

from collections.abc import Hashable

from autopar.ir.program import Op, Program, Value
from autopar.rules.boxes import Splice
from autopar.spmd.rewriter import Rewriter

_MOST_SIBLINGS = 27  # a stencil in three dimensions


def merge_siblings(block: Program, rewriter: Rewriter) -> None:
    groups: dict[Hashable, list[tuple[Op, Splice]]] = {}
    for op in block.ops:
        splice = Splice.of(op, rewriter)
        arrays = {x for x, _ in splice.parts if _fills(x, rewriter) is None} if splice else set()
        if not (splice and len(arrays) == 1):
            continue
        (source,) = arrays
        if kind := _sibling_kind(op, source, splice, rewriter):
            place = op.origin.backward, op.origin.manual, op.origin.context
            groups.setdefault((kind, source, splice.fill, place), []).append((op, splice))
    replaced: dict[Op, list[Op]] = {}
    for group in (group for group in groups.values() if 1 < len(group) <= _MOST_SIBLINGS):
        (first, splice), results = group[0], [op.results[0] for op, _ in group]
        parts = [
            (x, copy._replace(target=target))
            for target, (_, sibling) in enumerate(group)
            for x, copy in sibling.parts
        ]
        replaced |= {op: [] for op, _ in group}
        replaced[first] = [op for x, _ in parts for op in _fills(x, rewriter) or ()]
        replaced[first].append(Splice(parts, splice.fill).making(results, first.origin))
    block.ops = list(dict.fromkeys(kept for op in block.ops for kept in replaced.get(op, [op])))


def _fills(value: Value, rewriter: Rewriter) -> list[Op] | None:
    """The ops that make a constant, such as a row of padding. They can run at any time."""
    ops: list[Op] = []
    while (op := value.producer) and len(op.operands) < 2 and not op.result_pin:
        traits = rewriter.meaning(op)
        if not (traits.cheap or traits.moves_data):
            break
        ops.insert(0, op)
        if not op.operands:
            return ops if not value.ndim else None
        (value,) = op.operands
    return None


def _sibling_kind(op: Op, source: Value, splice: Splice, rewriter: Rewriter) -> Hashable:
    """Equal for splices of one array that may be merged, and None if this one stays alone."""
    result, *others = op.results
    if others:
        return None
    cut = tuple(dim for dim, size in enumerate(result.shape) if size != source.shape[dim])
    if not cut:
        return "shift"
    is_wide = all(rewriter.divides_better(result.shape[dim], 1) for dim in cut)
    return cut if is_wide and not splice.fill else None
