"""Reads conversations in the `messages` and the LLaVA `conversations` styles into one form."""

import base64
import bisect
import itertools
import os
import re
import reprlib
import unicodedata
from collections import deque
from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from dataclasses import dataclass
from pathlib import Path, PureWindowsPath
from typing import Any, SupportsIndex
from urllib.parse import unquote

from PIL import Image

from autopar.errors import AutoparError
from autopar.models.common.checkpoints.files import PathLike
from autopar.models.common.data.images import Picture
from autopar.models.common.data.records import RecordFile

_ROLES = {
    "system": "system",
    "user": "user",
    "human": "user",
    "assistant": "assistant",
    "gpt": "assistant",
}
# LLaVA data sets put a line break after the marker, which is no part of the text.
_MARKER = re.compile(r"<(image|video)>(?:\r?\n)?")


@dataclass(frozen=True)
class Media:
    kind: str  # "image" or "video"
    frames: tuple[Picture, ...]


@dataclass(frozen=True)
class Turn:
    role: str  # "system", "user" or "assistant"
    parts: tuple[str | Media, ...]


@dataclass(frozen=True)
class Conversation:
    turns: tuple[Turn, ...]
    origin: str = ""  # the file and line, for errors
    unused: frozenset[str] = frozenset()  # the names of fields that play no part in training


class Conversations:
    """The conversations of a JSON or JSON Lines file, by number.

    Holds offsets rather than contents, can be pickled, and may be read from several threads: it is
    a random-access source for grain. A record is checked when it is read.

    Args:
        path: The file.
        root: The folder from which pictures' relative paths start. By default, the file's own.
    """

    def __init__(self, path: PathLike | Sequence[PathLike], root: PathLike | None = None) -> None:
        given = [path] if isinstance(path, str | os.PathLike) else path
        self.paths = tuple(Path(each).expanduser().absolute() for each in given)
        if not self.paths:
            raise AutoparError("The list of data files is empty.")
        self._files = [RecordFile(each) for each in self.paths]
        self._starts = [0, *itertools.accumulate(map(len, self._files))]
        self._root = Path(root).expanduser().absolute() if root else None

    def __len__(self) -> int:
        return self._starts[-1]

    def __getitem__(self, index: SupportsIndex) -> Conversation:
        file, number = self._find(index)
        record, origin = file.read(number), file.origin(number)
        with located(origin):
            return Conversation(parse_turns(record, self._root or file.path.parent), origin)

    def origin(self, index: SupportsIndex) -> str:
        """Where a record lies: "file, line N", or "file, row N"."""
        file, number = self._find(index)
        return file.origin(number)

    def _find(self, index: SupportsIndex) -> tuple[RecordFile, int]:
        number = range(len(self))[index]
        which = bisect.bisect_right(self._starts, number) - 1
        return self._files[which], number - self._starts[which]

    def __iter__(self) -> Iterator[Conversation]:
        return (self[index] for index in range(len(self)))

    def __repr__(self) -> str:
        # grain compares this on resuming, so it leaves out the folder, which may have moved.
        return f"<Conversations: {len(self)} in {', '.join(path.name for path in self.paths)}>"


@contextmanager
def located(origin: str) -> Iterator[None]:
    """Starts the message of any `AutoparError` with `origin`."""
    try:
        yield
    except AutoparError as error:
        raise type(error)(f"{origin}: {error}" if origin else str(error)) from None


def parse_turns(record: Any, root: Path) -> tuple[Turn, ...]:
    messages = _field(record, "messages", "conversations")
    if not isinstance(messages, list) or not messages:
        raise AutoparError(
            'A record must be an object with a list of turns under "messages" or "conversations", '
            f"but this is {reprlib.repr(record)}."
        )
    if record.get("system"):
        messages = [{"role": "system", "content": record["system"]}, *messages]
    turns = [_parse_turn(message, root) for message in messages]

    videos = _as_list(_field(record, "videos", "video"))
    if videos and not any(isinstance(video, list) for video in videos):
        videos = [_field(record, "videos", "video")]  # the frames of a single video
    listed = {"image": _as_list(_field(record, "images", "image")), "video": videos}
    for kind, sources in listed.items():
        turns = _fill_places(turns, kind, [_media(kind, source, root) for source in sources])
    return tuple(turns)


