"""Every kind of mesh, and code that is written for one."""

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from jax.sharding import AbstractMesh, AxisType, Mesh, NamedSharding
from jax.sharding import PartitionSpec as P

import autopar as ap
from tests.api.tiny import PARAMS, X, assert_same, lies, mlp, numpy_mlp, put
from tests.support import make_mesh

MEGATRON = ({"up": P(None, "model"), "down": P("model")}, P("data"))


def test_auto_explicit_and_mixed_meshes(any_mesh):
    step = ap.parallelize(mlp, any_mesh, MEGATRON, out_specs=P("data"))
    result = step(PARAMS, X)
    assert_same(result, numpy_mlp())
    assert lies(result, any_mesh, P("data"))
    assert_same(step(PARAMS, result), numpy_mlp(x=numpy_mlp()))


def test_under_set_mesh_with_a_closed_over_split_array(any_mesh):
    with jax.set_mesh(any_mesh):
        up = jax.device_put(PARAMS["up"], P(None, "data"))
        x = jax.device_put(X, P("model"))
        step = ap.parallelize(lambda x: jnp.tanh(x @ up).sum(), any_mesh)
        assert_same(step(x), np.tanh(X @ PARAMS["up"]).sum())
        assert step.plan(x).in_shardings[0].spec == P("model")


def test_closed_over_explicit_array_outside_set_mesh():
    mesh = jax.make_mesh((2, 4), ("data", "model"), (AxisType.Explicit,) * 2)
    params = jax.tree.map(lambda w: put(w, mesh, P("data", "model")), PARAMS)
    step = ap.parallelize(lambda x: x * params["up"].sum(), mesh, P("data"))
    assert_same(step(X), X * PARAMS["up"].sum())
    with pytest.raises(ap.AutoparError, match=r"tiny\.py:\d+: .*pass it as an argument"):
        ap.parallelize(lambda x: mlp(params, x), mesh, P("data"))(X)
    assert_same(ap.parallelize(mlp, mesh)(params, X), numpy_mlp())


@pytest.mark.parametrize("bare", [True, False])
def test_code_that_names_explicit_axes(bare):
    mesh = jax.make_mesh((2, 4), ("data", "model"), (AxisType.Explicit,) * 2)
    spec = (lambda spec: spec) if bare else (lambda spec: NamedSharding(mesh, spec))

    def typed(params, x):
        hidden = jax.sharding.reshard(jnp.tanh(x @ params["up"]), spec(P("data", "model")))
        return jnp.dot(hidden, params["down"], out_sharding=spec(P("data", None)))

    assert_same(ap.parallelize(typed, mesh, MEGATRON)(PARAMS, X), numpy_mlp())


@pytest.mark.parametrize("sizes", [(1, 1), (1, 4), (8, 1)])
def test_axes_of_size_one(sizes):
    mesh = make_mesh(data=sizes[0], model=sizes[1])
    step = ap.parallelize(mlp, mesh, MEGATRON, strategy="propagate")
    assert_same(step(PARAMS, X), numpy_mlp())
    plan = step.plan(PARAMS, X)
    assert plan.in_shardings[1] == NamedSharding(mesh, P("data"))
    assert (plan.wire_bytes > 0) == (sizes[1] > 1)


def test_devices_in_any_order_and_arguments_from_another_mesh(mesh):
    backwards = Mesh(np.array(jax.devices()[::-1]).reshape(2, 4), ("data", "model"))
    step = ap.parallelize(mlp, backwards, MEGATRON)
    for elsewhere in (mesh, make_mesh(x=4)):
        x = put(X, elsewhere, P(elsewhere.axis_names[0]))
        assert_same(step(PARAMS, x), numpy_mlp())


@pytest.mark.parametrize("axis_type", [AxisType.Auto, AxisType.Explicit])
@pytest.mark.parametrize(("hardware", "platform"), [("h100", "cuda"), ("v5p", "tpu")])
def test_abstract_mesh_plans_and_lowers(axis_type, hardware, platform):
    mesh = AbstractMesh((64, 4), ("data", "model"), (axis_type,) * 2)
    step = ap.parallelize(mlp, mesh, MEGATRON, out_specs=P("data"), hardware=hardware)
    x = jax.ShapeDtypeStruct((512, 16), np.float32)
    assert step.plan(PARAMS, x).wire_bytes > 0
    text = step.lower(PARAMS, x).as_text()
    assert "mhlo.num_partitions = 256" in text
    assert text == step.trace(PARAMS, x).lower(lowering_platforms=(platform,)).as_text()


def test_decorator_and_method(mesh):
    @ap.parallelize(mesh=mesh, in_specs=P("data"))
    def double(x):
        """Twice."""
        return 2 * x

    class Scaler:
        factor = 3

        @ap.parallelize(mesh=mesh, in_specs=P("data"), static_argnums=0)
        def scale(self, x):
            return self.factor * x

    assert (double.__name__, double.__doc__) == ("double", "Twice.")
    assert_same(double(X), 2 * X)
    scaler = Scaler()
    assert_same(scaler.scale(X), 3 * X)
    assert scaler.scale.plan(X).in_shardings[0].spec == P("data")
