"""The two attention functions that users call, and the checks of their arguments."""

import math
import os
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array
from jax.typing import ArrayLike

from autopar.errors import AutoparError
from autopar.ops.attention.call import OPEN, Window
from autopar.ops.attention.choice import KERNELS
from autopar.ops.attention.mask import NO_KEY
from autopar.ops.attention.primitives import flash_attention_p, flash_attn_unpadded_p, with_sinks
from autopar.ops.primitive import as_array, as_flag, as_int, bind


def flash_attention(
    q: ArrayLike,
    k: ArrayLike,
    v: ArrayLike,
    *,
    segment_ids: ArrayLike | None = None,
    scale: float | None = None,
    causal: bool = False,
    window: Window | None = None,
    softcap: float | None = None,
    sinks: ArrayLike | None = None,
    mask: ArrayLike | None = None,
    bias: ArrayLike | None = None,
    segment_length: int | None = None,
    max_segments: int | None = None,
    kernel: str | None = None,
) -> Array:
    """Softmax attention in memory linear in the number of tokens.

    Args:
        q: `[batch, seq, heads, dim]`.
        k, v: `[batch, key seq, kv_heads, dim]`. Query head h uses K/V head
            `h // (heads // kv_heads)`. `v` may have a dim of its own.
        segment_ids: integers `[batch, seq]`. A token sees only tokens with its own id.
        scale: multiplies the scores; by default `dim ** -0.5`.
        causal: query i sees key j only if `j <= i + key seq - seq`.
        window: `(left, right)`. The query at `p = i + key seq - seq` sees key j only if
            `p - left <= j <= p + right`. None leaves a side open.
        softcap: the scaled scores become `softcap * tanh(scores / softcap)`.
        sinks: floats `[heads]`. One more logit for each head, which takes weight and has no value.
        mask: bools that broadcast to `[batch, heads, seq, key seq]`, True where a key is seen.
        bias: floats that broadcast likewise, added to the scores after `softcap`.
        segment_length: how long a token's segment is on average, for the planner's count of FLOPs.
            It changes no value. By default, the whole row.
        max_segments: the most different ids in a row. With it, cuDNN needs no loop around it, and
            gives NaN for a row that has more.
        kernel: the name of the kernel to run; by default $AUTOPAR_ATTENTION_KERNEL, or the best.

    Returns:
        An array like `q`, with `v`'s dim. A query that sees no key gives 0.
    """
    op = "flash_attention"
    operands = q, k, _ = _checked_qkv(op, q, k, v)
    params = _checked_params(op, scale, causal, q.shape[-1], kernel)
    params |= _counts(op, segment_length=segment_length)
    if window is not None:
        params |= _checked_window(op, window, params["causal"], q.shape[-3], k.shape[-3])
    if softcap is not None:
        params["softcap"] = _number(softcap)
        if not 0 < params["softcap"] < math.inf:
            raise AutoparError(
                f"{op}: softcap must be a finite Python number above 0, or None, not {softcap!r}."
            )
    more = []
    if segment_ids is not None:
        ids = _checked_integers(op, "segment_ids", segment_ids, q.shape[:-3])
        if not ids.shape[-1] == q.shape[-3] == k.shape[-3]:
            raise AutoparError(
                f"{op}: segment_ids has {ids.shape[-1]} tokens, q {q.shape[-3]} and k "
                f"{k.shape[-3]}; all must be equal. For queries and keys that are packed "
                "differently, use flash_attn_unpadded."
            )
        more.append(ids)
        params |= _counts(op, max_segments=max_segments)
    for name, given in (("mask", mask), ("bias", bias)):
        if given is not None:
            more.append(_checked_pairs(op, name, given, q, k))
            params["arrays"] = (*params.get("arrays", ()), name)
    if sinks is None:
        out: Array = bind(flash_attention_p, *operands, *more, **params)[0]
        return out
    sinks = as_array(op, "sinks", sinks)
    if sinks.shape != q.shape[-2:-1] or not jnp.issubdtype(sinks.dtype, jnp.floating):
        raise AutoparError(
            f"{op}: sinks must hold one float for each of the {q.shape[-2]} query heads, not "
            f"{sinks.dtype} of shape {sinks.shape}."
        )
    return with_sinks(sinks, *operands, *more, **params)


