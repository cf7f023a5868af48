"""What surrounds an op or a call: trace contexts, XLA's metadata and options, and host memory."""

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from jax import lax
from jax.experimental import compute_on, xla_metadata
from jax.experimental.layout import Format, Layout, with_layout_constraint
from jax.sharding import AbstractMesh, NamedSharding
from jax.sharding import PartitionSpec as P

import autopar as ap
from tests.api.tiny import assert_same, lies
from tests.support import floats

X, W = floats(8, 16), floats(16, 16)
HOST, DEVICE = jax.memory.Space.Host, jax.memory.Space.Device
SCALE = jax.make_user_context(1.0)


def on_host(mesh, *axes):
    return NamedSharding(mesh, P(*axes), memory_kind="pinned_host")


def tpu_text(fn, *args, **options):
    pod = AbstractMesh((2, 4), ("data", "model"))
    return ap.parallelize(fn, pod, hardware="v5p", **options).lower(*args).as_text()


def test_the_cache_is_keyed_as_jits(mesh, searches):
    box, traces = [1.0], []
    step = ap.parallelize(lambda x: traces.append(1) or x * SCALE.value * box[0], mesh, P("data"))
    assert_same(step(X), X)
    with SCALE(5.0):
        assert_same(step(X), 5 * X)
    assert_same(step(X), X)
    assert (len(traces), len(searches)) == (2, 1)  # another constant needs no search
    with jax.numpy_dtype_promotion("strict"), SCALE(5.0):
        assert_same(step(X), 5 * X)
    assert (len(traces), len(searches)) == (3, 1)


@pytest.mark.slow  # for the tests after it
def test_clearing_jaxs_caches_clears_the_plans(mesh):
    box = [1.0]
    step = ap.parallelize(lambda x: x * box[0], mesh)
    step(X)
    box[0] = 3.0
    jax.clear_caches()
    assert_same(step(X), 3 * X)


@pytest.mark.parametrize("spec", [P(), P("data")])
def test_donating_a_moved_argument_spares_the_original(mesh, spec):
    step = ap.parallelize(lambda w, old: w + old, mesh, spec, donate_argnums=0)
    halves = jax.device_put(X, NamedSharding(jax.sharding.Mesh(mesh.devices[:, 0], "d"), P("d")))
    for w in (jnp.asarray(X), halves):
        assert_same(step(w, w), 2 * X)
        assert_same(w, X)


def test_compiler_options_reach_the_call_and_the_lowering(mesh):
    wrong = ap.parallelize(jnp.sin, mesh, compiler_options={"no_such_option": 1})
    for run in (lambda: wrong(X), lambda: wrong.lower(X).compile()):
        with pytest.raises(jax.errors.JaxRuntimeError, match="no_such_option"):
            run()
    options = {"xla_embed_ir_in_executable": True}
    step = ap.parallelize(jnp.sin, mesh, compiler_options=options)
    assert step.plan(X).compiler_options == options
    assert_same(step(X), np.sin(X))
    with pytest.raises(ap.AutoparError, match="outermost jit"):
        jax.jit(step)(X)
    with pytest.raises(ap.AutoparError, match="Give them to parallelize"):
        ap.parallelize(jax.jit(jnp.sin, compiler_options=options), mesh)(X)
    with pytest.raises(ap.AutoparError, match="compiler_options must be a dict"):
        ap.parallelize(jnp.sin, mesh, compiler_options=["--flag"])


def test_metadata_stays_on_its_own_ops():
    def fn(x, w):
        with xla_metadata.set_xla_metadata(group=1):
            marked = lax.scan(lambda c, _: (jnp.sin(c @ w), None), x, length=2)[0] + jnp.cos(x)
        return marked, jnp.cos(x)

    text = tpu_text(fn, X, W, in_specs=(P("data"), P()), out_specs=P(), strategy="propagate")

    def marks(op):
        return ['group = "1"' in line for line in text.splitlines() if f"stablehlo.{op}" in line]

    assert marks("sine") == marks("dot_general") == [True]
    assert sorted(marks("cosine")) == [False, True]
    assert set(marks("all_gather")) == {False}


def test_an_ops_own_choice_of_threefry_is_kept(mesh):
    def draw(key):
        with jax.threefry_partitionable(False):
            old = jax.random.bits(key, (8, 16))
        return old, jax.random.bits(key, (8, 16))

    step, key = ap.parallelize(draw, mesh, out_specs=P("data", "model")), jax.random.key(0)
    assert_same(step(key), jax.jit(draw)(key))


def calls_with_attributes():
    offload = getattr(compute_on, "compute_on2", compute_on.compute_on)
    yield "_xla_compute_type", offload(compute_type="device_host", out_memory_spaces=DEVICE)
    if offload is not compute_on.compute_on:
        yield "_xla_compute_type", compute_on.compute_on("device_host")
    if hasattr(xla_metadata, "xla_metadata_call"):
        yield "my_mark", xla_metadata.xla_metadata_call(my_mark=1)
    if hasattr(jax, "Inline"):
        yield "inlineable", lambda f: jax.jit(f, inline=jax.Inline.XLA_LATE)


@pytest.mark.parametrize(("attribute", "wrap"), list(calls_with_attributes()))
def test_a_call_keeps_its_attributes_and_is_split(mesh, attribute, wrap):
    fn = jax.grad(lambda x: jnp.sum(wrap(lambda x: jnp.sin(x) * 2)(x) * x))
    step = ap.parallelize(fn, mesh, P("data", "model"), strategy="propagate")
    assert attribute in step.lower(X).as_text() and step.plan(X).wire_bytes == 0
    assert_same(step(X), 2 * (np.cos(X) * X + np.sin(X)))


