"""Each case is a pytest of its own, since JAX fixes its devices once for a process."""

import os
import subprocess
import sys
import tomllib
from pathlib import Path

import pytest

import autopar as ap

ROOT = Path(__file__).parents[2]


def run_pytest(folder, files, *options):
    for name, text in {"pytest.ini": "[pytest]", **files}.items():
        (folder / name).write_text(text)
    project = tomllib.loads((ROOT / "pyproject.toml").read_text())["project"]
    plugin = project["entry-points"]["pytest11"]["autopar"]
    env = {k: v for k, v in os.environ.items() if not k.startswith(("JAX_", "XLA_", "PYTEST_"))}
    env |= {"PYTHONPATH": str(ROOT), "PYTEST_DISABLE_PLUGIN_AUTOLOAD": "1"}
    command = [sys.executable, "-m", "pytest", "-q", "--strict-markers", "-p", plugin, *options]
    done = subprocess.run(command, cwd=folder, env=env, capture_output=True, text=True)
    return done.stdout + done.stderr


def test_unasked_it_imports_nothing_and_yields_to_a_users_own_mesh(tmp_path):
    tests = """
import os, sys, pytest

@pytest.fixture
def mesh():
    return "triangles"

def test(mesh):
    assert mesh == "triangles" and "JAX_PLATFORMS" not in os.environ
    assert not {"jax", "numpy"} & set(sys.modules)
"""
    assert "1 passed" in run_pytest(tmp_path, {"test_it.py": tests})


def test_the_option_comes_before_conftest_and_beats_the_ini_file(tmp_path):
    tests = """
import pytest

def test_default(mesh):
    assert dict(mesh.shape) == {"data": 6}

@pytest.mark.mesh(data=2, model=2)
def test_marked(mesh):
    assert dict(mesh.shape) == {"data": 2, "model": 2} and not mesh.explicit_axes

@pytest.mark.parametrize("mesh", [{"x": 3}], indirect=True)
def test_parametrized(mesh):
    assert dict(mesh.shape) == {"x": 3}

@pytest.mark.mesh(data=4, model=4)
def test_too_large(mesh):
    pass

@pytest.mark.mesh(2, 4)
def test_unnamed(mesh):
    pass
"""
    files = {"pytest.ini": "[pytest]\nfake_devices = 2", "conftest.py": "import jax; jax.devices()"}
    output = run_pytest(tmp_path, files | {"test_it.py": tests}, "--fake-devices", "6")
    assert "3 passed, 2 errors" in output
    assert "Run pytest with --fake-devices 16" in output and "sizes by name" in output


def test_the_ini_option(tmp_path):
    files = {
        "pytest.ini": "[pytest]\nfake_devices = 3",
        "test_it.py": "import jax\ndef test(): assert jax.device_count() == 3",
    }
    assert "1 passed" in run_pytest(tmp_path, files)


def test_a_bad_count_gives_no_traceback(tmp_path):
    output = run_pytest(tmp_path, {}, "--fake-devices", "many")
    assert "take a count, not 'many'" in output and "Traceback" not in output


def test_every_public_name_loads():
    assert all(getattr(ap, name) for name in ap.__all__)
    assert [name for name in dir(ap) if not name.startswith("_")] == sorted(ap.__all__)
    with pytest.raises(AttributeError, match="parallelise"):
        ap.parallelise  # noqa: B018
