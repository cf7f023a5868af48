"""Puts the step on the mesh: one plan for each bucket, and one layout of the state for them all."""

import functools
from typing import Any

import jax
from jax.sharding import NamedSharding

import autopar as ap
from autopar.models import qwen2_vl as qwen
from autopar.training.hosts import together
from autopar.training.step import Recipe, Tree


class ParallelStep:
    """The largest bucket needs the most memory, so its plan decides where the state lies."""

    def __init__(
        self, recipe: Recipe, batch_sharding: NamedSharding, rows: int, largest: qwen.Sizes
    ) -> None:
        config, job = recipe.config, recipe.job
        self._recipe, self._rows, self._largest = recipe, rows, largest
        self._compiled: set[qwen.Sizes] = set()
        self.state_shapes = jax.eval_shape(
            lambda: recipe.start(qwen.init(config, jax.random.key(0)))
        )
        parallelize = functools.partial(
            ap.parallelize,
            recipe.step,
            batch_sharding.mesh,
            out_specs=(None, jax.P()),
            memory_limit=job.memory_limit,
            hardware=job.hardware,
            donate_argnums=0,
        )
        self._leader = parallelize(in_specs=(None, batch_sharding))
        self.plan: ap.Plan = self._leader.plan(self.state_shapes, self._batch_shapes(largest))
        self.state_shardings = self.plan.in_shardings[0]
        self._follower = parallelize(in_specs=(self.state_shardings, batch_sharding))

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

    def _batch_shapes(self, sizes: qwen.Sizes) -> Tree:
        return qwen.abstract_batch(self._recipe.config, self._rows, *sizes)
