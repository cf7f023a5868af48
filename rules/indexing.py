"""Gather and scatter. A table may be split along the very dimension that is indexed."""

from __future__ import annotations

from collections.abc import Callable, Hashable
from typing import Any

import jax.numpy as jnp
import numpy as np
from jax import Array, lax
from jax.lax import GatherScatterMode

from autopar.exchange import device
from autopar.exchange.bits import from_bits, to_bits
from autopar.exchange.transfer import Transfer
from autopar.ir.program import Op, Value
from autopar.layouts.mesh import Axes
from autopar.rules.access import Access, on_rows, slices_of, window_of
from autopar.rules.halos import NEARBY, is_fine_float
from autopar.rules.nearby import allows_nearby, find_nearby, nearby_halos, nearby_spans, with_nearby
from autopar.rules.rewrites.indices import batch_aranges, static_add, static_gather, static_set
from autopar.rules.spare import within_table
from autopar.spmd.examples import example
from autopar.spmd.intervals import Interval
from autopar.spmd.rule import Padding, Rewrite, Rule, builtin
from autopar.spmd.signature import PICK, Label, Signature, Split, can_be_summed
from autopar.spmd.site import Site

_UNORDERED = {"indices_are_sorted": False, "unique_indices": False}


def _dims(op: Op) -> tuple[list[Label], list[Label], list[Label]]:
    """For the table, the indices and the slices: `i` picks, `w` is copied whole, `t` is indexed."""
    access, (table, indices), window = Access.of(op), op.operands[:2], window_of(op)
    picks: list[Label] = [f"i{dim}" for dim in range(indices.ndim - 1)]
    batch = dict(zip(access.table_batch_dims, access.index_batch_dims, strict=True))

    def table_label(dim: int) -> Label:
        if dim in batch:
            return picks[batch[dim]]
        if window[dim] == table.shape[dim]:
            return f"w{dim}"
        return f"t{dim}" if window[dim] and dim in access.indexed_dims else None

    named = [table_label(dim) for dim in range(table.ndim)]
    windows = (f"w{d}" if named[d] == f"w{d}" else None for d in access.windowed_dims(table.ndim))
    remaining = iter(picks)
    slices = [
        next(windows if dim in access.window_dims else remaining)
        for dim in range(slices_of(op).ndim)
    ]
    return named, [*picks, None], slices


def _table_axes(site: Site) -> Axes:
    return tuple(axis for dim in Access.of(site.op).indexed_dims for axis in site.axes(f"t{dim}"))


def _local_access(site: Site, indices: Array, *, clip: bool) -> tuple[Access, Array, Array]:
    """How to reach into this device's block, at which indices, and which are in the whole table.

    The op's own out-of-bounds mode applies first, to the global index. What lies in another
    device's block is then out of bounds here.
    """
    access, window = Access.of(site.op), window_of(site.op)
    dims = access.indexed_dims
    last = np.subtract(site.op.operands[0].shape, window)[list(dims)].astype(np.int32)
    if indices.dtype.itemsize >= 4:  # saturate, so that narrowing cannot wrap into range
        lowest = -1 if jnp.issubdtype(indices.dtype, jnp.signedinteger) else 0
        indices = jnp.clip(indices, lowest, np.iinfo(np.int32).max)
    indices = jnp.clip(indices.astype(jnp.int32), 0, last) if clip else indices.astype(jnp.int32)
    valid = ((indices >= 0) & (indices <= last)).all(-1)
    origins = {dim: span.origin for dim, span in nearby_spans(site).items()}
    offsets = [
        site.operand_offset(dim) + origins.get(dim, 0)
        if site.axes(f"t{dim}") or dim in origins
        else 0
        for dim in dims
    ]
    indices -= jnp.stack([jnp.int32(offset) for offset in offsets])
    indices = jnp.where(valid[..., None], indices, -max(window))
    for dim in dims:
        if site.axes(f"t{dim}") and window[dim] > 1:
            access, indices = _one_index_a_row(access, indices, dim, window)
    return access, indices, valid


def _one_index_a_row(
    access: Access, indices: Array, dim: int, window: tuple[int, ...]
) -> tuple[Access, Array]:
    """A window can straddle two blocks, so each of its rows along `dim` gets its own index."""
    in_slices = access.window_dims[access.windowed_dims(len(window)).index(dim)]
    at = sum(other not in access.window_dims for other in range(in_slices))
    steps = np.outer(np.arange(window[dim]), np.equal(access.indexed_dims, dim)).astype(np.int32)
    steps = np.expand_dims(steps, tuple(range(1, indices.ndim - at)))
    finer = access._replace(
        window_dims=tuple(other for other in access.window_dims if other != in_slices),
        dropped_dims=tuple(sorted((*access.dropped_dims, dim))),
        index_batch_dims=tuple(other + (other >= at) for other in access.index_batch_dims),
    )
    return finer, jnp.expand_dims(indices, at) + steps


