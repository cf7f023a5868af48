"""One unpadded sample, and how to cut the Hugging Face processor's arrays into such samples."""

import math
from collections.abc import Iterator
from dataclasses import dataclass, replace
from typing import Any

import numpy as np
from numpy.typing import ArrayLike, NDArray

from autopar.errors import AutoparError
from autopar.models.common.config import Config, TowerConfig

IGNORED = -100


@dataclass(frozen=True, eq=False)
class Patches:
    """A picture or a video, cut up."""

    pixel_values: NDArray[Any]  # [time * height * width, patch_dim]
    grid: tuple[int, int, int]  # time, height and width, in patches
    interval: float = 1.0  # seconds from one step of a video's time to the next

    def __post_init__(self) -> None:
        if not 0 <= self.interval < math.inf:
            raise AutoparError(
                f"The steps of a video are {self.interval} seconds apart. Give a finite time of 0 "
                "or more."
            )


@dataclass(frozen=True, eq=False)
class Example:
    """One row of a batch, with no padding."""

    input_ids: NDArray[Any]
    labels: NDArray[Any]  # not shifted; -100 where there is no loss
    images: tuple[Patches, ...] = ()
    videos: tuple[Patches, ...] = ()


def vision_of(config: Config) -> TowerConfig:
    if config.vision is None:
        raise AutoparError(f"A {config.model_type} model reads only text, not pictures or videos.")
    return config.vision


def split_rows(
    config: Config,
    input_ids: ArrayLike,
    attention_mask: ArrayLike | None,
    labels: ArrayLike | None,
    images: list[Patches],
    videos: list[Patches],
) -> tuple[list[Example], NDArray[np.bool_]]:
    """Each row's real tokens with its own pictures and videos, and where those tokens lay."""
    ids = _integers("input_ids", input_ids)
    if ids.ndim != 2 or not ids.size:
        raise AutoparError(f"input_ids must be [batch, seq] and not empty, but is {ids.shape}.")
    mask = np.ones_like(ids) if attention_mask is None else attention_mask
    mask = _integers("attention_mask", mask, ids.shape)
    if not np.isin(mask, (0, 1)).all():
        raise AutoparError("attention_mask must hold only 0 (padding) and 1 (a real token).")
    real = mask == 1
    if labels is None:
        marks = (config.vision_start_token_id, config.vision_end_token_id)
        is_vision = np.isin(ids, (*marks, config.image_token_id, config.video_token_id))
        labels = np.where(is_vision, IGNORED, ids)
    labels = _integers("labels", labels, ids.shape)

    own_images = _deal(config, "image", images, ((ids == config.image_token_id) & real).sum(1))
    own_videos = _deal(config, "video", videos, ((ids == config.video_token_id) & real).sum(1))
    rows = zip(ids, labels, real, own_images, own_videos, strict=True)
    return [Example(row[kept], wanted[kept], *own) for row, wanted, kept, *own in rows], real


def split_patches(
    config: Config, names: tuple[str, str], pixel_values: ArrayLike | None, grids: ArrayLike | None
) -> list[Patches]:
    """Cuts the patches of all pictures (or all videos) apart. `names` are the arguments'."""
    pixels_name, grids_name = names
    if pixel_values is None and grids is None:
        return []
    if pixel_values is None or grids is None:
        raise AutoparError(f"Give both {pixels_name} and {grids_name}, or neither.")
    pixels, thw = np.asarray(pixel_values), _integers(grids_name, grids)
    if not pixels.size and not thw.size:
        return []
    vision = vision_of(config)
    merge = vision.spatial_merge_size
    if thw.ndim != 2 or thw.shape[1] != 3:
        raise AutoparError(f"{grids_name} must be [count, 3], but is {thw.shape}.")
    if (bad := (thw < 1).any(1) | (thw[:, 1:] % merge).any(1)).any():
        raise AutoparError(
            f"{grids_name}[{bad.argmax()}] is {thw[bad.argmax()].tolist()}. Sizes must be "
            f"positive, and the height and width multiples of {merge}."
        )
    counts = thw.prod(axis=1)
    if pixels.shape != (wanted := (int(counts.sum()), vision.patch_dim)):
        raise AutoparError(
            f"{pixels_name} has shape {pixels.shape}, but {grids_name} and the config call for "
            f"{wanted}. Pass both as the processor made them."
        )
    pieces = np.split(pixels, counts.cumsum()[:-1])
    return [Patches(piece, tuple(grid)) for piece, grid in zip(pieces, thw.tolist(), strict=True)]


def with_intervals(videos: list[Patches], second_per_grid_ts: ArrayLike) -> list[Patches]:
    seconds = np.asarray(second_per_grid_ts)
    if seconds.shape != (len(videos),) or seconds.dtype.kind not in "iuf":
        raise AutoparError(
            f"second_per_grid_ts must hold a number for each of the {len(videos)} videos, but is "
            f"{seconds.dtype} of shape {seconds.shape}."
        )
    return [replace(one, interval=float(gap)) for one, gap in zip(videos, seconds, strict=True)]


def _deal(
    config: Config, kind: str, items: list[Patches], tokens_by_row: NDArray[Any]
) -> Iterator[tuple[Patches, ...]]:
    """Hands out pictures or videos, in order, to the rows whose tokens stand for them."""
    group = config.vision.patches_per_token if config.vision else 1
    ends = np.cumsum([0, *(len(item.pixel_values) // group for item in items)])
    if tokens_by_row.sum() != ends[-1]:
        raise AutoparError(
            f"input_ids holds {tokens_by_row.sum()} {kind} tokens, but {kind}_grid_thw calls for "
            f"{ends[-1]}: one for every {group} patches. Were the ids truncated?"
        )
    first = 0
    for row, end in enumerate(tokens_by_row.cumsum()):
        last = int(np.searchsorted(ends, end))
        if ends[last] != end:
            raise AutoparError(
                f"Row {row} of input_ids holds {tokens_by_row[row]} {kind} tokens, but the next "
                f"grids in {kind}_grid_thw call for {np.diff(ends[first : last + 1]).tolist()}. "
                "List the grids in order of appearance."
            )
        yield tuple(items[first:last])
        first = last


def _integers(name: str, value: ArrayLike, shape: tuple[int, ...] | None = None) -> NDArray[Any]:
    try:
        array = np.asarray(value)
    except ValueError:
        raise AutoparError(f"The rows of {name} differ in length. Pad them.") from None
    if array.dtype.kind not in "biuf" or (array.dtype.kind == "f" and (array % 1 != 0).any()):
        raise AutoparError(f"{name} must hold whole numbers, but holds {array.dtype}.")
    if shape is not None and array.shape != shape:
        raise AutoparError(f"{name} has shape {array.shape}, but input_ids has {shape}.")
    return array.astype(np.int64)
