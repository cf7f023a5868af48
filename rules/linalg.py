"""Linear algebra and FFTs: free in their batch dimensions, and whole within a matrix or signal."""

from __future__ import annotations

import math
from typing import Any

import jax.numpy as jnp
from jax import Array, lax
from jax.experimental.layout import Layout, with_layout_constraint
from jax.lax import FftType

from autopar.program.ir import Op, Value
from autopar.spmd.examples import example
from autopar.spmd.rewriter import Rewriter
from autopar.spmd.rule import Padding, Rule, builtin
from autopar.spmd.signature import Label, Signature, batched, signature
from autopar.spmd.site import Site


def _over_batches(shapes: str, core_rank: int = 2, **traits: Any) -> Rule:
    """`core_rank` is that of one problem's first operand."""
    return builtin(
        example(shapes), lambda op: batched(op, op.operands[0].ndim - core_rank), **traits
    )


def _triangular_solve(op: Op) -> Signature:
    """Each right-hand side is a problem of its own."""
    batch: list[Label] = list(range(op.operands[0].ndim - 2))
    sides = [*batch, None, "n"] if op.params["left_side"] else [*batch, "n", None]
    return signature(
        op, [[*batch, None, None], sides[: op.operands[1].ndim]], [sides[: op.results[0].ndim]]
    )


def _fft(op: Op) -> Signature:
    return batched(op, op.operands[0].ndim - len(op.params["fft_lengths"]), linear=[[0]])


def _fft_local(site: Site, x: Array) -> Array:
    """XLA's FFT for CPUs needs row-major arrays, yet takes on a neighbouring collective's order."""

    def row_major(x: Array) -> Array:
        constrained: Array = with_layout_constraint(x, Layout(tuple(range(x.ndim))))
        return constrained

    transformed: Array = lax.platform_dependent(
        x,
        cpu=lambda x: row_major(site.bind(row_major(x))[0]),
        default=lambda x: site.bind(x)[0],
    )
    return transformed


def _one_dimension_at_a_time(op: Op, rewriter: Rewriter) -> list[Value] | None:
    """With too small a batch to split, the other transformed dimensions take its place in turn."""
    (x,), kind, lengths = op.operands, op.params["fft_type"], op.params["fft_lengths"]
    first = x.ndim - len(lengths)
    if len(lengths) < 2 or math.prod(x.shape[:first]) % rewriter.mesh.devices == 0:
        return None
    inverse = kind in (FftType.IFFT, FftType.IRFFT)

    def along_the_rest(x: Array) -> Array:
        for dim in range(first, x.ndim - 1):
            rows = jnp.swapaxes(x, dim, -1)
            rows = lax.fft(rows, FftType.IFFT if inverse else FftType.FFT, rows.shape[-1:])
            x = jnp.swapaxes(rows, dim, -1)
        return x

    def in_turn(x: Array) -> Array:  # a real transform is first, and its inverse last
        if inverse:
            return jnp.asarray(lax.fft(along_the_rest(x), kind, lengths[-1:]))
        return along_the_rest(lax.fft(x, kind, lengths[-1:]))

    return rewriter.call(in_turn, [x], op.origin)


# Batches of 4 problems of size 3.
_ON_MATRICES = {
    "cholesky": "4 3 3 -> 4 3 3",
    "cholesky_update": "3 3, 3 -> 3 3",
    "eig": "4 3 3 -> 4 3, 4 3 3, 4 3 3",
    "eigh": "4 3 3 -> 4 3 3, 4 3",
    "geqp3": "4 3 3, 4 3 -> 4 3 3, 4 3, 4 3",
    "hessenberg": "4 3 3 -> 4 3 3, 4 2",
    "householder_product": "4 3 3, 4 3 -> 4 3 3",
    "lu": "4 3 3 -> 4 3 3, 4 3, 4 3",
    "ormqr": "4 3 3, 4 3, 4 3 3 -> 4 3 3",
    "qr": "4 3 3 -> 4 3 3, 4 3 3",
    "schur": "4 3 3 -> 4 3 3, 4 3 3",
    "svd": "4 3 3 -> 4 3, 4 3 3, 4 3 3",
    "symmetric_product": "4 3 3, 4 3 3 -> 4 3 3",
    "tridiagonal": "4 3 3 -> 4 3 3, 4 3, 4 2, 4 2",
}

RULES = {
    **{name: _over_batches(shapes) for name, shapes in _ON_MATRICES.items()},
    "geqrf": _over_batches("4 3 3 -> 4 3 3, 4 3", call=lambda a: jnp.linalg.qr(a, "raw")),
    "lu_pivots_to_permutation": _over_batches("4 3 -> 4 3", 1),
    "tridiagonal_solve": _over_batches("4 3, 4 3, 4 3, 4 3 2 -> 4 3 2", 1),
    "triangular_solve": builtin(
        example("4 3 3, 4 3 2 -> 4 3 2", left_side=True), _triangular_solve
    ),
    "fft": builtin(
        example("4 8 -> 4 8", fft_type=FftType.FFT, fft_lengths=(8,)),
        _fft,
        local=_fft_local,
        pieces=Padding(),
        rewrite=_one_dimension_at_a_time,
    ),
}
