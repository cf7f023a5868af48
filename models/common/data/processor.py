"""Encodes conversations with a checkpoint's chat template, for training and for generation."""

import itertools
from collections.abc import Iterable, Iterator, Sequence
from dataclasses import replace
from pathlib import Path
from typing import Any, NamedTuple, TypeGuard

import numpy as np
from numpy.typing import ArrayLike

from autopar.errors import AutoparError
from autopar.models.common.batch import Sizes, bucket
from autopar.models.common.checkpoints.files import COMPANIONS, PathLike, find_folder
from autopar.models.common.checkpoints.loading import load_config
from autopar.models.common.data.boxes import check_boxes, with_turns, write_objects
from autopar.models.common.data.chat import Chat
from autopar.models.common.data.coordinates import check_coordinates
from autopar.models.common.data.fields import located
from autopar.models.common.data.images import ImageSettings, Picture, check_whole
from autopar.models.common.data.media import video_of
from autopar.models.common.data.sizing import MediaSize, Sizer
from autopar.models.common.data.styles import read_record
from autopar.models.common.data.template import CHATML
from autopar.models.common.data.tokenizer import END, PADS, START
from autopar.models.common.data.turns import Conversation, Media, Turn
from autopar.models.common.examples import IGNORED, Example, vision_of
from autopar.models.common.family import family_of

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


