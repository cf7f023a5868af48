"""A progress bar in a terminal, and a line now and then in a log. Only host 0 shows either."""

import contextlib
import logging
import time
from collections.abc import Callable, Iterator

import jax
from rich import progress
from rich.console import Console

_SECONDS_BETWEEN_LINES = 10.0


def say(message: str) -> None:
    if jax.process_index() == 0:
        logging.getLogger("autopar").info(message)


def counted(number: int, noun: str) -> str:
    return f"{number:,} {noun}{'s' * (number != 1)}"


@contextlib.contextmanager
def progress_bar(what: str, done: int, total: int) -> Iterator[Callable[..., None]]:
    """Gives `advance(count, remark="")`."""
    console = Console(stderr=True)
    shown = console.is_interactive and jax.process_index() == 0
    bar = progress.Progress(
        what,
        progress.MofNCompleteColumn(),
        progress.BarColumn(),
        progress.TextColumn("{task.description}", markup=False),
        progress.TimeRemainingColumn(elapsed_when_finished=True),
        console=console,
    )
    task, last_line = bar.add_task("", total=total, completed=done), time.monotonic()

    def advance(count: int, remark: str = "") -> None:
        nonlocal done, last_line
        done += count
        bar.update(task, completed=done, description=remark)
        if not shown and (done == total or time.monotonic() > last_line + _SECONDS_BETWEEN_LINES):
            say(f"{what} {done}/{total}  {remark}".rstrip())
            last_line = time.monotonic()

    with bar if shown else contextlib.nullcontext():
        yield advance
