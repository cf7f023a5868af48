"""Write a saved step of `autopar finetune` as a Hugging Face checkpoint. It needs no accelerator.

examples:
  autopar export run                             # the newest step, into run itself
  autopar export run --step 200 --out step-200 --save-dtype bfloat16

A run with --lora gives the merged model, and PEFT's adapter in adapter/ beside it.
"""

import argparse

import jax

from autopar import training
from autopar.cli.common import positive
from autopar.cli.devices import quieten_orbax
from autopar.training.job import DTYPES


def add_arguments(parser: argparse.ArgumentParser) -> None:
    add = parser.add_argument
    add("folder", metavar="RUN", help="the --out of finetune")
    add("--step", type=positive, metavar="N", help="a saved step (the newest)")
    add("--out", metavar="DIR", help="where to write (RUN, in place of its earlier export)")
    add("--save-dtype", choices=DTYPES, help="of the weights (the run's)")
    add("--model", metavar="DIR_OR_ID", help="the model that the run began with, if it has moved")


def run(args: argparse.Namespace) -> int:
    jax.config.update("jax_platforms", "cpu")  # a run may be holding the accelerators
    quieten_orbax()
    options = {"out": args.out, "dtype": args.save_dtype, "model": args.model}
    step = training.export(args.folder, args.step, **options)
    print(f"Wrote the model after step {step} to {args.out or args.folder}.")
    return 0
