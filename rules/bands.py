"""Products with a matrix that is known to be zero away from a band, as linear resizing makes.

Block k of the result then needs only block k of the other operand, and a halo.
"""

from __future__ import annotations

import math
from collections.abc import Callable, Hashable, Mapping, Sequence
from typing import Any, NamedTuple

import jax.numpy as jnp
import numpy as np
from jax import Array, lax

from autopar.exchange import device
from autopar.exchange.routing import Span
from autopar.exchange.transfer import Transfer
from autopar.ir.program import Op, Value
from autopar.rules.halos import NEARBY, Halos
from autopar.rules.nearby import Reaches, reaches
from autopar.spmd.intervals import Interval
from autopar.spmd.signature import EXCHANGE, Label, Signature, Split, signature
from autopar.spmd.site import Site

_BAND = "band"


class Band(NamedTuple):
    matrix: int  # which operand it is
    shape: tuple[int, ...]  # If a pass changes it, the rest no longer holds.
    reaches: Reaches


def _find(op: Op, bounds_of: Callable[[Value], Interval | None], devices: int) -> dict[str, Any]:
    contracted, batch = op.params["dimension_numbers"]
    is_real = all(jnp.issubdtype(x.dtype, jnp.floating) for x in (*op.operands, *op.results))
    if batch[0] or len(contracted[0]) != 1 or not is_real or not op.results[0].size:
        return {}
    for side, matrix in enumerate(op.operands):
        if matrix.ndim == 2 and (bounds := bounds_of(matrix)) and bounds.low.shape == matrix.shape:
            used = np.moveaxis((bounds.low != 0) | (bounds.high != 0), contracted[side][0], 0)
            size, is_read = len(used), used.any(0)
            starts = np.where(is_read, used.argmax(0), size)
            stops = np.where(is_read, size - used[::-1].argmax(0), 0)
            if found := reaches(starts, stops, size, devices):
                return {NEARBY: Band(side, matrix.shape, found)}
    return {}


def _band(op: Op) -> Band | None:
    band: Band | None = op.params.get(NEARBY)
    return band if band and band.shape == op.operands[band.matrix].shape else None


def _contracted(op: Op, side: int) -> int:
    return int(op.params["dimension_numbers"][0][side][0])


def with_band(
    op: Op,
    operands: Sequence[list[Label]],
    results: Sequence[list[Label]],
    splits: Mapping[Hashable, Split],
    **options: Any,
) -> Signature:
    """A product's signature. A band adds a factor that splits both what it sums over in the other
    operand, and what it gives to the result."""
    if not (band := _band(op)):
        return signature(op, operands, results, splits, **options)
    dim = _contracted(op, band.matrix)
    summed, kept = (operands[band.matrix][at] for at in (dim, 1 - dim))
    assert not isinstance(summed, list) and not isinstance(kept, list)

    def shared(dims: list[Label], name: Label) -> list[Label]:
        return [[label, _BAND] if label == name else label for label in dims]

    return signature(
        op,
        [shared(dims, kept if at == band.matrix else summed) for at, dims in enumerate(operands)],
        [shared(results[0], kept)],
        {**splits, _BAND: EXCHANGE},
        sizes={kept: band.shape[1 - dim], _BAND: math.gcd(*band.shape)},
        row_major=False,
        **options,
    )


def _span(site: Site) -> Span | None:
    """The rows of the other operand that a device needs, if the band is split, and by itself."""
    band, ways = _band(site.op), site.ways(_BAND)
    if band is None or site.operand_shape(band.matrix) != tuple(
        size if dim == _contracted(site.op, band.matrix) else size // ways
        for dim, size in enumerate(band.shape)
    ):
        return None
    rows = band.shape[_contracted(site.op, band.matrix)] // ways
    return next((Span((), a + rows + b, rows, -a) for n, a, b in band.reaches if n == ways), None)


def _halos(site: Site, span: Span) -> tuple[int, Halos]:
    other = 1 - site.op.params[NEARBY].matrix
    return other, Halos(site, other, {_contracted(site.op, other): span})


def _exchange(site: Site) -> list[Transfer]:
    if not (span := _span(site)):
        return []
    other, halos = _halos(site, span)
    flags = math.prod(site.operand_shape(other)) // span.stride
    return [*halos.transfers(), site.sends("all-reduce", _BAND, flags)]


def _local(site: Site, *operands: Array) -> list[Array]:
    if not (span := _span(site)):
        return site.bind(*operands)
    other, halos = _halos(site, span)
    x, dim, along = operands[other], _contracted(site.op, other), _contracted(site.op, 1 - other)
    margins = (-span.origin, span.size - span.stride + span.origin)
    matrix = jnp.pad(operands[1 - other], [margins if d == along else (0, 0) for d in (0, 1)])
    matrix = lax.dynamic_slice_in_dim(matrix, site.operand_offset(dim, other), span.size, along)
    wide = halos.fetch(x)
    (y,) = site.bind(*((matrix, wide) if other else (wide, matrix)))
    # On one device the zeros are multiplied too, so an infinity anywhere makes a whole line NaN.
    anywhere = device.all_reduce(~jnp.isfinite(x).all(dim), site.axes(_BAND), "max")
    elsewhere = jnp.expand_dims(anywhere & jnp.isfinite(wide).all(dim), 0 if other else -1)
    return [jnp.where(elsewhere, jnp.nan, y)]


BANDED: dict[str, Any] = {
    "localize": _find,
    "allows": lambda site: not site.axes(_BAND) or _span(site) is not None,
    "exchange": _exchange,
    "local": _local,
}
