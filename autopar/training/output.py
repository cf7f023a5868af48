"""The folder that a run writes, which only host 0 changes, but for the shards of checkpoints."""

import contextlib
import errno
import fcntl
import io
import json
import os
import uuid
import zipfile
from collections.abc import Iterator, Mapping
from pathlib import Path
from typing import Any

import jax
import numpy as np
from numpy.typing import NDArray

from autopar.errors import AutoparError
from autopar.files import as_folder, sync, write_json, write_whole, writing
from autopar.models import qwen2_vl as qwen
from autopar.training.checkpoints import Checkpoints
from autopar.training.hosts import gather, together
from autopar.training.job import Job


class Output:
    """All hosts call each method together."""

    def __init__(self, job: Job) -> None:
        self._job, self._writes = job, jax.process_index() == 0
        self.folder = as_folder(job.out)
        self.checkpoints = Checkpoints(self.folder / "checkpoints", job.keep)
        self._metrics = self.folder / "metrics.jsonl"
        self._exported = self.checkpoints.folder / "exported.json"
        self._sizes = self.checkpoints.folder / "sizes.npz"

    @contextlib.contextmanager
    def claim(self) -> Iterator[None]:
        """Keeps a second run out, and makes sure that every host sees the same folder."""
        path, token = self.checkpoints.folder / "lock", gather(uuid.uuid4().hex)[0]
        with contextlib.ExitStack() as stack:
            with together(), writing(self.folder):
                if self._writes:
                    self._check_no_other_model()
                    path.parent.mkdir(parents=True, exist_ok=True)
                    descriptor = os.open(path, os.O_RDWR | os.O_CREAT, 0o666)
                    stack.callback(os.close, descriptor)
                    self._lock(descriptor)
                    os.write(descriptor, token.encode())
                    os.fsync(descriptor)
            with together():
                if not self._writes and not (path.exists() and path.read_text() == token):
                    raise AutoparError(
                        f"{self.folder} is not the folder that host 0 writes. Give every host "
                        "the same --out, on a file system that they share."
                    )
            yield

    def known_sizes(self, key: str) -> NDArray[np.int32] | None:
        """The records' sizes from an earlier start, so that a resume need not read them all."""
        sizes = None
        unusable = (OSError, ValueError, KeyError, EOFError, zipfile.BadZipFile)
        with contextlib.suppress(*unusable), np.load(self._sizes) as stored:
            if (stored["version"], stored["key"]) == (1, key):
                sizes = stored["sizes"]
        return sizes if all(gather(sizes is not None)) else None

    def keep_sizes(self, key: str, sizes: NDArray[np.int32]) -> None:
        with together(), writing(self._sizes):
            if self._writes:
                np.savez_compressed(packed := io.BytesIO(), version=1, key=key, sizes=sizes)
                write_whole(self._sizes, packed.getvalue())

    def forget_sizes(self) -> None:
        with together(), writing(self._sizes):
            if self._writes:
                self._sizes.unlink(missing_ok=True)

    def rewind_metrics(self, step: int) -> None:
        """Drops the steps after `step`, which will be taken again, and any line cut short."""
        with together(), writing(self._metrics):
            if self._writes:
                with self._metrics.open("ab+") as file:
                    file.seek(0)
                    kept = 0
                    for line in file:
                        if line.endswith(b"\n") and 0 < _step_of(line) <= step:
                            kept = file.tell()
                    file.truncate(kept)

    def log(self, figures: Mapping[str, Any]) -> None:
        with together(), writing(self._metrics):
            if self._writes:
                with self._metrics.open("a") as file:
                    file.write(json.dumps(figures, allow_nan=False) + "\n")

    def save(self, step: int, state: Any, notes: Mapping[str, Any]) -> None:
        with together(), writing(self._metrics):
            if self._writes:  # a checkpoint must not outlive the lines that lead up to it
                sync(self._metrics)
        self.checkpoints.save(step, state, notes)

    def has_export(self, step: int) -> bool:
        try:
            found = json.loads(self._exported.read_bytes())
        except (OSError, ValueError):
            found = None
        current = found == self._export_note(step) and (self.folder / "config.json").exists()
        return bool(gather(current)[0])

    def export(self, step: int, config: qwen.Config, params: Any) -> None:
        """Writes the Hugging Face checkpoint."""
        with together(), writing(self._exported):
            if self._writes:
                self._exported.unlink(missing_ok=True)
        with together(), writing(self._exported):
            job = self._job
            qwen.save(self.folder, config, params, dtype=job.save_dtype, source=job.model)
            if self._writes:
                write_json(self._exported, self._export_note(step))

    def _export_note(self, step: int) -> dict[str, Any]:
        return {"version": 1, "step": step, "dtype": self._job.save_dtype}

    def _check_no_other_model(self) -> None:
        model = Path(self._job.model).expanduser()
        if model.exists() and self.folder.exists() and model.samefile(self.folder):
            raise AutoparError("--out is the --model folder, which would be lost. Give another.")
        ours = any(self.checkpoints.folder.glob("step_*/manifest.json"))
        if (self.folder / "config.json").exists() and not ours:
            raise AutoparError(
                f"{self.folder} holds a model, and no checkpoint to resume from. Give another "
                "--out, or move that model away."
            )

    def _lock(self, descriptor: int) -> None:
        try:
            fcntl.flock(descriptor, fcntl.LOCK_EX | fcntl.LOCK_NB)
        except BlockingIOError:
            raise AutoparError(
                f"Another run is writing to {self.folder}. End it, or give another --out."
            ) from None
        except OSError as error:
            if error.errno not in (errno.ENOSYS, errno.ENOLCK, errno.ENOTSUP):  # it has no locks
                raise


def _step_of(line: bytes) -> int:
    try:
        return int(json.loads(line)["step"])
    except (ValueError, KeyError, TypeError):
        return 0
