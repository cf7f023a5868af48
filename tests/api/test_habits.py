"""What people expect from jit: static leaves, its debugging aids, and no hidden copying."""

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from jax import lax
from jax.sharding import NamedSharding
from jax.sharding import PartitionSpec as P

import autopar as ap
from tests.api.tiny import PARAMS, X, assert_same, mlp, numpy_mlp, put
from tests.support import floats


def test_leaves_that_are_no_arrays_are_static_and_pass_through(mesh, searches):
    def fn(x, how):
        return how["reduce"](x.astype(how["dtype"])) * how["scale"], how["name"]

    step = ap.parallelize(fn, mesh, (P("data"), None))
    for reduce, scale in [(jnp.max, 2.0), (jnp.min, 2.0), (jnp.max, 3.0)]:
        how = {"reduce": reduce, "dtype": np.float32, "scale": scale, "name": reduce.__name__}
        result, name = step(X, how)
        assert (float(result), name) == (pytest.approx(float(reduce(X)) * scale), reduce.__name__)
    assert len(searches) == 2
    assert step.lower(X, how).compile()(X, how)[1] == "max"


def test_an_equinox_model_trains_as_under_filter_jit(mesh, searches):
    eqx = pytest.importorskip("equinox")

    class Net(eqx.Module):
        mlp: eqx.nn.MLP
        drop: eqx.nn.Dropout
        scale: float

    def train(model, x, key):
        def loss(m):
            return jnp.mean(m.drop(jax.vmap(m.mlp)(x), key=key) ** 2) * m.scale

        grads = eqx.filter_grad(loss)(model)
        return eqx.apply_updates(model, jax.tree.map(lambda g: -0.1 * g, grads))

    key = jax.random.key(0)
    got = wanted = Net(eqx.nn.MLP(16, 8, 16, 1, key=key), eqx.nn.Dropout(0.5), 2.0)
    specs = (ap.by_path({"*/weight": P("model")}), P("data"), None)
    step = ap.parallelize(train, mesh, specs, donate_argnums=0)
    for _ in range(2):
        got, wanted = step(got, X, key), eqx.filter_jit(train)(wanted, X, key)
    assert eqx.tree_equal(got, wanted, rtol=1e-5, atol=1e-6) and len(searches) == 1
    assert type(got.scale) is float and got.mlp.layers[0].weight.sharding.spec == P("model")
    layout = step.plan(got, X, key).in_shardings[0]
    assert jax.tree.structure(layout) == jax.tree.structure(eqx.filter(got, eqx.is_array))
    assert got.drop.inference is False


@pytest.fixture
def product(mesh):
    return ap.parallelize(lambda frozen, x: x @ frozen, mesh, (P(None, "model"), P("data")))


@pytest.mark.parametrize("place", [np.asarray, jnp.asarray])
def test_weights_that_are_moved_on_every_call_get_one_warning(product, place):
    frozen, x = place(floats(512, 512)), floats(8, 512)
    with pytest.warns(ap.AutoparWarning, match=r"again: frozen, 2\.0 MiB.*device_put") as caught:
        for _ in range(7):
            product(frozen, x + 1)
    assert [warning.filename for warning in caught] == [__file__]


def test_fresh_batches_get_none_even_in_one_buffer(mesh, product):
    frozen, buffer = put(np.eye(512, dtype=np.float32), mesh, P(None, "model")), floats(256, 512)
    for _ in range(4):
        product(frozen, buffer + 1)
    for _ in range(4):
        buffer += 1
        assert_same(product(frozen, buffer), buffer)


def test_disable_jit_runs_the_plain_function(any_mesh, searches):
    seen = []

    def fn(x, name):
        y = lax.with_sharding_constraint(x[:, :8] @ x[:, 8:], P("data"))
        seen.append(float(y[0, 0]))
        return y, name

    with jax.disable_jit():
        y, name = ap.parallelize(fn, any_mesh, P("data"))(put(X, any_mesh, P(None, "model")), "a")
    assert_same(y, X[:, :8] @ X[:, 8:])
    assert (name, seen, searches, y.sharding.mesh) == ("a", [float(y[0, 0])], [], any_mesh)


def test_debug_nans_names_the_op_and_its_line(any_mesh):
    def layer(x, _):
        return jnp.log(x), None

    step = ap.parallelize(
        lambda x: lax.scan(layer, x, length=1)[0].sum(), any_mesh, P("data"), donate_argnums=0
    )
    line = layer.__code__.co_firstlineno + 1
    with jax.debug_nans():
        assert_same(step(np.ones_like(X)), np.float32(0))
        with pytest.raises(FloatingPointError, match=rf"test_habits\.py:{line}: .*nan.* log"):
            step(put(X, any_mesh, P("data")))


def test_debug_nans_names_the_line_in_a_backward_pass(mesh):
    def norm(x):
        return jnp.linalg.norm(x)

    line = norm.__code__.co_firstlineno + 1
    with jax.debug_nans(), pytest.raises(FloatingPointError, match=rf"habits\.py:{line}: .* mul"):
        jax.grad(ap.parallelize(norm, mesh, P("data")))(0 * X)


def test_inspect_array_sharding_reports_the_plans_layout(any_mesh):
    seen = []

    def fn(params, x):
        hidden = jnp.tanh(x @ params["up"])
        jax.debug.inspect_array_sharding(hidden, callback=seen.append)
        return hidden @ params["down"]

    specs = ({"up": P(None, "model"), "down": P("model")}, P("data"))
    step, plain = (ap.parallelize(f, any_mesh, specs, strategy="propagate") for f in (fn, mlp))
    assert_same(step(PARAMS, X), numpy_mlp())
    assert seen == [NamedSharding(any_mesh, P("data", "model"))]
    assert step.plan(PARAMS, X).wire_bytes == plain.plan(PARAMS, X).wire_bytes
