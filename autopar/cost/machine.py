"""Hardware arranged as a mesh, and so how long work and collectives take."""

from __future__ import annotations

import copy
import functools
import math
import os
import re
from collections.abc import Mapping, Sequence
from typing import Any

import numpy as np
from jax.sharding import Mesh

from autopar.cost import torus
from autopar.cost.hardware import Hardware
from autopar.exchange.transfer import Transfer
from autopar.layouts.devices import by_slice, platform_of
from autopar.layouts.mesh import AnyMesh, Axes, MeshShape
from autopar.schedule.passes import Target


class Machine:
    def __init__(
        self, hardware: Hardware, mesh: AnyMesh, compiler_options: Mapping[str, Any] | None = None
    ) -> None:
        self.hardware, self.mesh, self.compiler = hardware, MeshShape.of(mesh), hardware.compiler
        no_triton = _turns_off("xla_gpu_enable_triton_gemm", compiler_options or {})
        if no_triton and hardware.platform in ("cuda", "rocm"):
            self.compiler = self.compiler._replace(calls_blas=True)
        self.islands = _islands(hardware, mesh).reshape(tuple(self.mesh.values()))
        self._rates = functools.cache(self._rates_of)

    def on(self, mesh: MeshShape) -> Machine:
        """The same devices, by the axes of a mesh that is cut from this one."""
        if mesh == self.mesh:
            return self
        finer = copy.copy(self)
        finer.mesh, finer.islands = mesh, self.islands.reshape(tuple(mesh.values()))
        finer._rates = functools.cache(finer._rates_of)
        return finer

    def compute_seconds(self, flops: float, touched_bytes: float) -> float:
        """The roofline. `flops` are those that the peak rate would do in the same time."""
        hardware = self.hardware
        streaming = touched_bytes / (hardware.memory_bandwidth * hardware.memory_share)
        return max(flops / hardware.flops, streaming)

    def host_seconds(self, copied_bytes: float) -> float:
        """To or from the host. Where no such link is known, that is a copy within the memory."""
        return copied_bytes / (self.hardware.host_bandwidth or self.hardware.memory_bandwidth)

    def rates(self, sent: Transfer) -> tuple[float, float]:
        """Seconds for each byte sent, and seconds of latency."""
        return self._rates(sent.kind, sent.axes, sent.mirrored)

    def overlap(self, kind: str) -> float:
        """The share of such a collective's time that compute beside it can hide."""
        return self.hardware.scatter_overlap if kind == "reduce-scatter" else self.hardware.overlap

    @functools.cached_property
    def target(self) -> Target:
        return Target(self._bucket_bytes(), self.hardware.overlap > 0)

    def _bucket_bytes(self) -> int:
        """Up to this size, copying a block into a bucket takes less than a collective's latency."""
        if self.hardware.compiler.combines_collectives:
            return 0
        _, latency = self._rates("all-gather", self.mesh.axes)
        return int(min(latency * self.hardware.memory_bandwidth, 2**30))

    def _rates_of(self, kind: str, axes: Axes, mirrored: bool = False) -> tuple[float, float]:
        hardware, devices = self.hardware, self.mesh.ways(axes)
        group = self.islands[tuple(slice(None) if axis in axes else 0 for axis in self.mesh)]
        islands = len(np.unique(group))
        if kind == "collective-permute":
            crossing, hops = float(islands > 1), (float(islands == 1), float(islands > 1))
        else:
            # A gather or a reduction crosses once for each island; an all-to-all, for each device.
            near = devices / islands
            crossing = (islands - 1) * (near if kind == "all-to-all" else 1) / max(devices - 1, 1)
            passes = 2 if kind == "all-reduce" else 1
            hops = (passes * math.log2(near), passes * math.log2(islands))
        links, near_hops = 1.0, hops[0]
        if hardware.torus_dimensions and (spans := self._spans(axes)):
            links, near_hops = _on_torus(kind, spans, mirrored)
        per_byte = max(
            1 / (hardware.link_bandwidth * hardware.link_share * links),
            crossing / (hardware.network_bandwidth * hardware.network_share),
        )
        return per_byte, near_hops * hardware.link_latency + hops[1] * hardware.network_latency

    def _spans(self, axes: Axes) -> list[torus.Side]:
        """Within the first island."""
        inside = np.argwhere(self.islands == self.islands.flat[0])
        sizes = tuple(len(np.unique(places)) for places in inside.T)
        along, size_of = (
            tuple(axis in axes for axis in self.mesh),
            dict(zip(self.mesh, sizes, strict=True)),
        )
        laid = tuple(
            math.prod(map(size_of.__getitem__, self.mesh.parts((a,)))) for a in self.mesh.whole
        )
        hardware = self.hardware
        return torus.spans(laid, sizes, along, hardware.torus_dimensions, hardware.torus_ring)


def _turns_off(flag: str, options: Mapping[str, Any]) -> bool:
    """Whether these compiler options do, or else the environment."""
    given = re.findall(rf"--{flag}=(\w+)", os.environ.get("XLA_FLAGS", ""))
    return str(options.get(flag, given[-1] if given else None)).lower() in ("false", "0")


def _on_torus(kind: str, spans: Sequence[torus.Side], mirrored: bool) -> tuple[float, float]:
    """A collective's bandwidth, as a multiple of one whole ring's, and its hops."""
    if kind == "collective-permute" and not mirrored:  # one way, over one link
        stride = min(span.stride for span in spans)
        return 1 / (2 * stride), stride
    hops = sum((span.devices - 1) * span.stride / span.directions for span in spans)
    if mirrored:  # all that half of a line sends crosses its middle
        load = max(span.stride * max(span.devices / (2 * span.directions), 1) for span in spans)
        return 1 / (2 * load), hops
    if kind == "all-to-all":
        # A quarter of what the devices of a line hold crosses its middle in each direction.
        devices = math.prod(span.devices for span in spans)
        load = max(span.devices * span.stride / (4 * span.directions) for span in spans)
        return (devices - 1) / devices / (2 * load), hops
    links = sum(span.directions / span.stride for span in spans)
    return links / 2, hops * (2 if kind == "all-reduce" else 1)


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
