"""A mixture of experts with its grouped kernels and its all-to-alls, against dense NumPy."""

from __future__ import annotations

import functools
from collections.abc import Iterator
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array, lax
from jax.sharding import Mesh
from jax.sharding import PartitionSpec as P

from autopar.api.parallel import parallelize
from autopar.selftest.attention import ROUNDED
from autopar.selftest.checks import Check, Result, quick_options, relative_error

_WIDTH, _TOKENS, _EXPERTS = 128, 128, 4  # the last two for each device


def checks(mesh: Mesh) -> Iterator[Check]:
    yield Check("experts, uneven routing, bfloat16", functools.partial(_compare, mesh))


def _layer(matrices: Array, tokens: Array, choice: Array) -> Array:
    order, sizes = jnp.argsort(choice), jnp.bincount(choice, length=len(matrices))
    return lax.ragged_dot(tokens[order], matrices, sizes)[jnp.argsort(order)]


def _with_gradients(matrices: Array, tokens: Array, choice: Array, dy: Array) -> tuple[Array, ...]:
    y, pull_back = jax.vjp(functools.partial(_layer, choice=choice), matrices, tokens)
    return y, *pull_back(dy)


def _compare(mesh: Mesh) -> Result:
    """A third of the tokens choose the last expert, and none the first."""
    rng, experts, count = np.random.default_rng(0), _EXPERTS * mesh.size, _TOKENS * mesh.size
    choice = np.minimum(rng.integers(1, 3 * experts // 2, count, np.int32), experts - 1)
    matrices, tokens, dy = (
        rng.standard_normal((*shape, _WIDTH)).astype(jnp.bfloat16)
        for shape in ((experts, _WIDTH), (count,), (count,))
    )
    split, args = P(mesh.axis_names), (matrices, tokens, choice, dy)
    options: dict[str, Any] = {"strategy": "propagate", "compiler_options": quick_options()}
    step = parallelize(_with_gradients, mesh, (split,) * 4, out_specs=P(), **options)
    w, x, dy = (array.astype(float) for array in (matrices, tokens, dy))
    y, dw, dx = np.empty_like(x), np.empty_like(w), np.empty_like(x)
    for expert, matrix in enumerate(w):
        own = choice == expert
        y[own], dw[expert], dx[own] = x[own] @ matrix, x[own].T @ dy[own], dy[own] @ matrix.T
    results = zip(("output", "matrices", "tokens"), step(*args), (y, dw, dx), strict=True)
    errors = {name: relative_error([*np.asarray(got)], [*want]) for name, got, want in results}
    return Result(errors, ROUNDED, ", ".join({*step.plan(*args).kernels.values()}))
