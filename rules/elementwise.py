"""Ops that work on each element alone."""

from __future__ import annotations

import operator
from collections.abc import Callable, Iterable
from typing import Any

import jax.numpy as jnp
import numpy as np
from jax import Array

from autopar.ir.program import Op, Value
from autopar.rules.formulas import FORMULAS
from autopar.rules.intervals import ELEMENTWISE
from autopar.rules.rewrites.fusion import join_disjoint
from autopar.spmd.examples import example
from autopar.spmd.rule import Padding, Rule, builtin
from autopar.spmd.signature import Label, Signature, signature

Groups = Iterable[Iterable[int]]


def elementwise_signature(op: Op, linear: Groups = ()) -> Signature:
    shape = op.results[0].shape

    def dims(value: Value) -> list[Label]:
        return [dim if size == shape[dim] else None for dim, size in enumerate(value.shape)]

    return signature(op, map(dims, op.operands), map(dims, op.results), linear=linear)


def elementwise(
    operands: int = 1,
    linear: Callable[[Op], Groups] = lambda op: (),
    on_integers: Callable[..., Any] | None = None,
    results: int = 1,
    **traits: Any,
) -> Rule:
    def evaluate(*operands: np.ndarray) -> Any:
        exact = all(x.dtype.kind in "biu" for x in operands)  # NumPy's floats are not XLA's
        return on_integers(*operands) if on_integers and exact else None

    return builtin(
        example(" -> ".join(", ".join("8" * count) for count in (operands, results))),
        lambda op: elementwise_signature(op, linear(op)),
        padding=Padding(),
        pointwise=True,
        fuses=True,
        **{"evaluate": on_integers and evaluate} | traits,
    )


def _all(op: Op) -> Groups:
    return [range(len(op.operands))]


def high_product(a: Array, b: Array) -> Array:
    """lax.mulhi, from half words. JAX 0.10 cannot compile that op inside shard_map."""
    half, unsigned = 4 * a.dtype.itemsize, jnp.dtype(f"uint{8 * a.dtype.itemsize}")
    x, y = a.astype(unsigned), b.astype(unsigned)
    (x_high, x_low), (y_high, y_low) = (jnp.divmod(word, 1 << half) for word in (x, y))
    middle = x_high * y_low + (x_low * y_low >> half)
    carry = (x_low * y_high + middle % (1 << half)) >> half
    high = (x_high * y_high + (middle >> half) + carry).astype(a.dtype)
    return high - jnp.where(a < 0, b, 0) - jnp.where(b < 0, a, 0)


def _numerator(op: Op) -> Groups:
    return [[0]] if jnp.issubdtype(op.results[0].dtype, jnp.inexact) else []


def _selected(which: np.ndarray, *cases: np.ndarray) -> np.ndarray | None:
    chosen = [which.astype(np.int64) == position for position in range(len(cases))]
    return np.select(chosen, cases, cases[0]) if np.any(chosen, axis=0).all() else None


def _converted(x: np.ndarray, new_dtype: np.dtype[Any]) -> np.ndarray | None:
    """NumPy and XLA wrap integers alike. They may round or saturate a float differently."""
    y = x.astype(new_dtype)
    wraps = x.dtype.kind in "biu" and y.dtype.kind in "biu"
    return y if wraps or y.tolist() == x.tolist() else None


_NONLINEAR = {  # by the number of operands
    1: """
        abs acos acosh acospi asin asinh asinpi atan atanh atanpi bessel_i0e bessel_i1e cbrt ceil
        clz cos cosh cospi digamma erf erf_inv erfc exp exp2 exp2m1 expm1 floor integer_pow
        is_finite lgamma log log1p log2 log2p1 logistic not one_minus_square population_count
        reduce_precision round rsqrt sign sin sinh sinpi sqrt square tan tanh tanpi
    """,
    2: """
        atan2 atan2pi eq_to igamma igamma_grad_a igammac le_to lt_to nextafter polygamma pow
        random_gamma_grad shift_left shift_right_arithmetic shift_right_logical zeta
    """,
    3: "clamp fma fmuladd polynomial regularized_incomplete_beta",
}
_COPIES = "copy imag name real stage stop_gradient xla_metadata_value"
# With these, and the linear ops below, programs work out indices: `(arange(n) + 1) % n`.
_INDEX_ARITHMETIC: dict[str, Callable[..., Any]] = {
    **{name: getattr(operator, name) for name in ("eq", "ne", "lt", "le", "gt", "ge", "xor")},
    "and": operator.and_,
    "or": operator.or_,
    "max": np.maximum,
    "min": np.minimum,
    "rem": lambda a, b: np.fmod(a, b) if np.all(b) else None,
}

_RULES = {
    **{
        name: rule
        for count, names in _NONLINEAR.items()
        for name, rule in dict.fromkeys(names.split(), elementwise(count)).items()
    },
    **dict.fromkeys(_COPIES.split(), elementwise(1, _all, moves_data=True)),
    "complex": elementwise(2, _all, moves_data=True),
    "conj": elementwise(1, _all),
    "add": elementwise(2, _all, operator.add, addends=(0, 1)),
    "add_any": elementwise(2, _all, rewrite=join_disjoint, addends=(0, 1)),
    "sub": elementwise(2, _all, operator.sub, addends=(0,)),
    "neg": elementwise(1, _all, operator.neg),
    **{name: elementwise(2, on_integers=function) for name, function in _INDEX_ARITHMETIC.items()},
    "mul": elementwise(2, lambda op: [[0], [1]], operator.mul),
    "mulhi": elementwise(2, local=lambda site, a, b: high_product(a, b)),
    "div": elementwise(2, _numerator),
    "select_n": elementwise(3, lambda op: [range(1, len(op.operands))], _selected, moves_data=True),
    "convert_element_type": elementwise(1, _all, evaluate=_converted, moves_data=True),
}
RULES = {
    name: Rule(
        "", traits=rule.traits._replace(bounds=ELEMENTWISE.get(name), formula=FORMULAS.get(name))
    )
    for name, rule in _RULES.items()
}
