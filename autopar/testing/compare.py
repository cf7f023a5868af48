"""Compares a result on a mesh with the result on one device."""

from __future__ import annotations

from typing import Any

import jax
import jax.numpy as jnp
import numpy as np

from autopar.exchange.device import is_key


def difference(got: Any, want: Any, rtol: float | None = None, atol: float | None = None) -> str:
    """Empty if they agree. Every replica is compared, since replicas can disagree.

    Sums in another order round differently, so by default floats may differ by 1e-4 of their value
    plus 1e-5 of the array's largest (more for dtypes narrower than float32).
    """
    if (got.shape, got.dtype) != (want.shape, want.dtype):
        return f"is {got.dtype}{list(got.shape)}, but on one device {want.dtype}{list(want.shape)}"
    if is_key(want.dtype):
        got, want = jax.random.key_data(got), jax.random.key_data(want)
    expected = np.asarray(want)
    if jnp.issubdtype(want.dtype, jnp.inexact):
        eps = float(jnp.finfo(want.dtype).eps)  # type: ignore[no-untyped-call]
        expected = expected.astype(np.result_type(np.float64, expected.dtype.kind == "c" and 1j))
        largest = np.abs(expected[np.isfinite(expected)]).max(initial=0)
        rtol = max(1e-4, 4 * eps) if rtol is None else rtol
        atol = max(1e-5, 2 * eps) * largest if atol is None else atol
    for shard in got.addressable_shards:
        ours, theirs = np.asarray(shard.data).astype(expected.dtype), expected[shard.index]
        if expected.dtype.kind in "fc":
            wrong = ~np.isclose(ours, theirs, rtol or 0, atol or 0, equal_nan=True)
        else:
            wrong = ours != theirs
        if wrong.any():
            at = tuple(np.argwhere(wrong)[0]) if wrong.ndim else ()
            return (
                f"differs in {wrong.sum()} of the {wrong.size} elements on {shard.device}: "
                f"the first is {ours[at]}, but on one device {theirs[at]}"
            )
    return ""
