"""Random programs, meshes and pins. A program is determined by its seed, which is its test's id.

AUTOPAR_PROGRAMS=1000:2000 runs that range of seeds, and AUTOPAR_PROGRAMS=1000 those below 1000.
"""

import contextlib
import os
import random

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from jax import lax

from tests.fuzz.random_experts import experts
from tests.fuzz.random_libraries import libraries
from tests.fuzz.random_locality import locality
from tests.fuzz.random_outer_gradients import outer_gradients
from tests.fuzz.random_programs import Program
from tests.fuzz.random_rings import rings
from tests.fuzz.random_steps import MOVES, ORDERS, SMOOTH, SUMS
from tests.fuzz.random_variants import forced_variants
from tests.rules.running import assert_same, assert_same_bits, random_bits
from tests.support import floats

pytestmark = pytest.mark.usefixtures("quick_compilation")

SEEDS = range(*map(int, os.environ.get("AUTOPAR_PROGRAMS", "22").split(":")))
INTEGERS = [f"{sign}int{width}" for width in (2, 4, 8, 16, 32, 64) for sign in ("", "u")]
FLOAT8S = ["e3m4", "e4m3", "e4m3b11fnuz", "e4m3fn", "e4m3fnuz", "e5m2", "e5m2fnuz", "e8m0fnu"]
FLOATS = ["float4_e2m1fn", "bfloat16", "float16", "float32", "float64"]
FLOATS += [f"float8_{name}" for name in FLOAT8S]
UNORDERED = ["complex64", "complex128", "key", "key"]
# XLA for CPUs moves these as wider floats, on one device too, and so changes their NaNs.
WIDENED = ["bfloat16", "float8_e3m4", "float8_e4m3", "float8_e5m2"]


def values_and_gradients(rng):
    program = Program(rng, SMOOTH, rng.randint(2, 6), np.float32, may_be_empty=False)

    def both(x, cotangent, pinned):
        y, pull_back = jax.vjp(
            lambda x: program.run(x, lambda a, b: a + jnp.tanh(b) / 4, pinned=pinned), x
        )
        return y, *pull_back(cotangent)

    args = floats(*program.argument.shape), floats(*program.result.shape, seed=1)
    got, want, surplus = program.compare(both, args, args[::-1])
    assert_same(got, want, atol=2e-5 * max(1, *(np.abs(y).max() for y in want)))
    assert surplus <= 1
    return surplus


def exactly(rng, steps, length, dtype, check):
    x = random_bits((), dtype)
    program = Program(rng, steps, length, x.dtype, may_be_empty=length < 10)

    def alternate(a, b):
        return jnp.where(lax.broadcasted_iota(np.int32, a.shape, 0) % 2 == 0, a, b)

    x = random_bits(program.argument.shape, dtype)
    if check is assert_same and dtype in FLOATS:  # a comparison may flush a subnormal
        x = np.where(rng.random() < 0.3 and floats(*x.shape) > 2, np.nan, floats(*x.shape) - 1)
        x = (np.abs(x) if dtype == "float8_e8m0fnu" else x).astype(dtype)
    elif dtype in WIDENED:
        x = np.where(np.isnan(x.astype(np.float32)), np.zeros_like(x), x)
    got, want, surplus = program.compare(
        lambda x, pinned: (program.run(x, alternate, pinned=pinned),), (x,), [program.result]
    )
    check(got, want, **({"rtol": 0, "atol": 0} if check is assert_same else {}))
    assert surplus <= 1 or x.dtype.itemsize < 4  # XLA for CPUs widens some narrow collectives


def moved_bits(rng):
    dtype = rng.choice([*INTEGERS, "bool", *FLOATS * 2, *UNORDERED * 2])
    with jax.enable_x64(dtype.endswith(("int64", "float64", "128"))):
        exactly(rng, MOVES, rng.randint(2, 6), dtype, assert_same_bits)


def extremes(rng):
    dtype = rng.choice([*INTEGERS, "bool", *FLOATS * 2])
    steps = MOVES + ORDERS * 4 + (SUMS * 4 if dtype in INTEGERS else [])
    with jax.enable_x64(dtype.endswith("64")):
        exactly(rng, steps, rng.randint(2, 6), dtype, assert_same)


def hundreds_of_ops(rng):
    exactly(rng, MOVES + ORDERS + SUMS * 3, rng.randint(30, 50), "int32", assert_same)


def in_another_form(rng):
    with forced_variants(rng):
        rng.choice([values_and_gradients, values_and_gradients, moved_bits, extremes])(rng)


KINDS = [
    *[values_and_gradients, moved_bits, extremes, in_another_form] * 4,
    libraries,
    locality,
    experts,
    rings,
    outer_gradients,
    hundreds_of_ops,
]


@pytest.mark.parametrize("seed", SEEDS)
def test_a_random_program_agrees_with_one_device(seed):
    rng = random.Random(seed)
    with contextlib.ExitStack() as modes:
        if rng.random() < 0.4:
            modes.enter_context(jax.numpy_rank_promotion("raise"))
            modes.enter_context(jax.numpy_dtype_promotion("strict"))
        KINDS[seed % len(KINDS)](rng)
    if seed % 100 == 99:
        jax.clear_caches()  # a long run would otherwise keep every executable


def test_most_programs_send_all_that_was_forecast():
    """XLA sometimes drops a collective whose result is constant, unused or already at hand."""
    surpluses = [values_and_gradients(random.Random(-seed)) for seed in range(1, 11)]
    assert np.mean(np.array(surpluses) >= -1) >= 0.9
