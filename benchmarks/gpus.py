"""autopar against an expert's recipes on H100s, compiled for real and timed by replay.

It needs the `cuda` extra and no GPU. `make bench-compilers` sets up the rest.
"""

from __future__ import annotations

import contextlib
import functools
import itertools
import os
import statistics
from collections.abc import Callable, Iterator, Sequence
from typing import Any, NamedTuple
from unittest import mock

import jax
from jax import Array, lax
from jax.sharding import Mesh, NamedSharding
from jax.sharding import PartitionSpec as P

import autopar as ap
from autopar.compiled.comparison import peak_bytes
from autopar.models import qwen2_vl as qwen
from autopar.models import qwen3_moe
from autopar.models.common import decoder, vision
from autopar.models.common.config import Config
from autopar.selftest.decoder import ALL, RECIPES, Constrain
from autopar.sizes import GIB
from autopar.training.step import Recipe
from benchmarks import expert_parallel
from benchmarks.gpu_replay import GPUS_IN_A_HOST, replay
from benchmarks.measure import table
from benchmarks.scanned import Scanned, is_attention, train_step

MEMORY_SHARE = 0.92  # of a GPU, for both sides

# MaxText's flags for H100s. They are not taken from autopar, so a change there moves only one side.
FLAGS = {
    "xla_disable_hlo_passes": "rematerialization",
    "xla_gpu_all_gather_combine_threshold_bytes": 2**30,
    "xla_gpu_all_reduce_combine_threshold_bytes": 2**27,
    "xla_gpu_enable_all_gather_combine_by_dim": False,
    "xla_gpu_enable_latency_hiding_scheduler": True,
    "xla_gpu_enable_reduce_scatter_combine_by_dim": False,
    "xla_gpu_enable_triton_gemm": False,
    "xla_gpu_enable_while_loop_double_buffering": True,
    "xla_gpu_memory_limit_slop_factor": round(100 * MEMORY_SHARE / 0.8),
    "xla_gpu_pipeline_all_gather": "COLLECTIVE_PIPELINING_MODE_ON",
    "xla_gpu_pipeline_all_reduce": "COLLECTIVE_PIPELINING_MODE_ON",
    "xla_gpu_pipeline_reduce_scatter": "COLLECTIVE_PIPELINING_MODE_ON",
    "xla_gpu_reduce_scatter_combine_threshold_bytes": 2**25,
}

# What a layer saves for the backward pass besides its input, from the quickest to the leanest.
REMAT = {
    "saves matmuls": ("attention", "q", "k", "v", "out", "gate", "up"),
    "saves projections": ("attention", "q", "k", "v", "out"),
    "saves attention": ("attention",),
    "full remat": (),
}


class Decoder(NamedTuple):
    """autopar gets it with jax.nn.dot_product_attention, and the expert calls the flash kernel."""

    model: Scanned
    devices: int
    recipe: str = "FSDP"

    @property
    def tokens(self) -> tuple[int, int]:
        return self.model.batch, self.model.seq

    def arguments(self) -> Any:
        return self.model.abstract_arguments()

    def step(self) -> Callable[..., Any]:
        return train_step(attend=functools.partial(jax.nn.dot_product_attention, is_causal=True))

    def expert(self, mesh: Mesh, keep: tuple[str, ...]) -> jax.stages.Lowered:
        is_context = self.recipe == "FSDP + context"
        split = P("data", None, "model") if is_context else P(ALL)
        attend = functools.partial(_by_hand(ap.ops.flash_attention, mesh, split), causal=True)

        def step(constrain: Constrain) -> Callable[..., Any]:
            def along_the_sequence(x: Array, dims: str) -> Array:
                return constrain(x, "batch _ seq _" if "heads" in dims else "batch seq _")

            return train_step(along_the_sequence if is_context else constrain, attend, keep)

        axes = RECIPES["FSDP"] | ({"batch": "data", "seq": "model"} if is_context else {})
        return self.model.stock(mesh, axes, step, compiler_options=FLAGS).lower(*self.arguments())


