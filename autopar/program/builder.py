"""Turns a jaxpr into a Program."""

from __future__ import annotations

import dataclasses
import functools
from collections.abc import Callable, Sequence
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from jax import lax
from jax.core import ShapedArray
from jax.extend import source_info_util
from jax.extend.core import AbstractToken, JaxprEqn, Literal

from autopar import compat
from autopar.errors import AutoparError
from autopar.layouts.mesh import MeshShape
from autopar.layouts.specs import Pin, read_pin
from autopar.program.ir import Op, Origin, Program, Value
from autopar.program.source import user_line

# Ops that only call a jaxpr, and the parameter that holds it. Differentiation is over by now, so
# their custom derivatives no longer matter.
_CALLS = {
    "jit": "jaxpr",
    "call": "call_jaxpr",
    "closed_call": "call_jaxpr",
    "eval_jaxpr": "call_jaxpr",
    "custom_jvp_call": "call_jaxpr",
    "custom_vjp_call": "call_jaxpr",
    "custom_vmap_call": "call",
    "remat_opt": "fwd_jaxpr",
    "composite": "jaxpr",
    "xla_metadata_call": "jaxpr",
    "linear_call": "callee",
}
_RECOMPUTED = "rematted_computation"


class Builder:
    """Appends ops to one block."""

    def __init__(self, mesh: MeshShape) -> None:
        self.mesh = mesh
        self.ops: list[Op] = []

    def add(self, op: Op) -> list[Value]:
        self.ops.append(op)
        return op.results

    def call(
        self, fn: Callable[..., Any], operands: Sequence[Value], origin: Origin
    ) -> list[Value]:
        """Inlines what a JAX function does, as if it had been written at `origin`."""
        types = [jax.ShapeDtypeStruct(value.shape, value.dtype) for value in operands]
        start = len(self.ops)
        results = self.inline(jax.make_jaxpr(fn)(*types), operands, origin)
        for op in self.ops[start:]:
            op.origin = origin
        return results

    def inline(self, closed: Any, operands: Sequence[Value], caller: Origin) -> list[Value]:
        jaxpr, consts = compat.open_jaxpr(closed)
        inputs = [*(self._literal(c, jax.typeof(c), caller) for c in consts), *operands]
        env = dict(zip((*jaxpr.constvars, *jaxpr.invars), inputs, strict=True))

        def read(atom: Any, origin: Origin) -> Value:
            return (
                self._literal(atom.val, atom.aval, origin) if type(atom) is Literal else env[atom]
            )

        for eqn in jaxpr.eqns:
            origin = _origin(eqn, caller)
            results = self._equation(eqn, [read(atom, origin) for atom in eqn.invars], origin)
            env.update(zip(eqn.outvars, results, strict=True))
        return [read(atom, caller) for atom in jaxpr.outvars]

    def pinned(self, value: Value, spec: object, what: str, origin: Origin) -> Value:
        pin = read_pin(spec, value.shape, self.mesh, what)
        op = Op("sharding_constraint", [value], [value.like()], {}, origin, result_pin=pin)
        return self.add(op)[0]

    def _literal(self, constant: Any, aval: Any, origin: Origin) -> Value:
        return self.add(Op("literal", [], [value_of(aval, origin)], {"value": constant}, origin))[0]

    def _equation(self, eqn: JaxprEqn, operands: list[Value], origin: Origin) -> list[Value]:
        name, params = eqn.primitive.name, eqn.params
        if name in _CALLS:
            return self.inline(params[_CALLS[name]], operands, origin)
        if special := getattr(self, f"_read_{name}", None):
            return list(special(eqn, operands, origin))
        if params.get("ordered") or "Ordered" in str(params.get("effect", "")):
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
        name, effects = eqn.primitive.name, bool(eqn.effects)
        return self.add(
            Op(name, operands, results, params, origin, eqn.primitive, regions, effects)
        )

    def _region(self, closed: Any, origin: Origin) -> Program:
        inner = Builder(self.mesh)
        inputs = [value_of(var.aval, origin) for var in compat.open_jaxpr(closed)[0].invars]
        outputs = inner.inline(closed, inputs, origin)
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
        return self._op(eqn, operands, origin, {"platforms": platforms}, regions)

    def _read_while(self, eqn: JaxprEqn, operands: list[Value], origin: Origin) -> list[Value]:
        test, body = (self._region(eqn.params[f"{p}_jaxpr"], origin) for p in ("cond", "body"))
        test_consts, body_consts = eqn.params["cond_nconsts"], eqn.params["body_nconsts"]
        consts = test_consts + body_consts
        # Both regions take all operands.
        test.inputs[test_consts:test_consts] = [v.like() for v in body.inputs[:body_consts]]
        body.inputs[:0] = [value.like() for value in test.inputs[:test_consts]]
        if test.outputs[0].shape:  # under vmap: run while any example does, and freeze the rest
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
        return self._op(eqn, operands, origin, {"consts": consts}, (test, body))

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

    def _read_sharding_constraint(
        self, eqn: JaxprEqn, operands: list[Value], origin: Origin
    ) -> list[Value]:
        what = f"with_sharding_constraint at {origin.source}"
        return [self.pinned(operands[0], eqn.params["sharding"], what, origin)]

    def _read_reshard(self, eqn: JaxprEqn, operands: list[Value], origin: Origin) -> list[Value]:
        sharding = eqn.params["dst_sharding"]
        if not sharding.mesh.explicit_axes:  # JAX's own bookkeeping on an Auto mesh
            return operands
        return [self.pinned(operands[0], sharding, f"reshard at {origin.source}", origin)]

    def _read_device_put(self, eqn: JaxprEqn, operands: list[Value], origin: Origin) -> list[Value]:
        return [
            self.pinned(value, place, f"device_put at {origin.source}", origin)
            if isinstance(place, jax.NamedSharding)
            else value
            for value, place in zip(operands, eqn.params["devices"], strict=True)
        ]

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
            dims = read_pin(spec, value.shape, self.mesh, what).dims
            return Pin(
                dims if inside.manual >= set(self.mesh.axes) else tuple(a or None for a in dims),
                what,
            )

        body, blocks = params["jaxpr"], []
        for x, spec, var in zip(operands, params["in_specs"], body.invars, strict=True):
            block = [value_of(var.aval, origin)]
            blocks += self.add(
                Op("shard_map_enter", [x], block, edge, origin, operand_pin=pin(spec, x))
            )
        blocks = self.inline(body, blocks, inside)
        results = [value_of(var.aval, origin) for var in eqn.outvars]
        for x, spec, y in zip(blocks, params["out_specs"], results, strict=True):
            self.add(Op("shard_map_exit", [x], [y], edge, origin, result_pin=pin(spec, y)))
        return results


