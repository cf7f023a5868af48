"""The vision tower: each row's packed patches in, that row's image tokens out.

In the einsums: b batch, n patches, t tokens, p pixels, e embed, c q/k/v, h heads, d head
dimension, f MLP width, g patches of one token, m the decoder's width.
"""

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array
from jax.typing import DTypeLike

from autopar import ops
from autopar.models.common.batch import Batch
from autopar.models.common.config import VisionConfig
from autopar.models.common.layers import (
    frequencies,
    layer_norm,
    linear,
    rotary,
    rotate,
    scan_layers,
)
from autopar.models.common.weights import Params


def encode_patches(
    config: VisionConfig, params: Params, batch: Batch, dtype: DTypeLike, remat: bool
) -> Array:
    """[batch, patches / 4, hidden]. What lies past a row's last picture is finite, and unused."""

    def block(x: Array, layer: Params) -> tuple[Array, None]:
        with jax.named_scope("block"):
            normed = layer_norm(layer["norm1"], x)
            x = x + _attention(layer["attn"], normed, cos, sin, batch["cu_seqlens"])
            return x + _mlp(layer["mlp"], layer_norm(layer["norm2"], x)), None

    with jax.named_scope("vision"):
        with jax.named_scope("patch_embed"):
            x = linear(
                "bnp,pe->bne", jnp.asarray(batch["pixel_values"], dtype), params["patch_embed"]
            )
        by_side = frequencies(config.head_dim // 2, config.rope_theta)
        cos, sin = rotary(batch["patch_positions"], np.tile(by_side, 2), [len(by_side)] * 2)
        with jax.named_scope("rotary"):
            cos = ops.expand(cos, (-1, -1, config.num_heads, -1))
            sin = ops.expand(sin, (-1, -1, config.num_heads, -1))
        x, _ = scan_layers(block, x, params["blocks"], remat)
        return _merger(params["merger"], x, config.patches_per_token)


def _attention(params: Params, x: Array, cos: Array, sin: Array, cu_seqlens: Array) -> Array:
    with jax.named_scope("attn"):
        qkv = linear("bne,echd->bnchd", x, params["qkv"], params["qkv_bias"])
        q, k, v = jnp.unstack(qkv, axis=2)
        q, k = rotate(q, cos, sin), rotate(k, cos, sin)
        attended = ops.flash_attn_unpadded(q, k, v, cu_seqlens, cu_seqlens)
        return linear("bnhd,hde->bne", attended, params["o"], params["o_bias"])


def _mlp(params: Params, x: Array) -> Array:
    with jax.named_scope("mlp"):
        x = linear("bne,ef->bnf", x, params["up"], params["up_bias"])
        x = x * jax.nn.sigmoid(1.702 * x)  # "quick GELU"
        return linear("bnf,fe->bne", x, params["down"], params["down_bias"])


def _merger(params: Params, x: Array, group: int) -> Array:
    """Makes one token of each 2 x 2 square of patches, which the processor put side by side."""
    with jax.named_scope("merger"):
        rows, patches, embed = x.shape
        x = layer_norm(params["norm"], x).reshape(rows, patches // group, group, embed)
        x = linear("btge,gef->btf", x, params["up"], params["up_bias"])
        x = jax.nn.gelu(x, approximate=False)
        return linear("btf,fm->btm", x, params["down"], params["down_bias"])
