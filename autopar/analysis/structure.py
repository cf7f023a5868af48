"""One structural key, by which equal layers, equal jobs and equal programs are recognised."""

from __future__ import annotations

from collections.abc import Callable, Collection, Hashable, Iterable
from typing import Any

from autopar.ir.program import Op, Program, Value


def structure(
    block: Program,
    of_op: Callable[[Op], Any] = Op.kind,
    of_value: Callable[[Value], Any] = lambda x: (x.shape, x.dtype),
    skipped: Collection[Op] = (),
) -> Hashable:
    """Equal for blocks that are wired alike, and whose ops and values are described alike.

    The results of `skipped` ops are not told apart.
    """
    numbers: dict[Value, int] = {}

    def read(values: Iterable[Value]) -> tuple[Any, ...]:
        return tuple(
            (-1 if x.producer in skipped else numbers.setdefault(x, len(numbers)), of_value(x))
            for x in values
        )

    def describe(op: Op) -> tuple[Any, ...]:
        regions = (structure(region, of_op, of_value, skipped) for region in op.regions)
        return of_op(op), read(op.operands), read(op.results), *regions

    ops = (describe(op) for op in block.ops if op not in skipped)
    return read(block.inputs), tuple(ops), read(block.outputs)


def labelled(keys: Iterable[Hashable]) -> list[int]:
    """A small number for each key, equal for equal keys."""
    numbers: dict[Hashable, int] = {}
    return [numbers.setdefault(key, len(numbers)) for key in keys]
