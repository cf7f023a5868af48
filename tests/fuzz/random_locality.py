"""Random programs whose locality is hidden: by a pad, by indices, in a map, in leaves or an FFT."""

import jax
import jax.numpy as jnp
import numpy as np
from jax import lax

from tests.fuzz.random_programs import Program
from tests.fuzz.random_steps import along
from tests.rules.running import assert_same
from tests.support import floats, ints


def _pad(rng, shape, dims):
    mode = rng.choice(["reflect", "symmetric", "edge", "wrap", "constant", "by hand"])
    widths = [
        (rng.choice([0, 1, 2, 5]), rng.choice([0, 1, 2])) if dim in dims else (0, 0)
        for dim in range(len(shape))
    ]
    first = rng.choice([lambda row: row, lambda row: -row, jnp.ones_like])
    options = {"constant_values": rng.choice([0, 0.5])} if mode == "constant" else {}

    def by_hand(x):
        for dim in dims:
            low, high = along(x, dim, slice(-1, None)), along(x, dim, slice(2))
            x = jnp.concatenate([first(low), x, high], dim)
        return x

    return by_hand if mode == "by hand" else lambda x: jnp.pad(x, widths, mode, **options)


def padded_window(rng, shape, axis):
    dims = sorted({axis, rng.randrange(len(shape))})
    pad = _pad(rng, shape, dims)
    grown = jax.eval_shape(pad, jax.ShapeDtypeStruct(shape, np.float32)).shape
    own = [rng.choice([(0, 0)] * 3 + [(1, 1)]) if d in dims else (0, 0) for d in range(len(shape))]
    window = [new - old + 1 + sum(more) for new, old, more in zip(grown, shape, own, strict=True)]
    strides = [rng.choice([1, 1, 2]) if dim in dims else 1 for dim in range(len(shape))]
    between, kernel = rng.choice([lambda x: x, lambda x: x, jnp.sin]), floats(1, 1, *window)

    def conv(x):
        return lax.conv_general_dilated(x[None, None], kernel / kernel.size, strides, own)[0, 0]

    def greatest(x):
        return lax.reduce_window(x, -np.inf, lax.max, window, strides, own)

    def mean(x):
        return lax.reduce_window(x, 0.0, lax.add, window, strides, own) / kernel.size

    slide = rng.choice([conv, conv, greatest, mean])
    return lambda x: slide(between(pad(x)))


def resized(rng, shape, axis):
    size = max(int(shape[axis] * rng.choice([0.25, 0.5, 1.5, 2, 3])), 1)
    method = rng.choice(["nearest", "nearest", "linear", "cubic"])
    return lambda x: jax.image.resize(x, (*shape[:axis], size, *shape[axis + 1 :]), method)


def read_nearby(rng, shape, axis):
    size, mode = shape[axis], rng.choice(["clip", "fill"])
    group = rng.choice([n for n in (1, 2, 3, 4) if size % n == 0])
    offset = rng.choice(
        [
            lambda raw: raw % group,
            lambda raw: lax.rem(raw, group),
            lambda raw: jnp.clip(raw, 0, group + 1),
            lambda raw: jnp.clip(raw, -1, 1),
            lambda raw: (raw & 7) // 3,
            lambda raw: (raw[:, None] * np.arange(group)[None] % 5).argmax(1),
            lambda raw: jnp.round(jnp.clip(raw, 0, 5).astype(np.float32) * 0.3).astype(np.int32),
        ]
    )
    adds, noise = rng.random() < 0.3, ints(-20, 20, size, seed=rng.randrange(99))

    def read(x):
        rows = jnp.arange(size) // group * group + offset(lax.optimization_barrier(noise))
        if adds:
            return x.at[(slice(None),) * axis + (rows,)].add(jnp.sin(x), mode=mode)
        return jnp.take(x, rows, axis, mode=mode, fill_value=0.25)

    return read


def mapped(rng, shape, axis):
    batch_size, body = rng.choice([None, None, 2, 3]), rng.choice(["plain", "branch", "checkpoint"])

    def run(x):
        shared = x.mean(axis)

        def iteration(row):
            if body == "branch":
                return lax.cond(row.sum() > 0.1, jnp.sin, lambda row: row * shared, row)
            return jnp.tanh(row * shared + row.mean())

        iteration = jax.checkpoint(iteration) if body == "checkpoint" else iteration
        return jnp.moveaxis(
            lax.map(iteration, jnp.moveaxis(x, axis, 0), batch_size=batch_size), 0, axis
        )

    return run


def filtered(rng, shape, axis):
    axes = sorted({axis, *rng.sample(range(len(shape)), min(2, len(shape)))})
    sizes = [shape[dim] for dim in axes]
    return rng.choice(
        [
            lambda x: jnp.fft.fftn(x, axes=axes, norm="ortho").real,
            lambda x: jnp.fft.ifftn(x, axes=axes, norm="ortho").imag,
            lambda x: jnp.fft.irfftn(jnp.fft.rfftn(x, axes=axes) * 0.5j, sizes, axes),
        ]
    )


STEPS = [*[padded_window] * 3, resized, *[read_nearby] * 2, mapped, filtered]


def _on_even_shape(rng, rank):
    """A program with no steps yet, whose argument the mesh can split along any dimension."""
    program = Program(rng, [], 0, np.float32, may_be_empty=False)
    shape = [program.mesh.size * rng.choice([1, 2, 3][: 5 - rank]) for _ in range(rank)]
    program.argument = program.result = jax.ShapeDtypeStruct(shape, np.float32)
    program.strategy = rng.choice(["propagate"] * 5 + ["auto"])
    return program


def _check(program, fn, args, results):
    got, want, surplus = program.compare(fn, args, results)
    assert_same(got, want, atol=2e-5 * max(1, *(np.abs(y).max() for y in want)))
    assert surplus <= 1


def one_step_and_its_gradient(rng):
    program = _on_even_shape(rng, rng.choice([1, 2, 2, 3]))
    shape = program.argument.shape
    step = rng.choice(STEPS)(rng, shape, rng.randrange(len(shape)))

    def both(x, cotangent, pinned):
        y, pull_back = jax.vjp(step, x)
        return y, *pull_back(cotangent)

    args = floats(*shape), floats(*jax.eval_shape(step, program.argument).shape, seed=1)
    _check(program, both, args, args[::-1])


def jobs_on_leaves(rng):
    program = _on_even_shape(rng, 2)
    count = rng.choice([2, 3, 4])
    waits = rng.choice([None, None, 1])  # the later jobs need this one's result

    def jobs(*leaves, pinned):
        gain, results = leaves[0].mean(), []
        for number, m in enumerate(leaves):
            m = lax.fori_loop(0, 30, lambda _, m, g=gain: jnp.sin(g + m @ m.T @ m / m.size), m)
            results.append(m)
            gain = m.mean() if number == waits else gain
        return tuple(results)

    leaves = tuple(floats(*program.argument.shape, seed=seed) for seed in range(count))
    _check(program, jobs, leaves, leaves)


def locality(rng):
    rng.choice([one_step_and_its_gradient] * 9 + [jobs_on_leaves])(rng)
