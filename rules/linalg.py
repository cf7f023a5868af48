"""Linear algebra: free in its batch dimensions, and whole within a matrix."""

from __future__ import annotations

from typing import Any

import jax.numpy as jnp

from autopar.ir.program import Op
from autopar.spmd.examples import example
from autopar.spmd.rule import Rule, builtin
from autopar.spmd.signature import Label, Signature, batched, signature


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
}
