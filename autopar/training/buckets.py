"""Checks every record before the first step, and picks the few shapes that batches will have."""

import itertools
from collections.abc import Callable
from concurrent.futures import ThreadPoolExecutor

import jax
import numpy as np
from numpy.typing import NDArray

from autopar.models import qwen2_vl as qwen
from autopar.training.hosts import gather, together

MOST_BUCKETS = 4
_ROUND = 1024  # records that a host checks before it hears of a fault that another has found


def measure_all(
    processor: qwen.Processor, data: qwen.Conversations, advance: Callable[[int], None]
) -> NDArray[np.int32]:
    """The `Sizes` that each record needs, as rows. The hosts share the work."""
    hosts, sizes = jax.process_count(), np.zeros((len(data), 3), np.int32)
    with ThreadPoolExecutor(4) as threads:
        for start in range(0, len(data), _ROUND * hosts):
            numbers = range(start, min(start + _ROUND * hosts, len(data)))
            with together():
                own = numbers[jax.process_index() :: hosts]
                found = list(threads.map(lambda number: processor.measure(data[number]), own))
            for host, theirs in enumerate(gather(found)):
                sizes[numbers[host::hosts]] = np.reshape(theirs, (-1, 3))
            advance(len(numbers))
    return sizes


def choose_buckets(needs: NDArray[np.int32], batch: int) -> list[qwen.Sizes]:
    """At most `MOST_BUCKETS` shapes, each holding the one before, with the least padding expected.

    A bucket holds every record whose text fits in it, so a batch's longest record picks its bucket.
    """
    lengths, counts = np.unique(needs[:, 0], return_counts=True)
    shapes = np.array([needs[needs[:, 0] <= length].max(axis=0) for length in lengths])
    fits = (counts.cumsum() / len(needs)) ** batch  # the chance that a whole batch does

    def padded(chosen: list[int]) -> float:
        return float(np.diff(fits[chosen], prepend=0) @ shapes[chosen, :2].sum(axis=1))

    last = len(lengths) - 1
    others = itertools.combinations(range(last), min(last, MOST_BUCKETS - 1))
    best = min(([*smaller, last] for smaller in others), key=padded)
    return [qwen.Sizes(*shape) for shape in shapes[best].tolist()]
