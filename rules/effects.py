"""Calls back into Python. They see whole arrays, and side effects happen once."""

from __future__ import annotations

import jax.numpy as jnp
from jax import Array, lax
from jax.sharding import NamedSharding

from autopar.exchange import device
from autopar.exchange.transfer import Transfer, transfer
from autopar.ir import memory
from autopar.layouts.mesh import Axes
from autopar.layouts.specs import short_spec
from autopar.spmd.examples import example
from autopar.spmd.rule import Rule, builtin
from autopar.spmd.signature import batched, whole_signature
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


def _on_one_device(shapes: str) -> Rule:
    return builtin(
        example(shapes), whole_signature, local=_once, exchange=_share_results, stateful=True
    )


def _everywhere(shapes: str) -> Rule:
    return builtin(example(shapes), whole_signature)


def _inspect(site: Site, x: Array) -> list[Array]:
    """XLA calls back when it compiles, and knows the devices, but sees only one device's block."""
    spec, callback = short_spec(site.placement.operands[0]), site.op.params["callback"]
    kind = memory.HOST if site.op.operands[0].on_host else None
    return site.bind(
        x, callback=lambda its: callback(NamedSharding(its.mesh, spec, memory_kind=kind))
    )


RULES = {
    "debug_print": _on_one_device("8 ->"),
    "debug_callback": _on_one_device("8 ->"),
    "io_callback": _on_one_device("8 -> 8"),
    "rng_uniform": _on_one_device("(), () -> 8"),
    "inspect_sharding": builtin(
        example("8 8 ->"), lambda op: batched(op, op.operands[0].ndim), local=_inspect
    ),
    "pure_callback": _everywhere("8 -> 8"),
    "create_token": _everywhere("-> ()"),
    "after_all": _everywhere("(), () -> ()"),
    "dce_sink": _everywhere("8 ->"),
}
