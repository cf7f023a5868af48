"""Ops that reduce over dimensions, and log_softmax, which reduces and spreads out again."""

from __future__ import annotations

import dataclasses
import math
from collections.abc import Callable, Sequence

import jax.numpy as jnp
from jax import Array, lax

from autopar import ops
from autopar.exchange import device
from autopar.exchange.transfer import Transfer, transfer
from autopar.ir.program import Op
from autopar.layouts.layout import Reduction
from autopar.layouts.mesh import Axes
from autopar.ops.primitive import widened
from autopar.ops.softmax import log_softmax_grad_p, log_softmax_jvp_p
from autopar.rules.intervals import position_along, summed
from autopar.rules.ordering import derivative_call
from autopar.rules.rewrites.reshapes import reduce_unflattened
from autopar.rules.spare import neutral_to
from autopar.spmd.examples import Example, example
from autopar.spmd.routing import Sum
from autopar.spmd.rule import Padding, Rule, builtin
from autopar.spmd.signature import EXCHANGE, SUM, Label, Signature, Split, signature
from autopar.spmd.site import Site

_OVER_ROWS = example("4 8 -> 4", axes=(1,))


def _reduction(op: Op, reduced: Sequence[int], split: Split | None) -> Signature:
    """Without `split`, the reduced dimensions stay whole."""
    rank = op.operands[0].ndim
    dims: list[Label] = [None if dim in reduced and not split else dim for dim in range(rank)]
    kept = [dim for dim in range(rank) if dim not in reduced]
    return signature(
        op,
        [dims if value.ndim == rank else [] for value in op.operands],
        [kept] * len(op.results),
        dict.fromkeys(reduced, split) if split else {},
        linear=[[0]] if split == SUM else [],
    )


def _reduced_axes(site: Site) -> Axes:
    return tuple(axis for dim in site.op.params["axes"] for axis in site.axes(dim))


def _extreme(how: Reduction) -> Rule:
    def derive(op: Op) -> Signature:
        ordered = not jnp.issubdtype(op.operands[0].dtype, jnp.complexfloating)
        return _reduction(op, op.params["axes"], Split(how) if ordered else None)

    return builtin(_OVER_ROWS, derive, rewrite=reduce_unflattened, padding=Padding())


def _gathering(on_bools: Reduction | None = None) -> Rule:
    """For reductions that no collective does: gather each device's result, and reduce again."""

    def is_partial(op: Op) -> bool:
        return on_bools is not None and op.operands[0].dtype == jnp.bool_

    def local(site: Site, x: Array) -> list[Array]:
        (result,) = site.bind(x)
        if not exchange(site):
            return [result]
        return site.bind(device.all_gather(result, _reduced_axes(site), 0, tiled=False), axes=(0,))

    def exchange(site: Site) -> list[Transfer]:
        if is_partial(site.op) or not _reduced_axes(site):
            return []
        size = math.prod(site.result_shape()) * site.op.results[0].itemsize
        return [transfer("all-gather", _reduced_axes(site), size, site.mesh)]

    return builtin(
        dataclasses.replace(_OVER_ROWS, dtype=bool) if on_bools else _OVER_ROWS,
        lambda op: _reduction(
            op, op.params["axes"], Split(on_bools) if is_partial(op) else EXCHANGE
        ),
        local=local,
        exchange=exchange,
        rewrite=reduce_unflattened,
        padding=Padding(),
    )


