"""Runs an op again in the context in which it was written."""

from __future__ import annotations

import contextlib
from typing import Any

from jax.extend import source_info_util

from autopar.program.ir import Origin


def as_written(origin: Origin) -> contextlib.AbstractContextManager[Any]:
    """Carries the user's line and scopes into the compiled program and its profiles."""
    if origin.name_stack is None:
        return contextlib.nullcontext()
    context: contextlib.AbstractContextManager[Any] = source_info_util.user_context(
        origin.traceback, name_stack=origin.name_stack
    )
    return context
