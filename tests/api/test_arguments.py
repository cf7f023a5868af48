"""Static, donated and unusual arguments, and the plan cache."""

import dataclasses
import gc
import weakref

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from jax import lax
from jax.sharding import NamedSharding
from jax.sharding import PartitionSpec as P

import autopar as ap
from tests.api.tiny import PARAMS, X, assert_same, lies, mlp, numpy_mlp, put, sgd


@pytest.mark.parametrize("option", [{"static_argnums": 0}, {"static_argnames": "how"}])
def test_static_arguments_by_position_or_keyword(mesh, option, searches):
    def reduce(how, x):
        return getattr(jnp, how)(x, axis=0)

    step = ap.parallelize(reduce, mesh, P("data"), **option)
    assert_same(step("max", X), X.max(0))
    assert_same(step("min", X), X.min(0))
    assert_same(step("max", X), X.max(0))
    assert len(searches) == 2
    assert_same(step(how="min", x=X), X.min(0))


def test_equal_static_values_of_different_types(mesh):
    step = ap.parallelize(lambda x, n: x * n, mesh, static_argnums=-1)
    x = np.arange(8, dtype=np.int32)
    assert (step(x, 1).dtype, step(x, 1.0).dtype) == (np.int32, np.float32)


def test_static_argument_in_the_middle_with_donation(mesh):
    @dataclasses.dataclass(frozen=True)
    class Config:
        rate: float

    step = ap.parallelize(
        lambda x, config, y: y + config.rate * x,
        mesh,
        (P("model"), P("data")),
        static_argnums=1,
        donate_argnums=2,
    )
    x, y = put(X, mesh, P("model")), put(X, mesh, P("data"))
    assert_same(step(x, Config(2.0), y), 3 * X)
    assert y.is_deleted() and not x.is_deleted()


@pytest.mark.parametrize("option", [{"donate_argnums": 0}, {"donate_argnames": "params"}])
def test_training_loop_plans_and_compiles_once_and_donates(
    any_mesh, option, searches, compilations
):
    pins = {"up/dot_general": P("data", "model")}
    step = ap.parallelize(sgd, any_mesh, (None, P("data")), op_specs=pins, **option)
    params, losses = PARAMS, []
    for number in range(3):
        before, (params, value) = params, step(params, X)
        losses.append(value)
        assert number == 0 or before["up"].is_deleted()
    assert len(searches) == 1
    assert sum("sgd" in name for name in compilations) == 1
    plan = step.plan(params, X)
    assert plan.out_shardings[0] == plan.in_shardings[0]
    wanted, reference = PARAMS, jax.jit(sgd)
    for value in losses:
        wanted, wanted_value = reference(wanted, X)
        assert_same(value, wanted_value)
    assert_same(params, wanted)


def test_training_loop_from_arrays_on_one_device(mesh, searches, compilations):
    step = ap.parallelize(sgd, mesh, (P("model"), P("data")), donate_argnums=0)
    params = jax.device_put(PARAMS, jax.devices()[1])
    for _ in range(3):
        params, _ = step(params, jnp.asarray(X))
    assert (len(searches), sum("sgd" in name for name in compilations)) == (1, 1)


def test_donated_arguments_are_matched_in_order_and_in_parts(mesh):
    plan = ap.parallelize(
        lambda a, b: (b + 1, a + 1), mesh, (P("data"), P("model")), donate_argnums=(0, 1)
    ).plan(X, X)
    assert plan.out_shardings == plan.in_shardings
    plan = ap.parallelize(
        lambda pair: (pair[1].sum(), pair[1] * 2, pair[0] * 2),
        mesh,
        ((P("data"), P("model")),),
        donate_argnums=0,
    ).plan((X, X))
    assert plan.out_shardings[1:] == plan.in_shardings[0]


def test_split_arguments_pin_themselves_and_plans_are_reused(mesh, searches):
    step = ap.parallelize(mlp, mesh, strategy="propagate")
    free = step.plan(PARAMS, X)
    assert step.plan(PARAMS, jnp.asarray(X)) is free
    assert step.plan(PARAMS, put(X, mesh, P())) is free
    assert step.plan(PARAMS, jax.ShapeDtypeStruct(X.shape, X.dtype)) is free
    for spec in (P("data"), P("model")):
        x = put(X, mesh, spec)
        plan = step.plan(PARAMS, x)
        assert plan.in_shardings[1].spec == spec
        assert step.plan(*jax.device_put((PARAMS, X), plan.in_shardings)) is plan
        assert (
            step.plan(PARAMS, jax.ShapeDtypeStruct(X.shape, X.dtype, sharding=x.sharding)) is plan
        )
        assert_same(step(PARAMS, x), numpy_mlp())
    assert step.plan(PARAMS, X) is free
    assert len(searches) == 3
    assert step.plan(PARAMS, X[:4]) is not free


def test_pinned_arguments_are_moved_and_left_intact(mesh, searches):
    step = ap.parallelize(jnp.negative, mesh, P("data"), out_specs=P("data"))
    for x in (X, jnp.asarray(X), put(X, mesh, P("model", "data")), put(X, mesh, P("data", None))):
        assert_same(step(x), -X)
        assert_same(x, X)
    assert len(searches) == 1


