"""Encodes conversations with Qwen's chat template, for training and for generation."""

import itertools
import math
from collections.abc import Iterable, Iterator, Sequence
from dataclasses import replace
from pathlib import Path
from typing import Any, NamedTuple

import numpy as np
from numpy.typing import ArrayLike

from autopar.errors import AutoparError
from autopar.models.common.batch import Sizes, bucket
from autopar.models.common.checkpoints.files import COMPANIONS, PathLike, find_folder, read_json
from autopar.models.common.checkpoints.loading import load_config
from autopar.models.common.data import images
from autopar.models.common.data.conversations import Conversation, Media, Turn, located, parse_turns
from autopar.models.common.data.images import ImageSettings, Picture
from autopar.models.common.data.template import CHATML
from autopar.models.common.data.tokenizer import Tokenizer
from autopar.models.common.examples import IGNORED, Example

_DEFAULT_SYSTEM = Turn("system", ("You are a helpful assistant.",))
_LONGEST_TOKEN = 256  # in characters; lets a huge text be refused without tokenising it


class TooLong(AutoparError):
    """A sample has more tokens than `max_tokens`."""


class Counts(NamedTuple):
    """What an example holds, without padding."""

    tokens: int
    patches: int
    segments: int  # the sum of the grids' times
    labels: int  # the positions that bear loss, after the shift
    pictures: int
    videos: int
    shrunk: int  # the pictures that the pixel limit made smaller


class _Encoded(NamedTuple):
    ids: list[int]
    labels: list[int]
    media: list[Media]
    needed: Sizes


