"""A checkpoint's settings for pictures and videos."""

from typing import Any

from autopar.models.common.data.images import ImageSettings

Files = dict[str, dict[str, Any]]  # the contents of JSON files, by name


def limit_pixels(files: Files, max_pixels: int) -> Files:
    """The settings files of a checkpoint that resizes as `Processor(max_pixels=...)` does."""

    def limited(stored: dict[str, Any]) -> dict[str, Any]:
        size = (stored.get("size") or {}) | {k: v for k, v in stored.items() if v is not None}
        least = size.get("min_pixels") or size.get("shortest_edge") or ImageSettings.min_pixels
        least = min(least, max_pixels)
        size = {"shortest_edge": least, "longest_edge": max_pixels}
        return stored | {"size": size, "min_pixels": least, "max_pixels": max_pixels}

    return {
        name: limited(stored)
        if name != "processor_config.json"
        else stored
        | {k: limited(stored[k]) for k in ("image_processor", "video_processor") if stored.get(k)}
        for name, stored in ({"preprocessor_config.json": {}} | files).items()
    }
