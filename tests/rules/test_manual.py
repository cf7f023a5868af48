"""A user's own shard_map, and ap.collectives."""

import functools

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from jax import lax
from jax.experimental import io_callback
from jax.sharding import PartitionSpec as P

import autopar as ap
from autopar import collectives
from tests.rules.running import GRID, assert_same, sent, with_gradient
from tests.support import floats, make_mesh

MESH = make_mesh(**GRID)
X, W = floats(8, 16), floats(16, 8)

# Each collective, whether it takes a row for each device, and what it does to all devices' values.
COLLECTIVES = {
    "all_gather": (collectives.all_gather, False, lambda xs: jnp.stack([xs] * len(xs))),
    "all_reduce": (collectives.all_reduce, False, lambda xs: xs * 0 + xs.sum(0)),
    "max": (
        functools.partial(collectives.all_reduce, op="max"),
        False,
        lambda xs: xs * 0 + xs.max(0),
    ),
    "min": (
        functools.partial(collectives.all_reduce, op="min"),
        False,
        lambda xs: xs * 0 + xs.min(0),
    ),
    "broadcast": (
        functools.partial(collectives.broadcast, src=2),
        False,
        lambda xs: xs * 0 + xs[2],
    ),
    "reduce_scatter": (collectives.reduce_scatter, True, lambda xs: xs.sum(0)),
    "scatter": (functools.partial(collectives.scatter, src=1), True, lambda xs: xs[1]),
    "all_to_all": (collectives.all_to_all, True, lambda xs: xs.swapaxes(0, 1)),
}


def on_each_device(collective, axis, **options):
    return jax.shard_map(
        lambda xs: collective(xs[0], axis)[None],
        mesh=MESH,
        in_specs=P(axis),
        out_specs=P(axis),
        **options,
    )


@pytest.mark.parametrize("parallelized", [False, True], ids=["jit", "parallelize"])
@pytest.mark.parametrize(("axis", "n", "shape"), [("model", 4, ()), (("model", "data"), 8, (3,))])
def test_collectives_and_their_gradients(axis, n, shape, parallelized):
    inputs = {
        name: np.round(floats(n, *[n] * has_rows, *shape) * 2)
        for name, (_, has_rows, _) in COLLECTIVES.items()
    }

    def on_the_mesh(xs):
        return {k: with_gradient(on_each_device(c[0], axis))(xs[k]) for k, c in COLLECTIVES.items()}

    def on_one_device(xs):
        return {name: with_gradient(c[2])(xs[name]) for name, c in COLLECTIVES.items()}

    run = ap.parallelize(on_the_mesh, MESH) if parallelized else jax.jit(on_the_mesh)
    assert_same(run(inputs), jax.jit(on_one_device)(inputs))


def test_collectives_keep_bools_nans_and_keys():
    def run(flags, values, keys):
        highest = functools.partial(collectives.all_reduce, op="max")
        return (
            on_each_device(collectives.all_reduce, "model")(flags),
            on_each_device(highest, "model")(values),
            on_each_device(functools.partial(collectives.broadcast, src=3), "model")(keys),
        )

    keys = jax.random.split(jax.random.key(0), 4)
    got = jax.jit(run)(np.arange(4) == 2, np.array([1, np.nan, 3, -np.inf], np.float32), keys)
    assert_same(got, (np.ones(4, bool), np.full(4, np.nan, np.float32), keys[np.full(4, 3)]))


@pytest.mark.parametrize(
    ("collective", "message"),
    [
        (lambda x, axis: collectives.all_gather(x, "nowhere"), "not bound"),
        (collectives.all_to_all, r"shape \[4, ...\]"),
        (functools.partial(collectives.broadcast, src=4), "from 0 to 3"),
        (functools.partial(collectives.all_reduce, op="mean"), "'sum', 'max' or 'min'"),
    ],
)
def test_collectives_explain_bad_input(collective, message):
    with pytest.raises(ap.AutoparError, match=message):
        jax.eval_shape(on_each_device(collective, "model"), floats(4))


@pytest.mark.parametrize("check_vma", [True, False])
def test_a_shard_map_runs_as_written_under_grad(check_vma):
    specs = P("data", "model"), P("model")

    @functools.partial(
        jax.shard_map, mesh=MESH, in_specs=specs, out_specs=P("data"), check_vma=check_vma
    )
    def product(x, w):
        return lax.psum(x @ w, "model")

    def fn(x, w):
        return jnp.tanh(product(jnp.sin(x), w))

    reference = with_gradient(lambda x, w: jnp.tanh(jnp.sin(x) @ w))
    total = sent(with_gradient(fn), (X, W), specs, (P("data"), *specs), GRID, reference)
    forward, weight_gradient = 4 * 8 * 4 * 1.5, 4 * 8 * 4
    assert total == forward * (1 if check_vma else 2) + weight_gradient


def test_loops_permutes_and_positions_inside_a_shard_map():
    @functools.partial(
        jax.shard_map, mesh=MESH, in_specs=P(None, "model"), out_specs=P(None, "model")
    )
    def ring(x):
        def hop(x, _):
            return lax.ppermute(x, "model", [(i, (i + 1) % 4) for i in range(4)]), None

        x = lax.scan(hop, x, length=3)[0] + lax.axis_index("model")
        return lax.psum_scatter(lax.all_gather(x, "model"), "model") + lax.pmax(x, "model")

    sent(ring, (X,), (P("data"),), sizes=GRID)


