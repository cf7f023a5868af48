"""Holds a caller's own memory limit against the compiler, where the forecast is least sure."""

from __future__ import annotations

import dataclasses
import math
from collections.abc import Mapping
from typing import Any

from jax.sharding import Mesh

from autopar.api.arguments import Call, Selection
from autopar.api.contexts import is_staging
from autopar.api.executable import Executable
from autopar.api.request import Request
from autopar.effort import EFFORT
from autopar.explain.fit import TIGHTEST, DoesNotFit
from autopar.layouts.devices import compiles_only, platform_of
from autopar.layouts.layout import Layout
from autopar.plan.plan import Plan
from autopar.sizes import format_bytes

_SAFE_SHARE = 1 / 4  # of the limit: no forecast has been seen to fall short by as much


def within_limit(
    request: Request,
    static: Selection,
    call: Call,
    arrived: Mapping[int, Layout],
    earlier: Plan | None,
) -> Executable:
    """Searches again for less, for as long as the compiled program exceeds the limit."""
    executable = Executable(request, static, call, arrived, earlier)
    limit, least = request.settings.memory_limit, math.inf
    if not _should_compile(request, executable):
        return executable
    held_by: dict[str, int] = {}
    for attempts_left in reversed(range(EFFORT.compilations)):
        plan = executable.plan
        if executable.digest not in held_by:
            held_by[executable.digest] = _compiled_bytes(executable)
        if (held := held_by[executable.digest]) <= limit:
            return executable
        least, aimed = min(least, held), limit - request.overrun
        if aimed <= TIGHTEST or not attempts_left:
            break
        # Arguments are known to the byte. The rest is taken to fall short by the same ratio again.
        known = plan._usage.arguments
        aim = known + (min(plan.peak_bytes, aimed) - known) * (limit - known) / (held - known)
        overrun = limit - aim if attempts_left > 1 else limit
        request = dataclasses.replace(request, overrun=overrun)
        executable = Executable(request, static, call, arrived, None)
    raise DoesNotFit(
        f"No plan fits in {format_bytes(limit)} for each device. The smallest peak reached, as "
        f"compiled, is {format_bytes(least)} ({least} bytes).",
        f" The compiler holds more than the forecast of {format_bytes(plan.peak_bytes)}. "
        "Raise memory_limit, or use smaller inputs or more devices.",
        limit,
    )


def _should_compile(request: Request, executable: Executable) -> bool:
    """It takes the hardware's own compiler. Hosts may have to compile together, and one host
    alone may ask for a plan."""
    mesh, limit, hardware = request.mesh, request.settings.memory_limit, request.settings.hardware
    if not isinstance(mesh, Mesh) or request.saved or is_staging() or not executable.reusable:
        return False
    device = mesh.devices.flat[0]
    alone = compiles_only(device) or not mesh.is_multi_process
    is_near = TIGHTEST < _SAFE_SHARE * limit < executable.plan.peak_bytes
    is_own = limit < hardware.memory_bytes
    return is_own and is_near and alone and platform_of(device) == hardware.platform


def _compiled_bytes(executable: Executable) -> int:
    """XLA for CPU allocates all of its temporaries at once, with the gaps between them."""
    memory: Any = executable.trace().lower().compile().memory_analysis()
    if executable.plan.hardware.platform != "cpu":
        return int(memory.peak_memory_in_bytes)
    ends = memory.argument_size_in_bytes + memory.output_size_in_bytes - memory.alias_size_in_bytes
    return int(ends + memory.temp_size_in_bytes)
