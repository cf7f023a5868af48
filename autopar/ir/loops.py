"""What is noted of a while loop. These are not plain parameters, so no fingerprint has them."""

from __future__ import annotations

from dataclasses import dataclass
from typing import Literal

ASSUMED = 1000  # iterations of a loop of unknown length, so that it is laid out as a long one


@dataclass(frozen=True)
class Iterations:
    """A loop's `_iterations`: how often forecasts take it to run."""

    count: int
    source: Literal["bound", "given", "assumed"]


@dataclass(frozen=True)
class Batched:
    """A vmapped loop's `_batched`. It runs while any example does, and leaves the others as they
    are. So many leading dimensions of every carry are the examples."""

    rank: int
