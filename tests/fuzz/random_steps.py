"""The steps of random programs. Each draws a function from an array of a given shape to another."""

import math

import jax
import jax.numpy as jnp
import numpy as np
from jax import lax

from autopar import ops
from autopar.exchange.device import neutral
from tests.support import floats

SIZES = [1, 2, 4, 6, 8, 8, 12, 12, 16, 24, 24]
SMOOTH = []  # on float32, with gradients
MOVES = []  # only copy elements, of any dtype
ORDERS = []  # compare elements, so their results are exact too
SUMS = []  # exact on integers, which wrap around


def step(*kinds):
    def register(make):
        for kind in kinds:
            kind.append(make)
        return make

    return register


def along(x, axis, index):
    return x[(slice(None),) * axis + (index,)]


def widths(shape, axis, pair):
    return [pair if dim == axis else (0, 0) for dim in range(len(shape))]


@step(SMOOTH)
def pointwise(rng, shape, axis):
    return rng.choice(
        [jnp.tanh, jnp.sin, lambda x: 2 * x + 1, lambda x: x * jnp.cos(x), jnp.negative]
    )


@step(SMOOTH)
def reduce(rng, shape, axis):
    fn = rng.choice([jnp.sum, jnp.mean, jnp.max, jnp.min, jax.nn.logsumexp])
    if rng.random() < 0.5:
        return lambda x: x - fn(x, axis, keepdims=True) / 2
    return lambda x: jnp.atleast_1d(fn(x, axis))


@step(SMOOTH, MOVES)
def transpose(rng, shape, axis):
    return lambda x: jnp.moveaxis(x, axis, -1).T


