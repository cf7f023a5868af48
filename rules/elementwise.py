"""Ops that work on each element alone."""

from __future__ import annotations

import operator
from collections.abc import Callable, Iterable
from typing import Any

import jax.numpy as jnp
import numpy as np

from autopar.program.ir import Op, Value
from autopar.spmd.rule import Rule, builtin
from autopar.spmd.signature import Label, Signature, signature

Groups = Iterable[Iterable[int]]


def elementwise_signature(op: Op, linear: Groups = ()) -> Signature:
    shape = op.results[0].shape

    def dims(value: Value) -> list[Label]:
        return [dim if size == shape[dim] else None for dim, size in enumerate(value.shape)]

    return signature(op, map(dims, op.operands), map(dims, op.results), linear=linear)


def elementwise(
    notation: str = "... -> ...",
    linear: Callable[[Op], Groups] = lambda op: (),
    evaluate: Callable[..., Any] | None = None,
    **behaviour: Any,
) -> Rule:
    return builtin(
        notation,
        lambda op: elementwise_signature(op, linear(op) if _keeps_precision(op) else ()),
        evaluate=evaluate and (lambda op, *operands: evaluate(*operands)),
        pointwise=True,
        fuses=True,
        **behaviour,
    )


def _keeps_precision(op: Op) -> bool:
    """Partial sums can be far larger than their total, so they are never rounded or truncated."""
    old, new = op.operands[-1].dtype, op.results[0].dtype
    if old == new:
        return True
    if not (jnp.issubdtype(old, jnp.inexact) and jnp.issubdtype(new, jnp.inexact)):
        return False
    was, now = jnp.finfo(old), jnp.finfo(new)
    return bool(now.nmant >= was.nmant and now.nexp >= was.nexp)


def _all(op: Op) -> Groups:
    return [range(len(op.operands))]


def _numerator(op: Op) -> Groups:
    return [[0]] if jnp.issubdtype(op.results[0].dtype, jnp.inexact) else []


_NONLINEAR = """
    abs acos acosh acospi and asin asinh asinpi atan atan2 atan2pi atanh atanpi bessel_i0e
    bessel_i1e cbrt ceil clamp clz cos cosh cospi digamma eq eq_to erf erf_inv erfc exp exp2 exp2m1
    expm1 floor fma fmuladd ge gt igamma igamma_grad_a igammac integer_pow is_finite le le_to lgamma
    log log1p log2 log2p1 logistic lt_to max min mulhi ne nextafter not one_minus_square or
    polygamma polynomial population_count pow random_gamma_grad reciprocal reduce_precision
    regularized_incomplete_beta rem round rsqrt shift_left shift_right_arithmetic
    shift_right_logical sign sin sinh sinpi sqrt square tan tanh tanpi xor zeta
"""
_LINEAR = "add_any complex conj copy imag name real stage stop_gradient xla_metadata_value"
_SUM = "..., ... -> ...  [linear in 0 + 1]"

RULES = {
    **dict.fromkeys(_NONLINEAR.split(), elementwise()),
    **dict.fromkeys(_LINEAR.split(), elementwise("... -> ...  [linear]", _all)),
    # `evaluate` covers the arithmetic by which jax.numpy wraps negative indices.
    "add": elementwise(_SUM, _all, operator.add),
    "sub": elementwise(_SUM, _all, operator.sub),
    "neg": elementwise("... -> ...  [linear]", _all, operator.neg),
    "lt": elementwise(evaluate=operator.lt),
    "mul": elementwise("..., ... -> ...  [linear in 0; in 1]", lambda op: [[0], [1]], operator.mul),
    "div": elementwise("..., ... -> ...  [linear in 0]", _numerator),
    "select_n": elementwise(
        "..., ..., ... -> ...  [linear in the cases]",
        lambda op: [range(1, len(op.operands))],
        lambda which, *cases: np.choose(which, cases),
    ),
    "convert_element_type": elementwise("... -> ...  [linear if it widens]", _all, np.asarray),
}
