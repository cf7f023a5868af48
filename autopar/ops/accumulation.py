"""`grad_merge`: one gradient from several micro-batches."""

import math
from collections.abc import Callable
from typing import Any

import jax
import jax.numpy as jnp
from jax import Array, lax
from jax.sharding import NamedSharding, PartitionSpec

from autopar.errors import AutoparError
from autopar.ops.primitive import as_array, as_int, spec_of, widened


def grad_merge(loss_fn: Callable[..., Array], steps: int) -> Callable[..., tuple[Array, Any]]:
    """`jax.value_and_grad(loss_fn)`, averaged over `steps` micro-batches that run in turn.

    The result takes `(params, batch, **kwargs)`. Micro-batch i is rows i, i + steps, ... of every
    array in `batch`, so a batch that is split over devices stays split, and nothing moves. Each
    micro-batch gets the whole of `kwargs`. Sums are kept in float32 or wider; the gradients come
    back in the types of `params`.
    """
    if not callable(loss_fn):
        raise AutoparError(f"grad_merge: loss_fn must be a function, not {loss_fn!r}.")
    steps = as_int("grad_merge", "steps", steps)
    if steps < 1:
        raise AutoparError(f"grad_merge: steps must be 1 or more, not {steps}.")

    def merged(params: Any, batch: Any, /, **kwargs: Any) -> tuple[Array, Any]:
        _check_params(params)
        micro_batches = _cut(batch, steps)

        def loss(params: Any, micro_batch: Any) -> Array:
            value = loss_fn(params, micro_batch, **kwargs)
            _check_loss(value)
            return value

        # The jit lets the loop reuse the trace that finds the types of the sums.
        once = jax.jit(jax.value_and_grad(loss), inline=True)
        first = jax.eval_shape(lambda xs: jax.tree.map(lambda x: x[0], xs), micro_batches)
        types = once.eval_shape(params, first)

        def add(sums: Any, micro_batch: Any) -> tuple[Any, None]:
            results = once(params, micro_batch)
            return jax.tree.map(lambda s, x: s + x.astype(s.dtype), sums, results), None

        sums, _ = lax.scan(add, jax.tree.map(_zeros, types), micro_batches)
        mean_loss, grads = jax.tree.map(lambda s, t: (s / steps).astype(t.dtype), sums, types)
        return mean_loss, grads

    return merged


def _zeros(like: jax.ShapeDtypeStruct) -> Array:
    aval = jax.typeof(like)
    sharding = aval.sharding if aval.sharding.mesh.explicit_axes else None
    zeros = jnp.zeros(aval.shape, widened(aval.dtype), out_sharding=sharding)
    varying: Array = lax.pcast(zeros, tuple(sorted(aval.manual_axis_type.varying)), to="varying")
    return varying


def _cut(batch: Any, steps: int) -> Any:
    """Every `[rows, ...]` of `batch` as `[steps, rows // steps, ...]`."""
    leaves, tree = jax.tree.flatten_with_path(batch)
    if not leaves:
        raise AutoparError("grad_merge: the batch holds no array to cut into micro-batches.")
    names = [f"batch{jax.tree_util.keystr(path)}" for path, _ in leaves]
    arrays = [as_array("grad_merge", name, x) for name, (_, x) in zip(names, leaves, strict=True)]
    cut = []
    for name, x in zip(names, arrays, strict=True):
        if x.ndim == 0 or x.shape[0] != arrays[0].shape[0]:
            other = f", and {names[0]} {arrays[0].shape}" if x.ndim else ""
            raise AutoparError(
                f"grad_merge: {name} has shape {x.shape}{other}. Every array of the batch must "
                "lead with its rows; pass anything else as a keyword argument."
            )
        aval, rows = jax.typeof(x), x.shape[0]
        mesh, (split, *rest) = aval.sharding.mesh, spec_of(aval)
        shards = math.prod(mesh.shape[axis] for axis in jax.tree.leaves(split))
        if rows == 0 or rows % (steps * shards):
            over = f" on each of {shards} shards" if shards > 1 else ""
            raise AutoparError(
                f"grad_merge: the {rows} rows of {name} do not make {steps} equal micro-batches"
                f"{over}. Use a multiple of {steps * shards} rows, or other steps."
            )
        spec = PartitionSpec(split, None, *rest)
        sharding = NamedSharding(mesh, spec) if mesh.explicit_axes else None
        shape = (rows // steps, steps, *x.shape[1:])
        cut.append(lax.reshape(x, shape, out_sharding=sharding).swapaxes(0, 1))
    return jax.tree.unflatten(tree, cut)


def _check_params(params: Any) -> None:
    for path, x in jax.tree.leaves_with_path(params):
        name = f"params{jax.tree_util.keystr(path)}"
        dtype = as_array("grad_merge", name, x).dtype
        if not jnp.issubdtype(dtype, jnp.inexact):
            raise AutoparError(
                f"grad_merge: {name} is {dtype}, which has no gradient. "
                "Cast it to a float, or pass it as a keyword argument."
            )


def _check_loss(loss: Any) -> None:
    scalar = isinstance(loss, float | Array) and jnp.ndim(loss) == 0
    if not (scalar and jnp.issubdtype(jnp.result_type(loss), jnp.floating)):
        got = jax.typeof(loss) if isinstance(loss, Array) else type(loss).__name__
        raise AutoparError(f"grad_merge: loss_fn must return one float scalar, not {got}.")
