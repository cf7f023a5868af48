"""The published figures of each chip, and the names by which people and JAX know it."""

from __future__ import annotations

import math
import os
import re
from typing import Any, NamedTuple

from autopar.cost.attained import ATTAINED, GPU_TILE
from autopar.errors import AutoparError

# JAX takes this share of a GPU's memory, unless one of these variables says otherwise.
GPU_SHARE = 0.75
_SHARE_VARIABLES = ("XLA_CLIENT_MEM_FRACTION", "XLA_PYTHON_CLIENT_MEM_FRACTION")
_PINNED_VARIABLE = "XLA_PJRT_GPU_HOST_MEMORY_LIMIT_GB"  # in GiB, for each GPU
_PCIE_4, _PCIE_5 = 32, 64  # GB/s one way, over 16 lanes
_MIG_PARTS = 7  # a GPU is cut into up to so many instances


class Chip(NamedTuple):
    """One device of JAX's, in the units of a data sheet. Links and the network count one way."""

    kind: str  # as JAX reports it
    platform: str
    tflops: float  # dense bfloat16
    memory_gb: float  # of a TPU, what its compiler allows; of a GPU, all that its driver reports
    memory_tbs: float
    link_gbs: float
    network_gbs: float  # depends on the cluster: this is its maker's reference design
    island: int
    source: str


_SHEET = "NVIDIA's data sheet"
_XLA = f"{_SHEET}; XLA's description of it"
_RELAYED = "published summaries of NVIDIA's figures"
_RELAYED_XLA = f"{_RELAYED}; XLA's description of it"
_CLOUD = "Google Cloud's TPU pages; the TPU compiler"

CHIPS = {
    "a100": Chip("NVIDIA A100-SXM4-80GB", "cuda", 312, 85.1, 2.0, 300, 25, 8, _XLA),
    "a100-40gb": Chip("NVIDIA A100-SXM4-40GB", "cuda", 312, 42.3, 1.55, 300, 25, 8, _XLA),
    "a100-pcie": Chip("NVIDIA A100 80GB PCIe", "cuda", 312, 85.1, 1.94, _PCIE_4, 12.5, 8, _SHEET),
    "a100-pcie-40gb": Chip(
        "NVIDIA A100-PCIE-40GB", "cuda", 312, 42.3, 1.55, _PCIE_4, 12.5, 8, _SHEET
    ),
    "a800": Chip("NVIDIA A800-SXM4-80GB", "cuda", 312, 85.1, 2.0, 200, 25, 8, _RELAYED),
    "a800-pcie": Chip("NVIDIA A800 80GB PCIe", "cuda", 312, 85.1, 1.94, _PCIE_4, 12.5, 8, _RELAYED),
    "l40s": Chip("NVIDIA L40S", "cuda", 362, 47, 0.864, _PCIE_4, 12.5, 8, _SHEET),
    "h100": Chip("NVIDIA H100 80GB HBM3", "cuda", 990, 84.94, 3.35, 450, 50, 8, _XLA),
    "h100-pcie": Chip("NVIDIA H100 PCIe", "cuda", 756, 84.94, 2.0, _PCIE_5, 25, 8, _XLA),
    "h100-nvl": Chip("NVIDIA H100 NVL", "cuda", 835, 94, 3.9, _PCIE_5, 25, 8, _SHEET),
    "h800": Chip("NVIDIA H800", "cuda", 990, 84.94, 3.35, 200, 50, 8, _SHEET),
    "h800-pcie": Chip("NVIDIA H800 PCIe", "cuda", 756, 84.94, 2.0, _PCIE_5, 25, 8, _SHEET),
    "h20": Chip("NVIDIA H20", "cuda", 148, 102, 4.0, 450, 25, 8, _RELAYED),
    "h200": Chip("NVIDIA H200", "cuda", 990, 151.4, 4.8, 450, 50, 8, _XLA),
    "h200-nvl": Chip("NVIDIA H200 NVL", "cuda", 835, 151.4, 4.8, _PCIE_5, 25, 8, _SHEET),
    "gh200": Chip("NVIDIA GH200 480GB", "cuda", 990, 102, 4.0, 450, 25, 4, _SHEET),
    "b200": Chip("NVIDIA B200", "cuda", 2250, 191.5, 7.67, 900, 50, 8, _XLA),
    "gb200": Chip("NVIDIA GB200", "cuda", 2500, 197.9, 7.93, 900, 50, 72, _XLA),
    "b300": Chip("NVIDIA B300 SXM6 AC", "cuda", 2250, 287.4, 7.67, 900, 100, 8, _RELAYED_XLA),
    "gb300": Chip("NVIDIA GB300", "cuda", 2500, 297.0, 7.93, 900, 100, 72, _RELAYED_XLA),
    "mi300x": Chip("AMD Instinct MI300X", "rocm", 1307, 192, 5.3, 448, 50, 8, "AMD's data sheet"),
    # A link is one dimension of the torus, both ways round. Four chips share a NIC.
    "v4": Chip("TPU v4", "tpu", 275, 33.01, 1.2, 90, 6.25, 4096, _CLOUD),
    "v5e": Chip("TPU v5 lite", "tpu", 197, 16.909, 0.81, 90, 6.25, 256, _CLOUD),
    "v5p": Chip("TPU v5", "tpu", 459, 102.78, 2.8, 180, 6.25, 8960, _CLOUD),
    "v6e": Chip("TPU v6 lite", "tpu", 920, 33.545, 1.6, 180, 6.25, 256, _CLOUD),
    # To JAX each half of this chip is a device, and the halves share the chip's links.
    "tpu7x": Chip("TPU7x", "tpu", 1153, 101.72, 3.7, 90, 6.25, 18432, _CLOUD),
    # Fake devices share a few cores. They stand in for others, so their memory has no limit.
    "cpu": Chip("cpu", "cpu", 0.01, math.inf, 0.001, 0.5, 0.1, 2**20, "a rough guess"),
}