def test_an_inner_jits_shardings_are_pins(mesh):
    rows, columns = NamedSharding(mesh, P("data")), NamedSharding(mesh, P(None, "model"))
    inner = jax.jit(jnp.sin, in_shardings=rows, out_shardings=columns)
    step = ap.parallelize(inner, mesh, strategy="propagate")
    assert step.plan(X).in_shardings[0].spec == P("data")
    assert lies(step(X), mesh, P(None, "model"))


def test_layout_constraints_apply_to_each_block(mesh):
    turned = Layout(major_to_minor=(1, 0))
    both = Format(turned, NamedSharding(mesh, P("data")))
    for constrain, how in ((with_layout_constraint, turned), (lax.with_sharding_constraint, both)):
        step = ap.parallelize(
            lambda x, f=constrain, how=how: f(x * 2, how), mesh, P("data"), strategy="propagate"
        )
        assert "@LayoutConstraint" in step.lower(X).as_text() and step.plan(X).wire_bytes == 0
        assert_same(step(X), 2 * X)


def test_state_in_host_memory_stays_there(any_mesh, searches):
    specs = (on_host(any_mesh, "data"), P("model"))
    step = ap.parallelize(lambda m, g: (m + g, g.sum()), any_mesh, specs, donate_argnums=0)
    moment = X
    for _ in range(2):
        moment, total = step(moment, X)
    assert (moment.sharding, total.sharding.memory_kind) == (specs[0], "device")
    assert_same(moment, 3 * X)
    assert len(searches) == 1


def test_arguments_and_results_in_host_memory(mesh):
    x = jax.device_put(X, on_host(mesh, "data"))
    step = ap.parallelize(lambda x, w: x @ w, mesh)
    assert step.plan(x, W).in_shardings[0] == x.sharding
    assert step.plan(X, W).in_shardings[0].memory_kind == "device"
    assert step(x, W).sharding.memory_kind == "device"
    assert_same(step(x, W), X @ W)
    fetched = ap.parallelize(jnp.sin, mesh, NamedSharding(mesh, P("data")))
    assert fetched.plan(x).in_shardings[0].memory_kind == "device"
    assert_same(fetched(x), np.sin(X))
    stored = ap.parallelize(lambda x: x * 2, mesh, P("model"), out_specs=on_host(mesh, "data"))(X)
    assert stored.sharding == on_host(mesh, "data")
    assert_same(stored, 2 * X)


@pytest.mark.parametrize("put", [jax.device_put, lax.with_sharding_constraint])
def test_a_value_is_put_in_host_memory(mesh, put):
    def fn(x):
        y = put(x * 2, on_host(mesh, "model"))
        return y, jax.device_put(y, DEVICE) + x

    stored, used = ap.parallelize(fn, mesh, P("data"), out_specs=P(None, "data"))(X)
    assert (stored.sharding.memory_kind, used.sharding.memory_kind) == ("pinned_host", "device")
    assert_same((stored, used), (2 * X, 3 * X))


def test_a_host_array_is_sliced_across_blocks_or_passed_on(mesh):
    def parts(x, at):
        rows = x[3:7], x[1], x[::-1], x[:, :8], lax.dynamic_slice_in_dim(x, at, 2), x.T
        return [jax.device_put(part, DEVICE) * 2 for part in rows]

    x = jax.device_put(X, on_host(mesh, "model"))
    assert_same(ap.parallelize(parts, mesh, strategy="propagate")(x, 3), jax.jit(parts)(X, 3))
    same, doubled = ap.parallelize(lambda x: (x, x * 2), mesh).plan(x).out_shardings
    assert (same.memory_kind, doubled.memory_kind) == ("pinned_host", "device")


def test_a_scan_fetches_one_layer_at_a_time(mesh):
    def fn(layers, x):
        return lax.scan(lambda x, w: (jnp.tanh(x @ jax.device_put(w, DEVICE)), None), x, layers)[0]

    layers = floats(3, 16, 16)
    step = ap.parallelize(fn, mesh, (on_host(mesh, None, "model"), P("data")))
    program = step.plan(layers, X)._schedule.graph.program
    assert [op.operands[0].shape for op in program.walk() if op.name == "device_put"] == [(16, 16)]
    assert_same(step(layers, X), jax.jit(fn)(layers, X))


def test_an_offloading_policy_in_a_scan(mesh):
    policy = jax.checkpoint_policies.offload_dot_with_no_batch_dims("device", "pinned_host")
    layer = jax.checkpoint(lambda x, w: (jnp.sin(jnp.sin(x @ w) @ w), None), policy=policy)
    gradient = jax.grad(lambda layers, x: lax.scan(layer, x, layers)[0].sum())
    layers, specs = floats(3, 16, 16) / 8, (P(None, None, "model"), P("data"))
    step = ap.parallelize(gradient, mesh, specs, strategy="propagate")
    assert_same(step(layers, X), jax.jit(gradient)(layers, X))
    program = step.plan(layers, X)._schedule.graph.program
    assert [y.shape for op in program.ops for y in op.results if y.on_host] == [(3, 8, 16)] * 2
    assert tpu_text(gradient, layers, X, in_specs=specs).count('placement = "pinned_host"') == 2
