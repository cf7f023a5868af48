import sys
from typing import NamedTuple

import pytest

from autopar.cli.main import main

SCRIPT = """\
import jax
import jax.numpy as jnp
from jax.sharding import PartitionSpec as P

import autopar as ap

print("noise")
W, X = jax.ShapeDtypeStruct((4096, 4096), "float32"), jax.ShapeDtypeStruct((64, 4096), "float32")


def layer(w, x):
    return ap.ops.expand(jnp.tanh(x)[:, None], (64, 2, 4096)) @ w


def build():
    return layer, (W, X)


def pinned(mesh):
    return ap.parallelize(layer, mesh, (P(), P("data")), strategy="propagate"), (W, X)


def own_mesh():
    return pinned(jax.make_mesh((4, 2), ("data", "model")))


def mistaken():
    return (lambda w, x: w @ x), (W, X)


def only_the_function():
    return layer
"""


class Result(NamedTuple):
    code: int
    out: str
    err: str


@pytest.fixture
def autopar(capsys, monkeypatch, tmp_path):
    """Runs a command line in a folder that holds script.py."""
    monkeypatch.chdir(tmp_path)
    monkeypatch.setattr(sys, "path", list(sys.path))
    (tmp_path / "script.py").write_text(SCRIPT)

    def run(line):
        try:
            code = main(line.split())
        except SystemExit as stop:  # from argparse
            code = stop.code
        return Result(code, *capsys.readouterr())

    return run
