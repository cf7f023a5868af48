"""A plan as a function that JAX can differentiate in reverse.

A plan has lost the custom derivatives of its function, and its collectives would transpose badly.
So the function is differentiated as it was traced, and each of the two passes gets its own plan.
"""

from __future__ import annotations

import contextlib
import dataclasses
import functools
from collections.abc import Callable, Sequence
from itertools import compress
from typing import Any

import jax
import jax.numpy as jnp
from jax import lax
from jax.custom_derivatives import SymbolicZero
from jax.interpreters import ad
from jax.sharding import Mesh

from autopar import compat
from autopar.api.arguments import Call, Parameters, Selection, Static
from autopar.api.contexts import is_staging
from autopar.api.eager import is_hunting_nans, replay, run_eagerly
from autopar.api.hosts import check_hosts_agree
from autopar.api.pins import shardings_of
from autopar.api.request import Request
from autopar.api.tangents import push_forward
from autopar.errors import AutoparError
from autopar.explain.fit import DoesNotFit
from autopar.ir import refs
from autopar.ir.trace import Traced, trace
from autopar.lowering.dist2dense import dist2dense
from autopar.lowering.ordering import needs_order
from autopar.paths import matches
from autopar.plan.plan import Plan

Flags = tuple[bool, ...]


class Planned:
    """Its inputs are the arguments' leaves, and then the tracers and Refs that it closes over."""

    def __init__(
        self, request: Request, plan: Plan, traced: Traced, awaits_inputs: bool = False
    ) -> None:
        self.request, self.plan, self.traced = request, plan, traced
        self._tracers = [isinstance(x, jax.core.Tracer) or refs.is_ref(x) for x in traced.captured]
        self._has_refs = any(map(refs.is_ref, traced.jaxpr.invars))
        self._arguments = len(traced.program.inputs) - len(traced.captured)
        self._local = dist2dense(plan._schedule, request.mesh, awaits_inputs)
        self._derivatives = functools.cache(functools.partial(_Derivative, self))
        self.run: Any = jax.custom_jvp(
            lambda *xs: self._run(xs) if is_staging() or self._has_refs else self._jitted(xs)
        )
        self.run.defjvp(self._jvp, symbolic_zeros=True)

    def __call__(self, *leaves: Any) -> Any:
        def run(*inputs: Any) -> Any:
            return self.run(*inputs[: len(leaves)], *compress(inputs[len(leaves) :], self._tracers))

        results = refs.run_in_place(run, [*leaves, *self.traced.captured], self.traced.written)
        return jax.tree.unflatten(jax.tree.structure(self.traced.results), results)

    @functools.cached_property
    def inputs(self) -> list[jax.ShapeDtypeStruct]:
        avals, count = [var.aval for var in self.traced.jaxpr.invars], len(self._tracers)
        types = self._placed([*avals[count:], *avals[:count]], self.plan._schedule.root.inputs)
        return list(compress(types, [*[True] * self._arguments, *self._tracers]))

    @functools.cached_property
    def results(self) -> list[jax.ShapeDtypeStruct]:
        return self._placed(jax.tree.leaves(self.traced.results), self.plan._schedule.root.outputs)

    def as_traced(self, inputs: Sequence[Any]) -> list[Any]:
        return list(jax.core.eval_jaxpr(self.traced.jaxpr, (), *self._operands(inputs)))

    def _operands(self, inputs: Sequence[Any]) -> list[Any]:
        return [*self._closed_over(inputs), *inputs[: self._arguments]]

    @functools.cached_property
    def _jitted(self) -> Any:
        """For a gradient that has no jit around it."""

        def run(inputs: Sequence[Any]) -> Any:
            if is_hunting_nans():
                op_by_op = functools.partial(replay, self.traced.jaxpr)
                return run_eagerly(op_by_op, self._operands(inputs), self.request.mesh)
            return self._run(inputs)

        outs = compat.result_shardings([y.sharding for y in self.results], self.results)
        return jax.jit(run, out_shardings=outs, compiler_options=dict(self.plan.compiler_options))

    def _run(self, inputs: Sequence[Any]) -> list[Any]:
        results = self._local(*inputs[: self._arguments], *self._closed_over(inputs))
        types = jax.tree.leaves(self.traced.results)  # the last contents of Refs follow these
        return [*map(_with_weakness, results, types), *results[len(types) :]]

    def _closed_over(self, inputs: Sequence[Any]) -> list[Any]:
        given, pairs = (
            iter(inputs[self._arguments :]),
            zip(self.traced.captured, self._tracers, strict=True),
        )
        return [next(given) if is_tracer else x for x, is_tracer in pairs]

    def _placed(self, types: Sequence[Any], buffers: Any) -> list[jax.ShapeDtypeStruct]:
        shardings = shardings_of(
            [None] * len(types), self.plan._schedule, buffers, self.request.mesh
        )
        return [
            jax.ShapeDtypeStruct(t.shape, t.dtype, weak_type=t.weak_type, sharding=sharding)
            for t, sharding in zip(types, shardings, strict=True)
        ]

    def _jvp(self, inputs: Sequence[Any], tangents: Sequence[Any]) -> tuple[Any, Any]:
        if self._has_refs:
            raise AutoparError(
                "A function that takes or closes over a Ref cannot be differentiated from outside. "
                "Put jax.grad inside: ap.parallelize(jax.grad(f), mesh)."
            )
        varied = tuple(_is_inexact(t) and not isinstance(t, SymbolicZero) for t in tangents)
        in_order = needs_order(self.request.mesh) and is_staging()
        derivative = self._derivatives(varied, in_order)
        results, kept = derivative.forward(*inputs)
        types = [jax.typeof(y).to_tangent_aval() for y in results]
        saved = (*inputs, *kept, *(results if in_order else ()))
        pushed = push_forward(derivative.backward, saved, list(compress(tangents, varied)), types)
        pairs = zip(pushed, types, strict=True)
        return results, [t if _is_inexact(t) else SymbolicZero(aval) for t, aval in pairs]


