"""Shows what a search is doing, once it has run long enough for someone to wonder."""

from __future__ import annotations

import contextlib
import logging
import time
from collections.abc import Callable, Iterator

from rich.console import Console

_QUIET_SECONDS = 2.0


@contextlib.contextmanager
def planning_progress() -> Iterator[Callable[[str], None]]:
    """A spinner in a terminal or a notebook; elsewhere, lines for the `autopar` logger."""
    start, status = time.monotonic(), None
    with contextlib.ExitStack() as stack:

        def report(stage: str) -> None:
            nonlocal status
            elapsed = time.monotonic() - start
            message = f"Planning: {stage} ({elapsed:.0f} s)"
            if elapsed < _QUIET_SECONDS:
                return
            if status is None and (console := Console(stderr=True)).is_interactive:
                status = stack.enter_context(console.status(message))
            if status is None:
                logging.getLogger("autopar").info(message)
            else:
                status.update(message)

        yield report
