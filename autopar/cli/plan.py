"""Plan a train step for a mesh, with no devices, and forecast its time, memory and traffic.

examples:
  autopar plan Qwen/Qwen2.5-7B-Instruct --mesh data=8 --batch 32 --seq 4096 --lora 16
  autopar plan qwen2-vl-72b --mesh data=32,model=8 --hardware h100 --batch 256 --seq 4096
  autopar plan qwen2-vl-7b --devices 64 --hardware v5p --memory-limit 70GiB --json
  autopar plan qwen2-vl-7b --mesh fsdp=8,model=4 --strategy propagate     # the hand recipe
  autopar plan qwen2-vl-2b --mesh data=4,model=4 --hardware v5e --compile   # needs autopar[tpu]
  autopar plan my_script.py:build --mesh data=4,model=2 --html plan.html --save plan.json

For a model, only config.json is read. Its step is the one that `autopar finetune` runs, with the
batch on `data`, and with a pipeline if the mesh has an axis `stage`.

A script's function returns (fn, args), where args are arrays or ShapeDtypeStructs. To pin or
donate, give it a parameter `mesh`, and return (ap.parallelize(fn, mesh, ...), args).
"""

from __future__ import annotations

import argparse
import dataclasses
import logging
import math
import re
from pathlib import Path
from typing import Any

from autopar.api.meshes import Suggestion, abstract_mesh, rank_meshes
from autopar.api.offline import offline_mesh
from autopar.cli.common import check_writable, parse_mesh, positive, print_json
from autopar.cli.targets import add_target_arguments, load_target
from autopar.compiled.comparison import compare
from autopar.errors import AutoparError
from autopar.explain.fit import DoesNotFit
from autopar.files import writing
from autopar.layouts.mesh import MeshShape
from autopar.plan.plan import Plan
from autopar.planner.plan import STRATEGIES
from autopar.sizes import format_bytes, format_seconds

_RANKED_FIGURES = ("step_seconds", "mfu", "peak_bytes", "wire_bytes")


def add_arguments(parser: argparse.ArgumentParser) -> None:
    add_target_arguments(parser)
    add = parser.add_mutually_exclusive_group().add_argument
    add("--mesh", metavar="AXES", help="names and sizes, such as data=32,model=8")
    add("--devices", type=positive, metavar="N", help="choose the mesh too, for N devices")
    add = parser.add_argument
    add("--axes", metavar="NAMES", help="for --devices; default: data,model")
    add("--hardware", metavar="NAME", help="h100 (the default), v5p, ..., or a calibrated file")
    add("--memory-limit", nargs="+", metavar="SIZE", help="for each device: 70GiB, 80GB, or min")
    add("--strategy", choices=list(STRATEGIES), help="default: auto")
    add("--no-flash", action="store_true", help="leave attention that is written out as it is")
    add("--no-recompute", action="store_true", help="compute nothing twice, and add no chunks")
    add("--no-offload", action="store_true", help="keep nothing in the hosts' memory")
    add("--compile", action="store_true", help="check it on the TPU or GPU compiler; takes minutes")
    add("--json", action="store_true", help="print the figures as JSON")
    add("--html", metavar="FILE", help="write the report as one self-contained page")
    add("--save", metavar="FILE", help="write the plan, for ap.load_plan")


def run(args: argparse.Namespace) -> int:
    check_writable(args.html)
    check_writable(args.save)
    for path in filter(None, (args.html, args.save)):
        if path.endswith(".py") or path == args.hardware or args.html == args.save:
            raise AutoparError(f"Writing {path} would overwrite a script or another option's file.")
    if args.axes and not args.devices:
        raise AutoparError("--axes goes with --devices. --mesh names its own axes.")
    sizes = None if args.mesh is None else parse_mesh(args.mesh)
    limit = args.memory_limit and " ".join(args.memory_limit)  # `80 GiB`, unquoted
    target = load_target(
        args,
        math.prod(sizes.values()) if sizes else args.devices,
        defaults={"hardware": "h100"},
        overrides={
            "hardware": args.hardware,
            "memory_limit": limit,
            "strategy": args.strategy,
            "flash": False if args.no_flash else None,
            "recompute": False if args.no_recompute else None,
            "offload": False if args.no_offload else None,
        },
    )
    ranking: list[Suggestion] = []
    comparison = None
    try:
        if args.devices:
            axes = re.split(r"[,\s]+", (args.axes or "data,model").strip(", "))
            ranking = rank_meshes(target, args.devices, axes)
            plan = _best(ranking)
        else:
            step, arguments, _ = target(abstract_mesh(sizes) if sizes else None)
            plan = step.plan(*arguments)
        if args.compile:
            step, arguments, _ = target(offline_mesh(dict(plan.mesh.shape), plan.hardware))
            logging.getLogger("autopar").info("Compiling for %s.", plan.hardware.name)
            comparison = compare(step, arguments)
            plan = comparison.plan
    except DoesNotFit as error:
        if args.json:
            print_json({"version": 1, "fits": False, "reason": str(error)})
        raise
    if args.json:
        meshes = {"meshes": list(map(_as_json, ranking))} if ranking else {}
        compiled = {"compiled": comparison.summary()} if comparison else {}
        fits = comparison.fits if comparison else True
        findings = {"findings": list(map(dataclasses.asdict, plan.findings))}
        figures = {**plan.summary(), "forecast": True, "fits": fits}
        print_json({**figures, **findings, **meshes, **compiled})
    else:
        print(*filter(None, (_table(ranking), plan.explain(), comparison)), sep="\n\n")
    if args.save:
        plan.save(args.save)
    if args.html:
        with writing(args.html):
            Path(args.html).write_text(plan.html(), encoding="utf-8")
    return int(comparison is not None and not comparison.fits)


def _best(ranking: list[Suggestion]) -> Plan:
    if ranking[0].plan is None:
        shapes = "".join(f"\n  {suggestion}" for suggestion in ranking)
        raise DoesNotFit(f"No mesh shape has a plan.{shapes}\nPlan one with --mesh for advice.")
    return ranking[0].plan


def _as_json(suggestion: Suggestion) -> dict[str, Any]:
    if suggestion.plan is None:
        return {"mesh": suggestion.shape, "fits": False, "reason": suggestion.reason}
    figures = {name: getattr(suggestion.plan, name) for name in _RANKED_FIGURES}
    return {"mesh": suggestion.shape, "fits": True, **figures}


def _table(ranking: list[Suggestion]) -> str:
    if not ranking:
        return ""
    width = max(len(str(MeshShape(suggestion.shape))) for suggestion in ranking)

    def row(mesh: object, *cells: str) -> str:
        return f"  {mesh!s:<{width}}" + "".join(f"  {cell:>10}" for cell in cells)

    lines = ["Mesh shapes, by forecast step time", row("mesh", "step", "MFU", "memory", "sent")]
    for suggestion in ranking:
        if plan := suggestion.plan:
            sizes = map(format_bytes, (plan.peak_bytes, plan.wire_bytes))
            cells = [format_seconds(plan.step_seconds), f"{plan.mfu:.1%}", *sizes]
        else:
            cells = [suggestion._summary]
        lines.append(row(MeshShape(suggestion.shape), *cells))
    return "\n".join(lines)
