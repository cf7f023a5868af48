"""The check that a function gives on a mesh what it gives on one device."""

from __future__ import annotations

from collections.abc import Callable
from typing import Any

import jax
import numpy as np
from jax.sharding import Mesh, SingleDeviceSharding

from autopar.calling.function import Parallelized
from autopar.errors import AutoparError
from autopar.testing.compare import difference


def assert_same_result(
    step: Callable[..., Any],
    /,
    *args: Any,
    rtol: float | None = None,
    atol: float | None = None,
    reference: Callable[..., Any] | None = None,
    **kwargs: Any,
) -> None:
    """Runs `step` on its mesh and its function on one device, and compares every replica.

    The arguments survive even if `step` donates them. Integers must be equal. By default floats
    may differ by 1e-4 of their value plus 1e-5 of the array's largest, and more below float32.

    Args:
        step: made by `parallelize`.
        reference: what to run on one device, for a function that itself needs several.
    """
    __tracebackhide__ = True
    if not isinstance(step, Parallelized):
        raise AutoparError(f"assert_same_result takes what ap.parallelize returns, not {step!r}.")
    dynamic, static = step._split(args, kwargs)
    args, kwargs = static.merge(*jax.tree.map(_copied, dynamic))
    got = step(*args, **kwargs)

    def plain(args: Any, kwargs: Any) -> Any:
        args, kwargs = static.merge(args, kwargs)
        return (reference or step._request.fn)(*args, **kwargs)

    want = _on_one_device(plain, dynamic, step._request.mesh.axis_names)
    if (ours := jax.tree.structure(got)) != (theirs := jax.tree.structure(want)):
        raise AssertionError(f"The result is {ours}, but on one device {theirs}.")
    pairs = zip(jax.tree.leaves_with_path(got), jax.tree.leaves(want), strict=True)
    faults = [
        f"result{jax.tree_util.keystr(path)} {fault}"
        for (path, leaf), expected in pairs
        if (fault := difference(leaf, expected, rtol, atol))
    ]
    if faults:
        more = [f"... and {len(faults) - 10} more."] if len(faults) > 10 else []
        raise AssertionError("\n".join([*faults[:10], *more]))


def _copied(leaf: Any) -> Any:
    return leaf.copy() if isinstance(leaf, jax.Array) else leaf


def _on_one_device(fn: Callable[..., Any], args: tuple[Any, ...], axes: tuple[str, ...]) -> Any:
    """On a mesh whose axes all have size 1, a constraint by PartitionSpec does nothing."""
    device = jax.local_devices()[0]
    with jax.set_mesh(Mesh(np.full((1,) * len(axes), device), axes)):
        placed = jax.device_put(args, SingleDeviceSharding(device))
        try:
            return jax.jit(fn)(*placed)
        except ValueError as error:
            if "mesh" not in str(error).lower() and "devices" not in str(error):
                raise
            raise AutoparError(
                "The function names a mesh of several devices, in a NamedSharding or a shard_map, "
                "so it cannot run on one. Write constraints as bare PartitionSpecs, or give a "
                f"version for one device as reference=. JAX says: {error}"
            ) from error