class Gpu(NamedTuple):
    """An NVIDIA GPU's processor, as in XLA's own xla/backends/gpu/target_config/specs."""

    capability: tuple[int, int]
    cores: int  # SMs
    threads_per_core: int
    fpus_per_core: int
    shared_kib: int
    l2_mib: float
    ghz: float


_A100 = Gpu((8, 0), 108, 2048, 64, 164, 40, 1.41)
_H100 = Gpu((9, 0), 132, 2048, 128, 228, 50, 1.98)
GPUS = {
    **dict.fromkeys(("a100", "a100-40gb", "a100-pcie", "a100-pcie-40gb"), _A100),
    **dict.fromkeys(("a800", "a800-pcie"), _A100),
    "l40s": Gpu((8, 9), 142, 1536, 128, 100, 96, 2.52),
    **dict.fromkeys(("h100", "h100-nvl", "h800", "h200", "h200-nvl", "gh200"), _H100),
    **dict.fromkeys(("h100-pcie", "h800-pcie"), _H100._replace(cores=114, ghz=1.755)),
    "h20": _H100._replace(cores=78, l2_mib=60),
    "b200": Gpu((10, 0), 148, 2048, 128, 228, 126.5, 1.965),
    "gb200": Gpu((10, 0), 152, 2048, 128, 228, 129.25, 2.062),
    "b300": Gpu((10, 3), 148, 2048, 128, 228, 126.5, 2.032),
    "gb300": Gpu((10, 3), 152, 2048, 128, 228, 129.25, 2.07),
}
# Seconds for one hop, over a link and over the network. No maker states these: they are orders of
# magnitude, which `autopar calibrate` replaces with measurements.
_LATENCIES = {"cuda": (2e-6, 8e-6), "rocm": (2e-6, 8e-6), "tpu": (1e-6, 1e-5), "cpu": (2e-5, 5e-4)}
_SYNONYMS = {"v5": "v5p", "v5litepod": "v5e", "7x": "tpu7x", "v7x": "tpu7x", "40g": "40gb"}


