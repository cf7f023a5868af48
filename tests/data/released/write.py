"""Writes this folder's files with the autopar that is imported: write.py CHECKOUT_OF_THE_RELEASE"""

import contextlib
import json
import os
import runpy
import shutil
import sys
import tempfile
from dataclasses import replace
from pathlib import Path

import jax

import autopar as ap
from autopar import training

HERE, RELEASE = Path(__file__).absolute().parent, Path(sys.argv[1]).absolute()
assert Path(ap.__file__).is_relative_to(RELEASE), f"{ap.__file__} is not the release's"
jax.config.update("jax_num_cpu_devices", 8)
surface = runpy.run_path(str(HERE.parents[1] / "surface.py"))


def write(name, content):
    """One entry a line."""
    lines = (f"  {json.dumps(key)}: {json.dumps(value)}" for key, value in content.items())
    (HERE / name).write_text("{\n" + ",\n".join(lines) + "\n}\n")


with tempfile.TemporaryDirectory() as scratch, contextlib.chdir(scratch):
    write("names.json", surface["documented_names"](RELEASE / "docs"))
    write("flags.json", surface["flags"]())
    commands = surface["JSON_COMMANDS"].items()
    write("json_keys.json", {name: surface["json_keys"](words) for name, words in commands})
    ap.Hardware.preset("v5p").save(HERE / "hardware.json")
    os.environ["AUTOPAR_UPDATE_SNAPSHOTS"] = "1"
    ap.testing.assert_snapshot(surface["mlp_plan"](), HERE / "snapshot.txt")

    mesh = jax.sharding.Mesh(jax.devices()[:2], "data")
    job = training.Job(HERE / "model", HERE / "data.jsonl", "run", 2, batch=2, from_scratch=True)
    training.finetune(job, mesh)
    shutil.rmtree(HERE / "run", ignore_errors=True)
    shutil.copytree("run", HERE / "run")
    training.finetune(replace(job, steps=4), mesh)
    shutil.copyfile("run/metrics.jsonl", HERE / "metrics_after_4_steps.jsonl")
