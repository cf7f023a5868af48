"""Qwen2-VL's automatic plans on the pods' own compilers: do they fit, and is the forecast right?"""

from __future__ import annotations

import jax

import autopar as ap
from autopar.compiled.comparison import compare
from autopar.models import qwen2_vl as qwen
from autopar.sizes import GIB
from autopar.training.placement import step_options
from autopar.training.step import Recipe
from benchmarks.measure import table

# The model, the hardware, the mesh, and rows x tokens. Each row has 1,024 patches.
PODS = [
    ("2b", "v5e", (4, 4), (16, 2048)),
    ("7b", "v6e", (4, 4), (16, 4096)),
    ("7b", "h100", (8, 1), (8, 4096)),
    ("72b", "v5p", (32, 8), (256, 4096)),
    ("72b", "h100", (32, 8), (256, 4096)),
]


def qwen2_vl_on_pods(_: object) -> None:
    columns = ["model", "pod", "mesh", "tokens", "usable", "compiled", "forecast", "bytes forecast"]
    row = table(f"Memory in GiB as compiled, with JAX {jax.__version__}", columns)
    for size, hardware, shape, (rows, tokens) in PODS:
        config = qwen.preset(size)
        recipe = Recipe.without_files(config, batch=rows, dtype="bfloat16")
        try:
            mesh = ap.offline_mesh(dict(zip(("data", "model"), shape, strict=True)), hardware)
        except ap.AutoparError as error:  # its compiler is not installed
            row(size.upper(), hardware, f"Skipped. {error}")
            continue
        args = recipe.state_shapes(), qwen.abstract_batch(config, rows, tokens, 1024)
        result = compare(ap.parallelize(recipe.step, mesh, **step_options(recipe.job, mesh)), args)
        plan, figures = result.plan, ["does not compile", "", ""]
        if result.peak_bytes is not None:
            ratios = (
                plan.peak_bytes / result.peak_bytes,
                plan.wire_bytes / result.summary()["wire_bytes"],
            )
            figures = [f"{result.peak_bytes / GIB:.1f}", *(f"{ratio:.2f}x" for ratio in ratios)]
        place = f"{mesh.size} x {hardware}", " x ".join(map(str, shape)), f"{rows} x {tokens:,}"
        row(size.upper(), *place, f"{plan.hardware.memory_bytes / GIB:.1f}", *figures)
