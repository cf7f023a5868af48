import jax
import pytest
from jax.sharding import AxisType

AUTO, EXPLICIT = AxisType.Auto, AxisType.Explicit
AXIS_TYPES = {"auto": (AUTO, AUTO), "explicit": (EXPLICIT, EXPLICIT), "mixed": (EXPLICIT, AUTO)}


@pytest.fixture(params=AXIS_TYPES)
def any_mesh(request):
    return jax.make_mesh((2, 4), ("data", "model"), AXIS_TYPES[request.param])


@pytest.fixture
def compilations():
    """Grows by one for each program that XLA compiles."""
    made = []

    def listen(event, seconds, **about):
        if event.endswith("backend_compile_duration"):
            made.append(about.get("fun_name"))

    jax.monitoring.register_event_duration_secs_listener(listen)
    yield made
    jax.monitoring.unregister_event_duration_listener(listen)
