"""Random programs, meshes and pins. AUTOPAR_PROGRAMS=1000 makes a long run of it."""

import math
import os

import jax
import jax.numpy as jnp
import numpy as np
from hypothesis import HealthCheck, Phase, given, note, seed, settings
from hypothesis import strategies as st
from jax import lax
from jax.sharding import NamedSharding
from jax.sharding import PartitionSpec as P

import autopar as ap
from autopar import ops
from tests.rules.running import assert_same
from tests.support import floats, make_mesh, sent_bytes

PROGRAMS = int(os.environ.get("AUTOPAR_PROGRAMS", 10))
SEED = int(os.environ.get("AUTOPAR_SEED", 0))
MESHES = [(8,), (3,), (4,), (2, 4), (3, 2), (2, 2), (1, 4), (2, 2, 2), (2, 1, 3)]
SIZES = [1, 2, 4, 6, 8, 8, 12, 12, 16, 24, 24]
STEPS = {}


def step(make):
    """`make(rng, shape, axis)` draws a function from a float array of this shape to another."""
    STEPS[make.__name__] = make
    return make


def along(x, axis, index):
    return x[(slice(None),) * axis + (index,)]


def widths(shape, axis, pair):
    return [pair if dim == axis else (0, 0) for dim in range(len(shape))]


@step
def pointwise(rng, shape, axis):
    return rng.choice(
        [jnp.tanh, jnp.sin, lambda x: 2 * x + 1, lambda x: x * jnp.cos(x), jnp.negative]
    )


@step
def reduce(rng, shape, axis):
    fn = rng.choice([jnp.sum, jnp.mean, jnp.max, jnp.min, jax.nn.logsumexp])
    if rng.random() < 0.5:
        return lambda x: x - fn(x, axis, keepdims=True) / 2
    return lambda x: jnp.atleast_1d(fn(x, axis))


@step
def transpose(rng, shape, axis):
    return lambda x: jnp.moveaxis(x, axis, -1).T


