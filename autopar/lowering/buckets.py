"""The per-device code of a bucket: its blocks are joined, sent as one, and cut apart."""

from __future__ import annotations

from collections.abc import Sequence

import jax.numpy as jnp
import numpy as np
from jax import Array

from autopar.exchange import device
from autopar.exchange.reshard import Step
from autopar.layouts.mesh import MeshShape


def run_together(steps: Sequence[Step], blocks: Sequence[Array], mesh: MeshShape) -> list[Array]:
    axes, n = steps[0].axes, mesh.ways(steps[0].axes)
    dims = [next(d for d, a in enumerate(s.before.dims) if a != s.after.dims[d]) for s in steps]
    if steps[0].kind == "all-gather":
        joined = device.all_gather(
            jnp.concatenate([x.ravel() for x in blocks]), axes, 0, tiled=False
        )
        parts = jnp.split(joined, np.cumsum([x.size for x in blocks[:-1]]), axis=1)
        return [
            jnp.moveaxis(part.reshape(n, *x.shape), 0, dim).reshape(_resized(x, dim, -1))
            for part, x, dim in zip(parts, blocks, dims, strict=True)
        ]
    rows = [
        jnp.moveaxis(x.reshape(_resized(x, dim, n, -1)), dim, 0).reshape(n, -1)
        for x, dim in zip(blocks, dims, strict=True)
    ]
    joined = device.reduce_scatter(jnp.concatenate(rows, axis=1), axes, 0, tiled=False)
    parts = jnp.split(joined, np.cumsum([x.size // n for x in blocks[:-1]]))
    return [p.reshape(_resized(x, d, -1)) for p, x, d in zip(parts, blocks, dims, strict=True)]


def _resized(x: Array, dim: int, *sizes: int) -> tuple[int, ...]:
    return (*x.shape[:dim], *sizes, *x.shape[dim + 1 :])
