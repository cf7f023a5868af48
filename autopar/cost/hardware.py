"""What one device and its links can do, and the file that says so."""

from __future__ import annotations

import dataclasses
import json
import math
import os
import warnings
from dataclasses import dataclass
from pathlib import Path
from typing import Any

from jax.sharding import Mesh

from autopar.cost.attained import TYPICAL
from autopar.cost.compilers import COMPILERS, Compiler
from autopar.cost.host import host_memory_bytes
from autopar.cost.migrations import upgraded_hardware
from autopar.cost.presets import preset_fields
from autopar.errors import AutoparError, AutoparWarning
from autopar.layouts.devices import compiles_only, platform_of
from autopar.layouts.mesh import AnyMesh

_FORMAT, _VERSION = "autopar hardware", 3
_LARGEST_FILE = 2**20  # bytes
# Wide enough for any machine, and narrow enough that no cost overflows or vanishes.
_RATE, _LATENCY, _SHARE, _SPEED = (1, 1e30), (0, 3600), (1e-6, 1), (1e-6, 1e6)
_RANGES = {
    "flops": _RATE,
    "memory_bytes": (1, math.inf),
    "memory_bandwidth": _RATE,
    "link_bandwidth": _RATE,
    "link_latency": _LATENCY,
    "network_bandwidth": _RATE,
    "network_latency": _LATENCY,
    "island_size": (1, 2**40),
    "matmul_share": _SHARE,
    "attention_share": _SHARE,
    "memory_share": _SHARE,
    "link_share": _SHARE,
    "network_share": _SHARE,
    "overlap": (0, 1),
    "scatter_overlap": (0, 1),
    "matmul_tile": (1, 2**16),
    "matmul_wave": (0, 2**40),
    "matmul_latency": _LATENCY,
    "float32_speed": _SPEED,
    "highest_speed": _SPEED,
    "fp8_speed": _SPEED,
    "int8_speed": _SPEED,
    "torus_dimensions": (0, 3),
    "torus_ring": (1, 2**40),
    "host_bandwidth": (0, 1e30),
    "host_memory_bytes": (0, math.inf),
}
_COUNTS = ("island_size", "matmul_tile", "matmul_wave", "torus_dimensions", "torus_ring")
_SHARED_MEMORY_STEP, _HOST_MEMORY_STEP = 2**28, 2**32  # bytes
_HOST_SHARE = 1 / 2  # of a host's memory. The rest is for data and checkpoints
_MOST_ON_A_HOST = 8  # devices
_TYPICAL: Any = ...  # stands for the platform's value until the Hardware is made


