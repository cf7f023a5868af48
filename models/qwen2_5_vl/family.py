"""Qwen2.5-VL's vision tower, and its record.

Most blocks attend within windows. The batch has each frame's patches in order of their windows,
and one more array:

    cu_windows  [rows, windows + 1]  where each window's patches start
"""

from dataclasses import dataclass
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array
from jax.typing import DTypeLike
from numpy.typing import NDArray

from autopar.errors import AutoparError
from autopar.models.common import vision
from autopar.models.common.batch import Batch
from autopar.models.common.config import TowerConfig
from autopar.models.common.examples import Patches
from autopar.models.common.family import ModelFamily, Tower, register
from autopar.models.common.layers import rms_norm, scan_layers
from autopar.models.common.weights import Params

_WEIGHTS = """
patch_embed | pixels embed | patch_embed.proj.weight | embed pixels
blocks/norm1/scale | embed | blocks.{}.norm1.weight
blocks/norm2/scale | embed | blocks.{}.norm2.weight
blocks/mlp/gate | embed mlp | blocks.{}.mlp.gate_proj.weight | mlp embed
blocks/mlp/gate_bias | mlp | blocks.{}.mlp.gate_proj.bias
blocks/mlp/up | embed mlp | blocks.{}.mlp.up_proj.weight | mlp embed
blocks/mlp/up_bias | mlp | blocks.{}.mlp.up_proj.bias
blocks/mlp/down | mlp embed | blocks.{}.mlp.down_proj.weight | embed mlp
blocks/mlp/down_bias | embed | blocks.{}.mlp.down_proj.bias
merger/norm/scale | embed | merger.ln_q.weight
merger/up | group embed merged | merger.mlp.0.weight | merged (group embed)
merger/up_bias | merged | merger.mlp.0.bias
merger/down | merged hidden | merger.mlp.2.weight | hidden merged
merger/down_bias | hidden | merger.mlp.2.bias
"""


@dataclass(frozen=True)
class VisionConfig(TowerConfig):
    """The defaults are those that transformers gives a missing key."""

    depth: int = 32
    embed_dim: int = 3584
    intermediate_size: int = 3420
    num_heads: int = 16
    in_channels: int = 3
    patch_size: int = 14
    temporal_patch_size: int = 2
    spatial_merge_size: int = 2
    rope_theta: float = 10_000.0
    window_size: int = 112  # in pixels
    fullatt_block_indexes: tuple[int, ...] = (7, 15, 23, 31)
    tokens_per_second: float = 4  # steps in a video's time position

    def __post_init__(self) -> None:
        super().__post_init__()
        if self.window_side < 1:
            raise AutoparError(
                f"window_size is {self.window_size}, but must be at least the side of a token, "
                f"{self.patch_size * self.spatial_merge_size} pixels."
            )

    @property
    def window_side(self) -> int:
        """In tokens."""
        return self.window_size // (self.patch_size * self.spatial_merge_size)

    @property
    def own_axes(self) -> dict[str, int]:
        return {"mlp": self.intermediate_size}


def _encode(
    config: VisionConfig,
    params: Params,
    batch: Batch,
    dtype: DTypeLike,
    remat: bool,
    frame: int | None,
) -> list[Array]:
    def block(x: Array, sliced: tuple[Params, Array]) -> tuple[Array, None]:
        layer, is_full = sliced
        segments = vision.Segments(jnp.where(is_full, frames, windows), length)
        return vision.block(layer, x, angles, segments, rms_norm, jax.nn.silu), None

    x, angles = vision.embed_patches(params, batch, dtype), vision.rotary(config, batch)
    frames, windows = batch["cu_seqlens"], batch["cu_windows"]
    frames = jnp.pad(frames, [(0, 0), (0, windows.shape[1] - frames.shape[1])], mode="edge")
    full = np.isin(np.arange(config.depth), config.fullatt_block_indexes)
    # One op serves all blocks, and its work is linear in the length, so it is told their mean.
    frame = frame or x.shape[1]
    window = min(frame, config.patches_per_token * config.window_side**2)
    length = round(np.where(full, frame, window).mean())
    x, _ = scan_layers(block, x, (params["blocks"], full), remat)
    return [vision.merger(config, params["merger"], x, rms_norm)]


def _arrays(config: VisionConfig, patches: int, segments: int) -> Batch:
    # A frame has the most windows if it is one token high.
    windows = patches // config.patches_per_token // config.window_side + segments
    return {"cu_windows": jax.ShapeDtypeStruct((windows + 1,), np.int32)}


def _fill(
    config: VisionConfig, row: Batch, item: Patches, patches: slice, places: NDArray[Any]
) -> None:
    group, side = config.patches_per_token, config.window_side
    time, height, width = item.grid
    shape = (time, height // config.spatial_merge_size, width // config.spatial_merge_size)
    step, y, x = np.indices(shape).reshape(3, -1)
    window = np.ravel_multi_index((step, y // side, x // side), shape)
    order = np.argsort(window, kind="stable")

    for name in ("pixel_values", "patch_positions"):
        by_token = row[name][patches].reshape(len(order), -1)
        by_token[:] = by_token[order]
    row["vision_index"][places[order]] = row["vision_index"][places]

    ends = patches.start + group * np.unique_counts(window).counts.cumsum()
    spare = row["cu_windows"][row["cu_windows"].argmax() + 1 :]
    spare[:] = patches.stop
    spare[: len(ends)] = ends


def _time_step(config: VisionConfig, item: Patches) -> np.float32:
    return np.float32(config.tokens_per_second) * np.float32(item.interval)


_TOWER = Tower(
    VisionConfig,
    activation="silu",
    weights=_WEIGHTS + vision.ATTENTION_WEIGHTS,
    encode=_encode,
    boxes="pixels",
    arrays=_arrays,
    fill=_fill,
    time_step=_time_step,
)
register(
    ModelFamily(
        "qwen2_5_vl", "Qwen2_5_VLForConditionalGeneration", tower=_TOWER, max_window_layers=80
    )
)
