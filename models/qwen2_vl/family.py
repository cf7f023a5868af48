"""Qwen2-VL's vision tower, and its record."""

import jax
from jax import Array
from jax.typing import DTypeLike

from autopar.models.common import vision
from autopar.models.common.batch import Batch
from autopar.models.common.config import VisionConfig
from autopar.models.common.family import ModelFamily, Tower, register
from autopar.models.common.layers import layer_norm, scan_layers
from autopar.models.common.weights import Params

_BEFORE_ATTENTION = """
patch_embed | pixels embed | patch_embed.proj.weight | embed pixels
blocks/norm1/scale | embed | blocks.{}.norm1.weight
blocks/norm1/bias | embed | blocks.{}.norm1.bias
"""
_AFTER_ATTENTION = """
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


def _encode(
    config: VisionConfig,
    params: Params,
    batch: Batch,
    dtype: DTypeLike,
    remat: bool,
    frame: int | None,
) -> list[Array]:
    def block(x: Array, layer: Params) -> tuple[Array, None]:
        return vision.block(layer, x, angles, frames, layer_norm, _quick_gelu), None

    frames = vision.Segments(batch["cu_seqlens"], frame)
    x, angles = vision.embed_patches(params, batch, dtype), vision.rotary(config, batch)
    x, _ = scan_layers(block, x, params["blocks"], remat)
    return [vision.merger(config, params["merger"], x, layer_norm)]


def _quick_gelu(x: Array) -> Array:
    return x * jax.nn.sigmoid(1.702 * x)


_TOWER = Tower(
    VisionConfig,
    activation="quick_gelu",
    # `init` numbers its draws in this order.
    weights=_BEFORE_ATTENTION + vision.ATTENTION_WEIGHTS + _AFTER_ATTENTION,
    encode=_encode,
    boxes="tokens",
    width_keys=("embed_dim", "hidden_size"),
)
register(
    ModelFamily("qwen2_vl", "Qwen2VLForConditionalGeneration", tower=_TOWER, max_window_layers=80)
)