def _reaching(op: Op, access: Access, mode: GatherScatterMode) -> dict[str, Any]:
    return {"dimension_numbers": access.as_numbers_of(op), "mode": mode, **_UNORDERED}


def _over_slices(flags: Array, access: Access, slices: Array) -> Array:
    """One flag for each index, spread over the slice that it picks."""
    picks = [dim for dim in range(slices.ndim) if dim not in access.window_dims]
    return lax.broadcast_in_dim(flags, slices.shape, picks)


def _fills(op: Op) -> bool:
    """Whether an index out of bounds gives any bits but zeros."""
    dropping, fill = op.params["mode"] == GatherScatterMode.FILL_OR_DROP, op.params["fill_value"]
    return bool(dropping and (fill is None or any(np.asarray(fill).tobytes())))


def _gather(op: Op) -> Signature:
    table, indices, slices = _dims(op)
    indexed: list[Hashable] = [f"t{dim}" for dim in range(len(table))]
    if not can_be_summed(op.operands[0]):
        table = [None if name in indexed else name for name in table]
    linear = [] if _fills(op) else [[0]]
    return with_nearby(op, (table, indices, slices), dict.fromkeys(indexed, PICK), linear)


def _gather_local(site: Site, table: Array, indices: Array) -> list[Array]:
    op, axes, halos = site.op, _table_axes(site), nearby_halos(site)
    if halos.block != table.shape:  # as bits, since XLA may select narrow floats as wider ones
        table = from_bits(halos.fetch(to_bits(table)), table.dtype)
    sizes = tuple(map(min, op.params["slice_sizes"], table.shape))
    clip = op.params["mode"] != GatherScatterMode.FILL_OR_DROP
    if not (axes or nearby_spans(site)):
        if clip and 0 < indices.size == indices.shape[-1]:  # to XLA a dynamic slice: see there
            _, indices, _ = _local_access(site, indices, clip=True)
        return site.bind(table, indices, slice_sizes=sizes)
    access, indices, valid = _local_access(site, indices, clip=clip)
    sizes = tuple(1 if dim in access.dropped_dims else size for dim, size in enumerate(sizes))
    (rows,) = site.bind(
        table, indices, slice_sizes=sizes, **_reaching(op, access, GatherScatterMode.CLIP)
    )
    last = np.subtract(table.shape, sizes)[list(access.indexed_dims)].astype(np.int32)
    mine = ((indices >= 0) & (indices <= last)).all(-1)
    rows = device.keep_where(_over_slices(mine, access, rows), rows)
    if not _fills(op):
        return [rows]
    filled = _over_slices(~valid & (device.is_first(axes) if axes else True), Access.of(op), rows)
    return [lax.select(filled, lax.full_like(rows, op.params["fill_value"]), rows)]


def _scatter(op: Op, combine: Split | None) -> Signature:
    """With `combine`, devices may each apply some of the updates, leaving a partial result."""
    table, indices, updates = _dims(op)
    shared: list[Hashable] = [f"i{d}" for d in range(len(indices) - 1) if f"i{d}" not in table]
    additive = combine is not None and combine.reduction == "sum"
    ordered = not jnp.issubdtype(op.operands[0].dtype, jnp.complexfloating)
    splits = dict.fromkeys(shared, combine) if combine and (additive or ordered) else {}
    if not splits:
        indices, updates = ([None if n in shared else n for n in d] for d in (indices, updates))
    linear = [[0, 2]] if additive else []
    return with_nearby(op, (table, indices, updates), splits, linear)


def _scatter_local(site: Site, table: Array, indices: Array, updates: Array) -> list[Array]:
    if not (_table_axes(site) or nearby_spans(site)):
        return site.bind(table, indices, updates)
    clip, halos = site.op.params["mode"] == GatherScatterMode.CLIP, nearby_halos(site)
    access, indices, _ = _local_access(site, indices, clip=clip)
    reaching = _reaching(site.op, access, GatherScatterMode.FILL_OR_DROP)
    if halos.block == table.shape and table.size and 0 < indices.size == indices.shape[-1]:

        def update(window: Array) -> Array:
            return site.bind(window, jnp.zeros_like(indices), updates, **reaching)[0]

        return [_in_one_window(table, access, window_of(site.op), indices.ravel(), update)]
    if halos.block == table.shape:
        return site.bind(table, indices, updates, **reaching)
    (added,) = site.bind(jnp.zeros(halos.block, table.dtype), indices, updates, **reaching)
    return [table + halos.send_back(added)]


