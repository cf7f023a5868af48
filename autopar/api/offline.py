"""Meshes of devices that compile and cannot run, to try a plan on a pod's own compiler."""

from __future__ import annotations

import contextlib
import math
import numbers
import os
from collections.abc import Iterator, Mapping
from typing import Any

from jax.experimental import topologies
from jax.sharding import Mesh

from autopar.cost.hardware import Hardware, named_hardware
from autopar.cost.presets import CHIPS, GPUS, Chip, Gpu, chip_named
from autopar.cost.torus import slice_shape
from autopar.errors import AutoparError
from autopar.extras import cuda_plugins, optional_import
from autopar.layouts.devices import arrange

_MOST_DEVICES = 2**16


def offline_mesh(shape: Mapping[str, int], hardware: Hardware | str) -> Mesh:
    """A mesh of TPUs or GPUs for `step.lower(...).compile()`. It needs no device and no network.

    Args:
        shape: from axis name to size. The first axes are those that cross the network.
        hardware: a name such as "v5e" or "h100", a file from `autopar calibrate`, or a Hardware.
    """
    sizes = shape.values() if isinstance(shape, Mapping) else ()
    if not sizes or not all(isinstance(n, numbers.Integral) and n >= 1 for n in sizes):
        raise AutoparError(
            f"shape must map axis names to sizes, as in {{'data': 4, 'model': 4}}, not {shape!r}."
        )
    if (count := math.prod(sizes)) > _MOST_DEVICES:
        raise AutoparError(
            f"{count} devices are too many to compile for. The most is {_MOST_DEVICES}."
        )
    given = named_hardware(hardware)
    if given.platform not in ("tpu", "cuda") or "mig" in given.name.lower():
        raise AutoparError(
            f"There is no offline compiler for {given.name}, only for TPUs and whole NVIDIA GPUs."
        )
    name = chip_named(given.name)
    return arrange(_tpus(name, count) if given.platform == "tpu" else _gpus(name, count), shape)


def _tpus(name: str, count: int) -> list[Any]:
    optional_import("libtpu", "tpu")
    slices = -(-count // CHIPS[name].island)
    halves = 2 if name == "tpu7x" else 1
    chips, uneven = divmod(count, slices * halves)
    dimensions = Hardware.preset(name).torus_dimensions
    if uneven or (chips.bit_count() > 1 and (dimensions == 2 or chips % 64)):
        raise AutoparError(
            f"No {name} pod has {count} devices. A slice has a power of two of chips, or in three "
            f"dimensions a multiple of 64, and larger pods are equal slices of at most "
            f"{CHIPS[name].island} devices."
        )
    sides = slice_shape(chips, dimensions)
    options: dict[str, Any] = {"num_slices": slices} if slices > 1 else {}
    if chips < 4:
        options["chips_per_host_bounds"] = (*sides, 1)[:3]
    if name == "v4":
        options["chip_config_name"] = "megacore"
    # libtpu asks a metadata server about this machine, unless it is told. JAX sets TPU_ML_PLATFORM
    # on a real TPU, whose own settings must stand.
    told = {
        "TPU_SKIP_MDS_QUERY": "1",
        "TPU_ACCELERATOR_TYPE": "v5litepod-4",
        "TPU_WORKER_HOSTNAMES": "localhost",
        "TPU_LOG_DIR": "disabled",
        "ALLOW_MULTIPLE_LIBTPU_LOAD": "1",
    }
    with _environment({} if "TPU_ML_PLATFORM" in os.environ else told):
        topology = f"{name}:{'x'.join(map(str, sides))}"
        return topologies.get_topology_desc(topology, "tpu", **options).devices


def _gpus(name: str, count: int) -> list[Any]:
    if not (plugins := cuda_plugins()):
        raise AutoparError(
            "This needs JAX's CUDA plugin. Install it with `pip install 'autopar[cuda]'`."
        )
    chip = CHIPS[name]
    on_a_host = count if count <= chip.island else math.gcd(count, chip.island)
    options = {
        "target_config": _target_config(chip, GPUS[name]),
        "topology": f"1x{count // on_a_host}x{on_a_host}",
    }
    with _environment({"JAX_SKIP_CUDA_CONSTRAINTS_CHECK": "1"}):
        try:
            return topologies.get_topology_desc(name, "cuda", **options).devices
        except NotImplementedError:  # JAX has started, and dropped the plugin for want of a GPU
            plugins[0].load().initialize()
            return topologies.get_topology_desc(name, "cuda", **options).devices


def _target_config(chip: Chip, gpu: Gpu) -> str:
    major, minor = gpu.capability
    features = "ACCELERATED_FEATURES" if major >= 9 else "NONE"
    return f"""
    gpu_device_info {{
      cuda_compute_capability {{ major: {major} minor: {minor} feature_extension: {features} }}
      core_count: {gpu.cores} fpus_per_core: {gpu.fpus_per_core} clock_rate_ghz: {gpu.ghz}
      threads_per_warp: 32 threads_per_block_limit: 1024
      threads_per_core_limit: {gpu.threads_per_core}
      registers_per_core_limit: 65536 registers_per_block_limit: 65536
      block_dim_limit_x: 2147483647 block_dim_limit_y: 65535 block_dim_limit_z: 65535
      shared_memory_per_block: 49152 shared_memory_per_core: {gpu.shared_kib * 1024}
      shared_memory_per_block_optin: {(gpu.shared_kib - 1) * 1024}
      l2_cache_size: {round(gpu.l2_mib * 2**20)} memory_bandwidth: {round(chip.memory_tbs * 1e12)}
      device_memory_size: {round(chip.memory_gb * 1e9)}
      thread_dim_limit_x: 1024 thread_dim_limit_y: 1024 thread_dim_limit_z: 64
      name: "{chip.kind}" driver_version: "13.0.0" runtime_version: "12.9.0"
      compile_time_toolkit_version: "12.9.0" dnn_version: "9.10.0"
    }}
    platform_name: "CUDA" dnn_version_info {{ major: 9 minor: 10 }}
    device_description_str: "{chip.kind}"
    """


@contextlib.contextmanager
def _environment(defaults: Mapping[str, str]) -> Iterator[None]:
    added = {name: value for name, value in defaults.items() if name not in os.environ}
    os.environ.update(added)
    try:
        yield
    finally:
        for name in added:
            os.environ.pop(name, None)
