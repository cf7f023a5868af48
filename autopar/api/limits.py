"""Holds the memory limit against the compiler, since a forecast may fall short.

JAX keeps what is compiled here, so a plan that fits is not compiled again to be run.
"""

from __future__ import annotations

import dataclasses
import functools
import logging
import math
from collections.abc import Mapping
from typing import Any

import jax
from jax.sharding import Mesh

from autopar import thresholds
from autopar.api.arguments import Selection
from autopar.api.contexts import is_staging
from autopar.api.executable import Executable
from autopar.api.hosts import has_other_hosts, most_of_all_hosts
from autopar.api.request import Request
from autopar.explain.fit import TIGHTEST, DoesNotFit
from autopar.layouts.devices import platform_of
from autopar.layouts.layout import Layout
from autopar.sizes import format_bytes


def checks_when_planning(request: Request) -> bool:
    """A caller's own limit is checked at once, unless hosts would have to compile together. Any
    other check waits until the program has to be compiled anyway."""
    is_own = request.settings.memory_limit < request.settings.hardware.memory_bytes
    return is_own and not has_other_hosts(request.mesh)


def needs_check(request: Request, executable: Executable) -> bool:
    """It takes the hardware's own compiler, and a plan that may be replaced."""
    mesh, limit, hardware = request.mesh, request.settings.memory_limit, request.settings.hardware
    if not isinstance(mesh, Mesh) or request.saved or executable.checked or not executable.reusable:
        return False
    is_near = TIGHTEST < thresholds.UNCHECKED * limit < executable.plan.peak_bytes
    return is_near and platform_of(mesh.devices.flat[0]) == hardware.platform and not is_staging()


def within_limit(
    request: Request, static: Selection, executable: Executable, arrived: Mapping[int, Layout]
) -> Executable:
    """Searches again for less, for as long as the compiled program exceeds the limit."""
    limit, held_by = request.settings.memory_limit, dict[str, float]()
    for attempts_left in reversed(range(thresholds.COMPILATIONS)):
        plan, digest = executable.plan, executable.digest
        if digest not in held_by:
            measure = functools.partial(_compiled_bytes, executable)
            held_by[digest] = most_of_all_hosts(plan.mesh, f"{digest} within {limit}", measure)
        if (held := held_by[digest]) <= limit:
            executable.checked = True
            return executable
        aimed = limit - request.overrun
        if aimed <= TIGHTEST or not attempts_left:
            break
        if not checks_when_planning(request):  # the caller may have seen the plan that is dropped
            logging.getLogger("autopar").warning(
                "As compiled, the plan for %s does not fit in %s. Planning again for less.",
                *(plan._name or "a function", format_bytes(limit)),
            )
        # Arguments are known to the byte. The rest is taken to fall short by the same ratio again.
        known = plan._usage.arguments
        share = (limit - known) / (held - known) if known < held < math.inf else thresholds.REFUSED
        share /= 2 if attempts_left == 1 else 1  # the last try leaves room to spare
        aim = known + (min(plan.peak_bytes, aimed) - known) * share
        request = dataclasses.replace(request, overrun=limit - aim)
        executable = Executable(request, static, executable.call, arrived, None)
    least = min(held_by.values())
    reached = (
        f"The smallest peak reached, as compiled, is {format_bytes(least)} ({least:.0f} bytes)."
        if least < math.inf
        else "The compiler ran out of memory on every plan that was tried."
    )
    is_own = limit < plan.hardware.memory_bytes
    raise DoesNotFit(
        f"No plan fits in {format_bytes(limit)} for each device. {reached}",
        f" The compiler holds more than the forecast of {format_bytes(plan.peak_bytes)}. "
        f"{'Raise memory_limit, or use' if is_own else 'Use'} smaller inputs or more devices.",
        limit,
    )


def _compiled_bytes(executable: Executable) -> float:
    """Infinite if the compiler refuses the program for its size, as a TPU's does."""
    try:
        memory: Any = executable.trace().lower().compile().memory_analysis()
    except jax.errors.JaxRuntimeError as error:
        if error.error_code_string != "RESOURCE_EXHAUSTED":
            raise
        return math.inf
    if executable.plan.hardware.platform == "tpu":
        return int(memory.peak_memory_in_bytes)
    # Elsewhere XLA allocates all of its temporaries at once, with the gaps between them.
    ends = memory.argument_size_in_bytes + memory.output_size_in_bytes - memory.alias_size_in_bytes
    return int(ends + memory.temp_size_in_bytes)
