"""Which kernel runs an attention op: the best that takes its shapes and that this JAX can lower."""

import warnings
from collections.abc import Callable, Iterator, Sequence
from contextlib import contextmanager
from functools import cache, partial
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
from jax import Array, lax
from jax.sharding import AbstractDevice, AbstractMesh, AxisType, PartitionSpec, use_abstract_mesh

from autopar import compat
from autopar.ops.attention import blockwise, cudnn, splash
from autopar.ops.attention.call import Call, round_up
from autopar.ops.attention.mask import Mask

# Each of cuDNN's rounds moves whole arrays, so past a few the Pallas kernel should be faster.
MOST_ROUNDS = 4


class Target(NamedTuple):
    """The device that a program is lowered for."""

    platform: str
    device: AbstractDevice | None
    capability: float | None  # of a GPU that is at hand; cuDNN compiles for no other


def target_of(platform: str, device: AbstractDevice | None = None, offline: bool = False) -> Target:
    if device and device.platform != {"cuda": "gpu"}.get(platform, platform):
        device = None
    gpu = _local_gpu() if platform == "cuda" and not offline else None
    if gpu and (not device or device.device_kind == gpu.device_kind):
        device = device or AbstractDevice(gpu.device_kind, None, "gpu")
        return Target(platform, device, float(gpu.compute_capability))
    return Target(platform, device, None)


def _local_gpu() -> Any:
    device = jax.local_devices()[0] if jax.default_backend() == "gpu" else None
    return device if device and "cuda" in device.client.platform_version else None


class Choice(NamedTuple):
    kernel: str
    reason: str | None = None  # why an accelerator gets a slower kernel than it could
    packed: int = 1  # segments in one of cuDNN's rounds
    second: str | None = None  # runs instead of cuDNN when the data does not suit it


def choose(call: Call, target: Target, partitioned: bool = False) -> Choice:
    """`partitioned` says that XLA has yet to split the op, as it has outside shard_map."""
    if target.platform == "cpu":
        return Choice("blockwise")
    if target.platform not in ("cuda", "tpu"):
        return Choice("blockwise", f"there is no kernel for {target.platform}")
    reasons = []
    for kernel in _candidates(call, target):
        if reason := _refusal(kernel, call, target) or _failure(Choice(kernel), call, target):
            reasons.append(reason)
        elif partitioned:
            reasons.append(f"XLA cannot split {kernel} over devices; use parallelize or shard_map")
            break
        elif kernel == "cudnn" and not call.plain:
            return _by_segments(call, target)
        else:
            return Choice(kernel, "; ".join(reasons) or None)
    return Choice("blockwise", "; ".join(dict.fromkeys(reasons)))


def _candidates(call: Call, target: Target) -> list[str]:
    """The accelerator's kernels, best first. To pass over one of them needs a reason."""
    if target.capability and target.platform == "cuda" and suits_cudnn(call, _is_hopper(target)):
        return ["cudnn", "pallas"]
    return {"cuda": ["pallas"], "tpu": ["splash"]}.get(target.platform, [])


def _by_segments(call: Call, target: Target) -> Choice:
    """How cuDNN takes segments, and which kernel takes the rows that it cannot or should not."""
    choice = Choice("cudnn", packed=cudnn.most_packed(call) if _is_hopper(target) else 1)
    if choice.packed > 1 and (failure := _failure(choice, call, target)):
        choice = Choice("cudnn", f"it takes one segment at a time, as {failure}")
    if 0 < call.bounds <= MOST_ROUNDS * choice.packed + 1 and not _may_misalign(call):
        return choice
    if not (no := _refusal("pallas", call, target) or _failure(Choice("pallas"), call, target)):
        return choice._replace(second="pallas")
    if _may_misalign(call):
        reason = f"queries that are packed unlike their keys get the blockwise kernel, as {no}"
        return choice._replace(reason=reason, second="blockwise")
    return choice


def is_old_gpu(target: Target) -> bool:
    # Tesla was the name of NVIDIA's data-centre GPUs until Ampere.
    named = target.device is not None and "Tesla" in target.device.device_kind
    return named or (target.capability or 8) < 8


def _is_hopper(target: Target) -> bool:
    return (target.capability or 0) >= 9


def _may_misalign(call: Call) -> bool:
    return call.causal and call.op == "flash_attn_unpadded"


def _refusal(kernel: str, call: Call, target: Target) -> str | None:
    """Why a kernel does not take these shapes on this device."""
    if kernel == "splash":
        if call.dtype not in (jnp.bfloat16, jnp.float32):
            return f"splash attention takes bfloat16 or float32, not {call.dtype}"
        if call.causal and call.op == "masked_attention":
            return "splash attention takes a key's index for its position, and a Mask gives its own"
        return None
    if is_old_gpu(target):
        return "the GPU kernels need compute capability 8.0"
    if kernel == "cudnn":
        return None
    if call.dtype not in (jnp.bfloat16, jnp.float16, jnp.float32):
        return f"the GPU kernel takes bfloat16, float16 or float32, not {call.dtype}"
    if call.dim > 128:
        return f"the GPU kernel takes head dims up to 128, not {call.dim}"
    if max(call.batch, call.heads) >= 2**16:
        return "a GPU's grid holds at most 65,535 batch rows and as many heads"
    return None


