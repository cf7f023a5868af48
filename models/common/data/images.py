"""Turns pictures, and videos given as frames, into patches, as the Hugging Face processor does."""

import io
import math
import os
from collections.abc import Iterator, Sequence
from contextlib import contextmanager, nullcontext
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import numpy as np
from PIL import Image, ImageOps, UnidentifiedImageError

from autopar.errors import AutoparError
from autopar.models.common.config import Config
from autopar.models.common.examples import Patches

Picture = str | os.PathLike[str] | bytes | Image.Image  # a path, a file's contents, or an image

MAX_SOURCE_PIXELS = 80_000_000
MAX_ASPECT_RATIO = 200
_FORMATS = ("JPEG", "PNG", "WEBP", "AVIF", "GIF", "BMP", "TIFF", "PPM", "JPEG2000")
_ENDINGS = {"JPEG": b"\xff\xd9", "MPO": b"\xff\xd9", "PNG": b"IEND\xaeB`\x82"}


@dataclass(frozen=True)
class ImageSettings:
    """How pictures are resized and normalised. The defaults are those of transformers."""

    min_pixels: int = 56 * 56
    max_pixels: int = 28 * 28 * 1280
    mean: tuple[float, ...] = (0.48145466, 0.4578275, 0.40821073)
    std: tuple[float, ...] = (0.26862954, 0.26130258, 0.27577711)
    rescale_factor: float = 1 / 255
    resample: int = 3  # Pillow's number for bicubic

    def __post_init__(self) -> None:
        if not 0 < self.min_pixels <= self.max_pixels:
            raise AutoparError(
                f"min_pixels ({self.min_pixels}) must be positive, and at most max_pixels "
                f"({self.max_pixels})."
            )
        if len(self.mean) != 3 or len(self.std) != 3 or 0 in self.std:
            raise AutoparError("The mean and std must be three numbers each, and no std 0.")
        if self.resample not in list(Image.Resampling):
            raise AutoparError(f"resample={self.resample} is not one of Pillow's filters.")


def settings_from_hf(config: Config, stored: dict[str, Any]) -> ImageSettings:
    """From the contents of `preprocessor_config.json`."""
    stored = {key: value for key, value in stored.items() if value is not None}
    for key, wanted in (
        ("patch_size", config.vision.patch_size),
        ("temporal_patch_size", config.vision.temporal_patch_size),
        ("merge_size", config.vision.spatial_merge_size),
        ("do_resize", True),
    ):
        if stored.get(key, wanted) != wanted:
            raise AutoparError(f"{key} is {stored[key]!r}, but this model needs {wanted}.")

    def by_channel(key: str, default: tuple[float, ...], neutral: float) -> tuple[float, ...]:
        value = stored.get(key, default) if stored.get("do_normalize", True) else neutral
        return tuple(np.broadcast_to(np.asarray(value, float), 3).tolist())

    default = ImageSettings()
    try:
        # Despite their names, the two edges are numbers of pixels.
        size = stored.get("size", {}) | stored
        scale = float(stored.get("rescale_factor", default.rescale_factor))
        return ImageSettings(
            int(size.get("min_pixels") or size.get("shortest_edge") or default.min_pixels),
            int(size.get("max_pixels") or size.get("longest_edge") or default.max_pixels),
            by_channel("image_mean", default.mean, 0.0),
            by_channel("image_std", default.std, 1.0),
            scale if stored.get("do_rescale", True) else 1.0,
            int(stored.get("resample", default.resample)),
        )
    except (TypeError, ValueError) as error:
        raise AutoparError(f"A setting is not of the right type: {error}.") from error


def prepare_image(
    config: Config, picture: Picture, settings: ImageSettings | None = None
) -> Patches:
    """A picture's `pixel_values` and `grid`: one entry each of what `make_batch` takes.

    The picture is turned upright by its EXIF data, and anything transparent is laid over white.
    """
    return prepare_video(config, [picture], settings)


