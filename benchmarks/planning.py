"""How good automatic plans are, and how long they take to find. Nothing here runs a step."""

from __future__ import annotations

import statistics
from typing import Any

import jax
import jax.numpy as jnp
from jax.sharding import AbstractMesh, Mesh

import autopar as ap
from autopar.models import qwen2_vl as qwen
from autopar.selftest.decoder import ADAM, RECIPES, Decoder, train_step, with_adam
from autopar.selftest.timing import seconds
from benchmarks.measure import Size, compiled_size, table

H100 = ap.Hardware.preset("h100")
SHAPES = {  # and a limit in GiB
    "many tokens": (Decoder(2, 1024, 4096, 16, 8, 32000, 128, 512), 80),
    "wide, few tokens": (Decoder(2, 8192, 28672, 64, 8, 32000, 8, 256), 8),
    "little memory": (Decoder(4, 4096, 14336, 32, 8, 32000, 64, 512), 15),
    "large vocabulary": (Decoder(2, 1536, 8960, 12, 2, 151936, 8, 1024), 4),
}


def quality(mesh: Mesh) -> None:
    columns = ["shape", "best recipe that fits", "cost", "bytes forecast", "memory forecast"]
    row = table("Automatic plans against recipes, priced as compiled", columns)
    ratios = []
    for name, (model, gib) in SHAPES.items():
        args, limit = model.abstract_arguments(), gib * 2**30
        sizes = {n: compiled_size(model.stock(mesh, recipe), args) for n, recipe in RECIPES.items()}
        fitting = {n: _price(size) for n, size in sizes.items() if size.held <= limit}
        best = min(fitting, key=fitting.__getitem__)
        options: dict[str, Any] = {"flash": False}  # as in the recipes: only layouts are compared
        step = ap.parallelize(
            train_step(), mesh, memory_limit=limit, hardware=H100, donate_argnums=0, **options
        )
        plan, ours = step.plan(*args), compiled_size(step, args)
        assert ours.held <= limit, f"{name}: the compiled plan holds {ours.held} bytes"
        ratios.append(_price(ours) / fitting[best])
        figures = ratios[-1], plan.wire_bytes / ours.sent, plan.peak_bytes / ours.held
        row(name, best, *(f"{figure:.2f}x" for figure in figures))
    row("geometric mean", "", f"{statistics.geometric_mean(ratios):.2f}x", "", "")


def _price(size: Size) -> float:
    return size.flops / H100.flops + size.sent / H100.link_bandwidth


def speed(_: Mesh) -> None:
    config = qwen.preset("72b")
    params = jax.eval_shape(lambda: qwen.init(config, jax.random.key(0)))
    args = (params, jax.eval_shape(ADAM.init, params)), qwen.abstract_batch(config, 256, 4096)
    step = with_adam(lambda p, batch: qwen.loss(config, p, batch, remat=False, dtype=jnp.bfloat16))
    columns = ["program", "mesh", "limit", "time", "against tracing and lowering"]
    row = table("Time to plan for H100s, tracing included", columns)

    def timed(name: str, fn: Any, args: Any, sizes: tuple[int, ...], limit: str = "") -> float:
        jax.clear_caches()
        lowering = seconds(lambda: bool(jax.jit(fn).lower(*args)))
        mesh = AbstractMesh(sizes, ("data", "fsdp", "model")[-len(sizes) :])
        options = {"hardware": H100, "memory_limit": limit or None, "donate_argnums": 0}
        taken = seconds(lambda: ap.parallelize(fn, mesh, **options).plan(*args).peak_bytes)
        shape = " x ".join(map(str, sizes))
        row(name, shape, limit or "default", f"{taken:.1f} s", f"{taken / lowering:.1f}x")
        return taken

    planning = timed("Qwen2-VL 72B", step, args, (32, 8))
    timed("Qwen2-VL 72B", step, args, (32, 8), "24GB")
    timed("Qwen2-VL 72B", step, args, (4, 8, 8))
    for layers, limit in ((8, ""), (8, "3GB"), (32, ""), (32, "10GB")):
        model = Decoder(layers, 2048, 8192, 16, 8, 32000, 256, 2048)
        timed(f"{layers} unrolled layers", train_step(), model.abstract_arguments(), (32, 8), limit)
    lowered = jax.jit(step).lower(*args)
    ratio = planning / seconds(lambda: bool(lowered.compile()))
    print(f"\nThe first plan took {ratio:.2f}x what XLA takes to compile that step for one device.")
