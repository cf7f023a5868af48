"""Turns a jaxpr into a Program."""

from __future__ import annotations

import dataclasses
from collections.abc import Callable, Sequence
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from jax import lax
from jax.core import ShapedArray
from jax.experimental.layout import with_layout_constraint
from jax.extend.core import AbstractToken, JaxprEqn, Literal

from autopar import compat
from autopar.errors import AutoparError
from autopar.ir import divergence, memory
from autopar.ir.calls import whole_call_p
from autopar.ir.context import origin_of
from autopar.ir.loops import Batched
from autopar.ir.names import ForeignName, name_of
from autopar.ir.program import Op, Origin, Program, Value
from autopar.ir.source import short
from autopar.layouts.mesh import MeshShape
from autopar.layouts.specs import Pin, read_pin

# Ops that only call a jaxpr, and the parameter that holds it. Differentiation is over by now, so
# their custom derivatives no longer matter.
_CALLS = {
    "call": "call_jaxpr",
    "closed_call": "call_jaxpr",
    "eval_jaxpr": "call_jaxpr",
    "custom_jvp_call": "call_jaxpr",
    "custom_vjp_call": "call_jaxpr",
    "custom_vmap_call": "call",
    "remat_opt": "fwd_jaxpr",
    "composite": "jaxpr",
    "linear_call": "callee",
}