def has_reader(name: str) -> bool:
    """Whether ops of this name are inlined or recast here, and so need no rule under it."""
    return name in _CALLS or hasattr(Builder, f"_read_{name}")


def value_of(aval: Any, origin: Origin) -> Value:
    if isinstance(aval, ShapedArray):
        return Value(tuple(aval.shape), aval.dtype)
    if isinstance(aval, AbstractToken):
        return Value((), np.dtype(jax.dtypes.float0))
    raise AutoparError(
        f"{origin.source or 'The function'} uses a value of type {aval}, and autopar can split "
        "only arrays. Pass mutable state in as an argument, and return its new value."
    )


def _select_examples(running: jax.Array, new: jax.Array, old: jax.Array) -> jax.Array:
    return lax.select(lax.broadcast_in_dim(running, new.shape, range(running.ndim)), new, old)


def _origin(eqn: JaxprEqn, caller: Origin) -> Origin:
    """What happens inside a library's own jit has no line or outer scope but the caller's."""
    info = eqn.source_info
    source = user_line(info.traceback)
    names = (caller.name_stack or source_info_util.new_name_stack()) + info.name_stack
    scope, backward, recomputed = _read_names(names)
    source, traceback = (source, info.traceback) if source else (caller.source, caller.traceback)
    return Origin(source, scope, backward, caller.manual, traceback, names, recomputed)


@functools.lru_cache(maxsize=4096)
def _read_names(names: Any) -> tuple[str, bool, bool]:
    """The scope, and whether the op is of the backward pass or is recomputed for it."""
    scopes, backward, recomputed = [], False, False
    for element in names.stack:
        if type(element).__name__ == "Transform":
            backward |= element.name == "transpose"
        elif element.name == _RECOMPUTED:
            backward, recomputed = False, True
        else:
            scopes.append(element.name)
    return "/".join(scopes), backward, recomputed
