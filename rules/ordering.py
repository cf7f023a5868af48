"""Sorting and top-k."""

from __future__ import annotations

import math
from collections.abc import Callable
from typing import Any

import jax.numpy as jnp
from jax import Array, lax

from autopar import ops
from autopar.exchange import device
from autopar.exchange.transfer import Transfer
from autopar.ir.program import Op
from autopar.ops.primitive import as_axis
from autopar.ops.top import topk_grad_p, topk_jvp_p
from autopar.rules.intervals import position_along, reordered
from autopar.rules.rewrites.reshapes import top_k_unflattened
from autopar.spmd.examples import example
from autopar.spmd.routing import Sort
from autopar.spmd.rule import Padding, Rule, builtin
from autopar.spmd.signature import EXCHANGE, PICK, Label, Signature, signature
from autopar.spmd.site import Site


def along(op: Op, axis: int, name: Label) -> list[Label]:
    """Free dimensions, but for `name` at `axis`."""
    rank = op.results[0].ndim
    return [name if dim == axis % rank else dim for dim in range(rank)]


def whole_along(parameter: str) -> Callable[[Op], Signature]:
    def derive(op: Op) -> Signature:
        dims = along(op, op.params[parameter], None)
        return signature(op, [dims] * len(op.operands), [dims] * len(op.results))

    return derive


def _sort_part(op: Op) -> Sort:
    options = {name: op.params[name] for name in ("is_stable", "num_keys")}
    return Sort(lambda *xs: lax.sort(xs, 1, **options))


def _top(op: Op) -> Signature:
    axis = op.params["axis"]
    return signature(op, [along(op, axis, "n")], [along(op, axis, None)] * 2, {"n": EXCHANGE})


def _merges(site: Site) -> list[int]:
    """How many candidates each round of merging starts with.

    With a power of two of devices, pairs swap their best in log2(n) rounds; else all gather once.
    """
    n, k = site.ways("n"), site.op.params["k"]
    held = site.operand_shape()[site.op.params["axis"]]
    rounds = n.bit_length() - 1 if n.bit_count() == 1 else 1
    return [min(k, held << level) for level in range(rounds)]


def _top_exchange(site: Site) -> list[Transfer]:
    rows = math.prod(site.operand_shape()) // max(site.operand_shape()[site.op.params["axis"]], 1)
    pairwise = site.ways("n").bit_count() == 1
    return [
        site.sends("collective-permute" if pairwise else "all-gather", "n", rows * k * y.itemsize)
        for k in _merges(site)
        for y in site.op.results
    ]


def _top_local(site: Site, x: Array) -> list[Array]:
    axes, n, axis = site.axes("n"), site.ways("n"), site.op.params["axis"]
    if not axes:
        return site.bind(x)

    def best(values: Array) -> list[Array]:
        return site.bind(values, k=min(site.op.params["k"], values.shape[axis]))

    def pooled(mine: Array, bit: int) -> Array:
        """Candidates in the order of their devices, so that ties still go to the lowest index."""
        if n.bit_count() > 1:
            return device.all_gather(mine, axes, axis)
        theirs = device.permute(mine, axes, [(i, i ^ bit) for i in range(n)])
        lower = (lax.axis_index(axes) & bit) == 0
        return jnp.concatenate(
            [lax.select(lower, mine, theirs), lax.select(lower, theirs, mine)], axis
        )

    values, indices = best(x)
    indices += site.operand_offset(axis)
    for level in range(len(_merges(site))):
        values, picks = best(pooled(values, 1 << level))
        indices = jnp.take_along_axis(pooled(indices, 1 << level), picks, axis, mode="clip")
    return [values, indices]


def _top_rule(call: Callable[..., Any], **traits: Any) -> Rule:
    return builtin(
        example("4 8 -> 4 2, 4 2", k=2, axis=1),
        _top,
        local=_top_local,
        pieces=Padding(),
        exchange=_top_exchange,
        bounds=position_along(lambda op: op.params["axis"]),
        call=call,
        **traits,
    )


def _scatter_back(op: Op) -> Signature:
    axis = op.params["axis"]
    return signature(op, [along(op, axis, None)] * 2, [along(op, axis, "n")], linear=[[0]])


def _scatter_back_local(site: Site, g: Array, indices: Array) -> list[Array]:
    axis = site.op.params["axis"]
    return site.bind(g, indices - site.result_offset(axis), size=site.result_shape()[axis])


def _pick(op: Op) -> Signature:
    table, picks = along(op, op.params["axis"], "n"), along(op, op.params["axis"], "k")
    return signature(op, [table, picks], [picks], {"n": PICK}, linear=[[0]])


def pick_rule(call: Callable[..., Any]) -> Rule:
    """For the tangent of an op that selects: each device gives what it holds, and 0 elsewhere."""
    return builtin(
        example("4 8, 4 2 -> 4 2", axis=1),
        _pick,
        local=lambda site, t, at: site.bind(t, at - site.operand_offset(site.op.params["axis"])),
        pieces=Padding(),
        call=call,
    )


def derivative_call(primitive: Any) -> Callable[..., Any]:
    """For `infer`: a derivative's primitive, taking a negative axis as its forward op does."""

    def call(x: Array, y: Array, axis: int = -1, **params: Any) -> Any:
        axis = as_axis(primitive.name, axis, x.shape)
        return primitive.bind(jnp.atleast_1d(x), jnp.atleast_1d(y), axis=axis, **params)

    return call


def _topk_grad(g: Array, indices: Array, *, size: int, axis: int = -1, **_: Any) -> Any:
    """`size` is the length of the axis. The forward op's other attributes change nothing here."""
    return derivative_call(topk_grad_p)(g, indices, axis, size=size)


RULES = {
    "sort": builtin(
        example("4 8, 4 8 -> 4 8, 4 8", dimension=1),
        whole_along("dimension"),
        bounds=reordered,
        routing=_sort_part,
        call=lambda *operands, **attributes: lax.sort(operands, **attributes),
    ),
    "approx_top_k": builtin(
        example("4 8 -> 4 2, 4 2", k=2, reduction_dimension=1), whole_along("reduction_dimension")
    ),
    "top_k": _top_rule(lax.top_k, rewrite=top_k_unflattened),
    "topk": _top_rule(ops.topk),
    "topk_grad": builtin(
        example("4 2, 4 2 -> 4 8", size=8, axis=1),
        _scatter_back,
        local=_scatter_back_local,
        pieces=Padding(allows=lambda op, factor: factor != "n"),
        call=_topk_grad,
    ),
    "topk_jvp": pick_rule(derivative_call(topk_jvp_p)),
}
