"""Fake devices and a mesh for users' tests. Unless asked, it does nothing and imports no JAX."""

from __future__ import annotations

import math
import os
from collections.abc import Mapping
from typing import TYPE_CHECKING

import pytest

if TYPE_CHECKING:
    from jax.sharding import Mesh


def pytest_addoption(parser: pytest.Parser) -> None:
    text = "run JAX on this many fake CPU devices; 0 leaves JAX alone"
    parser.getgroup("autopar").addoption("--fake-devices", metavar="N", help=text)
    parser.addini("fake_devices", text)


def pytest_load_initial_conftests(early_config: pytest.Config) -> None:
    """Before any conftest.py, which may well start JAX."""
    _use_fake_devices(early_config, early_config.known_args_namespace.fake_devices)


def pytest_configure(config: pytest.Config) -> None:
    config.addinivalue_line("markers", "mesh(**sizes): the axes of the `mesh` fixture")
    # Again, since a plugin that a conftest.py names is loaded too late for the hook above.
    _use_fake_devices(config, config.getoption("fake_devices"))


def _use_fake_devices(config: pytest.Config, option: str | None) -> None:
    asked = str(option or config.getini("fake_devices") or 0).strip()
    if not asked.isdecimal():
        raise pytest.UsageError(f"--fake-devices and fake_devices take a count, not {asked!r}.")
    if not (count := int(asked)):
        return
    import jax

    # For the processes that tests start.
    os.environ.update(JAX_PLATFORMS="cpu", JAX_NUM_CPU_DEVICES=str(count))
    try:
        jax.config.update("jax_platforms", "cpu")
        jax.config.update("jax_num_cpu_devices", count)
    except RuntimeError as error:
        raise pytest.UsageError(
            f"JAX has already started, so it cannot have {count} fake devices. Move whatever "
            "uses a device out of the top level of plugins and conftest.py."
        ) from error


@pytest.fixture
def mesh(request: pytest.FixtureRequest) -> Mesh:
    """A Mesh of Auto axes, sized by `@pytest.mark.mesh(data=2, model=4)` or an indirect parameter.

    With neither, all devices lie on the axis `data`.
    """
    import jax

    marker = request.node.get_closest_marker("mesh")
    default = (marker.args or marker.kwargs) if marker else {"data": jax.device_count()}
    sizes = getattr(request, "param", default)
    if not (isinstance(sizes, Mapping) and all(type(n) is int and n > 0 for n in sizes.values())):
        pytest.fail(f"A mesh takes sizes by name, as in mesh(data=2), not {sizes}.", pytrace=False)
    count = math.prod(sizes.values())
    if count > jax.device_count():
        pytest.fail(
            f"The mesh {dict(sizes)} needs {count} devices, but JAX has {jax.device_count()}. "
            f"Run pytest with --fake-devices {count}.",
            pytrace=False,
        )
    types = (jax.sharding.AxisType.Auto,) * len(sizes)
    return jax.make_mesh(tuple(sizes.values()), tuple(sizes), types, devices=jax.devices()[:count])