def test_axes_that_a_shard_map_leaves_automatic_stay_split():
    spec = P(None, "model")

    @functools.partial(
        jax.shard_map, mesh=MESH, in_specs=spec, out_specs=spec, axis_names={"model"}
    )
    def centred(x):
        return jnp.sin(x) - lax.pmean(x.mean(1, keepdims=True), "model")

    def reference(x):
        return jnp.sin(x) - x.mean(1, keepdims=True)

    tiles = P("data", "model")
    total = sent(with_gradient(centred), (X,), (tiles,), tiles, GRID, with_gradient(reference))
    assert total == 2 * 4 * 4 * 1.5  # four rows' means, forward and backward


def test_a_print_inside_a_shard_map_is_one_for_each_of_its_devices(capfd):
    @functools.partial(
        jax.shard_map, mesh=MESH, in_specs=P("data"), out_specs=P("data"), axis_names={"data"}
    )
    def noisy(x):
        jax.debug.print("device {}", lax.axis_index("data"))
        return x

    ap.parallelize(noisy, MESH)(X).block_until_ready()
    jax.effects_barrier()
    assert sorted(capfd.readouterr().out.splitlines()) == ["device 0", "device 1"]


def test_a_shard_map_over_another_mesh_is_refused():
    other = jax.shard_map(jnp.sin, mesh=make_mesh(d=8), in_specs=P("d"), out_specs=P("d"))
    with pytest.raises(ap.AutoparError, match="mesh"):
        ap.parallelize(other, MESH).plan(X)


def _smooth(x):
    return x + jnp.roll(x, 1, 1) - x.mean(1, keepdims=True)


def _halved_by_python(x):
    return io_callback(lambda x: x / 2, jax.ShapeDtypeStruct(x.shape, x.dtype), x)


def _nested(x, iterations):
    def twice(x):
        return lax.scan(lambda c, _: (_smooth(c), None), x, length=2)[0]

    return lax.fori_loop(0, 2, lambda i, c: lax.cond(iterations > i + 1, twice, jnp.sin, c), x)


DIVERGENT = {
    "while": lambda x, iterations: lax.fori_loop(0, iterations, lambda _, c: _smooth(c), x),
    "cond": lambda x, iterations: lax.cond(iterations > 1, _smooth, jnp.sin, x),
    "nested": _nested,
    "callback": lambda x, iterations: lax.fori_loop(
        0, iterations, lambda _, c: _halved_by_python(c), x
    ),
}


def by_rows(body, **options):
    rows = {"in_specs": P("data"), "out_specs": P("data"), "axis_names": {"data"}}
    mapped = jax.shard_map(
        lambda x, iterations: body(x, iterations[0]), mesh=MESH, **rows, **options
    )
    specs = (P("data", "model"), P("data"))
    return ap.parallelize(mapped, MESH, specs, out_specs=specs[0], strategy="propagate")


@pytest.mark.parametrize(
    ("name", "check_vma"),
    [(name, False) for name in DIVERGENT] + [("while", True), ("nested", True)],
)
def test_nothing_is_resharded_where_shards_may_part_ways(name, check_vma):
    body, x, iterations = DIVERGENT[name], floats(4, 4096), np.int32([1, 3])
    step = by_rows(body, check_vma=check_vma)
    kinds = [c.kind for c in step.plan(x, iterations).collectives]
    assert kinds == ["all-gather", *["all-reduce"] * (name == "callback")]
    assert "may part ways" in step.plan(x, iterations).losses[0].reason
    wanted = [jax.jit(body)(rows, n) for rows, n in zip(np.split(x, 2), iterations, strict=True)]
    assert_same(step(x, iterations), np.concatenate(wanted))


def test_a_loop_that_all_shards_take_alike_stays_split():
    step = by_rows(lambda x, n: lax.fori_loop(0, lax.pmax(n, "data"), lambda _, c: c * 2, x))
    assert [c.kind for c in step.plan(X, np.int32([1, 3])).collectives] == ["all-reduce"]


def test_a_pin_where_shards_may_part_ways_is_left_out():
    def pinned(_, x):
        return lax.with_sharding_constraint(x * 2, P(None, "model"))

    step = by_rows(lambda x, iterations: lax.fori_loop(0, iterations, pinned, x))
    with pytest.warns(ap.AutoparWarning, match="with_sharding_constraint at .* is left out"):
        assert [c.times for c in step.plan(X, np.int32([1, 3])).collectives] == [1]


@pytest.mark.parametrize("reduce", [lax.psum, lax.pmean, lax.pmax, lax.pmin])
def test_a_collective_over_a_vmaps_axis(reduce):
    centred = jax.vmap(lambda x: x - reduce(x, "rows"), axis_name="rows")
    assert sent(centred, (floats(16, 4),), P("d"), P("d")) == 2 * 7 / 8 * 16


def test_a_collective_over_a_vmaps_axis_and_the_meshs():
    def per_device(x):
        return jax.vmap(lambda row: row - lax.psum(row, ("rows", "d")), axis_name="rows")(x)

    mesh = make_mesh(d=8)
    mapped = jax.shard_map(
        per_device, mesh=mesh, in_specs=P("d"), out_specs=P("d"), check_vma=False
    )
    sent(mapped, (floats(16, 4),), P("d"), reference=lambda x: x - x.sum(0))
