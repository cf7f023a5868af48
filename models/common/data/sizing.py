"""Chooses the size and the frames of each picture and video, from headers alone."""

import functools
import math
from dataclasses import replace
from pathlib import Path
from typing import Any, NamedTuple

import numpy as np

from autopar.errors import AutoparError
from autopar.models.common.config import Config
from autopar.models.common.data import images, videos
from autopar.models.common.data.fields import located
from autopar.models.common.data.images import ImageSettings, Size
from autopar.models.common.data.settings import (
    Sampling,
    as_stored,
    sampling_from_hf,
    stored_settings,
)
from autopar.models.common.data.turns import Media
from autopar.models.common.examples import Patches, vision_of
from autopar.models.common.family import Tower

VIDEO_TOKENS = 12_288  # the most that a video file gets, unless its checkpoint or its part says
_MARGIN = 1.05  # transformers caps no frame below this many times a video's least pixels


class MediaSize(NamedTuple):
    """What will be made of a picture or a video."""

    media: Media
    size: Size  # as it is stored
    area: tuple[float, float]  # the least and the most pixels of a frame
    times: list[float]  # of its frames, in seconds
    interval: float  # seconds from one step to the next
    steps: int  # the grid's time
    patches: int
    shrunk: bool  # a picture that the processor's limit makes smaller


