"""Loops and branches whose bodies may read any value of the blocks around, as closures do."""

from __future__ import annotations

from collections.abc import Callable
from typing import Any

import numpy as np
from jax import lax
from jax.extend.core.primitives import cond_p

from autopar.ir.program import Op, Origin, Program, Value
from autopar.ir.scan import Inputs, Scan
from autopar.ir.transform import Replacements, edit
from autopar.spmd.rewriter import Rewriter


def add_scan(
    out: Rewriter,
    length: int,
    starts: list[Value],
    iteration: Callable[[Rewriter, Value, list[Value]], list[Value]],
    origin: Origin,
    **options: Any,
) -> list[Value]:
    """The last carries. `iteration` makes the next ones from its number and the carries."""
    inner, number = Rewriter(out.mesh, out.rules), Value((), np.dtype(np.int32))
    carries = [x.like() for x in starts]
    consts, body = _closed(inner, [*carries, number], iteration(inner, number, list(carries)))
    numbers = out.call(lambda: lax.iota(np.int32, length), [], origin)
    return out.add(Scan.build(Inputs(consts, starts, numbers), body, length, origin, **options).op)


def add_if(
    out: Rewriter,
    test: Value,
    state: list[Value],
    update: Callable[[Rewriter, list[Value]], list[Value]],
    origin: Origin,
    odds: float,
) -> list[Value]:
    """The state, updated if the test holds, which it does so often."""
    inner, own = Rewriter(out.mesh, out.rules), [x.like() for x in state]
    consts, taken = _closed(inner, own, update(inner, list(own)))
    unread = [x.like() for x in taken.inputs]
    regions = Program(unread, [], unread[len(consts) :]), taken
    operands = [*out.call(lambda x: x.astype(np.int32), [test], origin), *consts, *state]
    params = {"platforms": None, "odds": odds}
    return out.add(Op("cond", operands, [x.like() for x in state], params, origin, cond_p, regions))


def _closed(
    inner: Rewriter, inputs: list[Value], outputs: list[Value]
) -> tuple[list[Value], Program]:
    """What some ops read from outside, and a region of them that takes that first."""
    own = {*inputs, *(y for op in inner.ops for y in op.results)}
    read = (*(x for op in inner.ops for x in op.operands), *outputs)
    consts = Replacements((x, x.like()) for x in dict.fromkeys(read) if x not in own)
    body = Program([*consts.values(), *inputs], inner.ops, outputs)
    edit(body, lambda op, operands: None, inner, consts)
    return list(consts), body
