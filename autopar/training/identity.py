"""What makes two commands the same run: on two hosts, or before and after a restart."""

import dataclasses
import hashlib
import logging
from collections.abc import Mapping
from pathlib import Path
from typing import Any

from autopar.errors import AutoparError
from autopar.models import qwen2_vl as qwen
from autopar.training.hosts import gather
from autopar.training.job import Job
from autopar.training.step import Recipe

_STATE = ("model", "from_scratch", "freeze_vision")  # a checkpoint is of no use if these change
_BATCHES = ("data", "batch", "seed", "max_pixels")
_UPDATES = ("lr", "warmup", "decay_steps", "weight_decay", "clip", "dtype")
_PER_HOST = ("out", "image_root", "hardware")


def describe(recipe: Recipe) -> dict[str, Any]:
    """The job, with its files' contents in place of their paths, which may differ or move."""
    job = recipe.job
    names = (field.name for field in dataclasses.fields(job) if field.name not in _PER_HOST)
    with Path(job.data).expanduser().open("rb") as file:
        data = hashlib.file_digest(file, "sha256").hexdigest()
    return {name: getattr(job, name) for name in names} | {
        "model": qwen.fingerprint(job.model, with_weights=not job.from_scratch),
        "data": data,
        "lr": recipe.peak_rate,
        "dtype": str(recipe.dtype),
    }


def sizes_key(description: Mapping[str, Any]) -> str:
    """Changes with anything that a record's size depends on, but for its pictures."""
    return repr([description[name] for name in ("model", "data", "max_pixels", "max_tokens")])


def check_hosts_match(own: Mapping[str, Any]) -> None:
    first, *others = gather(own)
    for host, theirs in enumerate(others, start=1):
        if changes := _changes(first, theirs, tuple(own)):
            raise AutoparError(
                f"Host {host} was not given the same job as host 0: {changes}. Run the same "
                "command, with the same files, on every host."
            )


def check_resumable(job: Job, before: Mapping[str, Any], now: Mapping[str, Any]) -> None:
    if changes := _changes(before, now, _STATE):
        raise AutoparError(
            f"The checkpoints in {job.out} are another run's: {changes}. Give another --out."
        )
    if (changes := _changes(before, now, _BATCHES)) and not job.accept_changes:
        raise AutoparError(
            f"The checkpoints in {job.out} were trained on other batches: {changes}. Give another "
            "--out to start anew, or add --accept-changes to carry on from them."
        )
    if changes := _changes(before, now, _BATCHES + _UPDATES):
        logging.getLogger("autopar").warning(f"Changed since the checkpoint: {changes}.")


def _changes(before: Mapping[str, Any], now: Mapping[str, Any], names: tuple[str, ...]) -> str:
    def change(name: str) -> str:
        flag = f"--{name.replace('_', '-')}"
        if name in ("model", "data"):
            return f"{flag} has other contents"
        return f"{flag} is {now.get(name)}, not {before.get(name)}"

    return "; ".join(change(name) for name in names if before.get(name) != now.get(name))