class Sizer:
    """A checkpoint's settings for pictures and videos. A part's own sizes take priority.

    Args:
        config: The model.
        tower: Its family's vision tower.
        folder: The checkpoint.
        max_pixels: The limit on pictures, which also lowers that on frames.
        raise_frames: Whether `max_pixels` may raise the limit on frames too.
        legacy: As `Processor` takes it.
    """

    def __init__(
        self,
        config: Config,
        tower: Tower,
        folder: Path,
        max_pixels: int | None,
        raise_frames: bool,
        legacy: bool,
    ) -> None:
        self._config, self._vision, self._max_pixels = config, vision_of(config), max_pixels
        self._legacy = legacy
        self.box_style, self._stamped = tower.boxes, tower.stamps_frames
        self.pixels_per_token = self._vision.patch_size**2 * self._vision.patches_per_token
        self._video_pixels = VIDEO_TOKENS * self.pixels_per_token * self._vision.temporal_patch_size

        path, pictures = stored_settings(folder, "image") or (folder, {})
        with located(str(path)):
            self.image_settings = _limited(images.settings_from_hf(config, pictures), max_pixels)
        path, stored = stored_settings(folder, "video") or (folder, {})
        with located(str(path)):
            video = images.settings_from_hf(config, stored) if stored else self.image_settings
            self._sampling = sampling_from_hf(stored)
        self._frame_tokens = _frame_cap(stored, max_pixels, self.pixels_per_token)
        if self._stamped:  # such a model's video sizes are those of all frames together
            video = _limited(video, None if stored else self._video_pixels)
            if max_pixels and self._frame_tokens and not legacy:
                least = int(self._frame_tokens * self.pixels_per_token / _MARGIN)
                video = replace(video, min_pixels=min(video.min_pixels, least))
        elif max_pixels and (raise_frames or max_pixels < video.max_pixels):
            video = _limited(video, max_pixels)
        self.video_settings = video

        # What the checkpoint's settings must say for it to resize as this does.
        self.changes: dict[str, dict[str, Any]] = {}
        if max_pixels:
            self.changes["image"] = as_stored(self.image_settings)
        if max_pixels if stored else self._stamped:
            self.changes["video"] = ({} if stored else pictures) | as_stored(video)
        if max_pixels and self._stamped:
            cap = {"cap_pixels_per_frame": True, "max_video_tokens": self._frame_tokens}
            self.changes["video"] |= cap

    def plan(self, media: Media) -> MediaSize:
        span, options = self._vision.temporal_patch_size, media.options
        if media.file is None:
            size, rate = images.common_size(media.frames), _rate_of_frames(options)
            times = [number / rate for number in range(len(media.frames))]
        else:
            size, frames, own_rate = videos.read_header(media.file)
            count = self._frames_to_take(options, frames, own_rate)
            times = (np.linspace(0, frames - 1, count).round() / own_rate).tolist()
            rate = count / frames * own_rate
        steps = math.ceil(len(times) / span)
        area = self._area(media, len(times), steps * span)
        patches = steps * math.prod(self._resized(media, area, size)) // self._vision.patch_size**2
        is_limited = media.kind == "image" and options.keys() <= {"min_pixels"}
        shrunk = is_limited and math.prod(size) > area[1]
        return MediaSize(media, size, area, times, span / rate, steps, patches, shrunk)

    def stamps(self, plan: MediaSize) -> list[str]:
        """The text before each run of its tokens: for some models, the time of each step."""
        if plan.media.kind == "image" or not self._stamped:
            return [""]
        span = self._vision.temporal_patch_size
        steps = (plan.times[first : first + span] for first in range(0, len(plan.times), span))
        return [f"<{(times[0] + times[-1]) / 2:.1f} seconds>" for times in steps]

    def sizes(self, plan: MediaSize) -> tuple[Size, Size]:
        """A picture's or a frame's size as it is shown, and as it is resized."""
        shown = images.upright_size(plan.media.frames[0]) if plan.media.frames else plan.size
        return shown, self._resized(plan.media, plan.area, shown)

    def is_scaled(self, plan: MediaSize) -> bool:
        """Whether a limit resizes it, beyond the rounding to whole tokens."""
        sizes = (self._resized(plan.media, area, plan.size) for area in (plan.area, (0, math.inf)))
        return len(set(sizes)) > 1

    def patches(self, plan: MediaSize) -> Patches:
        media = plan.media
        frames = media.frames if media.file is None else videos.read_frames(media.file, plan.times)
        settings = self.image_settings if media.kind == "image" else self.video_settings
        new_size = functools.partial(self._resized, media, plan.area)
        made = images.to_patches(self._config, frames, settings, new_size, self._legacy)
        return replace(made, interval=plan.interval)

    def _resized(self, media: Media, area: tuple[float, float], size: Size) -> Size:
        if "resized_width" not in (options := media.options):
            return images.resized(self._config, size, *area)
        side = math.isqrt(self.pixels_per_token)
        width, height = (max(side, round(options[f"resized_{x}"])) for x in ("width", "height"))
        return images.resized(self._config, (width, height), 0, math.inf)

    def _area(self, media: Media, taken: int, frames: int) -> tuple[float, float]:
        """`frames` is `taken`, rounded up to whole steps."""
        options = media.options
        exact = options.keys() & {"resized_height", "resized_width"}
        if exact and (len(exact) < 2 or any(name.endswith("_pixels") for name in options)):
            raise AutoparError(
                'Give "resized_height" and "resized_width" together, and without "min_pixels", '
                '"max_pixels" or "total_pixels".'
            )
        settings = self.image_settings if media.kind == "image" else self.video_settings
        least: float = settings.min_pixels
        most: float = settings.max_pixels
        if media.kind == "video" and self._stamped:
            if self._legacy:
                most = min(most / frames, self._max_pixels or math.inf)
            elif self._frame_tokens:  # as transformers' `cap_pixels_per_frame`
                cap = min(self._frame_tokens * self.pixels_per_token, most // taken)
                most = max(cap, int(least * _MARGIN)) * taken / frames
            else:
                most /= frames
            least /= frames
        elif media.file is not None:
            most = min(most, self._video_pixels / frames)

        # Qwen counts a video's total for each step, and not for each frame.
        share = options.get("total_pixels", math.inf) * self._vision.temporal_patch_size / frames
        asked, allowed = (
            options.get("min_pixels", 0),
            min(options.get("max_pixels", math.inf), share),
        )
        if asked > allowed:
            raise AutoparError(f'"min_pixels" is {asked}, but the part allows {int(allowed)}.')
        most = allowed if allowed < math.inf else max(most, asked)
        return min(asked or least, most), most

    def _frames_to_take(self, options: dict[str, float], frames: int, rate: float) -> int:
        span, sampling = self._vision.temporal_patch_size, self._sampling
        by_rate = sorted(options.keys() & {"fps", "min_frames", "max_frames"})
        if "sample_fps" in options:
            raise AutoparError('"sample_fps" is for a list of frames. Give a video file "fps".')
        if by_rate and "nframes" in options:
            raise AutoparError(f'"nframes" and "{by_rate[0]}" are both set. Keep one.')
        if options.get("nframes", 0) > frames:
            raise AutoparError(f'"nframes" is {options["nframes"]}, but the video has {frames}.')
        if fixed := options.get("nframes", 0 if by_rate else sampling.num_frames):
            return min(max(1, round(fixed / span)) * span, frames)
        count = int(frames / rate * options.get("fps", sampling.fps))
        count = max(count, int(options.get("min_frames", sampling.min_frames)))
        count = min(count, int(options.get("max_frames", sampling.max_frames)), frames)
        # Qwen3-VL shows an odd last frame twice, where the earlier models take one fewer.
        return max(1, count if self._stamped else count // span * span)


def _limited(settings: ImageSettings, most: int | None) -> ImageSettings:
    if most is None:
        return settings
    return replace(settings, min_pixels=min(settings.min_pixels, most), max_pixels=most)


def _frame_cap(stored: dict[str, Any], max_pixels: int | None, pixels_per_token: int) -> int | None:
    """The most tokens in a frame, for a model whose video sizes are those of all frames."""
    caps = [stored.get("max_video_tokens", 768)] if stored.get("cap_pixels_per_frame") else []
    caps += [max(max_pixels // pixels_per_token, 1)] if max_pixels else []
    return min(caps, default=None)


def _rate_of_frames(options: dict[str, float]) -> float:
    """The frames a second of a video that is given as a list of them."""
    if names := sorted(options.keys() & {"nframes", "min_frames", "max_frames"}):
        raise AutoparError(f'"{names[0]}" is for a video file. Of a list, every frame is used.')
    if len(rates := {options[name] for name in ("fps", "sample_fps") if name in options}) > 1:
        raise AutoparError('"fps" and "sample_fps" are both set, and differ. Keep one.')
    return rates.pop() if rates else Sampling.fps
