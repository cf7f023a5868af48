"""Plans are kept beside JAX's compilation cache, and only the right one is ever used."""

import dataclasses
import shutil

import jax
import jax.numpy as jnp
import pytest
from jax import lax
from jax.sharding import AbstractMesh
from jax.sharding import PartitionSpec as P

import autopar as ap
from autopar.plan import cache
from autopar.plan.saving import SavedPlan
from tests.api.tiny import PARAMS, X, sgd

MESH = AbstractMesh((2, 4), ("data", "model"))


@pytest.fixture
def folder(tmp_path):
    """These tests compile nothing, so JAX never opens the cache itself."""
    jax.config.update("jax_compilation_cache_dir", str(tmp_path))
    yield tmp_path / cache.FOLDER
    jax.config.update("jax_compilation_cache_dir", None)


def plan(fn=sgd, x=X, mesh=MESH, **options):
    options = {"hardware": "h100", "memory_limit": "min", "recompute": False} | options
    return ap.parallelize(fn, mesh, **options).plan(PARAMS, x)


def test_a_host_with_the_entry_gets_the_plan_that_the_others_find(folder, searches):
    first, again = plan(), plan()
    assert len(searches) == 1 and first._transforms
    shutil.rmtree(folder)
    plans = first, again, plan()
    assert len(searches) == 2
    assert len({each._digest for each in plans}) == 1
    assert again.summary() == first.summary()


def test_nothing_is_kept_unless_the_cache_is_on(folder, searches):
    jax.config.update("jax_enable_compilation_cache", False)
    try:
        plan(), plan()
    finally:
        jax.config.update("jax_enable_compilation_cache", True)
    assert len(searches) == 2 and not folder.exists()


def test_whatever_the_search_reads_is_in_the_key(folder, searches, monkeypatch):
    slow = dataclasses.replace(ap.Hardware.preset("h100"), link_bandwidth=1e9)
    changes = [
        {},
        {"fn": lambda p, x: sgd(p, jnp.sin(x))},
        {"fn": lambda p, x: sgd(p, lax.with_sharding_constraint(x, P("data")))},
        {"x": X[:4]},
        {"mesh": AbstractMesh((4, 2), ("data", "model"))},
        {"hardware": slow},
        {"memory_limit": "1GB"},
        {"in_specs": (None, P("model"))},
        {"out_specs": P()},
        {"donate_argnums": 0},
        {"strategy": "propagate"},
        {"pipeline": False},
        {"rules": ap.RULES | {"tanh": ap.Rule("a _ -> a _")}},
        {"compiler_options": {"xla_gpu_enable_triton_gemm": False}},
    ]
    for change in changes:
        plan(**change)
    monkeypatch.setattr(cache, "_software", lambda: ["another version"])
    plan()
    assert len(searches) == len(list(folder.iterdir())) == len(changes) + 1


@pytest.mark.parametrize("damage", ["cut short", "empty", "another plan", "other forecasts"])
def test_a_damaged_entry_is_searched_again_and_replaced(damage, folder, searches):
    first = plan()
    (entry,) = folder.iterdir()
    whole, content = entry.read_bytes(), first._saved._content
    if damage == "another plan":
        SavedPlan(content | {"program": "other"}).save(entry)
    elif damage == "other forecasts":
        SavedPlan(content | {"forecast": content["forecast"] | {"peak_bytes": 1}}).save(entry)
    else:
        entry.write_bytes(whole[: len(whole) // 2 * (damage != "empty")])
    assert plan().summary() == first.summary()
    assert len(searches) == 2 and entry.read_bytes() == whole


def test_a_folder_that_cannot_be_written_gives_a_warning_and_the_plan(folder):
    folder.touch()
    with pytest.warns(ap.AutoparWarning, match="Cannot keep the plan"):
        assert plan().peak_bytes
