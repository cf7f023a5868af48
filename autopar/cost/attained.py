"""What each generation of chip attains of its data sheet, as fields of its Hardware.

A figure marked "chosen" was set by looking at the published runs that `python -m benchmarks
forecasts` replays. A generation that has no such run takes the figures of the nearest that does.
"""

from __future__ import annotations

GPU_TILE = 128 * 256  # the results that one core of a GPU works on in a large matmul

_SHARES = ("matmul_share", "attention_share", "memory_share", "link_share", "network_share")
_SPEEDS = ("float32_speed", "highest_speed", "fp8_speed", "int8_speed")
# Every rate is attained in every dtype and shape, no collective overlaps compute, and nothing is
# offloaded.
IN_FULL: dict[str, float] = {
    **dict.fromkeys((*_SHARES, *_SPEEDS), 1.0),
    **dict.fromkeys(("overlap", "scatter_overlap", "matmul_latency"), 0.0),
    **dict.fromkeys(("matmul_wave", "torus_dimensions"), 0),
    **dict.fromkeys(("matmul_tile", "torus_ring"), 1),
    **dict.fromkeys(("host_bandwidth", "host_memory_bytes"), 0.0),
}

_GPU: dict[str, float] = IN_FULL | {
    "memory_share": 0.8,  # chosen
    "link_share": 0.8,  # 350 to 360 of an H100's 450 GB/s: github.com/NVIDIA/nccl/issues/1281
    "network_share": 0.9,  # 46 to 48 of a card's 50 GB/s: github.com/NVIDIA/nccl-tests/issues/290
    "overlap": 0.75,  # an estimate: NCCL's kernels hold up to 32 of an H100's 132 cores
    "scatter_overlap": 0.75,
    "matmul_tile": 64,  # the rows of Hopper's matmul instruction
    "matmul_latency": 5e-6,  # an order of magnitude
    "float32_speed": 1 / 2,  # TF32. Speeds are ratios of the data sheet's rates.
    "int8_speed": 2,
    "host_memory_bytes": 64 * 2**30,  # all that XLA pins for one GPU, unless it is told otherwise
}
_AMPERE: dict[str, float] = _GPU | {
    "matmul_share": 0.8,  # an estimate, which the published runs bear out
    "attention_share": 0.5,  # chosen
    "highest_speed": 19.5 / 312,
    "host_bandwidth": 12e9,  # an estimate: two GPUs share 16 lanes of PCIe 4, which have 32 GB/s
}
_HOPPER: dict[str, float] = _GPU | {
    "matmul_share": 0.62,  # chosen: a whole step at full power runs below the sheet's clock
    "attention_share": 0.35,  # chosen
    "highest_speed": 67 / 990,
    "fp8_speed": 2,
    "host_bandwidth": 40e9,  # an estimate: PCIe 5 has 64 GB/s, and all GPUs copy at once
}
_BLACKWELL: dict[str, float] = _HOPPER | {"highest_speed": 75 / 2250}

# Links count in full: the presets' rates are below the sheets' already. Float32 is one bfloat16
# pass by default, and six at the highest precision.
_TPU: dict[str, float] = IN_FULL | {
    "attention_share": 0.5,  # chosen
    "memory_share": 0.9,  # chosen
    "network_share": 0.9,  # as on GPUs
    "overlap": 0.9,  # an estimate: the core starts each transfer, and shares the memory with it
    "scatter_overlap": 0.9,
    "matmul_tile": 128,  # the side of the matrix unit
    "matmul_latency": 1e-6,  # an order of magnitude
    "highest_speed": 1 / 6,
    "host_bandwidth": 12e9,  # an estimate, from the 16 GB/s in "How to Scale Your Model"
    "host_memory_bytes": 24e9,  # half of a v5e's share of its host, which is the least of any TPU's
}
_CUBES: dict[str, float] = _TPU | {"torus_dimensions": 3, "torus_ring": 4}
_FLAT: dict[str, float] = _TPU | {"torus_dimensions": 2, "torus_ring": 16}

ATTAINED: dict[str, dict[str, float]] = {
    **dict.fromkeys(("a100", "a800"), _AMPERE),
    "l40s": _HOPPER | {"highest_speed": 91.6 / 362, "host_bandwidth": _AMPERE["host_bandwidth"]},
    **dict.fromkeys(("h100", "h800", "h200", "gh200"), _HOPPER),
    "h20": _HOPPER | {"highest_speed": 44 / 148},
    **dict.fromkeys(("b200", "gb200"), _BLACKWELL),
    **dict.fromkeys(("b300", "gb300"), _BLACKWELL | {"int8_speed": 150 / 2250}),
    "mi300x": _HOPPER | {"matmul_wave": 304 * GPU_TILE, "highest_speed": 163 / 1307},
    # Each of these shares is chosen. A v5e's compiler makes no reduce-scatter asynchronous.
    "v4": _CUBES | {"matmul_share": 0.8},
    "v5e": _FLAT | {"matmul_share": 0.88, "int8_speed": 2, "scatter_overlap": 0},
    "v5p": _CUBES | {"matmul_share": 0.95, "int8_speed": 2},
    "v6e": _FLAT | {"matmul_share": 0.72, "int8_speed": 2, "matmul_tile": 256},
    "tpu7x": _CUBES | {"matmul_share": 0.72, "fp8_speed": 2, "matmul_tile": 256},
}

# For a Hardware that leaves these fields out. Fake CPU devices have no figures to fall short of.
TYPICAL = {"cuda": _HOPPER, "rocm": _HOPPER, "tpu": ATTAINED["v5e"], "cpu": IN_FULL}

# The chips of those runs, and how the forecasts compare with them all: the median error, and the
# least and the greatest ratio of forecast to measured time.
COMPARED = ("a100", "h100", "v4", "v5e", "v5p", "v6e")
MEDIAN_ERROR, RATIOS = 0.06, (0.6, 1.4)
