"""The decoder. Training and cached decoding share it, and differ in how queries meet keys.

In the einsums: b batch, s sequence, m hidden width, h heads, d head dimension, f MLP width,
v vocabulary.
"""

from collections.abc import Callable
from typing import Any

import jax
import jax.numpy as jnp
from jax import Array
from jax.typing import DTypeLike

from autopar.models.qwen2_vl.config import TextConfig
from autopar.models.qwen2_vl.layers import (
    frequencies,
    linear,
    rms_norm,
    rotary,
    rotate,
    scan_layers,
)
from autopar.models.qwen2_vl.weights import Params

# (q, k, v, this layer's slice of `memory`) -> the attended values
Attend = Callable[[Array, Array, Array, Any], Array]


def embed(params: Params, ids: Array, dtype: DTypeLike) -> Array:
    with jax.named_scope("text/embed"):
        return jnp.take(params["embed"], ids, axis=0, mode="clip").astype(dtype)


def place_vision_tokens(x: Array, vision_tokens: Array, index: Array) -> Array:
    """Puts token `index` of a row's own vision tokens wherever `index` is not -1."""
    with jax.named_scope("text/place"):
        index = jnp.expand_dims(index, -1)
        placed = jnp.take_along_axis(vision_tokens, jnp.maximum(index, 0), axis=1, mode="clip")
        return jnp.where(index >= 0, placed, x)


def decoder(
    config: TextConfig,
    params: Params,
    x: Array,
    positions: Array,
    attend: Attend,
    *,
    memory: Any = None,
    keep_keys: bool = False,
    remat: bool = False,
) -> tuple[Array, Any]:
    """The last layer's output and, with `keep_keys`, every layer's keys and values."""

    def block(x: Array, sliced: tuple[Params, Any]) -> tuple[Array, Any]:
        layer, own_memory = sliced
        with jax.named_scope("block"):
            normed = rms_norm(layer["norm1"], x, config.rms_norm_eps)
            with jax.named_scope("attn"):
                attn = layer["attn"]
                q, k, v = (
                    linear("bsm,mhd->bshd", normed, attn[n], attn[f"{n}_bias"]) for n in "qkv"
                )
                q, k = rotate(q, cos, sin), rotate(k, cos, sin)
                x = x + linear("bshd,hdm->bsm", attend(q, k, v, own_memory), attn["o"])
            x = x + _mlp(layer["mlp"], rms_norm(layer["norm2"], x, config.rms_norm_eps))
            return x, (k, v) if keep_keys else None

    with jax.named_scope("text"):
        by_pair = frequencies(config.head_dim, config.rope_theta)
        cos, sin = rotary(positions, by_pair, config.mrope_section)
        return scan_layers(block, x, (params["layers"], memory), remat)


def head(config: TextConfig, params: Params, x: Array) -> Array:
    """Logits, in at least float32."""
    with jax.named_scope("text/head"):
        x = rms_norm(params["norm"], x, config.rms_norm_eps)
        table = params["head" if "head" in params else "embed"].astype(x.dtype)
        wide = jnp.promote_types(x.dtype, jnp.float32)
        return jnp.einsum("...m,vm->...v", x, table, preferred_element_type=wide)


def _mlp(params: Params, x: Array) -> Array:
    with jax.named_scope("mlp"):
        gate, up = (linear("bsm,mf->bsf", x, params[name]) for name in ("gate", "up"))
        return linear("bsf,fm->bsm", jax.nn.silu(gate) * up, params["down"])
