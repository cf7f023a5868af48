"""Random programs, meshes and pins. A program is determined by its seed, which is its test's id.

AUTOPAR_PROGRAMS=1000:2000 runs that range of seeds, and AUTOPAR_PROGRAMS=1000 those below 1000.
"""

import contextlib
import math
import os
import random

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from jax import lax
from jax.sharding import NamedSharding
from jax.sharding import PartitionSpec as P

import autopar as ap
from tests.rules.random_steps import MOVES, ORDERS, SIZES, SMOOTH, SUMS
from tests.rules.running import assert_same, assert_same_bits, random_bits
from tests.support import floats, make_mesh, sent_bytes

SEEDS = range(*map(int, os.environ.get("AUTOPAR_PROGRAMS", "25").split(":")))
MESHES = [(8,), (3,), (4,), (2, 4), (3, 2), (2, 2), (1, 4), (2, 2, 2), (2, 1, 3)]
INTEGERS = [f"{sign}int{width}" for width in (2, 4, 8, 16, 32, 64) for sign in ("", "u")]
FLOAT8S = ["e3m4", "e4m3", "e4m3b11fnuz", "e4m3fn", "e4m3fnuz", "e5m2", "e5m2fnuz", "e8m0fnu"]
FLOATS = ["float4_e2m1fn", "bfloat16", "float16", "float32", "float64"]
FLOATS += [f"float8_{name}" for name in FLOAT8S]
UNORDERED = ["complex64", "complex128", "key", "key"]
# XLA for CPUs moves these as wider floats, on one device too, and so changes their NaNs.
WIDENED = ["bfloat16", "float8_e3m4", "float8_e4m3", "float8_e5m2"]
SURPLUSES = []  # of the bytes sent over those forecast, for each program with gradients


def random_spec(rng, shape, sizes):
    dims = [[] for _ in shape]
    for axis in rng.sample(list(sizes), len(sizes)) if shape else ():
        dim = rng.randrange(len(shape))
        if (
            rng.random() < 0.85
            and shape[dim] % math.prod(sizes[a] for a in [*dims[dim], axis]) == 0
        ):
            dims[dim].append(axis)
    return P(*(tuple(axes) or None for axes in dims))


class Program:
    """A chain of steps, each with a pin or None, and the mesh on which to run it."""

    def __init__(self, rng, steps, length, dtype, *, may_be_empty=True):
        self.rng, self.sizes = rng, dict(zip("xyz", rng.choice(MESHES), strict=False))
        self.mesh, self.strategy = make_mesh(**self.sizes), rng.choice(["propagate"] * 2 + ["auto"])
        shape = [rng.choice(SIZES) for _ in range(rng.randint(1, 3))]
        if may_be_empty and rng.random() < 0.05:
            shape.insert(rng.randint(0, len(shape)), 0)
        self.argument = self.result = jax.ShapeDtypeStruct(shape, dtype)
        self.chain = []
        print(f"{self.argument} on {self.sizes}, {self.strategy}")
        for _ in range(length):
            self._extend(rng.choice(steps), may_be_empty)

    def _extend(self, make, may_be_empty):
        shape = self.result.shape
        axis = self.rng.choice([dim for dim, size in enumerate(shape) if size] or [None])
        if axis is None:
            return
        fn = make(self.rng, shape, axis)
        try:
            new = jax.eval_shape(fn, self.result)
        except (TypeError, ValueError, IndexError, NotImplementedError, ZeroDivisionError):
            return  # JAX has no such op for this dtype, shape or mode of promotion
        fits = (new.size or may_be_empty) and new.size <= 20_000 and 0 < new.ndim <= 4
        if fits and new.dtype == self.result.dtype:
            pin = self.spec(new) if self.rng.random() < 0.2 else None
            print(f"{make.__name__} along {axis} -> {new.shape}, pinned to {pin}")
            self.chain.append((fn, pin))
            self.result = new

    def spec(self, array):
        return random_spec(self.rng, array.shape, self.sizes)

    def run(self, x, join, *, pinned):
        """Arrays of one shape along the chain are joined, so that values have several users."""
        earlier = {}
        for fn, pin in self.chain:
            x = fn(x)
            earlier[x.shape] = x = join(x, earlier[x.shape]) if x.shape in earlier else x
            if pinned and pin is not None:
                x = lax.with_sharding_constraint(x, NamedSharding(self.mesh, pin))
        return x

    def compare(self, fn, args, results):
        """The results on the mesh and on one device, and the bytes sent beyond the forecast."""
        specs = tuple(map(self.spec, args))
        out_specs = self.rng.choice([None, tuple(map(self.spec, results))])
        print(f"{specs} -> {out_specs}")
        parallel = ap.parallelize(
            lambda *xs: fn(*xs, pinned=True),
            self.mesh,
            specs,
            out_specs=out_specs,
            strategy=self.strategy,
        )
        try:
            want = jax.block_until_ready(jax.jit(lambda *xs: fn(*xs, pinned=False))(*args))
        except jax.errors.JaxRuntimeError as error:
            pytest.skip(f"XLA cannot run this on one device: {error}")
        sent = sent_bytes(parallel.lower(*args).compile())
        return parallel(*args), want, sent - parallel.plan(*args).wire_bytes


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
    SURPLUSES.append(surplus)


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


KINDS = [*[values_and_gradients, moved_bits, extremes] * 8, hundreds_of_ops]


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


def test_most_of_them_sent_all_that_was_forecast():
    """XLA sometimes drops a collective whose result is constant, unused or already at hand."""
    if len(SURPLUSES) < 8:
        pytest.skip("too few of the programs above ran in this process")
    assert np.mean(np.array(SURPLUSES) >= -1) >= 0.9
