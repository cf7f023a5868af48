"""A user's own shard_map. Its body already is per-device code, so it runs as it was written."""

from __future__ import annotations

import math
from collections.abc import Callable
from typing import Any

from jax import Array, lax

from autopar.exchange.transfer import Kind, Transfer, transfer
from autopar.layouts.mesh import MeshShape
from autopar.program.ir import Op
from autopar.rules.elementwise import elementwise, elementwise_signature
from autopar.spmd.rule import Rule, builtin
from autopar.spmd.signature import Signature, signature, whole_signature
from autopar.spmd.site import Site


def _identity(site: Site, *operands: Array) -> tuple[Array, ...]:
    return operands


def _enter(op: Op) -> Signature:
    rank = op.operands[0].ndim
    return signature(op, [range(rank)], [[None] * rank])


def _exit(op: Op) -> Signature:
    rank = op.operands[0].ndim
    return signature(op, [[None] * rank], [range(rank)])


def _collective(
    kind: Kind, derive: Callable[[Op], Signature], local: Callable[..., Any] | None = None
) -> Rule:
    def exchange(site: Site) -> list[Transfer]:
        params = site.op.params
        named = params.get("axes", params.get("axis_name"))
        axes = tuple(
            a for a in (named if isinstance(named, tuple) else (named,)) if a in site.mesh.axes
        )
        if not axes:
            return []
        groups = params.get("axis_index_groups")
        group = MeshShape({"group": len(groups[0]) if groups else site.mesh.ways(axes)})
        sizes = (
            math.prod(site.operand_shape(i)) * x.itemsize for i, x in enumerate(site.op.operands)
        )
        return [transfer(kind, ("group",), size, group)._replace(axes=axes) for size in sizes]

    return builtin(f"_ -> _  [{kind}, as written]", derive, local=local, exchange=exchange)


# Our shard_map does not track which values vary over an axis, so the ops that do so are plain here.
def _psum(site: Site, *operands: Array) -> Any:
    return lax.psum(operands, site.op.params["axes"])


def _all_gather(site: Site, x: Array) -> Any:
    params = site.op.params
    return lax.all_gather(
        x, params["axis_name"], axis=params["all_gather_dimension"], tiled=params["tiled"]
    )


_AS_WRITTEN = builtin("_ -> _  [as written]", whole_signature)

RULES = {
    "shard_map_enter": builtin("... -> _  [pinned]", _enter, local=_identity, aliases=True),
    "shard_map_exit": builtin("_ -> ...  [pinned]", _exit, local=_identity, aliases=True),
    "pvary": elementwise(local=_identity),
    "axis_index": _AS_WRITTEN,
    **dict.fromkeys(("psum", "pmax", "pmin"), _collective("all-reduce", elementwise_signature)),
    "psum_invariant": _collective("all-reduce", elementwise_signature, _psum),
    "ppermute": _collective("collective-permute", elementwise_signature),
    "all_gather": _collective("all-gather", whole_signature),
    "all_gather_invariant": _collective("all-gather", whole_signature, _all_gather),
    "reduce_scatter": _collective("reduce-scatter", whole_signature),
    "all_to_all": _collective("all-to-all", whole_signature),
    "ragged_all_to_all": _AS_WRITTEN,
}
