"""What a device and its links can do, and so how long work and collectives take."""

from __future__ import annotations

import dataclasses
import functools
import json
import math
import os
import warnings
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import numpy as np
from jax.sharding import Mesh

from autopar.errors import AutoparError, AutoparWarning
from autopar.exchange.transfer import Transfer
from autopar.layouts.mesh import AnyMesh, Axes, MeshShape
from autopar.sizes import GIB

_FORMAT, _VERSION = "autopar hardware", 1


@dataclass(frozen=True)
class Hardware:
    """One device. Rates are per second and one way, and latencies are seconds for one hop.

    An island is a group of devices on the fast links: a GPU host, or a TPU slice. Between islands,
    data crosses the network.
    """

    name: str
    platform: str
    flops: float
    memory_bytes: float
    memory_bandwidth: float
    link_bandwidth: float
    link_latency: float
    network_bandwidth: float
    network_latency: float
    island_size: int

    def __post_init__(self) -> None:
        if not isinstance(self.name, str) or self.platform not in ("cpu", "cuda", "rocm", "tpu"):
            raise AutoparError(
                "A Hardware needs a name, and a platform of cpu, cuda, rocm or tpu, not "
                f"{self.name!r} and {self.platform!r}."
            )
        for field in dataclasses.fields(self)[2:]:
            value = getattr(self, field.name)
            may_be_zero = field.name.endswith("latency")
            if not isinstance(value, int | float) or not (
                value > 0 or (may_be_zero and value == 0)
            ):
                raise AutoparError(
                    f"Hardware.{field.name} must be a positive number, not {value!r}."
                )

    @classmethod
    def preset(cls, name: str) -> Hardware:
        """By a name such as "h100" or "v5p", or by the kind that JAX reports for a device."""
        words = name.lower().replace("-", " ").replace("_", " ")
        for spelling, preset in _SPELLINGS.items():
            if any(
                word.removeprefix("tpu") == spelling for word in words.replace(" lite", "e").split()
            ):
                return _PRESETS[preset]
        raise AutoparError(
            f"Unknown hardware {name!r}. Use one of {', '.join(_PRESETS)}, a file from "
            "`autopar calibrate`, or an ap.Hardware."
        )

    @classmethod
    def detect(cls, mesh: AnyMesh) -> Hardware:
        """An AbstractMesh that names no device is costed as H100s with no limit on memory."""
        if not isinstance(mesh, Mesh):
            if mesh.abstract_device is not None:
                return cls.preset(mesh.abstract_device.device_kind)
            return dataclasses.replace(_PRESETS["h100"], memory_bytes=math.inf)
        device = mesh.local_devices[0] if mesh.local_devices else mesh.devices.flat[0]
        try:
            return cls.preset(device.device_kind)
        except AutoparError:
            stand_in = _PRESETS["v5e" if device.platform == "tpu" else "a100"]
            warnings.warn(
                f"No figures are known for {device.device_kind!r}, so it is costed as "
                f"{stand_in.name}. Run `autopar calibrate` and pass the file as hardware=.",
                AutoparWarning,
                stacklevel=2,
            )
            memory = (device.memory_stats() or {}).get("bytes_limit", math.inf)
            return dataclasses.replace(stand_in, memory_bytes=memory)

    @classmethod
    def load(cls, path: str | os.PathLike[str]) -> Hardware:
        try:
            fields = json.loads(Path(path).read_bytes())
            if fields.pop("format", None) != _FORMAT:
                raise ValueError("it is not a hardware file")
            if (version := fields.pop("version", None)) != _VERSION:
                raise ValueError(f"it has format version {version}, and {_VERSION} is supported")
            return cls.from_json(fields)
        except (OSError, ValueError, TypeError, AttributeError) as error:
            raise AutoparError(
                f"Cannot read {path}: {error}. `autopar calibrate --out FILE` writes such a file."
            ) from error

    def save(self, path: str | os.PathLike[str]) -> None:
        fields = {"format": _FORMAT, "version": _VERSION, **self.to_json()}
        Path(path).write_text(json.dumps(fields, indent=2) + "\n")

    def to_json(self) -> dict[str, object]:
        return {k: None if v == math.inf else v for k, v in dataclasses.asdict(self).items()}

    @classmethod
    def from_json(cls, fields: dict[str, Any]) -> Hardware:
        if fields.get("memory_bytes", 0) is None:
            fields = {**fields, "memory_bytes": math.inf}
        return cls(**fields)


