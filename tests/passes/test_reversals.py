"""The work between two reversals is mirrored, and gives what it gave."""

import jax.numpy as jnp
import numpy as np
import pytest
from jax import lax
from jax.sharding import PartitionSpec as P

from tests.rules.running import sent, with_gradient
from tests.support import floats

ROWS = (P("d"),)
STEPS = [
    jnp.sin,
    lambda x: x[1:],
    lambda x: x[:-3],
    lambda x: x[1::2],
    lambda x: x[::3],
    lambda x: x[::-1],
    lambda x: x[:, ::-1],
    lambda x: x + x[::-1],
    lambda x: x - x.mean(0),
    lambda x: x @ x.T @ x / 64,
    lambda x: x * jnp.arange(len(x))[:, None] / 64,
    lambda x: x[:, np.array([0, 2, 3, 3])],
    lambda x: jnp.cumsum(x, 0) / 8,
    lambda x: jnp.roll(x, 2, 0),
    lambda x: jnp.repeat(x, 2, 0),
    lambda x: jnp.concatenate([x[:2] * 2, x]),
    lambda x: jnp.concatenate(jnp.split(x, [1, 1, 3])[::-1]),
    lambda x: x + lax.pad(x[:0], 1.0, ((2, len(x) - 2, 1), (0, 0, 0))),
    lambda x: x + lax.pad(x[:2], 1.0, ((-3, len(x) + 1, 0), (0, 0, 0))),
    lambda x: jnp.pad(x, ((3, 1), (0, 0)), constant_values=2),
    lambda x: lax.pad(x, 1.0, ((2, -1, 1), (0, 0, 0))),
]


def _returns(a, b, reverse):
    def combine(x, y):
        return x[0] * y[0], x[1] * y[0] + y[1]

    return lax.associative_scan(combine, (a, b), reverse=reverse)[1]


@pytest.mark.parametrize("length", [64, 192])
def test_a_scan_and_its_gradient_send_no_more_backwards_than_forwards(length):
    args = floats(length, 64) / 2, floats(length, 64, seed=1)
    forwards, backwards = (
        sent(with_gradient(lambda a, b, way=way: _returns(a, b, way)), args, ROWS * 2, ROWS[0])
        for way in (False, True)
    )
    assert backwards <= forwards


@pytest.mark.parametrize("seed", range(24))
def test_any_work_between_reversals(seed):
    rng = np.random.default_rng(seed)
    steps = [STEPS[at] for at in rng.integers(len(STEPS), size=3)]
    leaks, differentiates = rng.random(2) < 0.3

    def fn(x):
        x = first = steps[0](x[::-1])
        for step in steps[1:]:
            x = step(x)
        return (x[::-1], first) if leaks else x[::-1]

    sent(with_gradient(fn) if differentiates else fn, (floats(128, 4),), ROWS)