class Builder:
    """Appends ops to one block."""

    def __init__(self, mesh: MeshShape) -> None:
        self.mesh = mesh
        self.ops: list[Op] = []
        self._stored: set[Value] = set()  # on the host by a constraint, which JAX's types ignore

    def add(self, op: Op) -> list[Value]:
        self.ops.append(op)
        return op.results

    def call(
        self, fn: Callable[..., Any], operands: Sequence[Value], origin: Origin
    ) -> list[Value]:
        """Inlines what a JAX function does, as if it had been written at `origin`."""
        types = [jax.ShapeDtypeStruct(value.shape, value.dtype) for value in operands]
        return self.call_traced(jax.make_jaxpr(fn)(*types), operands, origin)

    def call_traced(self, closed: Any, operands: Sequence[Value], origin: Origin) -> list[Value]:
        start = len(self.ops)
        results = self.inline(closed, operands, origin)
        for op in self.ops[start:]:
            op.origin = origin
        return results

    def inline(self, closed: Any, operands: Sequence[Value], caller: Origin) -> list[Value]:
        jaxpr, consts = compat.open_jaxpr(closed)
        inputs = [*(self.literal(c, jax.typeof(c), caller) for c in consts), *operands]
        env = dict(zip((*jaxpr.constvars, *jaxpr.invars), inputs, strict=True))

        def read(atom: Any, origin: Origin) -> Value:
            return self.literal(atom.val, atom.aval, origin) if type(atom) is Literal else env[atom]

        for eqn in jaxpr.eqns:
            origin = origin_of(eqn, caller)
            given = [self._as_typed(read(atom, origin), atom, origin) for atom in eqn.invars]
            results = self._equation(eqn, given, origin)
            env.update(zip(eqn.outvars, results, strict=True))
        return [read(atom, caller) for atom in jaxpr.outvars]

    def pin(
        self, value: Value, spec: object, what: str, origin: Origin, uneven: bool = False
    ) -> Pin:
        """An error in `spec` names the line in full, and a report in short."""
        at = f"{what} at " if origin.source else what
        return Pin(
            read_pin(spec, value.shape, self.mesh, at + origin.source, uneven).dims,
            at + short(origin.source),
        )

    def pinned(self, value: Value, spec: object, what: str, origin: Origin) -> Value:
        pin = self.pin(value, spec, what, origin, uneven=True)
        op = Op("sharding_constraint", [value], [value.like()], {}, origin, result_pin=pin)
        return self.add(op)[0]

    def literal(self, constant: Any, aval: Any, origin: Origin) -> Value:
        return self.add(Op("literal", [], [value_of(aval, origin)], {"value": constant}, origin))[0]

    def _equation(self, eqn: JaxprEqn, operands: list[Value], origin: Origin) -> list[Value]:
        name, params = name_of(eqn.primitive), eqn.params
        if name in _CALLS:
            return self.inline(params[_CALLS[name]], operands, origin)
        if has_reader(name):
            return list(getattr(self, f"_read_{name}")(eqn, operands, origin))
        if compat.is_ordered(eqn):
            raise AutoparError(
                f"{name} at {origin.source} is ordered, which JAX supports on one device only. "
                "Drop ordered=True."
            )
        return self._op(eqn, operands, origin, dict(params))

    def _op(
        self,
        eqn: JaxprEqn,
        operands: list[Value],
        origin: Origin,
        params: dict[str, Any],
        regions: tuple[Program, ...] = (),
    ) -> list[Value]:
        results = [value_of(var.aval, origin) for var in eqn.outvars]
        name, effects = name_of(eqn.primitive), bool(eqn.effects)
        op = Op(name, operands, results, params, origin, eqn.primitive, regions, effects)
        op.weak_types = tuple(getattr(atom.aval, "weak_type", False) for atom in eqn.invars)
        return self.add(op)

    def _region(self, closed: Any, origin: Origin) -> Program:
        inner = Builder(self.mesh)
        jaxpr = compat.open_jaxpr(closed)[0]
        inputs = [value_of(var.aval, origin) for var in jaxpr.invars]
        results = zip(inner.inline(closed, inputs, origin), jaxpr.outvars, strict=True)
        outputs = [inner._as_typed(x, atom, origin) for x, atom in results]
        return Program(inputs, inner.ops, outputs)

    def _read_scan(self, eqn: JaxprEqn, operands: list[Value], origin: Origin) -> list[Value]:
        consts, carry = compat.scan_operand_counts(eqn.params)
        params = {name: eqn.params[name] for name in ("length", "reverse", "unroll")}
        params |= {"consts": consts, "carry": carry}
        return self._op(eqn, operands, origin, params, (self._region(eqn.params["jaxpr"], origin),))

    def _read_cond(self, eqn: JaxprEqn, operands: list[Value], origin: Origin) -> list[Value]:
        branches, platforms = eqn.params["branches"], eqn.params.get("branches_platforms")
        if platforms is not None:  # jax.numpy has branches for Pallas kernels, which never run here
            kept = [i for i, names in enumerate(platforms) if names != ("mosaic",)]
            branches, platforms = [branches[i] for i in kept], tuple(platforms[i] for i in kept)
            if platforms == (None,):
                return self.inline(branches[0], operands[1:], origin)
        regions = tuple(self._region(branch, origin) for branch in branches)
        results = self._op(eqn, operands, origin, {"platforms": platforms}, regions)
        self._check_divergence(eqn.invars[0].aval, origin)
        return results

    def _read_while(self, eqn: JaxprEqn, operands: list[Value], origin: Origin) -> list[Value]:
        test, body = (self._region(eqn.params[f"{p}_jaxpr"], origin) for p in ("cond", "body"))
        test_consts, body_consts = eqn.params["cond_nconsts"], eqn.params["body_nconsts"]
        consts = test_consts + body_consts
        # Both regions take all operands.
        test.inputs[test_consts:test_consts] = [v.like() for v in body.inputs[:body_consts]]
        body.inputs[:0] = [value.like() for value in test.inputs[:test_consts]]
        params: dict[str, Any] = {"consts": consts}
        if test.outputs[0].shape:  # under vmap: run while any example does, and freeze the rest
            params["_batched"] = Batched(test.outputs[0].ndim)
            inner = Builder(self.mesh)
            carry = body.inputs[consts:]
            running = inner.inline(
                eqn.params["cond_jaxpr"], body.inputs[:test_consts] + carry, origin
            )
            body.outputs = [
                inner.call(_select_examples, [*running, new, old], origin)[0]
                for new, old in zip(body.outputs, carry, strict=True)
            ]
            body.ops += inner.ops
            inner = Builder(self.mesh)
            test.outputs = inner.call(jnp.any, test.outputs, origin)
            test.ops += inner.ops
        results = self._op(eqn, operands, origin, params, (test, body))
        self._check_divergence(eqn.params["cond_jaxpr"].out_avals[0], origin)
        return results

    def _check_divergence(self, predicate: Any, origin: Origin) -> None:
        """Of the op that was added last."""
        if predicate.manual_axis_type.varying and not origin.manual >= set(self.mesh.axes):
            divergence.mark_divergent(self.ops[-1])

    def _read_jit(self, eqn: JaxprEqn, operands: list[Value], origin: Origin) -> list[Value]:
        params = eqn.params
        if params["compiler_options_kvs"]:
            raise AutoparError(
                f"The jit at {origin.source} has compiler_options, which XLA takes only for a "
                "whole program. Give them to parallelize, as compiler_options=."
            )

        def placed(side: str, values: Sequence[Value]) -> list[Value]:
            what = f"jit's {side}_shardings"
            rows = zip(values, params[f"{side}_shardings"], params[f"{side}_layouts"], strict=True)
            return [self._constrained(*row, what, origin) for row in rows]

        operands = placed("in", operands)
        if not compat.leaves_inlining_to_xla(params):
            return placed("out", self.inline(params["jaxpr"], operands, origin))
        body = (self._region(params["jaxpr"], origin),)
        return placed("out", self._op(eqn, operands, origin, {"inline": params["inline"]}, body))

    def _read_compute_on(self, eqn: JaxprEqn, operands: list[Value], origin: Origin) -> list[Value]:
        """The compiler reads the attributes of the call itself, so it is kept as a call."""
        params = dict(eqn.params)
        return self._op(eqn, operands, origin, params, (self._region(params.pop("jaxpr"), origin),))

    _read_xla_metadata_call = _read_compute_on

    def _read_remat2(self, eqn: JaxprEqn, operands: list[Value], origin: Origin) -> list[Value]:
        """Without the barrier XLA would merge the recomputation with the forward pass."""
        prevent = eqn.params["prevent_cse"]
        flags = prevent if isinstance(prevent, tuple) else (prevent,) * len(operands)
        guarded = [i for i, flag in enumerate(flags) if flag and eqn.params["differentiated"]]
        if guarded:
            inputs, operands = [operands[i] for i in guarded], list(operands)
            results = [value.like() for value in inputs]
            self.add(Op("optimization_barrier", inputs, results, {}, origin))
            for i, result in zip(guarded, results, strict=True):
                operands[i] = result
        return self.inline(eqn.params["jaxpr"], operands, origin)

    def _read_custom_linear_solve(
        self, eqn: JaxprEqn, operands: list[Value], origin: Origin
    ) -> list[Value]:
        counts = eqn.params["const_lengths"]
        own = operands[counts.matvec + counts.vecmat :][: counts.solve]
        return self.inline(eqn.params["jaxprs"].solve, own + operands[sum(counts) :], origin)

    def _read_custom_partitioning(
        self, eqn: JaxprEqn, operands: list[Value], origin: Origin
    ) -> list[Value]:
        results = self._op(eqn, operands, origin, dict(eqn.params))
        self.ops[-1].primitive = whole_call_p
        return results

    def _read_sharding_constraint(
        self, eqn: JaxprEqn, operands: list[Value], origin: Origin
    ) -> list[Value]:
        place, layout = eqn.params["sharding"], eqn.params["layout"]
        return [self._constrained(operands[0], place, layout, "with_sharding_constraint", origin)]

    def _read_reshard(self, eqn: JaxprEqn, operands: list[Value], origin: Origin) -> list[Value]:
        sharding = eqn.params["dst_sharding"]
        if not sharding.mesh.explicit_axes:  # JAX's own bookkeeping on an Auto mesh
            return operands
        return [self.pinned(operands[0], sharding, "reshard", origin)]

    def _read_device_put(self, eqn: JaxprEqn, operands: list[Value], origin: Origin) -> list[Value]:
        what, results = "device_put", []
        for x, target, var in zip(operands, eqn.params["devices"], eqn.outvars, strict=True):
            on_host, place = value_of(var.aval, origin).on_host, getattr(target, "sharding", target)
            if x.on_host and not on_host:
                (x,) = self.add(memory.transfer(x, False, origin))
            x = self._laid_out(x, place, getattr(target, "layout", None), what, origin)
            if on_host and not x.on_host:
                (x,) = self.add(memory.transfer(x, True, origin))
            results.append(x)
        return results

    def _laid_out(self, x: Value, place: Any, layout: Any, what: str, origin: Origin) -> Value:
        """In code for one device, that device stands for the mesh, and so is no pin."""
        if isinstance(place, jax.NamedSharding) or getattr(place, "num_devices", 1) > 1:
            x = self.pinned(x, place, what, origin)
        if layout is None:
            return x
        return self.call(lambda x: with_layout_constraint(x, layout), [x], origin)[0]

    def _constrained(self, x: Value, place: Any, layout: Any, what: str, origin: Origin) -> Value:
        x = self._laid_out(x, place, layout, what, origin)
        if memory.asks_for_host(place) and not x.on_host:
            (x,) = self.add(memory.transfer(x, True, origin))
            self._stored.add(x)
        return x

    def _as_typed(self, x: Value, atom: Any, origin: Origin) -> Value:
        if x in self._stored and not value_of(atom.aval, origin).on_host:
            return self.add(memory.transfer(x, False, origin))[0]
        return x

    def _read_shard_map(self, eqn: JaxprEqn, operands: list[Value], origin: Origin) -> list[Value]:
        """A shard_map cannot nest in ours, so its body joins the graph at its per-device shapes."""
        what, params = f"shard_map at {origin.source}", eqn.params
        if dict(theirs := MeshShape.of(params["mesh"])) != dict(self.mesh):
            raise AutoparError(
                f"{what} is over the mesh {theirs}, but the function is parallelized over "
                f"{self.mesh}. Use one mesh for both."
            )
        inside = dataclasses.replace(origin, manual=origin.manual | params["newly_manual_axes"])
        edge = {"manual": inside.manual}

        def pin(spec: object, value: Value) -> Pin:
            """Axes that stay automatic may split any dimension that no manual axis does."""
            given = self.pin(value, spec, "shard_map", origin)
            if inside.manual >= set(self.mesh.axes):
                return given
            return Pin(tuple(axes or None for axes in given.dims), given.origin)

        body, blocks = params["jaxpr"], []
        for x, spec, var in zip(operands, params["in_specs"], body.invars, strict=True):
            block = [value_of(var.aval, origin)]
            blocks += self.add(
                Op("shard_map_enter", [x], block, edge, origin, operand_pin=pin(spec, x))
            )
        start = len(self.ops)
        blocks = self.inline(body, blocks, inside)
        if not (params["check_vma"] or inside.manual >= set(self.mesh.axes)):
            divergence.mark_all_divergent(self.ops[start:])
        results = [value_of(var.aval, origin) for var in eqn.outvars]
        for x, spec, y in zip(blocks, params["out_specs"], results, strict=True):
            self.add(Op("shard_map_exit", [x], [y], edge, origin, result_pin=pin(spec, y)))
        return results


def has_reader(name: str) -> bool:
    """Whether ops of this name are inlined or recast here."""
    return not isinstance(name, ForeignName) and (
        name in _CALLS or hasattr(Builder, f"_read_{name}")
    )


def value_of(aval: Any, origin: Origin) -> Value:
    if isinstance(aval, ShapedArray):
        return Value(tuple(aval.shape), aval.dtype, on_host=aval.memory_space == memory.space(True))
    if isinstance(aval, AbstractToken):
        return Value((), np.dtype(jax.dtypes.float0))
    raise AutoparError(
        f"{origin.source or 'The function'} uses a value of type {aval}, and autopar can split "
        "only arrays. Keep mutable state in a plain jax.new_ref, and return its contents."
    )


def _select_examples(running: jax.Array, new: jax.Array, old: jax.Array) -> jax.Array:
    return lax.select(lax.broadcast_in_dim(running, new.shape, range(running.ndim)), new, old)
