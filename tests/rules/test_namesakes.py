"""A user's op may have any name, and is never taken for the built-in of that name."""

import gc

import jax
import jax.numpy as jnp
import pytest
from jax.extend.core import Primitive
from jax.interpreters import mlir
from jax.sharding import PartitionSpec as P

import autopar as ap
from autopar.ir.names import name_of
from tests.rules.running import GRID, assert_same, sent
from tests.support import floats, make_mesh

X = floats(8, 16)
NAMES = [
    "jit",
    "scan",
    "cond",
    "while",
    "literal",
    "splice",
    "residual",
    "add",
    "rev",
    "slice",
    "transpose",
    "sharding_constraint",
]


def primitive(name, fn):
    made = Primitive(name)
    made.def_abstract_eval(lambda x: x)
    lower = mlir.lower_fun(fn, multiple_results=False)
    mlir.register_lowering(made, lambda context, x: lower(context, x))  # which hides `fn`
    return made.bind


def around(ops):
    """Between ops whose rewrites look at their neighbours."""
    return lambda x: [jnp.cumsum(op(x[::-1]), 1)[::-1] + op(x)[:1] for op in ops]


def test_custom_ops():
    ops = [ap.custom_op("a b -> a b", name=name)(lambda x: x * 2) for name in NAMES]
    sent(around(ops), (X,), P("data", "model"), sizes=GRID)


def test_primitives_without_a_rule_run_whole_under_their_own_names():
    fn = around([primitive(name, lambda x: x - x.mean()) for name in NAMES])
    step = ap.parallelize(fn, make_mesh(**GRID), P("data", "model"), strategy="propagate")
    with pytest.warns(ap.AutoparWarning, match="has no rule"):
        assert {fallback.op for fallback in step.plan(X).fallbacks} == set(NAMES)
    assert_same(step(X), jax.jit(fn)(X))


@pytest.mark.parametrize("rule", [ap.Rule("a b -> a b"), ap.RULES["sin"]])
def test_two_primitives_of_one_name_take_its_rule_and_stay_two(rule):
    one, other = primitive("rev", jnp.tanh), primitive("rev", jnp.exp)
    options = {"rules": ap.RULES | {"rev": rule}, "op_specs": {"rev": P("d")}}
    assert sent(lambda x: one(x) + other(x), (X,), P("d"), **options) == 0


def test_every_primitive_of_jax_that_has_a_rule_is_known_as_jaxs():
    found = [p for p in gc.get_objects() if type(p) is Primitive and p.name in ap.RULES]
    known = {p.name for p in found if name_of(p) == p.name}
    assert len(known) > 150 and {p.name for p in found} - known <= {*NAMES}
    assert all(name_of(Primitive(name)) != name for name in NAMES)
