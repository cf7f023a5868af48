"""Reads local video files with PyAV: their header, and the frames shown at given times."""

import io
import os
from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from typing import Any, NamedTuple

from PIL import Image

from autopar.errors import AutoparError
from autopar.extras import optional_import
from autopar.models.common.data import formats
from autopar.models.common.data.images import MAX_ASPECT_RATIO, MAX_SOURCE_PIXELS, Picture, name_of

# Only containers that hold their own frames: a playlist would have FFmpeg open what it names.
_OPTIONS = {
    "format_whitelist": "mov,matroska,avi,flv,ogg,mpeg,mpegts,asf,gif",
    "protocol_whitelist": "none",
}
_SLACK = 0.5  # seconds by which a whole file may end before its header says
_SEEK = 5.0  # seconds from which it is quicker to seek than to decode


class Header(NamedTuple):
    size: tuple[int, int]  # before any rotation
    frames: int
    rate: float  # frames a second, on average


def read_header(file: Picture) -> Header:
    """Refuses a truncated file, for which it reads the last packets. Decodes nothing."""
    with _opened(file) as (container, stream):
        size = width, height = stream.codec_context.width, stream.codec_context.height
        rate = float(stream.average_rate or stream.guessed_rate or 0)
        if not rate or not min(size):
            raise ValueError("its header gives no size or no frame rate")
        if width * height > MAX_SOURCE_PIXELS or max(size) > MAX_ASPECT_RATIO * min(size):
            raise ValueError(f"its frames are {width} x {height}, which is too large or too thin")

        promised = (container.duration or 0) / 1e6
        if promised > _SEEK:
            last = (stream.start_time or 0) + int((promised - _SEEK) / stream.time_base)
            container.seek(last, stream=stream)
        ends = {stream.index: 0.0}
        for packet in container.demux():
            if (time := packet.dts if packet.pts is None else packet.pts) is not None:
                end = float((time + (packet.duration or 0)) * packet.time_base)
                ends[packet.stream.index] = max(end, ends.get(packet.stream.index, 0))
        if max(ends.values()) < promised - _SLACK - 1 / rate:
            raise ValueError(f"it is truncated, and ends before its {promised:.1f} seconds")
        start = float((stream.start_time or 0) * stream.time_base)
        seconds = float((stream.duration or 0) * stream.time_base) or ends[stream.index] - start
        return Header(size, max(1, round(seconds * rate)), rate)


def read_frames(file: Picture, times: Sequence[float]) -> Iterator[Image.Image]:
    """The upright frame that is shown at each of these rising times, in seconds."""
    with _opened(file) as (container, stream):
        width, height = stream.codec_context.width, stream.codec_context.height
        start = float((stream.start_time or 0) * stream.time_base)
        # Time stamps are rounded, so a frame counts as shown from a little before its own.
        early = 0.25 / float(stream.average_rate or stream.guessed_rate)
        frames = container.decode(stream)
        shown = coming = next(frames, None)
        for time in (start + time + early for time in times):
            if coming is not None and time - (coming.time or 0) > _SEEK:
                container.seek(int(time / stream.time_base), stream=stream)
                frames = container.decode(stream)
                shown = coming = next(frames, None)
            while coming is not None and _time_of(coming) <= time:
                shown, coming = coming, next(frames, None)
            if shown is None:
                raise ValueError("it is damaged, and a frame cannot be decoded")
            yield shown.to_image(width=width, height=height).rotate(shown.rotation, expand=True)


def _time_of(frame: Any) -> float:
    if frame.time is None:
        raise ValueError("its frames have no time stamps. Convert it to MP4")
    return float(frame.time)


@contextmanager
def _opened(file: Picture) -> Iterator[tuple[Any, Any]]:
    """A container and its video stream. Faults met in reading them get the file's name."""
    av = optional_import("av", "video")
    if isinstance(file, Image.Image):
        raise AutoparError("A video must be a file or a list of frames, not one picture.")
    # Before PyAV 19, a title that is not in UTF-8 was an error by default.
    lenient = {"metadata_errors": "replace"} if int(av.__version__.split(".")[0]) < 19 else {}
    try:
        with (
            io.BytesIO(file)
            if isinstance(file, bytes)
            else open(os.path.expanduser(file), "rb") as raw,
            av.open(raw, "r", container_options=_OPTIONS, **lenient) as container,
        ):
            if not container.streams.video:
                raise ValueError("it has no frames")
            yield container, container.streams.video[0]
            return
    except av.FFmpegError as error:
        cause = f"it is damaged, or not in a format such as MP4, WebM or AVI ({error.strerror})"
    except (OSError, ValueError) as error:
        cause = getattr(error, "strerror", None) or str(error)
    if (kind := formats.kind_of(file)) not in (None, formats.VIDEO, formats.GIF):
        cause = f"it is {kind}. Give a video file, or a list of frames"
    raise AutoparError(f"Cannot use the video {name_of(file)}: {cause}.")
