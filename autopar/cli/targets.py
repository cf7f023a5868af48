"""What `plan`, `check` and `demo` work on: the step of `finetune`, or a function in a script."""

from __future__ import annotations

import argparse
import functools
import inspect
from collections.abc import Callable, Mapping
from typing import Any

from jax.sharding import Mesh, PartitionSpec

from autopar.api.function import Parallelized, options_of
from autopar.api.meshes import Job
from autopar.api.parallel import parallelize
from autopar.cli.common import MOST_FAKE_DEVICES, find_build, positive, run_build, use_fake_devices
from autopar.cost.hardware import resolve_hardware
from autopar.errors import AutoparError
from autopar.layouts.mesh import AnyMesh, MeshShape
from autopar.models import qwen2_vl as qwen
from autopar.rules import RULES
from autopar.spmd.rule import RuleTable
from autopar.training.job import default_dtype
from autopar.training.placement import padded_rows, step_options
from autopar.training.step import Recipe

_MODEL = "qwen2-vl-"
_RECIPE_AXES = ("data", "fsdp", "model")
_NO_MESH = "Say which mesh, as in --mesh data=4,model=2."

Target = Callable[[AnyMesh | None], Job]


def add_target_arguments(parser: argparse.ArgumentParser) -> None:
    parser.add_argument(
        "target",
        metavar="TARGET",
        help="qwen2-vl-tiny, -2b, -7b or -72b; or my_script.py:build, which returns (fn, args)",
    )
    parser.add_argument(
        "--without-rule", action="append", default=[], metavar="OP", help="as if OP had no rule"
    )
    add = parser.add_argument_group("for Qwen2-VL").add_argument
    add("--batch", type=positive, metavar="N", help="rows over all devices; default: one each")
    add("--seq", type=positive, metavar="N", help="tokens in a row; default: 2048")
    add("--patches", type=positive, metavar="N", help="picture patches in a row; default: 1024")


def load_target(
    args: argparse.Namespace,
    devices: int | None,
    defaults: Mapping[str, Any],
    overrides: Mapping[str, Any],
) -> Target:
    """A script's own options of `parallelize` come before `defaults`, and after `overrides`."""
    overrides = {name: value for name, value in overrides.items() if value is not None}

    def job(fn: Any, mesh: AnyMesh | None, arguments: Any, own: Mapping[str, Any]) -> Job:
        if (mesh := mesh or own.get("mesh")) is None:
            raise AutoparError(_NO_MESH)
        options = {**defaults, **own, **overrides, "mesh": mesh}
        if isinstance(mesh, Mesh) and "hardware" not in {**own, **overrides}:
            options.pop("hardware", None)  # the script chose real devices
        if args.without_rule:
            options["rules"] = RuleTable(own.get("rules", RULES)).without(*args.without_rule)
        return Job(parallelize(fn, **options), arguments, {})

    name = args.target.lower().replace("_", "-")
    if name.startswith(_MODEL) and ".py" not in name:
        config = qwen.preset(name.removeprefix(_MODEL))
        chosen = {**defaults, **overrides}

        def model_job(mesh: AnyMesh | None) -> Job:
            if mesh is None:
                raise AutoparError(_NO_MESH)
            platform = resolve_hardware(chosen.get("hardware"), mesh).platform
            training = Recipe.without_files(
                config, batch=args.batch or devices or 1, dtype=default_dtype(platform)
            )
            rows, options = padded_rows(training.job, mesh), step_options(training.job, mesh)
            batch = qwen.abstract_batch(config, rows, args.seq or 2048, args.patches or 1024)
            if chosen.get("strategy") == "propagate":
                options["in_specs"] = hand_specs(config, mesh)
            return job(training.step, mesh, (training.state_shapes(), batch), options)

        return model_job

    if ".py" not in name and ":" not in name:
        raise AutoparError(
            f"Unknown target {args.target!r}. Give qwen2-vl-tiny, qwen2-vl-2b, qwen2-vl-7b, "
            "qwen2-vl-72b, or a function as my_script.py:build."
        )
    if given := [option for option in ("batch", "seq", "patches") if getattr(args, option)]:
        raise AutoparError(f"--{given[0]} is for Qwen2-VL. A script sets its own sizes.")
    use_fake_devices(min(devices or 8, MOST_FAKE_DEVICES))  # for a script that makes a real mesh
    build = find_build(args.target)
    takes_mesh = "mesh" in inspect.signature(build).parameters
    built = functools.cache(functools.partial(run_build, build))

    def script_job(mesh: AnyMesh | None) -> Job:
        fn, arguments = built(mesh if takes_mesh else None)
        if isinstance(fn, Parallelized):
            return job(fn.__wrapped__, mesh, arguments, options_of(fn))
        return job(fn, mesh, arguments, {})

    return script_job


def hand_specs(config: qwen.Config, mesh: AnyMesh) -> tuple[Any, Any]:
    """The in_specs that people write by hand: the batch split, and `param_specs`."""
    shape = MeshShape.of(mesh)
    if unknown := [axis for axis in shape if axis not in _RECIPE_AXES]:
        raise AutoparError(
            f"The recipe for Qwen2-VL has no use for an axis named {unknown[0]!r}. It splits the "
            "batch over data and fsdp, and the weights over model and fsdp."
        )
    tensor, fsdp = (axis if axis in shape else None for axis in ("model", "fsdp"))
    rows = tuple(axis for axis in shape if axis != "model")
    state = {"params": qwen.param_specs(config, tensor, fsdp), "optimizer": None, "step": None}
    return state, PartitionSpec(rows or None)
