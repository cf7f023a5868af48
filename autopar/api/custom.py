"""Users' own ops: a function that stays one op, forward and backward, with a rule of its own."""

from __future__ import annotations

import dataclasses
import functools
from collections.abc import Callable, Sequence
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array
from jax.core import ShapedArray

from autopar.errors import AutoparError
from autopar.ir.program import Op, Value
from autopar.ops.primitive import Operands, Params, bind, define, like
from autopar.spmd.rule import FALLBACK, CarriesRule, Rule, RuleTable, builtin, signature_of
from autopar.spmd.signature import SUM, Dims, Signature


def custom_op(
    rule: Rule | str | None = None, *, name: str | None = None
) -> Callable[[Callable[..., Any]], Callable[..., Any]]:
    """Keeps a function (a Pallas kernel, a custom_vjp) whole, to be called on each device's blocks.

    Arrays go in by position and are described by `rule`. Keyword arguments are static. The function
    must take its sizes from its operands. Its backward op, `<name>_grad`, gets the mirror image of
    the rule. Without `rule`, the op takes the one under its name in `parallelize(rules=...)`.
    """
    if not (rule is None or isinstance(rule, Rule | str)):
        raise AutoparError(
            "custom_op needs a rule: write @ap.custom_op(ap.Rule('m k, k n -> m n'))."
        )

    def decorate(fn: Callable[..., Any]) -> Callable[..., Any]:
        own = Rule(rule) if isinstance(rule, str) else rule
        definition = _Definition(name or getattr(fn, "__name__", "custom_op"), fn, own)

        @functools.wraps(fn)
        def call(*arrays: Any, **static: Any) -> Any:
            return definition.apply([jnp.asarray(x) for x in arrays], static)

        return call

    return decorate


class _Definition(CarriesRule):
    def __init__(self, name: str, fn: Callable[..., Any], rule: Rule | None) -> None:
        self.name, self.fn, self.rule = name, fn, rule
        self.forward_p = _define(name, self._forward)
        self.backward_p = _define(f"{name}_grad", self._backward)

    def __repr__(self) -> str:
        return self.name

    def apply(self, arrays: Sequence[Array], static: dict[str, Any]) -> Any:
        try:
            options = tuple(sorted(static.items()))
            hash(options)
        except TypeError as error:
            raise AutoparError(
                f"{self.name}: keyword arguments are static and must be hashable ({error}). "
                "Pass arrays by position."
            ) from error
        if not arrays:
            raise AutoparError(f"{self.name} got no array. Pass arrays by position.")
        params = {"definition": self, "options": options, "batched": 0}

        @jax.custom_vjp
        def run(*operands: Array) -> list[Array]:
            return list(bind(self.forward_p, *operands, **params))

        def pull_back(operands: Sequence[Array], cotangents: Sequence[Array]) -> tuple[Any, ...]:
            smooth = [c for c in cotangents if _is_smooth(c)]
            grads = iter(bind(self.backward_p, *operands, *smooth, count=len(operands), **params))
            return tuple(next(grads) if _is_smooth(x) else None for x in operands)

        run.defvjp(lambda *operands: (run(*operands), operands), pull_back)
        tree = jax.tree.structure(
            jax.eval_shape(functools.partial(self.fn, **static), *_plain(arrays))
        )
        return jax.tree.unflatten(tree, run(*_varying_together(arrays)))

    def _forward(self, *operands: Array, options: Any, batched: int, **_: Any) -> list[Array]:
        fn: Callable[..., Any] = functools.partial(self.fn, **dict(options))
        for _level in range(batched):
            fn = jax.vmap(fn)
        return jax.tree.leaves(fn(*operands))

    def _backward(self, *operands: Array, count: int, **params: Any) -> list[Array]:
        primals = operands[:count]

        def smooth_part(*varied: Array) -> list[Array]:
            fresh = iter(varied)
            results = self._forward(
                *(next(fresh) if _is_smooth(x) else x for x in primals), **params
            )
            return [y for y in results if _is_smooth(y)]

        _, pull_back = jax.vjp(smooth_part, *filter(_is_smooth, primals))
        return list(pull_back(list(operands[count:])))

    def rule_in(self, table: RuleTable, op: Op) -> Rule:
        given = table.users_rule(self.name)
        rule = given if given and not given.is_builtin else self.rule
        if rule is None:
            return FALLBACK
        if levels := op.params["batched"]:
            rule = _under_vmap(rule, levels)
        if op.primitive is self.forward_p:
            return rule
        return builtin(lambda name: op, functools.partial(self._mirrored, rule))

    def _mirrored(self, rule: Rule, op: Op) -> Signature:
        """A gradient is summed over every factor that its operand lacks."""
        primals = op.operands[: op.params["count"]]
        types = jax.eval_shape(functools.partial(self._forward, **op.params), *_plain(primals))
        results = [Value(t.shape, t.dtype) for t in types]
        # Which device holds a maximum is not known locally, so that factor stays whole here.
        extremes = [name for name, how in rule.reduce.items() if how != "sum"]
        rule = dataclasses.replace(rule, whole=(*rule.whole, *extremes))
        forward = signature_of(rule, Op(self.name, primals, results, origin=op.origin))

        def smooth(dims: Sequence[Dims], values: Sequence[Value]) -> tuple[Dims, ...]:
            return tuple(d for d, value in zip(dims, values, strict=True) if _is_smooth(value))

        return Signature(
            tuple(factor._replace(split=SUM) for factor in forward.factors),
            forward.operands + smooth(forward.results, results),
            smooth(forward.operands, primals),
            tuple(value.shape for value in (*op.operands, *op.results)),
            flops=2 * forward.flops,
        )

    def backward_of(self, op: Op) -> Callable[..., Any] | None:
        rng = np.random.default_rng(0)
        cotangents = [rng.normal(size=y.shape).astype(y.dtype) for y in op.results if _is_smooth(y)]

        def backward(*operands: Array) -> Any:
            return self.backward_p.bind(*operands, *cotangents, count=len(operands), **op.params)

        if op.primitive is not self.forward_p or not cotangents:
            return None
        try:
            gradients = jax.eval_shape(backward, *_plain(op.operands))
        except Exception:  # JAX has no one error for a kernel or a loop that lacks a derivative
            return None
        return backward if gradients else None


