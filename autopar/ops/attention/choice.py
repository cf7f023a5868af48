"""Which kernel runs an attention op: the best that takes its shapes, lowers and compiles."""

import importlib
import math
from collections.abc import Callable
from functools import cache, partial
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp

from autopar import compat
from autopar.ops.attention import cudnn
from autopar.ops.attention.call import Call, call_of
from autopar.ops.attention.mask import Mask
from autopar.ops.attention.stand_in import StandIn
from autopar.ops.target import AMPERE, HOPPER, Target, failure, why_no_tokamax

# Best first. Ours comes before tokamax's, whose backward pass does not skip other segments.
KERNELS = {
    "gpu": ("cudnn", "pallas", "tokamax", "blockwise"),
    "tpu": ("splash", "blockwise"),
    "cpu": ("blockwise",),
}

# Which of a Call's `features` each fused kernel takes. Only ours adds a bias as plain code does:
# the others take a huge negative logit for a masked one, or keep a log-sum-exp that it swamps.
_TAKES = {
    "cudnn": {"window", "mask array", "narrower or wider v"},
    "pallas": {"window", "mask array", "narrower or wider v", "soft cap", "bias"},
    "tokamax": {"window", "mask array", "narrower or wider v", "soft cap"},
    "splash": {"window", "narrower or wider v", "soft cap"},
}


class Choice(NamedTuple):
    kernel: str
    reason: str | None = None  # why an accelerator gets a slower kernel than it could


def choose(call: Call, target: Target, partitioned: bool = False, tried: bool = True) -> Choice:
    """The kernel. If the call asks for one that cannot run, it is `blockwise`, with the reason.

    Args:
        partitioned: whether XLA has yet to split the op, as it has outside shard_map.
        tried: whether to lower and compile a small call of a kernel before it is trusted.
    """
    if call.kernel == "blockwise" or (target.platform == "cpu" and not call.kernel):
        return Choice("blockwise")
    fused = KERNELS.get({"cuda": "gpu"}.get(target.platform, target.platform), ())[:-1]
    if not (candidates := [name for name in fused if call.kernel in (None, name)]):
        return Choice("blockwise", f"{target.platform} has no {call.kernel or 'fused'} kernel")
    refusals, failures = [], []
    for kernel in candidates:
        if reason := _refusal(kernel, call, target):
            refusals.append(reason)
        elif partitioned:
            reason = f"XLA cannot split {kernel} over devices; use parallelize or shard_map"
            return Choice("blockwise", reason)
        elif tried and (reason := _failure(kernel, _small(call), target)):
            failures.append(reason)
        else:
            return Choice(kernel, "; ".join(failures) or None)
    return Choice("blockwise", "; ".join(dict.fromkeys(failures + refusals)))


def _refusal(kernel: str, call: Call, target: Target) -> str | None:
    """Why a kernel does not take these shapes on this device, or is not installed."""
    if lacks := call.features - _TAKES[kernel]:
        return f"{kernel} takes no {min(lacks)}"
    if kernel == "splash":
        if call.dtype not in (jnp.bfloat16, jnp.float32):
            return f"splash attention takes bfloat16 or float32, not {call.dtype}"
        if call.causal and call.op == "masked_attention":
            return "splash attention takes a key's index for its position, and a Mask gives its own"
        return None
    if target.generation < AMPERE:
        return "the GPU kernels need compute capability 8.0"
    if kernel == "cudnn":
        return cudnn.refusal(call, target)
    if call.dtype not in (jnp.bfloat16, jnp.float16, jnp.float32):
        return f"{kernel} takes bfloat16, float16 or float32, not {call.dtype}"
    is_roomy = kernel == "tokamax" or (target.generation == HOPPER and call.dtype.itemsize == 2)
    if (dim := max(call.dim, call.v_dim)) > (widest := 256 if is_roomy else 128):
        return f"{kernel} takes head dims up to {widest}, not {dim}"
    if any(math.prod(shape) >= 2**31 for shape in (call.mask, call.bias) if shape):
        return f"{kernel} takes a mask or bias of fewer than 2**31 elements"
    if kernel == "tokamax":
        if call.softcap and call.gradient:
            return "tokamax has no gradient for a soft cap"
        return why_no_tokamax("autopar.ops.attention.tokamax")
    if max(call.batch, call.heads) >= 2**16:
        return "pallas takes at most 65,535 batch rows and as many heads"
    return None if compat.PALLAS_HAS_TRITON else "pallas needs a JAX before 0.12.2"


