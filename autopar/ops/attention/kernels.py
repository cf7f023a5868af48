"""Which kernel runs an attention op. The choice is made at lowering, when the platform is known."""

import math
import warnings
from collections.abc import Callable, Iterator, Sequence
from contextlib import contextmanager
from functools import cache, partial
from typing import Any

import jax
import jax.numpy as jnp
from jax import Array
from jax.core import ShapedArray
from jax.interpreters import mlir
from jax.sharding import AbstractDevice, AbstractMesh, AxisType, PartitionSpec, use_abstract_mesh

from autopar.errors import AutoparWarning
from autopar.ops.attention import blockwise, library
from autopar.ops.attention.mask import mask_of
from autopar.ops.primitive import Params, lower


def kernel_for(
    platform: str, op: str, operands: Sequence[Any], params: Params, *, partitioned: bool = False
) -> tuple[str, str | None]:
    """The kernel for an attention op or its gradient, and the reason if that is a fallback.

    Args:
        platform: "cpu", "cuda" or "tpu".
        operands: the shapes and dtypes that one device sees.
        partitioned: whether XLA has yet to split the op over devices, as it has outside shard_map.

    Returns:
        "cudnn", "pallas", "splash" or "blockwise", and None unless an accelerator gets blockwise.
    """
    q, k = operands[:2]
    if platform == "cpu":
        return "blockwise", None
    dense = op.removesuffix("_grad") == "flash_attention" and len(operands) in (3, 6)
    if platform == "cuda" and dense and _cudnn_takes(q, k, params["causal"]):
        kernel, reason = "cudnn", None
    elif platform == "cuda":
        kernel, reason = "pallas", _pallas_refusal(q)
    elif platform == "tpu":
        kernel, reason = "splash", _splash_refusal(op, q, k, params["causal"])
    else:
        return "blockwise", f"there is no kernel for {platform}"
    if partitioned and not reason:
        reason = f"XLA cannot split the {kernel} kernel over devices; use parallelize or shard_map"
    return ("blockwise", reason) if reason else (kernel, None)


def _old_gpu() -> bool:
    """Whether the GPU at hand, if any, lacks the tensor cores that both GPU kernels need."""
    return jax.default_backend() == "gpu" and float(jax.local_devices()[0].compute_capability) < 8


def _cudnn_takes(q: Any, k: Any, causal: bool) -> bool:
    # cuDNN aligns a causal mask at the start, which is the end only for equal lengths.
    if q.dtype not in (jnp.bfloat16, jnp.float16) or (causal and q.shape[-3] != k.shape[-3]):
        return False
    if min(q.shape[-3], k.shape[-3]) < 2 or _old_gpu():
        return False
    return _failure("cuda", library.cudnn_forward, q.shape[-3:], k.shape[-3:], q.dtype) is None


def _pallas_refusal(q: Any) -> str | None:
    if q.dtype not in (jnp.bfloat16, jnp.float16, jnp.float32):
        return f"the GPU kernel takes bfloat16, float16 or float32, not {q.dtype}"
    if q.shape[-1] > 128:
        return f"the GPU kernel takes head dims up to 128, not {q.shape[-1]}"
    if max(math.prod(q.shape[:-3]), q.shape[-2]) >= 2**16:
        return "a GPU's grid holds at most 65,535 batch rows and as many heads"
    return "the GPU kernel needs compute capability 8.0" if _old_gpu() else None


def _splash_refusal(op: str, q: Any, k: Any, causal: bool) -> str | None:
    if q.dtype not in (jnp.bfloat16, jnp.float32):
        return f"splash attention takes bfloat16 or float32, not {q.dtype}"
    if causal and op.removesuffix("_grad") != "flash_attention":
        return "splash attention's causal mask is static, and this one depends on the data"
    if causal and q.shape[-3] > k.shape[-3]:
        return "splash attention's causal mask needs as many keys as queries"
    failure = _failure("tpu", library.splash_forward, (128, 1, 128), (128, 1, 128), q.dtype)
    return failure and f"this JAX's splash attention cannot be used: {failure}"