def test_scalars_and_weak_types(mesh, searches):
    def fn(x, rate, count, flag):
        return x * rate, rate * 2, count + 1, jnp.where(flag, x.max(), 0), jnp.max(rate + 0 * count)

    step, x = ap.parallelize(fn, mesh, (P("data"), None, None, None)), X.astype(jnp.bfloat16)
    for rest in [(0.5, 3, True), (0.25, 4, False), (np.float32(0.5), np.int8(3), np.True_)]:
        got, wanted = step(x, *rest), jax.jit(fn)(x, *rest)
        assert [(a.dtype, a.weak_type) for a in got] == [(a.dtype, a.weak_type) for a in wanted]
        assert all((np.asarray(a) == np.asarray(b)).all() for a, b in zip(got, wanted, strict=True))
    assert len(searches) == 2


def test_weak_state_survives_a_collective(mesh, searches):
    step = ap.parallelize(lambda x: x + lax.reduce_max(x, (0,)), mesh, P("data"), donate_argnums=0)
    x = step(step(jnp.full(8, 1.0)))
    assert x.weak_type and len(searches) == 1
    assert_same(x, np.full(8, 4, np.float32))


def test_numpy_float64_is_narrowed_as_jit_does(mesh):
    step = ap.parallelize(lambda x, y: x + y, mesh, P("data"))
    assert_same(step(X.astype(np.float64), y=X.astype(np.float64)), 2 * X)


def test_x64(mesh):
    step, x = ap.parallelize(jnp.sum, mesh, P("data")), np.full(8, 1 + 2.0**-40)
    assert step(x).dtype == np.float32
    with jax.enable_x64():
        assert float(step(x)) == 8 + 2.0**-37


@pytest.mark.parametrize("make_key", [jax.random.key, jax.random.PRNGKey])
def test_prng_keys(any_mesh, make_key, searches):
    def fn(key, x):
        key, use = jax.random.split(key)
        return key, x + jax.random.uniform(use, x.shape)

    step = ap.parallelize(fn, any_mesh, (None, P("data", "model")), donate_argnums=0)
    key, _ = step(make_key(0), X)
    key, result = step(key, X)
    reference = jax.jit(fn)
    wanted_key, wanted = reference(reference(make_key(0), X)[0], X)
    assert_same((jax.random.key_data(key), result), (jax.random.key_data(wanted_key), wanted))
    assert len(searches) == 1


def test_split_array_of_keys(mesh):
    keys = jax.random.split(jax.random.key(0), 8)
    draw = jax.vmap(lambda key: jax.random.bits(key, (4,)))
    result = ap.parallelize(draw, mesh, strategy="propagate")(put(keys, mesh, P("data")))
    assert lies(result, mesh, P("data"))
    assert_same(result, jax.jit(draw)(keys))


def test_inputs_that_no_op_touches(any_mesh):
    table, key = jnp.asarray(X), jax.random.key(1)

    def fn(x, unused, same, scalar, empty, *, spare):
        made = x + table + X, jax.random.key_data(key)
        return same, same, scalar, table, 1.5, empty * 2, empty.sum(), None, made

    pins = (P("data"), P("model"), P("model", "data"), P(), P("data"))
    outs = (None, P("data"), *[None] * 7)
    args = (X, X, X, np.float32(2), np.zeros((8, 0), np.float32))
    step = ap.parallelize(fn, any_mesh, pins, {"spare": P("data")}, outs)
    assert_same(step(*args, spare=X), jax.jit(fn)(*args, spare=X))


def test_no_inputs_or_no_outputs(mesh):
    assert ap.parallelize(lambda x: None, mesh, P("data"))(X) is None
    assert ap.parallelize(lambda: (), mesh)() == ()
    made = ap.parallelize(lambda: jnp.arange(8), mesh, (), out_specs=P("model"))()
    assert lies(made, mesh, P("model"))
    assert_same(made, np.arange(8, dtype=np.int32))


def test_lower_and_compile(any_mesh):
    step = ap.parallelize(
        lambda n, params, *, x: n * mlp(params, x),
        any_mesh,
        P("model"),
        {"x": P("data")},
        static_argnums=0,
    )
    lowered = step.lower(2, PARAMS, x=jax.ShapeDtypeStruct(X.shape, X.dtype))
    assert isinstance(lowered, jax.stages.Lowered)
    compiled = lowered.compile()
    assert compiled.input_shardings[1]["x"].is_equivalent_to(NamedSharding(any_mesh, P("data")), 2)
    assert_same(compiled(PARAMS, x=X), 2 * numpy_mlp())


def test_planning_touches_no_device(mesh, compilations):
    with jax.transfer_guard("disallow_explicit"):
        ap.parallelize(sgd, mesh, (None, P("data"))).plan(PARAMS, X)
    assert compilations == []


def test_the_cache_keeps_no_argument_alive(mesh):
    step, x = ap.parallelize(jnp.negative, mesh, P("data")), put(X, mesh, P("data"))
    step(x)
    held = weakref.ref(x)
    del x
    gc.collect()
    assert held() is None
