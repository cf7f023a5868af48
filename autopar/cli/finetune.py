"""Fine-tune a Qwen or Llama model on conversations, with or without pictures, on one host or many.

examples:
  autopar finetune --model Qwen/Qwen3-VL-2B-Instruct --data train.jsonl --out run --epochs 2
  autopar finetune --model Qwen/Qwen3-4B --data faq.csv --preview 3 \\
      --field prompt=question --field response=answer
  autopar finetune --model Qwen/Qwen2.5-VL-7B-Instruct --data train.jsonl --batch 128 \\
      --dry-run --hardware h100 --mesh data=8
  autopar finetune --model tiny --data train.jsonl --out run --steps 50 \\
      --fake-devices 8 --mesh data=2,model=4
  srun autopar finetune --model qwen-72b --data train.jsonl --out run --steps 5000 \\
      --mesh data=16,model=8 --batch 256 --grad-accum 4 --lora 16

The same command again resumes, on any mesh, and a larger --steps carries on. --out receives
metrics.jsonl, checkpoints/ and, at the end, a Hugging Face checkpoint. SIGTERM or Ctrl-C saves,
and exits with code 143.
"""

import argparse
import dataclasses
import os
import sys
from typing import Any

import jax

from autopar import AutoparError, training
from autopar.api.meshes import abstract_mesh
from autopar.cli.common import parse_mesh, positive, print_json
from autopar.cli.devices import add_shared_arguments, devices, quieten_orbax
from autopar.explain.fit import DoesNotFit
from autopar.sizes import format_bytes, format_seconds
from autopar.training.job import DTYPES


def add_arguments(parser: argparse.ArgumentParser) -> None:
    add_shared_arguments(parser, "data")
    add = parser.add_argument
    many: dict[str, Any] = {"action": "extend", "nargs": "+"}
    files: dict[str, Any] = many | {"metavar": "FILE"}
    names: dict[str, Any] = many | {"metavar": "NAME"}
    add("--data", required=True, **files, help="JSON, JSON Lines, Parquet, CSV, TSV or a folder")
    add("--out", metavar="DIR", help="a folder that every host sees")
    add("--steps", type=positive, metavar="N", help="stop after this step")
    add("--epochs", type=float, metavar="X", help="or after so many passes over the data")
    add("--dry-run", action="store_true", help="only forecast; --hardware --mesh need no devices")
    add("--json", action="store_true", help="print a dry run's figures as JSON")
    add("--preview", type=positive, metavar="N", help="only print N records as the model sees them")

    add = parser.add_argument_group("records").add_argument
    add("--field", **many, metavar="NEW=OLD", help="read a field under another name")
    add("--ignore-field", **names, help="leave out a field that would be read or refused")
    add("--chat-template", metavar="FILE", help="Jinja, in place of the model's own")

    add = parser.add_argument_group("batches").add_argument
    add("--batch", type=positive, metavar="N", help="records a step, on all hosts (%(default)s)")
    add(
        "--merge",
        "--grad-accum",
        type=positive,
        metavar="N",
        help="micro-batches that --batch is cut into (%(default)s)",
    )
    add("--microbatches", type=positive, metavar="N", help="of a pipeline: --mesh stage=4,...")
    add("--seed", type=int, metavar="N", help="for the order of the records (%(default)s)")
    add("--image-root", metavar="DIR", help="where relative paths start (the data's folder)")
    add("--max-tokens", type=positive, metavar="N", help="refuse longer samples (the model's)")
    add("--skip-long", action="store_true", help="leave those out instead, and count them")

    add = parser.add_argument_group("learning").add_argument
    add("--lora", type=positive, metavar="RANK", help="train adapters over frozen bfloat16 weights")
    add("--lora-alpha", type=float, metavar="X", help="they count X / RANK times (2 x RANK)")
    add("--lora-targets", **names, help="text, vision, merger, all, or modules as q_proj (text)")
    add("--adapter", metavar="DIR", help="start from this PEFT adapter, with its rank and targets")
    add("--lr", type=float, metavar="X", help="peak rate (0.064 / width; with --lora, ten times)")
    add("--warmup", type=int, metavar="N", help="steps up to that peak (%(default)s)")
    add("--decay-steps", type=positive, metavar="N", help="cosine to a tenth by step N (no decay)")
    add("--weight-decay", type=float, metavar="X", help="AdamW's, on matrices (%(default)s)")
    add("--clip", type=float, metavar="X", help="the greatest gradient norm (%(default)s)")
    add("--freeze-vision", action="store_true", help="leave the vision tower as it is")
    add("--from-scratch", action="store_true", help="draw random weights for the model's config")
    add(
        "--remat",
        action=argparse.BooleanOptionalAction,
        help="keep only layers' inputs, or all; default: the planner's choice",
    )
    add("--no-offload", dest="offload", action="store_false", help="use no memory of the hosts")

    add = parser.add_argument_group("watching").add_argument
    add("--eval-data", **files, help="records to report a loss on")
    add("--eval-fraction", type=float, metavar="X", help="or hold out this share of --data")
    add("--eval-every", type=positive, metavar="N", help="in steps (as --checkpoint-every)")
    add("--tensorboard", nargs="?", const=True, metavar="DIR", help="log there (OUT/tensorboard)")

    add = parser.add_argument_group("checkpoints").add_argument
    add("--checkpoint-every", type=positive, metavar="N", help="in steps (%(default)s)")
    add("--keep", type=positive, metavar="N", help="so many of the newest (%(default)s)")
    add("--save-dtype", choices=DTYPES, help="of the final model (that of --model)")
    add("--accept-changes", action="store_true", help="resume with other data, batch or seed")

    fields = dataclasses.fields(training.Job)
    parser.set_defaults(**{f.name: f.default for f in fields if f.default != dataclasses.MISSING})


