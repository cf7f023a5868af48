"""tokamax's Triton attention, for NVIDIA GPUs.

It lets each query see one range of keys. With the keys sorted by segment and then by position,
any Mask is such ranges. Only tokamax's private classes take ranges and give the log-sum-exp.
"""

from collections.abc import Callable
from functools import partial
from typing import Any

import jax.numpy as jnp
from jax import Array
from tokamax._src import config
from tokamax._src.ops.attention import base, triton, triton_vjp

from autopar.ops.attention.call import OPEN, Window
from autopar.ops.attention.mask import Mask, finite, reach
from autopar.ops.attention.packing import take

Reorder = Callable[[Array], Array]


def forward(
    q: Array,
    k: Array,
    v: Array,
    mask: Mask,
    *,
    scale: float,
    softcap: float | None = None,
    **masking: Any,
) -> Any:
    """`(out, lse)` for `[batch, tokens, heads, dim]`."""
    ranges, sort, _ = _ranges(mask, **masking)
    with config.cross_compile(True):  # The device has been checked, and may not be at hand.
        out, (peak, total) = triton.TritonFlashAttention()(
            q, sort(k), sort(v), **_options(scale, softcap, ranges), return_residuals=True
        )
    lse = peak + jnp.log(total)
    if ranges.k_end is not None or ranges.bool_mask is not None:
        sees = lse > -1e38  # A query that sees no key has the mean of some values.
        out, lse = jnp.where(sees.mT[..., None], out, 0), jnp.where(sees, lse, -jnp.inf)
    return out, lse.swapaxes(1, 2)


def backward(
    q: Array,
    k: Array,
    v: Array,
    mask: Mask,
    *saved: Array,
    scale: float,
    softcap: float | None = None,
    **masking: Any,
) -> Any:
    """`(dq, dk, dv)`, given `out`, `lse` and `dout`."""
    (out, lse, dout), (ranges, sort, restore) = saved, _ranges(mask, **masking)
    peak = finite(lse).swapaxes(1, 2)
    qkv = q, sort(k), sort(v)
    with config.cross_compile(True):
        bound = triton.TritonFlashAttention().bind(*qkv, **_options(scale, softcap, ranges))
        vjp = triton_vjp.TritonFlashAttentionVjp()
        grads = vjp((peak, jnp.ones_like(peak)), out, dout, *qkv, **bound.kwargs)
    return grads["q"], restore(grads["k"]), restore(grads["v"])


def _options(scale: float, softcap: float | None, ranges: Any) -> dict[str, Any]:
    logits = {"logits_scale": scale, "logits_soft_cap": softcap}
    return logits | {"mask": ranges, "precision": None}  # None is JAX's setting


def _ranges(
    mask: Mask, *, causal: bool, plain: bool, window: Window = OPEN, keep: Array | None = None
) -> tuple[Any, Reorder, Reorder]:
    """tokamax's mask, and the functions that put the keys in its order and back in their own."""
    tq, tk = mask.q_segment.shape[1], mask.k_segment.shape[1]
    if plain and (tq == tk or not causal) and window == OPEN:
        return base.Mask(keep, is_causal=causal), jnp.asarray, jnp.asarray
    order = jnp.lexsort((mask.k_position, mask.k_segment))
    queries, keys = mask.q_segment[:, None, :, None], mask.k_segment[:, None, None]
    ahead = mask.k_position[:, None, None] - mask.q_position[:, None, :, None]
    left, right = reach(causal, window)
    own, earlier = queries == keys, keys < queries  # XLA counts these without storing them.
    start = earlier if left is None else earlier | (own & (ahead < -left))
    end = earlier | (own if right is None else own & (ahead <= right))
    if keep is not None and keep.shape[-1] > 1 and not plain:
        keep = jnp.take_along_axis(keep, order[:, None, None], -1)
    ranges = base.Mask(keep, k_start=start.sum(-1, jnp.int32), k_end=end.sum(-1, jnp.int32))
    return ranges, partial(take, tokens=order), partial(take, tokens=jnp.argsort(order))
