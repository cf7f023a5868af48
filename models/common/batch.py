"""Works out on the host all that depends on the data, and pads it to a few sizes.

A batch is a dict of NumPy arrays that all lead with the batch dimension:

    input_ids        [rows, seq]
    attention_mask   [rows, seq]                 0 on padding; else which example of the row, from 1
    position_ids     [rows, seq, 3]              M-RoPE time, height and width
    targets          [rows, seq]                 the next real token's label, or -100
    vision_index     [rows, seq]                 which of the row's vision tokens goes here, or -1
    pixel_values     [rows, patches, patch_dim]  the row's pictures and videos, packed
    patch_positions  [rows, patches, 2]          height and width within the picture
    cu_seqlens       [rows, segments + 1]        where each frame's patches start

A text-only model has the first four, with one coordinate in a position. A tower may add more.
"""

from collections.abc import Sequence
from typing import Any, NamedTuple

import jax
import numpy as np
from numpy.typing import ArrayLike, NDArray

from autopar.errors import AutoparError
from autopar.models.common.config import Config
from autopar.models.common.examples import (
    IGNORED,
    Example,
    split_patches,
    split_rows,
    vision_of,
    with_intervals,
)
from autopar.models.common.family import family_of
from autopar.models.common.rows import fill

Batch = dict[str, Any]
_Row = Sequence[tuple[Example, NDArray[Any]]]  # its examples, each with the places of its tokens

_PADDING = {"targets": IGNORED, "vision_index": -1}


class Sizes(NamedTuple):
    """The padded sizes of one row. With the number of rows, they fix every shape in a batch."""

    seq: int
    patches: int
    segments: int = 8  # a picture is one segment, and a video one for every two frames


def make_batch(
    config: Config,
    input_ids: ArrayLike,
    attention_mask: ArrayLike | None = None,
    labels: ArrayLike | None = None,
    pixel_values: ArrayLike | None = None,
    image_grid_thw: ArrayLike | None = None,
    pixel_values_videos: ArrayLike | None = None,
    video_grid_thw: ArrayLike | None = None,
    *,
    second_per_grid_ts: ArrayLike | None = None,
    mm_token_type_ids: ArrayLike | None = None,
    rows: int | None = None,
    sizes: Sizes | None = None,
) -> Batch:
    """A batch for `forward` and `loss`, from the arrays of the Hugging Face processor.

    Tokens keep their places. A masked token counts as absent wherever it lies: it is not attended
    to, takes no position, and neither predicts nor is predicted.

    Args:
        config: The model's sizes.
        input_ids: [batch, seq].
        attention_mask: 1 on real tokens. By default all are.
        labels: Not shifted; -100 where there is no loss. By default, every token of text.
        pixel_values: The patches of all pictures, in order of appearance.
        image_grid_thw: Each picture's time, height and width, in patches.
        pixel_values_videos: As `pixel_values`, for videos.
        video_grid_thw: As `image_grid_thw`, for videos.
        second_per_grid_ts: For each video, the seconds between steps of its time. By default 1.
        mm_token_type_ids: Accepted because the processor returns it. The ids say the same.
        rows: Pad to so many rows. The added rows add nothing to the loss or its gradient.
        sizes: Pad to these sizes. By default, to the smallest bucket that fits.
    """
    images = split_patches(config, ("pixel_values", "image_grid_thw"), pixel_values, image_grid_thw)
    videos = split_patches(
        config, ("pixel_values_videos", "video_grid_thw"), pixel_values_videos, video_grid_thw
    )
    if second_per_grid_ts is not None:
        videos = with_intervals(videos, second_per_grid_ts)
    examples, real = split_rows(config, input_ids, attention_mask, labels, images, videos)
    placed = [
        [(example, np.flatnonzero(mask))] for example, mask in zip(examples, real, strict=True)
    ]
    return _assemble(config, placed, real.shape[1], rows, sizes)


def collate(
    config: Config,
    examples: Sequence[Example],
    *,
    rows: int | None = None,
    sizes: Sizes | None = None,
) -> Batch:
    """What `make_batch` gives, from encoded examples. Each is a row, padded on the right."""
    return pack(config, [[example] for example in examples], rows=rows, sizes=sizes)


def pack(
    config: Config,
    groups: Sequence[Sequence[Example]],
    *,
    rows: int | None = None,
    sizes: Sizes | None = None,
) -> Batch:
    """As `collate`, with each group of examples end to end in one row.

    No example sees another, so the loss and its gradient are those of `collate`.
    """
    placed, seq = [], 0
    for group in groups:
        ends = np.cumsum([0, *(len(example.input_ids) for example in group)])
        placed.append([(one, np.arange(*ends[at : at + 2])) for at, one in enumerate(group)])
        seq = max(seq, int(ends[-1]))
    return _assemble(config, placed, seq, rows, sizes)


