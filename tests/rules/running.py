"""Runs a function on a mesh, and holds it to one device and to its own forecast."""

import dataclasses

import jax
import jax.numpy as jnp
import numpy as np

import autopar as ap
from autopar.exchange.device import is_key
from autopar.testing.compare import difference
from tests.support import floats, make_mesh, sent_bytes

LINE = {"d": 8}
GRID = {"data": 2, "model": 4}
# Work is dear and sending is quick, so that even tiny arrays are worth splitting.
EAGER_TO_SPLIT = dataclasses.replace(
    ap.Hardware.preset("cpu"), flops=1e6, memory_bandwidth=1e6, link_latency=0
)


def assert_same(got, want, **tolerance):
    assert jax.tree.structure(got) == jax.tree.structure(want)
    for index, pair in enumerate(zip(jax.tree.leaves(got), jax.tree.leaves(want), strict=True)):
        problem = difference(*pair, **tolerance)
        assert not problem, f"result {index} {problem}"


def random_bits(shape, dtype):
    """Any bit patterns. Among floats, subnormals, -0.0 and NaNs with payloads are common."""
    rng = np.random.default_rng(shape)
    if dtype == "key":
        return jax.random.wrap_key_data(random_bits((*shape, 2), "uint32"))
    dtype = jnp.dtype(dtype)
    if dtype.kind == "c":
        return random_bits((*shape, 2), jnp.finfo(dtype).dtype).view(dtype)[..., 0]
    width = 1 if dtype == np.bool_ else jax.dtypes.itemsize_bits(dtype)
    bits = rng.integers(2**width, size=shape, dtype=np.uint64)
    if jnp.issubdtype(dtype, jnp.floating):
        sign, fraction = np.uint64(1 << width - 1), np.uint64(2 ** jnp.finfo(dtype).nmant - 1)
        odd = [bits, bits & (sign | fraction), bits | (sign - 1 - fraction), bits & sign]
        bits = np.choose(rng.integers(len(odd), size=shape), odd)
    return np.asarray(bits).astype(f"u{dtype.itemsize}").view(dtype)


def assert_same_bits(got, want):
    def bits(x):
        x = np.asarray(jax.random.key_data(x) if is_key(x.dtype) else x)
        return np.ascontiguousarray(x).view(f"u{min(x.itemsize, 8)}")

    for ours, theirs in zip(jax.tree.leaves(got), jax.tree.leaves(want), strict=True):
        assert (ours.shape, ours.dtype) == (theirs.shape, theirs.dtype)
        np.testing.assert_array_equal(bits(ours), bits(theirs))


def sent(fn, args, in_specs, out_specs=None, sizes=LINE, reference=None, **options):
    """The bytes that one device sends in the compiled program, whose results must be right."""
    options = {"strategy": "propagate"} | options
    step = ap.parallelize(fn, make_mesh(**sizes), in_specs, out_specs=out_specs, **options)
    compiled, plan = step.lower(*args).compile(), step.plan(*args)
    assert_same(compiled(*jax.device_put(args, plan.in_shardings)), jax.jit(reference or fn)(*args))
    assert sent_bytes(compiled) <= plan.wire_bytes + 1
    return sent_bytes(compiled)


def with_gradient(fn):
    """The first result of `fn`, and its gradients for an uneven cotangent."""

    def both(*xs):
        y, pull_back = jax.vjp(lambda *xs: jax.tree.leaves(fn(*xs))[0], *xs)
        return y, *pull_back(np.asarray(floats(*y.shape, seed=2)))

    return both