class Processor:
    """A checkpoint's tokenizer and picture settings. Can be pickled, and shared by threads.

    Args:
        source: The checkpoint's folder or hub id.
        max_pixels: Shrink pictures and frames to this many pixels; 784 make one token. By default,
            as `preprocessor_config.json` says.
        max_tokens: Refuse longer samples. By default, the model's `max_position_embeddings`.
    """

    def __init__(
        self,
        source: PathLike,
        *,
        max_pixels: int | None = None,
        max_tokens: int | None = None,
        chat_template: str | None = None,
    ) -> None:
        if chat_template not in (None, CHATML):
            raise AutoparError("Only the built-in chat template can be used.")
        self.config = load_config(source)
        self.max_tokens = max_tokens or self.config.text.max_position_embeddings
        folder = find_folder(source, COMPANIONS)
        self._tokenizer = Tokenizer(self.config, folder / "tokenizer.json")
        self.image_settings = self._settings(folder, "image", ImageSettings(), max_pixels)
        self.video_settings = self._settings(folder, "video", self.image_settings, max_pixels)

    @property
    def stop_ids(self) -> frozenset[int]:
        """The tokens that end an answer."""
        return self._tokenizer.stop_ids

    @property
    def pixel_limit(self) -> int | None:
        """The most pixels that a picture keeps. None for a text-only model."""
        return self.image_settings.max_pixels if self.config.vision else None

    @property
    def pixels_per_token(self) -> int | None:
        vision = self.config.vision
        return vision.patch_size**2 * vision.patches_per_token if vision else None

    def encode(self, conversation: Conversation | dict[str, Any]) -> Example:
        """A training example, with loss on the assistant's words and on the ends of its turns.

        A dict is a record as a data file holds it, with paths from the working directory.
        """
        conversation = _as_conversation(conversation)
        with located(conversation.origin):
            return self._with_pixels(self._tokenize(conversation.turns, prompt=False))

    def encode_prompt(
        self,
        text: str,
        images: Sequence[Picture] = (),
        videos: Sequence[Sequence[Picture]] = (),
        system: str | None = None,
    ) -> Example:
        """The pictures, the videos and the text as a user's turn, then the start of the answer."""
        if any(
            isinstance(x, str | bytes) or not isinstance(x, Sequence) for x in (images, *videos)
        ):
            raise AutoparError("images must be a list of pictures, and each video one of frames.")
        media = [Media("image", (picture,)) for picture in images]
        media += [Media("video", tuple(frames)) for frames in videos]
        opening = _DEFAULT_SYSTEM if system is None else Turn("system", (system,))
        turns = (opening, Turn("user", (*media, text)))
        return self._with_pixels(self._tokenize(turns, prompt=True))

    def measure(self, conversation: Conversation | dict[str, Any]) -> Sizes:
        """The padded sizes that `encode`'s result will need. Seldom decodes a picture."""
        return bucket(self.config, Sizes(*self.count(conversation)[:3]))

    def count(self, conversation: Conversation | dict[str, Any]) -> Counts:
        """What `encode`'s result will hold. Seldom decodes a picture."""
        conversation = _as_conversation(conversation)
        with located(conversation.origin):
            encoded = self._tokenize(conversation.turns, prompt=False)
            images.check_whole([frame for item in encoded.media for frame in item.frames])
            pictures = [item.frames[0] for item in encoded.media if item.kind == "image"]
            return Counts(
                *encoded.needed,
                sum(label != IGNORED for label in encoded.labels[1:]),
                len(pictures),
                len(encoded.media) - len(pictures),
                sum(
                    math.prod(images.size_of(p)) > self.image_settings.max_pixels for p in pictures
                ),
            )

    def stream(self, ids: Iterable[int]) -> Iterator[str]:
        """The pieces of `decode(ids)`, each as soon as it is final."""
        answer, sent = [], 0
        for token in itertools.takewhile(lambda token: token not in self.stop_ids, map(int, ids)):
            answer.append(token)
            if len(text := self._tokenizer.decode(answer).rstrip("\ufffd")) > sent:
                yield text[sent:]
                sent = len(text)
        if rest := self._tokenizer.decode(answer)[sent:]:
            yield rest

    def decode(self, ids: ArrayLike) -> str:
        """The text of generated tokens, up to the first that ends the answer."""
        tokens = np.asarray(ids, int).reshape(-1).tolist()
        answer = itertools.takewhile(lambda token: token not in self.stop_ids, tokens)
        return self._tokenizer.decode(list(answer))

    def _settings(
        self, folder: Path, kind: str, settings: ImageSettings, max_pixels: int | None
    ) -> ImageSettings:
        own_file = ("video_" if kind == "video" else "") + "preprocessor_config.json"
        # Newer versions of transformers put both kinds into one file, which then takes priority.
        for name, key in ((own_file, None), ("processor_config.json", f"{kind}_processor")):
            if (folder / name).exists():
                stored: Any = read_json(folder / name)
                if isinstance(stored := stored.get(key) if key else stored, dict):
                    with located(str(folder / name)):
                        settings = images.settings_from_hf(self.config, stored)
        if max_pixels is None:
            return settings
        least = min(settings.min_pixels, max_pixels)
        return replace(settings, min_pixels=least, max_pixels=max_pixels)

    def _settings_for(self, media: Media) -> ImageSettings:
        return self.image_settings if media.kind == "image" else self.video_settings

    def _template(
        self, turns: tuple[Turn, ...], prompt: bool
    ) -> Iterator[tuple[int | str | Media, bool]]:
        """The chat as control tokens, text and media, each with whether it bears loss."""
        for turn in turns if turns[0].role == "system" else (_DEFAULT_SYSTEM, *turns):
            yield self._tokenizer.turn_start, False
            yield f"{turn.role}\n", False
            for part in turn.parts:
                yield part, turn.role == "assistant" and isinstance(part, str)
            yield self._tokenizer.turn_end, turn.role == "assistant"
            yield "\n", False
        if prompt:
            yield self._tokenizer.turn_start, False
            yield "assistant\n", False

    def _tokenize(self, turns: tuple[Turn, ...], prompt: bool) -> _Encoded:
        if not prompt and not any(turn.role == "assistant" for turn in turns):
            raise AutoparError("The conversation has no assistant turn, so nothing to learn from.")
        config = self.config
        ids: list[int] = []
        labels: list[int] = []
        media: list[Media] = []
        patches = segments = 0

        def add(tokens: list[int], learned: bool = False) -> None:
            ids.extend(tokens)
            labels.extend(tokens if learned else [IGNORED] * len(tokens))
            self._check_length(len(ids))

        # Neighbouring texts are tokenised as one, as they would be in the rendered template.
        runs = itertools.groupby(self._template(turns, prompt), lambda p: (type(p[0]), p[1]))
        for (kind, learned), run in runs:
            pieces: list[Any] = [piece for piece, _ in run]
            if kind is int:
                add(pieces, learned)
            elif kind is Media:
                for item in pieces:
                    count, time = images.measure(config, item.frames, self._settings_for(item))
                    token = config.image_token_id if item.kind == "image" else config.video_token_id
                    body = [token] * (count // config.vision.patches_per_token)
                    add([config.vision_start_token_id, *body, config.vision_end_token_id])
                    media.append(item)
                    patches, segments = patches + count, segments + time
            else:
                self._check_length(sum(map(len, pieces)) // _LONGEST_TOKEN)
                add(self._tokenizer.encode("".join(pieces)), learned)
        return _Encoded(ids, labels, media, Sizes(len(ids), patches, segments))

    def _check_length(self, at_least: int) -> None:
        if at_least > self.max_tokens:
            raise TooLong(
                f"The sample has at least {at_least:,} tokens, and the limit is "
                f"{self.max_tokens:,}. Shorten it, lower max_pixels or raise max_tokens."
            )

    def _with_pixels(self, encoded: _Encoded) -> Example:
        pictures, videos = (
            tuple(
                images.prepare_video(self.config, item.frames, self._settings_for(item))
                for item in encoded.media
                if item.kind == kind
            )
            for kind in ("image", "video")
        )
        ids, labels = np.array(encoded.ids, np.int32), np.array(encoded.labels, np.int32)
        return Example(ids, labels, pictures, videos)


def _as_conversation(given: Conversation | dict[str, Any]) -> Conversation:
    return (
        given if isinstance(given, Conversation) else Conversation(parse_turns(given, Path.cwd()))
    )
