"""Gather and scatter. A table may be split along the very dimension that is indexed."""

from __future__ import annotations

from collections.abc import Hashable, Sequence
from typing import NamedTuple

import jax.numpy as jnp
import numpy as np
from jax import Array, lax
from jax.lax import GatherScatterMode

from autopar.exchange import device
from autopar.layouts.layout import Shape
from autopar.program.ir import Op, Value
from autopar.rules.splicing import overwrite
from autopar.spmd.rewriter import Rewriter
from autopar.spmd.rule import Rule, builtin
from autopar.spmd.signature import SUM, Label, Signature, Split, is_number, signature
from autopar.spmd.site import Site


class Access(NamedTuple):
    """The dimension numbers of a gather or a scatter, which mirror each other field for field.

    "Slices" are the gather's result or the scatter's updates.
    """

    window_dims: Shape  # of the slices
    dropped_dims: Shape  # of the table: indexed one element at a time, and absent from a slice
    indexed_dims: Shape  # of the table, one for each component of an index
    table_batch_dims: Shape
    index_batch_dims: Shape


def _access(op: Op) -> Access:
    return Access(*map(tuple, op.params["dimension_numbers"]))


def _slices(op: Op) -> Value:
    return op.operands[2] if len(op.operands) > 2 else op.results[0]


def _windowed_dims(op: Op) -> list[int]:
    """The table's dimensions that `window_dims` stand for."""
    access = _access(op)
    absent = access.dropped_dims + access.table_batch_dims
    return [dim for dim in range(op.operands[0].ndim) if dim not in absent]


def _window(op: Op) -> Shape:
    sizes = (_slices(op).shape[dim] for dim in _access(op).window_dims)
    window = dict(zip(_windowed_dims(op), sizes, strict=True))
    return tuple(window.get(dim, 1) for dim in range(op.operands[0].ndim))


def _dims(op: Op) -> tuple[list[Label], list[Label], list[Label]]:
    """For the table, the indices and the slices: `i` picks, `w` is copied whole, `t` is indexed."""
    access, (table, indices), window = _access(op), op.operands[:2], _window(op)
    picks: list[Label] = [f"i{dim}" for dim in range(indices.ndim - 1)]
    batch = dict(zip(access.table_batch_dims, access.index_batch_dims, strict=True))
    named: list[Label] = []
    for dim, size in enumerate(table.shape):
        if dim in batch:
            named.append(picks[batch[dim]])
        elif window[dim] == size:
            named.append(f"w{dim}")
        else:
            named.append(f"t{dim}" if window[dim] == 1 and dim in access.indexed_dims else None)
    windows = (name if (name := named[dim]) == f"w{dim}" else None for dim in _windowed_dims(op))
    remaining = iter(picks)
    slices = [
        next(windows if d in access.window_dims else remaining) for d in range(_slices(op).ndim)
    ]
    return named, [*picks, None], slices


def _table_axes(site: Site) -> tuple[str, ...]:
    return tuple(axis for dim in _access(site.op).indexed_dims for axis in site.axes(f"t{dim}"))


def _local_indices(site: Site, indices: Array, *, clip: bool) -> tuple[Array, Array]:
    """Indices into this device's block, and which are within the whole table.

    The op's own out-of-bounds mode applies first, to the global index.
    """
    dims = _access(site.op).indexed_dims
    last = np.subtract(site.op.operands[0].shape, _window(site.op))[list(dims)].astype(np.int32)
    if indices.dtype.itemsize >= 4:  # saturate, so that narrowing cannot wrap into range
        lowest = -1 if jnp.issubdtype(indices.dtype, jnp.signedinteger) else 0
        indices = jnp.clip(indices, lowest, np.iinfo(np.int32).max)
    indices = indices.astype(jnp.int32)
    if clip:
        indices = jnp.clip(indices, 0, last)
    valid = ((indices >= 0) & (indices <= last)).all(-1)
    offsets = [site.operand_offset(dim) if site.axes(f"t{dim}") else 0 for dim in dims]
    return indices - jnp.stack([jnp.int32(offset) for offset in offsets]), valid


