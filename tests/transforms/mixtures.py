"""Dropless mixtures of experts, in the ways in which people write them."""

from dataclasses import dataclass

import jax
import jax.numpy as jnp
import numpy as np
from jax import lax

from tests.support import floats

SIZES = {
    "bincount": lambda chosen, n: jnp.bincount(chosen.ravel(), length=n),
    "one_hot": lambda chosen, n: jax.nn.one_hot(chosen, n).sum(0).sum(0).astype(np.int32),
    "compare": lambda chosen, n: (jnp.arange(n)[:, None] == chosen.reshape(1, -1)).sum(1),
    "segment_sum": lambda chosen, n: jax.ops.segment_sum(
        jnp.ones(chosen.size, np.int32), chosen.ravel(), n
    ),
}


def inverse(order):
    return jnp.zeros_like(order).at[order].set(jnp.arange(len(order)))


DISPATCHES = {
    "divide": lambda x, order, k: x[order // k],
    "repeat": lambda x, order, k: jnp.repeat(x, k, axis=0)[order],
    "ids": lambda x, order, k: jnp.take(x, jnp.repeat(jnp.arange(len(x)), k)[order], axis=0),
    "scatter": lambda x, order, k: (
        jnp.zeros((len(order), x.shape[1]), x.dtype).at[inverse(order)].set(jnp.repeat(x, k, 0))
    ),
}


def weighted(rows, gates):
    return (rows.reshape(*gates.shape, -1) * gates[..., None]).sum(1)


COMBINES = {
    "argsort": lambda y, order, gates: weighted(y[jnp.argsort(order)], gates),
    "inverse": lambda y, order, gates: weighted(y[inverse(order).reshape(gates.shape)], gates),
    "set": lambda y, order, gates: weighted(jnp.zeros_like(y).at[order].set(y), gates),
    "unique": lambda y, order, gates: weighted(
        jnp.empty_like(y).at[order].set(y, unique_indices=True), gates
    ),
    "segment_sum": lambda y, order, gates: jax.ops.segment_sum(
        y * gates.ravel()[order][:, None], order // gates.shape[1], len(gates)
    ),
}


def plain(p, rows, sizes, keys):
    return lax.ragged_dot(jnp.cos(lax.ragged_dot(rows, p["up"], sizes)), p["down"], sizes)


def fused(p, rows, sizes, keys):
    a, b = jnp.split(lax.ragged_dot(rows, p["up"], sizes), 2, axis=1)
    return lax.ragged_dot(jnp.concatenate([jax.nn.silu(a) * b, a], 1), p["down"], sizes)


def biased(p, rows, sizes, keys):
    """The bias's gradient and the scale's are sums over sorted rows."""
    hidden = lax.ragged_dot(rows, p["up"], sizes) + p["bias"].at[keys].get(indices_are_sorted=True)
    hidden /= jnp.linalg.norm(hidden, axis=1, keepdims=True)
    return lax.ragged_dot(hidden * p["bias"][:1], p["down"], sizes)


EXPERTS = {"plain": plain, "fused": fused, "biased": biased}
WAYS = (SIZES, DISPATCHES, EXPERTS, COMBINES)


@dataclass(frozen=True)
class Mixture:
    sizes: str = "bincount"
    dispatch: str = "divide"
    experts: str = "plain"
    combine: str = "argsort"
    k: int = 2
    stable: bool = True

    def __call__(self, p, x):
        scores = x @ p["router"] + p["skew"][None]
        gates, chosen = lax.top_k(jax.nn.softmax(scores), self.k)
        order = jnp.argsort(chosen.ravel(), stable=self.stable)
        sizes = SIZES[self.sizes](chosen, len(p["up"]))
        rows = DISPATCHES[self.dispatch](x, order, self.k)
        y = EXPERTS[self.experts](p, rows, sizes, chosen.ravel()[order])
        return COMBINES[self.combine](y, order, gates)


def weights(experts, width, hidden, *, layers=(), skew=0.0):
    """With much `skew`, all tokens choose the last experts."""
    return {
        "router": floats(*layers, width, experts) / width**0.5,
        "skew": np.broadcast_to(
            np.linspace(0, skew, experts, dtype=np.float32), (*layers, experts)
        ),
        "up": floats(*layers, experts, width, hidden) / width**0.5,
        "down": floats(*layers, experts, hidden, width, seed=1) / hidden**0.5,
        "bias": floats(*layers, experts, hidden),
    }


def scanned(layer):
    return lambda p, x: lax.scan(lambda x, p: (x + layer(p, x), None), x, p)[0]


def with_gradients(fn):
    def both(p, x):
        y, pull_back = jax.vjp(fn, p, x)
        return y, *pull_back(jnp.sin(y))

    return both