def _parse_turn(message: Any, root: Path) -> Turn:
    """A turn in which a `Media` without frames stands for the next one that the record lists."""
    speaker, content = _field(message, "role", "from"), _field(message, "content", "value")
    if (role := _ROLES.get(str(speaker).strip().lower())) is None:
        raise AutoparError(
            f'A turn needs a "role" (or "from") that is one of {", ".join(_ROLES)}, but this is '
            f"{reprlib.repr(message)}."
        )
    if isinstance(content, list):
        return Turn(role, tuple(_parse_part(part, root) for part in content))
    if not isinstance(content, str):
        raise AutoparError(
            f'The "content" (or "value") of a turn must be a string or a list of parts, but is '
            f"{reprlib.repr(content)}."
        )
    pieces = _MARKER.split(content) if role == "user" else [content]
    parts = [Media(piece, ()) if number % 2 else piece for number, piece in enumerate(pieces)]
    return Turn(role, tuple(part for part in parts if part))


def _parse_part(part: Any, root: Path) -> str | Media:
    if isinstance(part, str):
        return part
    kinds = ("text", "image", "image_url", "video")
    kind = _field(part, "type") or next((k for k in kinds if _field(part, k) is not None), None)
    if kind == "text" and isinstance(part.get("text"), str):
        return str(part["text"])
    if kind not in kinds[1:]:
        raise AutoparError(
            f"A part of a turn must be text, an image or a video, but is {reprlib.repr(part)}."
        )
    source, kind = _field(part, kind, "path", "url"), kind.removesuffix("_url")
    return Media(kind, ()) if source is None else _media(kind, source, root)


def _fill_places(turns: list[Turn], kind: str, listed: list[Media]) -> list[Turn]:
    place = Media(kind, ())
    places = sum(turn.parts.count(place) for turn in turns)
    first = next((number for number, turn in enumerate(turns) if turn.role == "user"), None)
    if not places and first is not None:  # no markers: they open the first question
        return [
            Turn("user", (*listed, *turn.parts)) if number == first else turn
            for number, turn in enumerate(turns)
        ]
    if places != len(listed):
        raise AutoparError(
            f'The turns have {places} <{kind}> marker(s), but "{kind}s" lists {len(listed)}. To '
            f'keep <{kind}> as text, write it in a part of type "text".'
        )
    queue = deque(listed)
    return [
        Turn(turn.role, tuple(queue.popleft() if part == place else part for part in turn.parts))
        for turn in turns
    ]


def _media(kind: str, source: Any, root: Path) -> Media:
    if kind == "video" and not (isinstance(source, list) and source):
        raise AutoparError(
            f"A video must be a list of frames, but is {reprlib.repr(source)}. Save the frames of "
            "a video file as pictures, with ffmpeg for one."
        )
    frames = source if kind == "video" else [source]
    return Media(kind, tuple(_picture(frame, root) for frame in frames))


def _picture(source: Any, root: Path) -> Picture:
    if isinstance(source, dict):
        source = _field(source, "url", "path") or source
    if isinstance(source, bytes | os.PathLike | Image.Image):
        return source
    if not isinstance(source, str):
        raise AutoparError(f"A picture must be given by its path, not as {reprlib.repr(source)}.")
    if source.startswith("data:"):
        try:
            return base64.b64decode(source.partition(",")[2])
        except ValueError as error:
            raise AutoparError(f"A picture's data: URL is not valid base64 ({error}).") from None
    if source.startswith("file://"):
        source = unquote(source.removeprefix("file://"))
    elif re.match(r"\w\w+://", source):
        raise AutoparError(f"The picture {source} is not fetched. Download it, and give its path.")
    for path in _spellings(source, root):
        if os.path.isfile(path):  # unlike Path.is_file, false for names that cannot exist
            return path
    raise AutoparError(f"There is no picture {source!r}. Relative paths start from {root}.")


def _spellings(written: str, root: Path) -> Iterator[Path]:
    """Where a path, perhaps written on another system, may lead."""
    for name in (written, *(unicodedata.normalize(form, written) for form in ("NFC", "NFD"))):
        yield root / os.path.expanduser(name)
        windows = PureWindowsPath(name)
        if not windows.anchor:
            yield root.joinpath(*windows.parts)
        elif windows.drive and root.name in windows.parts:  # the folder was copied from there
            yield root.joinpath(*windows.parts[windows.parts.index(root.name) + 1 :])


def _field(record: Any, *names: str) -> Any:
    """The first of these fields that is set. Exports write null for those that do not apply."""
    fields = record if isinstance(record, dict) else {}
    return next((fields[name] for name in names if fields.get(name) is not None), None)


def _as_list(value: Any) -> list[Any]:
    return value if isinstance(value, list) else [] if value is None or value == "" else [value]