class _Derivative:
    """Of a planned function, by some of its inputs. Both passes keep the layouts of its ends.

    With `in_order`, the backward pass takes the results too, and sends nothing before it has them.
    """

    def __init__(self, primal: Planned, varied: Flags, in_order: bool) -> None:
        self._primal, self._varied, self._in_order = primal, varied, in_order
        self._backward = functools.cache(self._plan_backward)
        self._reached: list[bool] = []  # the varied inputs that the latest pullback got to
        self._keeping = self._plan_forward()

    def forward(self, *inputs: Any) -> Any:
        """The results, and the residuals that are not inputs."""
        return self._keeping(*inputs) if self._keeping else (self._primal.run(*inputs), [])

    def backward(self, saved: Sequence[Any], cotangents: Sequence[Any]) -> Any:
        given = tuple(ct is not None for ct in cotangents)
        placed = (
            ct if isinstance(ct, jax.core.Tracer) else jax.device_put(ct, y.sharding)
            for ct, y in compress(zip(cotangents, self._primal.results, strict=True), given)
        )
        return self._backward(given)(*saved, *placed)

    def _plan_forward(self) -> Planned | None:
        """None if the residuals leave no room. The backward pass then runs the function again,
        in one plan that can recompute layer by layer or run in chunks."""
        primal, settings = self._primal, self._primal.request.settings

        def forward(*inputs: Any) -> Any:
            results, pull_back = self._vjp(inputs)
            leaves, self._pull_back = jax.tree.flatten(pull_back)
            saved = {id(x): x for x in (*inputs, *leaves) if isinstance(x, jax.core.Tracer)}
            places = {key: place for place, key in enumerate(saved)}
            self._residuals = [(places.get(id(x)), None if id(x) in saved else x) for x in leaves]
            return results, list(saved.values())[len(inputs) :]

        def planned() -> Planned:
            outs = [y.sharding for y in primal.results]
            return _plan(primal.request, forward, primal.inputs, (outs, None))

        if not settings.recompute or primal.traced.jaxpr.effects:  # which must not happen twice
            return planned()
        with contextlib.suppress(DoesNotFit):
            keeping = planned()
            # The backward pass holds all that is saved, and about what the function itself holds.
            if keeping.plan.peak_bytes + primal.plan.peak_bytes <= settings.memory_limit:
                return keeping
        return None

    def _plan_backward(self, given: Flags) -> Planned:
        primal, keeping = self._primal, self._keeping
        saved = [*primal.inputs, *(keeping.results[len(given) :] if keeping else ())]
        saved += primal.results if self._in_order else ()

        def backward(*operands: Any) -> Any:
            if keeping:
                leaves = (x if at is None else operands[at] for at, x in self._residuals)
                pull_back = jax.tree.unflatten(self._pull_back, leaves)
            else:
                _, pull_back = self._vjp(operands[: len(primal.inputs)])
            # Zeros stay symbolic on both sides, since zero times an infinite slope is NaN.
            cotangents, pairs = iter(operands[len(saved) :]), zip(given, self._types, strict=True)
            self._reached = [False] * sum(self._varied)
            grads = pull_back([next(cotangents) if has else ad.Zero(t) for has, t in pairs])
            return [g if has else None for g, has in zip(grads, self._reached, strict=True)]

        outs = [x.sharding for x in compress(primal.inputs, self._varied)]
        types = [*saved, *compress(primal.results, given)]
        return _plan(primal.request, backward, types, outs, awaits_inputs=self._in_order)

    def _vjp(self, inputs: Sequence[Any]) -> tuple[list[Any], Any]:
        def note(_: None, cotangents: Sequence[Any]) -> tuple[Any, ...]:
            self._reached = [not isinstance(ct, SymbolicZero) for ct in cotangents]
            return tuple(None if isinstance(ct, SymbolicZero) else ct for ct in cotangents)

        noted: Any = jax.custom_vjp(lambda *xs: xs)
        noted.defvjp(lambda *xs: (tuple(x.value for x in xs), None), note, symbolic_zeros=True)

        def function(*moving: Any) -> list[Any]:
            new, pairs = iter(noted(*moving)), zip(inputs, self._varied, strict=True)
            return self._primal.as_traced([next(new) if varies else x for x, varies in pairs])

        results, pull_back = jax.vjp(function, *compress(inputs, self._varied))
        self._types = [jax.typeof(y).to_tangent_aval() for y in results]
        return results, pull_back


