"""Fine-tunes Qwen2-VL, from the newest checkpoint if there is one."""

import math
import time
import warnings
from typing import Any

import jax
from jax.sharding import Mesh

from autopar.errors import AutoparError, AutoparWarning
from autopar.models import qwen2_vl as qwen
from autopar.sizes import format_bytes
from autopar.training import identity
from autopar.training.buckets import measure_all
from autopar.training.display import progress_bar, say
from autopar.training.feed import Feed
from autopar.training.hosts import Stopped, gather, stop_signals, together
from autopar.training.job import Job
from autopar.training.output import Output
from autopar.training.placement import ParallelStep
from autopar.training.step import Recipe, Tree


def finetune(job: Job, mesh: Mesh) -> None:
    """Trains up to `job.steps`, and writes a Hugging Face checkpoint into `job.out`.

    Every host calls this with the same job, and an error on one is raised on all. SIGTERM or
    Ctrl-C saves, and raises `Stopped`.
    """
    gather()  # hosts have little time to make first contact, so do it before anything slow
    with together():
        run = _Run(job, mesh)
        with run.output.claim():
            run.finish()


class _Run:
    def __init__(self, job: Job, mesh: Mesh) -> None:
        self.job, self.mesh, self.output = job, mesh, Output(job)
        self.data = qwen.Conversations(job.data, job.image_root)
        self.processor = qwen.Processor(
            job.model, max_pixels=job.max_pixels, max_tokens=job.max_tokens
        )
        self.recipe = Recipe(self.processor.config, job)
        self.description = identity.describe(self.recipe)
        identity.check_hosts_match(self.description)
        self.done = self.saved = self.position = 0  # steps taken, steps saved and records seen

    def finish(self) -> None:
        job, output, checkpoints = self.job, self.output, self.output.checkpoints
        if latest := checkpoints.latest():
            notes = checkpoints.notes(latest)
            identity.check_resumable(job, notes.get("job", {}), self.description)
            self.done, self.saved, self.position = latest, latest, notes["data_position"]
            if latest >= job.steps and output.has_export(latest):
                say(f"Nothing to do: {job.out} holds the model after step {latest}.")
                return
            say(f"Resuming after step {latest}.")

        feed = self._feed()
        with together():
            step = ParallelStep(self.recipe, self.mesh, feed.buckets[-1])
        say(
            f"Mesh {dict(self.mesh.shape)} on {jax.process_count()} host(s); {self.recipe.dtype} "
            f"compute; learning rate {self.recipe.peak_rate:.2g}; {len(feed.buckets)} bucket(s); "
            f"{format_bytes(step.plan.peak_bytes)} forecast on each device."
        )
        if latest:
            state = checkpoints.restore(latest, step.state_shapes, step.state_shardings)
        else:
            state = step.first_state()
        output.rewind_metrics(self.done)
        state = self._train(step, feed, state)
        output.export(self.done, self.recipe.config, state["params"])
        say(f"Wrote the model after step {self.done} to {job.out}.")

    def _feed(self) -> Feed:
        key = identity.sizes_key(self.description)
        needs = self.output.known_sizes(key) if self.done else None
        if needs is None:
            with progress_bar("Checking records", 0, len(self.data)) as advance:
                needs = measure_all(self.processor, self.data, advance)
            self.output.keep_sizes(key, needs)
        feed = Feed(self.job, self.mesh, self.processor, self.data, needs)
        if feed.rows > self.job.batch and jax.process_index() == 0:
            warnings.warn(
                f"--batch {self.job.batch} does not divide among the data axis and --merge, so it "
                f"is padded with empty rows. --batch {feed.rows} would take no longer.",
                AutoparWarning,
                stacklevel=2,
            )
        return feed

    def _train(self, step: ParallelStep, feed: Feed, state: Tree) -> Tree:
        job = self.job
        with (
            stop_signals() as asked_to_stop,
            feed.batches(self.position, max(job.steps - self.done, 0)) as batches,
            progress_bar("Step", self.done, job.steps) as advance,
        ):
            while self.done < job.steps:
                began = time.perf_counter()
                try:
                    with together():
                        if asked_to_stop():
                            raise Stopped(f"Stopped after step {self.done}. Run again to resume.")
                        step.compile(batch := next(batches))
                except AutoparError as error:  # the state is sound, so keep it
                    self._save(state)
                    if not isinstance(error, Stopped):  # a picture may have changed
                        self.output.forget_sizes()
                    raise
                state, results = step(state, batch)
                figures = {name: value.item() for name, value in jax.device_get(results).items()}
                self._check_finite(figures)
                self.done, self.position = self.done + 1, self.position + job.batch
                speed = round(figures["tokens"] / (time.perf_counter() - began), 1)
                self.output.log({"step": self.done, **figures, "tokens_per_second": speed})
                advance(1, f"loss {figures['loss']:.4f}  {speed:,.0f} tokens/s")
                if self.done % job.checkpoint_every == 0 or self.done == job.steps:
                    self._save(state)
        return state

    def _save(self, state: Tree) -> None:
        if self.done > self.saved:
            notes = {"job": self.description, "data_position": self.position}
            self.output.save(self.done, state, notes)
            self.saved = self.done

    def _check_finite(self, figures: dict[str, Any]) -> None:
        for name in ("loss", "grad_norm", "weight_norm"):
            if not math.isfinite(figures[name]):
                kept = f"The last good checkpoint is step {self.saved}"
                raise AutoparError(
                    f"The {name} of step {self.done + 1} is non-finite ({figures[name]}). "
                    f"{kept if self.saved else 'There is no checkpoint yet'}. Run again with a "
                    "lower --lr, or with --dtype float32."
                )
