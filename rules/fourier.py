"""FFTs. A device transforms the dimensions that it holds whole, and a transpose brings the rest.

The factor `(a, b)` splits dimension `a` of the operand and dimension `b` of the result, so an axis
is transposed once, and stays where it lands. `(a, a)` goes there and back, which is the only way if
the axis divides no other dimension, as with the n / 2 + 1 columns of a real transform.
"""

from __future__ import annotations

import math
from collections.abc import Sequence
from typing import NamedTuple

import jax.numpy as jnp
from jax import Array, lax
from jax.experimental.layout import Layout, with_layout_constraint
from jax.lax import FftType

from autopar.exchange import device
from autopar.exchange.transfer import Transfer, transfer
from autopar.ir.program import Op
from autopar.layouts.mesh import Axes
from autopar.spmd.examples import example
from autopar.spmd.rule import Padding, builtin
from autopar.spmd.signature import EXCHANGE, Label, Signature, signature
from autopar.spmd.site import Site


class _Transpose(NamedTuple):
    axes: Axes
    source: int  # the dimension that they leave
    target: int


_Step = _Transpose | tuple[int, ...]  # or the dimensions to transform


def _transformed(op: Op) -> range:
    rank = op.operands[0].ndim
    return range(rank - len(op.params["fft_lengths"]), rank)


def _derive(op: Op) -> Signature:
    (x,), (y,), dims = op.operands, op.results, _transformed(op)
    # A real transform comes first, and its inverse last, so their dimension is whole at that end.
    sources = dims[:-1] if op.params["fft_type"] == FftType.RFFT else dims
    targets = dims[:-1] if op.params["fft_type"] == FftType.IRFFT else dims
    pairs = [(a, b) for a in sources for b in targets] if len(dims) > 1 and x.size else []
    batch: list[Label] = list(range(dims.start))
    return signature(
        op,
        [batch + [[pair for pair in pairs if pair[0] == dim] for dim in dims]],
        [batch + [[pair for pair in pairs if pair[1] == dim] for dim in dims]],
        dict.fromkeys(pairs, EXCHANGE),
        sizes={(a, b): math.gcd(x.shape[a], y.shape[b]) for a, b in pairs},
        linear=[[0]],
        row_major=False,
    )


def _steps(site: Site) -> list[_Step] | None:
    """None if the axes are in each other's way."""
    dims, kind = _transformed(site.op), site.op.params["fft_type"]
    waiting = [_Transpose(axes, a, b) for a in dims for b in dims if (axes := site.axes((a, b)))]
    if any(len({move[end] for move in waiting}) < len(waiting) for end in (1, 2)):
        return None
    steps: list[_Step] = []
    left, split = set(dims), {move.source for move in waiting}

    def transform() -> None:
        ready = left - split
        if kind == FftType.IRFFT and ready != left:
            ready.discard(dims[-1])
        steps.extend([tuple(sorted(ready))] if ready else [])
        left.difference_update(ready)

    transform()
    while waiting:
        whole = [dim for dim in dims if dim not in split]
        possible = (m for m in waiting if m.target == m.source or m.target in set(whole) - left)
        if not whole or (move := next(possible, None)) is None:
            return None
        waiting.remove(move)
        if move.target == move.source:
            steps += [move._replace(target=whole[0]), (move.source,)]
            steps.append(move._replace(source=whole[0]))
            left.discard(move.source)
        else:
            steps.append(move)
            split ^= {move.source, move.target}
        transform()
    return steps


def _exchange(site: Site) -> list[Transfer]:
    op, shape, sent = site.op, list(site.operand_shape()), []
    itemsize = max(op.operands[0].itemsize, op.results[0].itemsize)  # only complex numbers travel
    if op.params["fft_type"] == FftType.RFFT:
        shape[-1] = op.results[0].shape[-1]
    for step in _steps(site) or ():
        if isinstance(step, _Transpose):
            ways = site.mesh.ways(step.axes)
            shape[step.target] = -(-shape[step.target] // ways)
            shape[step.source] *= ways
            sent.append(transfer("all-to-all", step.axes, math.prod(shape) * itemsize, site.mesh))
            shape[step.source] = min(shape[step.source], _length(op, step.source))
    return sent


def _length(op: Op, dim: int) -> int:
    """Of a dimension of the complex array."""
    return min(op.operands[0].shape[dim], op.results[0].shape[dim])


def _local(site: Site, x: Array) -> Array:
    for step in _steps(site) or ():
        if isinstance(step, _Transpose):
            spare = -x.shape[step.target] % site.mesh.ways(step.axes)
            x = jnp.pad(x, [(0, spare * (dim == step.target)) for dim in range(x.ndim)])
            x = device.all_to_all(x, step.axes, step.target, step.source)
            x = lax.slice_in_dim(x, 0, _length(site.op, step.source), axis=step.source)
        else:
            x = _transform(site, x, step)
    return x


def _transform(site: Site, x: Array, dims: Sequence[int]) -> Array:
    """XLA's FFT for CPUs needs row-major arrays, yet takes on a neighbouring collective's order."""
    kind, lengths = site.op.params["fft_type"], site.op.params["fft_lengths"]
    if x.ndim - 1 not in dims:
        kind = FftType.IFFT if kind in (FftType.IFFT, FftType.IRFFT) else FftType.FFT
    lengths = tuple(lengths[dim - x.ndim] for dim in dims)

    def fft(x: Array) -> Array:
        return site.bind(x, fft_type=kind, fft_lengths=lengths)[0]

    def row_major(x: Array) -> Array:
        constrained: Array = with_layout_constraint(x, Layout(tuple(range(x.ndim))))
        return constrained

    last = range(-len(dims), 0)
    x = lax.platform_dependent(
        jnp.moveaxis(x, dims, last), cpu=lambda x: row_major(fft(row_major(x))), default=fft
    )
    return jnp.moveaxis(x, last, dims)


RULES = {
    "fft": builtin(
        example("4 8 -> 4 8", fft_type=FftType.FFT, fft_lengths=(8,)),
        _derive,
        local=_local,
        exchange=_exchange,
        allows=lambda site: _steps(site) is not None,
        pieces=Padding(),
    )
}
