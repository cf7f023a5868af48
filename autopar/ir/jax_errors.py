"""The one place that reads the text of JAX's errors, for those that have no exported class."""

from __future__ import annotations

import re

from autopar.errors import AutoparError

# A pattern over "ErrorType: message", and what to do. The first that matches counts.
_ADVICE = {
    "^ShardingTypeError": (
        "An array that is closed over keeps its Explicit axes in its type: pass it as an "
        "argument. Code that names Explicit axes needs in_specs that agree with it."
    ),
    "^IndexError.*Tracer": (
        "Use lax.dynamic_slice, or list the argument in static_argnums or static_argnames."
    ),
    "should match the mesh passed to shard_map": (
        "Use one mesh for the shard_map and for parallelize."
    ),
    "in_specs passed to shard_map": (
        "Over Explicit axes, give parallelize in_specs that agree with the shard_map's."
    ),
    "`compiler_options` can only be passed": "Give them to parallelize, as compiler_options=.",
    "^DuplicateSpecError|^ValueError.*(with_sharding_constraint|Resource axis)": "",
}


def advice(error: Exception) -> str | None:
    """None for an error that is not about shardings or traced sizes, which is to pass unchanged."""
    if isinstance(error, AutoparError):
        return None
    text = f"{type(error).__name__}: {error}"
    return next((fix for sign, fix in _ADVICE.items() if re.search(sign, text, re.DOTALL)), None)


def needs_explicit_axes(error: BaseException | None) -> bool:
    return bool(re.search("Explicit|AxisType|axis_types", str(error)))


def lacks_devices(error: Exception) -> bool:
    """Whether a compilation failed for being on an AbstractMesh."""
    return bool(re.search("AbstractMesh|device_assignment", str(error)))


def needs_several_devices(error: Exception) -> bool:
    return bool(re.search("mesh|devices", str(error), re.IGNORECASE))
