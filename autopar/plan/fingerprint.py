"""Tells one program from another, in any process, and numbers its values and their uses."""

from __future__ import annotations

import enum
import hashlib
import json
from collections.abc import Iterator
from typing import Any

import numpy as np

from autopar.program.ir import Program, Value
from autopar.spmd.rule import Slot


def values_of(program: Program) -> Iterator[Value]:
    for block in program.blocks():
        yield from block.inputs
        yield from (value for op in block.ops for value in op.results)


def slots_of(program: Program) -> Iterator[Slot]:
    for block in program.blocks():
        yield from ((op, at) for op in block.ops for at in range(len(op.operands)))
        yield from ((block, at) for at in range(len(block.outputs)))


def fingerprint(program: Program) -> str:
    """Of the ops, their types, plain parameters and wiring; not of lines, scopes or names."""
    numbers = {value: number for number, value in enumerate(values_of(program))}
    rows: list[Any] = [list(map(repr, numbers))]
    for block in program.blocks():
        for op in block.ops:
            params = sorted(
                (name, plain) for name, v in op.params.items() if (plain := _plain(v)) is not None
            )
            rows.append([op.name, params, [numbers[value] for value in op.operands]])
        rows.append([numbers[value] for value in block.outputs])
    return digest(rows)


def _plain(param: Any) -> Any:
    """A parameter as JSON, or None if it has no form that is the same in every process."""
    if isinstance(param, tuple | list):
        return [_plain(item) for item in param]
    if isinstance(param, enum.Enum):
        return param.name
    if isinstance(param, str):
        return param
    if isinstance(param, int | float | complex | np.generic) or getattr(param, "shape", None) == ():
        return (
            None
            if isinstance(param, np.dtype) or "key" in str(getattr(param, "dtype", ""))
            else repr(np.asarray(param).item())
        )
    return None


def digest(content: Any) -> str:
    return hashlib.sha256(json.dumps(content, sort_keys=True).encode()).hexdigest()
