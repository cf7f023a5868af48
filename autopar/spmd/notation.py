"""Reads the factor notation, as in `"m k, k n -> m n"`."""

from __future__ import annotations

import math
import re
from collections.abc import Hashable, Mapping, Sequence
from typing import NamedTuple

from autopar.errors import AutoparError
from autopar.ir.program import Op, Value
from autopar.layouts.layout import Reduction
from autopar.spmd.signature import Signature, Split, signature, with_minor_factors

_DIMENSION = re.compile(r"\s*(?:\(([\w ]+)\)|(\.\.\.|\w+))\s*")
REST = ("...",)

Pattern = tuple[tuple[str, ...], ...]


class Notation(NamedTuple):
    text: str
    operands: tuple[Pattern, ...]
    results: tuple[Pattern, ...]

    def names(self, side: Sequence[Pattern]) -> list[str]:
        found = (name for pattern in side for dim in pattern for name in dim)
        return [name for name in dict.fromkeys(found) if name not in ("_", "...")]


def parse(text: str) -> Notation:
    if not isinstance(text, str):
        raise AutoparError(f"A rule is text, as in 'm k, k n -> m n', not {text!r}.")
    sides = text.split("->")
    if len(sides) != 2:
        raise AutoparError(f"The rule {text!r} needs exactly one '->', as in 'm k, k n -> m n'.")
    operands, results = (tuple(_pattern(p, text) for p in side.split(",")) for side in sides)
    return Notation(text, operands, results)


def _pattern(part: str, text: str) -> Pattern:
    if part.strip() == "()":
        return ()
    if _DIMENSION.sub("", part).strip():
        raise AutoparError(
            f"The rule {text!r} has a dimension that cannot be read in {part.strip()!r}. Write a "
            "name, '_' for a whole dimension, '(a b)' for a group, or '...' for batch dimensions."
        )
    pattern = tuple(tuple((group or name).split()) for group, name in _DIMENSION.findall(part))
    names = [name for dim in pattern for name in dim if name != "_"]
    if len(set(names)) < len(names):
        raise AutoparError(f"The rule {text!r} repeats a factor within {part.strip()!r}.")
    return pattern


def apply(
    notation: Notation,
    op: Op,
    whole: Sequence[str],
    reductions: Mapping[str, Reduction],
    linear: Sequence[Sequence[int]],
) -> Signature:
    """The Signature of an op with these shapes. A factor that a result lacks is summed there."""
    operands, results = (  # a side that is blank is one scalar, or nothing
        () if patterns == ((),) and not values else patterns
        for patterns, values in ((notation.operands, op.operands), (notation.results, op.results))
    )
    if (len(operands), len(results)) != (len(op.operands), len(op.results)):
        raise AutoparError(
            f"The rule {notation.text!r} has {len(notation.operands)} operands and "
            f"{len(notation.results)} results, but {op} has {len(op.operands)} and "
            f"{len(op.results)}. Describe each array, separated by commas."
        )
    values = [*op.operands, *op.results]
    patterns = [*operands, *results]
    arrays = [_spell_out(p, v, notation, op) for p, v in zip(patterns, values, strict=True)]
    sizes = _sizes(arrays, values, notation, op)

    count = len(op.operands)
    unsplit = _whole_factors(arrays, values, count, sizes, whole)
    labels = [
        [
            [n for n in dim if n in sizes and n not in unsplit and size > 1]
            for dim, size in _dims([array], [value])
        ]
        for array, value in zip(arrays, values, strict=True)
    ]
    named = [{name for dim in array for name in dim} for array in labels]
    # Sizes are given, since what is left of a group does not span its dimension.
    used: dict[Hashable, int] = {n: size for n, size in sizes.items() if n not in unsplit}
    splits: dict[Hashable, Split] = {
        name: Split(reductions.get(name, "sum"))
        for name in sizes
        if not all(name in result for result in named[count:]) and name in used
    }
    flops = 2.0 * math.prod(sizes.values()) if splits and count > 1 else 0.0
    return signature(
        op, labels[:count], labels[count:], splits, sizes=used, linear=linear, flops=flops
    )


def _dims(arrays: Sequence[Pattern], values: Sequence[Value]) -> list[tuple[tuple[str, ...], int]]:
    """Each dimension's factors, with its size."""
    pairs = zip(arrays, values, strict=True)
    return [dim for pattern, value in pairs for dim in zip(pattern, value.shape, strict=True)]


def _whole_factors(
    arrays: Sequence[Pattern],
    values: Sequence[Value],
    operands: int,
    sizes: Mapping[str, int],
    whole: Sequence[str],
) -> set[str]:
    """Those so declared; those that no operand has, since the op could not tell its share of
    them; and all that are minor to any of these in a group."""
    dims = [dim for dim, _ in _dims(arrays, values)]
    given = _dims(arrays[:operands], values[:operands])
    known = {name for dim, size in given if size > 1 for name in dim}
    return with_minor_factors({"_", *whole} | (set(sizes) - known), dims)


def _spell_out(pattern: Pattern, value: Value, notation: Notation, op: Op) -> Pattern:
    """Replaces `...` by one factor for each batch dimension, aligned on the right."""
    if REST in pattern and (extra := value.ndim - len(pattern) + 1) >= 0:
        at = pattern.index(REST)
        return (*pattern[:at], *((f"...{i}",) for i in range(extra, 0, -1)), *pattern[at + 1 :])
    if len(pattern) != value.ndim:
        raise AutoparError(
            f"The rule {notation.text!r} names {len(pattern)} dimensions of an array of {op} whose "
            f"shape is {value.shape}. Name each dimension, or start with '...'."
        )
    return pattern


def solve_sizes(dims: Sequence[tuple[tuple[str, ...], int]]) -> dict[str, int]:
    """The size of each factor that these dimensions determine. A dimension of size 1 broadcasts."""
    sizes: dict[str, int] = {}
    for _ in dims:
        for dim, size in dims:
            unknown = [name for name in dim if name not in sizes]
            if len(unknown) == 1 and "_" not in dim and size != 1:
                sizes[unknown[0]] = size // max(math.prod(sizes.get(name, 1) for name in dim), 1)
    return sizes


def _sizes(
    arrays: Sequence[Pattern], values: Sequence[Value], notation: Notation, op: Op
) -> dict[str, int]:
    dims = _dims(arrays, values)
    of_one = {dim[0]: 1 for dim, size in dims if len(dim) == 1 and size == 1}
    sizes = solve_sizes(dims)
    sizes = solve_sizes(
        [(tuple(n for n in d if n in sizes or n not in of_one), s) for d, s in dims]
    )
    for dim, size in dims:
        known = [sizes.get(name, of_one.get(name, 0)) for name in dim]
        if "_" not in dim and size not in (1, math.prod(known)):
            raise AutoparError(
                f"The rule {notation.text!r} does not fit {op}: {' '.join(dim)!r} names a "
                f"dimension of size {size}, but the other dimensions give the sizes {sizes}."
            )
    return sizes
