"""Train steps under autopar, beside stock jax.jit with an expert's annotations."""

from __future__ import annotations

import statistics
from typing import Any

import jax
from jax.sharding import Mesh, NamedSharding
from jax.sharding import PartitionSpec as P

import autopar as ap
from autopar.selftest.decoder import RECIPES, Decoder, train_step
from autopar.selftest.timing import median_ratio, race
from benchmarks.measure import Training, table

ROUNDS = 9


def _named(mesh: Mesh, specs: Any) -> Any:
    return jax.tree.map(lambda spec: NamedSharding(mesh, spec), specs)


def _ours(step: Any, args: Any) -> Training:
    return Training(step, args, lambda: step.plan(*args).in_shardings)


def recipes(mesh: Mesh) -> None:
    model, ratios = Decoder(), []
    row = table("A decoder under seven recipes", ["recipe", "step time", "time to first step"])
    for name, recipe in RECIPES.items():
        specs, args = model.specs(mesh, recipe), model.arguments()
        options = {"in_specs": specs, "out_specs": (specs[0], P()), "donate_argnums": 0}
        options |= {"strategy": "propagate", "flash": False}  # the same program as the peer's
        ours = _ours(ap.parallelize(train_step(), mesh, **options), args)
        stock = Training(model.stock(mesh, recipe), args, lambda specs=specs: _named(mesh, specs))
        ratios.append((median_ratio(*race([ours, stock], ROUNDS)), ours.first / stock.first))
        ours.check_against(stock)
        row(name, *(f"{ratio:.2f}x" for ratio in ratios[-1]))
    means = map(statistics.geometric_mean, zip(*ratios, strict=True))
    row("geometric mean", *(f"{mean:.2f}x" for mean in means))
