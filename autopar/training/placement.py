"""Puts the step on the mesh: one plan for each bucket, and one layout of the state for them all."""

import math
from collections.abc import Callable
from typing import Any

import jax
from jax.sharding import PartitionSpec as P

import autopar as ap
from autopar import models
from autopar.api.function import checked_plan
from autopar.api.meshes import STAGE_AXIS
from autopar.layouts.mesh import AnyMesh
from autopar.training.hosts import together
from autopar.training.job import Job
from autopar.training.step import Recipe, Tree


def batch_spec(mesh: AnyMesh) -> P:
    return P("data") if "data" in mesh.shape else P()


def row_multiple(job: Job, mesh: AnyMesh) -> int:
    """What must divide the rows of a step."""
    multiple: int = mesh.shape.get("data", 1) * job.merge
    if (stages := mesh.shape.get(STAGE_AXIS, 1)) == 1:
        if job.microbatches:
            raise ap.AutoparError(
                "--microbatches is for a pipeline. Give --mesh an axis such as stage=2, or use "
                "--grad-accum."
            )
        return multiple
    # More rows would shrink the bubble, but a row is as long as the longest record at least.
    return multiple * (
        job.microbatches or stages * (2 if job.batch >= 2 * stages * multiple else 1)
    )


def padded_rows(job: Job, mesh: AnyMesh) -> int:
    """The rows of a step in which each record has its own. Those past `job.batch` stay empty."""
    return math.ceil(job.batch / row_multiple(job, mesh)) * row_multiple(job, mesh)


def step_options(job: Job, mesh: AnyMesh, state_specs: Any = None) -> dict[str, Any]:
    """The options with which `Recipe.step` is parallelized, to be run or forecast."""
    pipeline = ap.Pipeline(STAGE_AXIS, job.microbatches) if STAGE_AXIS in mesh.shape else None
    pins = {"in_specs": (state_specs, batch_spec(mesh)), "out_specs": (None, P())}
    return {**pins, "donate_argnums": 0, "pipeline": pipeline}


class ParallelStep:
    """The largest bucket needs the most memory, so its plan decides where the state lies.

    If it `runs`, that plan is first checked against the compiler, on all hosts together.
    """

    def __init__(
        self, recipe: Recipe, mesh: AnyMesh, rows: int, largest: models.Sizes, runs: bool = False
    ) -> None:
        self.recipe, self._mesh, self._rows, self._largest = recipe, mesh, rows, largest
        self.state_shapes = recipe.state_shapes()
        self._compiled: set[models.Sizes] = set()
        self._leader = self._parallelize(recipe.named_step, step_options(recipe.job, mesh))
        args = self.state_shapes, models.abstract_batch(recipe.config, rows, *largest)
        self.plan: ap.Plan = checked_plan(self._leader, *args) if runs else self._leader.plan(*args)
        self.state_shardings = self.plan.in_shardings[0]
        options = step_options(recipe.job, mesh, self.state_shardings)
        self._follower = self._parallelize(recipe.named_step, options)
        options |= {"out_specs": P(), "donate_argnums": ()}
        self.evaluate = self._parallelize(recipe.evaluate, options)

    def plan_for(self, sizes: models.Sizes) -> ap.Plan:
        batch = models.abstract_batch(self.recipe.config, self._rows, *sizes)
        plan: ap.Plan = self._function(sizes).plan(self.state_shapes, batch)
        return plan

    def first_state(self) -> Tree:
        """Each device reads or draws only its own shards."""
        start = jax.jit(self.recipe.start, out_shardings=self.state_shardings, donate_argnums=0)
        state: Tree = start(self.first_params())
        return state

    def first_params(self) -> Tree:
        recipe, shardings = self.recipe, self.state_shardings["params"]
        with together():
            if not recipe.job.from_scratch:
                return models.load(recipe.job.model, recipe.weight_type, shardings)[1]
            draw = jax.jit(models.init, static_argnums=0, out_shardings=shardings)
            params: Tree = draw(recipe.config, jax.random.key(recipe.job.seed))
            return params

    def compile(self, batch: Tree) -> None:
        """Apart from the call, so that no host waits in a collective for another's compiler.
        All hosts must call this."""
        sizes = models.batch_sizes(self.recipe.config, batch)
        if sizes not in self._compiled:
            with together():
                self._function(sizes).lower(self.state_shapes, batch).compile()
            self._compiled.add(sizes)

    def __call__(self, state: Tree, batch: Tree) -> Any:
        return self._function(models.batch_sizes(self.recipe.config, batch))(state, batch)

    def _function(self, sizes: models.Sizes) -> Any:
        return self._leader if sizes == self._largest else self._follower

    def _parallelize(self, function: Callable[..., Any], pins: dict[str, Any]) -> Any:
        job = self.recipe.job
        limits: dict[str, Any] = {"memory_limit": job.memory_limit, "hardware": job.hardware}
        savings: dict[str, Any] = {"recompute": job.remat is not False, "offload": job.offload}
        return ap.parallelize(function, self._mesh, **pins, **limits, **savings)
