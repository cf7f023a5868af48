"""cuDNN and splash attention, behind the same `forward` and `backward` as the other kernels.

JAX offers both only as differentiable functions. What their backward kernels need, the output and
the float32 log-sum-exp, are leaves of the pytree that `jax.vjp` returns. `_forward` reads them
there. `_backward` puts ours in their place, and drops the forward kernel as dead code.
"""

from collections.abc import Callable
from functools import partial
from typing import Any

import jax
import jax.numpy as jnp
from jax import Array
from jax.interpreters.partial_eval import dce_jaxpr

from autopar.ops.attention.mask import Mask, pad_mask, pad_tokens

Attend = Callable[[Array, Array, Array], Array]


def _pullback(attend: Attend, qkv: tuple[Array, ...], rows: tuple[int, ...]) -> Any:
    """The pullback, flattened, and where the output and the log-sum-exp are among its leaves."""
    out, pullback = jax.vjp(attend, *qkv)
    leaves, tree = jax.tree.flatten(pullback)

    def place(shape: tuple[int, ...], dtype: Any) -> int:
        made = [(n, x) for n, x in enumerate(leaves) if not any(x is given for given in qkv)]
        found = [n for n, x in made if (jnp.shape(x), jnp.result_type(x)) == (shape, dtype)]
        if len(found) != 1:
            raise NotImplementedError(f"it saves {len(found)} arrays of shape {shape}, not one")
        return found[0]

    return leaves, tree, place(out.shape, out.dtype), place(rows, jnp.dtype(jnp.float32))


def _forward(attend: Attend, qkv: tuple[Array, ...], rows: tuple[int, ...]) -> tuple[Array, Array]:
    leaves, _, out, lse = _pullback(attend, qkv, rows)
    return leaves[out], leaves[lse]


def _backward(attend: Attend, qkv: tuple[Array, ...], out: Array, lse: Array, dout: Array) -> Any:
    def gradients() -> Any:
        leaves, tree, out_place, lse_place = _pullback(attend, qkv, lse.shape)
        leaves[out_place], leaves[lse_place] = out, lse
        return tree.unflatten(leaves)(dout)

    traced = jax.make_jaxpr(gradients)()
    jaxpr, _ = dce_jaxpr(traced.jaxpr, True)
    return jax.core.eval_jaxpr(jaxpr, traced.consts)


def _cudnn(scale: float, causal: bool) -> Attend:
    attend = jax.nn.dot_product_attention
    return partial(attend, scale=scale, is_causal=causal, implementation="cudnn")


def cudnn_forward(
    q: Array, k: Array, v: Array, mask: Mask, *, scale: float, causal: bool
) -> tuple[Array, Array]:
    """Dense attention only: `mask` must say no more than `causal` does."""
    batch, tokens, heads, _ = q.shape
    out, lse = _forward(_cudnn(scale, causal), (q, k, v), (batch, heads, tokens))
    return out, lse.swapaxes(1, 2)


def cudnn_backward(
    q: Array, k: Array, v: Array, mask: Mask, *saved: Array, scale: float, causal: bool
) -> Any:
    out, lse, dout = saved
    return _backward(_cudnn(scale, causal), (q, k, v), out, lse.swapaxes(1, 2), dout)


def _splash_block(tokens: int) -> int:
    return 512 if tokens > 1024 else 128


def _heads_first(x: Array) -> Array:
    return pad_tokens(x, _splash_block(x.shape[1])).swapaxes(1, 2)


def _splash(q: Array, k: Array, mask: Mask, causal: bool, interpret: bool) -> Attend:
    """Splash on padded `[batch, heads, tokens, dim]`.

    Its causal mask is static: it reads `mask`'s segments, and takes positions to be token indices
    aligned at the end.
    """
    from jax.experimental.pallas.ops.tpu import splash_attention as splash  # slow to import

    (_, tq, heads, _), tk = q.shape, k.shape[1]
    bq, bk = _splash_block(tq), _splash_block(tk)
    mask = pad_mask(mask, bq, bk)
    shape = (mask.q_segment.shape[1], mask.k_segment.shape[1])
    static = splash.CausalMask(shape, offset=tk - tq) if causal else splash.FullMask(shape)
    sizes = splash.BlockSizes(
        block_q=bq, block_kv=bk, block_q_dkv=bq, block_kv_dkv=bk, block_q_dq=bq, block_kv_dq=bk
    )
    kernel = splash.make_splash_mha_single_device(
        splash.MultiHeadMask([static] * heads), block_sizes=sizes, interpret=interpret
    )
    segments = splash.SegmentIds(mask.q_segment, mask.k_segment)
    return lambda q, k, v: jax.vmap(kernel)(q, k, v, segments)


def splash_forward(
    q: Array, k: Array, v: Array, mask: Mask, *, scale: float, causal: bool, interpret: bool = False
) -> tuple[Array, Array]:
    qkv = tuple(map(_heads_first, (q * scale, k, v)))
    results = _forward(_splash(q, k, mask, causal, interpret), qkv, qkv[0].shape[:-1])
    out, lse = (x.swapaxes(1, 2)[:, : q.shape[1]] for x in results)
    # Splash masks by a huge negative score, so a query with no keys averages all the values.
    alone = lse < -1e38
    return jnp.where(alone[..., None], 0, out), jnp.where(alone, -jnp.inf, lse)


def splash_backward(
    q: Array,
    k: Array,
    v: Array,
    mask: Mask,
    *saved: Array,
    scale: float,
    causal: bool,
    interpret: bool = False,
) -> Any:
    out, lse, dout = map(_heads_first, saved)
    qkv = tuple(map(_heads_first, (q * scale, k, v)))
    attend = _splash(q, k, mask, causal, interpret)
    grads = _backward(attend, qkv, out, jnp.where(lse == -jnp.inf, 0, lse), dout)
    dq, dk, dv = (g.swapaxes(1, 2)[:, : x.shape[1]] for g, x in zip(grads, (q, k, v), strict=True))
    return dq * scale, dk, dv
