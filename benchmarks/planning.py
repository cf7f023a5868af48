"""How long automatic plans take to find. Nothing here runs a step."""

from __future__ import annotations

from typing import Any

import jax
import jax.numpy as jnp
from jax.sharding import AbstractMesh, Mesh

import autopar as ap
from autopar.models import qwen2_vl as qwen
from autopar.selftest.decoder import ADAM, Decoder, train_step, with_adam
from autopar.selftest.timing import seconds
from benchmarks.measure import table

H100 = ap.Hardware.preset("h100")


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
