"""Dynamic to static: runs a function on abstract values, and keeps the graph."""

from __future__ import annotations

import re
from collections.abc import Callable, Sequence
from dataclasses import dataclass
from typing import Any

import jax
from jax.interpreters import partial_eval
from jax.sharding import AbstractMesh, AxisType

from autopar import compat
from autopar.errors import AutoparError
from autopar.layouts.mesh import AnyMesh, MeshShape
from autopar.program.builder import Builder, value_of
from autopar.program.ir import Origin, Program
from autopar.program.source import failing_line

_NEEDS_A_CONCRETE_VALUE = (
    jax.errors.ConcretizationTypeError,
    jax.errors.TracerArrayConversionError,
    jax.errors.TracerIntegerConversionError,
    jax.errors.NonConcreteBooleanIndexError,
)


@dataclass(frozen=True)
class Traced:
    """The program's inputs are the function's arguments, and then the arrays it closes over."""

    program: Program
    captured: list[Any]
    results: Any  # a tree of ShapeDtypeStructs


def trace(fn: Callable[..., Any], types: Sequence[jax.ShapeDtypeStruct], mesh: AnyMesh) -> Traced:
    """Code for one device traces on an Auto twin of the mesh, where no sharding is a type error.

    Code that names Explicit axes (`out_sharding=`, `reshard`) traces only on the mesh itself.
    """
    twin = mesh.abstract_mesh.update_axis_types(dict.fromkeys(mesh.axis_names, AxisType.Auto))
    plain = [jax.ShapeDtypeStruct(t.shape, t.dtype, weak_type=t.weak_type) for t in types]
    try:
        return _trace_on(twin, fn, plain)
    except (AutoparError, ValueError, TypeError) as error:
        theirs = error.__cause__ if isinstance(error, AutoparError) else error
        if not (mesh.explicit_axes and re.search("Explicit|AxisType|axis_types", str(theirs))):
            raise
    return _trace_on(mesh.abstract_mesh, fn, types)


def _trace_on(
    mesh: AbstractMesh, fn: Callable[..., Any], types: Sequence[jax.ShapeDtypeStruct]
) -> Traced:
    with jax.sharding.use_abstract_mesh(mesh):
        try:
            # A new function each time: JAX caches traces by function, with what they closed over.
            closed, results = jax.make_jaxpr(lambda *xs: fn(*xs), return_shape=True)(*types)
        except _NEEDS_A_CONCRETE_VALUE as error:
            raise AutoparError(
                f"{failing_line(error)}: Python needs the contents of a traced value here, which "
                f"a static graph does not have ({str(error).splitlines()[0]}). Use lax.cond, "
                "lax.while_loop or jnp.where, or list the argument in static_argnums or "
                "static_argnames."
            ) from error
        except Exception as error:
            if (advice := _advice(error)) is None:
                raise
            cause = str(error).splitlines()[0].rstrip(".")
            raise AutoparError(f"{failing_line(error)}: {cause}. {advice}".strip()) from error
        jaxpr, captured = compat.open_jaxpr(closed)
        inputs = [value_of(var.aval, Origin()) for var in (*jaxpr.constvars, *jaxpr.invars)]
        jaxpr = jaxpr.replace(constvars=[], invars=[*jaxpr.constvars, *jaxpr.invars])
        if jaxpr.is_high:
            jaxpr = _with_plain_primitives(jaxpr)
    live, _ = partial_eval.dce_jaxpr(jaxpr, [True] * len(jaxpr.outvars), instantiate=True)
    builder = Builder(MeshShape.of(mesh))
    outputs = builder.inline(live, inputs, Origin())
    closed_over, arguments = inputs[: len(captured)], inputs[len(captured) :]
    for index, value in enumerate(closed_over):
        value.name = f"closed-over array {index}"
    return Traced(Program([*arguments, *closed_over], builder.ops, outputs), captured, results)


def _advice(error: Exception) -> str | None:
    """For JAX's errors about shardings and traced sizes. It exports no class for them."""
    text = f"{type(error).__name__}: {error}"
    if isinstance(error, AutoparError):
        return None
    if text.startswith("ShardingTypeError"):
        return (
            "An array that is closed over keeps its Explicit axes in its type: pass it as an "
            "argument. Code that names Explicit axes needs in_specs that agree with it."
        )
    if text.startswith("IndexError") and "Tracer" in text:
        return "Use lax.dynamic_slice, or list the argument in static_argnums or static_argnames."
    if "should match the mesh passed to shard_map" in text:
        return "Use one mesh for the shard_map and for parallelize."
    if "in_specs passed to shard_map" in text:
        return "Over Explicit axes, give parallelize in_specs that agree with the shard_map's."
    is_about_a_spec = "^DuplicateSpecError|^ValueError.*(with_sharding_constraint|Resource axis)"
    return "" if re.search(is_about_a_spec, text, re.DOTALL) else None


def _with_plain_primitives(jaxpr: Any) -> Any:
    """Expands the high-level primitives that newer JAX keeps whole until lowering."""
    run = jax.jit(lambda *inputs: jax.core.eval_jaxpr(jaxpr, (), *inputs))
    return compat.open_jaxpr(run.trace(*(var.aval for var in jaxpr.invars)).lojax.jaxpr)[0]
