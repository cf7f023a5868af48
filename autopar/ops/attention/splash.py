"""Splash attention, JAX's kernel for TPUs.

It skips the blocks that a table marks as dead. Without segments the table is a constant. With
them it is computed for each batch row as the program runs, and the kernel masks within a block by
segment and position, so no mask of tokens by tokens is ever held.
"""

from collections.abc import Callable
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
from jax import Array, lax

from autopar.ops.attention import residuals
from autopar.ops.attention.call import OPEN, Call, Window, round_up
from autopar.ops.attention.mask import Mask, live_blocks, pad_mask, pad_tokens, reach

LANES = 128
# The fused backward kernel does five matmuls for the seven of the separate ones, but writes a copy
# of dq for each block of keys. This bound keeps its memory linear in the number of tokens.
MOST_COPIES = 8


class Blocks(NamedTuple):
    q: int
    k: int
    fused: bool  # one backward kernel gives dq too


def blocks(tq: int, tk: int, dim: int, itemsize: int) -> Blocks:
    """Block sizes that fit the 16 MiB of VMEM that a kernel gets by default.

    MaxText's default is 512. Its recipes for v6e take 1,024 or 2,048 with the fused kernel, and
    raise the limit on VMEM.
    """
    row_bytes = round_up(dim, LANES) * itemsize

    def size(tokens: int) -> int:
        most = 1024 if tokens >= 2048 and row_bytes <= 256 else 512 if row_bytes <= 1024 else 128
        even = -(-tokens // -(-tokens // most))  # the least padding in the fewest blocks
        return round_up(even, LANES if even <= 512 else 2 * LANES)

    return Blocks(size(tq), size(tk), tk <= MOST_COPIES * size(tk))


def _all_see_a_key(tq: int, tk: int, window: Window) -> bool:
    """Without segments. `window` is what causality leaves of it."""
    left, right = window
    return (left is None or left >= 0) and (right is None or right >= tq - tk)


def _is_static(tq: int, tk: int, k_block: int, window: Window) -> bool:
    """Whether, without segments, a constant mask hides the padding and leaves each query a key."""
    hides_padding = tk % k_block == 0 or (window[1] is not None and window[1] <= 0)
    all_are_seen = tq == tk or window in (OPEN, (None, 0))
    return hides_padding and all_are_seen and _all_see_a_key(tq, tk, window)


def scratch(call: Call) -> int:
    """Bytes of the kernel's own operands and results, which are padded and have heads first."""
    dim = max(call.dim, call.v_dim)
    size = blocks(call.tq, call.tk, dim, call.dtype.itemsize)
    tq, tk = round_up(call.tq, size.q), round_up(call.tk, size.k)
    token = round_up(dim, LANES) * call.dtype.itemsize
    q, kv = tq * call.heads * token, 2 * tk * call.kv_heads * token
    if call.gradient:  # q, dout and dq; K, V and their gradients; lse and delta, 8 times each
        row = q * (2 + (tk // size.k if size.fused else 1)) + 2 * kv + tq * call.heads * 2 * 8 * 4
    else:  # q and out; K and V; lse, once for each lane
        row = 2 * q + kv + tq * call.heads * LANES * 4
    at_once = call.plain and _is_static(call.tq, call.tk, size.k, reach(call.causal, call.window))
    return row * (call.batch if at_once else 1)


def forward(q: Array, k: Array, v: Array, mask: Mask, *, scale: float, **options: Any) -> Any:
    """`(out, lse)`. Keys' positions must be their indices. `_run` has the options."""
    window = reach(options["causal"], options.get("window", OPEN))
    all_see_a_key = options.get("plain") and _all_see_a_key(q.shape[1], k.shape[1], window)

    def attend(kernel: Callable[..., Any], q: Array, k: Array, v: Array) -> Any:
        out, (lse,) = kernel(q * scale, k, v)
        if all_see_a_key:
            return out, lse
        # Splash masks by a huge negative score, so a query with no keys averages all the values.
        alone = lse < -1e38
        return jnp.where(alone[..., None], 0, out), jnp.where(alone, -jnp.inf, lse)

    return _run(attend, [q, k, v], [], mask, **options)


def backward(
    q: Array, k: Array, v: Array, mask: Mask, *saved: Array, scale: float, **options: Any
) -> Any:
    """`(dq, dk, dv)`, given `out`, `lse` and `dout`."""

    def gradients(kernel: Callable[..., Any], q: Array, k: Array, v: Array, *saved: Array) -> Any:
        out, lse, dout = saved
        lse = jnp.where(lse == -jnp.inf, 0, lse)
        dq, dk, dv = residuals.backward(kernel, (q * scale, k, v), out, lse, dout)
        return dq * scale, dk, dv

    return _run(gradients, [q, k, v], list(saved), mask, **options)


def _run(
    compute: Callable[..., Any],
    qkv: list[Array],
    saved: list[Array],
    mask: Mask,
    *,
    causal: bool,
    window: Window = OPEN,
    softcap: float | None = None,
    plain: bool = False,
    interpret: bool = False,
) -> Any:
    """`compute(kernel, *qkv, *saved)` on each batch row, as padded `[heads, tokens, ...]`.

    `plain` promises that `mask` says no more than `causal` and `window` do.
    """
    from jax.experimental.pallas.ops.tpu import splash_attention as splash  # slow to import

    (_, tq, heads, dim), tk = qkv[0].shape, qkv[1].shape[1]
    size = blocks(tq, tk, max(dim, qkv[2].shape[-1]), qkv[0].dtype.itemsize)
    band = reach(causal, window)
    static = plain and _is_static(tq, tk, size.k, band)
    # Where the tables are replaced, a mask of one block is enough to make the kernel from.
    shape = (round_up(tq, size.q), round_up(tk, size.k)) if static else (size.q, size.k)
    offset = (tk - tq) * static
    pattern: Any = splash.CausalMask(shape, offset) if causal else splash.FullMask(shape)
    if window != OPEN:
        if not static:  # That one block must not be empty, so the window moves to its diagonal.
            shift = -(band[0] or 0) if band[1] is None else band[1]
            mask = mask._replace(q_position=mask.q_position + shift)
            band = None if band[0] is None else band[0] + shift, None if band[1] is None else 0
        pattern = splash.LocalMask(shape, band, offset)
    step = size.k if size.k <= 512 else size.k // 2  # keys in one matmul
    sizes = splash.BlockSizes(
        block_q=size.q,
        block_kv=size.k,
        block_kv_compute=step,
        block_q_dkv=size.q,
        block_kv_dkv=size.k,
        block_kv_dkv_compute=step,
        block_q_dq=None if size.fused else size.q,
        block_kv_dq=None if size.fused else step,
        use_fused_bwd_kernel=size.fused,
    )
    kernel = splash.make_splash_mha_single_device(
        splash.MultiHeadMask([pattern] * heads),
        block_sizes=sizes,
        save_residuals=not saved,
        attn_logits_soft_cap=softcap,
        interpret=interpret,
    )

    def row(attend: Callable[..., Any], arrays: list[Array]) -> list[Array]:
        padded = zip(arrays, (size.q, size.k, size.k, size.q, size.q, size.q), strict=False)
        results = compute(attend, *(pad_tokens(x[None], n)[0].swapaxes(0, 1) for x, n in padded))
        lengths = (tq, tk, tk) if saved else (tq, tq)
        return [x.swapaxes(0, 1)[:n] for x, n in zip(results, lengths, strict=True)]

    def masked_row(arrays: list[Array], mask: Mask) -> list[Array]:
        skipping = type(kernel)(
            _tables(kernel.fwd_mask_info, mask, size.q, size.k, band, along=2),
            _tables(kernel.dq_mask_info, mask, size.q, step, band, along=2),
            _tables(kernel.dkv_mask_info, mask, size.q, size.k, band, along=1),
            **kernel.kwargs,
        )
        segments = splash.SegmentIds(mask.q_segment, mask.k_segment)
        return row(lambda *qkv: skipping(*qkv, segments), arrays)

    if static:
        return jax.vmap(lambda arrays: row(kernel, arrays))(qkv + saved)
    return lax.map(lambda each: masked_row(*each), (qkv + saved, pad_mask(mask, size.q, size.k)))


def _tables(info: Any, mask: Mask, q_block: int, k_block: int, window: Window, along: int) -> Any:
    """Splash's `info` for one row's `mask`, for a kernel whose inner loop runs `along` a table."""
    if info is None:
        return None
    live = live_blocks(Mask(*(x[None] for x in mask)), q_block, k_block, False, window)
    index = lax.broadcasted_iota(jnp.int32, live.shape, along)
    last = jnp.where(live, index, 0).max(along, keepdims=True)
    first = jnp.where(live, index, last).min(along, keepdims=True)
    return info._replace(
        block_mask=live.astype(jnp.int8),
        # The block to fetch. Before and after the live ones it stays the same, so none is fetched.
        data_next=jnp.clip(index, first, last).astype(jnp.int16),
        q_sequence=None if window == OPEN else mask.q_position,
    )
