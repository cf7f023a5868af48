"""Numbers a program's ops and values, so that a transform's config or a file can name them.

Scalar constants get no number. Equal ones are merged, so with them the numbers would change
whenever a constant, such as the learning rate, did.
"""

from __future__ import annotations

from collections.abc import Collection, Sequence
from typing import TypeVar

from autopar.errors import AutoparError
from autopar.ir.program import Op, Program, Value

T = TypeVar("T")


def constant_ops(program: Program) -> set[Op]:
    """The scalar literals, and the scalar arithmetic on them alone."""
    found: set[Op] = set()
    for op in program.walk():
        if len(op.results) == 1 and not (op.results[0].shape or op.regions or op.has_effects):
            follows = op.primitive and op.operands and all(x.producer in found for x in op.operands)
            if follows or op.name == "literal":
                found.add(op)
    return found


def numbered_ops(program: Program) -> list[Op]:
    constants = constant_ops(program)
    return [op for op in program.walk() if op not in constants]


def numbered_values(program: Program, skipped: Collection[Op] | None = None) -> list[Value]:
    skipped, values = constant_ops(program) if skipped is None else skipped, []
    for block in program.blocks():
        values += block.inputs
        values += (y for op in block.ops if op not in skipped for y in op.results)
    return values


def numbers_of(items: Sequence[T]) -> dict[T, int]:
    return {item: number for number, item in enumerate(items)}


def numbered(items: Sequence[T], number: int, what: str) -> T:
    """The number may come from a file."""
    if not 0 <= number < len(items):
        raise AutoparError(f"The program has no {what} {number}.")
    return items[number]
