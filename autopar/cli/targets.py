"""What `plan`, `check` and `demo` work on: the step of `finetune`, or a function in a script."""

from __future__ import annotations

import argparse
import functools
import inspect
from collections.abc import Callable, Mapping
from pathlib import Path
from typing import Any

from jax.sharding import Mesh, PartitionSpec

from autopar import models
from autopar.api.function import Parallelized, options_of
from autopar.api.meshes import Job
from autopar.api.parallel import parallelize
from autopar.cli.common import MOST_FAKE_DEVICES, find_build, positive, run_build, use_fake_devices
from autopar.cost.hardware import resolve_hardware
from autopar.errors import AutoparError
from autopar.layouts.mesh import AnyMesh, MeshShape
from autopar.models import qwen2_vl as qwen
from autopar.models import qwen3_moe
from autopar.models.common.config import Config
from autopar.rules import RULES
from autopar.spmd.rule import RuleTable
from autopar.training.job import default_dtype, flag
from autopar.training.placement import padded_rows, step_options
from autopar.training.step import Recipe

_MODEL = "qwen2-vl-"
_PRESETS = "qwen2-vl-tiny, -2b, -7b or -72b; qwen3[-vl]-30b-a3b or -235b-a22b"
_MODEL_OPTIONS = ("batch", "seq", "patches", "grad_accum", "lora", "freeze_vision")
_RECIPE_AXES = ("data", "fsdp", "model")
_NO_MESH = "Say which mesh, as in --mesh data=4,model=2."

Target = Callable[[AnyMesh | None], Job]


def add_target_arguments(parser: argparse.ArgumentParser) -> None:
    parser.add_argument(
        "target",
        metavar="TARGET",
        help=f"a model's folder or hub id; {_PRESETS}; or my_script.py:build",
    )
    parser.add_argument(
        "--without-rule", action="append", default=[], metavar="OP", help="as if OP had no rule"
    )
    add = parser.add_argument_group("for a model").add_argument
    add("--batch", type=positive, metavar="N", help="rows over all devices; default: one each")
    add("--seq", type=positive, metavar="N", help="tokens in a row; default: 2048")
    add("--patches", type=positive, metavar="N", help="picture patches in a row; default: 1024")
    add("--grad-accum", type=positive, metavar="N", help="as for finetune")
    add("--lora", type=positive, metavar="RANK", help="as for finetune")
    add("--freeze-vision", action="store_true", help="as for finetune")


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

    if config := _model(args.target):
        chosen = {**defaults, **overrides}
        if not config.vision and (args.patches or args.freeze_vision):
            raise AutoparError(
                f"{args.target} reads only text: drop --patches and --freeze-vision."
            )

        def model_job(mesh: AnyMesh | None) -> Job:
            if mesh is None:
                raise AutoparError(_NO_MESH)
            training = Recipe.without_files(
                config,
                batch=args.batch or (devices or 1) * (args.grad_accum or 1),
                merge=args.grad_accum or 1,
                lora=args.lora,
                freeze_vision=args.freeze_vision,
                dtype=default_dtype(resolve_hardware(chosen.get("hardware"), mesh).platform),
            )
            rows, options = padded_rows(training.job, mesh), step_options(training.job, mesh)
            batch = models.abstract_batch(config, rows, args.seq or 2048, args.patches or 1024)
            state = training.state_shapes()
            if chosen.get("strategy") == "propagate":
                pins, rows_spec = hand_specs(config, mesh)
                options["in_specs"] = dict.fromkeys(state) | pins, rows_spec
            return job(training.named_step, mesh, (state, batch), options)

        return model_job

    if given := [option for option in _MODEL_OPTIONS if getattr(args, option)]:
        raise AutoparError(f"{flag(given[0])} is for a model. A script sets its own sizes.")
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


def _model(target: str) -> Config | None:
    """None for a script."""
    name, path = target.lower().replace("_", "-"), Path(target).expanduser()
    if path.is_dir():
        return models.load_config(target)
    if ".py" in name or ":" in name:
        return None
    if "/" in name:
        return models.load_config(target)
    if name in qwen3_moe.PRESETS:
        return qwen3_moe.preset(name)
    if name.startswith(_MODEL):
        return qwen.preset(name.removeprefix(_MODEL))
    raise AutoparError(
        f"Unknown target {target!r}. Give a model's folder or hub id; {_PRESETS}; or a function "
        "as my_script.py:build."
    )


def hand_specs(config: Config, mesh: AnyMesh) -> tuple[Any, Any]:
    """The in_specs that people write by hand: the batch split, and `param_specs`."""
    shape = MeshShape.of(mesh)
    if unknown := [axis for axis in shape if axis not in _RECIPE_AXES]:
        raise AutoparError(
            f"The hand recipe has no use for an axis named {unknown[0]!r}. It splits the "
            "batch over data and fsdp, and the weights over model and fsdp."
        )
    tensor, fsdp = (axis if axis in shape else None for axis in ("model", "fsdp"))
    rows = tuple(axis for axis in shape if axis != "model")
    state = {"params": models.param_specs(config, tensor, fsdp), "optimizer": None, "step": None}
    return state, PartitionSpec(rows or None)
