"""Gathers and scatters whose indices the program alone determines."""

from __future__ import annotations

import itertools
from collections.abc import Sequence

import jax.numpy as jnp
import numpy as np
from jax import Array, lax

from autopar.exchange.routing import Copy
from autopar.ir.program import Op, Value
from autopar.layouts.layout import Shape
from autopar.rules.access import Access, slices_of, window_of
from autopar.rules.boxes import Splice, as_shape, with_entry
from autopar.rules.rewrites.fusion import overwrite, spliced
from autopar.spmd.rewriter import Rewriter
from autopar.spmd.signature import is_number

# Of consecutive rows, for a gather to become copies. A permutation may have two for each device.
_MOST_RUNS = 8


def batch_aranges(op: Op, rewriter: Rewriter) -> list[Value] | None:
    """`x[arange(n), i]` reads row k for example k. As a batch dimension, that can be split."""
    access, (table, indices, *updates) = Access.of(op), op.operands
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
    batched = Access(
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
    new = op.copy([table, *fewer, *updates], [op.results[0].like()])
    numbers = batched.as_numbers_of(op)
    new.params = op.params | {"dimension_numbers": numbers, "indices_are_sorted": False}
    return rewriter.add(new)


def _components(indices: Value, rewriter: Rewriter) -> list[np.ndarray | None]:
    """Each component of the indices, where it is a constant."""
    if (whole := rewriter.constant(indices)) is not None:
        return list(np.moveaxis(whole, -1, 0))
    if (maker := indices.producer) and (splice := Splice.of(maker, rewriter)):
        parts = sorted(splice.parts, key=lambda part: part[1].target_start)
        columns = all(x.shape == c.size and c.size[:-1] == indices.shape[:-1] for x, c in parts)
        widths = [x.shape[-1] for x, _ in parts]
        if columns and len(maker.results) == 1 < len(parts) and sum(widths) == indices.shape[-1]:
            return [component for x, _ in parts for component in _components(x, rewriter)]
    return [None] * indices.shape[-1]


def static_gather(op: Op, rewriter: Rewriter) -> Sequence[Value] | None:
    """Rows at even steps are a slice, stripes a transpose, and a few runs of rows a splice."""
    if not (known := _known_rows(op, rewriter)):
        return batch_aranges(op, rewriter)
    (dim, rows), table = known, op.operands[0]
    if (step := _step(rows)) not in (None, 1):

        def strided(x: Array) -> Array:
            x = lax.slice_in_dim(x, rows.min(), rows.max() + 1, abs(step or 1), dim)
            return lax.rev(x, [dim]) if rows[0] > rows[1] else x

        return rewriter.call(strided, [table], op.origin)
    if grid := _transposed_grid(rows, table.shape[dim], rewriter):

        def transposed(x: Array) -> Array:
            cells = x.reshape(*x.shape[:dim], *grid, *x.shape[dim + 1 :])
            return cells.swapaxes(dim, dim + 1).reshape(x.shape)

        return rewriter.call(transposed, [table], op.origin)
    edges = [0, *(np.flatnonzero(np.diff(rows) != 1) + 1), len(rows)]
    most = 2 * rewriter.mesh.devices if _is_permutation(rows, table.shape[dim]) else 0
    if len(edges) > max(_MOST_RUNS, most) + 1:
        return batch_aranges(op, rewriter)
    zero = (0,) * table.ndim
    runs = (
        (
            with_entry(zero, dim, rows[a]),
            with_entry(zero, dim, a),
            with_entry(table.shape, dim, b - a),
        )
        for a, b in itertools.pairwise(edges)
    )
    return spliced(op, rewriter, [(table, Copy(0, 0, *run)) for run in runs])


def static_set(op: Op, rewriter: Rewriter) -> Sequence[Value] | None:
    table, _, updates = op.operands
    if op.params["update_jaxpr"] is not None or not rewriter.may_restate(op):
        return batch_aranges(op, rewriter)
    if (start := _known_box(op, rewriter)) is not None:
        (box,) = rewriter.call(lambda u: u.reshape(window_of(op)), [updates], op.origin)
        return overwrite(op, rewriter, table, box, start)
    if placed := _permuted(op, rewriter):
        return placed
    if widths := _known_spacing(op, rewriter):

        def interleave(x: Array, u: Array) -> Array:
            written = lax.pad(jnp.ones(u.shape, bool), False, widths)
            return lax.select(written, lax.pad(u, jnp.zeros((), u.dtype), widths), x)

        return rewriter.call(interleave, [table, updates], op.origin)
    return batch_aranges(op, rewriter)


def static_add(op: Op, rewriter: Rewriter) -> Sequence[Value] | None:
    """A pad can move the updates along a split dimension; a scatter's window cannot."""
    (table, _, updates), shape = op.operands, window_of(op)
    if is_number(table) and (placed := _permuted(op, rewriter)):
        return rewriter.call(jnp.add, [table, *placed], op.origin)
    start = _known_box(op, rewriter)
    if start is not None and any(1 < w < n for w, n in zip(shape, table.shape, strict=True)):
        widths = [(a, n - a - w, 0) for a, w, n in zip(start, shape, table.shape, strict=True)]
    else:
        widths, shape = _known_spacing(op, rewriter), updates.shape
    if not widths or not (is_number(table) and rewriter.may_restate(op)):
        return batch_aranges(op, rewriter)

    def add_padded(x: Array, u: Array) -> Array:
        return x + lax.pad(u.reshape(shape), jnp.zeros((), u.dtype), widths)

    return rewriter.call(add_padded, [table, updates], op.origin)


def _is_permutation(rows: np.ndarray, size: int) -> bool:
    return len(rows) == size == len(np.unique(rows))


def _transposed_grid(rows: np.ndarray, size: int, rewriter: Rewriter) -> tuple[int, int] | None:
    """The grid that the rows read by columns, if the mesh divides both its sides well."""
    width = int(rows[1])
    if len(rows) != size or width < 2 or size % width:
        return None
    grid = size // width, width
    is_even = not any(rewriter.divides_better(size, side) for side in grid)
    return grid if is_even and (rows == np.arange(size).reshape(grid).T.ravel()).all() else None


def _permuted(op: Op, rewriter: Rewriter) -> list[Value] | None:
    """A scatter's updates in their places, if a constant moves them in stripes or a few runs."""
    known = _known_rows(op, rewriter)
    if not (known and _is_permutation(known[1], op.operands[0].shape[known[0]])):
        return None
    has_few_runs = np.count_nonzero(np.diff(known[1]) != 1) < 2 * rewriter.mesh.devices
    if not (has_few_runs or _transposed_grid(known[1], len(known[1]), rewriter)):
        return None
    dim, inverse = known[0], np.argsort(known[1]).astype(np.int32)
    return rewriter.call(
        lambda u: jnp.take(u, inverse, dim, mode="clip"), op.operands[2:], op.origin
    )


def _known_box(op: Op, rewriter: Rewriter) -> Shape | None:
    """Where a scatter's one window starts, if that is a constant within bounds."""
    table, indices, updates = op.operands
    if indices.ndim > 1 or not updates.size or not table.ndim:
        return None
    if (index := rewriter.constant(indices)) is None:
        return None
    start = np.zeros(table.ndim, np.int64)
    start[list(Access.of(op).indexed_dims)] = index
    inside = (start >= 0).all() and (start + window_of(op) <= table.shape).all()
    return as_shape(start) if inside else None


def _known_rows(op: Op, rewriter: Rewriter) -> tuple[int, np.ndarray] | None:
    """The dimension and the rows of `x[:, rows]`, if they are constants within bounds."""
    access, (table, indices, *_) = Access.of(op), op.operands
    if indices.shape[1:] != (1,) or not table.size or not rewriter.may_restate(op):
        return None
    (dim,), count = access.indexed_dims, indices.shape[0]
    others = tuple(other for other in range(table.ndim) if other != dim)
    plain = access == (others, (dim,), (dim,), (), ())
    if not plain or count < 2 or slices_of(op).shape != with_entry(table.shape, dim, count):
        return None
    rows = rewriter.constant(indices)
    if rows is None or rows.min() < 0 or rows.max() >= table.shape[dim]:
        return None
    return dim, rows[:, 0].astype(np.int64)


def _step(rows: np.ndarray) -> int | None:
    steps = np.unique(np.diff(rows))
    return int(steps[0]) if len(steps) == 1 and steps[0] else None


def _known_spacing(op: Op, rewriter: Rewriter) -> list[tuple[int, int, int]]:
    """If a scatter writes rows at even, rising steps: the pad that spaces its updates so."""
    known, table = _known_rows(op, rewriter), op.operands[0]
    step = _step(known[1]) if known else None
    if known is None or step is None or step < 0:
        return []
    dim, rows = known
    spacing = (int(rows[0]), int(table.shape[dim] - 1 - rows[-1]), step - 1)
    return [spacing if other == dim else (0, 0, 0) for other in range(table.ndim)]
