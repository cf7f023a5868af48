"""Gradients from outside a parallelized function, held to those of the plain one."""

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from jax import lax
from jax.sharding import AbstractMesh
from jax.sharding import PartitionSpec as P

import autopar as ap
from autopar.api.request import Request
from tests.api.tiny import PARAMS, X, assert_same, lies, loss, mlp, put
from tests.support import floats

MEGATRON = ({"up": P(None, "model"), "down": P("model")}, P("data"))


@pytest.fixture
def plans(monkeypatch):
    """Grows by each plan that is made: the function's own, then those of its passes."""
    made, plan = [], Request.plan

    def noting(*args):
        found = plan(*args)
        made.append(found[0])
        return found

    monkeypatch.setattr(Request, "plan", noting)
    return made


@jax.custom_vjp
def tripled(x):
    return x


tripled.defvjp(lambda x: (x, None), lambda _, g: (3 * g,))


def odd_loss(params, x):
    return jnp.mean(tripled(mlp(params, x)) ** 2)


def test_custom_derivatives_hold_and_a_loop_plans_once(any_mesh, plans, compilations):
    step, counts = jax.value_and_grad(ap.parallelize(odd_loss, any_mesh, MEGATRON)), []
    with jax.set_mesh(any_mesh):  # which JAX wants for any gradient over Explicit axes
        for _ in range(2):
            value, grads = step(PARAMS, X)
            counts.append((len(plans), len(compilations)))
    assert counts == [(3, len(compilations))] * 2
    assert_same((value, grads), jax.jit(jax.value_and_grad(odd_loss))(PARAMS, X))
    if not any_mesh.explicit_axes:  # where a gradient has the type that its value arrived with
        assert all(lies(grads[name], any_mesh, spec) for name, spec in MEGATRON[0].items())
    assert not {x.shape for x in PARAMS.values()} & {
        y.value.shape for y in plans[1]._schedule.root.outputs
    }  # the weights are saved as they are, and not copied


def test_vjp_of_arrays_that_lie_anywhere(any_mesh):
    step = ap.parallelize(mlp, any_mesh, (None, P("data")), out_specs=P("data"), donate_argnums=0)
    params = {"up": put(PARAMS["up"], any_mesh, P(None, "model")), "down": PARAMS["down"]}
    y, pull_back = jax.vjp(step, params, put(X, any_mesh, P("model")))
    wanted, its_pull_back = jax.vjp(jax.jit(mlp), PARAMS, X)
    cotangent = y if any_mesh.explicit_axes else put(y, any_mesh, P("model"))
    assert_same((y, pull_back(cotangent)), (wanted, its_pull_back(wanted)))


def in_scan(f, x):
    return lax.scan(lambda x, _: (x * f(x), None), x, length=2)[0].sum()


@pytest.mark.parametrize(
    "around",
    [
        lambda f: jax.jit(jax.grad(lambda x: in_scan(jax.checkpoint(f), x))),
        lambda f: jax.grad(lambda x: jax.vmap(jax.jit(f))(jnp.stack([x, 2 * x])).sum()),
        lambda f: jax.jit(lambda x: jax.vmap(jax.grad(f))(jnp.stack([x, 2 * x]))),
        lambda f: jax.jit(jax.grad(lambda x: (jax.grad(f)(x) ** 2).sum())),
    ],
    ids=["scan", "grad-of-vmap", "vmap-of-grad", "twice"],
)
def test_under_other_transformations(mesh, around):
    def fn(x):
        return jnp.tanh(tripled(x)).mean()

    assert_same(around(ap.parallelize(fn, mesh, P("data")))(X), around(fn)(X))


def test_by_a_closed_over_tracer(mesh):
    def outer(params):
        return ap.parallelize(lambda x: odd_loss(params, x), mesh, P("data"))(X)

    assert_same(jax.grad(outer)(PARAMS), jax.jit(jax.grad(odd_loss))(PARAMS, X))


def test_what_is_only_reported_has_no_part_in_the_gradient(mesh):
    def fn(x, norm, count):
        return x.sum() * count, (jnp.sqrt(x), norm, x.argmax())  # with infinite slopes at 0

    def gradient(f):
        return jax.jit(jax.grad(lambda x: f(x, jnp.linalg.norm(x), 2), has_aux=True))(0 * X)

    assert_same(gradient(ap.parallelize(fn, mesh, (P("data"), None, None))), gradient(fn))


def test_op_specs_and_compiler_options_reach_the_passes(mesh, plans):
    pins = {"up/dot_general": P("model", "data")}
    jax.eval_shape(jax.grad(ap.parallelize(loss, mesh, op_specs=pins)), PARAMS, X)
    assert [dict(plan._settings.op_specs) for plan in plans] == [pins, pins, {}]
    assert "[model, data]" in plans[1].explain(why="up/dot_general")
    with pytest.raises(jax.errors.JaxRuntimeError, match="no_such_option"):
        jax.grad(ap.parallelize(jnp.sum, mesh, compiler_options={"no_such_option": 1}))(X)


def layers(weights, x):
    return lax.scan(lambda x, w: (jnp.sin(jnp.sin(x @ w)), None), x, weights)[0].sum()


def test_a_memory_limit_holds_for_both_passes(plans):
    args = [jax.ShapeDtypeStruct(shape, np.float32) for shape in ((32, 64, 64), (2**16, 64))]

    def peak(**options):
        plans.clear()
        step = ap.parallelize(layers, AbstractMesh((8,), ("d",)), hardware="h100", **options)
        jax.eval_shape(jax.grad(step), *args)
        return max(plan.peak_bytes for plan in plans)

    limit = peak() // 2
    assert peak(memory_limit=limit) <= limit
    with pytest.raises(ap.AutoparError, match=r"gradient from outside.*No plan fits"):
        peak(memory_limit=limit, recompute=False)


def test_a_backward_pass_that_runs_the_function_again(mesh):
    args = floats(2, 16, 16) / 4, X
    step = ap.parallelize(layers, mesh, (P(), P("data")), strategy="propagate", memory_limit="min")
    assert_same(jax.value_and_grad(step)(*args), jax.jit(jax.value_and_grad(layers))(*args))


@pytest.mark.parametrize("wrap", [lambda f: f, jax.jit])
def test_forward_mode_refuses(mesh, wrap):
    step = ap.parallelize(jnp.sum, mesh, P("data"))
    with pytest.raises(ap.AutoparError, match=r"Put jax\.jvp.* inside"):
        wrap(lambda x: jax.jvp(step, (x,), (x,)))(X)
