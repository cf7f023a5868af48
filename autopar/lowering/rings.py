"""The per-device code of a collective matmul."""

from __future__ import annotations

from collections.abc import Sequence

import jax.numpy as jnp
from jax import Array, lax

from autopar.exchange import device
from autopar.layouts.mesh import Axes
from autopar.schedule.ir import Ring
from autopar.spmd.site import Site


def run_ring(ring: Ring, site: Site, operands: Sequence[Array]) -> list[Array]:
    """From the arrays of `ring.inputs`, those of `ring.outputs`."""
    axes, own = ring.move.step.axes, jnp.asarray(operands[ring.operand])
    count = site.mesh.ways(axes)

    def product(block: Array) -> Array:
        return site.bind(*operands[: ring.operand], block, *operands[ring.operand + 1 :])[0]

    def passed_on(x: Array) -> Array:
        return device.permute(x, axes, [(i, (i + 1) % count) for i in range(count)])

    if ring.gathers:
        blocks = [own]
        for _ in range(count - 1):
            blocks.append(passed_on(blocks[-1]))
        products = [product(block) for block in blocks]
        # XLA drops the gathered operand unless something else reads it.
        return [_joined(blocks, axes, ring.dim), _joined(products, axes, ring.result_dim)]

    # Each sum starts at the device after its owner, and so ends at the owner.
    rows = own.shape[ring.dim] // count
    starts = (_behind(axes, hops + 1) * rows for hops in range(count))
    total, *terms = (product(lax.dynamic_slice_in_dim(own, at, rows, ring.dim)) for at in starts)
    for term in terms:
        total = passed_on(total) + term
    return [total]


def _behind(axes: Axes, hops: int) -> Array:
    return (lax.axis_index(axes) - hops) % lax.axis_size(axes)


def _joined(blocks: Sequence[Array], axes: Axes, dim: int) -> Array:
    """Block i is that of the device i hops behind this one."""
    shape, rows = list(blocks[0].shape), blocks[0].shape[dim]
    shape[dim] *= len(blocks)
    whole = jnp.zeros(shape, blocks[0].dtype)
    for hops, block in enumerate(blocks):
        whole = lax.dynamic_update_slice_in_dim(whole, block, _behind(axes, hops) * rows, dim)
    return whole