_DROPPING = {
    "mode": GatherScatterMode.FILL_OR_DROP,
    "indices_are_sorted": False,
    "unique_indices": False,
}


def _fills(op: Op) -> bool:
    return op.params["mode"] == GatherScatterMode.FILL_OR_DROP and op.params["fill_value"] != 0


def _gather(op: Op) -> Signature:
    table, indices, slices = _dims(op)
    indexed: list[Hashable] = [f"t{dim}" for dim in range(len(table))]
    if not (is_number(op.operands[0]) or op.operands[0].dtype == bool):
        table = [None if name in indexed else name for name in table]
    linear = [] if _fills(op) else [[0]]
    return signature(op, [table, indices], [slices], dict.fromkeys(indexed, SUM), linear=linear)


def _gather_local(site: Site, table: Array, indices: Array) -> list[Array]:
    params = site.op.params
    sizes = tuple(map(min, params["slice_sizes"], table.shape))
    if not (axes := _table_axes(site)):
        return site.bind(table, indices, slice_sizes=sizes)
    clip = params["mode"] != GatherScatterMode.FILL_OR_DROP
    indices, valid = _local_indices(site, indices, clip=clip)
    (rows,) = site.bind(table, indices, slice_sizes=sizes, fill_value=0, **_DROPPING)
    if not _fills(site.op):
        return [rows]
    picks = [dim for dim in range(rows.ndim) if dim not in _access(site.op).window_dims]
    filled = lax.broadcast_in_dim(~valid & device.is_first(axes), rows.shape, picks)
    return [lax.select(filled, lax.full_like(rows, params["fill_value"]), rows)]


def _scatter_rule(notation: str, combine: Split | None = None, **behaviour: object) -> Rule:
    """With `combine`, devices may each apply some of the updates, leaving a partial result."""

    def derive(op: Op) -> Signature:
        table, indices, updates = _dims(op)
        shared: list[Hashable] = [f"i{d}" for d in range(len(indices) - 1) if f"i{d}" not in table]
        additive = combine is not None and combine.reduction == "sum"
        if combine and (additive or op.operands[0].dtype.kind != "c"):
            splits = dict.fromkeys(shared, combine)
        else:
            splits = {}
            indices, updates = ([None if n in shared else n for n in d] for d in (indices, updates))
        linear = [[0, 2]] if additive else []
        return signature(op, [table, indices, updates], [table], splits, linear=linear)

    def local(site: Site, table: Array, indices: Array, updates: Array) -> list[Array]:
        if not _table_axes(site):
            return site.bind(table, indices, updates)
        clip = site.op.params["mode"] == GatherScatterMode.CLIP
        return site.bind(table, _local_indices(site, indices, clip=clip)[0], updates, **_DROPPING)

    return builtin(notation, derive, local=local, **{"rewrite": _batch_aranges, **behaviour})


def _components(indices: Value, rewriter: Rewriter) -> list[np.ndarray | None]:
    """Each component of the indices, where it is a constant."""
    if (whole := rewriter.constant(indices)) is not None:
        return list(np.moveaxis(whole, -1, 0))
    maker = indices.producer
    if maker and maker.name == "concatenate" and maker.params["dimension"] == indices.ndim - 1:
        return [component for part in maker.operands for component in _components(part, rewriter)]
    return [None] * indices.shape[-1]


