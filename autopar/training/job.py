"""What a fine-tuning run is asked to do."""

import math
import os
from collections.abc import Sequence
from dataclasses import dataclass

import jax
import jax.numpy as jnp
from jax.typing import DTypeLike

from autopar.cost.hardware import Hardware
from autopar.errors import AutoparError
from autopar.files import as_folder

DTYPES = ("bfloat16", "float32")

PathLike = str | os.PathLike[str]


@dataclass(frozen=True)
class Job:
    """The options of `autopar finetune`, which docs/finetuning.md describes, under its names."""

    model: PathLike
    data: PathLike | Sequence[PathLike]
    out: PathLike = ""
    steps: int | None = None
    batch: int = 8
    merge: int = 1
    lr: float | None = None
    warmup: int = 10
    decay_steps: int | None = None
    weight_decay: float = 0.0
    clip: float = 1.0
    freeze_vision: bool = False
    from_scratch: bool = False
    dtype: str | None = None
    remat: bool | None = None
    seed: int = 0
    image_root: PathLike | None = None
    max_pixels: int | None = None
    max_tokens: int | None = None
    checkpoint_every: int = 100
    keep: int = 2
    save_dtype: str | None = None
    accept_changes: bool = False
    memory_limit: int | str | None = None
    hardware: Hardware | str | None = None
    epochs: float | None = None
    lora: int | None = None
    lora_alpha: float | None = None
    skip_long: bool = False
    eval_data: PathLike | Sequence[PathLike] | None = None
    eval_fraction: float | None = None
    eval_every: int | None = None
    tensorboard: bool | PathLike = False
    microbatches: int | None = None
    field: Sequence[str] | None = None
    ignore_field: Sequence[str] | None = None
    chat_template: PathLike | None = None
    lora_targets: Sequence[str] | None = None
    adapter: PathLike | None = None
    offload: bool = True

    def __post_init__(self) -> None:
        for name in ("field", "ignore_field", "lora_targets"):  # as a checkpoint's notes hold them
            given = getattr(self, name) or []
            words = [given] if isinstance(given, str) else list(given)
            if name == "lora_targets":
                words = " ".join(words).replace(",", " ").split()
            object.__setattr__(self, name, words or None)

        def require(name: str, holds: bool, wanted: str) -> None:
            if not holds:
                raise AutoparError(f"{flag(name)} must be {wanted}, not {getattr(self, name)!r}.")

        counts = ("steps", "batch", "merge", "microbatches", "checkpoint_every", "keep")
        for name in (*counts, "lora", "eval_every"):
            require(name, getattr(self, name) is None or getattr(self, name) >= 1, "1 or more")
        for name, limit in (("epochs", math.inf), ("lora_alpha", math.inf), ("eval_fraction", 1)):
            holds = getattr(self, name) is None or 0 < getattr(self, name) < limit
            require(name, holds, "above 0" + " and below 1" * (limit == 1))
        for name in ("lr", "warmup", "weight_decay"):
            require(name, 0 <= (getattr(self, name) or 0) < math.inf, "0 or more")
        for name in ("dtype", "save_dtype"):
            require(name, getattr(self, name) in (None, *DTYPES), " or ".join(DTYPES))
        require("merge", self.merge <= self.batch, f"at most --batch ({self.batch})")
        require("clip", self.clip > 0, "above 0")
        require("seed", 0 <= self.seed < 2**31, "from 0 to 2147483647")
        after_warmup = self.decay_steps is None or self.decay_steps > self.warmup
        require("decay_steps", after_warmup, f"above --warmup ({self.warmup})")
        pairs = [word.partition("=")[::2] for word in self.field or ()]
        is_plain = all(len({*names} - {""}) == len(pairs) for names in zip(*pairs, strict=True))
        require("field", is_plain, "NEW=OLD, with no name twice on one side")
        as_folder(self.out)
        for one, other, why in _EXCLUSIVE:
            if getattr(self, one) and getattr(self, other):
                raise AutoparError(f"{flag(one)} with {flag(other)} {why}.")
        for name in ("lora_alpha", "lora_targets"):
            if getattr(self, name) and not (self.lora or self.adapter):
                raise AutoparError(f"{flag(name)} is for an adapter, so it needs --lora RANK.")
        if self.eval_every and not (self.eval_data or self.eval_fraction):
            raise AutoparError("--eval-every needs --eval-data or --eval-fraction.")

    def last_step(self, records: int, done: int = 0, seen: int = 0) -> int:
        """After `done` steps, which saw `seen` records of this data.

        A step that ends a pass over the data is filled up from the next.
        """
        left = math.ceil(round(((self.epochs or 1) * records - seen) / self.batch, 9))
        return self.steps or done + max(left, 0) or 1


_EXCLUSIVE = (
    ("freeze_vision", "from_scratch", "would leave the tower random"),
    ("lora", "from_scratch", "would leave the model random"),
    ("adapter", "from_scratch", "would leave the model random"),
    ("steps", "epochs", "gives the run two lengths. Leave one out"),
    ("eval_data", "eval_fraction", "gives two sets to evaluate on. Leave one out"),
)


def flag(name: str) -> str:
    """The option of `autopar finetune` for a field of `Job`."""
    return "--" + name.replace("_", "-")


def default_dtype(platform: str) -> str:
    """bfloat16, except on a CPU, which only emulates it."""
    return "float32" if platform == "cpu" else "bfloat16"


def compute_type(name: str | None) -> DTypeLike:
    return jnp.dtype(name or default_dtype(jax.default_backend()))
