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
from autopar.ops.primitive import Operands, Params, bind, define, like
from autopar.program.ir import Op, Value
from autopar.spmd.rule import FALLBACK, CarriesRule, Rule, RuleTable, builtin, signature_of
from autopar.spmd.signature import SUM, Signature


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
        # A built-in rule of the same name is for another op.
        rule = next(
            (table[n] for n in [self.name] if n in table and not table[n].behaviour.derive),
            self.rule,
        )
        if rule is None:
            return FALLBACK
        if op.params["batched"]:
            leading = "".join(f"vmap{level} " for level in range(op.params["batched"]))
            sides = (
                ", ".join(leading + p for p in side.split(","))
                for side in rule.notation.split("->")
            )
            rule = dataclasses.replace(rule, notation=" -> ".join(sides))
        if op.primitive is self.forward_p:
            return rule
        return builtin(f"the gradient of {rule}", functools.partial(self._mirrored, rule))

    def _mirrored(self, rule: Rule, op: Op) -> Signature:
        """A gradient is summed over every factor that its operand lacks."""
        primals = op.operands[: op.params["count"]]
        types = jax.eval_shape(functools.partial(self._forward, **op.params), *_plain(primals))
        results = [Value(t.shape, t.dtype) for t in types]
        forward = signature_of(rule, Op(self.name, primals, results, origin=op.origin))

        def smooth(dims: Sequence[Any], values: Sequence[Value]) -> tuple[Any, ...]:
            return tuple(d for d, value in zip(dims, values, strict=True) if _is_smooth(value))

        # Which device holds a maximum is not known locally, so that factor stays whole here.
        factors = tuple(
            f._replace(size=1) if f.split.reduction in ("max", "min") else f._replace(split=SUM)
            for f in forward.factors
        )
        return Signature(
            factors,
            forward.operands + smooth(forward.results, results),
            smooth(forward.operands, primals),
            tuple(value.shape for value in (*op.operands, *op.results)),
            flops=2 * forward.flops,
        )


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

    return define(name, compute, result_types, multiple_results=True, lift=lift)
