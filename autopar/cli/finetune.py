"""Fine-tune Qwen2-VL on conversations with pictures, on one host or many.

examples:
  autopar finetune --model Qwen/Qwen2-VL-2B-Instruct --data train.jsonl --out run --steps 1000
  autopar finetune --model tiny --data train.jsonl --out run --steps 50 \\
      --fake-devices 8 --mesh data=2,model=4
  srun autopar finetune --model qwen-72b --data train.jsonl --out run --steps 5000 \\
      --mesh data=16,model=8 --batch 256 --merge 4

The same command again resumes, on any mesh, and a larger --steps carries on. --out receives
metrics.jsonl, checkpoints/ and, at the end, a Hugging Face checkpoint. SIGTERM or Ctrl-C saves,
and exits with code 143.
"""

import argparse
import contextlib
import dataclasses
import logging
import os
import sys
import traceback
from collections.abc import Iterator

import jax
from jax.sharding import Mesh

from autopar import AutoparError, training
from autopar.cli.common import parse_mesh, positive, use_fake_devices

_DTYPES = ("bfloat16", "float32")


def add_arguments(parser: argparse.ArgumentParser) -> None:
    add_shared_arguments(parser, "data")
    add = parser.add_argument
    add("--data", required=True, metavar="FILE", help="conversations, as JSON or JSON Lines")
    add("--out", required=True, metavar="DIR", help="a folder that every host sees")
    add("--steps", required=True, type=positive, metavar="N", help="stop after this step")

    add = parser.add_argument_group("batches").add_argument
    add("--batch", type=positive, metavar="N", help="records a step, on all hosts (%(default)s)")
    add("--merge", type=positive, metavar="N", help="micro-batches a step (%(default)s)")
    add("--seed", type=int, metavar="N", help="for the order of the records (%(default)s)")
    add("--image-root", metavar="DIR", help="where relative paths start (the data's folder)")
    add("--max-tokens", type=positive, metavar="N", help="refuse longer samples (the model's)")

    add = parser.add_argument_group("learning").add_argument
    add("--lr", type=float, metavar="X", help="peak learning rate (0.064 / the model's width)")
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

    add = parser.add_argument_group("checkpoints").add_argument
    add("--checkpoint-every", type=positive, metavar="N", help="in steps (%(default)s)")
    add("--keep", type=positive, metavar="N", help="so many of the newest (%(default)s)")
    add("--save-dtype", choices=_DTYPES, help="of the final model (%(default)s)")
    add("--accept-changes", action="store_true", help="resume with other data, batch or seed")

    fields = dataclasses.fields(training.Job)
    parser.set_defaults(**{f.name: f.default for f in fields if f.default != dataclasses.MISSING})


def add_shared_arguments(parser: argparse.ArgumentParser, axis: str) -> None:
    """The options that `generate` has too."""
    add = parser.add_argument
    add("--model", required=True, metavar="DIR_OR_ID", help="a Hugging Face folder or hub id")
    add("--dtype", choices=_DTYPES, help="of the arithmetic (bfloat16; on a CPU, float32)")
    add("--max-pixels", type=positive, metavar="N", help="shrink pictures; 784 make a token")

    add = parser.add_argument_group("devices and hosts").add_argument
    add("--mesh", metavar="AXES", help=f"such as data=2,model=4 (every device on `{axis}`)")
    add("--fake-devices", type=positive, metavar="N", help="have the CPU pose as N devices")
    add("--memory-limit", metavar="SIZE", help="for a device: 70GiB, or min (the hardware's)")
    add("--hardware", metavar="NAME", help="what to plan for: h100, v5p, ... (detected)")
    add("--coordinator", metavar="HOST:PORT", help="where process 0 listens (detected)")
    add("--num-processes", type=positive, metavar="N", help="on all hosts (detected)")
    add("--process-id", type=int, metavar="N", help="this one's, from 0 (detected)")


def run(args: argparse.Namespace) -> int:
    job = training.Job(**{f.name: getattr(args, f.name) for f in dataclasses.fields(training.Job)})
    if not jax.config.values["jax_compilation_cache_dir"]:  # so that a resume starts quickly
        cache = os.path.join(os.path.expanduser(args.out), "checkpoints", "compiled")
        jax.config.update("jax_compilation_cache_dir", cache)
    logging.getLogger("autopar").propagate = False  # Orbax adds a root handler, which would echo it
    for name in ("absl", "asyncio"):  # Orbax logs pages of tracebacks for an error that it raises
        logging.getLogger(name).setLevel(logging.CRITICAL)
    try:
        with devices(args, "data") as mesh:
            training.finetune(job, mesh)
    except training.Stopped as stopped:
        print(f"autopar: {stopped}", file=sys.stderr)
        return 143
    return 0


@contextlib.contextmanager
def devices(args: argparse.Namespace, axis: str) -> Iterator[Mesh]:
    """Joins the other hosts, and gives the mesh. An error that they do not share ends it all."""
    sizes = parse_mesh(args.mesh) if args.mesh else None
    if args.fake_devices:
        jax.config.update("jax_platforms", "cpu")
        use_fake_devices(args.fake_devices)
    training.join_hosts(args.coordinator, args.num_processes, args.process_id)
    try:
        with training.together():
            yield training.make_mesh(sizes or {axis: jax.device_count()})
    except AutoparError:
        raise
    except BaseException as error:
        if jax.process_count() == 1:
            raise
        if not isinstance(error, jax.errors.JaxRuntimeError):
            traceback.print_exc()
        print(
            f"autopar: host {jax.process_index()} cannot go on, perhaps because another has died: "
            f"{str(error).partition(os.linesep)[0]}\nRun the command again on every host.",
            file=sys.stderr,
            flush=True,
        )
        os._exit(1)  # on the usual way out, JAX waits minutes for the others
