"""The options under which each chip's compiler runs collectives behind compute."""

from __future__ import annotations

import functools
import math
import os
import re
import warnings
from collections.abc import Mapping
from concurrent.futures import ThreadPoolExecutor
from typing import Any

import jax
from jax.sharding import Mesh, NamedSharding, PartitionSpec

from autopar.cost.hardware import Hardware
from autopar.cost.memory import Usage
from autopar.cost.presets import chip_named, gpu_share
from autopar.errors import AutoparError, AutoparWarning
from autopar.layouts.devices import platform_of
from autopar.layouts.mesh import AnyMesh

_GPU = {
    "xla_gpu_enable_latency_hiding_scheduler": True,
    # With fewer in flight, of the collectives that one matmul could hide, some get nothing.
    "xla_gpu_experimental_parallel_collective_overlap_limit": 3,
    # The plan has chosen what to compute again. And the scheduler takes every asynchronous copy of
    # a stack's row to last milliseconds, so it would hide collectives behind those, not matmuls.
    "xla_disable_hlo_passes": "rematerialization,dynamic-slice-copy-fusion-async-wrapper",
}
_TPU = {
    # A loop's reductions are put off to its next iteration.
    "xla_tpu_enable_data_parallel_all_reduce_opt": True,
    "xla_tpu_data_parallel_opt_different_sized_ops": True,
    # An array is laid out so that its reduce-scatter need not become an all-reduce.
    "xla_tpu_use_minor_sharding_for_major_trivial_input": True,
    "xla_tpu_relayout_group_size_threshold_for_reduce_scatter": 1,
    "xla_tpu_assign_all_reduce_scatter_layout": True,
}
# A v5e's one core drives a collective from within its matmuls. Other chips refuse these.
_WITHIN_MATMULS = {
    "xla_enable_async_all_gather": True,
    "xla_enable_async_all_reduce": True,
    "xla_tpu_enable_async_collective_fusion": True,
    "xla_tpu_enable_async_collective_fusion_fuse_all_reduce": True,
    "xla_tpu_enable_async_collective_fusion_fuse_all_gather": True,
    "xla_tpu_enable_async_collective_fusion_multiple_steps": True,
    "xla_tpu_overlap_compute_collective_tc": True,
}
_ON_SPARSE_CORES = {
    "xla_tpu_enable_sparse_core_collective_offload_all_gather": True,
    "xla_tpu_enable_sparse_core_collective_offload_reduce_scatter": True,
    "xla_tpu_enable_sparse_core_collective_offload_all_reduce": True,
    # Over several dimensions of the torus too, where they would be synchronous or all-reduces.
    "xla_tpu_enable_sparse_core_collective_offload_2d_all_gather": True,
    "xla_tpu_enable_sparse_core_collective_offload_3d_all_gather": True,
    "xla_tpu_enable_sparse_core_collective_offload_nd_reduce_scatter": True,
    "xla_tpu_enable_sparse_core_reduce_scatter_v2": True,
    "xla_tpu_prefer_async_allgather_to_allreduce": True,
    "xla_tpu_enable_async_collective_fusion_fuse_all_gather": False,
    "xla_tpu_use_tc_device_shape_on_sc": True,
    "xla_sc_enable_instruction_fusion": False,
    "xla_sc_disable_megacore_partitioning": True,
}
_BY_PLATFORM: dict[str, dict[str, Any]] = {"cpu": {}, "cuda": _GPU, "rocm": _GPU, "tpu": _TPU}
# By default a matmul's tiles get little of the core's own memory, and so it waits for HBM.
_TILES_KIB = "xla_tpu_scoped_vmem_limit_kib"
_BY_CHIP: dict[str, dict[str, Any]] = {
    "v5e": {**_WITHIN_MATMULS, _TILES_KIB: 64 * 1024},
    "v5p": {**_ON_SPARSE_CORES, _TILES_KIB: 48 * 1024},
    "v6e": {**_ON_SPARSE_CORES, _TILES_KIB: 96 * 1024},
    "tpu7x": _ON_SPARSE_CORES,
}
# Unless told, XLA for CPU drops barriers, and orders a program for speed whatever that holds.
_LEAN_CPU = {
    "xla_cpu_scheduler_type": "CPU_SCHEDULER_TYPE_MEMORY_OPTIMIZED",
    "xla_disable_hlo_passes": "cse_barrier_expander",
}
_ASSUMED_SHARE, _MOST_PERCENT = 0.8, 10**6
_VARIABLES = ("XLA_FLAGS", "LIBTPU_INIT_ARGS")


