"""Measures the devices at hand, in the terms of the cost model."""

from __future__ import annotations

import dataclasses
import logging
import math
import time
import warnings
from collections.abc import Callable, Sequence
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array, lax
from jax.sharding import AbstractMesh, Mesh, PartitionSpec

from autopar.cost.hardware import Hardware
from autopar.cost.machine import Machine
from autopar.errors import AutoparWarning
from autopar.exchange.transfer import transfer
from autopar.ir import memory
from autopar.layouts.devices import by_slice
from autopar.layouts.mesh import MeshShape

_ROUNDS = 8  # of the work in one call, so that dispatch does not count


class Workload(NamedTuple):
    """For each device. The sizes are fixed, since all hosts must run the same programs."""

    side: int  # of a square matrix
    dtype: Any
    streamed_bytes: int  # beyond any cache
    reduced_bytes: int
    repeats: int


_ON_CPU = Workload(512, jnp.float32, 2**26, 2**22, 5)
_ON_ACCELERATORS = Workload(8192, jnp.bfloat16, 2**30, 2**28, 5)


class Calibration(NamedTuple):
    hardware: Hardware
    measured: tuple[str, ...]  # the other fields are the preset's


def calibrate(devices: Sequence[Any], workload: Workload | None = None) -> Calibration:
    """All devices work at once, as in a step, so those that share cores or power show it."""
    first = devices[0]
    workload = workload or (_ON_CPU if first.platform == "cpu" else _ON_ACCELERATORS)
    mesh = _by_island(devices)
    islands, island_size = mesh.devices.shape
    log = logging.getLogger("autopar").info

    log("Measuring matrix products")
    figures: dict[str, Any] = {"flops": _flops(mesh, workload)}
    log("Measuring memory bandwidth")
    figures["memory_bandwidth"] = _memory_bandwidth(mesh, workload)
    for axis in MeshShape.of(mesh).axes:
        log("Measuring collectives over the %s", axis)
        figures[f"{axis}_bandwidth"], figures[f"{axis}_latency"] = _rates(mesh, axis, workload)
    if first.platform != "cpu":
        log("Measuring copies to the host")
        figures["host_bandwidth"] = host_bandwidth(mesh, workload)
    if islands > 1:
        figures["island_size"] = island_size
    if limit := (mesh.local_devices[0].memory_stats() or {}).get("bytes_limit"):
        figures["memory_bytes"] = limit
    with warnings.catch_warnings(action="ignore", category=AutoparWarning):  # "run calibrate"
        preset = Hardware.detect(mesh)
    return Calibration(
        _with(preset, f"{first.device_kind}, measured", figures, island_size), tuple(figures)
    )


def _with(preset: Hardware, name: str, figures: dict[str, Any], island_size: int) -> Hardware:
    """A measured rate is attained already, so none of the preset's shares applies to it."""
    fields: dict[str, Any] = {**figures, "matmul_share": 1.0}
    fields["attention_share"] = preset.attention_share / preset.matmul_share
    for part in ("memory", "link", "network"):
        if f"{part}_bandwidth" in figures:
            fields[f"{part}_share"] = 1.0
    if preset.torus_dimensions and "link_bandwidth" in figures:
        # The all-reduce ran over every dimension of the torus, and the fields are for one.
        unit = dataclasses.replace(preset, link_bandwidth=1, link_latency=1, link_share=1)
        machine = Machine(unit, AbstractMesh((island_size,), ("link",)))
        per_byte, hops = machine.rates(transfer("all-reduce", ("link",), 1, machine.mesh))
        fields["link_bandwidth"] *= per_byte
        fields["link_latency"] *= 2 * math.log2(island_size) / hops
    return dataclasses.replace(preset, name=name, **fields)


def _by_island(devices: Sequence[Any]) -> Mesh:
    """A row for each group of devices that share fast links."""
    islands = by_slice(devices)
    size = min(map(len, islands))
    return Mesh(np.array([island[:size] for island in islands]), ("network", "link"))


def _flops(mesh: Mesh, workload: Workload) -> float:
    side = workload.side
    # Orthogonal on average, so the numbers neither overflow nor turn to zeros, which run faster.
    seconds = _seconds(mesh, lambda x, w: x @ w, (side, side), workload.dtype, workload, side**-0.5)
    return 2 * side**3 / seconds


def _memory_bandwidth(mesh: Mesh, workload: Workload) -> float:
    shape = (workload.streamed_bytes // 4,)
    seconds = _seconds(mesh, lambda x, w: x + w, shape, jnp.float32, workload)
    return 3 * workload.streamed_bytes / seconds  # two reads and a write


def host_bandwidth(mesh: Mesh, workload: Workload) -> float:
    """Of a copy to the host and back, one after the other."""
    here = jax.NamedSharding(mesh, PartitionSpec(mesh.axis_names))
    there, times = here.with_memory_kind(memory.HOST), []
    x = jnp.zeros(mesh.size * workload.reduced_bytes, jnp.uint8, device=here)
    for _ in range(1 + workload.repeats):  # the first pins the host's memory
        start = time.perf_counter()
        x = jax.device_put(jax.device_put(x, there), here).block_until_ready()
        times.append(time.perf_counter() - start)
    return 2 * workload.reduced_bytes / min(times[1:])


def _rates(mesh: Mesh, axis: str, workload: Workload) -> tuple[float, float]:
    """Bandwidth and latency, from a large all-reduce and a tiny one."""

    def seconds(count: int) -> float:
        return _seconds(mesh, lambda x, _: lax.pmean(x, axis), (count,), jnp.float32, workload)

    tiny, large = seconds(mesh.shape[axis]), seconds(workload.reduced_bytes // 4)
    sent = transfer("all-reduce", (axis,), workload.reduced_bytes, MeshShape.of(mesh)).bytes
    hops = 2 * math.log2(mesh.shape[axis])
    return sent / max(large - tiny, large / 2), tiny / hops


def _seconds(
    mesh: Mesh,
    work: Callable[[Array, Array], Array],
    shape: tuple[int, ...],
    dtype: Any,
    workload: Workload,
    scale: float = 1.0,
) -> float:
    """The least time that one round of `x = work(x, w)` takes, on every device's own arrays."""

    def on_each_device(fn: Callable[..., Any]) -> Callable[..., Any]:
        own = PartitionSpec(mesh.axis_names)
        return jax.shard_map(fn, mesh=mesh, in_specs=own, out_specs=own, check_vma=False)

    def rounds(x: Array, w: Array) -> Array:
        result: Array = lax.fori_loop(0, _ROUNDS, lambda _, x: work(x, w), x)
        return result

    block = (scale * np.random.default_rng(0).standard_normal(shape, np.float32)).astype(dtype)
    sharding = jax.NamedSharding(mesh, PartitionSpec(mesh.axis_names))
    whole = (mesh.size * shape[0], *shape[1:])
    x, w = (jax.make_array_from_callback(whole, sharding, lambda _: block.copy()) for _ in "xw")
    run, times = jax.jit(on_each_device(rounds), donate_argnums=0), []
    for _ in range(1 + workload.repeats):  # the first compiles
        start = time.perf_counter()
        x = run(x, w).block_until_ready()
        times.append(time.perf_counter() - start)
    return min(times[1:]) / _ROUNDS
