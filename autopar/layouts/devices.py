"""Devices: how they are arranged as a mesh, and which of them share fast links."""

from __future__ import annotations

import math
from collections.abc import Mapping, Sequence
from typing import Any

import numpy as np
from jax.experimental import mesh_utils
from jax.sharding import Mesh


def platform_of(device: Any) -> str:
    """As in `lowering_platforms`: JAX calls both NVIDIA's and AMD's devices "gpu"."""
    if device.platform != "gpu":
        return str(device.platform)
    return "rocm" if "AMD" in device.device_kind else "cuda"


def compiles_only(device: Any) -> bool:
    """Whether this is a device of `jax.experimental.topologies`, on which nothing runs."""
    return not device.client.local_devices()


def slice_of(device: Any) -> int:
    """A TPU slice, an NVLink domain, or a CPU's process. A lone slice has no index."""
    return int(
        device.process_index if device.platform == "cpu" else getattr(device, "slice_index", 0)
    )


def by_slice(devices: Sequence[Any]) -> list[list[Any]]:
    slices: dict[int, list[Any]] = {}
    for device in sorted(devices, key=lambda device: (slice_of(device), device.id)):
        slices.setdefault(slice_of(device), []).append(device)
    return list(slices.values())


def arrange(devices: Sequence[Any], sizes: Mapping[str, int]) -> Mesh:
    """The first axes cross the slices, and within a TPU slice each axis follows the torus."""
    slices, shape = by_slice(devices), tuple(sizes.values())
    if devices[0].platform != "tpu" or len(set(map(len, slices))) > 1:
        ordered = [device for members in slices for device in members]
        return Mesh(np.reshape(ordered, shape), tuple(sizes))
    across: list[int] = []
    for size in shape:
        across.append(math.gcd(size, len(slices) // math.prod(across)))
    within = [size // count for size, count in zip(shape, across, strict=True)]
    if len(slices) == 1:
        grid = mesh_utils.create_device_mesh(within, devices, allow_split_physical_axes=True)
    else:
        grid = mesh_utils.create_hybrid_device_mesh(
            within, across, devices, allow_split_physical_axes=True
        )
    return Mesh(grid, tuple(sizes))