def batch_sizes(config: Config, data: Batch | Sequence[Example]) -> Sizes:
    """The sizes that a batch has, or that `collate` would give these examples.

    Hosts agree by taking the greatest of each size and passing the result as `sizes`.
    """
    if isinstance(data, dict):
        if config.vision is None:
            return Sizes(data["input_ids"].shape[1], 0, 0)
        seq, patches = data["input_ids"].shape[1], data["pixel_values"].shape[1]
        return Sizes(seq, patches, data["cu_seqlens"].shape[1] - 1)
    seq = max((len(example.input_ids) for example in data), default=0)
    return bucket(config, _needed([[example] for example in data], seq))


def abstract_batch(
    config: Config, rows: int, seq: int, patches: int = 1024, segments: int = 8
) -> Batch:
    """A batch of `ShapeDtypeStruct`s with exactly these sizes, for planning with no data.

    A text-only model has no use for `patches` and `segments`.
    """
    if min(rows, seq) < 1:
        raise AutoparError(f"rows={rows} and seq={seq} must be positive.")
    shapes: dict[str, tuple[int, ...]] = {
        "input_ids": (seq,),
        "attention_mask": (seq,),
        "position_ids": (seq, config.text.coordinates),
        "targets": (seq,),
    }
    if vision := config.vision:
        if min(patches, segments) < 1 or patches % vision.patches_per_token:
            raise AutoparError(
                f"patches={patches} and segments={segments} must be positive, and patches a "
                f"multiple of {vision.patches_per_token}."
            )
        shapes |= {
            "vision_index": (seq,),
            "pixel_values": (patches, vision.patch_dim),
            "patch_positions": (patches, 2),
            "cu_seqlens": (segments + 1,),
        }
    row = {
        name: jax.ShapeDtypeStruct(shape, "float32" if name == "pixel_values" else "int32")
        for name, shape in shapes.items()
    }
    if tower := family_of(config).tower:
        row |= tower.arrays(vision, patches, segments)
    return {name: jax.ShapeDtypeStruct((rows, *a.shape), a.dtype) for name, a in row.items()}


def _needed(groups: Sequence[Sequence[Example]], seq: int) -> Sizes:
    by_row = [[item for one in group for item in (*one.images, *one.videos)] for group in groups]
    return Sizes(
        seq,
        max((sum(len(item.pixel_values) for item in row) for row in by_row), default=0),
        max((sum(item.grid[0] for item in row) for row in by_row), default=0),
    )


def bucket(config: Config, needed: Sizes) -> Sizes:
    def grow(size: int, factor: int, least: int) -> int:
        while size < least:
            size *= factor
        return size

    if config.vision is None:
        return Sizes(grow(64, 2, needed.seq), 0, 0)
    # Spare segments cost next to nothing, so their buckets lie far apart.
    return Sizes(
        grow(64, 2, needed.seq),
        grow(16 * config.vision.patches_per_token, 2, needed.patches),
        grow(8, 8, needed.segments),
    )


def _assemble(
    config: Config,
    placed: Sequence[_Row],
    seq: int,
    rows: int | None,
    sizes: Sizes | None,
) -> Batch:
    needed = _needed([[example for example, _ in row] for row in placed], seq)
    if needed.patches:
        vision_of(config)
    sizes = bucket(config, needed) if sizes is None else Sizes(*map(int, sizes))
    if any(need > size for need, size in zip(needed, sizes, strict=True)):
        raise AutoparError(f"This batch needs {needed}, and does not fit in {sizes}.")
    rows = len(placed) if rows is None else rows
    if rows < len(placed):
        raise AutoparError(f"rows={rows} is fewer than the {len(placed)} rows given.")

    batch = {
        name: np.full(array.shape, _PADDING.get(name, 0), array.dtype)
        for name, array in abstract_batch(config, rows, *sizes).items()
    }
    for row, examples in enumerate(placed):
        arrays, filled = {name: array[row] for name, array in batch.items()}, (0, 0)
        try:
            for number, (example, places) in enumerate(examples, start=1):
                arrays["attention_mask"][places] = number
                filled = fill(config, arrays, example, places, *filled)
        except AutoparError as error:
            raise AutoparError(f"Row {row} of the batch: {error}") from None
    return batch