def _batch_aranges(op: Op, rewriter: Rewriter) -> list[Value] | None:
    """`x[arange(n), i]` reads row k for example k. As a batch dimension, that can be split."""
    access, (table, indices, *updates) = _access(op), op.operands
    batch = dict(zip(access.table_batch_dims, access.index_batch_dims, strict=True))
    counters = np.indices(indices.shape[:-1], sparse=True)
    kept = []
    for position, component in enumerate(_components(indices, rewriter)):
        dim = access.indexed_dims[position]
        matches = (
            along
            for along, counter in enumerate(counters)
            if component is not None
            and dim in access.dropped_dims
            and along not in batch.values()
            and counter.size == table.shape[dim] > 1
            and (component == counter).all()
        )
        if (along := next(matches, None)) is None:
            kept.append(position)
        else:
            batch[dim] = along
    if len(kept) == indices.shape[-1]:
        return None
    numbers = type(op.params["dimension_numbers"])(
        access.window_dims,
        tuple(dim for dim in access.dropped_dims if dim not in batch),
        tuple(access.indexed_dims[position] for position in kept),
        tuple(sorted(batch)),
        tuple(batch[dim] for dim in sorted(batch)),
    )

    def pick(all_components: Array) -> Array:
        columns = [lax.slice_in_dim(all_components, i, i + 1, axis=-1) for i in kept]
        return jnp.concatenate(columns, -1) if kept else all_components[..., :0]

    fewer = rewriter.call(pick, [indices], op.origin)
    params = op.params | {"dimension_numbers": numbers, "indices_are_sorted": False}
    results = [op.results[0].like()]
    return rewriter.add(
        Op(op.name, [table, *fewer, *updates], results, params, op.origin, op.primitive)
    )


def _known_box(op: Op, rewriter: Rewriter) -> Shape | None:
    """Where a scatter's one window starts, if that is a constant within bounds."""
    table, indices, updates = op.operands
    index = (
        rewriter.constant(indices) if indices.ndim == 1 and updates.size and table.ndim else None
    )
    if index is None:
        return None
    start = np.zeros(table.ndim, np.int64)
    start[list(_access(op).indexed_dims)] = index
    inside = (start >= 0).all() and (start + _window(op) <= table.shape).all()
    return tuple(map(int, start)) if inside else None


def _static_set(op: Op, rewriter: Rewriter) -> Sequence[Value] | None:
    start = _known_box(op, rewriter) if op.params["update_jaxpr"] is None else None
    if start is None or not rewriter.has_rule("splice"):
        return _batch_aranges(op, rewriter)
    (box,) = rewriter.call(lambda u: u.reshape(_window(op)), op.operands[2:], op.origin)
    return overwrite(op, rewriter, op.operands[0], box, start)


def _static_add(op: Op, rewriter: Rewriter) -> Sequence[Value] | None:
    """A pad can move the updates along a split dimension; a scatter's window cannot."""
    (table, _, updates), window = op.operands, _window(op)
    start = _known_box(op, rewriter) if is_number(table) else None
    if start is None or not any(1 < w < n for w, n in zip(window, table.shape, strict=True)):
        return _batch_aranges(op, rewriter)
    widths = [(a, n - a - w) for a, w, n in zip(start, window, table.shape, strict=True)]
    return rewriter.call(
        lambda x, u: x + jnp.pad(u.reshape(window), widths), [table, updates], op.origin
    )


_ADDING = Split("sum", addends=(0,))
_FORM = "b t w, b i _, b i w -> b t w"
_ORDERED = "b t w, b _ _, b _ w -> b t w"

RULES = {
    "gather": builtin(
        "b t w, b i _ -> b i w  [t: sum, linear in 0]",
        _gather,
        local=_gather_local,
        rewrite=_batch_aranges,
    ),
    "scatter": _scatter_rule(_ORDERED, rewrite=_static_set),
    "scatter-mul": _scatter_rule(_ORDERED),
    "scatter-add": _scatter_rule(
        f"{_FORM}  [i: sum, linear in 0 + 2]", _ADDING, rewrite=_static_add
    ),
    "scatter-sub": _scatter_rule(f"{_FORM}  [i: sum, linear in 0 + 2]", _ADDING),
    "scatter-max": _scatter_rule(f"{_FORM}  [i: max]", Split("max")),
    "scatter-min": _scatter_rule(f"{_FORM}  [i: min]", Split("min")),
}
