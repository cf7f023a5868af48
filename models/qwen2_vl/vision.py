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
    layer_norm,
    linear,
    rotary,
    rotate,
    scan_layers,
)
from autopar.models.common.rope import frequencies
from autopar.models.common.weights import Params

WEIGHTS = """
patch_embed | pixels embed | patch_embed.proj.weight | embed pixels
blocks/norm1/scale | embed | blocks.{}.norm1.weight
blocks/norm1/bias | embed | blocks.{}.norm1.bias
blocks/attn/qkv | embed three heads dim | blocks.{}.attn.qkv.weight | (three heads dim) embed
blocks/attn/qkv_bias | three heads dim | blocks.{}.attn.qkv.bias | (three heads dim)
blocks/attn/o | heads dim embed | blocks.{}.attn.proj.weight | embed (heads dim)
blocks/attn/o_bias | embed | blocks.{}.attn.proj.bias
blocks/norm2/scale | embed | blocks.{}.norm2.weight
blocks/norm2/bias | embed | blocks.{}.norm2.bias
blocks/mlp/up | embed mlp | blocks.{}.mlp.fc1.weight | mlp embed
blocks/mlp/up_bias | mlp | blocks.{}.mlp.fc1.bias
blocks/mlp/down | mlp embed | blocks.{}.mlp.fc2.weight | embed mlp
blocks/mlp/down_bias | embed | blocks.{}.mlp.fc2.bias
merger/norm/scale | embed | merger.ln_q.weight
merger/norm/bias | embed | merger.ln_q.bias
merger/up | group embed merged | merger.mlp.0.weight | merged (group embed)
merger/up_bias | merged | merger.mlp.0.bias
merger/down | merged hidden | merger.mlp.2.weight | hidden merged
merger/down_bias | hidden | merger.mlp.2.bias
"""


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
        cos, sin = rotary(batch["patch_positions"], np.kron(np.eye(2), by_side))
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
