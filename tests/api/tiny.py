"""Small functions, and the comparison with one device."""

import jax
import jax.numpy as jnp
import numpy as np
from jax.sharding import NamedSharding

from tests.support import floats

X = floats(8, 16)
PARAMS = {"up": floats(16, 32) / 4, "down": floats(32, 16) / 4}


def mlp(params, x):
    with jax.named_scope("up"):
        hidden = jnp.tanh(x @ params["up"])
    with jax.named_scope("down"):
        return hidden @ params["down"]


def loss(params, x):
    return jnp.mean(mlp(params, x) ** 2)


def sgd(params, x):
    value, grads = jax.value_and_grad(loss)(params, x)
    return jax.tree.map(lambda p, g: p - 0.1 * g, params, grads), value


def numpy_mlp(params=PARAMS, x=X):
    return np.tanh(x @ params["up"]) @ params["down"]


def assert_same(got, wanted):
    assert jax.tree.structure(got) == jax.tree.structure(wanted)
    for ours, theirs in zip(jax.tree.leaves(got), jax.tree.leaves(wanted), strict=True):
        np.testing.assert_allclose(ours, theirs, rtol=1e-5, atol=1e-5, strict=True)


def lies(x, mesh, spec):
    return x.sharding.is_equivalent_to(NamedSharding(mesh, spec), x.ndim)


def put(x, mesh, spec):
    return jax.device_put(x, NamedSharding(mesh, spec))
