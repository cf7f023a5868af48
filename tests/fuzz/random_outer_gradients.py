"""A random program that is differentiated from outside its plan."""

import functools

import jax
import jax.numpy as jnp
import numpy as np

import autopar as ap
from tests.fuzz.random_programs import Program
from tests.fuzz.random_steps import SMOOTH
from tests.rules.running import assert_same
from tests.support import floats


def outer_gradients(rng):
    program = Program(rng, SMOOTH, rng.randint(2, 5), np.float32, may_be_empty=False)
    x, cotangent = floats(*program.argument.shape), floats(*program.result.shape, seed=1)

    def run(x, pinned):
        return program.run(x, lambda a, b: a + jnp.tanh(b) / 4, pinned=pinned)

    def both(fn, x, cotangent):
        y, pull_back = jax.vjp(fn, x)
        return y, *pull_back(cotangent)

    step = ap.parallelize(
        functools.partial(run, pinned=True),
        program.mesh,
        program.spec(x),
        strategy=program.strategy,
        memory_limit=rng.choice([None, None, "min"]),
    )
    got = rng.choice([jax.jit, lambda fn: fn])(functools.partial(both, step))(x, cotangent)
    want = jax.jit(functools.partial(both, functools.partial(run, pinned=False)))(x, cotangent)
    assert_same(got, want, atol=2e-5 * max(1, *(np.abs(y).max() for y in want)))