def _in_one_window(
    table: Array,
    access: Access,
    window: tuple[int, ...],
    index: Array,
    update: Callable[[Array], Array],
) -> Array:
    """XLA makes a dynamic slice of a scatter with one index, and gets it wrong if that is out of
    range: see `dynamic_slicing`. So the slice is written out here, within range."""
    at, sizes, inside = [jnp.int32(0)] * table.ndim, list(table.shape), jnp.bool_(True)
    for dim, start in zip(access.indexed_dims, index.astype(jnp.int32), strict=True):
        sizes[dim] = min(window[dim], table.shape[dim])
        at[dim] = jnp.clip(start, 0, table.shape[dim] - sizes[dim])
        inside &= at[dim] == start
    old = lax.dynamic_slice(table, at, sizes)
    return lax.dynamic_update_slice(table, lax.select(inside, update(old), old), at)


def _gathered_bounds(
    op: Op, table: Interval | None, indices: Interval | None
) -> list[Interval | None]:
    """Those of the table's elements, unless an index may be out of range and give a fill value."""
    if table is None or indices is None:
        return [None]
    last = np.subtract(op.operands[0].shape, window_of(op))[list(Access.of(op).indexed_dims)]
    inside = (indices.low >= 0).all() and (indices.high <= last).all()
    return [table.overall() if inside or op.params["mode"] == GatherScatterMode.CLIP else None]


def _counted_bounds(op: Op, *operands: Interval | None) -> list[Interval | None]:
    """Of integers that are added into a vector at known places, as `jnp.repeat` does."""
    (table, indices, updates), (y,) = operands, op.results
    is_plain = y.ndim == 1 and Access.of(op) == ((), (0,), (0,), (), ()) and y.dtype.kind in "iu"
    if not (is_plain and table and indices and updates) or (indices.low != indices.high).any():
        return [None]
    at = np.broadcast_to(indices.low, op.operands[1].shape).ravel().astype(np.int64)
    if y.itemsize > 4 or len(at) > 2**20 or at.min() < 0 or at.max() >= y.size:
        return [None]  # the sums might not be exact, or the op's mode would matter
    terms = (np.broadcast_to(end, op.operands[2].shape).ravel() for end in updates)
    return [
        Interval(*(end + np.bincount(at, x, y.size) for end, x in zip(table, terms, strict=True)))
    ]


def _near_home(has_halos: Callable[[Value], bool]) -> dict[str, Any]:
    """The traits for indices that stay near home. `has_halos` says if a table's rows can travel."""

    def localize(op: Op, bounds_of: Callable[[Value], Interval | None], devices: int) -> Any:
        return find_nearby(op, bounds_of, devices, halos=has_halos(op.operands[0]))

    def exchange(site: Site) -> list[Transfer]:
        return nearby_halos(site).transfers() if NEARBY in site.op.params else []

    return {"localize": localize, "allows": allows_nearby, "exchange": exchange}


def _padded_params(op: Op) -> dict[str, Any]:
    return _UNORDERED | ({"slice_sizes": window_of(op)} if "slice_sizes" in op.params else {})


_ROWS = Access((2,), (1,), (1,), (0,), (0,))  # of a batch of tables
_PADDING = Padding(_padded_params, lambda op, factor: not str(factor).startswith("t"))


def _scatter_rule(
    combine: Split | None = None, rewrite: Rewrite = batch_aranges, **traits: Any
) -> Rule:
    addends = combine.addends if combine else ()
    return builtin(
        example(
            "2 8 4, 2 6 1, 2 6 4 -> 2 8 4", dimension_numbers=lax.ScatterDimensionNumbers(*_ROWS)
        ),
        lambda op: _scatter(op, combine),
        local=_scatter_local,
        rewrite=rewrite,
        padding=_PADDING,
        avoids_spare=within_table,
        addends=addends,
        **_near_home(lambda table: bool(addends) and is_fine_float(table)),
        **traits,
    )


_ADDING = Split("sum", addends=(0,))

RULES = {
    "gather": builtin(
        example(
            "2 8 4, 2 6 1 -> 2 6 4",
            dimension_numbers=lax.GatherDimensionNumbers(*_ROWS),
            slice_sizes=(1, 1, 4),
            mode=GatherScatterMode.CLIP,
            fill_value=None,
        ),
        _gather,
        local=_gather_local,
        rewrite=static_gather,
        routing=on_rows("get"),
        moves_data=True,
        padding=_PADDING,
        avoids_spare=within_table,
        bounds=_gathered_bounds,
        **_near_home(lambda table: True),
    ),
    "scatter": _scatter_rule(rewrite=static_set, routing=on_rows("set"), overwrites=True),
    "scatter-mul": _scatter_rule(),
    "scatter-add": _scatter_rule(
        _ADDING, static_add, bounds=_counted_bounds, routing=on_rows("add")
    ),
    "scatter-sub": _scatter_rule(_ADDING),
    "scatter-max": _scatter_rule(Split("max")),
    "scatter-min": _scatter_rule(Split("min")),
}
