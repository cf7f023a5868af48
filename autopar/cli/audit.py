"""List the collectives that XLA inserts under stock jax.jit, beside what autopar would send.

examples:
  autopar audit my_script.py:build
  autopar audit my_script.py:build --mesh data=4,model=2 --json

The function returns (fn, args): fn is jitted with its shardings, or else args (arrays or
ShapeDtypeStructs) carry them. If it has a parameter `mesh`, --mesh is passed there. Both programs
are compiled, for fake CPU devices if there is no accelerator, and neither is run.
"""

from __future__ import annotations

import argparse
import math

import jax
from jax.sharding import AxisType, Mesh

from autopar.cli.common import load_build, parse_mesh, positive, print_json, use_fake_devices
from autopar.compiled.audit import audit
from autopar.errors import AutoparError

_MOST_FAKE_DEVICES = 2048  # each has a thread of its own


def add_arguments(parser: argparse.ArgumentParser) -> None:
    parser.add_argument("target", metavar="SCRIPT.py:FUNCTION", help="it returns (fn, args)")
    add = parser.add_mutually_exclusive_group().add_argument
    add("--mesh", metavar="AXES", help="for a function that takes `mesh`: data=4,model=2")
    add("--devices", type=positive, default=8, metavar="N", help="fake devices; default: 8")
    parser.add_argument("--json", action="store_true", help="print every figure as JSON")


def run(args: argparse.Namespace) -> int:
    sizes = None if args.mesh is None else parse_mesh(args.mesh)
    count = math.prod(sizes.values()) if sizes else args.devices
    if count > _MOST_FAKE_DEVICES:
        raise AutoparError(f"An audit takes at most {_MOST_FAKE_DEVICES} devices, not {count}.")
    use_fake_devices(count)
    fn, arguments = load_build(args.target, _mesh(sizes) if sizes else None)
    found = audit(fn, *arguments)
    if args.json:
        print_json(found.summary())
    else:
        print(found)
    return 0


def _mesh(sizes: dict[str, int]) -> Mesh:
    count, devices = math.prod(sizes.values()), jax.devices()
    if count > len(devices):
        raise AutoparError(
            f"The mesh has {count} devices, but JAX has {len(devices)}. Use a smaller mesh, or set "
            "JAX_PLATFORMS=cpu for fake devices."
        )
    types = (AxisType.Auto,) * len(sizes)
    return jax.make_mesh(tuple(sizes.values()), tuple(sizes), types, devices=devices[:count])
