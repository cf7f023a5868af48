"""The ops that take rows, sorted by expert, to the devices of their experts and back.

At home the rows lie in blocks, and the blocks in `[groups, shares, pieces]`. Those that differ only
in their share exchange rows, and a table `[groups, shares, pieces, experts + 1]` says how many each
has for each expert and for none. Away, the rows are `[shares, groups * pieces, room]`: each share's
are in front, by expert, and there is room for all rows of the exchange, so none is ever dropped.
"""

from __future__ import annotations

import functools
import math
from collections.abc import Hashable, Sequence

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array, lax

from autopar.exchange.ragged import Slices, in_rounds, ragged_all_to_all
from autopar.exchange.transfer import Transfer
from autopar.ir.program import Op, Value
from autopar.ops.primitive import uninitialised
from autopar.spmd.examples import example
from autopar.spmd.routing import COLLECT, DISPATCH, ON_OWNED_ROWS
from autopar.spmd.rule import Padding, Rule, builtin
from autopar.spmd.signature import EXCHANGE, Label, Signature, signature
from autopar.spmd.site import Site

_HEADROOM = 1.25  # over even routing, for which one pass over a share's rows suffices


def _derive(op: Op, is_outward: bool) -> Signature:
    (x, table), (y,) = op.operands, op.results
    rest = range((x if is_outward else y).ndim - 2)
    home: list[Label] = [["group", "share", "piece"], None, *rest]
    away: list[Label] = ["share", ["group", "piece"], None, *rest]
    given, made = (home, away) if is_outward else (away, home)
    sizes = dict[Hashable, int](zip(("group", "share", "piece"), table.shape, strict=False))
    operands: list[list[Label]] = [given, ["group", None, "piece", None]]
    return signature(op, operands, [made], {"share": EXCHANGE}, sizes=sizes)


def _allows(site: Site) -> bool:
    """A device has one share or all, and the blocks that a PartitionSpec would give it."""
    groups, shares, _, _ = site.op.operands[1].shape
    has_one_group, has_one_share = site.ways("group") == groups, site.ways("share") == shares
    in_order = has_one_group or not (site.axes("share") or site.axes("piece"))
    return in_order and (has_one_share or not (site.axes("share") or site.axes("piece")))


def _slices(table: Array, rows: int) -> Slices:
    """Of a device's blocks, one after another. Rows that have no expert go to the last share."""
    shares = table.shape[1]
    table = table.swapaxes(0, 1).reshape(shares, -1, table.shape[-1])
    blocks = lax.iota(np.int32, table.shape[1])[:, None, None]
    is_last = lax.iota(np.int32, shares) == shares - 1
    dealt = table[..., :-1].reshape(*table.shape[:2], shares, -1)
    sizes = jnp.concatenate([dealt, (table[..., -1:] * is_last)[..., None]], -1)

    def starts(order: Sequence[int]) -> Array:
        """If the last two of these dimensions of `[senders, blocks, receivers, runs]` are laid end
        to end."""
        own = sizes.transpose(order)
        flat = own.reshape(*own.shape[:2], -1)
        return (lax.cumsum(flat, 2) - flat).reshape(own.shape).transpose(np.argsort(order))

    sources = starts((0, 1, 2, 3)) + blocks * rows
    targets = starts((2, 1, 3, 0)) + blocks * rows * shares
    return Slices(
        *(x.swapaxes(1, 2).reshape(shares, shares, -1) for x in (sizes, sources, targets))
    )


def _exchange(site: Site, x: Array, table: Array, is_outward: bool) -> Array:
    shape, (groups, shares, pieces, _) = site.result_shape(), table.shape
    _, rows, *rest = x.shape if is_outward else shape
    slices, here = _slices(table, rows), shares // site.ways("share")
    if is_outward:
        x = x.reshape(groups, here, pieces * rows, *rest).swapaxes(0, 1)
    else:
        slices = slices.reversed()
    x = x.reshape(here, -1, *rest)
    into = uninitialised((math.prod(shape[: len(shape) - len(rest)]) // here, *rest), x.dtype)
    if axes := site.axes("share"):
        return ragged_all_to_all(x[0], into, slices, axes).reshape(shape)
    name = object()
    moved = jax.vmap(lambda own: in_rounds(name, own, into, slices), axis_name=name)(x)
    if not is_outward:
        moved = moved.reshape(shares, groups, -1, *rest).swapaxes(0, 1)
    return moved.reshape(shape)


def _sent(site: Site, is_outward: bool) -> list[Transfer]:
    """For even routing, with at least a row for each device."""
    blocks, rows, *rest = site.operand_shape() if is_outward else site.result_shape()
    size = max(blocks * rows, site.ways("share")) * math.prod(rest) * site.op.operands[0].itemsize
    return [site.sends("all-to-all", "share", size)] if site.axes("share") else []


def _exchange_rule(shapes: str, is_outward: bool) -> Rule:
    def in_use(op: Op) -> list[float]:
        share = 1 / op.operands[1].shape[1]
        return [1, 1, share] if is_outward else [share, 1, 1]

    return builtin(
        example(shapes),
        functools.partial(_derive, is_outward=is_outward),
        local=functools.partial(_exchange, is_outward=is_outward),
        exchange=functools.partial(_sent, is_outward=is_outward),
        allows=_allows,
        in_use=in_use,
        allocates=True,
        pieces=Padding(),
    )


def _derive_on_owned(op: Op) -> Signature:
    def labels(x: Value) -> list[Label]:
        return [None if dim == 2 or size == 1 else dim for dim, size in enumerate(x.shape)]

    return signature(op, map(labels, op.operands), map(labels, op.results))


def _on_owned_rows(site: Site, owned: Array, *operands: Array) -> list[Array]:
    """A pointwise function, of only as many rows as the fullest block owns."""
    room = site.result_shape()[2]
    rows = min(math.ceil(_HEADROOM * room / site.op.results[0].shape[0]), room)

    def one_pass(number: Array, results: list[Array]) -> list[Array]:
        first = number * rows  # which a slice and an update clamp alike
        parts = (
            lax.dynamic_slice_in_dim(x, first, rows, 2) if x.shape[2:3] == (room,) else x
            for x in operands
        )
        pairs = zip(results, site.op.params["function"](*parts), strict=True)
        return [lax.dynamic_update_slice_in_dim(y, part, first, 2) for y, part in pairs]

    empty = [uninitialised(site.result_shape(at), y.dtype) for at, y in enumerate(site.op.results)]
    with jax.named_scope(ON_OWNED_ROWS):
        made: list[Array] = lax.fori_loop(np.int32(0), -(-owned.max() // rows), one_pass, empty)
    return made


RULES = {
    DISPATCH: _exchange_rule("8 4 6, 2 2 2 5 -> 2 4 8 6", is_outward=True),
    COLLECT: _exchange_rule("2 4 8 6, 2 2 2 5 -> 8 4 6", is_outward=False),
    ON_OWNED_ROWS: builtin(
        example("2 4, 2 4 8 6 -> 2 4 8 6"),
        _derive_on_owned,
        local=_on_owned_rows,
        allocates=True,
        in_use=lambda op: [
            _HEADROOM / op.results[0].shape[0] if x.ndim > 2 else 1
            for x in op.operands + op.results
        ],
    ),
}
