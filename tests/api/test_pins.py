"""Every way to say how a value is split."""

from typing import NamedTuple

import jax
import jax.numpy as jnp
import pytest
from jax import lax
from jax.sharding import NamedSharding
from jax.sharding import PartitionSpec as P

import autopar as ap
from tests.api.tiny import PARAMS, X, assert_same, lies, loss, mlp, numpy_mlp
from tests.support import floats


def specs(shardings):
    return jax.tree.map(lambda sharding: sharding.spec, shardings)


@pytest.mark.parametrize("strategy", ["auto", "propagate"])
def test_prefixes_and_named_shardings_come_back_as_written(mesh, strategy):
    given = [P(None, "model"), NamedSharding(mesh, P(("model", "data"), None))]
    step = ap.parallelize(mlp, mesh, given, out_specs=P(None, "data"), strategy=strategy)
    plan = step.plan(PARAMS, X)
    assert specs(plan.in_shardings) == (dict.fromkeys(PARAMS, given[0]), given[1].spec)
    assert plan.out_shardings == NamedSharding(mesh, P(None, "data"))
    assert plan.kwarg_shardings == {}
    result = step(PARAMS, X)
    assert_same(result, numpy_mlp())
    assert result.sharding == plan.out_shardings


def test_prefix_of_a_named_tuple_with_empty_parts(mesh):
    class State(NamedTuple):
        params: dict
        extra: object

    step = ap.parallelize(lambda s: s, mesh, (State({"up": P("data"), "down": None}, None),))
    assert step.plan(State(PARAMS, None)).in_shardings[0].params["up"].spec == P("data")


def test_by_path_first_match_wins_and_the_rest_is_free(mesh):
    tree = {"layers": [PARAMS, PARAMS], "head": X}
    pins = ap.by_path({"layers/1/up": P("data"), "*/up": P(None, "model"), "*/head": P("model")})
    step = ap.parallelize(
        lambda tree: tree,
        mesh,
        (pins,),
        out_specs=ap.by_path({"*/0/down": P("data")}),
        strategy="propagate",
    )
    (found,) = specs(step.plan(tree).in_shardings)
    assert found == {
        "head": P("model"),
        "layers": [{"up": P(None, "model"), "down": P("data")}, {"up": P("data"), "down": P()}],
    }


def test_accumulator_passed_by_keyword_across_calls(any_mesh, searches):
    def accumulate(params, x, *, acc):
        return jax.tree.map(jnp.add, acc, jax.grad(loss)(params, x))

    split = {"up": P(None, "model"), "down": P("model", "data")}
    start = ap.parallelize(lambda: jax.tree.map(jnp.zeros_like, PARAMS), any_mesh, out_specs=split)
    step = ap.parallelize(
        accumulate, any_mesh, (None, P("data")), {"acc": split}, donate_argnames="acc"
    )
    acc, batches = start(), [floats(8, 16, seed=seed) for seed in range(3)]
    for x in batches:
        before, acc = acc, step(PARAMS, x, acc=acc)
        assert before["up"].is_deleted()
        assert lies(acc["down"], any_mesh, split["down"])
    assert len(searches) == 2
    grads = map(jax.jit(jax.grad(loss)), [PARAMS] * 3, batches)
    assert_same(acc, jax.tree.map(lambda *parts: sum(parts), *grads))


def test_kwarg_specs_for_a_keyword_that_is_left_out(mesh):
    step = ap.parallelize(lambda x, y=None: x if y is None else x + y, mesh, None, {"y": P("data")})
    assert step.plan(X).kwarg_shardings == {}
    assert step.plan(X, y=None).kwarg_shardings == {"y": None}
    assert specs(step.plan(X, y=X).kwarg_shardings) == {"y": P("data")}


def scanned(params, x):
    return lax.scan(lambda x, _: (mlp(params, x), None), x, length=2)[0].sum()


def rematted(params, x):
    return jax.checkpoint(mlp)(params, x).sum()


@pytest.mark.parametrize("fn", [loss, rematted, scanned])
def test_op_specs_under_grad(mesh, fn):
    pins = {"up/dot_general": P("data", "model")}
    step = ap.parallelize(jax.value_and_grad(fn), mesh, op_specs=pins, strategy="propagate")
    plan = step.plan(PARAMS, X)
    assert specs(plan.in_shardings) == ({"up": P(None, "model"), "down": P("model")}, P("data"))
    assert_same(step(PARAMS, X), jax.jit(jax.value_and_grad(fn))(PARAMS, X))


def test_op_specs_beyond_what_the_rule_allows(mesh):
    step = ap.parallelize(
        jnp.sort, mesh, op_specs={"*/sort": P(None, "model")}, strategy="propagate"
    )
    result = step(X)
    assert lies(result, mesh, P(None, "model"))
    assert_same(result, jax.jit(jnp.sort)(X))


def test_with_sharding_constraint_is_a_pin(any_mesh):
    spec = P("data", "model")
    named = not any_mesh.explicit_axes  # JAX takes a NamedSharding here only for Auto axes

    def constrained(x):
        return lax.with_sharding_constraint(2 * x, NamedSharding(any_mesh, spec) if named else spec)

    step = ap.parallelize(constrained, any_mesh, strategy="propagate")
    assert specs(step.plan(X).in_shardings) == (spec,)
    assert_same(step(X), 2 * X)


def test_unconstrained_dimensions_are_left_to_the_plan(mesh):
    def constrained(x):
        return lax.with_sharding_constraint(2 * x, P(P.UNCONSTRAINED, "model"))

    plan = ap.parallelize(constrained, mesh, P("data", P.UNCONSTRAINED), strategy="propagate").plan(
        X
    )
    assert specs((plan.in_shardings, plan.out_shardings)) == (
        (P("data", "model"),),
        P("data", "model"),
    )
    assert plan.wire_bytes == 0


def test_a_plan_has_the_promised_fields(mesh):
    step = ap.parallelize(
        lambda x: jnp.sin(x), mesh, P("data"), out_specs=P("data"), rules=ap.RULES.without("sin")
    )
    with pytest.warns(ap.AutoparWarning, match="sin at .*test_pins.py") as caught:
        plan = step.plan(X)
    assert caught[0].filename == __file__
    (gather,), (lost,), (fallback,) = plan.collectives, plan.losses, plan.fallbacks
    assert (gather.kind, gather.axes, gather.bytes) == ("all-gather", ("data",), X.nbytes // 2)
    assert "test_pins.py" in gather.source and "no rule" in gather.reason
    assert (lost.axis, fallback.op) == ("data", "sin")
    assert plan.wire_bytes == gather.bytes and plan.peak_bytes >= X.nbytes and plan.step_seconds > 0
