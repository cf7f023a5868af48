"""Runs the benchmarks, all or those named, on eight accelerators or else on eight fake devices."""

from __future__ import annotations

import argparse
import os
import subprocess
import sys

import jax
import numpy as np
from jax.sharding import Mesh

from autopar.selftest.decoder import ALL
from benchmarks import forecasts, gpus, packing, pipelines, planning, pods, small, steps

BENCHMARKS = {
    "plan-speed": planning.speed,
    "recipes": steps.recipes,
    "packing": packing.against_padded_rows,
    "ops": small.split_ops,
    "dispatch": small.dispatch,
    "forecasts": lambda _: forecasts.accuracy(),
    "gpus": gpus.against_recipes,
    "schedules": gpus.schedules,
    "pods": pods.against_recipes,
    "pipelines": pipelines.chosen_by_the_planner,
    "attention": lambda _: subprocess.run(
        [sys.executable, "-m", "benchmarks.attention"], check=True
    ),
}


def main() -> None:
    parser = argparse.ArgumentParser(prog="python -m benchmarks", description=__doc__)
    parser.add_argument("names", nargs="*", metavar="NAME", help=", ".join(BENCHMARKS))
    names = parser.parse_args().names or list(BENCHMARKS)
    if unknown := [name for name in names if name not in BENCHMARKS]:
        parser.error(f"unknown benchmark {unknown[0]!r}: choose from {', '.join(BENCHMARKS)}")
    os.environ.setdefault("XLA_PYTHON_CLIENT_PREALLOCATE", "false")  # attention has its own process
    jax.config.update("jax_num_cpu_devices", 8)
    devices = jax.devices() if jax.device_count() >= 8 else jax.devices("cpu")
    print(f"JAX {jax.__version__}, 8 x {devices[0].device_kind}, {os.cpu_count()} cores")
    for name in names:
        BENCHMARKS[name](Mesh(np.reshape(devices[:8], (2, 4)), ALL))


if __name__ == "__main__":
    main()
