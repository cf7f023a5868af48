"""Writes an example into one row of a batch: its tokens, its patches and their positions."""

from typing import Any

import numpy as np
from numpy.typing import NDArray

from autopar.errors import AutoparError
from autopar.models.common.config import Config
from autopar.models.common.examples import IGNORED, Example, Patches, vision_of
from autopar.models.common.family import Tower, family_of

Row = dict[str, NDArray[Any]]


def fill(
    config: Config, row: Row, example: Example, places: NDArray[Any], patch: int, segment: int
) -> tuple[int, int]:
    """Writes an example after the row's first patches and segments. Returns the new counts."""
    ids, labels = example.input_ids, example.labels
    for name, tokens in (("input_ids", ids), ("labels", labels[labels != IGNORED])):
        if (bad := (tokens < 0) | (tokens >= config.text.vocab_size)).any():
            raise AutoparError(
                f"{name} holds {tokens[bad][0]}, which is outside the vocabulary of "
                f"{config.text.vocab_size}. Is the tokenizer this model's?"
            )
    row["input_ids"][places] = ids
    row["targets"][places[:-1]] = labels[1:]
    if (tower := family_of(config).tower) is None:
        row["position_ids"][places, 0] = np.arange(len(ids))
        return patch, segment

    vision = vision_of(config)
    merge, group = vision.spatial_merge_size, vision.patches_per_token
    token = position = 0
    for start, item in _vision_spans(config, tower, example):
        time, height, width = item.grid
        row["position_ids"][places[token:start]] = position + np.arange(start - token)[:, None]
        position += start - token

        cells = np.indices((time, height // merge, width // merge)).reshape(3, -1).T
        # In float32, as in transformers: the rounding decides on which side of a whole it falls.
        cells[:, 0] = cells[:, 0].astype(np.float32) * tower.time_step(vision, item)
        token = start + len(cells)
        row["position_ids"][places[start:token]] = position + cells
        row["vision_index"][places[start:token]] = patch // group + np.arange(len(cells))
        position += cells.max() + 1

        # The patches of one token lie together: the cell's corner, plus a place within the cell.
        within = np.indices((merge, merge)).reshape(2, -1).T
        patches = slice(patch, patch + len(item.pixel_values))
        row["pixel_values"][patches] = item.pixel_values
        row["patch_positions"][patches] = (merge * cells[:, None, 1:] + within).reshape(-1, 2)
        frame_ends = patch + height * width * np.arange(1, time + 1)
        row["cu_seqlens"][segment + 1 : segment + 1 + time] = frame_ends
        tower.fill(vision, row, item, patches, places[start:token])
        patch, segment = patches.stop, segment + time
    row["position_ids"][places[token:]] = position + np.arange(len(ids) - token)[:, None]
    row["cu_seqlens"][segment:] = patch  # the spare segments are empty
    return patch, segment


def _vision_spans(config: Config, tower: Tower, example: Example) -> list[tuple[int, Patches]]:
    """The row's runs of vision tokens in order, each as its first token's index and its patches."""
    videos = example.videos
    if tower.stamps_frames:
        videos = tuple(
            Patches(pixels, (1, *video.grid[1:]))
            for video in videos
            for pixels in np.split(video.pixel_values, video.grid[0])
        )
    spans = []
    for kind, token_id, items in (
        ("image", config.image_token_id, example.images),
        ("video", config.video_token_id, videos),
    ):
        found = np.flatnonzero(example.input_ids == token_id)
        counts = [len(item.pixel_values) // vision_of(config).patches_per_token for item in items]
        runs = np.split(found, np.cumsum(counts)[:-1]) if items else []
        if len(found) != sum(counts) or any(run[-1] - run[0] >= len(run) for run in runs):
            breaks = np.flatnonzero(np.diff(found) > 1) + 1
            raise AutoparError(
                f"the {kind} tokens come in runs of {[len(run) for run in np.split(found, breaks)]}"
                f", but the grids call for {counts}. List the grids in order of appearance."
            )
        spans += [(int(run[0]), item) for run, item in zip(runs, items, strict=True)]
    return sorted(spans, key=lambda span: span[0])
