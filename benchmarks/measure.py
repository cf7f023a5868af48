"""Times train steps, and prints Markdown tables."""

from __future__ import annotations

import time
from collections.abc import Callable, Sequence
from typing import Any

import jax
import numpy as np

from autopar.selftest.timing import Trainer


class Training(Trainer):
    """A train step from its first call on. `first` includes tracing, planning and compiling."""

    def __init__(self, step: Any, args: Any, shardings: Callable[[], Any]) -> None:
        jax.clear_caches()
        start = time.perf_counter()
        super().__init__(step, args, shardings())
        self()
        self.first = time.perf_counter() - start

    def check_against(self, other: Training) -> None:
        np.testing.assert_allclose(self.losses[:4], other.losses[:4], rtol=1e-3)


def table(title: str, columns: Sequence[str]) -> Callable[..., None]:
    """Prints the head, and returns a function that prints a row."""

    def row(*cells: object) -> None:
        print("| " + " | ".join(map(str, cells)) + " |", flush=True)

    print(f"\n### {title}\n")
    row(*columns)
    row(*["---"] * len(columns))
    return row