@step
def reshape(rng, shape, axis):
    size = math.prod(shape)
    first = rng.choice([n for n in range(1, 49) if size % n == 0])
    second = rng.choice([n for n in range(1, 49) if size // first % n == 0])
    new = rng.choice([(first, -1), (first, second, -1), (-1, second, first)])
    return lambda x: x.reshape(new)


@step
def widen(rng, shape, axis):
    return rng.choice(
        [
            lambda x: ops.expand(x, (2, *shape)),
            lambda x: jnp.repeat(x, 2, axis),
            lambda x: jnp.tile(x, 2),
            lambda x: jnp.stack([x, jnp.sin(x)], axis),
        ]
    )


@step
def matmul(rng, shape, axis):
    w = floats(shape[axis], rng.choice(SIZES)) / shape[axis] ** 0.5
    if rng.random() < 0.3:
        others = [dim for dim in range(len(shape)) if dim != axis]
        return lambda x: jnp.tensordot(x, jnp.sin(x), (others, others)) / x.size * shape[axis]
    return lambda x: jnp.tensordot(x, w, (axis, 0))


@step
def cut(rng, shape, axis):
    n = shape[axis]
    start, stop = rng.randrange(min(n, 3)), rng.randrange(3)
    index = slice(start, max(n - stop, start + 1), rng.choice([1, 1, 1, 2, 3]))
    order = rng.choice([1, 1, -1])
    return lambda x: along(along(x, axis, index), axis, slice(None, None, order))


@step
def pad(rng, shape, axis):
    pair = rng.randrange(3), rng.randrange(3)
    mode = rng.choice(["constant", "constant", "edge", "wrap", "reflect"])
    options = {"constant_values": rng.choice([0, 1.5])} if mode == "constant" else {}
    return lambda x: jnp.pad(x, widths(shape, axis, pair), mode, **options)


@step
def shift(rng, shape, axis):
    by, other = rng.randint(-5, 5), rng.randrange(len(shape))
    return rng.choice(
        [
            lambda x: jnp.roll(x, by, axis),
            lambda x: jnp.roll(x, by, axis) + jnp.roll(x, (1, by), (other, axis)) * x,
            lambda x: jnp.concatenate([x, jnp.sin(x)], axis),
            lambda x: jnp.diff(x, axis=axis) if shape[axis] > 1 else x,
        ]
    )


@step
def interior(rng, shape, axis):
    dims = {axis, rng.randrange(len(shape))}

    def box(start):
        spans = (slice(start, n - 2 + start) if n > 2 else slice(None) for n in shape)
        return tuple(span if dim in dims else slice(None) for dim, span in enumerate(spans))

    how = rng.choice(["set", "add"])
    return lambda x: getattr(x.at[box(1)], how)(jnp.tanh(x[box(0)]) - x[box(2)] / 2)


@step
def index(rng, shape, axis):
    n, count = shape[axis], rng.choice(SIZES)
    rows = rng.choice(
        [
            np.array([rng.randint(-n - 1, n + 1) for _ in range(count)]),
            (np.arange(n) + rng.randrange(n)) % n,
            np.arange(rng.randrange(n), n, 2),
            np.arange(n)[::-1],
        ]
    )
    mode = rng.choice(["clip", "fill"])
    at = (slice(None),) * axis + (rows,)
    return rng.choice(
        [
            lambda x: x.at[at].get(mode=mode, fill_value=0.5),
            lambda x: x.at[at].add(jnp.sin(x[at]), mode=mode),
            lambda x: x.at[at].set(0.25, mode=mode),
        ]
    )


@step
def dynamic_window(rng, shape, axis):
    size, start, write = (
        rng.randint(1, shape[axis]),
        rng.randint(-2, shape[axis] + 1),
        rng.random() < 0.5,
    )

    def run(x):
        at = start + jnp.isnan(x.reshape(-1)[0]).astype(jnp.int32)  # not known until run time
        window = lax.dynamic_slice_in_dim(x, at, size, axis)
        return (
            lax.dynamic_update_slice_in_dim(x, jnp.sin(window), at + 1, axis) if write else window
        )

    return run


@step
def scan_along(rng, shape, axis):
    k, reverse = rng.randint(1, shape[axis]), rng.random() < 0.5
    return rng.choice(
        [
            lambda x: lax.cumsum(x, axis, reverse) / shape[axis],
            lambda x: ops.cummax(x, axis)[0],
            lambda x: ops.cummin(x, axis - x.ndim)[0],
            lambda x: ops.topk(x, k, axis, reverse)[0],
            lambda x: lax.top_k(x, k, axis=axis)[0],
            lambda x: ops.log_softmax(x, axis),
            lambda x: jax.nn.softmax(x, axis),
            lambda x: jnp.sort(x, axis),
        ]
    )


@step
def window(rng, shape, axis):
    size, stride = rng.randint(1, min(shape[axis], 4)), rng.randint(1, 2)
    padding, kind = rng.choice(["SAME", "VALID"]), rng.choice(["sum", "max", "conv"])
    sizes, strides = ([n if d == axis else 1 for d in range(len(shape))] for n in (size, stride))
    if kind == "conv":
        kernel = floats(1, 1, *sizes) / size
        return lambda x: lax.conv(x[None, None], kernel, strides, padding)[0, 0]
    start, combine = (0.0, lax.add) if kind == "sum" else (-np.inf, lax.max)
    return lambda x: lax.reduce_window(x, start, combine, sizes, strides, padding)


@step
def noise(rng, shape, axis):
    return lambda x: x + jax.random.uniform(jax.random.key(axis), shape)


@step
def control(rng, shape, axis):
    def body(x):
        return jnp.sin(x) + x.mean(axis, keepdims=True)

    def over_rows(x):
        total, rows = lax.scan(lambda c, row: (c + row.sum(), row * jnp.cos(c / x.size)), 0.0, x)
        return rows + total / x.size

    return rng.choice(
        [
            lambda x: lax.fori_loop(0, 2, lambda _, x: body(x), x),
            lambda x: lax.cond(x.sum() > 0.123, body, jnp.negative, x),
            jax.checkpoint(body),
            over_rows,
        ]
    )


def random_spec(rng, shape, sizes):
    dims = [[] for _ in shape]
    for axis in rng.sample(list(sizes), len(sizes)):
        dim = rng.randrange(len(shape))
        if (
            rng.random() < 0.85
            and shape[dim] % math.prod(sizes[a] for a in [*dims[dim], axis]) == 0
        ):
            dims[dim].append(axis)
    return P(*(tuple(axes) or None for axes in dims))


def random_program(rng, shape, sizes):
    """A chain of steps, each with a pin or None. Equal shapes along it are joined by a product."""
    chain = []
    for _ in range(rng.randint(2, 6)):
        name, axis = rng.choice(list(STEPS)), rng.randrange(len(shape))
        fn = STEPS[name](rng, shape, axis)
        new = jax.eval_shape(fn, jax.ShapeDtypeStruct(shape, np.float32)).shape
        if 0 < math.prod(new) <= 20_000 and len(new) <= 3:
            pin = random_spec(rng, new, sizes) if rng.random() < 0.2 else None
            note(f"{name} along {axis}: {shape} -> {new}, pinned to {pin}")
            chain.append((fn, pin))
            shape = new
    return chain, shape


def run(chain, x, mesh=None):
    earlier = {}
    for fn, pin in chain:
        x = fn(x)
        x = x + jnp.tanh(earlier[x.shape]) / 4 if x.shape in earlier else x
        earlier[x.shape] = x
        if mesh and pin is not None:
            x = lax.with_sharding_constraint(x, NamedSharding(mesh, pin))
    return x


def test_values_gradients_and_bytes():
    forecasts_met = []

    @seed(SEED)
    @settings(
        max_examples=PROGRAMS,
        deadline=None,
        database=None,
        phases=[Phase.generate],
        suppress_health_check=list(HealthCheck),
    )
    @given(st.randoms(use_true_random=True))
    def check(rng):
        sizes = dict(zip("xyz", rng.choice(MESHES), strict=False))
        mesh, strategy = make_mesh(**sizes), rng.choice(["propagate", "propagate", "auto"])
        shape = tuple(rng.choice(SIZES) for _ in range(rng.randint(1, 3)))
        chain, result = random_program(rng, shape, sizes)
        spec, out = random_spec(rng, shape, sizes), random_spec(rng, result, sizes)
        out_specs = rng.choice([None, (out, spec)])
        note(f"{sizes}, {strategy}, {spec} -> {out_specs}")

        def both(x, cotangent, mesh=None):
            y, pull_back = jax.vjp(lambda x: run(chain, x, mesh), x)
            return y, *pull_back(cotangent)

        args = floats(*shape), floats(*result, seed=1)
        parallel = ap.parallelize(
            lambda *xs: both(*xs, mesh), mesh, (spec, out), out_specs=out_specs, strategy=strategy
        )
        compiled, plan = parallel.lower(*args).compile(), parallel.plan(*args)
        want = jax.jit(both)(*args)
        atol = 2e-5 * max(1, *(np.abs(y).max() for y in want))
        assert_same(compiled(*jax.device_put(args, plan.in_shardings)), want, atol=atol)
        assert sent_bytes(compiled) <= plan.wire_bytes + 1
        forecasts_met.append(sent_bytes(compiled) >= plan.wire_bytes - 1)

    check()
    # XLA sometimes drops a collective whose result is constant, unused or already at hand.
    assert np.mean(forecasts_met) >= 0.9
    print(f"{len(forecasts_met)} programs, {sum(forecasts_met)} sent exactly their forecast")