@dataclass(frozen=True)
class Hardware:
    """One device. Rates are per second and one way, and latencies are seconds for one hop.

    `memory_bytes` is what JAX can allocate there. An island is a group of devices on the fast
    links: a GPU host, or a TPU slice. Between islands, data crosses the network.

    The fields after `island_size` say how far real work falls short of those rates. One that is
    left out gets the platform's typical value: an H100's on a GPU, and a v5e's on a TPU.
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
    matmul_share: float = _TYPICAL  # of `flops`, for a large bfloat16 matmul
    attention_share: float = _TYPICAL  # of `flops`, for an attention kernel
    memory_share: float = _TYPICAL  # of `memory_bandwidth`
    link_share: float = _TYPICAL  # of `link_bandwidth`, for a large collective
    network_share: float = _TYPICAL  # of `network_bandwidth`
    overlap: float = _TYPICAL  # the share of a collective's time that compute beside it can hide
    scatter_overlap: float = _TYPICAL  # the same, of a reduce-scatter
    matmul_tile: int = _TYPICAL  # each side of a matmul is padded to a multiple of this
    matmul_wave: int = _TYPICAL  # results that the cores work on at once, needed or not
    matmul_latency: float = _TYPICAL  # to fill and drain the cores, which small matmuls feel
    float32_speed: float = _TYPICAL  # of matmuls at the default precision, against bfloat16
    highest_speed: float = _TYPICAL  # of float32 at the highest precision, and of wider types
    fp8_speed: float = _TYPICAL
    int8_speed: float = _TYPICAL
    # On a torus, `link_bandwidth` is that of one dimension, both ways round.
    torus_dimensions: int = _TYPICAL  # or else an island is a switch
    torus_ring: int = _TYPICAL  # a side of the torus wraps round if it is a multiple of this
    host_bandwidth: float = _TYPICAL  # attained, between the device and its host; 0 for no link
    host_memory_bytes: float = _TYPICAL  # that one device may offload to

    def __post_init__(self) -> None:
        if not isinstance(self.name, str) or self.platform not in ("cpu", "cuda", "rocm", "tpu"):
            raise AutoparError(
                "A Hardware needs a name, and a platform of cpu, cuda, rocm or tpu, not "
                f"{self.name!r} and {self.platform!r}."
            )
        for name, typical in TYPICAL[self.platform].items():
            if getattr(self, name) is _TYPICAL:
                object.__setattr__(self, name, typical)
        for name, (least, most) in _RANGES.items():
            value = getattr(self, name)
            # A rate without a limit is a fair question to ask in code. A file says it by null.
            unlimited = value == math.inf and (least, most) == _RATE
            if (
                isinstance(value, bool)
                or not isinstance(value, int | float)
                or not (unlimited or least <= value <= most)
            ):
                raise AutoparError(
                    f"Hardware.{name} must be a positive number, from {least:g} to {most:g}, "
                    f"not {value!r}."
                )
        for name in _COUNTS:
            if (value := getattr(self, name)) % 1:
                raise AutoparError(f"Hardware.{name} counts whole things, so not {value}.")
            object.__setattr__(self, name, int(value))

    @property
    def compiler(self) -> Compiler:
        """What the cost models know of this platform's XLA."""
        return COMPILERS[self.platform]

    @classmethod
    def preset(cls, name: str) -> Hardware:
        """By a name such as "h100" or "v5p", or by the kind that JAX reports for a device."""
        return cls(**preset_fields(name))

    @classmethod
    def detect(cls, mesh: AnyMesh) -> Hardware:
        """An AbstractMesh that names no device is costed as H100s with no limit on memory."""
        if not isinstance(mesh, Mesh):
            if mesh.abstract_device is not None:
                return cls.preset(mesh.abstract_device.device_kind)
            return dataclasses.replace(cls.preset("h100"), memory_bytes=math.inf)
        device = mesh.devices.flat[0]
        try:
            known = cls.preset(device.device_kind)
        except AutoparError:
            name = {"tpu": "v5e", "rocm": "mi300x"}.get(platform_of(device), "a100")
            warnings.warn(
                f"No figures are known for {device.device_kind!r}, so it is costed as {name}. "
                "Run `autopar calibrate` and pass the file as hardware=.",
                AutoparWarning,
                stacklevel=2,
            )
            known = dataclasses.replace(cls.preset(name), memory_bytes=math.inf)
        return _with_live_memory(known, mesh)

    @classmethod
    def load(cls, path: str | os.PathLike[str]) -> Hardware:
        try:
            if Path(path).stat().st_size > _LARGEST_FILE:
                raise ValueError("it is larger than 1 MiB")
            fields = json.loads(Path(path).read_bytes())
            if fields.pop("format", None) != _FORMAT:
                raise ValueError("it is not a hardware file")
            if (version := fields.pop("version", None)) not in range(1, _VERSION + 1):
                raise ValueError(f"it has format version {version!r}, and the newest is {_VERSION}")
            return cls.from_json(upgraded_hardware(fields, version))
        except (
            AutoparError,
            OSError,
            ValueError,
            TypeError,
            AttributeError,
            RecursionError,
        ) as error:
            raise AutoparError(
                f"Cannot read {path}: {str(error).rstrip('.')}. "
                "`autopar calibrate --out FILE` writes such a file."
            ) from error

    def save(self, path: str | os.PathLike[str]) -> None:
        fields = {"format": _FORMAT, "version": _VERSION, **self.to_json()}
        Path(path).write_text(json.dumps(fields, indent=2) + "\n")

    def to_json(self) -> dict[str, object]:
        return {k: None if v == math.inf else v for k, v in dataclasses.asdict(self).items()}

    @classmethod
    def from_json(cls, fields: dict[str, Any]) -> Hardware:
        if unlimited := [k for k, v in fields.items() if v == math.inf and "memory_bytes" not in k]:
            raise AutoparError(f"Hardware.{unlimited[0]} must be a finite number.")
        if fields.get("flops", 0) is None:
            raise AutoparError("Hardware.flops must be a number.")
        read: dict[str, Any] = {k: math.inf if v is None else v for k, v in fields.items()}
        return cls(**read)


def _with_live_memory(hardware: Hardware, mesh: AnyMesh) -> Hardware:
    """With the limit of the mesh's own devices, if they are of this platform and state one."""
    if not isinstance(mesh, Mesh) or platform_of(mesh.devices.flat[0]) != hardware.platform:
        return hardware
    live = (device for device in mesh.local_devices if not compiles_only(device))
    limits = [limit for d in live if (limit := (d.memory_stats() or {}).get("bytes_limit"))]
    if not limits or hardware.platform == "cpu":
        return hardware
    # Hosts differ by a few MiB, and each must arrive at the same plan.
    step = _SHARED_MEMORY_STEP if mesh.is_multi_process else 1
    # Other processes may have the host's other devices.
    others = min(hardware.island_size, _MOST_ON_A_HOST) if mesh.is_multi_process else 0
    on_host = _HOST_SHARE * host_memory_bytes() / max(len(limits), others)
    on_host = min(on_host // _HOST_MEMORY_STEP * _HOST_MEMORY_STEP, hardware.host_memory_bytes)
    return dataclasses.replace(
        hardware, memory_bytes=min(limits) // step * step, host_memory_bytes=on_host
    )


def named_hardware(given: Hardware | str | os.PathLike[str]) -> Hardware:
    if isinstance(given, Hardware):
        return given
    if not isinstance(given, str | os.PathLike):
        raise AutoparError(f"hardware must be a name, a file or an ap.Hardware, not {given!r}.")
    return Hardware.preset(str(given)) if _is_preset(given) else Hardware.load(given)


def resolve_hardware(given: Hardware | str | os.PathLike[str] | None, mesh: AnyMesh) -> Hardware:
    """A preset yields to live devices on memory. A file or a Hardware is taken as it is."""
    if given is None:
        return Hardware.detect(mesh)
    hardware = named_hardware(given)
    return _with_live_memory(hardware, mesh) if _is_preset(given) else hardware


def _is_preset(given: object) -> bool:
    return isinstance(given, str) and not given.endswith(".json")
