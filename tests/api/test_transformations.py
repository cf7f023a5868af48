"""Under a transformation from outside, a parallelized function is right or refuses."""

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from jax import lax
from jax.sharding import PartitionSpec as P

import autopar as ap
from tests.api.tiny import PARAMS, X, assert_same, mlp, numpy_mlp, put
from tests.support import make_mesh

MEGATRON = ({"up": P(None, "model"), "down": P("model")}, P("data"))


def test_inside_jit_and_scan(any_mesh):
    step = ap.parallelize(mlp, any_mesh, MEGATRON, out_specs=P("data"))

    @jax.jit
    def outer(params, x):
        x = step(params, 2 * x)
        return lax.scan(lambda x, _: (step(params, x), None), x, length=1)[0]

    assert_same(outer(PARAMS, put(X, any_mesh, P("model"))), numpy_mlp(x=numpy_mlp(x=2 * X)))


def test_inside_jit_with_keywords_and_host_arguments(any_mesh):
    step = ap.parallelize(mlp, any_mesh, (P("model"),), {"x": P("data")})
    assert_same(jax.jit(lambda x: step(PARAMS, x=x))(X), numpy_mlp())


def test_closed_over_tracers_are_not_cached(mesh):
    current = {}
    step = ap.parallelize(lambda x: x * current["scale"], mesh, P("data"))

    def outer(scale, x):
        current["scale"] = scale
        return step(x)

    assert_same(jax.jit(outer)(2.0, X), 2 * X)
    assert_same(jax.jit(lambda scale, x: outer(scale + 1, x))(2.0, X), 3 * X)


def test_inside_another_parallelized_function(any_mesh):
    inner = ap.parallelize(mlp, any_mesh, MEGATRON)
    outer = ap.parallelize(lambda params, x: inner(params, x) + 1, any_mesh, (None, P("model")))
    if any_mesh.explicit_axes:
        with pytest.raises(ap.AutoparError, match=r"step\.__wrapped__"):
            outer(PARAMS, X)
    else:
        assert_same(outer(PARAMS, X), numpy_mlp() + 1)


def test_under_another_mesh_refuses(mesh):
    inner = ap.parallelize(mlp, mesh, MEGATRON)
    with jax.set_mesh(make_mesh(x=8)), pytest.raises(ap.AutoparError, match="called under"):
        inner(PARAMS, X)


def test_eval_shape(mesh):
    step = ap.parallelize(mlp, mesh, MEGATRON)
    assert jax.eval_shape(step, PARAMS, X).shape == X.shape


def test_vmap(any_mesh):
    step = ap.parallelize(mlp, any_mesh, MEGATRON)
    stacked = np.stack([X, 2 * X, 3 * X], 1)
    result = jax.vmap(step, (None, 1))(PARAMS, stacked)
    assert_same(result, np.stack([numpy_mlp(x=n * X) for n in (1, 2, 3)]))


def test_vmap_over_a_closed_over_tracer(mesh):
    def scaled(scale):
        return ap.parallelize(lambda x: (scale * x).sum(0), mesh, P("data"))(X)

    assert_same(jax.vmap(scaled)(jnp.array([1.0, 2.0])), np.stack([X.sum(0), 2 * X.sum(0)]))


def test_vmap_with_a_named_axis(mesh):
    step = ap.parallelize(lambda x: lax.psum(x, "i") + lax.axis_index("i"), mesh, P("model"))
    result = jax.vmap(step, axis_name="i")(X)
    assert_same(result, X.sum(0) + np.arange(8, dtype=np.float32)[:, None])


def test_differentiation_around_a_constant_call(mesh):
    step = ap.parallelize(jnp.sum, mesh, P("data"))
    assert_same(jax.grad(lambda scale: scale * step(X))(1.0), X.sum())
