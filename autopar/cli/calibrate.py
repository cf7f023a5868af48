"""Measure the devices at hand, and write a hardware file for the cost model.

examples:
  autopar calibrate --out my_machine.json
  autopar calibrate --out cluster.json --distributed      # on every host of a job
  autopar plan qwen2-vl-7b --mesh data=8 --hardware my_machine.json
"""

from __future__ import annotations

import argparse
import math

import jax

from autopar.cli.common import check_writable, devices_at_hand, positive, print_json
from autopar.cost.calibration import calibrate
from autopar.errors import AutoparError
from autopar.files import writing
from autopar.sizes import format_bytes
from autopar.training.launch import join_hosts

_UNITS = {
    "flops": (1e9, "GFLOP/s"),
    "memory_bandwidth": (1e9, "GB/s"),
    "link_bandwidth": (1e9, "GB/s"),
    "link_latency": (1e-6, "us a hop"),
    "network_bandwidth": (1e9, "GB/s"),
    "network_latency": (1e-6, "us a hop"),
    "host_bandwidth": (1e9, "GB/s"),
}


def add_arguments(parser: argparse.ArgumentParser) -> None:
    add = parser.add_argument
    add("--out", default="hardware.json", metavar="FILE", help="default: %(default)s")
    add("--devices", type=positive, metavar="N", help="default: all accelerators, or 8 fake CPUs")
    add("--distributed", action="store_true", help="join the hosts of a Slurm, MPI or TPU job")
    add("--json", action="store_true", help="print the figures as JSON")


def run(args: argparse.Namespace) -> int:
    if not args.out.endswith(".json"):
        raise AutoparError(f"--out must end in .json, to tell it from a preset's name: {args.out}")
    check_writable(args.out)
    if args.distributed:
        join_hosts()
    if args.distributed and not jax.distributed.is_initialized():  # JAX knows Kubernetes too
        try:
            jax.distributed.initialize()
        except (ValueError, RuntimeError) as error:
            raise AutoparError(f"--distributed found no job to join: {error}") from error
    devices = jax.devices() if args.distributed else devices_at_hand(args.devices)
    hardware, measured = calibrate(devices)
    if jax.process_index() != 0:
        return 0
    with writing(args.out):
        hardware.save(args.out)
    if args.json:
        print_json({"version": 1, **hardware.to_json(), "measured": measured})
        return 0
    memory = hardware.memory_bytes
    texts = {
        name: f"{getattr(hardware, name) / n:,.2f} {unit}" for name, (n, unit) in _UNITS.items()
    }
    texts["memory_bytes"] = format_bytes(memory) if memory < math.inf else "no limit"
    print(f"For each of {len(devices)} {devices[0].device_kind} devices, all working at once:")
    for name, text in texts.items():
        print(f"  {name:<18} {text:>20}  {'measured' if name in measured else 'from the preset'}")
    print(f"Wrote {args.out}. Pass it as --hardware, or as hardware= to ap.parallelize.")
    return 0
