"""Running sums and extremes. Along a split axis: scan locally, then fold in a carried prefix."""

from __future__ import annotations

import math
import operator
from collections.abc import Callable, Sequence
from typing import Any

import jax.numpy as jnp
from jax import Array, lax

from autopar import ops
from autopar.exchange import device
from autopar.exchange.transfer import Transfer
from autopar.ir.program import Op, Value
from autopar.ops import cumulative
from autopar.ops.primitive import as_axis
from autopar.rules.intervals import running_sum
from autopar.rules.ordering import along, derivative_call, pick_rule
from autopar.rules.rewrites.fusion import reversed_dims
from autopar.spmd.examples import example
from autopar.spmd.rewriter import Rewriter
from autopar.spmd.rule import Padding, Rule, builtin
from autopar.spmd.signature import EXCHANGE, Signature, overflows_soon, signature
from autopar.spmd.site import Site

State = Sequence[Array]  # a running value, and for ap.ops its index too
Combine = Callable[[State, State], State]  # (earlier, later)


def _derive(op: Op, *, linear: bool) -> Signature:
    dims = along(op, op.params["axis"], "n")
    return signature(
        op,
        [dims] * len(op.operands),
        [dims] * len(op.results),
        {"n": EXCHANGE},
        linear=[[0]] if linear else [],
    )


def _rows(site: Site) -> int:
    shape = site.result_shape()
    return math.prod(shape) // max(shape[site.op.params["axis"]], 1)


def _distances(site: Site) -> list[int]:
    return [1 << level for level in range((site.ways("n") - 1).bit_length())]


def _carried_type(value: Value) -> Any:
    """A block's own running value lacks the prefix that may keep it in range."""
    return jnp.dtype(jnp.float32) if overflows_soon(value) else value.dtype


def _scan_exchange(site: Site) -> list[Transfer]:
    return [
        site.sends("collective-permute", "n", _rows(site) * _carried_type(result).itemsize)
        for _ in _distances(site)
        for result in site.op.results
    ]


def _scan_local(site: Site, x: Array, combine: Combine) -> State:
    axes, n, axis = site.axes("n"), site.ways("n"), site.op.params["axis"]
    if not axes:
        return site.bind(x)
    scanned: State = site.bind(x.astype(_carried_type(site.op.operands[0])))
    scanned = [scanned[0], *(index + site.operand_offset(axis) for index in scanned[1:])]
    reverse = site.op.params.get("reverse", False)
    order = range(n)[::-1] if reverse else range(n)
    earlier_devices = n - 1 - lax.axis_index(axes) if reverse else lax.axis_index(axes)

    def prepend(earlier: State, later: State, exists: Array) -> State:
        return [
            jnp.where(exists, a, b) for a, b in zip(combine(earlier, later), later, strict=True)
        ]

    # Doubling: after each round `total` spans twice as many devices, up to and including this one.
    total: State = [lax.index_in_dim(part, 0 if reverse else -1, axis) for part in scanned]
    prefix: State = ()
    for distance in _distances(site):
        pairs = list(zip(order, order[distance:], strict=False))
        received = [device.permute(part, axes, pairs) for part in total]
        total = prepend(received, total, earlier_devices >= distance)
        prefix = prepend(received, prefix, earlier_devices >= distance) if prefix else received
    running, *indices = prepend(prefix, scanned, earlier_devices > 0)
    return [running.astype(x.dtype), *indices]


def _scan_backwards(op: Op, rewriter: Rewriter) -> list[Value] | None:
    """Scanning a reversed array is scanning backwards. The reversal moves on, and may cancel."""
    flip, primitive = op.operands[0].producer, op.primitive
    dims = reversed_dims(flip, rewriter)
    if not (flip and primitive and "reverse" in op.params and op.params["axis"] in dims):
        return None
    params = op.params | {"reverse": not op.params["reverse"]}
    return rewriter.call(
        lambda x: lax.rev(primitive.bind(x, **params), dims), flip.operands, op.origin
    )


def _counting_back(scan: Callable[..., Array]) -> Callable[..., Array]:
    """For `infer`: lax's function, taking a negative axis too."""
    return lambda x, axis=0, **params: scan(x, as_axis(scan.__name__, axis, x.shape), **params)


def _scan_rule(
    combine: Combine, call: Callable[..., Any], *, linear: bool = False, results: str = "4 8"
) -> Rule:
    return builtin(
        example(f"4 8 -> {results}", axis=1),
        lambda op: _derive(op, linear=linear),
        local=lambda site, x: _scan_local(site, x, combine),
        exchange=_scan_exchange,
        call=call,
        rewrite=_scan_backwards,
        bounds=running_sum if linear else None,
        padding=Padding(masks="sum" if linear else None),
    )


def _plain(function: Callable[[Array, Array], Array]) -> Combine:
    return lambda earlier, later: [function(earlier[0], later[0])]


def _extreme(matches_or_beats: Callable[[Array, Array], Array]) -> Combine:
    """Serves lax's op and ap.ops', which share a name. Ties and NaNs go to the later one."""

    def combine(earlier: State, later: State) -> State:
        wins = matches_or_beats(later[0], earlier[0]) | (later[0] != later[0])
        return [jnp.where(wins, b, a) for a, b in zip(earlier, later, strict=True)]

    return combine


def _gradient_local(site: Site, g: Array, indices: Array) -> Array:
    """Indices never decrease, so all those that point before this block point at one element."""
    axes, axis = site.axes("n"), site.op.params["axis"]
    if not axes:
        return site.bind(g, indices)[0]
    offset = site.operand_offset(axis)
    owed = jnp.where(indices < offset, g, 0).sum(axis, keepdims=True)
    to = jnp.where(indices < offset, indices, -1).max(axis, keepdims=True)
    owed, to = (device.all_gather(part, axes, axis) for part in (owed, to))
    (dx,) = site.bind(
        jnp.concatenate([g, owed], axis), jnp.concatenate([indices, to], axis) - offset
    )
    return lax.slice_in_dim(dx, 0, g.shape[axis], axis=axis)


def _gradient_exchange(site: Site) -> list[Transfer]:
    operands = site.op.operands if site.axes("n") else []
    return [site.sends("all-gather", "n", _rows(site) * operand.itemsize) for operand in operands]


def _gradient_rule(primitive: Any) -> Rule:
    return builtin(
        example("4 8, 4 8 -> 4 8", axis=1),
        lambda op: _derive(op, linear=True),
        local=_gradient_local,
        pieces=Padding(),
        exchange=_gradient_exchange,
        call=derivative_call(primitive),
    )


RULES = {
    "cumsum": _scan_rule(_plain(operator.add), _counting_back(lax.cumsum), linear=True),
    "cumprod": _scan_rule(_plain(operator.mul), _counting_back(lax.cumprod)),
    "cumlogsumexp": _scan_rule(_plain(jnp.logaddexp), _counting_back(lax.cumlogsumexp)),
    "cummax": _scan_rule(_extreme(operator.ge), ops.cummax, results="4 8, 4 8"),
    "cummin": _scan_rule(_extreme(operator.le), ops.cummin, results="4 8, 4 8"),
    "cummax_grad": _gradient_rule(cumulative.cummax_grad_p),
    "cummin_grad": _gradient_rule(cumulative.cummin_grad_p),
    "cummax_jvp": pick_rule(derivative_call(cumulative.cummax_jvp_p)),
    "cummin_jvp": pick_rule(derivative_call(cumulative.cummin_jvp_p)),
}
