"""Lowers an attention op to its kernel. The choice is made then, when the device is known."""

import math
import warnings
from collections.abc import Callable, Sequence
from functools import partial
from typing import Any

import jax
import jax.numpy as jnp
from jax import Array
from jax.core import ShapedArray
from jax.interpreters import mlir

from autopar.errors import AutoparError, AutoparWarning
from autopar.ops.attention.call import call_of
from autopar.ops.attention.choice import choose, implementation, lowering
from autopar.ops.attention.mask import mask_of
from autopar.ops.attention.target import Target, target_of
from autopar.ops.primitive import lower


def lower_attention(
    op: str, platform: str, context: mlir.LoweringRuleContext, *values: Any, **params: Any
) -> Any:
    """The lowering rule of every attention primitive on every platform."""
    call, target = call_of(op, context.avals_in, params), _target(platform, context)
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
    compute = partial(_attend, op, function)
    if kernel == "blockwise":
        return lower(compute, context, *values)
    with lowering(kernel, target) as isolate:
        local = context.replace(
            avals_in=_bare(context.avals_in), avals_out=_bare(context.avals_out)
        )
        return lower(isolate(compute), local, *values)


def _target(platform: str, context: mlir.LoweringRuleContext) -> Target:
    q: Any = context.avals_in[0]
    device = jax.sharding.get_abstract_mesh().abstract_device or q.sharding.mesh.abstract_device
    return target_of(platform, device, context.module_context.backend)


def _bare(types: Sequence[Any]) -> list[ShapedArray]:
    return [ShapedArray(t.shape, t.dtype) for t in types]


def _is_partitioned(context: mlir.LoweringRuleContext) -> bool:
    axes: Any = context.module_context.axis_context
    if hasattr(axes, "manual_axes"):  # inside shard_map
        return bool(set(axes.mesh.axis_names) - axes.manual_axes - set(axes.mesh.manual_axes))
    return bool(axes.num_devices > 1)


def _attend(op: str, kernel: Callable[..., Any], *operands: Array) -> list[Array]:
    """Run `kernel`, which knows one batch dimension and a Mask, on the operands of `op`."""
    batch, gradient = operands[0].shape[:-3], op.endswith("_grad")
    q, k, v, *rest = (x.reshape(math.prod(batch), *x.shape[len(batch) :]) for x in operands)
    if q.size and k.size:
        mask_operands, saved = (rest[:-3], rest[-3:]) if gradient else (rest, [])
        mask = mask_of(op, mask_operands, q.shape[:1], q.shape[1], k.shape[1])
        results = kernel(q, k, v, mask, *saved)
    elif gradient:
        results = [jnp.zeros_like(x) for x in (q, k, v)]
    else:
        results = jnp.zeros_like(q), jnp.full(q.shape[:-1], -jnp.inf, jnp.float32)
    return [x.reshape(*batch, *x.shape[1:]) for x in results]
