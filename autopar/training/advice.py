"""What to change when a run does not fit in memory, in the flags of `autopar finetune`."""

import math
from collections.abc import Iterator
from dataclasses import replace

import jax
import numpy as np

from autopar.explain.fit import DoesNotFit
from autopar.layouts.mesh import AnyMesh
from autopar.sizes import format_bytes
from autopar.training.corpus import Corpus
from autopar.training.placement import row_multiple
from autopar.training.step import Recipe

_RANK = 16


def in_flags(error: DoesNotFit, recipe: Recipe, mesh: AnyMesh, corpus: Corpus) -> DoesNotFit:
    """`error`, whose own advice is in the options of `parallelize`."""
    changes = "".join(f"\n  - {change}" for change in _changes(recipe, mesh, corpus, error.limit))
    advised = DoesNotFit(error.summary, f" These need less memory:{changes}", error.limit)
    vars(advised).update(vars(error))  # the hosts may have shared it already
    return advised


def _changes(recipe: Recipe, mesh: AnyMesh, corpus: Corpus, limit: float) -> Iterator[str]:
    job, held = recipe.job, _state_bytes(recipe, mesh)

    def smaller(**change: object) -> str:
        after = _state_bytes(Recipe(recipe.config, replace(job, **change)), mesh)  # type: ignore[arg-type]
        return f"weights and optimizer state of {format_bytes(after)}, not {format_bytes(held)}"

    if not job.lora and not job.from_scratch:
        yield f"--lora {_RANK}: {smaller(lora=_RANK)}"
        if recipe.config.vision and not job.freeze_vision:
            yield f"--freeze-vision: {smaller(freeze_vision=True)}"
    if held < limit:  # or else no smaller batch would help
        if job.batch > row_multiple(job, mesh):
            most = math.ceil(job.batch / mesh.shape.get("data", 1))
            yield f"--grad-accum {most}, or a smaller --batch"
        tokens = corpus.needs[:, 0]
        if (usual := int(np.quantile(tokens, 0.9, method="lower"))) < tokens.max():
            yield f"--max-tokens {usual} --skip-long: the longest record has {tokens.max():,}"
        if corpus.total.patches:
            yield f"--max-pixels below {corpus.processor.pixel_limit}"
        if job.remat is False:
            yield "--remat, or neither that nor --no-remat"
        if recipe.dtype == np.float32:
            yield "--dtype bfloat16"
    if not job.offload:
        yield "leaving out --no-offload"
    yield f"a --mesh of more than {mesh.size} device(s)"
    if job.memory_limit is not None:
        yield "or allow more with a higher --memory-limit, if the hardware has it"


def _state_bytes(recipe: Recipe, mesh: AnyMesh) -> int:
    """On each device, if all were split evenly."""
    leaves = jax.tree.leaves(recipe.state_shapes())
    return int(sum(leaf.size * leaf.dtype.itemsize for leaf in leaves) // mesh.size)