def suits_cudnn(call: Call, hopper: bool = True) -> bool:
    # cuDNN aligns a causal mask at the start, which is the end only for equal lengths.
    diagonal = call.tq == call.tk and call.op in ("flash_attention", "flash_attn_unpadded")
    return (
        call.dtype in (jnp.bfloat16, jnp.float16)
        and call.dim in range(8, 257 if hopper else 129, 8)
        and min(call.tq, call.tk) > 1
        and (diagonal or not call.causal)
    )


def _failure(choice: Choice, call: Call, target: Target) -> str | None:
    """Why this JAX cannot lower a kernel, forward or backward. A small call is enough to tell."""
    small = call._replace(gradient=False, bounds=0, batch=1, tq=128, tk=128, heads=2, kv_heads=1)
    return _try_lowering(choice, small, target)


@cache
def _try_lowering(choice: Choice, call: Call, target: Target) -> str | None:
    def both(q: Array, k: Array, ids: Array) -> Any:
        forward, backward = implementation(choice, call)
        operands, params = (q, k, k, Mask(*[ids] * 4)), {"scale": 1.0, "causal": call.causal}
        return backward(*operands, *forward(*operands, **params), q, **params)

    q, k = (jax.ShapeDtypeStruct((1, call.tq, n, call.dim), call.dtype) for n in (2, 1))
    try:
        with warnings.catch_warnings(action="ignore"), one_device(target) as isolate:
            traced = jax.jit(isolate(both)).trace(q, k, jax.ShapeDtypeStruct(q.shape[:2], "int32"))
            traced.lower(lowering_platforms=(target.platform,))
    except Exception as error:  # A back end that has gone or changed can fail in any way.
        name = "packed " * (choice.packed > 1) + choice.kernel
        cause = f"{type(error).__name__}: {error}".splitlines()[0].rstrip(".")
        return f"this JAX cannot lower the {name} kernel ({cause})"
    return None


@contextmanager
def one_device(target: Target) -> Iterator[Callable[..., Any]]:
    """Swap the mesh for one of a single device, and yield a shard_map over that.

    It lowers to nothing, but whatever surrounds the op, a kernel inside finds what it needs: no
    varying axes to declare, no partitioning to do, and a device to name.
    """
    names, device = jax.sharding.get_abstract_mesh().axis_names or ("device",), target.device
    if target.platform == "cuda" and not device:
        device = AbstractDevice("NVIDIA H100", None, "gpu")  # XLA compiles Triton's IR later.
    one = AbstractMesh(
        (1,) * len(names), names, (AxisType.Auto,) * len(names), abstract_device=device
    )
    whole = PartitionSpec()
    no_mesh = use_abstract_mesh(AbstractMesh((), ()))  # Only so may it shrink.
    with compat.no_mesh_is_set(), no_mesh, use_abstract_mesh(one):
        yield partial(jax.shard_map, in_specs=whole, out_specs=whole, check_vma=False)


def implementation(
    choice: Choice, call: Call, partitioned: bool = False
) -> Sequence[Callable[..., Any]]:
    """The forward and backward functions, which take one batch dimension and a Mask."""
    if choice.kernel == "pallas":
        from autopar.ops.attention import triton  # Pallas is slow to import, and CPUs need none.

        return triton.forward, triton.backward
    if choice.kernel == "splash":
        return [partial(f, plain=call.plain) for f in (splash.forward, splash.backward)]
    if choice.kernel == "blockwise":
        return [partial(f, lockstep=partitioned) for f in (blockwise.forward, blockwise.backward)]
    if call.plain:
        return cudnn.dense_forward, cudnn.dense_backward
    firsts = [partial(f, packed=choice.packed) for f in (cudnn.forward, cudnn.backward)]
    if not choice.second:
        return firsts

    def either(first: Any, second: Any, *operands: Any, **params: Any) -> Any:
        mask = operands[3]
        suits = cudnn.aligned(mask) if _may_misalign(call) else jnp.array(True)
        if choice.second == "pallas":
            suits &= cudnn.segment_count(mask) <= MOST_ROUNDS * choice.packed
        return lax.cond(suits, partial(first, **params), partial(second, **params), *operands)

    seconds = implementation(Choice(choice.second), call)
    return [partial(either, *pair) for pair in zip(firsts, seconds, strict=True)]


def scratch_bytes(call: Call, platform: str) -> int:
    """What the op holds while it runs, beyond its operands and results.

    It asks nothing of this machine, so that a plan is the same wherever it is made. A GPU is taken
    to be a Hopper that is at hand.
    """
    if 0 in (call.batch, call.tq, call.tk, call.heads):
        return 0
    target = Target(platform, None, 9.0)
    taking = (name for name in _candidates(call, target) if not _refusal(name, call, target))
    sizes = {"cudnn": cudnn.scratch, "pallas": _pallas_scratch, "splash": splash.scratch}
    return sizes.get(next(taking, ""), blockwise.scratch)(call)


def _pallas_scratch(call: Call) -> int:
    """Copies where tokens or the head dim need padding. It is here as Triton may not import."""

    def padded(tokens: int, heads: int, block: int) -> int:
        size = round_up(tokens, block) * round_up(call.dim, 16)
        return heads * size * call.dtype.itemsize * (size > tokens * call.dim)

    q = padded(call.tq, call.heads, 64 if call.gradient else 128)
    kv, lse = 2 * padded(call.tk, call.kv_heads, 64), call.tq * call.heads * 4
    if call.gradient:  # q, dout, K and V; and dq or else dk and dv, as two kernels run in turn
        return call.batch * (2 * q + kv + max(q, kv) + 2 * lse)
    return call.batch * (2 * q + kv + lse)