class Processor:
    """A checkpoint's tokenizer, chat template and picture settings.

    Can be pickled, and shared by threads.

    Args:
        source: The checkpoint's folder or hub id.
        max_pixels: Shrink pictures and frames to this many pixels, unless their part gives a size.
            By default, as `preprocessor_config.json` says.
        max_tokens: Refuse longer samples. By default, the model's `max_position_embeddings`.
        chat_template: A Jinja template to use in place of the checkpoint's.
        legacy: Encode as released versions did, for a run that one of them began.
    """

    def __init__(
        self,
        source: PathLike,
        *,
        max_pixels: int | None = None,
        max_tokens: int | None = None,
        chat_template: str | None = None,
        legacy: bool = False,
    ) -> None:
        self.config = config = load_config(source)
        self.max_tokens = max_tokens or config.text.max_position_embeddings
        folder, tower = find_folder(source, COMPANIONS), family_of(config).tower
        self._chat = Chat(config, folder, chat_template)
        self._tokenizer, self._legacy = self._chat.tokenizer, legacy
        # Runs from before templates were read resume with CHATML, and keep their frames' size.
        is_old = legacy and chat_template == CHATML
        self._sizer = Sizer(config, tower, folder, max_pixels, is_old, legacy) if tower else None

    @property
    def stop_ids(self) -> frozenset[int]:
        """The tokens that end an answer."""
        return self._chat.stop_ids

    @property
    def answer_end(self) -> tuple[str, int] | None:
        """The token with which the template ends an answer, and its id."""
        name = self._chat.answer_end
        return (name, self._tokenizer.controls[name]) if name else None

    @property
    def chat_template(self) -> str:
        return self._chat.template.text

    @property
    def changed_settings(self) -> dict[str, dict[str, Any]]:
        """What a checkpoint's "image" and "video" settings must say to resize as this does."""
        return self._sizer.changes if self._sizer else {}

    @property
    def image_settings(self) -> ImageSettings:
        return self._sizing.image_settings

    @property
    def video_settings(self) -> ImageSettings:
        return self._sizing.video_settings

    @property
    def pixel_limit(self) -> int | None:
        """The most pixels that a picture keeps. None for a text-only model."""
        return self.image_settings.max_pixels if self._sizer else None

    @property
    def pixels_per_token(self) -> int | None:
        return self._sizer.pixels_per_token if self._sizer else None

    def split(self, conversation: Conversation | dict[str, Any]) -> list[Conversation]:
        """The samples to `encode` of a record, which is as a rule the only one.

        Some templates drop an answer's reasoning once the conversation goes on. That answer is then
        learned in a sample that ends with it, and is only context in the later ones.
        """
        conversation = _as_conversation(conversation)
        turns, later = conversation.turns, []
        with located(conversation.origin):
            while (dropped := self._dropped(turns, conversation)) and dropped[-1] < len(turns) - 1:
                after = range(dropped[-1] + 1, len(turns))
                cut = next((at for at in after if turns[at].role == "user"), after[0])
                if _answers(turns[cut:]):
                    context = (replace(turn, learned=False) for turn in turns[:cut])
                    later.append((*context, *turns[cut:]))
                turns = turns[:cut]
        return [with_turns(conversation, each) for each in (turns, *reversed(later))]

    def encode(self, conversation: Conversation | dict[str, Any]) -> Example:
        """A training example, with loss on the assistant's words and on the ends of its turns.

        A dict is a record as a data file holds it, with paths from the working directory.
        """
        conversation = _as_conversation(conversation)
        with located(conversation.origin):
            return self._with_pixels(*self._tokenize(conversation, prompt=False))

    def encode_prompt(
        self,
        text: str,
        images: Sequence[Picture] = (),
        videos: Sequence[Picture | Sequence[Picture]] = (),
        system: str | None = None,
    ) -> Example:
        """The pictures, the videos and the text as a user's turn, then the start of the answer."""
        if not (_is_list(images) and _is_list(videos)):
            raise AutoparError("images must be a list of pictures, and videos a list of videos.")
        media = [Media("image", (picture,)) for picture in images]
        media += [
            video_of(list(one)) if _is_list(one) else Media("video", file=one) for one in videos
        ]
        turns = [] if system is None else [Turn("system", (system,))]
        conversation = Conversation((*turns, Turn("user", (*media, text))))
        return self._with_pixels(*self._tokenize(conversation, prompt=True))

    def measure(self, conversation: Conversation | dict[str, Any]) -> Sizes:
        """The padded sizes that `encode`'s result will need. Seldom decodes a picture."""
        return bucket(self.config, Sizes(*self.count(conversation)[:3]))

    def count(self, conversation: Conversation | dict[str, Any]) -> Counts:
        """What `encode`'s result will hold. Seldom decodes a picture."""
        conversation = _as_conversation(conversation)
        with located(conversation.origin):
            example, plans = self._tokenize(conversation, prompt=False)
            check_whole([frame for plan in plans for frame in plan.media.frames], self._legacy)
        kinds = [plan.media.kind for plan in plans]
        return Counts(
            tokens=len(example.input_ids),
            patches=sum(plan.patches for plan in plans),
            segments=sum(plan.steps for plan in plans),
            labels=int((example.labels[1:] != IGNORED).sum()),
            pictures=kinds.count("image"),
            videos=kinds.count("video"),
            shrunk=sum(plan.shrunk for plan in plans),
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

    def spell(self, ids: ArrayLike) -> str:
        """The text of tokens, with those that mark turns and pictures."""
        return self._tokenizer.spell(np.asarray(ids, int).tolist())

    @property
    def _sizing(self) -> Sizer:
        if self._sizer is None:
            raise AutoparError(
                f'A {self.config.model_type} model reads only text, so it takes no "images", '
                '"videos" or "objects". Remove them, or use a vision model.'
            )
        return self._sizer

    def _tokenize(
        self, conversation: Conversation, prompt: bool
    ) -> tuple[Example, list[MediaSize]]:
        """An example that still lacks its pixels, and the plans for those."""
        config, turns = self.config, conversation.turns
        if not prompt and not _answers(turns):
            raise AutoparError(
                'The conversation has no assistant turn, or only ones with a "weight" or "loss" of '
                "0, so nothing to learn from."
            )
        parts = [part for turn in turns for part in turn.parts]
        self._check_length(sum(len(x) for x in parts if isinstance(x, str)) // _LONGEST_TOKEN)
        plans = [self._sizing.plan(part) for part in parts if isinstance(part, Media)]
        if conversation.references or conversation.boxes:
            sizes = [self._sizing.sizes(plan) for plan in plans if plan.media.kind == "image"]
            turns = write_objects(conversation, self._sizing.box_style, sizes)

        # The text has one pad token for each run of them, which is repeated at the end.
        texts, runs = [], []
        for plan in plans:
            stamps = self._sizing.stamps(plan)
            texts.append("".join(stamp + START + PADS[plan.media.kind] + END for stamp in stamps))
            runs += [plan.patches // vision_of(config).patches_per_token // len(stamps)] * len(
                stamps
            )
        tokens, answers = self._chat.encode(turns, conversation.tools, texts, prompt)
        self._check_length(len(tokens) + sum(runs) - len(runs))
        if not (prompt or self._legacy):
            self._check_targets(conversation, plans, [tokens[end - 1] for _, end in answers])

        ids, labels = np.array(tokens, np.int32), np.full(len(tokens), IGNORED, np.int32)
        for start, end in answers:
            labels[start:end] = ids[start:end]
        repeats = np.ones(len(ids), int)
        if plans:
            pads = np.flatnonzero(np.isin(ids, (config.image_token_id, config.video_token_id)))
            repeats[pads] = runs
            labels[pads - 1] = labels[pads] = labels[pads + 1] = IGNORED
        return Example(ids.repeat(repeats), labels.repeat(repeats)), plans

    def _dropped(self, turns: Sequence[Turn], conversation: Conversation) -> list[int]:
        return [] if self._legacy else self._chat.dropped_reasoning(turns, conversation.tools)

    def _check_targets(
        self, conversation: Conversation, plans: list[MediaSize], ends: list[int]
    ) -> None:
        """Refuses what would teach something else than was meant. `ends` end the answers."""
        turns, template = conversation.turns, self._chat.template.name
        if any(map(_is_empty, _answers(turns))):
            raise AutoparError(
                "An answer is empty, so the model would learn to say nothing. Fill it in, remove "
                'the record, or give that turn a "weight" of 0.'
            )
        if dropped := self._dropped(turns, conversation):
            raise AutoparError(
                f"{template} drops the reasoning of turn {dropped[0] + 1}. Encode each sample that "
                "`Processor.split` gives, or use a template that writes it."
            )
        if self.stop_ids.isdisjoint(ends):
            raise AutoparError(
                f"{template} ends no answer with a special token of this model, which would never "
                "learn to stop. Write {{ eos_token }} after each answer."
            )
        check_boxes(conversation.boxes)
        if self._sizer:
            check_coordinates(turns, plans, self._sizer)

    def _check_length(self, at_least: int) -> None:
        if at_least > self.max_tokens:
            raise TooLong(
                f"The sample has at least {at_least:,} tokens, and the limit is "
                f"{self.max_tokens:,}. Shorten it, lower max_pixels or raise max_tokens."
            )

    def _with_pixels(self, example: Example, plans: list[MediaSize]) -> Example:
        pictures, videos = (
            tuple(self._sizing.patches(plan) for plan in plans if plan.media.kind == kind)
            for kind in ("image", "video")
        )
        return Example(example.input_ids, example.labels, pictures, videos)


def _as_conversation(given: Conversation | dict[str, Any]) -> Conversation:
    return given if isinstance(given, Conversation) else read_record(given, Path.cwd())


def _answers(turns: Sequence[Turn]) -> list[Turn]:
    """The turns that are learned."""
    return [turn for turn in turns if turn.role == "assistant" and turn.learned]


def _is_empty(answer: Turn) -> bool:
    said = "".join(part if isinstance(part, str) else part.kind for part in answer.parts)
    if said.lstrip().startswith("<think>"):
        said = said.split("</think>", 1)[-1]
    return not said.strip() and "tool_calls" not in answer.fields


def _is_list(given: object) -> TypeGuard[Sequence[Any]]:
    return isinstance(given, Sequence) and not isinstance(given, str | bytes)
