"""Shows what planning is doing, once it has run long enough for someone to wonder."""

from __future__ import annotations

import contextlib
import contextvars
import logging
import threading
import time
from collections.abc import Callable, Iterator

from rich.console import Console

_QUIET_SECONDS = 1.0
_REPEAT_SECONDS = 10.0  # between two lines of a log about the same stage

Progress = Callable[[str], None]


@contextlib.contextmanager
def planning_progress() -> Iterator[Progress]:
    """A spinner in a terminal or a notebook; elsewhere, lines for the `autopar` logger.

    A thread shows it, since one stage can take all the time.
    """
    start, stages, done = time.monotonic(), ["tracing"], threading.Event()

    def message() -> str:
        return f"Planning: {stages[-1]} ({time.monotonic() - start:.0f} s)"

    def show() -> None:
        if done.wait(_QUIET_SECONDS):
            return
        if (console := Console(stderr=True)).is_interactive:
            with console.status(message()) as status:
                while not done.wait(0.2):
                    status.update(message())
            return
        while not done.is_set():
            logging.getLogger("autopar").info(message())
            stage, since = stages[-1], time.monotonic()
            while stages[-1] == stage and time.monotonic() - since < _REPEAT_SECONDS:
                if done.wait(0.2):
                    return

    # A notebook finds the cell to write to in the context.
    thread = threading.Thread(target=contextvars.copy_context().run, args=(show,), daemon=True)
    thread.start()
    try:
        yield stages.append
    finally:
        done.set()
        thread.join()
