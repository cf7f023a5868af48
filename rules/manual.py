"""A user's own shard_map. Its body already is per-device code, so it runs as it was written."""

from __future__ import annotations

import math
from collections.abc import Callable, Sequence
from typing import Any

from jax import Array, lax

from autopar.exchange.transfer import Kind, Transfer, transfer
from autopar.ir.program import Op, Value
from autopar.layouts.layout import Layout
from autopar.layouts.mesh import MeshShape
from autopar.rules.elementwise import elementwise, elementwise_signature
from autopar.rules.formulas import FORMULAS
from autopar.spmd.examples import example
from autopar.spmd.rewriter import Rewriter
from autopar.spmd.rule import Rule, builtin
from autopar.spmd.signature import Label, Signature, signature, whole_signature
from autopar.spmd.site import Site


def _identity(site: Site, *operands: Array) -> tuple[Array, ...]:
    return operands


def _across_the_edge(whole: Value, block: Value) -> tuple[list[Label], list[Label]]:
    """Dimensions that no manual axis splits pass through, so the other axes can stay on them."""
    dims = range(whole.ndim)
    return list(dims), [dim if block.shape[dim] == whole.shape[dim] else None for dim in dims]


def _enter(op: Op) -> Signature:
    outside, inside = _across_the_edge(op.operands[0], op.results[0])
    return signature(op, [outside], [inside])


def _exit(op: Op) -> Signature:
    outside, inside = _across_the_edge(op.results[0], op.operands[0])
    return signature(op, [inside], [outside], linear=[[0]])


def _stay_inside(op: Op, rewriter: Rewriter) -> list[Value] | None:
    """Under grad, residuals leave one shard_map just to enter the next."""
    leaving = op.operands[0].producer
    if leaving is None or leaving.name != "shard_map_exit" or leaving.params != op.params:
        return None
    return leaving.operands if leaving.result_pin == op.operand_pin else None


def _edge(
    shapes: str,
    derive: Callable[[Op], Signature],
    inner: Callable[[Site], Layout],
    **traits: Any,
) -> Rule:
    def allows(site: Site) -> bool:
        return inner(site).used_axes.isdisjoint(site.op.params["manual"])

    return builtin(example(shapes), derive, local=_identity, allows=allows, aliases=True, **traits)


def _collective(
    kind: Kind,
    derive: Callable[[Op], Signature],
    local: Callable[..., Any] | None = None,
    shapes: str = "8 -> 8",
    kept: Sequence[int] = (),
    **traits: Any,
) -> Rule:
    """The operands at the positions in `kept` are not sent."""

    def exchange(site: Site) -> list[Transfer]:
        params = site.op.params
        named = params.get("axes", params.get("axis_name"))
        named = named if isinstance(named, tuple) else (named,)
        if not (axes := tuple(axis for axis in named if axis in site.mesh.axes)):
            return []
        groups = params.get("axis_index_groups")
        group = MeshShape({"group": len(groups[0]) if groups else site.mesh.ways(axes)})
        sizes = (
            math.prod(site.operand_shape(i)) * x.itemsize
            for i, x in enumerate(site.op.operands)
            if i not in kept
        )
        return [transfer(kind, ("group",), size, group)._replace(axes=axes) for size in sizes]

    return builtin(example(shapes), derive, local=local, exchange=exchange, **traits)


def _all_reduce(reduce: Callable[..., Array], local: Callable[..., Any] | None = None) -> Rule:
    """Among its axes, that of a vmap has become the number of a dimension."""

    def derive(op: Op) -> Signature:
        is_mapped = any(isinstance(axis, int) for axis in op.params.get("axes", ()))
        return whole_signature(op) if is_mapped else elementwise_signature(op)

    def plain(op: Op, rewriter: Rewriter) -> list[Value] | None:
        axes = op.params["axes"]
        if not axes or not all(isinstance(axis, int) for axis in axes):
            return None
        return rewriter.call(lambda *xs: [reduce(x, axes) for x in xs], op.operands, op.origin)

    return _collective("all-reduce", derive, local, rewrite=plain)


# Our shard_map does not track which values vary over an axis, so the ops that do so are plain here.
def _psum(site: Site, *operands: Array) -> Any:
    return lax.psum(operands, site.op.params["axes"])


def _all_gather(site: Site, x: Array) -> Any:
    params = site.op.params
    return lax.all_gather(
        x, params["axis_name"], axis=params["all_gather_dimension"], tiled=params["tiled"]
    )


RULES = {
    "shard_map_enter": _edge(
        "8 4 -> 2 4", _enter, lambda site: site.placement.results[0], rewrite=_stay_inside
    ),
    "shard_map_exit": _edge("2 4 -> 8 4", _exit, lambda site: site.placement.operands[0]),
    "pvary": elementwise(local=_identity, formula=FORMULAS["copy"]),
    "axis_index": builtin(example("-> ()"), whole_signature),
    "psum": _all_reduce(lax.reduce_sum),
    "pmax": _all_reduce(lax.reduce_max),
    "pmin": _all_reduce(lax.reduce_min),
    "psum_invariant": _all_reduce(lax.reduce_sum, _psum),
    "ppermute": _collective("collective-permute", elementwise_signature),
    "all_gather": _collective("all-gather", whole_signature),
    "all_gather_invariant": _collective("all-gather", whole_signature, _all_gather),
    "reduce_scatter": _collective("reduce-scatter", whole_signature),
    "all_to_all": _collective("all-to-all", whole_signature),
    # The sizes are data, so this is the price of sending each row once, to any device alike. Each
    # receiver is also told where its rows go.
    "ragged_all_to_all": _collective(
        "all-to-all", whole_signature, shapes="8, 8, 2, 2, 2, 2 -> 8", kept=(1, 2, 3, 5)
    ),
}
