"""The ordinary JAX that a primitive lowers to, if it does."""

from __future__ import annotations

import functools
from collections.abc import Callable
from typing import Any

import jax
from jax import lax

from autopar import compat
from autopar.ir.context import at_line
from autopar.ir.names import name_of
from autopar.ir.program import Op
from autopar.ir.promotion import standard_promotion
from autopar.layouts.mesh import MeshShape


def lowered_function(op: Op) -> Callable[..., Any] | None:
    """The op as a function of its operands. None if it lowers to a kernel or to HLO of its own."""
    if op.primitive is None or any(value.on_host for value in (*op.operands, *op.results)):
        return None
    functions = compat.lowering_functions(op.primitive)
    # JAX's sparse kernels only speed up their default. Any other kernel may be what the op is for.
    if (default := functions.get("default")) and _is_from(default, "jax.experimental.sparse"):
        functions = {"default": default}
    known = {name: functools.partial(fn, **op.params) for name, fn in functions.items() if fn}
    if len(known) < len(functions):
        return None
    if known.keys() <= {"default"}:
        return known.get("default")
    return functools.partial(lax.platform_dependent, **known)


def _is_from(fn: Callable[..., Any], package: str) -> bool:
    return str(getattr(fn, "__module__", "")).startswith(package)


def traced_like(op: Op, fn: Callable[..., Any], mesh: MeshShape) -> Any | None:
    """The closed jaxpr of `fn` on the op's operands, if it has one with the op's results."""
    weak = op.weak_types or [False] * len(op.operands)
    types = [
        jax.core.ShapedArray(x.shape, x.dtype, weak_type=is_weak)
        for x, is_weak in zip(op.operands, weak, strict=True)
    ]
    manual = [(axis, mesh[axis]) for axis in mesh.ordered(op.origin.manual)]
    try:
        with at_line(op.origin), standard_promotion():
            closed = jax.make_jaxpr(lambda *operands: fn(*operands), axis_env=manual)(*types)
    except Exception:  # another library's code can fail in any way, and does so again if it must
        return None
    if any(name_of(eqn.primitive) == "composite" for eqn in closed.eqns):
        return None  # XLA knows a composite by its name, and may have a kernel for it
    made, wanted = ([(y.shape, y.dtype) for y in side] for side in (closed.out_avals, op.results))
    return closed if made == wanted else None
