"""Train steps under autopar, beside stock jax.jit with an expert's annotations."""

from __future__ import annotations

import statistics
from typing import Any

import jax
import numpy as np
from jax.sharding import Mesh, NamedSharding
from jax.sharding import PartitionSpec as P

import autopar as ap
from autopar.models import qwen2_vl as qwen
from autopar.selftest.decoder import ADAM, ALL, RECIPES, Decoder, train_step, with_adam
from autopar.selftest.timing import median_ratio, race
from benchmarks.measure import Training, compiled_size, table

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


def _qwen_arguments(config: Any) -> Any:
    """Eight rows, each with one picture of 128 patches and 64 tokens in all."""
    rng = np.random.default_rng(0)
    shapes = jax.eval_shape(lambda: qwen.init(config, jax.random.key(0)))
    params = jax.tree.map(lambda x: rng.standard_normal(x.shape, np.float32) / 16, shapes)
    moments = jax.tree.map(lambda x: np.zeros(x.shape, x.dtype), jax.eval_shape(ADAM.init, shapes))
    ids = rng.integers(200, size=(8, 64))
    ids[:, 1:33] = config.image_token_id
    batch = qwen.make_batch(
        config,
        input_ids=ids,
        pixel_values=rng.standard_normal((8 * 128, 1176), np.float32),
        image_grid_thw=[[1, 8, 16]] * 8,
    )
    return (params, moments), batch


def qwen2_vl(mesh: Mesh) -> None:
    config = qwen.preset("tiny")
    args, step = _qwen_arguments(config), with_adam(lambda p, batch: qwen.loss(config, p, batch))

    def specs(batch: Any, **axes: Any) -> Any:
        weights = qwen.param_specs(config, **axes)
        adam, *rest = args[0][1]
        return (weights, (adam._replace(count=P(), mu=weights, nu=weights), *rest)), P(batch)

    hand = {
        "data + tensor": specs("data"),
        "FSDP + tensor": specs("data", fsdp="data"),
        "data": specs(ALL, tensor=None),
        "FSDP": specs(ALL, tensor=None, fsdp=ALL),
    }
    sides = {}
    for name, given in hand.items():
        ins = _named(mesh, given)
        stock = jax.jit(step, in_shardings=ins, out_shardings=(ins[0], None), donate_argnums=0)
        sides[f"stock, {name}"] = Training(stock, args, lambda ins=ins: ins)
    for name, options in {
        "propagate, data + tensor": {"in_specs": hand["data + tensor"], "strategy": "propagate"},
        "auto, nothing pinned": {},
    }.items():
        sides[f"autopar {name}"] = _ours(
            ap.parallelize(step, mesh, donate_argnums=0, **options), args
        )

    times = dict(zip(sides, race(list(sides.values()), 5 * ROUNDS), strict=True))
    base = "stock, data + tensor"
    sizes = {
        name: compiled_size(side.step, (side.state, side.batch)) for name, side in sides.items()
    }
    columns = ["program", "step time", "bytes sent", "memory", "time to first step"]
    row = table("The tiny Qwen2-VL, as ratios to the first row", columns)
    for name, side in sides.items():
        side.check_against(sides[base])
        ratios = (
            median_ratio(times[name], times[base]),
            sizes[name].sent / sizes[base].sent,
            sizes[name].held / sizes[base].held,
            side.first / sides[base].first,
        )
        row(name, *(f"{ratio:.2f}x" for ratio in ratios))
