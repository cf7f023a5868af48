"""What a fine-tuning run is asked to do."""

import math
import os
from dataclasses import dataclass

import jax
import jax.numpy as jnp
from jax.typing import DTypeLike

from autopar.cost.hardware import Hardware
from autopar.errors import AutoparError
from autopar.files import as_folder

DTYPES = ("bfloat16", "float32")


@dataclass(frozen=True)
class Job:
    """The options of `autopar finetune`, which docs/finetuning.md describes, under its names."""

    model: str | os.PathLike[str]
    data: str | os.PathLike[str]
    out: str | os.PathLike[str]
    steps: int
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
    image_root: str | os.PathLike[str] | None = None
    max_pixels: int | None = None
    max_tokens: int | None = None
    checkpoint_every: int = 100
    keep: int = 2
    save_dtype: str = "float32"
    accept_changes: bool = False
    memory_limit: int | str | None = None
    hardware: Hardware | str | None = None

    def __post_init__(self) -> None:
        def require(name: str, holds: bool, wanted: str) -> None:
            if not holds:
                flag = name.replace("_", "-")
                raise AutoparError(f"--{flag} must be {wanted}, not {getattr(self, name)!r}.")

        for name in ("steps", "batch", "merge", "checkpoint_every", "keep"):
            require(name, getattr(self, name) >= 1, "1 or more")
        for name in ("lr", "warmup", "weight_decay"):
            require(name, 0 <= (getattr(self, name) or 0) < math.inf, "0 or more")
        for name in ("dtype", "save_dtype"):
            require(name, getattr(self, name) in (None, *DTYPES), " or ".join(DTYPES))
        require("merge", self.merge <= self.batch, f"at most --batch ({self.batch})")
        require("clip", self.clip > 0, "above 0")
        require("seed", 0 <= self.seed < 2**31, "from 0 to 2147483647")
        after_warmup = self.decay_steps is None or self.decay_steps > self.warmup
        require("decay_steps", after_warmup, f"above --warmup ({self.warmup})")
        as_folder(self.out)
        if self.from_scratch and self.freeze_vision:
            raise AutoparError("--freeze-vision with --from-scratch would leave the tower random.")


def default_dtype(platform: str) -> str:
    """bfloat16, except on a CPU, which only emulates it."""
    return "float32" if platform == "cpu" else "bfloat16"


def compute_type(name: str | None) -> DTypeLike:
    return jnp.dtype(name or default_dtype(jax.default_backend()))
