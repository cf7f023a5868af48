"""Whole steps through the real TPU and GPU compilers, and the meshes that stand for pods."""

import dataclasses
import json
import os
import subprocess
import sys

import jax
import numpy as np
import pytest
from jax.sharding import AbstractMesh

import autopar as ap
from autopar import training
from autopar.cli.main import main
from autopar.compiled.comparison import compare
from autopar.models import qwen2_vl as qwen
from autopar.training.placement import step_options
from autopar.training.step import Recipe
from tests.planner.limited import PROGRAMS, limited
from tests.test_docs import ROOT, blocks

pytestmark = [
    pytest.mark.compilers,
    pytest.mark.filterwarnings("ignore:The Pallas Triton backend is deprecated"),
]


def small_qwen(mesh, **options):
    """The 2B model with a quarter of its layers, whose matrices are of a real size."""
    config = qwen.preset("2b")
    config = dataclasses.replace(
        config,
        text=dataclasses.replace(config.text, num_hidden_layers=7),
        vision=dataclasses.replace(config.vision, depth=8),
    )
    recipe = Recipe.without_files(config, batch=8, dtype="bfloat16")
    args = recipe.state_shapes(), qwen.abstract_batch(config, 8, 1024, 1024)
    return ap.parallelize(recipe.step, mesh, **step_options(recipe.job, mesh), **options), args


@pytest.mark.parametrize("hardware", ["v5e", "v6e", "h100"])
def test_qwen_fits_and_is_forecast(hardware):
    result = compare(*small_qwen(ap.offline_mesh({"data": 4, "model": 2}, hardware)))
    assert result.fits
    assert result.plan.peak_bytes == pytest.approx(result.peak_bytes, rel=0.1)
    assert result.plan.wire_bytes == pytest.approx(result.summary()["wire_bytes"], rel=0.1)


@pytest.mark.parametrize(
    ("hardware", "shape"),
    [("v5e", (4, 4)), ("v5p", (8, 8)), ("v6e", (2, 256)), ("h100", (4, 8)), ("gb200", (2, 72))],
)
def test_a_plan_without_devices_equals_the_pods(hardware, shape):
    names, (fn, *args) = ("data", "model"), PROGRAMS["mlp"]
    on_pod = ap.parallelize(
        jax.grad(fn), ap.offline_mesh(dict(zip(names, shape, strict=True)), hardware)
    )
    abstract = ap.parallelize(jax.grad(fn), AbstractMesh(shape, names), hardware=hardware)
    theirs, ours = on_pod.plan(*args), abstract.plan(*args)
    assert (theirs.hardware, theirs.collectives) == (ours.hardware, ours.collectives)
    assert (theirs.step_seconds, theirs.peak_bytes) == (ours.step_seconds, ours.peak_bytes)


@pytest.mark.parametrize(
    ("hardware", "shape"), [("v6e", (8, 2)), ("v6e", (32, 8)), ("v5p", (8, 8)), ("v5e", (64, 8))]
)
def test_make_mesh_follows_the_torus(hardware, shape, monkeypatch):
    devices = sorted(ap.offline_mesh({"all": shape[0] * shape[1]}, hardware).devices.flat, key=str)
    monkeypatch.setattr(jax, "devices", lambda: devices)
    mesh = training.make_mesh({"data": shape[0], "model": shape[1]})
    assert set(mesh.devices.flat) == set(devices)
    for group in mesh.devices:  # each lies in one slice, and fills a box of the torus
        assert len({getattr(device, "slice_index", 0) for device in group}) == 1
        assert np.prod(np.ptp([device.coords for device in group], axis=0) + 1) == shape[1]


@pytest.mark.parametrize("hardware", ["v5e", "h100"])
@pytest.mark.parametrize("name", PROGRAMS)
def test_a_binding_limit_holds_as_compiled(name, hardware):
    step, args, limit = limited(name, ap.offline_mesh({"a": 2, "b": 4}, hardware))
    assert step.lower(*args).compile().memory_analysis().peak_memory_in_bytes <= limit


SCRIPT = """
import jax
def build():
    square = jax.ShapeDtypeStruct((SIDE, SIDE), "bfloat16")
    return (lambda a, b: jax.numpy.tanh(a @ b) @ a), (square, square)
"""


@pytest.mark.parametrize("hardware", ["v5e", "h100"])
def test_the_command_sets_the_compiler_beside_the_forecast(hardware, tmp_path, capsys):
    (script := tmp_path / "script.py").write_text(SCRIPT.replace("SIDE", "8192"))
    line = ["plan", str(script), "--mesh", "data=4", "--hardware", hardware, "--compile"]
    assert main([*line, "--json"]) == 0
    figures = json.loads(capsys.readouterr().out)
    compiled = figures["compiled"]
    assert compiled["fits"] and compiled["wire_bytes"] == figures["wire_bytes"]
    assert compiled["peak_bytes"] >= figures["memory_by_kind"]["arguments"]
    assert main(line) == 0
    assert f"Compiled for 4 x {hardware}, and not run" in capsys.readouterr().out


def test_a_step_that_the_compiler_refuses(tmp_path, capsys):
    (script := tmp_path / "script.py").write_text(SCRIPT.replace("SIDE", "131072"))
    line = ["plan", str(script), "--mesh", "data=4", "--hardware", "v5e", "--compile", "--json"]
    assert main([*line, "--memory-limit", "1000GiB"]) == 1
    figures = json.loads(capsys.readouterr().out)
    assert not figures["fits"] and "memory" in figures["compiled"]["reason"]


@pytest.mark.parametrize("hardware", ["v5e", "h100"])
def test_nothing_runs_there(hardware):
    step = ap.parallelize(lambda x: x + 1, ap.offline_mesh({"d": 4}, hardware))
    with pytest.raises(ap.AutoparError, match="offline mesh cannot run"):
        step(np.ones(4))


@pytest.mark.parametrize(("hardware", "platform"), [("h100", "gpu"), ("v5e", "tpu")])
def test_it_needs_no_settings_even_after_jax_has_started(hardware, platform):
    ap.offline_mesh({"d": 4}, hardware)  # skips if its compiler is not installed
    code = f"""
import jax, autopar as ap
jax.numpy.ones(1)
print(ap.offline_mesh(dict(d=4), "{hardware}").devices.flat[0].platform)
"""
    env = {name: value for name, value in os.environ.items() if name != "JAX_PLATFORMS"}
    done = subprocess.run([sys.executable, "-c", code], env=env, capture_output=True, text=True)
    assert done.stdout.strip() == platform, done.stderr


def test_the_manuals_example_compiles():
    (block,) = blocks(ROOT / "docs/api.md", "py")
    exec(block, {})
