"""The one form into which records of every style are read."""

from dataclasses import dataclass, field
from typing import Any

from autopar.models.common.data.images import Picture


@dataclass(frozen=True)
class Media:
    """A picture or a video. With no source, it stands for the next one that the record lists."""

    kind: str  # "image" or "video"
    frames: tuple[Picture, ...] = ()
    file: Picture | None = None  # a video file, in place of frames
    options: dict[str, float] = field(default_factory=dict)  # its own size and sampling


@dataclass(frozen=True)
class Turn:
    role: str  # "system", "user", "assistant" or "tool"
    parts: tuple[str | Media, ...]
    learned: bool = True  # matters for the assistant's turns alone
    # For the chat template: name, reasoning_content, tool_calls and tool_call_id.
    fields: dict[str, Any] = field(default_factory=dict)


@dataclass(frozen=True)
class Box:
    """A box or a point, to be written in the model's format."""

    numbers: tuple[float, ...]  # x and y, once or twice
    picture: int  # which of the record's pictures it lies in
    in_pixels: bool  # or else in shares of the picture's sides


@dataclass(frozen=True)
class Conversation:
    turns: tuple[Turn, ...]
    origin: str = ""  # the file and line, for errors
    unused: frozenset[str] = frozenset()  # the names of fields that play no part in training
    tools: tuple[dict[str, Any], ...] = ()
    references: tuple[str, ...] = ()  # one for each <ref-object> in the turns
    boxes: tuple[Box, ...] = ()  # one for each <bbox>
