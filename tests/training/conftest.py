import logging

import jax
import pytest
from jax.experimental.compilation_cache import compilation_cache

from tests.training import support


@pytest.fixture(scope="session")
def compiled(tmp_path_factory):
    """A folder of compiled programs, for this process and those that it starts."""
    return tmp_path_factory.mktemp("compiled")


@pytest.fixture(autouse=True)
def quick_compiling(compiled, monkeypatch):
    settings = {
        "jax_compilation_cache_dir": str(compiled),
        "jax_persistent_cache_min_compile_time_secs": 0,
        "jax_disable_most_optimizations": True,
    }
    usual = {name: jax.config.values[name] for name in settings}
    for name, value in settings.items():
        jax.config.update(name, value)
        monkeypatch.setenv(name.upper(), str(value))
    monkeypatch.setattr(logging.getLogger("autopar"), "propagate", True)
    compilation_cache.reset_cache()
    yield
    for name, value in usual.items():
        jax.config.update(name, value)
    compilation_cache.reset_cache()


@pytest.fixture
def job(tmp_path):
    return support.make_job(tmp_path)


@pytest.fixture
def start(tmp_path):
    """Starts processes on loopback, and kills any that outlive the test."""
    started = []

    def start(*words, hosts=2, **options):
        started.append(support.Processes(tmp_path / f"log{len(started)}", words, hosts, **options))
        return started[-1]

    yield start
    for processes in started:
        processes.kill()