def _plan(
    request: Request,
    fn: Callable[..., Any],
    types: Sequence[Any],
    outs: Any,
    awaits_inputs: bool = False,
) -> Planned:
    """One pass, with the options of the function's own request."""
    mesh, settings = request.mesh, request.settings
    if settings.op_specs:  # A pass has only some of the function's ops.
        ops = trace(fn, types, mesh).program.walk()
        paths = {op.path for op in ops if op.results and not op.origin.backward}
        met = {p: s for p, s in settings.op_specs.items() if any(matches(x, p) for x in paths)}
        settings = settings._replace(op_specs=met)
    request = dataclasses.replace(
        request,
        fn=fn,
        parameters=Parameters(fn),
        in_specs=tuple(t.sharding for t in types),
        kwarg_specs={},
        out_specs=outs,
        settings=settings,
        saved=None,
        overrun=0,
        donate=Selection((), ()),
    )
    call = Call.of(tuple(types), {}, Static(), request.parameters)
    try:
        plan, traced = request.plan(call, {}, None)
    except DoesNotFit as error:
        raise DoesNotFit(
            f"In a gradient from outside: {error.summary}",
            " Put jax.grad inside, as in ap.parallelize(jax.grad(f), mesh), so that one plan "
            "chooses the layouts of both passes.",
        ) from error
    if isinstance(mesh, Mesh) and mesh.is_multi_process:
        check_hosts_agree(mesh, plan._digest)
    return Planned(request, plan, traced, awaits_inputs)


def _is_inexact(x: Any) -> bool:
    return bool(jnp.issubdtype(x.dtype, jnp.inexact))


def _with_weakness(x: jax.Array, wanted: jax.ShapeDtypeStruct) -> Any:
    """Some collectives drop a weak type. A state that came back without it would plan again."""
    if x.weak_type == wanted.weak_type:
        return x
    return lax.convert_element_type_p.bind(
        x, new_dtype=x.dtype, weak_type=wanted.weak_type, sharding=None
    )
