"""Keeps the hosts in step: what one of them learns, or fails at, all of them learn."""

import contextlib
import json
import signal
import threading
from collections.abc import Callable, Iterator
from typing import Any

import jax

from autopar.errors import AutoparError
from autopar.hosts import all_gather


class Stopped(AutoparError):
    """A signal asked the run to end."""


def gather(value: Any = None) -> list[Any]:
    """Every host's `value`, which is anything that JSON can hold. All hosts must call this."""
    return _exchange(value, None)


@contextlib.contextmanager
def together() -> Iterator[None]:
    """Waits for all hosts at the end of the block, and raises on all if one raised in it.

    That goes for `AutoparError` and `OSError`. Blocks may nest. A host that fails skips the rest of
    its block, so work on the mesh must come first in a block, or directly after another's end.
    """
    try:
        yield
    except (AutoparError, OSError) as error:
        if getattr(error, "on_all_hosts", False):
            raise
        _exchange(None, error)
    else:
        gather()


def _exchange(value: Any, error: Exception | None) -> list[Any]:
    """Values and errors take the same way, so a host that fails meets the others at any call."""
    message = {} if value is None else {"value": value}
    if error is not None:
        message = {"error": str(error), "stopped": isinstance(error, Stopped)}
    messages = [message] if jax.process_count() == 1 else _all_gather(message)
    failed = [host for host, theirs in enumerate(messages) if "error" in theirs]
    if not failed:
        return [theirs.get("value") for theirs in messages]
    if not isinstance(shared := error, AutoparError):
        host = jax.process_index() if error else failed[0]
        kind = Stopped if messages[host]["stopped"] else AutoparError
        shared = kind(messages[host]["error"] + ("" if error else f" (on host {host})"))
        shared.__cause__ = error
    vars(shared)["on_all_hosts"] = True
    raise shared


def _all_gather(message: dict[str, Any]) -> list[dict[str, Any]]:
    texts = all_gather(jax.devices(), json.dumps(message).encode() if message else b"")
    return [json.loads(text or b"{}") for text in texts.values()]


@contextlib.contextmanager
def stop_signals() -> Iterator[Callable[[], bool]]:
    """Puts off SIGTERM and Ctrl-C. Gives a function that tells whether any host has had one.

    All hosts must call that function together. A second Ctrl-C interrupts at once.
    """
    received: list[int] = []

    def note(number: int, _: object) -> None:
        if number == signal.SIGINT and number in received:
            raise KeyboardInterrupt
        received.append(number)

    with contextlib.ExitStack() as stack:
        if threading.current_thread() is threading.main_thread():  # no other may have handlers
            for number in (signal.SIGTERM, signal.SIGINT):
                usual = signal.signal(number, note)
                stack.callback(signal.signal, number, signal.SIG_DFL if usual is None else usual)
        yield lambda: any(gather(True if received else None))
