"""Turns a run's saved step into a model: on disk as a Hugging Face checkpoint, or in memory."""

import contextlib
import functools
import json
from collections.abc import Iterator
from pathlib import Path
from typing import Any, NamedTuple

import jax
import numpy as np

from autopar import models
from autopar.errors import AutoparError
from autopar.files import as_folder, write_json, writing
from autopar.models.common import lora
from autopar.models.common.checkpoints.files import COMPANIONS, CONFIG, find_folder, read_json
from autopar.models.common.checkpoints.loading import open_params
from autopar.models.common.data.settings import limit_pixels
from autopar.models.common.weights import LazyLeaf, Params, build_tree
from autopar.training.checkpoints import Checkpoints
from autopar.training.hosts import gather, together
from autopar.training.job import DTYPES, PathLike
from autopar.training.locking import locked

_SETTINGS = ("preprocessor_config.json", "video_preprocessor_config.json", "processor_config.json")


class Origin(NamedTuple):
    """What a model needs beside the trained arrays. Every checkpoint notes it."""

    source: str  # the folder or hub id that the run began with
    max_pixels: int | None
    lora_alpha: float | None


class Exports:
    """The model in a run's own folder, and the note that says which step it is."""

    def __init__(self, run: Path) -> None:
        self._run, self._note = run, run / "checkpoints" / "exported.json"

    def holds(self, step: int, dtype: str) -> bool:
        return bool(gather(self._read() == {"version": 1, "step": step, "dtype": dtype})[0])

    def is_behind(self, latest: int) -> bool:
        """Whether there is none, or the run has gone on since it was written."""
        note = self._read()
        behind = note.get("latest", note.get("step", latest)) < latest
        return bool(gather(behind or not (self._run / CONFIG).exists())[0])

    @contextlib.contextmanager
    def replacing(self, step: int, dtype: str, latest: int) -> Iterator[None]:
        note = {"version": 1, "step": step, "dtype": dtype}
        with together(), writing(self._note):
            if jax.process_index() == 0:
                self._note.unlink(missing_ok=True)
        with together(), writing(self._note):
            yield
            if jax.process_index() == 0:
                write_json(self._note, note if step == latest else note | {"latest": latest})

    def _read(self) -> dict[str, Any]:
        with contextlib.suppress(OSError, ValueError, TypeError):
            if (self._run / CONFIG).exists():
                return dict(json.loads(self._note.read_bytes()))
        return {}


def write_model(folder: Path, origin: Origin, trained: Params, dtype: str) -> None:
    """`trained` is params, or with LoRA an adapter on the host. All hosts must call this."""
    config, files = models.load_config(origin.source), None
    if origin.max_pixels and config.vision:
        source = find_folder(origin.source, COMPANIONS)
        found = {name: read_json(source / name) for name in _SETTINGS if (source / name).exists()}
        files = limit_pixels(found, origin.max_pixels)
    with together(), writing(folder / "adapter"):
        if origin.lora_alpha and jax.process_index() == 0:
            lora.save_adapter(folder / "adapter", config, trained, origin.lora_alpha, origin.source)
    with _whole(origin, trained) as params:
        models.save(folder, config, params, dtype=dtype, source=origin.source, files=files)


@contextlib.contextmanager
def _whole(origin: Origin, trained: Params) -> Iterator[Params]:
    """An adapter is added to the base weights as they are stored, which is what PEFT does."""
    if not origin.lora_alpha:
        yield trained
        return
    with open_params(origin.source) as (config, base):
        yield lora.merged(config, base, lora.scaled(trained, origin.lora_alpha))