@step(SMOOTH, MOVES)
def reshape(rng, shape, axis):
    size = math.prod(shape)
    first = rng.choice([n for n in range(1, 49) if size % n == 0])
    second = rng.choice([n for n in range(1, 49) if size // first % n == 0])
    new = rng.choice([(first, -1), (first, second, -1), (-1, second, first)])
    return lambda x: x.reshape(new)


@step(SMOOTH)
def widen(rng, shape, axis):
    return rng.choice(
        [
            lambda x: ops.expand(x, (2, *shape)),
            lambda x: jnp.repeat(x, 2, axis),
            lambda x: jnp.tile(x, 2),
            lambda x: jnp.stack([x, jnp.sin(x)], axis),
        ]
    )


@step(SMOOTH)
def matmul(rng, shape, axis):
    w = floats(shape[axis], rng.choice(SIZES)) / shape[axis] ** 0.5
    if rng.random() < 0.3:
        others = [dim for dim in range(len(shape)) if dim != axis]
        return lambda x: jnp.tensordot(x, jnp.sin(x), (others, others)) / x.size * shape[axis]
    return lambda x: jnp.tensordot(x, w, (axis, 0))


@step(SMOOTH, MOVES)
def cut(rng, shape, axis):
    n = shape[axis]
    start, stop = rng.randrange(min(n, 3)), rng.randrange(3)
    index = slice(start, max(n - stop, start + 1), rng.choice([1, 1, 1, 2, 3]))
    order = rng.choice([1, 1, -1])
    return lambda x: along(along(x, axis, index), axis, slice(None, None, order))


@step(SMOOTH)
def pad(rng, shape, axis):
    pair = rng.randrange(3), rng.randrange(3)
    mode = rng.choice(["constant", "constant", "edge", "wrap", "reflect"])
    options = {"constant_values": rng.choice([0, 1.5])} if mode == "constant" else {}
    return lambda x: jnp.pad(x, widths(shape, axis, pair), mode, **options)


@step(SMOOTH)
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


@step(SMOOTH)
def interior(rng, shape, axis):
    dims = {axis, rng.randrange(len(shape))}

    def box(start):
        spans = (slice(start, n - 2 + start) if n > 2 else slice(None) for n in shape)
        return tuple(span if dim in dims else slice(None) for dim, span in enumerate(spans))

    how = rng.choice(["set", "add"])
    return lambda x: getattr(x.at[box(1)], how)(jnp.tanh(x[box(0)]) - x[box(2)] / 2)


@step(SMOOTH)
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


@step(SMOOTH)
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


@step(SMOOTH)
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


@step(SMOOTH)
def window(rng, shape, axis):
    size, stride = rng.randint(1, min(shape[axis], 4)), rng.randint(1, 2)
    padding, kind = rng.choice(["SAME", "VALID"]), rng.choice(["sum", "max", "conv"])
    sizes, strides = ([n if d == axis else 1 for d in range(len(shape))] for n in (size, stride))
    if kind == "conv":
        kernel = floats(1, 1, *sizes) / size
        return lambda x: lax.conv(x[None, None], kernel, strides, padding)[0, 0]
    start, combine = (0.0, lax.add) if kind == "sum" else (-np.inf, lax.max)
    return lambda x: lax.reduce_window(x, start, combine, sizes, strides, padding)


@step(SMOOTH)
def noise(rng, shape, axis):
    return lambda x: x + jax.random.uniform(jax.random.key(axis), shape)


@step(SMOOTH)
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


def pattern(shape, period):
    return (lax.iota(np.int32, math.prod(shape)) % period == 0).reshape(shape)


def unknown(number):
    """The number, as one that autopar cannot know until run time."""
    return lax.optimization_barrier(jnp.asarray(number, np.int32))


@step(MOVES)
def copies(rng, shape, axis):
    by, period = rng.randint(-5, 5), rng.randint(2, 5)
    return rng.choice(
        [
            lambda x: jnp.roll(x, by, axis),
            lambda x: jnp.concatenate([x, jnp.flip(x, axis)], axis),
            lambda x: jnp.concatenate([along(x, axis, slice(0)), x], axis),
            lambda x: jnp.where(pattern(shape, period), x, jnp.roll(x, by, axis)),
            lambda x: jnp.stack([x, jnp.flip(x, axis)], axis),
            lambda x: jnp.broadcast_to(x, (2, *shape)),
            lambda x: jnp.tile(x, 2),
            lambda x: along(x, axis, by % shape[axis]),
            lambda x: along(x, axis, slice(by % shape[axis], by % shape[axis] + 1)),
        ]
    )


@step(MOVES)
def border(rng, shape, axis):
    pair, mode = (rng.randrange(3), rng.randrange(3)), rng.choice(["edge", "wrap", "reflect"])
    config = [(*(pair if dim == axis else (0, 0)), 0) for dim in range(len(shape))]
    spaced = [(low, high, int(dim == axis)) for dim, (low, high, _) in enumerate(config)]

    def filled(x, config):
        if jnp.issubdtype(x.dtype, jax.dtypes.prng_key):
            raise TypeError("JAX cannot compile a pad of keys")
        return lax.pad(x, x[(-1,) * x.ndim], config)

    return rng.choice(
        [
            lambda x: jnp.pad(x, widths(shape, axis, pair), mode),
            lambda x: filled(x, config),
            lambda x: filled(x, spaced),
        ]
    )


@step(MOVES)
def shifted_choice(rng, shape, axis):
    """Rows that no mesh divides, which go in a frame."""

    def run(x):
        later, earlier = along(x, axis, slice(1, None)), along(x, axis, slice(-1))
        chosen = jnp.where(pattern(later.shape, 3), later, earlier)
        return jnp.concatenate([along(x, axis, slice(1)), chosen], axis)

    return run


@step(MOVES)
def rows(rng, shape, axis):
    n, known = shape[axis], rng.random() < 0.5
    picks = rng.choice(
        [
            [rng.randint(-n - 1, n + 1) for _ in range(rng.choice([0, *SIZES]))],
            np.arange(rng.randrange(n), n, 2),
            np.roll(np.arange(n), 1),
        ]
    )
    distinct = np.unique(np.clip(picks, 0, n - 1))

    def at(x, indices):
        indices = np.asarray(indices, np.int32)
        return x.at[(slice(None),) * axis + (indices if known else unknown(indices),)]

    return rng.choice(
        [
            lambda x: at(x, picks).get(mode="clip"),
            lambda x: at(x, picks).get(mode="fill"),
            lambda x: at(x, distinct).set(along(x, axis, slice(len(distinct)))),
        ]
    )


@step(MOVES)
def moving_window(rng, shape, axis):
    size, start = rng.randint(1, shape[axis]), rng.randint(-2, shape[axis] + 1)
    place = rng.choice([np.int32, unknown])

    def read(x):
        return lax.dynamic_slice_in_dim(x, place(start), size, axis)

    return rng.choice(
        [read, lambda x: lax.dynamic_update_slice_in_dim(x, read(x), place(start + 1), axis)]
    )


@step(MOVES)
def moving_control(rng, shape, axis):
    taken = rng.random() < 0.5

    def spread(x, row=-1):
        return jnp.broadcast_to(lax.dynamic_index_in_dim(x, row, axis), shape)

    def last_row(x):
        first = lax.index_in_dim(x, 0, axis)
        return lax.fori_loop(0, 2, lambda i, _: lax.dynamic_index_in_dim(x, i, axis), first)

    return rng.choice(
        [
            last_row,
            lambda x: lax.fori_loop(0, unknown(2), lambda _, x: jnp.roll(x, 1, axis), x),
            lambda x: lax.cond(unknown(taken) > 0, spread, lambda x: jnp.flip(x, axis), x),
            lambda x: lax.scan(lambda before, row: (row, before), x[-1], x)[1],
        ]
    )


@step(MOVES)
def emptied(rng, shape, axis):
    """An empty array on the way, and now and then for good."""
    if rng.random() < 0.25:
        return lambda x: along(x, axis, slice(0))
    return lambda x: jnp.concatenate([x, jnp.roll(along(x, axis, slice(0)).T, 1, 0).T], axis)


def of_whole_bytes(x):
    if x.dtype != np.bool_ and jax.dtypes.itemsize_bits(x.dtype) < 8:
        raise TypeError("XLA for CPUs corrupts its heap when it sorts this type")
    return x


@step(ORDERS)
def extreme(rng, shape, axis):
    start, k = rng.randrange(2), rng.randint(1, shape[axis])
    reduce, find = rng.choice([(jnp.max, jnp.argmax), (jnp.min, jnp.argmin)])
    return rng.choice(
        [
            lambda x: reduce(along(x, axis, slice(start, None)), axis, keepdims=True),
            lambda x: jnp.minimum(x, reduce(along(x, axis, slice(-1)), axis, keepdims=True)),
            lambda x: jnp.take_along_axis(x, find(x, axis, keepdims=True), axis),
            lambda x: lax.cummax(x, axis),
            lambda x: lax.top_k(of_whole_bytes(x), k, axis=axis)[0],
            lambda x: jnp.sort(of_whole_bytes(x), axis),
        ]
    )


@step(ORDERS)
def pooled(rng, shape, axis):
    size = rng.randint(1, min(shape[axis], 3))
    sizes, ones = [size if d == axis else 1 for d in range(len(shape))], [1] * len(shape)
    picks = np.int32([rng.randrange(shape[axis]) for _ in range(shape[axis])])

    def pool(x):
        least = np.asarray(neutral("max", x.dtype), x.dtype)
        return lax.reduce_window(x, least, lax.max, sizes, ones, "SAME")

    return rng.choice([pool, lambda x: x.at[(slice(None),) * axis + (picks,)].max(x)])


@step(SUMS)
def wrapping(rng, shape, axis):
    start = rng.randrange(2)

    def product(x):
        if jax.dtypes.itemsize_bits(x.dtype) < 4:
            raise TypeError("XLA aborts on a matmul of this type")
        return jnp.tensordot(x, pattern((shape[axis], 8), 3).astype(x.dtype), (axis, 0))

    return rng.choice(
        [
            lambda x: x + along(x, axis, slice(start, None)).sum(axis, x.dtype, keepdims=True),
            lambda x: x * x + x,
            lambda x: x - jnp.roll(x, 1, axis),
            lambda x: lax.cumsum(x, axis),
            product,
        ]
    )
