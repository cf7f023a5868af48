"""One plan, and the jitted function that runs it."""

from __future__ import annotations

import dataclasses
import functools
from collections.abc import Mapping, Sequence
from typing import Any

import jax
from jax.sharding import NamedSharding

from autopar import compat
from autopar.api.arguments import Call, Selection, split_static
from autopar.api.contexts import is_outside_all_traces, is_staging, value_of
from autopar.api.eager import is_hunting_nans, run_eagerly
from autopar.api.gradients import Planned
from autopar.api.leaves import holds_fixed, unfix
from autopar.api.objects import holds_objects, unpack
from autopar.api.refs import check_refs_lie_right
from autopar.api.request import Request
from autopar.api.updates import Updated
from autopar.errors import AutoparError
from autopar.ir import memory, refs
from autopar.ir.trace import Traced
from autopar.layouts.layout import Layout
from autopar.plan.plan import Plan


class Executable:
    def __init__(
        self,
        request: Request,
        static: Selection,
        call: Call,
        arrived: Mapping[int, Layout],
        earlier: Plan | None,
    ) -> None:
        self.call, self.arrived = call, arrived
        self.checked = False  # whether it was seen to fit, as compiled
        self.plan, traced = request.plan(call, arrived, earlier)
        self.layouts = self.plan._schedule.seen(self.plan._schedule.root.inputs)
        self.shardings = jax.tree.leaves((self.plan.in_shardings, self.plan.kwarg_shardings))
        inputs = self.plan._schedule.root.inputs[: len(call.types)]
        self._offloaded = {at for at, x in enumerate(inputs) if x.value.on_host} - call.on_host
        # A tracer from an enclosing transformation is gone by the next call.
        self.reusable = not any(isinstance(x, jax.core.Tracer) for x in traced.captured)
        # jit takes in_shardings only for a call without keyword arguments.
        self.places_arguments = not self.plan.kwarg_shardings and not call.static.kwargs
        if has_refs := any(t.is_ref for t in call.types) or any(map(refs.is_ref, traced.captured)):
            self.places_arguments = False  # jit refuses to write a Ref under an equivalent spec
        self._planned, self._static = Planned(request, self.plan, traced), static
        jit, options = self._jit(request, static, traced), dict(self.plan.compiler_options)
        self.jitted, self._nested = jit(compiler_options=options), jit()
        self._captured = traced.captured
        if has_refs:  # JAX takes no shardings from an inner jit that has Refs
            self._nested = jit(out_shardings=None)
        self.run = self._run_with_options if options or has_refs else self.jitted
        self._own_options, self._donates = request.settings.compiler_options, any(request.donate)
        self.returns_fixed = holds_fixed(traced.results)
        self._result_types = {(t.shape, t.dtype) for t in jax.tree.leaves(traced.results)}

    def serves(self, call: Call, arrived: Mapping[int, Layout]) -> bool:
        """Of a call with the same types. State that the plan offloads comes from the devices at
        first, and from the host after that."""
        if call.on_host - self._offloaded != self.call.on_host:
            return False
        if is_staging() and not self._offloaded <= call.on_host:  # as a loop's carry, say
            return False
        as_planned = all(self.layouts[index] is layout for index, layout in arrived.items())
        return as_planned and self.arrived.keys() <= arrived.keys()

    def _jit(self, request: Request, static: Selection, traced: Traced) -> Any:
        types = jax.tree.leaves(traced.results)

        def parallelized(*args: Any, **kwargs: Any) -> Any:
            leaves = jax.tree.leaves(split_static(args, kwargs, static)[:2])
            if is_hunting_nans():
                return self._run_plain_function(request, leaves)
            return self._planned(*leaves)

        parallelized.__name__ = getattr(request.fn, "__name__", parallelized.__name__)
        count = len(self.call.positions) + len(self.call.static.args)
        options: dict[str, Any] = {}
        if self.places_arguments:
            options["in_shardings"] = self.plan.in_shardings
        return functools.partial(
            jax.jit,
            parallelized,
            out_shardings=compat.result_shardings(self.plan.out_shardings, types),
            static_argnums=[position for position, _, _ in self.call.static.args],
            static_argnames=static.names,
            donate_argnums=[i for i in range(count) if request.donate.has_position(i, count)],
            donate_argnames=request.donate.names,
            keep_unused=True,
            **options,
        )

    def _run_plain_function(self, request: Request, leaves: Sequence[Any]) -> Any:
        if any(map(_is_deleted, leaves)):
            raise FloatingPointError(
                "A result has a NaN or an infinity, but the arguments were donated, so the op "
                "cannot be found. Turn the check on before the function's first call."
            )
        plain = functools.partial(self.call.apply, request.fn, donate=request.donate)
        return run_eagerly(plain, leaves, request.mesh)

    def _run_with_options(self, *args: Any, **kwargs: Any) -> Any:
        if is_outside_all_traces():
            return self.jitted(*args, **kwargs)
        return self.run_transformed(*args, **kwargs)

    def run_transformed(self, *args: Any, **kwargs: Any) -> Any:
        """JAX takes options only from the outermost jit. Under a gradient, each pass is a jit of
        its own: JAX's split of ours would refuse options, and donate what the second pass needs."""
        if not is_staging():
            return self._planned(*jax.tree.leaves(split_static(args, kwargs, self._static)[:2]))
        if self._own_options:
            raise AutoparError(
                "A function with compiler_options is called inside jax.jit, lax.scan or the like, "
                "and is compiled with it. Give the options to the outermost jit instead."
            )
        return self._nested(*args, **kwargs)

    @property
    def digest(self) -> str:
        return self.plan._digest

    @functools.cached_property
    def shown_plan(self) -> Plan:
        """With shardings in the shape of the caller's own arguments and result."""
        plan, outs = self.plan, self.plan.out_shardings
        ins = (plan.in_shardings, plan.kwarg_shardings)
        if not holds_objects((ins, outs)) and not holds_fixed((ins, outs)):
            return plan
        ins, outs = unfix((ins, outs), lambda _: None)
        args, kwargs = unpack(jax.tree.map(lambda x: x, ins), [])
        outs = (
            unpack(jax.tree.map(lambda x: x, outs.result), [])
            if isinstance(outs, Updated)
            else outs
        )
        return dataclasses.replace(
            plan, in_shardings=args, kwarg_shardings=kwargs, out_shardings=outs
        )

    def trace(self) -> jax.stages.Traced:
        call = self.call
        placed = (t.update(sharding=s) for t, s in zip(call.types, self.shardings, strict=True))
        args, kwargs = call.static.merge(*call.tree.unflatten(placed))
        traced: jax.stages.Traced = self.jitted.trace(*args, **kwargs)
        return traced

    def moved(self, leaves: Sequence[Any], misplaced: Sequence[int]) -> list[Any]:
        """The leaves, with those on the mesh. Donating one of them spares its original,
        unless the plan offloads it and so counts on the memory that the original takes."""
        placed = list(leaves)
        moved = jax.device_put(
            [leaves[i] for i in misplaced], [self.shardings[i] for i in misplaced]
        )
        for index in reversed(misplaced):
            placed[index] = x = moved.pop()
            if self._donates and _may_share_a_shard(value_of(leaves[index]), self.shardings[index]):
                placed[index] = jax.device_put(x, self.shardings[index], may_alias=False)
        read = set(map(id, placed))
        for x in (leaves[index] for index in self._offloaded):
            if id(x) not in read and _is_alive(x) and not memory.asks_for_host(x.sharding):
                x.delete()
        return placed

    def misplaced(self, leaves: Sequence[Any]) -> list[int]:
        """The arguments that are to be moved before the call, rather than by jit."""

        def lies_right(leaf: Any, sharding: NamedSharding, given: jax.ShapeDtypeStruct) -> bool:
            if isinstance(leaf, jax.core.Tracer) or refs.is_ref(leaf):
                return True
            if not isinstance(leaf, jax.Array):
                # jit moves a host array faster, but compiles again when a result takes its place,
                # and what was checked was compiled for arrays on the mesh.
                may_be_state = (given.shape, given.dtype) in self._result_types
                by_jit = self.places_arguments and not memory.asks_for_host(sharding)
                by_jit &= sharding.is_fully_addressable
                return by_jit and not may_be_state and not self.checked
            alike = getattr(leaf.sharding, "mesh", None) == sharding.mesh
            return alike and leaf.sharding.is_equivalent_to(sharding, leaf.ndim)

        check_refs_lie_right([*leaves, *self._captured], self.plan._schedule, self.plan.mesh)
        rows = enumerate(zip(map(value_of, leaves), self.shardings, self.call.types, strict=True))
        return [index for index, row in rows if not lies_right(*row)]


def _is_deleted(x: Any) -> bool:
    return isinstance(x, jax.Array) and not isinstance(x, jax.core.Tracer) and x.is_deleted()


def _is_alive(x: Any) -> bool:
    return isinstance(x, jax.Array) and not isinstance(x, jax.core.Tracer) and not x.is_deleted()


def _may_share_a_shard(x: Any, sharding: NamedSharding) -> bool:
    """A move keeps a shard that is already in place, even with may_alias=False."""
    return isinstance(x, jax.Array) and x.sharding.shard_shape(x.shape) == sharding.shard_shape(
        x.shape
    )
