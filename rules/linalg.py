"""Linear algebra and FFTs: free in their batch dimensions, and whole within a matrix or signal."""

from __future__ import annotations

from autopar.program.ir import Op
from autopar.spmd.rule import Rule, builtin
from autopar.spmd.signature import Label, Signature, batched, signature


def _over_batches(core_rank: int) -> Rule:
    """`core_rank` is that of one problem's first operand."""
    core = " _" * core_rank
    return builtin(
        f"...{core} -> ...{core}", lambda op: batched(op, op.operands[0].ndim - core_rank)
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


_ON_MATRICES = """
    cholesky cholesky_update eig eigh geqp3 geqrf hessenberg householder_product lu ormqr qr schur
    svd symmetric_product tridiagonal
"""

RULES = {
    **dict.fromkeys(_ON_MATRICES.split(), _over_batches(2)),
    "lu_pivots_to_permutation": _over_batches(1),
    "tridiagonal_solve": _over_batches(1),
    "triangular_solve": builtin("... _ _, ... _ n -> ... _ n", _triangular_solve),
    "fft": builtin("... _ -> ... _  [linear]", _fft),
}
