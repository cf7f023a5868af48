"""Widens a device's block by the rows around it, and adds such rows back to their owners.

The rows may be those of a pad that was never made: an array of n + 2 rows seldom splits evenly, so
each device fetches its part straight from the rows that the pad would have copied.
"""

from __future__ import annotations

from collections.abc import Mapping, Sequence
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
from jax import Array, lax

from autopar.exchange.delivery import deliver
from autopar.exchange.routing import Copy, Route, Span, Tiling, plan_route
from autopar.exchange.transfer import Transfer
from autopar.ir.program import Value
from autopar.layouts.layout import Shape
from autopar.rules.boxes import all_of, with_entry
from autopar.spmd.site import Site

PADS, NEARBY = "_pads", "_nearby"  # parameters that passes add to an op
OWN, RESULT = -1, -1  # as a RowRun's source: the padded array itself; as a Pad's array: the result


class RowRun(NamedTuple):
    """Rows of a pad from `at` on, which copy a source's rows from `start` on."""

    source: int  # another operand, whole along the pad's dimension or 0-D, or OWN
    start: int
    step: int  # 1, -1 or 0
    at: int
    rows: int


class Pad(NamedTuple):
    """Along one dimension, an operand stands for a longer array. Or the result is a longer array
    under the transpose of this pad, as a gradient is; then rows in no run are dropped."""

    array: int
    dim: int
    size: int
    runs: tuple[RowRun, ...]


def pads_of(params: Mapping[str, Any], array: int) -> list[Pad]:
    """In the order in which they apply."""
    return [pad for pad in params.get(PADS, ()) if pad.array == array]


def is_fine_float(value: Value) -> bool:
    """Whether halos of this type can be sent back: their sums are rounded once more."""
    return bool(jnp.issubdtype(value.dtype, jnp.floating)) and value.itemsize > 1


class _Step(NamedTuple):
    pad: Pad | None
    route: Route | None  # None for a pad along a whole dimension
    block: Shape  # after this step


class Halos:
    """`spans` has the rows that a device needs of an array, padded, for some split dimensions."""

    def __init__(self, site: Site, array: int, spans: Mapping[int, Span]) -> None:
        self._site = site
        self._value = (*site.op.operands, *site.op.results)[array]
        layout = (*site.placement.operands, *site.placement.results)[array]
        self._own = block = layout.local_shape(self._value.shape, site.mesh)
        spans = {dim: span._replace(axes=layout.dims[dim]) for dim, span in spans.items()}
        self._steps: list[_Step] = []
        for pad in pads_of(site.op.params, array):
            span = spans.pop(pad.dim, None)
            route = self._pad_route(pad, block, span) if span else None
            block = with_entry(block, pad.dim, span.size if span else pad.size)
            self._steps.append(_Step(pad, route, block))
        held = {dim: Span(span.axes, block[dim], block[dim]) for dim, span in spans.items()}
        if held != spans:
            whole = tuple(self._value.shape[d] if d in spans else n for d, n in enumerate(block))
            source, target = _tiling(block, held), _tiling(block, spans)
            route = plan_route((all_of(whole),), (source,), (target,), site.mesh)
            self._steps.append(_Step(None, route, target.block))

    @property
    def block(self) -> Shape:
        """With the halos."""
        return self._steps[-1].block if self._steps else self._own

    def transfers(self) -> list[Transfer]:
        routes = (step.route for step in self._steps if step.route)
        return [sent for route in routes for sent in route.transfers(self._value.itemsize)]

    def fetch(self, x: Array, beyond: Any = 0, operands: Sequence[Array] = ()) -> Array:
        """Rows past either end hold `beyond`."""
        for pad, route, block in self._steps:
            sources = [x] if pad is None else _sources(pad, x, operands)
            if route:
                (x,) = deliver(route, sources, [jnp.full(block, beyond, x.dtype)])
            elif pad:
                x = _joined(pad, sources, x)
        return x

    def send_back(self, wide: Array) -> Array:
        """The transpose of `fetch`."""
        wide = wide.astype(self._value.dtype)
        if not self._steps:
            return wide
        own: Array = jax.linear_transpose(self.fetch, jnp.zeros(self._own, wide.dtype))(wide)[0]
        return own

    def _pad_route(self, pad: Pad, block: Shape, span: Span) -> Route:
        """From the arrays that `_sources` makes."""
        dim, zero, tilings, copies = pad.dim, (0,) * len(block), [], []
        for number, run in enumerate(pad.runs):
            source = self._value if run.source == OWN else self._site.op.operands[run.source]
            axes = span.axes if run.source == OWN else ()
            size = source.shape[dim] if source.ndim else 1
            rows, start = size // self._site.mesh.ways(axes), run.start
            if run.step == 0:
                rows, start = run.rows, start // rows * run.rows
            elif run.step < 0:
                start = size - 1 - start
            tilings.append(_tiling(block, {dim: Span(axes, rows, rows, mirrored=run.step < 0)}))
            starts = with_entry(zero, dim, start), with_entry(zero, dim, run.at)
            copies.append(Copy(number, 0, *starts, with_entry(block, dim, run.rows)))
        target = _tiling(block, {dim: span})
        return plan_route(tuple(copies), tuple(tilings), (target,), self._site.mesh)


def _tiling(block: Shape, spans: Mapping[int, Span]) -> Tiling:
    """Along the other dimensions every device keeps to its block."""
    return Tiling(tuple(spans.get(dim, Span((), size, size)) for dim, size in enumerate(block)))


def _sources(pad: Pad, x: Array, operands: Sequence[Array]) -> list[Array]:
    """For each run, a block in which its rows follow one another."""

    def source(run: RowRun) -> Array:
        block = x if run.source == OWN else jnp.asarray(operands[run.source], x.dtype)
        if not block.ndim:
            block = lax.broadcast(block, with_entry(x.shape, pad.dim, 1))
        if run.step == 0:
            row = lax.index_in_dim(block, run.start % block.shape[pad.dim], pad.dim)
            return jnp.broadcast_to(row, with_entry(x.shape, pad.dim, run.rows))
        return lax.rev(block, [pad.dim]) if run.step < 0 else block

    return [source(run) for run in pad.runs]


def _joined(pad: Pad, sources: Sequence[Array], x: Array) -> Array:
    """The whole pad."""
    parts, end = [], 0

    def gap(rows: int) -> list[Array]:
        return [jnp.zeros(with_entry(x.shape, pad.dim, rows), x.dtype)] if rows else []

    for run, source in zip(pad.runs, sources, strict=True):
        start = {1: run.start, 0: 0, -1: source.shape[pad.dim] - 1 - run.start}[run.step]
        parts += [*gap(run.at - end), lax.slice_in_dim(source, start, start + run.rows, 1, pad.dim)]
        end = run.at + run.rows
    return lax.concatenate(parts + gap(pad.size - end), pad.dim)
