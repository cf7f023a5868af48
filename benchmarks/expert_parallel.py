"""A mixture of experts as an expert would shard it by hand: a shard_map with ragged all-to-alls.

It drops no token, as MaxText's does not, and calls the grouped kernels that autopar calls. Every
permutation and exchange has a gradient of its own, so that none becomes a scatter or a mask.
"""

from __future__ import annotations

import functools
from typing import Any

import jax
import jax.numpy as jnp
from jax import Array, lax
from jax.ad_checkpoint import checkpoint_name
from jax.sharding import Mesh
from jax.sharding import PartitionSpec as P

from autopar.exchange.ragged import Slices, ragged_all_to_all
from autopar.models.common.config import Experts
from autopar.ops.grouped.call import Call
from autopar.ops.grouped.primitive import grouped_matmul
from autopar.ops.primitive import uninitialised
from autopar.selftest.decoder import ALL

AXIS = ALL[1]


@jax.custom_vjp
def _permuted(x: Array, order: Array, inverse: Array) -> Array:
    return x[order]


_permuted.defvjp(
    lambda x, order, inverse: (x[order], inverse), lambda inverse, dy: (dy[inverse], None, None)
)


@functools.partial(jax.custom_vjp, nondiff_argnums=(0, 1))
def _exchanged(rows: int, back: int, x: Array, slices: Slices) -> Array:
    return ragged_all_to_all(x, uninitialised((rows, x.shape[1]), x.dtype), slices, AXIS)


_exchanged.defvjp(
    lambda rows, back, x, slices: (_exchanged(rows, back, x, slices), slices),
    lambda rows, back, slices, dy: (_exchanged(back, rows, dy, slices.reversed()), None),
)


def _product(x: Array, y: Array, sizes: Array, transposed: bool = False) -> Array:
    shape, room = (*x.shape, y.shape[-2 if transposed else -1], len(sizes)), lax.axis_size(AXIS)
    call = Call(*shape, y.ndim == 2, (x.dtype,) * 3, None, room, False, transposed)
    return grouped_matmul(call, x, y, sizes)


def _gradients(saved: tuple[Array, ...], dy: Array) -> tuple[Any, ...]:
    x, matrices, sizes = saved
    return _product(dy, matrices, sizes, transposed=True), _product(x, dy, sizes), None


_grouped = jax.custom_vjp(lambda x, y, sizes: _product(x, y, sizes))
_grouped.defvjp(lambda *operands: (_product(*operands), operands), _gradients)


def _slices(counts: Array) -> Slices:
    """`counts` is `[senders, experts]`. Rows arrive by expert, and then by sender."""
    ways = len(counts)
    sizes = counts.reshape(ways, ways, -1)
    arriving = sizes.transpose(1, 2, 0).reshape(ways, -1)
    targets = (arriving.cumsum(1) - arriving).reshape(ways, -1, ways).transpose(2, 0, 1)
    return Slices(sizes, (counts.cumsum(1) - counts).reshape(sizes.shape), targets)


def mixture(mesh: Mesh, config: Experts, params: Any, x: Array) -> Array:
    """The experts are split within a host, and gathered across hosts as in FSDP."""
    count = config.num_experts_per_tok

    def local(x: Array, router: Array, gate: Array, up: Array, down: Array) -> Array:
        tokens = x.reshape(-1, x.shape[-1])
        shares, chosen = lax.top_k(jax.nn.softmax((tokens @ router).astype(jnp.float32)), count)
        shares /= shares.sum(-1, keepdims=True)
        order = jnp.argsort(chosen.ravel())
        inverse = jnp.zeros_like(order).at[order].set(jnp.arange(len(order)))
        counts = lax.all_gather(jnp.bincount(chosen.ravel(), length=config.num_experts), AXIS)
        slices, room = _slices(counts), len(order) * len(counts)
        sizes = slices.sizes[:, lax.axis_index(AXIS)].sum(0)
        rows = _permuted(jnp.repeat(tokens, count, 0), order, inverse)
        rows = _exchanged(room, len(order), rows, slices)
        hidden = jax.nn.silu(_grouped(rows, gate, sizes)) * _grouped(rows, up, sizes)
        rows = _exchanged(len(order), room, _grouped(hidden, down, sizes), slices.reversed())
        rows = checkpoint_name(_permuted(rows, inverse, order), "experts")
        weighted = rows.reshape(len(tokens), count, -1) * shares[..., None].astype(x.dtype)
        return weighted.sum(1).reshape(x.shape)

    weights = [params[name].astype(x.dtype) for name in ("router", "gate", "up", "down")]
    specs = P(ALL), P(), *[P(AXIS)] * 3
    mapped = jax.shard_map(local, mesh=mesh, in_specs=specs, out_specs=P(ALL), check_vma=False)
    result: Array = mapped(x, *weights)
    return result
