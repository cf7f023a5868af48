"""What elementwise ops compute, in a form that works on numbers and on symbolic expressions."""

from __future__ import annotations

import operator
from collections.abc import Callable
from typing import Any

import jax.numpy as jnp

from autopar.ir.program import Op

Formula = Callable[..., Any]


def _plain(function: Formula) -> Callable[[Op], Formula | None]:
    return lambda op: function


def _on_bools(function: Formula) -> Callable[[Op], Formula | None]:
    return lambda op: function if op.results[0].dtype == bool else None


def _same(x: Any) -> Any:
    return x


def _keeps_all_bits(op: Op) -> Formula | None:
    """As jax.checkpoint's does, on each value that it saves."""
    own = jnp.finfo(op.results[0].dtype)  # type: ignore[no-untyped-call]
    kept = op.params["exponent_bits"] >= own.nexp and op.params["mantissa_bits"] >= own.nmant
    return _same if kept else None


def _selected(which: Any, first: Any, second: Any) -> Any:
    return first + which * (second - first)


_COPIES = ("convert_element_type", "copy", "name", "stop_gradient")
_OPERATORS = ("abs", "add", "eq", "ge", "gt", "le", "lt", "mul", "ne", "neg", "sub")
FORMULAS: dict[str, Callable[[Op], Formula | None]] = {
    **dict.fromkeys(_COPIES, _plain(_same)),
    **{name: _plain(getattr(operator, name)) for name in _OPERATORS},
    **{name: _plain(operator.methodcaller(name)) for name in ("exp", "log", "tanh")},
    "add_any": _plain(operator.add),
    "div": lambda op: None if op.results[0].dtype.kind in "iu" else operator.truediv,
    "integer_pow": lambda op: lambda x: x ** op.params["y"],
    "square": _plain(lambda x: x * x),
    "one_minus_square": _plain(lambda x: 1 - x * x),
    "reduce_precision": _keeps_all_bits,
    "max": _plain(max),
    "min": _plain(min),
    "and": _on_bools(operator.mul),
    "or": _on_bools(lambda a, b: a + b - a * b),
    "not": _on_bools(lambda x: 1 - x),
    "select_n": lambda op: _selected if op.operands[0].dtype == bool else None,
}
