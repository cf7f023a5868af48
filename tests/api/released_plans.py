"""The functions whose plans the release f4f8370 saved, in tests/data/released/plans."""

import jax
import jax.numpy as jnp
import numpy as np
from jax import lax
from jax.sharding import PartitionSpec as P

RNG = np.random.default_rng(0)


def floats(*shape):
    return RNG.standard_normal(shape, np.float32) / 8


def scanned_sgd(weights, x):
    def loss(weights):
        y, sizes = lax.scan(lambda x, w: (jnp.tanh(x @ w), x.sum(1)), x, weights)
        return jnp.mean(y**2), (y, sizes)

    (value, extras), grads = jax.value_and_grad(loss, has_aux=True)(weights)
    return weights - 0.1 * grads, value, *extras


def spectra(x, rows):
    """The release dropped these transfers, so today's program has more ops."""
    x = jax.device_put(jax.device_put(x, jax.memory.Space.Host), jax.memory.Space.Device)
    total, sums = lax.scan(lambda c, row: (c + row, (c * row).sum(0)), rows[0], rows)
    return jnp.fft.fftn(x).real, total, sums


STACK = floats(4, 64, 64), floats(256, 64)
CASES = {
    "scanned": (scanned_sgd, STACK, {"in_specs": (None, P("data")), "donate_argnums": 0}),
    "tightest": (scanned_sgd, STACK, {"memory_limit": "min", "donate_argnums": 0}),
    "spectra": (spectra, (floats(8, 8, 8), floats(4, 256, 64)), {"in_specs": (P("data"), None)}),
}