def chip_named(name: str) -> str:
    """The most particular chip whose words are all in the name: `H100 PCIe` is not an `h100`."""
    plain = re.sub(r"[-_ ]lite\b", "e", name.lower().partition("mig")[0])
    words = {word.removeprefix("tpu") for word in re.split(r"[-_, ]", plain)}
    words = {_SYNONYMS.get(word, word) for word in words}
    fitting = [chip for chip in CHIPS if words.issuperset(chip.split("-"))]
    if not fitting:
        raise AutoparError(
            f"Unknown hardware {name!r}. Use one of {', '.join(CHIPS)}, a file from "
            "`autopar calibrate`, or an ap.Hardware."
        )
    return max(fitting, key=len)


def preset_fields(name: str) -> dict[str, Any]:
    """The fields of the Hardware with this name."""
    key = chip_named(name)
    chip, attained = CHIPS[key], ATTAINED.get(key.partition("-")[0], {})
    if key in GPUS:
        attained = attained | {"matmul_wave": GPUS[key].cores * GPU_TILE}
    if instance := re.search(r"mig[-_ ](?:\dc\.)?(\d)g\.(\d+)gb", name.lower()):
        key += f"-mig-{instance[1]}g.{instance[2]}gb"
        chip = _instance_of(chip, int(instance[1]), int(instance[2]))
    elif "mig" in name.lower():
        raise AutoparError(f"{name!r} is part of a GPU. Say which, as in 'h100-mig-3g.40gb'.")
    link_latency, network_latency = _LATENCIES[chip.platform]
    share = gpu_share() if (is_gpu := chip.platform in ("cuda", "rocm")) else 1
    if is_gpu and (pinned := os.environ.get(_PINNED_VARIABLE)):
        if not pinned.strip().isdecimal():
            raise AutoparError(f"{_PINNED_VARIABLE} must be a whole number, not {pinned!r}.")
        attained = attained | {"host_memory_bytes": int(pinned) * 2**30}
    return {
        "name": key,
        "platform": chip.platform,
        "flops": chip.tflops * 1e12,
        "memory_bytes": chip.memory_gb * 1e9 * share,
        "memory_bandwidth": chip.memory_tbs * 1e12,
        "link_bandwidth": chip.link_gbs * 1e9,
        "link_latency": link_latency,
        "network_bandwidth": chip.network_gbs * 1e9,
        "network_latency": network_latency,
        "island_size": chip.island,
        **attained,
    }


def _instance_of(chip: Chip, parts: int, memory_gb: int) -> Chip:
    """A MIG instance has its share of the cores and of the memory, and no NVLink."""
    return chip._replace(
        tflops=chip.tflops * parts / _MIG_PARTS,
        memory_gb=memory_gb,
        memory_tbs=chip.memory_tbs * min(memory_gb / chip.memory_gb, 1),
        link_gbs=_PCIE_4 * parts / _MIG_PARTS,
    )


def gpu_share() -> float:
    for variable in _SHARE_VARIABLES:
        if text := os.environ.get(variable):
            if not re.fullmatch(r"\d*\.?\d+", text.strip()) or not float(text):
                raise AutoparError(f"{variable} must be a share, such as 0.9, not {text!r}.")
            return min(float(text), 1.0)
    return GPU_SHARE


def as_markdown() -> str:
    """The manual's table of presets."""
    head = "`hardware=`", "bf16 TFLOP/s", "Matmul", "Attention", "Usable GB", "Memory TB/s"
    rows: list[tuple[str, ...]] = [(*head, "Link GB/s", "Network GB/s", "Island", "Source")]
    rows.append(("---",) * len(rows[0]))
    for name, chip in CHIPS.items():
        if attained := ATTAINED.get(name.partition("-")[0]):
            shares = (f"{attained[f'{kind}_share']:.0%}" for kind in ("matmul", "attention"))
            usable = f"{chip.memory_gb * (1 if chip.platform == 'tpu' else GPU_SHARE):.1f}"
            rates = (f"{rate:g}" for rate in (chip.memory_tbs, chip.link_gbs, chip.network_gbs))
            figures = (f"{chip.tflops:,}", *shares, usable, *rates, f"{chip.island:,}")
            rows.append((f"`{name}`", *figures, chip.source))
    return "\n".join(f"| {' | '.join(row)} |" for row in rows)
