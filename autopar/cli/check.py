"""Check, with no devices, that each mesh axis passes through expand into attention.

examples:
  autopar check qwen2-vl-7b --mesh data=8,model=4
  autopar check qwen2-vl-7b --mesh data=8,model=4 --without-rule expand      # fails, and says why
  autopar check my_script.py:build --mesh data=8 --through gather --op dot_general

Qwen2-VL's batch is pinned on the axes data and fsdp, and its param_specs on model and fsdp.
The exit code is 1 if an axis is lost on the way.
"""

from __future__ import annotations

import argparse
import math
from typing import NamedTuple

from autopar.api.meshes import abstract_mesh
from autopar.cli.common import parse_mesh, print_json
from autopar.cli.targets import add_target_arguments, load_target
from autopar.errors import AutoparError
from autopar.explain.paths import format_path
from autopar.layouts.mesh import MeshShape
from autopar.plan.plan import Plan
from autopar.testing.reaches import follow

THROUGH, OP = "expand", "flash_attn_unpadded"


class Verdict(NamedTuple):
    axis: str
    reaches: bool
    text: str


def add_arguments(parser: argparse.ArgumentParser) -> None:
    add_target_arguments(parser)
    add = parser.add_argument
    add("--mesh", metavar="AXES", help="names and sizes, such as data=8,model=4")
    add("--axis", action="append", metavar="NAME", help="default: every axis larger than 1")
    add("--through", default=THROUGH, metavar="OP", help="default: %(default)s")
    add("--op", default=OP, help="default: %(default)s")
    add("--json", action="store_true", help="print the verdicts as JSON")


def run(args: argparse.Namespace) -> int:
    sizes = None if args.mesh is None else parse_mesh(args.mesh)
    devices = math.prod(sizes.values()) if sizes else None
    target = load_target(args, devices, defaults={"strategy": "propagate"}, overrides={})
    step, arguments, _ = target(abstract_mesh(sizes) if sizes else None)
    plan = step.plan(*arguments)
    mesh = MeshShape.of(plan.mesh)
    if not (axes := args.axis or mesh.axes):
        raise AutoparError(f"The mesh {mesh} splits nothing. Give an axis larger than 1.")
    verdicts = [check_axis(plan, axis, args.through, args.op) for axis in axes]
    passed = all(verdict.reaches for verdict in verdicts)
    if args.json:
        about = {"version": 1, "mesh": dict(mesh), "through": args.through, "op": args.op}
        print_json({**about, "passed": passed, "axes": [v._asdict() for v in verdicts]})
    else:
        print("\n\n".join(verdict.text for verdict in verdicts))
    return 0 if passed else 1


def check_axis(plan: Plan, axis: str, through: str = THROUGH, op: str = OP) -> Verdict:
    """With the first path by which the axis arrives, or else the diagnosis."""
    try:
        paths = follow(plan, axis, through, op)
    except AssertionError as error:
        return Verdict(axis, False, f"FAILED: {error}")
    path = format_path(plan._schedule, paths[0].hops)
    return Verdict(axis, True, f"ok: {axis!r} passes through {through} into {op}:\n{path}")
