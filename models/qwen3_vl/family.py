"""Qwen3-VL's vision tower, and its record.

A learned square table of positions is stretched over each frame. The batch has two more arrays:

    table_index   [rows, patches, 4]  the four entries around each patch
    table_weight  [rows, patches, 4]  and their shares in it
"""

import math
import operator
from dataclasses import dataclass
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array
from jax.typing import DTypeLike
from numpy.typing import NDArray

from autopar.models.common import vision
from autopar.models.common.batch import Batch
from autopar.models.common.config import NO_TOKEN, TowerConfig
from autopar.models.common.examples import Patches
from autopar.models.common.family import ModelFamily, Tower, register
from autopar.models.common.layers import layer_norm, scan_layers
from autopar.models.common.weights import Params

_WEIGHTS = """
patch_embed | pixels embed | patch_embed.proj.weight | embed pixels
patch_embed_bias | embed | patch_embed.proj.bias
position_embed | positions embed | pos_embed.weight
blocks/norm1/scale | embed | blocks.{}.norm1.weight
blocks/norm1/bias | embed | blocks.{}.norm1.bias
blocks/norm2/scale | embed | blocks.{}.norm2.weight
blocks/norm2/bias | embed | blocks.{}.norm2.bias
blocks/mlp/up | embed mlp | blocks.{}.mlp.linear_fc1.weight | mlp embed
blocks/mlp/up_bias | mlp | blocks.{}.mlp.linear_fc1.bias
blocks/mlp/down | mlp embed | blocks.{}.mlp.linear_fc2.weight | embed mlp
blocks/mlp/down_bias | embed | blocks.{}.mlp.linear_fc2.bias
merger/norm/scale | embed | merger.norm.weight
merger/norm/bias | embed | merger.norm.bias
merger/up | group embed merged | merger.linear_fc1.weight | merged (group embed)
merger/up_bias | merged | merger.linear_fc1.bias
merger/down | merged hidden | merger.linear_fc2.weight | hidden merged
merger/down_bias | hidden | merger.linear_fc2.bias
deepstack/norm/scale | group embed | deepstack_merger_list.{}.norm.weight | (group embed)
deepstack/norm/bias | group embed | deepstack_merger_list.{}.norm.bias | (group embed)
deepstack/up | group embed merged | deepstack_merger_list.{}.linear_fc1.weight | merged (group embed)
deepstack/up_bias | merged | deepstack_merger_list.{}.linear_fc1.bias
deepstack/down | merged hidden | deepstack_merger_list.{}.linear_fc2.weight | hidden merged
deepstack/down_bias | hidden | deepstack_merger_list.{}.linear_fc2.bias
"""  # noqa: E501
_TEXT_DEFAULTS = {
    "vocab_size": 151_936,
    "hidden_size": 4096,
    "intermediate_size": 22_016,
    "num_hidden_layers": 32,
    "num_attention_heads": 32,
    "num_key_value_heads": 32,
    "head_dim": 128,
    "max_position_embeddings": 128_000,
    "rms_norm_eps": 1e-6,
    "rope_theta": 500_000.0,
    "mrope_section": [24, 20, 20],
    "bos_token_id": NO_TOKEN,
    "eos_token_id": NO_TOKEN,
}


@dataclass(frozen=True)
class VisionConfig(TowerConfig):
    """The defaults are those that transformers gives a missing key."""

    depth: int = 27
    embed_dim: int = 1152
    intermediate_size: int = 4304
    num_heads: int = 16
    in_channels: int = 3
    patch_size: int = 16
    temporal_patch_size: int = 2
    spatial_merge_size: int = 2
    rope_theta: float = 10_000.0
    num_position_embeddings: int = 2304
    deepstack_visual_indexes: tuple[int, ...] = (8, 16, 24)  # the blocks that feed the decoder

    @property
    def own_axes(self) -> dict[str, int]:
        return {
            "mlp": self.intermediate_size,
            "positions": self.num_position_embeddings,
            "deepstack": len(self.deepstack_visual_indexes),
        }


def _encode(
    config: VisionConfig,
    params: Params,
    batch: Batch,
    dtype: DTypeLike,
    remat: bool,
    frame: int | None,
) -> list[Array]:
    # The loop carries the few outputs that are kept, and so need not stack them all.
    def block(carry: list[Array], sliced: tuple[Params, Array]) -> tuple[list[Array], None]:
        (x, *kept), (layer, number) = carry, sliced
        x = vision.block(layer, x, angles, frames, layer_norm, jax.nn.gelu)
        with jax.named_scope("deepstack"):
            kept = [jnp.where(number == at, x, old) for at, old in zip(taps, kept, strict=True)]
        return [x, *kept], None

    frames = vision.Segments(batch["cu_seqlens"], frame)
    x, angles = vision.embed_patches(params, batch, dtype), vision.rotary(config, batch)
    with jax.named_scope("position_embed"):
        around = jnp.take(params["position_embed"], batch["table_index"], axis=0, mode="clip")
        x = x + jnp.sum(around * batch["table_weight"][..., None], axis=2).astype(x.dtype)
    taps = [at for at in range(config.depth) if at in config.deepstack_visual_indexes]
    start = [x, *(jnp.zeros_like(x) for _ in taps)]
    (x, *kept), _ = scan_layers(block, start, (params["blocks"], np.arange(config.depth)), remat)

    tokens = [vision.merger(config, params["merger"], x, layer_norm)]
    with jax.named_scope("deepstack"):
        for at, output in zip(taps, kept, strict=True):
            own = operator.itemgetter(config.deepstack_visual_indexes.index(at))
            merger = jax.tree.map(own, params["deepstack"])
            tokens.append(vision.merger(config, merger, output, layer_norm))
    return tokens


def _arrays(config: VisionConfig, patches: int, segments: int) -> Batch:
    return {
        "table_index": jax.ShapeDtypeStruct((patches, 4), np.int32),
        "table_weight": jax.ShapeDtypeStruct((patches, 4), np.float32),
    }


def _fill(
    config: VisionConfig, row: Batch, item: Patches, patches: slice, places: NDArray[Any]
) -> None:
    """Bilinear interpolation, with the frame's corners on the table's."""
    side = math.isqrt(config.num_position_embeddings)
    last = np.maximum(np.array(item.grid[1:]) - 1, 1)
    point = (row["patch_positions"][patches] * (side - 1) / last)[:, None]
    corners = np.floor(point) + np.indices((2, 2)).reshape(2, 4).T
    row["table_index"][patches] = np.minimum(corners, side - 1) @ [side, 1]
    row["table_weight"][patches] = (1 - abs(corners - point)).prod(axis=-1)


TOWER = Tower(
    VisionConfig,
    activation="gelu_pytorch_tanh",
    weights=_WEIGHTS + vision.ATTENTION_WEIGHTS,
    encode=_encode,
    boxes="thousandths",
    stamps_frames=True,
    prefix="model.visual.",
    arrays=_arrays,
    fill=_fill,
)
register(
    ModelFamily(
        "qwen3_vl",
        "Qwen3VLForConditionalGeneration",
        _TEXT_DEFAULTS,
        traits={"qk_norm": True, "mrope_interleaved": True},
        switches={"attention_bias": ("qkv_bias", "o_bias")},
        nested=True,
        prefix="model.language_model.",
        tower=TOWER,
    )
)
