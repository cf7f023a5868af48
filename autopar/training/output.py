"""The folder that a run writes, which only host 0 changes, but for the shards of checkpoints."""

import contextlib
import io
import zipfile
from pathlib import Path

import jax
import numpy as np

from autopar.errors import AutoparError
from autopar.files import as_folder, write_whole, writing
from autopar.training.checkpoints import Checkpoints
from autopar.training.corpus import Survey
from autopar.training.exporting import Exports
from autopar.training.hosts import gather, together
from autopar.training.job import Job
from autopar.training.locking import locked
from autopar.training.metrics import Metrics

_SIZES_VERSION = 2  # those of any other are only counted anew


class Output:
    """All hosts call each method together."""

    def __init__(self, job: Job) -> None:
        self._job, self._writes = job, jax.process_index() == 0
        self.folder = as_folder(job.out)
        self.checkpoints = Checkpoints(self.folder / "checkpoints", job.keep)
        self.exports = Exports(self.folder)
        board = self.folder / "tensorboard" if job.tensorboard is True else job.tensorboard
        self.metrics = Metrics(self.folder / "metrics.jsonl", as_folder(board) if board else None)
        self._sizes = self.checkpoints.folder / "sizes.npz"

    def claim(self) -> contextlib.AbstractContextManager[None]:
        """Keeps a second run out, and makes sure that every host sees the same folder."""
        with together(), writing(self.folder):
            if self._writes:
                self._check_no_other_model()
        return locked(self.folder)

    def known_sizes(self, key: str) -> Survey | None:
        """The records' sizes from an earlier start, so that a resume need not read them all."""
        found = None
        unusable = (OSError, ValueError, KeyError, EOFError, zipfile.BadZipFile)
        with contextlib.suppress(*unusable), np.load(self._sizes) as stored:
            if (stored["version"], stored["key"]) == (_SIZES_VERSION, key):
                found = Survey(stored["counts"], stored["unused"].tolist())
        return found if all(gather(found is not None)) else None

    def keep_sizes(self, key: str, found: Survey) -> None:
        with together(), writing(self._sizes):
            if self._writes:
                packed = io.BytesIO()
                np.savez_compressed(packed, version=_SIZES_VERSION, key=key, **found._asdict())
                write_whole(self._sizes, packed.getvalue())

    def forget_sizes(self) -> None:
        with together(), writing(self._sizes):
            if self._writes:
                self._sizes.unlink(missing_ok=True)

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
