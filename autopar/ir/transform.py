"""The one way to edit a block: visit each op in order, and say what stands in for its results."""

from __future__ import annotations

from collections.abc import Callable, Iterable, Sequence

from autopar.ir.builder import Builder
from autopar.ir.program import Op, Origin, Program, Value

# From an op and what stands in for its operands, to what stands in for its results.
Visit = Callable[[Op, list[Value]], Sequence[Value] | None]


class Replacements(dict[Value, Value]):
    """A value that is not listed stands for itself."""

    def __missing__(self, value: Value) -> Value:
        return value


def barrier(values: Sequence[Value], origin: Origin) -> Op:
    """XLA reads none of its results until it has made all these values."""
    return Op("optimization_barrier", list(values), [x.like() for x in values], {}, origin)


def transform(
    block: Program,
    visit: Visit,
    out: Builder,
    values: dict[Value, Value] | None = None,
    order: Iterable[Op] | None = None,
) -> Program:
    """A new block, of the ops that `visit` adds to `out`.

    If `visit` gives None, the op itself moves to the new block, so the old one is no longer valid.
    `values` has what stands in for the inputs, and gets every other replacement as it is made.
    """
    new = Replacements() if values is None else values
    inputs, out.ops = [new[x] for x in block.inputs], []
    for op in block.ops if order is None else order:
        operands = [new[x] for x in op.operands]
        if (results := visit(op, operands)) is None:
            op.operands = operands
            out.add(op)
        else:
            new.update(zip(op.results, results, strict=False))
    return Program(inputs, out.ops, [new[y] for y in block.outputs])


def edit(
    block: Program,
    visit: Visit,
    out: Builder,
    values: dict[Value, Value] | None = None,
    order: Iterable[Op] | None = None,
) -> None:
    """`transform`, in place."""
    new = transform(block, visit, out, values, order)
    block.ops, block.outputs = new.ops, new.outputs