def _gpu(name: str, tflops: float, gb: float, hbm: float, link: float, network: float) -> Hardware:
    return Hardware(
        name, "cuda", tflops * 1e12, gb * 1e9, hbm * 1e12, link * 1e9, 2e-6, network * 1e9, 8e-6, 8
    )


def _tpu(name: str, tflops: float, gib: int, hbm: float, link: float, pod: int) -> Hardware:
    """A mesh axis gets one torus dimension, both ways round. Four chips share a host's network."""
    return Hardware(
        name, "tpu", tflops * 1e12, gib * GIB, hbm * 1e12, 2e9 * link, 1e-6, 25e9 / 4, 1e-5, pod
    )


_PRESETS = {
    preset.name: preset
    for preset in (
        _gpu("a100", 312, 80, 2.0, 300, 25),
        _gpu("h100", 990, 80, 3.35, 450, 50),
        _gpu("h200", 990, 141, 4.8, 450, 50),
        _gpu("b200", 2250, 192, 8.0, 900, 50),
        _tpu("v4", 275, 32, 1.2, 45, 4096),
        _tpu("v5e", 197, 16, 0.81, 45, 256),
        _tpu("v5p", 459, 96, 2.8, 90, 8960),
        _tpu("v6e", 920, 32, 1.6, 90, 256),
        # Fake devices share a few cores. They stand in for others, so their memory has no limit.
        Hardware("cpu", "cpu", 1e10, math.inf, 1e9, 5e8, 2e-5, 1e8, 5e-4, 2**20),
    )
}
_SPELLINGS = {name: name for name in _PRESETS} | {"v5": "v5p", "v5litepod": "v5e"}


def resolve_hardware(given: Hardware | str | os.PathLike[str] | None, mesh: AnyMesh) -> Hardware:
    if given is None:
        return Hardware.detect(mesh)
    if isinstance(given, Hardware):
        return given
    if not isinstance(given, str | os.PathLike):
        raise AutoparError(f"hardware must be a name, a file or an ap.Hardware, not {given!r}.")
    if isinstance(given, str) and not given.endswith(".json"):
        return Hardware.preset(given)
    return Hardware.load(given)


class Machine:
    """Hardware arranged as a mesh."""

    def __init__(self, hardware: Hardware, mesh: AnyMesh) -> None:
        self.hardware, self.mesh = hardware, MeshShape.of(mesh)
        islands = np.arange(self.mesh.devices) // hardware.island_size
        if isinstance(mesh, Mesh) and mesh.devices.flat[0].platform == hardware.platform.replace(
            "cuda", "gpu"
        ):
            owner = "process_index" if hardware.platform == "cpu" else "slice_index"
            islands = np.array([getattr(d, owner, d.process_index) for d in mesh.devices.flat])
        self._islands = islands.reshape(tuple(self.mesh.values()))
        self._rates = functools.cache(self._rates_of)

    def compute_seconds(self, flops: float, touched_bytes: float) -> float:
        """The roofline: bound by arithmetic or by memory, whichever takes longer."""
        return max(flops / self.hardware.flops, touched_bytes / self.hardware.memory_bandwidth)

    def rates(self, sent: Transfer) -> tuple[float, float]:
        """Seconds for each byte sent, and seconds of latency."""
        return self._rates(sent.kind, sent.axes)

    def seconds(self, sent: Transfer) -> float:
        per_byte, latency = self.rates(sent)
        return sent.bytes * per_byte + latency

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