def backward_of(op: Op) -> Callable[..., Any] | None:
    """For a differentiable custom op: its backward op on its operands and seeded cotangents."""
    definition = op.params.get("definition")
    return definition.backward_of(op) if isinstance(definition, _Definition) else None


def _under_vmap(rule: Rule, levels: int) -> Rule:
    leading = "".join(f"vmap{level} " for level in range(levels))
    sides = (side.split(",") for side in rule.notation.split("->"))
    notation = " -> ".join(", ".join(leading + array for array in side) for side in sides)
    return dataclasses.replace(rule, notation=notation)


def _is_smooth(x: Any) -> bool:
    return x.dtype != jax.dtypes.float0 and bool(jnp.issubdtype(x.dtype, np.inexact))


def _plain(arrays: Sequence[Any]) -> list[jax.ShapeDtypeStruct]:
    return [jax.ShapeDtypeStruct(x.shape, x.dtype) for x in arrays]


def _varying_together(arrays: Sequence[Array]) -> list[Array]:
    """Inside shard_map, casting outside the custom_vjp lets JAX sum the gradients that need it."""
    varying = [jax.typeof(x).manual_axis_type.varying for x in arrays]
    union: frozenset[str] = frozenset().union(*varying)
    return [
        jax.lax.pcast(x, tuple(sorted(union - own)), to="varying")
        for x, own in zip(arrays, varying, strict=True)
    ]


def _define(name: str, compute: Callable[..., list[Array]]) -> Any:
    def result_types(*operands: ShapedArray, **params: Any) -> list[ShapedArray]:
        types = jax.eval_shape(functools.partial(compute, **params), *_plain(operands))
        return [like(operands[0], t.shape, t.dtype, [None] * t.ndim) for t in types]

    def lift(operands: Operands, params: Params) -> tuple[Operands, Params]:
        return operands, {**params, "batched": params["batched"] + 1}

    return define(name, compute, result_types, multiple_results=True, lift=lift, built_in=False)
