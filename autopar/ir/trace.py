"""Dynamic to static: runs a function on abstract values, and keeps the graph."""

from __future__ import annotations

import contextlib
from collections.abc import Callable, Sequence
from dataclasses import dataclass
from typing import Any

import jax
from jax.interpreters import partial_eval
from jax.sharding import AbstractMesh, AxisType

from autopar import compat
from autopar.errors import AutoparError
from autopar.ir import jax_errors, memory, refs
from autopar.ir.builder import Builder, value_of
from autopar.ir.program import Origin, Program, Value
from autopar.ir.source import failing_line
from autopar.layouts.mesh import AnyMesh, MeshShape

_NEEDS_A_CONCRETE_VALUE = (
    jax.errors.ConcretizationTypeError,
    jax.errors.TracerArrayConversionError,
    jax.errors.TracerIntegerConversionError,
    jax.errors.NonConcreteBooleanIndexError,
)


@dataclass(frozen=True)
class Traced:
    """The program's inputs are the function's arguments, and then the arrays it closes over.

    A Ref among them stands for its contents. If written, its last contents follow the results.
    """

    program: Program
    captured: list[Any]
    results: Any  # a tree of ShapeDtypeStructs
    written: dict[int, int]  # for each of those outputs, the input that is its Ref
    jaxpr: Any  # with its custom derivatives; it takes the closed-over arrays first


def trace(fn: Callable[..., Any], types: Sequence[jax.ShapeDtypeStruct], mesh: AnyMesh) -> Traced:
    """A function that moves values between memories gets arguments in host memory as jit would
    give them. For any other they are fetched first, since it would compute on the host, or fail.
    """
    on_host = [bool(memory.asks_for_host(t.sharding)) for t in types]
    if not any(on_host):
        return _trace_on_either(mesh, fn, types)
    with contextlib.suppress(ValueError, TypeError):  # it mixes memories, or fails below too
        traced = _trace_on_either(mesh, fn, types)
        if memory.places_its_values(traced.program):
            return traced

    def fetching(*arguments: Any) -> Any:
        pairs = zip(arguments, on_host, strict=True)
        fetched = [memory.moved(x, on_host=False) if host else x for x, host in pairs]
        stored = dict(zip(map(id, fetched), arguments, strict=True))
        return jax.tree.map(lambda y: stored.get(id(y), y), fn(*fetched))  # untouched, it stays

    return _trace_on_either(mesh, fetching, types)


def _trace_on_either(
    mesh: AnyMesh, fn: Callable[..., Any], types: Sequence[jax.ShapeDtypeStruct]
) -> Traced:
    """Code for one device traces on an Auto twin of the mesh, where no sharding is a type error.

    Code that names Explicit axes (`out_sharding=`, `reshard`) traces only on the mesh itself.
    """
    twin = mesh.abstract_mesh.update_axis_types(dict.fromkeys(mesh.axis_names, AxisType.Auto))
    host = jax.NamedSharding(twin, jax.P(), memory_kind=memory.HOST)
    plain = [t.update(sharding=host if memory.asks_for_host(t.sharding) else None) for t in types]
    try:
        return _trace_on(twin, fn, plain)
    except (AutoparError, ValueError, TypeError) as error:
        theirs = error.__cause__ if isinstance(error, AutoparError) else error
        if not (mesh.explicit_axes and jax_errors.needs_explicit_axes(theirs)):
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
            if (advice := jax_errors.advice(error)) is None:
                raise
            cause = str(error).splitlines()[0].rstrip(".")
            raise AutoparError(f"{failing_line(error)}: {cause}. {advice}".strip()) from error
        jaxpr, captured = _with_constants_as_inputs(closed)
        inputs = [value_of(refs.contents_type(var.aval), Origin()) for var in jaxpr.invars]
        body = inlined(jaxpr, inputs, Origin(), MeshShape.of(mesh))
    closed_over, arguments = inputs[: len(captured)], inputs[len(captured) :]
    for index, value in enumerate(closed_over):
        value.name = value.path = f"closed-over array {index}"
    program = Program([*arguments, *closed_over], body.ops, body.outputs[: len(jaxpr.outvars)])
    contents = [x for x, var in zip(inputs, jaxpr.invars, strict=True) if refs.is_ref(var)]
    numbers, written = {value: index for index, value in enumerate(program.inputs)}, {}
    for first, last in zip(contents, body.outputs[len(jaxpr.outvars) :], strict=True):
        if last is not first:
            written[len(program.outputs)] = numbers[first]
            program.outputs.append(last)
    return Traced(program, captured, results, written, jaxpr)


def inlined(closed: Any, inputs: list[Value], caller: Origin, mesh: MeshShape) -> Program:
    """The live ops of a jaxpr, on these inputs, with no Ref and no high-level primitive."""
    builder, operands = Builder(mesh), inputs

    def opened(closed: Any) -> Any:
        nonlocal operands
        jaxpr, consts = _with_constants_as_inputs(closed)
        operands = [*(builder.literal(c, jax.typeof(c), caller) for c in consts), *operands]
        return jaxpr

    jaxpr = opened(refs.without_refs(opened(closed)))
    if jaxpr.is_high:
        jaxpr = opened(_with_plain_primitives(jaxpr))
    live, _ = partial_eval.dce_jaxpr(jaxpr, [True] * len(jaxpr.outvars), instantiate=True)
    outputs = builder.inline(live, operands, caller)
    return Program(inputs, builder.ops, outputs)


def _with_constants_as_inputs(closed: Any) -> tuple[Any, list[Any]]:
    jaxpr, consts = compat.open_jaxpr(closed)
    return jaxpr.replace(constvars=[], invars=[*jaxpr.constvars, *jaxpr.invars]), consts


def _with_plain_primitives(jaxpr: Any) -> Any:
    """Expands the high-level primitives that newer JAX keeps whole until lowering."""
    run = jax.jit(lambda *inputs: jax.core.eval_jaxpr(jaxpr, (), *inputs))
    return run.trace(*(var.aval for var in jaxpr.invars)).lojax.jaxpr
