"""Tells one program from another, in any process."""

from __future__ import annotations

import enum
import functools
import hashlib
import json
from collections.abc import Collection, Iterator
from typing import Any

import numpy as np

from autopar.analysis.structure import structure
from autopar.ir.numbering import constant_ops
from autopar.ir.program import Op, Program
from autopar.spmd.rule import Slot


def fingerprint(program: Program) -> str:
    """Of the ops, their types, plain parameters and wiring. Lines, scopes and names do not count,
    and nor do scalar constants or floats among the parameters: no layout depends on them."""

    def of_op(op: Op) -> Any:
        return op.name, plain_params(op, floats=False)

    type_name = functools.cache(lambda shape, dtype: f"{dtype}{list(shape)}")
    skipped = constant_ops(program)
    return digest(structure(program, of_op, lambda x: type_name(x.shape, x.dtype), skipped))


def slots_of(program: Program, skipped: Collection[Op]) -> Iterator[Slot]:
    """Each use of a value."""
    for block in program.blocks():
        ops = (op for op in block.ops if op not in skipped)
        yield from ((op, at) for op in ops for at in range(len(op.operands)))
        yield from ((block, at) for at in range(len(block.outputs)))


def plain_params(op: Op, floats: bool = True) -> list[tuple[str, Any]]:
    found = ((name, _plain(x, floats)) for name, x in op.params.items() if x is not None)
    return sorted((name, plain) for name, plain in found if plain is not None)


def _plain(param: Any, floats: bool) -> Any:
    """A parameter as JSON, or None if it has no form that is the same in every process."""
    if type(param) in (int, bool):
        return repr(param)
    if isinstance(param, tuple | list):
        return [_plain(item, floats) for item in param]
    if isinstance(param, enum.Enum):
        return param.name
    if isinstance(param, str):
        return param
    if isinstance(param, np.dtype) or "key" in str(getattr(param, "dtype", "")):
        return None
    if isinstance(param, int | float | complex | np.generic) or getattr(param, "shape", None) == ():
        number = np.asarray(param).item()
        return repr(number) if floats or isinstance(number, int) else None
    return None


def digest(content: Any) -> str:
    return hashlib.sha256(json.dumps(content, sort_keys=True).encode()).hexdigest()