@cache
def _failure(platform: str, forward: Callable[..., Any], q: Any, k: Any, dtype: Any) -> str | None:
    """Why a library kernel does not trace. It checks the machine and the shapes for itself."""
    queries, keys = (jax.ShapeDtypeStruct((1, *shape), dtype) for shape in (q, k))
    attend = partial(_attend, "flash_attention", forward, scale=1.0, causal=False)
    try:
        with _one_device(platform) as isolate:
            jax.eval_shape(isolate(attend), queries, keys, keys)
    except (NotImplementedError, RuntimeError, ValueError) as error:
        return str(error)
    return None


def lower_attention(
    op: str, platform: str, context: mlir.LoweringRuleContext, *values: Any, **params: Any
) -> Any:
    """The lowering rule of every attention primitive on every platform."""
    partitioned = _is_partitioned(context)
    name, reason = kernel_for(platform, op, context.avals_in, params, partitioned=partitioned)
    if reason:
        message = f"{op} runs the slower blockwise kernel on {platform}: {reason}."
        warnings.warn(message, AutoparWarning, stacklevel=1)
    forward, backward = _implementation(name, partitioned)
    compute = partial(_attend, op, backward if op.endswith("_grad") else forward)
    if name == "blockwise":
        return lower(compute, context, *values, **params)
    with _one_device(platform) as isolate:
        local = context.replace(
            avals_in=_bare(context.avals_in), avals_out=_bare(context.avals_out)
        )
        return lower(isolate(partial(compute, **params)), local, *values)


def _bare(types: Sequence[Any]) -> list[ShapedArray]:
    return [ShapedArray(t.shape, t.dtype) for t in types]


@contextmanager
def _one_device(platform: str) -> Iterator[Callable[..., Any]]:
    """Swap the mesh for one of a single device, and yield a shard_map over that.

    It lowers to nothing, but whatever surrounds the op, a kernel inside finds what it needs: no
    varying axes to declare, no partitioning to do, and a device to name.
    """
    mesh = jax.sharding.get_abstract_mesh()
    names, device = mesh.axis_names or ("device",), mesh.abstract_device
    has_gpu = device.platform in ("gpu", "cuda") if device else jax.default_backend() == "gpu"
    if platform == "cuda" and not has_gpu:  # XLA compiles Triton's IR later, for the real GPU.
        device = AbstractDevice("NVIDIA H100", None, "gpu")
    one = AbstractMesh(
        (1,) * len(names), names, (AxisType.Auto,) * len(names), abstract_device=device
    )
    whole = PartitionSpec()
    with use_abstract_mesh(AbstractMesh((), ())), use_abstract_mesh(one):  # Only so may it shrink.
        yield partial(jax.shard_map, in_specs=whole, out_specs=whole, check_vma=False)


def _is_partitioned(context: mlir.LoweringRuleContext) -> bool:
    axes: Any = context.module_context.axis_context
    if hasattr(axes, "manual_axes"):  # inside shard_map
        return bool(set(axes.mesh.axis_names) - axes.manual_axes - set(axes.mesh.manual_axes))
    return bool(axes.num_devices > 1)


def _implementation(name: str, partitioned: bool) -> Sequence[Callable[..., Any]]:
    if name == "pallas":
        from autopar.ops.attention import triton  # Pallas is slow to import, and CPUs need none.

        return triton.forward, triton.backward
    if name == "cudnn":
        return library.cudnn_forward, library.cudnn_backward
    if name == "splash":
        return library.splash_forward, library.splash_backward
    return [partial(f, lockstep=partitioned) for f in (blockwise.forward, blockwise.backward)]


def _attend(op: str, kernel: Callable[..., Any], *operands: Array, **params: Any) -> list[Array]:
    """Run `kernel`, which knows one batch dimension and a Mask, on the operands of `op`."""
    batch, gradient = operands[0].shape[:-3], op.endswith("_grad")
    q, k, v, *rest = (x.reshape(math.prod(batch), *x.shape[len(batch) :]) for x in operands)
    if q.size and k.size:
        mask_operands, saved = (rest[:-3], rest[-3:]) if gradient else (rest, [])
        mask = mask_of(op, mask_operands, q.shape[:1], q.shape[1], k.shape[1])
        results = kernel(q, k, v, mask, *saved, **params)
    elif gradient:
        results = [jnp.zeros_like(x) for x in (q, k, v)]
    else:
        results = jnp.zeros_like(q), jnp.full(q.shape[:-1], -jnp.inf, jnp.float32)
    return [x.reshape(*batch, *x.shape[1:]) for x in results]
