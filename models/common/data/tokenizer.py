"""A checkpoint's `tokenizer.json`, set up so that text can never turn into a control token."""

import functools
import json
from pathlib import Path
from typing import Any

from autopar.errors import AutoparError
from autopar.extras import optional_import
from autopar.models.common.config import Config


class Tokenizer:
    def __init__(self, config: Config, path: Path) -> None:
        try:
            self._definition = path.read_bytes()
        except OSError as error:
            raise AutoparError(
                f"Cannot read {path}: {error.strerror}. Copy it from the model that this "
                "checkpoint came from."
            ) from error
        self._path = path
        self._vision_ids = {
            "<|vision_start|>": config.vision_start_token_id,
            "<|vision_end|>": config.vision_end_token_id,
            "<|image_pad|>": config.image_token_id,
            "<|video_pad|>": config.video_token_id,
        }
        find = self._backend.token_to_id
        for name, wanted in self._vision_ids.items():
            if find(name) not in (None, wanted):
                raise AutoparError(f"{path} gives {name} the id {find(name)}, the config {wanted}.")
        self.turn_start: int = find("<|im_start|>")
        self.turn_end: int = find("<|im_end|>")
        if None in (self.turn_start, self.turn_end):
            raise AutoparError(f"{path} lacks <|im_start|> or <|im_end|>, which mark the turns.")
        if (size := max(self._backend.get_vocab().values()) + 1) > config.text.vocab_size:
            raise AutoparError(
                f"{path} has {size} tokens, and the model only {config.text.vocab_size}."
            )
        self.stop_ids = frozenset(
            {self.turn_end, config.eos_token_id, find("<|endoftext|>")} - {None}
        )
        self._control_ids = frozenset({self.turn_start, self.turn_end, *self._vision_ids.values()})

    def encode(self, text: str) -> list[int]:
        try:
            text.encode()
        except UnicodeError:
            raise AutoparError("The text holds half of a surrogate pair: a cut emoji?") from None
        ids: list[int] = list(self._as_plain_text(text).ids)
        if clash := self._control_ids.intersection(ids):
            raise AutoparError(
                f"{self._path} uses the id {min(clash)} for text, but the model reserves it."
            )
        return ids

    def decode(self, ids: list[int]) -> str:
        return str(self._backend.decode(ids, skip_special_tokens=True))

    @functools.cached_property
    def _backend(self) -> Any:
        tokenizers = optional_import("tokenizers", "models")
        names = ("<|im_start|>", "<|im_end|>", "<|endoftext|>", *self._vision_ids)
        try:
            definition = json.loads(self._definition) | {"padding": None, "truncation": None}
            backend = tokenizers.Tokenizer.from_str(json.dumps(definition))
            known = _usable(backend).token_to_id
            backend.add_special_tokens([name for name in names if known(name) is not None])
            return _usable(backend)
        except Exception as error:  # the library raises nothing more exact
            raise AutoparError(f"{self._path} is not a valid tokenizer: {error}.") from error

    def _as_plain_text(self, text: str) -> Any:
        """Encodes special tokens as the text that spells them."""
        if hasattr(self._backend, "encode_special_tokens"):  # before tokenizers 1.0
            self._backend.encode_special_tokens = True
            return self._backend.encode(text, add_special_tokens=False)
        return self._backend.encode(text, add_special_tokens=False, encode_special_tokens=True)

    def __getstate__(self) -> dict[str, Any]:
        # A worker builds the backend anew, which is smaller to send.
        return {name: value for name, value in vars(self).items() if name != "_backend"}


def _usable(backend: Any) -> Any:
    """Since tokenizers 1.0, only a compiled tokenizer encodes."""
    return backend.compile() if hasattr(backend, "compile") else backend
