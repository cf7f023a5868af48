"""Calls back into Python. They see whole arrays, and side effects happen once."""

from __future__ import annotations

import jax.numpy as jnp
from jax import Array, lax

from autopar.exchange import device
from autopar.exchange.transfer import Transfer, transfer
from autopar.layouts.mesh import Axes
from autopar.spmd.rule import builtin
from autopar.spmd.signature import whole_signature
from autopar.spmd.site import Site


def _replicas(site: Site) -> Axes:
    """Inside a user's shard_map, each of its devices has a call of its own."""
    return tuple(axis for axis in site.mesh.axes if axis not in site.op.origin.manual)


def _once(site: Site, *operands: Array) -> list[Array]:
    if not (axes := _replicas(site)):
        return site.bind(*operands)
    results = lax.cond(
        device.is_first(axes),
        lambda: site.bind(*operands),
        lambda: [jnp.zeros(result.shape, result.dtype) for result in site.op.results],
    )
    return [device.pool(result, axes) for result in results]


def _share_results(site: Site) -> list[Transfer]:
    axes = _replicas(site)
    return [transfer("all-reduce", axes, y.nbytes, site.mesh) for y in site.op.results if axes]


_ONCE = builtin(
    "_ -> _  [on one device]", whole_signature, local=_once, exchange=_share_results, stateful=True
)
_EVERYWHERE = builtin("_ -> _", whole_signature)

RULES = {
    **dict.fromkeys(("debug_print", "debug_callback", "io_callback", "rng_uniform"), _ONCE),
    **dict.fromkeys(("pure_callback", "create_token", "after_all", "dce_sink"), _EVERYWHERE),
}
