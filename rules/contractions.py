"""Matrix products."""

from __future__ import annotations

import math

from autopar.ir.program import Op, Value
from autopar.rules.bands import BANDED, with_band
from autopar.spmd.examples import example
from autopar.spmd.rewriter import Rewriter
from autopar.spmd.rule import Padding, builtin
from autopar.spmd.signature import SUM, Label, Signature


def name_dims(op: Op, numbers: tuple[tuple[tuple[int, ...], ...], ...]) -> list[list[Label]]:
    """Both operands' dimensions: b for batch, k contracted, m and n their own."""
    sides: list[list[Label]] = []
    for side, own in enumerate("mn"):
        dims: list[Label] = [f"{own}{dim}" for dim in range(op.operands[side].ndim)]
        for letter, pair in zip("kb", numbers, strict=True):
            for position, dim in enumerate(pair[side]):
                dims[dim] = f"{letter}{position}"
        sides.append(dims)
    return sides


def named(letter: str, dims: list[Label]) -> list[str]:
    return [name for name in dims if isinstance(name, str) and name[0] == letter]


def _dot(op: Op) -> Signature:
    numbers = op.params["dimension_numbers"]
    lhs, rhs = name_dims(op, numbers)
    batch = [f"b{position}" for position in range(len(numbers[1][0]))]
    depth = math.prod(op.operands[0].shape[dim] for dim in numbers[0][0])
    return with_band(
        op,
        [lhs, rhs],
        [[*batch, *named("m", lhs), *named("n", rhs)]],
        dict.fromkeys(named("k", lhs), SUM),
        linear=[[0], [1]],
        flops=2.0 * op.results[0].size * depth,
    )


def absorb_transpose(op: Op, rewriter: Rewriter) -> list[Value] | None:
    """JAX makes a weight's gradient as `(dy' x)'`. As `x' dy` it needs no copy to turn it."""
    (product,) = op.operands
    dot = product.producer
    if dot is None or rewriter.meaning(dot).derive is not _dot:
        return None
    if rewriter.uses[product] != 1 or not rewriter.may_restate(dot):
        return None
    contracted, batch = dot.params["dimension_numbers"]
    leading, rows_end = len(batch[0]), dot.operands[0].ndim - len(contracted[0])
    swapped = (*range(leading), *range(rows_end, product.ndim), *range(leading, rows_end))
    precision = dot.params["precision"]
    symmetric = precision is None or (isinstance(precision, tuple) and len(set(precision)) == 1)
    if tuple(op.params["permutation"]) != swapped or not symmetric:
        return None
    mirrored = dot.copy(dot.operands[::-1], [op.results[0].like()])
    mirrored.params = dot.params | {"dimension_numbers": (contracted[::-1], batch[::-1])}
    return rewriter.add(mirrored)


_BATCHED = (((2,), (1,)), ((0,), (0,)))

RULES = {
    "dot_general": builtin(
        example("2 4 6, 2 6 8 -> 2 4 8", dimension_numbers=_BATCHED),
        _dot,
        padding=Padding(),
        **BANDED,
        contracts=lambda op: op.params["dimension_numbers"],
    ),
}
