"""Shifts an interleaving by shifting one of its halves.

    shift(interleave(a, b))  ->  interleave(shift(b), a)

`lax.associative_scan` shifts its running values at every level on its way down, and each level is
an interleaving of the one before. One halo then serves them all.
"""

from __future__ import annotations

import functools

from jax import Array, lax

from autopar.exchange.routing import Copy
from autopar.ir.program import Op, Origin, Program, Value
from autopar.ir.transform import edit
from autopar.rules.boxes import Splice, with_entry
from autopar.spmd.rewriter import Rewriter

_EVEN, _ODD = (0, 1, 1), (1, 0, 1)  # the pads that spread an array over every other row


def shift_halves(block: Program, rewriter: Rewriter) -> None:
    shifted: dict[tuple[Value, int], Value] = {}

    def shift(x: Value, dim: int, origin: Origin) -> Value:
        if (x, dim) not in shifted:
            if halves := _halves(x, dim, rewriter):
                operands = [shift(halves[1], dim, origin), halves[0]]
                made = rewriter.call(functools.partial(_interleaved, dim), operands, origin)
            else:
                made = rewriter.add(Splice([(x, _by_one(x, dim))]).making([x.like()], origin))
            shifted[x, dim] = made[0]
        return shifted[x, dim]

    def visit(op: Op, operands: list[Value]) -> list[Value] | None:
        op.operands = operands
        splice = Splice.of(op, rewriter)
        if splice is None or splice.fill or len(splice.parts) > 1 or len(op.results) > 1:
            return None
        ((x, copy),) = splice.parts
        dims = (
            d for d in range(x.ndim) if x.shape == op.results[0].shape and copy == _by_one(x, d)
        )
        return next(([shift(x, dim, op.origin)] for dim in dims if dim in interleaved), None)

    pads = (op.params["padding_config"] for op in block.ops if op.name == "pad")
    if interleaved := {widths.index(_ODD) for widths in pads if _ODD in widths}:
        edit(block, visit, rewriter)


def _by_one(x: Value, dim: int) -> Copy:
    zero = (0,) * x.ndim
    return Copy(0, 0, zero, with_entry(zero, dim, 1), with_entry(x.shape, dim, x.shape[dim] - 1))


def _widths(rank: int, dim: int, own: tuple[int, int, int]) -> tuple[tuple[int, int, int], ...]:
    return tuple(own if d == dim else (0, 0, 0) for d in range(rank))


def _interleaved(dim: int, *halves: Array) -> Array:
    even, odd = (
        lax.pad(x, x.dtype.type(0), _widths(x.ndim, dim, own))
        for x, own in zip(halves, (_EVEN, _ODD), strict=True)
    )
    return even + odd


def _halves(x: Value, dim: int, rewriter: Rewriter) -> list[Value] | None:
    """The even rows and the odd ones, if the mesh divides those as well as it does all."""
    op, size = x.producer, x.shape[dim]
    if op is None or op.name != "add" or size < 4 or rewriter.divides_better(size, size // 2):
        return None
    found = []
    for pad, own in zip((y.producer for y in op.operands), (_EVEN, _ODD), strict=True):
        if pad is None or pad.name != "pad" or not all(map(rewriter.may_restate, (op, pad))):
            return None
        is_spread = tuple(pad.params["padding_config"]) == _widths(x.ndim, dim, own)
        if not is_spread or rewriter.scalar(pad.operands[1]) != 0:
            return None
        found.append(pad.operands[0])
    return found
