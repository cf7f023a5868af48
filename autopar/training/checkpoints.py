"""A training state on disk, one folder a step, in Orbax's format.

    FOLDER/step_00000040/state/         the arrays; each host writes its own shards
    FOLDER/step_00000040/manifest.json  written last and removed first: with it, a step is whole

Orbax's handler is used without its Checkpointer, at whose barriers the other hosts would wait for
one that has failed.
"""

import contextlib
import json
import os
import re
import shutil
from collections.abc import Iterator, Mapping
from pathlib import Path
from typing import Any

import jax

from autopar.errors import AutoparError
from autopar.extras import optional_import
from autopar.files import as_folder, sync, write_json
from autopar.training.hosts import gather, together

_FORMAT, _VERSION = "autopar-checkpoint", 1
_MANIFEST = "manifest.json"


class Checkpoints:
    """The newest `keep` checkpoints of a run, in a folder that every host sees.

    All hosts call each method together, and all raise if one fails. A save that fails or is killed
    leaves the earlier checkpoints as they were.
    """

    def __init__(self, folder: str | os.PathLike[str], keep: int = 2) -> None:
        if keep < 1:
            raise AutoparError(f"keep must be 1 or more, not {keep}.")
        self.folder, self.keep = as_folder(folder), keep
        self._orbax = optional_import("orbax.checkpoint", "train")
        self._handler = self._orbax.PyTreeCheckpointHandler(use_compression=False)

    def latest(self) -> int | None:
        """The step of the newest whole checkpoint."""
        newest: int | None = gather(max(self._whole_steps(), default=None))[0]
        return newest

    def notes(self, step: int) -> dict[str, Any]:
        """What `save` was given beside the state."""
        path = self._path(step) / _MANIFEST
        with together(), self._reading(step):
            manifest = json.loads(path.read_bytes())
            if (manifest["format"], manifest["version"]) != (_FORMAT, _VERSION):
                raise AutoparError(
                    f"{path} is version {manifest['version']} of {manifest['format']}, and this "
                    f"autopar reads version {_VERSION} of {_FORMAT}. Upgrade autopar."
                )
            return dict(manifest["notes"])

    def save(self, step: int, state: Any, notes: Mapping[str, Any] | None = None) -> None:
        """Writes a tree of arrays, and notes that JSON can hold. Returns once all is on disk."""
        path, first = self._path(step), jax.process_index() == 0
        if (latest := self.latest()) is not None and step <= latest:
            raise AutoparError(
                f"Cannot save step {step}: {self.folder} already holds step {latest}. Restore "
                "that, or use another folder."
            )
        try:
            plain_notes = json.loads(json.dumps(dict(notes or {})))
        except (TypeError, ValueError) as error:
            raise AutoparError(f"notes must be plain JSON: {error}.") from None
        manifest = {"format": _FORMAT, "version": _VERSION, "notes": plain_notes}
        directory = optional_import("etils.epath", "train").Path(path / "state")
        try:
            with self._writing(step):
                if first:
                    self._remove_broken()
                    directory.mkdir(parents=True)
            with self._writing(step):
                if not directory.is_dir():
                    raise OSError("this host does not see the folder that host 0 made")
            with self._writing(step):
                self._handler.save(directory, args=self._orbax.args.PyTreeSave(state))
            with self._writing(step):
                if first:
                    self._handler.finalize(directory)
                    for written in path.rglob("*"):
                        sync(written)
                    write_json(path / _MANIFEST, manifest)
                    sync(self.folder)
                    for old in self._whole_steps()[: -self.keep]:
                        (self._path(old) / _MANIFEST).unlink()
        finally:
            if first:
                self._remove_broken()

    def restore(self, step: int, like: Any, shardings: Any) -> Any:
        """A state with the structure, shapes and types of `like`, read straight into `shardings`.

        Those may be on any mesh, whichever the state was saved from.
        """
        self.notes(step)
        wanted = jax.tree.map(
            lambda leaf, sharding: jax.ShapeDtypeStruct(leaf.shape, leaf.dtype, sharding=sharding),
            like,
            jax.tree.broadcast(shardings, like),
        )
        directory = optional_import("etils.epath", "train").Path(self._path(step) / "state")
        with together(), self._reading(step):
            how = self._orbax.checkpoint_utils.construct_restore_args(wanted)
            return self._handler.restore(
                directory, args=self._orbax.args.PyTreeRestore(wanted, restore_args=how)
            )

    def _path(self, step: int) -> Path:
        return self.folder / f"step_{step:08}"

    def _steps(self) -> list[int]:
        names = (re.fullmatch(r"step_(\d{8,})", path.name) for path in self.folder.glob("step_*"))
        return sorted(int(name[1]) for name in names if name)

    def _whole_steps(self) -> list[int]:
        return [step for step in self._steps() if (self._path(step) / _MANIFEST).exists()]

    def _remove_broken(self) -> None:
        for step in set(self._steps()) - set(self._whole_steps()):
            shutil.rmtree(self._path(step), ignore_errors=True)

    @contextlib.contextmanager
    def _writing(self, step: int) -> Iterator[None]:
        with together():
            try:
                yield
            except (OSError, ValueError) as error:  # TensorStore raises the second
                raise AutoparError(
                    f"Cannot save step {step} in {self.folder}: {_cause(error)}. Earlier "
                    "checkpoints are unharmed."
                ) from error

    @contextlib.contextmanager
    def _reading(self, step: int) -> Iterator[None]:
        try:
            yield
        except (AutoparError, jax.errors.JaxRuntimeError):
            raise
        except Exception as error:  # Orbax raises every kind, a bare Exception included
            raise AutoparError(
                f"Cannot read {self._path(step)}: {_cause(error)}. If it is damaged, delete it to "
                "resume from the checkpoint before."
            ) from error


def _cause(error: BaseException) -> str:
    """The system's own words, which TensorStore buries in pages of detail."""
    while error.__cause__ is not None:
        error = error.__cause__
    if code := re.search(r"\[(?:OS error |os_error_code=')(\d+)", str(error)):
        return os.strerror(int(code[1]))
    text = getattr(error, "strerror", None) or re.split(r" \[\w+(?: \w+)?='", str(error))[0]
    return " ".join(text.split())[:400].rstrip(".")
