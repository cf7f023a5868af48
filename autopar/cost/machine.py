"""Hardware arranged as a mesh, and so how long work and collectives take."""

from __future__ import annotations

import functools
import math

import numpy as np
from jax.sharding import Mesh

from autopar.cost.hardware import Hardware
from autopar.exchange.transfer import Transfer
from autopar.layouts.devices import by_slice, platform_of
from autopar.layouts.mesh import AnyMesh, Axes, MeshShape


class Machine:
    def __init__(self, hardware: Hardware, mesh: AnyMesh) -> None:
        self.hardware, self.mesh = hardware, MeshShape.of(mesh)
        self._islands = _islands(hardware, mesh).reshape(tuple(self.mesh.values()))
        self._rates = functools.cache(self._rates_of)

    def compute_seconds(self, flops: float, touched_bytes: float) -> float:
        """The roofline: bound by arithmetic or by memory, whichever takes longer."""
        return max(flops / self.hardware.flops, touched_bytes / self.hardware.memory_bandwidth)

    def rates(self, sent: Transfer) -> tuple[float, float]:
        """Seconds for each byte sent, and seconds of latency."""
        return self._rates(sent.kind, sent.axes)

    @functools.cached_property
    def bucket_bytes(self) -> int:
        """Up to this size, copying a block into a bucket takes less than a collective's latency."""
        if self.hardware.compiler.combines_collectives:
            return 0
        _, latency = self._rates("all-gather", self.mesh.axes)
        return int(min(latency * self.hardware.memory_bandwidth, 2**30))

    def _rates_of(self, kind: str, axes: Axes) -> tuple[float, float]:
        hardware, devices = self.hardware, self.mesh.ways(axes)
        group = self._islands[tuple(slice(None) if axis in axes else 0 for axis in self.mesh)]
        islands = len(np.unique(group))
        if kind == "collective-permute":
            crossing, hops = float(islands > 1), (float(islands == 1), float(islands > 1))
        else:
            # A gather or a reduction crosses once for each island; an all-to-all, for each device.
            near = devices / islands
            crossing = (islands - 1) * (near if kind == "all-to-all" else 1) / max(devices - 1, 1)
            passes = 2 if kind == "all-reduce" else 1
            hops = (passes * math.log2(near), passes * math.log2(islands))
        per_byte = max(1 / hardware.link_bandwidth, crossing / hardware.network_bandwidth)
        return per_byte, hops[0] * hardware.link_latency + hops[1] * hardware.network_latency


def _islands(hardware: Hardware, mesh: AnyMesh) -> np.ndarray:
    """Each device's island. Stand-ins for the hardware fill them in row-major order."""
    if not isinstance(mesh, Mesh) or platform_of(mesh.devices.flat[0]) != hardware.platform:
        return np.arange(mesh.size) // hardware.island_size
    # Compile-only GPUs all claim one slice, so a slice too is cut into islands.
    island = {
        device: number * mesh.size + position // hardware.island_size
        for number, members in enumerate(by_slice(list(mesh.devices.flat)))
        for position, device in enumerate(members)
    }
    return np.array([island[device] for device in mesh.devices.flat])
