"""The functions whose plans the releases saved, in tests/data/released/plans.

f4f8370 saved those of `CASES`. 408fde1 saved those of `TRANSFORMED`, by running this file.
"""

import sys

import jax
import jax.numpy as jnp
import numpy as np
from jax import lax
from jax.sharding import AbstractMesh
from jax.sharding import PartitionSpec as P

import autopar as ap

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


def array(*shape, dtype=np.float32):
    return jax.ShapeDtypeStruct(shape, dtype)


@jax.grad
def unrolled(weights, x):
    for w in weights:
        x = x + jnp.tanh(x @ w) * 0.5
    return jnp.mean(x**2)


@jax.grad
def head(table, x):
    return jax.nn.logsumexp(x @ table, -1).mean()


def experts(w, x, keys):
    order = jnp.argsort(keys)
    return lax.ragged_dot(x[order], w, jnp.bincount(keys, length=len(w)))[jnp.argsort(order)]


def grouped(q, k):
    return jnp.einsum("thgw,shw->hgts", q.reshape(len(q), 2, 4, -1), k.reshape(len(k), 2, -1))


def tokens(x, w):
    return jnp.tanh(x.reshape(-1, x.shape[-1]) @ w).reshape(x.shape)


def orthogonalized(matrices):
    return [jnp.linalg.qr(x)[0] for x in matrices]


SQUARE, LINE, GRID = array(1024, 1024), {"d": 8}, {"a": 2, "b": 4}
COLUMNS, TILES = P(None, "d"), P("a", "b")
# The function, its arguments, the mesh and the options.
TRANSFORMED = {
    "recompute": (unrolled, ([SQUARE] * 8, array(2**18, 1024)), LINE, {"memory_limit": "2GB"}),
    "micro_batches": (
        scanned_sgd,
        (array(4, 64, 64), array(2**16, 64)),
        LINE,
        {"memory_limit": "8MB"},
    ),
    "chunks": (head, (array(1024, 2**15), array(2**16, 1024)), LINE, {"memory_limit": "500MB"}),
    "pipeline": (unrolled, ([SQUARE] * 9, array(64, 1024)), GRID, {"pipeline": ap.Pipeline("b")}),
    "pad": (head, (array(4099, 50257), array(31, 4099)), LINE, {}),
    "experts": (
        experts,
        (array(8, 512, 512), array(2**17, 512), array(2**17, dtype=np.int32)),
        LINE,
        {},
    ),
    "sub_axes": (
        grouped,
        (array(63, 2**20), array(63, 2**18)),
        LINE,
        {"in_specs": COLUMNS, "strategy": "propagate"},
    ),
    "regroup": (
        tokens,
        (array(8, 4096, 1024), SQUARE),
        GRID,
        {"in_specs": (TILES, P()), "out_specs": TILES, "strategy": "propagate"},
    ),
    "shard_scan": (
        lambda x: lax.map(jnp.linalg.inv, x),
        (array(64, 512, 512),),
        LINE,
        {"in_specs": P("d")},
    ),
    "per_matrix": (orthogonalized, ([SQUARE] * 8,), LINE, {"in_specs": P("d")}),
}


def planned(name, **more):
    fn, args, sizes, options = TRANSFORMED[name]
    mesh = AbstractMesh(tuple(sizes.values()), tuple(sizes))
    return ap.parallelize(fn, mesh, hardware="h100", **options, **more).plan(*args)


if __name__ == "__main__":
    for name in TRANSFORMED:
        planned(name).save(f"{sys.argv[1]}/version_2_{name}.json")
