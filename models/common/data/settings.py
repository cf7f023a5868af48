"""A checkpoint's settings for pictures and videos: reading them, and writing a pixel limit."""

from dataclasses import dataclass
from pathlib import Path
from typing import Any

from autopar.errors import AutoparError
from autopar.models.common.checkpoints.files import read_json
from autopar.models.common.data.images import pixel_range

Files = dict[str, dict[str, Any]]  # the contents of JSON files, by name

_OWN_FILES = {"image": "preprocessor_config.json", "video": "video_preprocessor_config.json"}
_JOINT_FILE = "processor_config.json"


@dataclass(frozen=True)
class Sampling:
    """Which frames of a video file are taken. The defaults are Qwen's."""

    fps: float = 2.0
    min_frames: int = 4
    max_frames: int = 768
    num_frames: int = 0  # if set, in place of the others


def stored_settings(folder: Path, kind: str) -> tuple[Path, dict[str, Any]] | None:
    """The settings for "image" or "video", and the file that they are in."""
    # Newer versions of transformers put both kinds into one file, which then takes priority.
    for name, key in ((_JOINT_FILE, f"{kind}_processor"), (_OWN_FILES[kind], None)):
        if (folder / name).exists():
            stored: Any = read_json(folder / name)
            if isinstance(stored := stored.get(key) if key else stored, dict):
                return folder / name, {k: value for k, value in stored.items() if value is not None}
    return None


def sampling_from_hf(stored: dict[str, Any]) -> Sampling:
    given = {name: stored[name] for name in vars(Sampling()) if name in stored}
    for name, value in given.items():
        if type(value) not in (int, float) or not value > 0:
            raise AutoparError(f"{name} must be a positive number, but is {value!r}.")
    return Sampling(**given)


def limit_pixels(files: Files, max_pixels: int) -> Files:
    """The settings files of a checkpoint that resizes as `Processor(max_pixels=...)` does."""

    def limited(kind: str, stored: dict[str, Any]) -> dict[str, Any]:
        # Qwen3-VL's video sizes are those of all frames together, and so stay as they are.
        if kind == "video" and stored.get("video_processor_type") == "Qwen3VLVideoProcessor":
            return stored
        least, most = pixel_range(stored)
        most = min(most, max_pixels) if kind == "video" else max_pixels
        size = {"shortest_edge": min(least, most), "longest_edge": most}
        return stored | {"size": size, "min_pixels": min(least, most), "max_pixels": most}

    written: Files = {_OWN_FILES["image"]: {}} | files
    for kind, name in _OWN_FILES.items():
        if name in written:
            written[name] = limited(kind, written[name])
        if stored := written.get(_JOINT_FILE, {}).get(key := f"{kind}_processor"):
            written[_JOINT_FILE] = written[_JOINT_FILE] | {key: limited(kind, stored)}
    return written
