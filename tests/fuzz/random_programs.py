"""A random chain of steps with random pins, and its comparison with one device."""

import math

import jax
import pytest
from jax import lax
from jax.sharding import NamedSharding
from jax.sharding import PartitionSpec as P

import autopar as ap
from tests.fuzz.random_steps import SIZES
from tests.support import make_mesh, sent_bytes

MESHES = [(8,), (3,), (4,), (2, 4), (3, 2), (2, 2), (1, 4), (2, 2, 2), (2, 1, 3)]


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
