"""Runs a function under `propagate`, and holds it to one device and to its own forecast."""

import jax
import numpy as np

import autopar as ap
from autopar.testing.compare import difference
from tests.support import floats, make_mesh, sent_bytes

LINE = {"d": 8}
GRID = {"data": 2, "model": 4}


def assert_same(got, want, **tolerance):
    assert jax.tree.structure(got) == jax.tree.structure(want)
    for index, pair in enumerate(zip(jax.tree.leaves(got), jax.tree.leaves(want), strict=True)):
        problem = difference(*pair, **tolerance)
        assert not problem, f"result {index} {problem}"


def sent(fn, args, in_specs, out_specs=None, sizes=LINE, reference=None, **options):
    """The bytes that one device sends in the compiled program, whose results must be right."""
    step = ap.parallelize(
        fn, make_mesh(**sizes), in_specs, out_specs=out_specs, strategy="propagate", **options
    )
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