def prepare_video(
    config: Config, frames: Sequence[Picture], settings: ImageSettings | None = None
) -> Patches:
    """As `prepare_image`, for frames of one size. An odd last frame is shown twice."""
    settings, vision = settings or ImageSettings(), config.vision
    _check_frames(frames)
    resized = []
    for number, frame in enumerate(frames):
        with _opened(frame) as image:
            upright = _rgb(ImageOps.exif_transpose(image))
        if number == 0:
            size = upright.size
            width, height = _resized(config, size, settings)
        elif upright.size != size:
            raise AutoparError(
                f"The frames of a video must be of one size, but {_name(frame)} is "
                f"{upright.width} x {upright.height} and the first {size[0]} x {size[1]}."
            )
        resized.append(np.asarray(upright.resize((width, height), settings.resample)))
    resized += resized[-1:] * (-len(resized) % vision.temporal_patch_size)

    side, merge, span = vision.patch_size, vision.spatial_merge_size, vision.temporal_patch_size
    time, rows, columns = grid = (len(resized) // span, height // side, width // side)
    cut = np.stack(resized).reshape(
        time, span, rows // merge, merge, side, columns // merge, merge, side, 3
    )
    # Patches by time, cell and place in the cell; within a patch, channel, frame, y and x.
    cut = cut.transpose(0, 2, 5, 3, 6, 8, 1, 4, 7).reshape(math.prod(grid), 3, -1)
    pixels = cut * np.float32(settings.rescale_factor)
    pixels -= np.array(settings.mean, np.float32)[:, None]
    pixels /= np.array(settings.std, np.float32)[:, None]
    return Patches(pixels.reshape(len(pixels), -1), grid)


def measure(config: Config, frames: Sequence[Picture], settings: ImageSettings) -> tuple[int, int]:
    """The patches and segments that `prepare_video` will make, from the files' headers alone."""
    _check_frames(frames)
    sizes = []
    for frame in frames:
        with _opened(frame) as image:
            sizes.append(image.size)
    width, height = _resized(config, sizes[0], settings)
    time = math.ceil(len(frames) / config.vision.temporal_patch_size)
    return time * width * height // config.vision.patch_size**2, time


def size_of(picture: Picture) -> tuple[int, int]:
    with _opened(picture) as image:
        return image.size


def check_whole(frames: Sequence[Picture]) -> None:
    """Refuses a truncated file. One that ends as its format does is spared the decoding."""
    for frame in frames:
        with _opened(frame) as image:
            ending, file = _ENDINGS.get(image.format or ""), getattr(image, "fp", None)
            if ending and file:
                file.seek(-len(ending), os.SEEK_END)
                if file.read() == ending:
                    continue
            image.load()


def _check_frames(frames: object) -> None:
    if isinstance(frames, str | bytes) or not isinstance(frames, Sequence) or not frames:
        raise AutoparError("A video must be a list of one or more frames.")


def _resized(config: Config, size: tuple[int, int], settings: ImageSettings) -> list[int]:
    """The nearest size in whole tokens, scaled if need be into the allowed number of pixels."""
    unit = config.vision.patch_size * config.vision.spatial_merge_size
    units = [round(side / unit) for side in size]
    pixels = math.prod(units) * unit**2
    if pixels > settings.max_pixels:
        shrink = math.sqrt(math.prod(size) / settings.max_pixels)
        units = [max(1, math.floor(side / shrink / unit)) for side in size]
    elif pixels < settings.min_pixels:
        grow = math.sqrt(settings.min_pixels / math.prod(size))
        units = [math.ceil(side * grow / unit) for side in size]
    return [count * unit for count in units]


@contextmanager
def _opened(picture: Picture) -> Iterator[Image.Image]:
    """A picture of an allowed size, not yet decoded. Faults met in decoding it get its name."""
    try:
        with nullcontext(picture) if isinstance(picture, Image.Image) else _open(picture) as image:
            width, height = image.size
            if width * height > MAX_SOURCE_PIXELS:
                raise Image.DecompressionBombError
            if min(image.size) < 1 or max(image.size) > MAX_ASPECT_RATIO * min(image.size):
                raise ValueError(
                    f"it is {width} x {height}, and one side may be at most {MAX_ASPECT_RATIO} "
                    "times the other"
                )
            yield image
            return
    except (Image.DecompressionBombError, Image.DecompressionBombWarning):
        cause = f"it has more than {MAX_SOURCE_PIXELS:,} pixels. Shrink it"
    except UnidentifiedImageError:
        cause = f"it is damaged, or not in one of the formats {', '.join(_FORMATS)}"
    except (OSError, ValueError, SyntaxError, EOFError) as error:  # as Pillow's decoders raise
        cause = getattr(error, "strerror", None) or str(error)
    raise AutoparError(f"Cannot use the picture {_name(picture)}: {cause}.")


def _open(picture: str | os.PathLike[str] | bytes) -> Image.Image:
    if not isinstance(picture, str | os.PathLike | bytes):
        raise AutoparError(
            f"A picture must be a path, bytes or a PIL image, not {type(picture).__name__}."
        )
    Image.init()
    file = io.BytesIO(picture) if isinstance(picture, bytes) else Path(picture).expanduser()
    return Image.open(file, formats=[name for name in _FORMATS if name in Image.OPEN])


def _name(picture: Picture) -> str:
    return "given in memory" if isinstance(picture, bytes | Image.Image) else str(picture)


def _rgb(image: Image.Image) -> Image.Image:
    if image.mode.startswith("I"):  # 16-bit grey, which Pillow's own conversion clips to white
        grey = np.asarray(image)
        if grey.min() < 0 or grey.max() > 0xFFFF:
            raise ValueError("its values need more than 16 bits. Save it with 8 or 16")
        shown = np.where(grey == image.info.get("transparency"), 0xFFFF, grey)
        image = Image.fromarray(np.rint(shown / np.float32(257)).astype(np.uint8))
    elif image.mode == "F":
        raise ValueError("its values are floating-point, of unknown range. Save it with 8 bits")
    if image.has_transparency_data:
        white = Image.new("RGBA", image.size, "white")
        image = Image.alpha_composite(white, image.convert("RGBA"))
    return image.convert("RGB")
