"""Lowers an attention op to its kernel. The choice is made then, when the device is known."""

import math
import warnings
from collections.abc import Callable
from functools import partial
from typing import Any

import jax.numpy as jnp
from jax import Array
from jax.interpreters import mlir

from autopar.errors import AutoparError, AutoparWarning
from autopar.ops.attention.call import Call, call_of, parts
from autopar.ops.attention.choice import choose, implementation
from autopar.ops.attention.mask import NO_KEY, mask_of
from autopar.ops.primitive import lower
from autopar.ops.target import lower_kernel, lowered_for


def lower_attention(
    op: str, platform: str, context: mlir.LoweringRuleContext, *values: Any, **params: Any
) -> Any:
    """The lowering rule of every attention primitive on every platform."""
    call, target = call_of(op, context.avals_in, params), lowered_for(platform, context)
    partitioned = _is_partitioned(context)
    kernel, reason = choose(call, target, partitioned)
    if call.kernel not in (None, kernel):
        raise AutoparError(
            f"{op} cannot run the {call.kernel} kernel that was asked for: {reason}. "
            "Name another, or none."
        )
    if reason:
        name = "the slower blockwise" if kernel == "blockwise" else f"the {kernel}"
        message = f"{op} runs {name} kernel on {platform}: {reason}."
        warnings.warn(message, AutoparWarning, stacklevel=1)
    function = implementation(kernel, call, target, params["scale"], partitioned)
    compute = partial(_attend, op, params, call, function, context.avals_out)
    if kernel == "blockwise":
        return lower(compute, context, *values)
    return lower_kernel(kernel, target, compute, context, *values)


def _is_partitioned(context: mlir.LoweringRuleContext) -> bool:
    axes: Any = context.module_context.axis_context
    if hasattr(axes, "manual_axes"):  # inside shard_map
        return bool(set(axes.mesh.axis_names) - axes.manual_axes - set(axes.mesh.manual_axes))
    return bool(axes.num_devices > 1)


def _attend(
    op: str, params: Any, call: Call, kernel: Callable[..., Any], types: Any, *operands: Array
) -> list[Array]:
    """Run `kernel`, which knows one batch dimension and a Mask, on the operands of `op`."""
    if not (operands[0].size and operands[1].size):
        fills = [0] * len(types) if call.gradient else [0, -jnp.inf]
        return [jnp.full(t.shape, fill, t.dtype) for t, fill in zip(types, fills, strict=True)]
    batch = operands[0].shape[:-3]

    def flat(x: Array) -> Array:
        rest = x.shape[len(batch) :]
        if math.prod(x.shape[: len(batch)]) == 1:
            return x.reshape(1, *rest)
        return jnp.broadcast_to(x, (*batch, *rest)).reshape(call.batch, *rest)

    rows = [flat(x) for x in operands]
    segments, arrays, saved = parts(op, rows, params)
    mask = mask_of(op, segments, (call.batch,), call.tq, call.tk)
    if call.padded:
        mask = mask._replace(
            k_segment=jnp.where(arrays.pop("mask")[:, 0, 0], mask.k_segment, NO_KEY)
        )
    elif call.mask:
        arrays["keep"] = arrays.pop("mask")
    results = list(kernel(*rows[:3], mask, *saved, **arrays))
    if call.dbias and len(results[3]) > 1:
        shared = [dim for dim, size in enumerate(types[3].shape[:-3]) if size == 1]
        results[3] = results[3].reshape(*batch, *results[3].shape[1:]).sum(shared)
    return [x.reshape(t.shape).astype(t.dtype) for x, t in zip(results, types, strict=True)]
