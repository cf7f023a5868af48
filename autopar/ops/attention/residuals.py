"""Separate forward and backward kernels, out of a library's differentiable attention function.

What the backward kernels of cuDNN and splash attention need, the output and the float32
log-sum-exp, are leaves of the pytree that `jax.vjp` returns. `forward` reads them there.
`backward` puts ours in their place, and drops the forward kernel as dead code.
"""

from collections.abc import Callable
from typing import Any

import jax
import jax.numpy as jnp
from jax import Array
from jax.interpreters.partial_eval import dce_jaxpr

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


def forward(attend: Attend, qkv: tuple[Array, ...], rows: tuple[int, ...]) -> tuple[Array, Array]:
    leaves, _, out, lse = _pullback(attend, qkv, rows)
    return leaves[out], leaves[lse]


def backward(attend: Attend, qkv: tuple[Array, ...], out: Array, lse: Array, dout: Array) -> Any:
    def gradients() -> Any:
        leaves, tree, out_place, lse_place = _pullback(attend, qkv, lse.shape)
        leaves[out_place], leaves[lse_place] = out, lse
        return tree.unflatten(leaves)(dout)

    traced = jax.make_jaxpr(gradients)()
    jaxpr, _ = dce_jaxpr(traced.jaxpr, True)
    return jax.core.eval_jaxpr(jaxpr, traced.consts)