def run(args: argparse.Namespace) -> int:
    job = training.Job(**{f.name: getattr(args, f.name) for f in dataclasses.fields(training.Job)})
    quieten_orbax()
    if args.preview:
        if args.json:
            raise AutoparError("--preview prints text, so it does not go with --json.")
        encoding = sys.stdout.encoding or "utf-8"
        for line in training.preview(job, args.preview):
            print(line.encode(encoding, "backslashreplace").decode(encoding))
        if not args.dry_run:
            print("autopar: nothing was trained. Leave out --preview to train.", file=sys.stderr)
            return 0
    if args.dry_run:
        return _dry_run(job, args)
    if args.json:
        raise AutoparError("--json goes with --dry-run. A run's figures are in metrics.jsonl.")
    try:
        with devices(args, "data") as mesh:
            _cache_programs(args.out)
            training.finetune(job, mesh)
    except training.Stopped as stopped:
        print(f"autopar: {stopped}", file=sys.stderr)
        return 143
    return 0


def _cache_programs(out: str | None) -> None:
    """For a quick resume. GPUs in several processes go without: see `cost.flags.cache_flags`."""
    shares_autotuning = jax.process_count() > 1 and jax.default_backend() == "gpu"
    if out and not shares_autotuning and not jax.config.values["jax_compilation_cache_dir"]:
        cache = os.path.join(os.path.expanduser(out), "checkpoints", "compiled")
        jax.config.update("jax_compilation_cache_dir", cache)


def _dry_run(job: training.Job, args: argparse.Namespace) -> int:
    try:
        if args.hardware and args.mesh:  # nothing is left to ask the devices or the other hosts
            jax.config.update("jax_platforms", "cpu")
            figures, plan = training.dry_run(job, abstract_mesh(parse_mesh(args.mesh)))
        else:
            with devices(args, "data") as mesh:
                figures, plan = training.dry_run(job, mesh)
    except DoesNotFit as error:
        if args.json and jax.process_index() == 0:
            print_json({"version": 1, "fits": False, "reason": str(error)})
        raise
    if jax.process_index() == 0 and args.json:
        print_json(figures)
    elif jax.process_index() == 0:
        step, whole = (format_seconds(figures[name]) for name in ("step_seconds", "run_seconds"))
        print(
            f"{plan.explain()}\n\nThat is the plan of the largest shape. The forecast for "
            f"{figures['hardware']} is {format_bytes(figures['peak_bytes'])} on each device, "
            f"{step} for an average step, and {whole} for all {figures['steps']:,}. Padding is "
            f"{figures['token_padding']:.0%} of the tokens and {figures['patch_padding']:.0%} of "
            "the patches. Nothing was trained or written."
        )
    return 0