class Qwen(NamedTuple):
    """The step of `autopar finetune`, with 1,024 patches in each row if the model sees images."""

    config: Config
    devices: int
    tokens: tuple[int, int]
    recipe: str = "FSDP"

    def _recipe(self, remat: bool | None = None) -> Recipe:
        options = {"batch": self.tokens[0], "dtype": "bfloat16", "remat": remat}
        return Recipe.without_files(self.config, **options)

    def arguments(self) -> Any:
        recipe = self._recipe()
        return recipe.state_shapes(), qwen.abstract_batch(self.config, *self.tokens, 1024)

    def step(self) -> Callable[..., Any]:
        return self._recipe().step

    def expert(self, mesh: Mesh, keep: tuple[str, ...]) -> jax.stages.Lowered:
        """The vision tower keeps all that it makes if the decoder keeps its matmuls."""
        (state, batch), rows = self.arguments(), NamedSharding(mesh, P(ALL))
        placed = jax.tree.map(lambda x: NamedSharding(mesh, _fsdp(x.shape, mesh.size)), state)
        step = jax.jit(
            self._recipe(remat="gate" not in keep).step,
            in_shardings=(placed, rows),
            out_shardings=(placed, None),
            donate_argnums=0,
            compiler_options=FLAGS,
        )
        with _annotated(rows, keep, self.config.text.intermediate_size):
            return step.lower(state, batch)


def _fsdp(shape: tuple[int, ...], devices: int) -> P:
    """The first dimension that divides, but for a stack's layers. Experts lie within a host."""
    if len(shape) == 4 and shape[1] == _EXPERTS:
        return P(None, ALL[1], ALL[0])
    dims = (at for at, size in enumerate(shape) if size % devices == 0 and size >= 1024)
    return next((P(*[None] * at, ALL) for at in dims), P())


@contextlib.contextmanager
def _annotated(rows: NamedSharding, keep: tuple[str, ...], mlp: int) -> Iterator[None]:
    """The edits that an expert would make to the model: pins, a policy and a shard_map."""

    def policy(primitive: Any, *operands: Any, **_: Any) -> bool:
        if primitive.name == "name":  # the experts' results
            return "gate" in keep
        if primitive.name != "dot_general":
            return "attention" in keep and is_attention(primitive)
        return ("gate" if any(mlp in x.shape for x in operands) else "q") in keep

    def pin(x: Array) -> Array:
        return lax.with_sharding_constraint(x, rows)

    def scan_layers(layer: Any, x: Array, stacked: Any, remat: bool) -> Any:
        pinned = jax.checkpoint(lambda x, w: layer(pin(x), w), prevent_cse=False, policy=policy)
        x, kept = lax.scan(pinned, x, stacked)
        return pin(x), kept

    def pinning(fn: Callable[..., Array]) -> Callable[..., Array]:
        return lambda *args: pin(fn(*args))

    kernels = {
        name: _by_hand(getattr(ap.ops, name), rows.mesh, rows.spec)
        for name in ("flash_attention", "flash_attn_unpadded")
    }
    with (
        mock.patch.multiple(ap.ops, **kernels),
        mock.patch.object(vision, "projection", pinning(vision.projection)),
        mock.patch.multiple(
            decoder,
            scan_layers=scan_layers,
            mixture=functools.partial(expert_parallel.mixture, rows.mesh),
            projection=pinning(decoder.projection),
            head=pinning(decoder.head),
        ),
    ):
        yield


def _by_hand(op: Callable[..., Array], mesh: Mesh, split: P) -> Callable[..., Array]:
    """An attention op on each device's own rows or heads."""

    def attend(*arrays: Array, **options: Any) -> Array:
        given = arrays, {name: x for name, x in options.items() if isinstance(x, jax.Array)}
        specs = jax.tree.map(lambda x: split if x.ndim == 4 else P(split[0]), given)

        def local(arrays: Sequence[Array], named: dict[str, Array]) -> Array:
            return op(*arrays, **options | named)

        mapped = jax.shard_map(local, mesh=mesh, in_specs=specs, out_specs=split, check_vma=False)
        return mapped(*given)

    return attend


_8B = Scanned(layers=32, width=4096, mlp=14336, heads=32, kv_heads=8, vocab=128256)
_32B = Scanned(layers=64, width=5120, mlp=27648, heads=40, kv_heads=8, vocab=152064)
_70B = Scanned(layers=80, width=8192, mlp=28672, heads=64, kv_heads=8, vocab=128256)
_30B_A3B, _EXPERTS = qwen3_moe.preset("qwen3-30b-a3b"), 128
CASES: list[tuple[str, Decoder | Qwen]] = [
    ("8B decoder", Decoder(_8B._replace(batch=16, seq=8192), 8)),
    ("8B decoder", Decoder(_8B._replace(batch=1, seq=131072), 8, "FSDP + context")),
    ("8B decoder", Decoder(_8B._replace(batch=64, seq=2048), 64)),
    ("32B decoder", Decoder(_32B._replace(batch=32, seq=4096), 32)),
    ("70B decoder", Decoder(_70B._replace(batch=64, seq=8192), 64)),
    ("Qwen2-VL 7B", Qwen(qwen.preset("7b"), 8, (8, 4096))),
    ("Qwen2-VL 72B", Qwen(qwen.preset("72b"), 256, (256, 4096))),
    ("Qwen3-30B-A3B", Qwen(_30B_A3B, 8, (8, 4096), "FSDP + experts")),
    ("Qwen3-30B-A3B", Qwen(_30B_A3B, 64, (64, 4096), "FSDP + experts")),
]