class SavedStep:
    """One checkpoint of a run, by default the newest, read on the host a leaf at a time."""

    def __init__(
        self, run: PathLike, step: int | None = None, model: PathLike | None = None
    ) -> None:
        self.run = as_folder(run)
        self._checkpoints = Checkpoints(self.run / "checkpoints")
        if not (steps := self._checkpoints.steps()):
            raise AutoparError(f"{run} holds no saved step. Give the --out of `autopar finetune`.")
        self.step, self.latest = steps[-1] if step is None else step, steps[-1]
        if self.step not in steps:
            raise AutoparError(
                f"{run} has no step {step}. Its saved steps are {', '.join(map(str, steps))}; "
                "finetune's --checkpoint-every and --keep decide which."
            )
        notes = self._checkpoints.notes(self.step)
        if "job" not in notes:
            raise AutoparError(f"The checkpoints in {run} were not saved by `autopar finetune`.")
        self.job: dict[str, Any] = notes["job"]
        # The first release noted no origin, and had no LoRA.
        noted = Origin(**notes["origin"]) if "origin" in notes else None
        origin = noted or Origin("", self.job["max_pixels"], None)
        self.origin = origin._replace(source=self._source(origin, model))
        self.config = models.load_config(self.origin.source)

    @contextlib.contextmanager
    def params(self) -> Iterator[Params]:
        with _whole(self.origin, self.trained()) as params:
            yield params

    def trained(self) -> Params:
        read = functools.partial(self._checkpoints.read, self.step)
        if self.origin.lora_alpha:
            shapes = jax.eval_shape(lambda: lora.init_adapter(self.config, jax.random.key(0), 1))
            adapter: Params = jax.tree.map_with_path(
                lambda path, _: read(("adapter", *(part.key for part in path))), shapes
            )
            return adapter
        cached = functools.lru_cache(maxsize=1)(read)

        def leaf(path: tuple[str, ...], layer: int | None) -> Any:
            return cached(("params", *path))[... if layer is None else layer]

        return build_tree(
            self.config,
            lambda w: LazyLeaf(w.shape, np.dtype(np.float32), functools.partial(leaf, w.path)),
        )

    def _source(self, origin: Origin, given: PathLike | None) -> str:
        """Without LoRA only the small files are wanted, and an earlier export has those too."""
        if given is None and not origin.lora_alpha and (self.run / CONFIG).exists():
            return str(self.run)
        source = origin.source if given is None else name_of(given)
        fix = f"Name its folder or hub id: autopar export {self.run} --model MODEL"
        if not source or (
            given is None and Path(source).is_absolute() and not Path(source).exists()
        ):
            raise AutoparError(f"The model that {self.run} began with cannot be found. {fix}")
        if (
            models.fingerprint(source, with_weights=not self.job["from_scratch"])
            != self.job["model"]
        ):
            raise AutoparError(f"{source} is not the model that {self.run} began with. {fix}")
        return source


def unexported(model: PathLike) -> SavedStep | None:
    """The newest step, if `model` is a run that has gone on since it last wrote its model."""
    run = Path(model).expanduser()
    if not any(run.glob("checkpoints/step_*/manifest.json")):
        return None
    latest = Checkpoints(run / "checkpoints").latest()
    return SavedStep(run) if latest and Exports(run).is_behind(latest) else None


def name_of(model: PathLike) -> str:
    """A hub id as it is, and a folder so that it is found from any directory."""
    folder = Path(model).expanduser()
    return str(folder.absolute() if folder.exists() else model)


def export(
    run: PathLike,
    step: int | None = None,
    *,
    out: PathLike | None = None,
    dtype: str | None = None,
    model: PathLike | None = None,
) -> int:
    """Writes a saved step of `finetune` as a Hugging Face checkpoint, and returns its number.

    It needs no accelerator, and as much memory as the largest stack of weights takes.

    Args:
        run: The job's `out`.
        step: By default, the newest.
        out: A folder with no model in it. By default `run`, whose earlier export is replaced.
        dtype: "bfloat16" or "float32". By default, the job's `save_dtype`.
        model: The model that the run began with, if that has moved.
    """
    if dtype not in (None, *DTYPES):
        raise AutoparError(f"dtype must be {' or '.join(DTYPES)}, not {dtype!r}.")
    saved = SavedStep(run, step, model)
    folder, dtype = as_folder(out or run), dtype or saved.job["save_dtype"]
    with contextlib.ExitStack() as stack:
        if folder.resolve() == saved.run.resolve():
            stack.enter_context(locked(saved.run))
            stack.enter_context(Exports(saved.run).replacing(saved.step, dtype, saved.latest))
        elif (folder / CONFIG).exists():
            raise AutoparError(f"{folder} holds a model, which would be lost. Give another --out.")
        write_model(folder, saved.origin, saved.trained(), dtype)
    return saved.step