def _arg_extreme(how: Reduction, reduce: Callable[..., Array]) -> Rule:
    """Agree on the best value, then on the lowest index that holds it."""

    def local(site: Site, x: Array) -> Array:
        (dim,), (index,) = site.op.params["axes"], site.bind(x)
        if not (axes := site.axes(dim)):
            return index
        mine = reduce(x, axis=dim)
        wins = (mine == device.all_reduce(mine, axes, how)) | (mine != mine)  # NaN always wins
        index = (index + site.operand_offset(dim)).astype(index.dtype)
        never = device.neutral("min", index.dtype)
        return device.all_reduce(jnp.where(wins, index, never), axes, "min")

    def exchange(site: Site) -> list[Transfer]:
        (dim,), rows = site.op.params["axes"], math.prod(site.result_shape())
        arrays = (*site.op.operands, *site.op.results) if site.axes(dim) else ()
        return [site.sends("all-reduce", dim, rows * value.itemsize) for value in arrays]

    return builtin(
        _OVER_ROWS,
        lambda op: _reduction(op, op.params["axes"], EXCHANGE),
        local=local,
        exchange=exchange,
        bounds=position_along(lambda op: op.params["axes"][0]),
        padding=Padding(),
        avoids_spare=neutral_to(how),  # of equals, the first wins
    )


def _softmax_rule(
    shown: Example, across: Callable[..., Array], reductions: int, call: object = None
) -> Rule:
    """`across(total, greatest, *operands)` is the op, given reductions that span the devices."""

    def derive(op: Op) -> Signature:
        dims = range(op.results[0].ndim)
        linear = [[1]] if len(op.operands) > 1 else []
        return signature(
            op, [dims] * len(op.operands), [dims], {op.params["axis"]: EXCHANGE}, linear=linear
        )

    def local(site: Site, *operands: Array) -> Array:
        dim, dtype = site.op.params["axis"], site.op.results[0].dtype
        if not (axes := site.axes(dim)):
            return site.bind(*operands)[0]
        return across(
            lambda x: device.all_reduce(x.sum(dim, keepdims=True), axes),
            lambda x: device.all_reduce(x.max(dim, keepdims=True), axes, "max"),
            *(x.astype(widened(dtype)) for x in operands),
        ).astype(dtype)

    def exchange(site: Site) -> list[Transfer]:
        dim, shape = site.op.params["axis"], site.result_shape()
        if not site.axes(dim):
            return []
        size = math.prod(shape) // shape[dim] * max(site.op.results[0].itemsize, 4)
        return [site.sends("all-reduce", dim, size)] * reductions

    return builtin(
        shown,
        derive,
        local=local,
        exchange=exchange,
        call=call,
        padding=Padding(),
        avoids_spare=neutral_to("max" if reductions > 1 else "sum"),
    )


def _log_softmax(total: Callable[..., Array], greatest: Callable[..., Array], x: Array) -> Array:
    shifted = x - greatest(x)
    return shifted - lax.log(total(lax.exp(shifted)))


_DERIVATIVE = example("4 8, 4 8 -> 4 8", axis=1)

RULES = {
    "reduce_sum": builtin(
        _OVER_ROWS,
        lambda op: _reduction(op, op.params["axes"], SUM),
        rewrite=reduce_unflattened,
        bounds=summed,
        sums=lambda op: op.params["axes"],
        routing=lambda op: Sum(op.params["axes"]),
        padding=Padding(),
    ),
    "reduce_max": _extreme("max"),
    "reduce_min": _extreme("min"),
    "reduce_or": _gathering("max"),
    "reduce_and": _gathering("min"),
    "reduce_xor": _gathering(),
    "reduce_prod": _gathering(),
    # JAX does not require the initial value of a user's own reduction to be neutral.
    "reduce": builtin(
        example("4 8, () -> 4", dimensions=(1,)),
        lambda op: _reduction(op, op.params["dimensions"], None),
    ),
    "argmax": _arg_extreme("max", jnp.max),
    "argmin": _arg_extreme("min", jnp.min),
    "log_softmax": _softmax_rule(example("4 8 -> 4 8", axis=1), _log_softmax, 2, ops.log_softmax),
    "log_softmax_grad": _softmax_rule(
        _DERIVATIVE,
        lambda total, _, y, g: g - lax.exp(y) * total(g),
        1,
        derivative_call(log_softmax_grad_p),
    ),
    "log_softmax_jvp": _softmax_rule(
        _DERIVATIVE,
        lambda total, _, y, t: t - total(lax.exp(y) * t),
        1,
        derivative_call(log_softmax_jvp_p),
    ),
}