class Compiled(NamedTuple):
    seconds: float
    peak_bytes: int

    @classmethod
    def of(cls, lowered: jax.stages.Lowered) -> Compiled:
        compiled = lowered.compile()
        return cls(replay(compiled.as_text(), _EXPERTS).total(), peak_bytes(compiled, "cuda"))


def best_recipe(case: Decoder | Qwen, mesh: Mesh, limit: float) -> tuple[str, Compiled]:
    """The quicker of the first two remat policies that fit."""
    fitting = []
    for name, keep in REMAT.items():
        if len(fitting) < 2 and (side := Compiled.of(case.expert(mesh, keep))).peak_bytes <= limit:
            fitting.append((f"{case.recipe}, {name}", side))
    return min(fitting, key=lambda pair: pair[1].seconds)


@mock.patch.dict(os.environ, XLA_PYTHON_CLIENT_MEM_FRACTION=str(MEMORY_SHARE))
def against_recipes(_: object) -> None:
    columns = "model", "GPUs", "tokens", "best recipe", "jax.jit", "autopar", "autopar / jax.jit"
    memory = "GiB held", "GiB offloaded", "memory forecast"
    row, ratios = table(f"Replayed steps on H100s, JAX {jax.__version__}", columns + memory), []
    for name, case in CASES:
        shape = dict(zip(ALL, (case.devices // GPUS_IN_A_HOST, GPUS_IN_A_HOST), strict=True))
        try:
            mesh = ap.offline_mesh(shape, "h100")
        except ap.AutoparError as error:  # its compiler is not installed
            row(f"Skipped. {error}")
            return
        step, args = ap.parallelize(case.step(), mesh, donate_argnums=0), case.arguments()
        ours, plan = Compiled.of(step.lower(*args)), step.plan(*args)
        recipe, theirs = best_recipe(case, Mesh(mesh.devices, ALL), plan.hardware.memory_bytes)
        ratios.append(ours.seconds / theirs.seconds)
        sizes = ours.peak_bytes, sum(plan.summary()["offloaded_bytes"].values())
        row(
            *(name, case.devices, "{} x {:,}".format(*case.tokens), recipe),
            *(f"{side.seconds:.3f} s" for side in (theirs, ours)),
            f"{ratios[-1]:.2f}x",
            *(f"{size / GIB:.1f}" for size in sizes),
            f"{plan.peak_bytes / ours.peak_bytes:.2f}x",
        )
    print(f"\nGeometric mean: {statistics.geometric_mean(ratios):.2f}x")
    case = Qwen(_30B_A3B, 8, (512, 4096))
    step = ap.parallelize(case.step(), ap.offline_mesh({"gpus": 8}, "h100"), donate_argnums=0)
    rate = step.plan(*case.arguments()).mfu * ap.Hardware.preset("h100").flops / 1e12
    print(f"Qwen3-30B-A3B on 8 GPUs, 512 x 4,096 tokens: a forecast of {rate:.0f} TFLOP/s for each")


@mock.patch.dict(os.environ, XLA_PYTHON_CLIENT_MEM_FRACTION=str(MEMORY_SHARE))
def schedules(_: object) -> None:
    columns = "schedule", "memory limit", "GiB held", "memory forecast", "recomputes", "step"
    row = table("The 70B decoder on 64 H100s, in 8 stages and 64 micro-batches", columns)
    case = Decoder(_70B._replace(batch=64, seq=8192), 64)
    try:
        mesh = ap.offline_mesh({"stage": 8, "model": 8}, "h100")
    except ap.AutoparError as error:
        row(f"Skipped. {error}")
        return
    for limit, schedule in itertools.product(("1TiB", None), ("gpipe", "1f1b")):
        options = {"pipeline": ap.Pipeline("stage", 64, 1, schedule), "memory_limit": limit}
        step = ap.parallelize(case.step(), mesh, donate_argnums=0, **options)
        ours, plan = Compiled.of(step.lower(*case.arguments())), step.plan(*case.arguments())
        row(
            *(schedule, "none" if limit else "an H100's", f"{ours.peak_bytes / GIB:.1f}"),
            f"{plan.peak_bytes / ours.peak_bytes:.2f}x",
            f"{plan.summary()['recomputed_seconds'] / plan.step_seconds:.0%}",
            f"{ours.seconds:.2f} s",
        )