def default_flags(
    hardware: Hardware, mesh: AnyMesh, memory_limit: float, usage: Usage
) -> dict[str, Any]:
    """Those for the mesh's own devices, whatever they stand in for, that their compiler takes."""
    device = (mesh.local_devices or mesh.devices.flat)[0] if isinstance(mesh, Mesh) else None
    platform = platform_of(device) if device else hardware.platform
    sends = mesh.size > 1 or usage.on_host
    wanted = _wanted(platform, device.device_kind if device else hardware.name) if sends else {}
    if platform == "cpu" and memory_limit < hardware.memory_bytes:
        wanted = _LEAN_CPU
    flags = dict(_accepted(device, tuple(wanted.items())) if device else wanted)
    if sends and platform in ("cuda", "rocm"):
        flags |= _not_in_environment(_memory_flags(hardware, memory_limit, usage))
    return flags


def _memory_flags(hardware: Hardware, limit: float, usage: Usage) -> dict[str, Any]:
    """XLA has a limit of its own, above which it stops overlapping.

    That is a percentage of what the results and all arguments leave of 80% of the GPU.
    """
    whole, ends = hardware.memory_bytes / gpu_share(), usage.arguments + usage.results
    room = max(min(limit, whole), usage.peak) - ends
    assumed = _ASSUMED_SHARE * whole - ends - usage.offloaded.state
    if not 0 < assumed < math.inf:
        return {}
    percent = min(math.ceil(100 * room / assumed), _MOST_PERCENT)
    if usage.offloaded.activations and usage.stacks:
        # It overrates what a loop that offloads holds, and would start the copies late. A loop's
        # body cannot hold much more for being reordered, and the compiled program is checked.
        percent = _MOST_PERCENT
    return {"xla_gpu_memory_limit_slop_factor": percent}


def cache_flags() -> dict[str, Any]:
    """What GPUs in several processes need if JAX's compilation cache is on.

    They share out XLA's autotuning. One that finds the program in the cache does not do its share,
    and those that miss it then wait a day for that.
    """
    config = jax.config.values
    is_on = config["jax_enable_compilation_cache"] and config["jax_compilation_cache_dir"]
    return {"xla_gpu_shard_autotuning": False} if is_on else {}


def _wanted(platform: str, kind: str) -> dict[str, Any]:
    try:
        own = _BY_CHIP.get(chip_named(kind), {})
    except AutoparError:
        own = {}
    flags = _BY_PLATFORM.get(platform, {}) | own
    if platform in ("cuda", "rocm"):
        flags |= cache_flags()
    return _not_in_environment(flags)


def _not_in_environment(flags: Mapping[str, Any]) -> dict[str, Any]:
    """An option would override the environment, so a flag that is set there is left out."""
    given = re.findall(r"--(?:no)?(\w+)", " ".join(os.environ.get(v, "") for v in _VARIABLES))
    return {name: value for name, value in flags.items() if name not in given}


@functools.cache
def _accepted(device: Any, flags: tuple[tuple[str, Any], ...]) -> tuple[tuple[str, Any], ...]:
    if not flags or _compiles(device, dict(flags)):
        return flags
    kept: dict[str, Any] = {}
    for name, value in flags:
        if _compiles(device, kept | {name: value}):
            kept[name] = value
    warnings.warn(
        f"The compiler for {device.device_kind} refuses "
        f"{', '.join(name for name, _ in flags if name not in kept)}, so it compiles without, and "
        "collectives may overlap less. Give this version's own flags as compiler_options.",
        AutoparWarning,
        stacklevel=2,
    )
    return tuple(kept.items())


def _compiles(device: Any, flags: dict[str, Any]) -> bool:
    def compile_trivially() -> None:
        alone = NamedSharding(Mesh([device], "probe"), PartitionSpec())
        x = jax.ShapeDtypeStruct((), "int32", sharding=alone)
        jax.jit(lambda x: x).lower(x).compile(flags)

    try:
        with ThreadPoolExecutor(1) as thread:  # which has none of the caller's trace or mesh
            thread.submit(compile_trivially).result()
    except jax.errors.JaxRuntimeError:
        return False
    return True
