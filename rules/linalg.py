"""Linear algebra and FFTs: free in their batch dimensions, and whole within a matrix or signal."""

from __future__ import annotations

import math
from typing import Any

import jax.numpy as jnp
from jax import Array, lax
from jax.experimental.layout import Layout, with_layout_constraint
from jax.lax import FftType

from autopar.program.ir import Op, Value
from autopar.spmd.rewriter import Rewriter
from autopar.spmd.rule import Rule, builtin
from autopar.spmd.signature import Label, Signature, batched, signature
from autopar.spmd.site import Site


def _over_batches(core_rank: int, **traits: Any) -> Rule:
    """`core_rank` is that of one problem's first operand."""
    core = " _" * core_rank
    return builtin(
        f"...{core} -> ...{core}",
        lambda op: batched(op, op.operands[0].ndim - core_rank),
        **traits,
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


_ON_MATRICES = """
    cholesky cholesky_update eig eigh geqp3 hessenberg householder_product lu ormqr qr schur
    svd symmetric_product tridiagonal
"""

RULES = {
    **dict.fromkeys(_ON_MATRICES.split(), _over_batches(2)),
    "geqrf": _over_batches(2, call=lambda a: jnp.linalg.qr(a, "raw")),
    "lu_pivots_to_permutation": _over_batches(1),
    "tridiagonal_solve": _over_batches(1),
    "triangular_solve": builtin("... _ _, ... _ n -> ... _ n", _triangular_solve),
    "fft": builtin(
        "... _ -> ... _  [linear]", _fft, local=_fft_local, rewrite=_one_dimension_at_a_time
    ),
}
