import os

import jax
import pytest

from autopar.api import request
from tests.support import make_mesh

os.environ["TPU_SKIP_MDS_QUERY"] = "1"  # libtpu, if it is installed, must ask no metadata server
os.environ["AUTOPAR_VERIFY_ALL"] = "1"
os.environ["KERAS_BACKEND"] = "jax"
jax.config.update("jax_platforms", "cpu")
jax.config.update("jax_num_cpu_devices", 8)


@pytest.fixture
def mesh():
    return make_mesh(data=2, model=4)


@pytest.fixture
def searches(monkeypatch):
    """Grows by one for each search."""
    made, find = [], request.find_plan
    monkeypatch.setattr(request, "find_plan", lambda *args: made.append(args) or find(*args))
    return made


@pytest.fixture(scope="module")
def quick_compilation():
    """These programs are tiny and run once. XLA's graph passes, and so the collectives, stay."""
    before = jax.config.values["jax_disable_most_optimizations"]
    jax.config.update("jax_disable_most_optimizations", True)
    yield
    jax.config.update("jax_disable_most_optimizations", before)


@pytest.hookimpl(wrapper=True)
def pytest_runtest_makereport(item):
    """A test with transformers or Keras runs only when asked for, so a skip would hide a fault."""
    report = yield
    if report.skipped and any(map(item.get_closest_marker, ("transformers", "keras"))):
        report.outcome, report.longrepr = "failed", report.longrepr[-1]
    return report