def flash_attn_unpadded(
    q: ArrayLike,
    k: ArrayLike,
    v: ArrayLike,
    cu_seqlens_q: ArrayLike,
    cu_seqlens_k: ArrayLike,
    *,
    scale: float | None = None,
    causal: bool = False,
    segment_length: int | None = None,
    kernel: str | None = None,
) -> Array:
    """Attention within each of several sequences that are packed end to end.

    Args:
        q: `[..., tokens, heads, dim]`.
        k, v: `[..., key tokens, kv_heads, dim]`. Query head h uses K/V head
            `h // (heads // kv_heads)`. `v` may have a dim of its own.
        cu_seqlens_q, cu_seqlens_k: integers `[..., segments + 1]` that never decrease. Segment s
            holds the tokens from `cu[s]` up to `cu[s + 1]`; repeat the last entry to pad.
        scale: multiplies the scores; by default `dim ** -0.5`.
        causal: in a segment, query i sees key j only if `j <= i + len_k - len_q`.
        segment_length, kernel: as in `flash_attention`.

    Returns:
        An array like `q`, with `v`'s dim. A query that sees no key, or lies in no segment, gives 0.
    """
    op = "flash_attn_unpadded"
    operands = q, k, _ = _checked_qkv(op, q, k, v)
    params = _checked_params(op, scale, causal, q.shape[-1], kernel)
    params |= _counts(op, segment_length=segment_length)
    cu_q = _checked_bounds(op, "cu_seqlens_q", cu_seqlens_q, q)
    cu_k = _checked_bounds(op, "cu_seqlens_k", cu_seqlens_k, k)
    if cu_q.shape != cu_k.shape:
        raise AutoparError(
            f"{op}: cu_seqlens_q has {cu_q.shape[-1] - 1} segments and cu_seqlens_k has "
            f"{cu_k.shape[-1] - 1}. Give both the same number; a segment may be empty."
        )
    out: Array = bind(flash_attn_unpadded_p, *operands, cu_q, cu_k, **params)[0]
    return out


def _checked_qkv(op: str, q: ArrayLike, k: ArrayLike, v: ArrayLike) -> tuple[Array, Array, Array]:
    q, k, v = as_array(op, "q", q), as_array(op, "k", k), as_array(op, "v", v)
    got = f"{op}: got q {q.shape}, k {k.shape} and v {v.shape}"
    if q.ndim < 3 or k.ndim != q.ndim or k.shape[:-1] != v.shape[:-1]:
        raise AutoparError(
            f"{got}. Each must be [..., tokens, heads, dim], and v shaped like k but for its dim."
        )
    if (
        q.shape[:-3] != k.shape[:-3]
        or q.shape[-1] != k.shape[-1]
        or 0 in (q.shape[-1], v.shape[-1])
    ):
        raise AutoparError(f"{got}. They must share their batch dimensions and a head dim above 0.")
    if k.shape[-2] == 0 or q.shape[-2] % k.shape[-2]:
        raise AutoparError(
            f"{got}. The {q.shape[-2]} query heads must be a multiple of the "
            f"{k.shape[-2]} K/V heads."
        )
    if not (q.dtype == k.dtype == v.dtype and jnp.issubdtype(q.dtype, jnp.floating)):
        raise AutoparError(
            f"{op}: q, k and v are {q.dtype}, {k.dtype} and {v.dtype}. "
            "Cast them to one floating-point type."
        )
    return q, k, v


def _number(given: Any) -> float:
    try:
        return float(given)
    except (TypeError, ValueError):
        return math.nan


def _checked_window(op: str, window: Any, causal: bool, tq: int, tk: int) -> dict[str, Any]:
    """The params `causal` and `window`, in one form for all that mean the same."""
    if not isinstance(window, tuple | list) or len(window) != 2:
        raise AutoparError(
            f"{op}: window must be a pair (left, right), not {window!r}. For the last n tokens, "
            "the query's own included, pass (n - 1, 0)."
        )
    left, right = (None if n is None else as_int(op, "a side of window", n) for n in window)
    if left is not None and right is not None and left + right < 0:
        raise AutoparError(f"{op}: window {window} holds no key. For an open side, pass None.")
    if causal:
        right = min(right or 0, 0)
    causal = right == 0
    left = None if left is None or left >= tk - 1 else max(left, -tq)
    right = None if not right or right >= tq - 1 else max(right, -tk)
    return {"causal": causal} | ({} if (left, right) == OPEN else {"window": (left, right)})


