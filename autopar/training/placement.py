"""Puts the step on the mesh: one plan for each bucket, and one layout of the state for them all."""

import math
from typing import Any

import jax
from jax.sharding import PartitionSpec as P

import autopar as ap
from autopar.layouts.mesh import AnyMesh
from autopar.models import qwen2_vl as qwen
from autopar.training.hosts import together
from autopar.training.job import Job
from autopar.training.step import Recipe, Tree


def batch_spec(mesh: AnyMesh) -> P:
    return P("data") if "data" in mesh.shape else P()


def padded_rows(job: Job, mesh: AnyMesh) -> int:
    """How many rows a step has. Those past `job.batch` stay empty."""
    multiple: int = mesh.shape.get("data", 1) * job.merge
    return math.ceil(job.batch / multiple) * multiple


def step_options(mesh: AnyMesh, state_specs: Any = None) -> dict[str, Any]:
    """The pins and donation with which `Recipe.step` is parallelized, to be run or forecast."""
    in_specs = (state_specs, batch_spec(mesh))
    return {"in_specs": in_specs, "out_specs": (None, P()), "donate_argnums": 0}


class ParallelStep:
    """The largest bucket needs the most memory, so its plan decides where the state lies."""

    def __init__(self, recipe: Recipe, mesh: AnyMesh, largest: qwen.Sizes) -> None:
        job = recipe.job
        self._recipe, self._largest = recipe, largest
        self._compiled: set[qwen.Sizes] = set()
        self.state_shapes = recipe.state_shapes()

        def parallelize(state_specs: Any) -> Any:
            limits: dict[str, Any] = {
                "memory_limit": job.memory_limit,
                "hardware": job.hardware,
                "recompute": job.remat is not False,
            }
            return ap.parallelize(recipe.step, mesh, **step_options(mesh, state_specs), **limits)

        self._leader = parallelize(None)
        batch = qwen.abstract_batch(recipe.config, padded_rows(job, mesh), *largest)
        self.plan: ap.Plan = self._leader.plan(self.state_shapes, batch)
        self.state_shardings = self.plan.in_shardings[0]
        self._follower = parallelize(self.state_shardings)

    def first_state(self) -> Tree:
        """Each device reads or draws only its own shards."""
        recipe, shardings = self._recipe, self.state_shardings
        with together():
            if recipe.job.from_scratch:
                draw = jax.jit(qwen.init, static_argnums=0, out_shardings=shardings["params"])
                params = draw(recipe.config, jax.random.key(recipe.job.seed))
            else:
                _, params = qwen.load(recipe.job.model, shardings=shardings["params"])
        state: Tree = jax.jit(recipe.start, out_shardings=shardings, donate_argnums=0)(params)
        return state

    def compile(self, batch: Tree) -> None:
        """Apart from the call, so that no host waits in a collective for another's compiler."""
        sizes = qwen.batch_sizes(self._recipe.config, batch)
        if sizes not in self._compiled:
            self._function(sizes).lower(self.state_shapes, batch).compile()
            self._compiled.add(sizes)

    def __call__(self, state: Tree, batch: Tree) -> Any:
        return self._function(qwen.batch_sizes(self._recipe.config, batch))(state, batch)

    def _function(self, sizes: qwen.Sizes) -> Any:
        return self._leader if sizes == self._largest else self._follower