def _small(call: Call) -> Call:
    """A call that is quick to compile, and takes the same path through a kernel."""
    kv_heads, tq = 1 if call.heads > call.kv_heads else 2, 128 + call.tq % 2
    tk = tq if call.tq == call.tk else 256 + call.tk % 2
    few = call._replace(segments=call.segments and min(call.segments, 2), kernel=None)
    mask, bias = (
        shape and tuple(n if m > 1 else 1 for n, m in zip((1, 2, tq, tk), shape, strict=True))
        for shape in (call.mask, call.bias)
    )
    return few._replace(batch=1, tq=tq, tk=tk, heads=2, kv_heads=kv_heads, mask=mask, bias=bias)


@cache
def _failure(kernel: str, call: Call, target: Target, stand_in: bool = True) -> str | None:
    """Why a kernel fails to lower, or to compile if there is a device to compile for."""
    array: Any = jax.ShapeDtypeStruct
    q = array((1, call.tq, call.heads, call.dim), call.dtype)
    k = array((1, call.tk, call.kv_heads, call.dim), call.dtype)
    mask = Mask(*(array(x.shape[:2], "int32") for x in (q, q, k, k)))
    v, out = (array((*x.shape[:-1], call.v_dim), call.dtype) for x in (k, q))
    saved = [out, array(q.shape[:-1] + (2,) * bool(call.bias), "float32"), out] * call.gradient
    given = ("keep", call.mask, "bool"), ("bias", call.bias, "float32")
    arrays = {name: array(shape, dtype) for name, shape, dtype in given if shape}

    def run(operands: Any, arrays: Any) -> Any:
        return implementation(kernel, call, target, 1.0, stand_in=stand_in)(*operands, **arrays)

    error = failure(kernel, target, run, (q, k, v, mask, *saved), arrays)
    return error and f"the {kernel} kernel fails to compile ({error})"


def implementation(
    kernel: str,
    call: Call,
    target: Target,
    scale: float,
    partitioned: bool = False,
    stand_in: bool = True,
) -> Callable[..., Any]:
    """The function of `(q, k, v, mask)`, or for a gradient of those and `(out, lse, dout)`. If the
    call has a mask array or a bias, it also takes them as `keep` and `bias`."""
    name = "backward" if call.gradient else "forward"
    if kernel == "cudnn":
        is_absent = stand_in and _lacks_cudnn(target)
        calls = StandIn(call) if is_absent else cudnn.Library(scale, call)
        return partial(getattr(cudnn, name), call, calls)
    params = {"scale": scale, "causal": call.causal, "window": call.window, "softcap": call.softcap}
    own = {"blockwise": {"lockstep": partitioned, "dbias": call.dbias}, "pallas": {}}
    # Imported only now, since the Triton kernels are slow to import and may be missing.
    module = importlib.import_module(f"{__package__}.{'triton' if kernel == 'pallas' else kernel}")
    return partial(getattr(module, name), **params, **own.get(kernel, {"plain": call.plain}))


def _lacks_cudnn(target: Target) -> bool:
    """Whether this is an offline compiler that cannot compile even cuDNN's plainest call."""
    if target.device is None or target.is_live:
        return False
    shapes = [jax.ShapeDtypeStruct((1, 128, 2, 64), "bfloat16")] * 3
    plainest = call_of("flash_attention", shapes, {"causal": False})
    return _failure("cudnn", plainest, target, stand_in=False) is not None