def _checked_pairs(op: str, name: str, given: ArrayLike, q: Array, k: Array) -> Array:
    """The mask or the bias, with as many dimensions as the scores."""
    x, scores = as_array(op, name, given), (*q.shape[:-3], q.shape[-2], q.shape[-3], k.shape[-3])
    if not jnp.issubdtype(x.dtype, jnp.bool if name == "mask" else jnp.floating):
        raise AutoparError(
            f"{op}: {name} is {x.dtype}. A mask holds bools, True where a key is seen, and a bias "
            "holds floats that are added to the scores."
        )
    shape = (1,) * (len(scores) - x.ndim) + x.shape
    if x.ndim > len(scores) or any(n not in (1, m) for n, m in zip(shape, scores, strict=True)):
        raise AutoparError(
            f"{op}: {name} has shape {x.shape}, which does not broadcast to [..., heads, q tokens, "
            f"k tokens] = {scores}. For one of [batch, k tokens], pass {name}[:, None, None]."
        )
    return x.reshape(shape)


def _checked_params(op: str, scale: Any, causal: Any, dim: int, kernel: Any) -> dict[str, Any]:
    factor = dim**-0.5 if scale is None else _number(scale)
    if not math.isfinite(factor):
        raise AutoparError(
            f"{op}: scale must be a finite Python number, not {scale!r}. "
            "To scale by a traced value, multiply q by it."
        )
    params = {"scale": factor, "causal": as_flag(op, "causal", causal)}
    names = sorted({name for each in KERNELS.values() for name in each})
    given = "AUTOPAR_ATTENTION_KERNEL" if kernel is None else "kernel"
    if kernel is None and not (kernel := os.environ.get(given)):
        return params
    if kernel not in names:
        raise AutoparError(f"{op}: {given} must be one of {', '.join(names)}, not {kernel!r}.")
    return params | {"kernel": kernel}


def _counts(op: str, **given: Any) -> dict[str, int]:
    """Those that are not None. An op has no others, so that saved plans still match it."""
    counts = {name: as_int(op, name, n) for name, n in given.items() if n is not None}
    for name, count in counts.items():
        if count < 1:
            raise AutoparError(f"{op}: {name} must be 1 or more, not {count}.")
    return counts


def _checked_integers(op: str, name: str, given: ArrayLike, batch: tuple[int, ...]) -> Array:
    """`given` as int32 `[*batch, n]`."""
    x = as_array(op, name, given)
    if not jnp.issubdtype(x.dtype, jnp.integer):
        raise AutoparError(f"{op}: {name} must hold integers, not {x.dtype}.")
    leading = zip(x.shape[-2::-1], batch[::-1], strict=False)
    if not 1 <= x.ndim <= len(batch) + 1 or any(own not in (1, size) for own, size in leading):
        raise AutoparError(
            f"{op}: {name} has shape {x.shape}. It needs one last dimension, after dimensions "
            f"that broadcast to q's batch dimensions {batch}."
        )
    if isinstance(given, np.ndarray) and not ((given > NO_KEY) & (given < 2**31)).all():
        raise AutoparError(f"{op}: {name} must lie between {NO_KEY + 1} and {2**31 - 1}.")
    return jnp.broadcast_to(x.astype(jnp.int32), (*batch, x.shape[-1]))


def _checked_bounds(op: str, name: str, given: ArrayLike, packed: Array) -> Array:
    bounds = _checked_integers(op, name, given, packed.shape[:-3])
    if bounds.shape[-1] == 0:
        raise AutoparError(f"{op}: {name} is empty. It needs one entry more than it has segments.")
    # Traced values cannot be read, nor can those of other processes.
    unreadable = any(
        isinstance(x, jax.core.Tracer) or not getattr(x, "is_fully_addressable", True)
        for x in jax.tree.leaves(given)
    )
    if not unreadable:
        values, tokens = np.asarray(given).astype(np.int64), packed.shape[-3]
        if (np.diff(values, prepend=0, append=tokens) < 0).any():
            raise AutoparError(
                f"{op}: {name} must rise from 0 or more to at most the {tokens} tokens, but is "
                f"{values}. Pass running totals of the lengths, and repeat the last one to pad."
            )
    return bounds
