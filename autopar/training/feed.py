"""Streams packed batches to the mesh."""

import contextlib
import itertools
from collections import deque
from collections.abc import Iterable, Iterator, Sequence
from concurrent.futures import ThreadPoolExecutor
from typing import Any

from jax.sharding import Mesh, NamedSharding

from autopar import models
from autopar.training.buckets import Buckets
from autopar.training.corpus import Corpus
from autopar.training.placement import batch_spec
from autopar.training.rows import from_own_rows, own_rows

Batch = dict[str, Any]

_AHEAD = 2  # batches


@contextlib.contextmanager
def batches(
    corpus: Corpus, buckets: Buckets, mesh: Mesh, steps: Iterable[Sequence[int]]
) -> Iterator[Iterator[Batch]]:
    """A batch for each step's records. Threads read, decode and place the next while one runs.

    Every host knows what each record needs, so all pack alike without a word, and each decodes
    only its own rows. A fault is raised when its batch is due.
    """
    sharding = NamedSharding(mesh, batch_spec(mesh))
    own = own_rows(sharding, buckets.rows)
    packer, readers = ThreadPoolExecutor(1, "batch"), ThreadPoolExecutor(16, "record")

    def make(records: Sequence[int]) -> Batch:
        rows, sizes = buckets.pack(records)
        reading = [readers.map(corpus.example, rows[row]) for row in own]
        arrays = models.pack(corpus.processor.config, list(map(list, reading)), sizes=sizes)
        batch: Batch = from_own_rows(sharding, buckets.rows, arrays)
        return batch

    def in_turn() -> Iterator[Batch]:
        while ahead:
            ahead.extend(itertools.islice(coming, 1))
            yield ahead.popleft().result()

    coming = (packer.submit(make, records) for records in steps)
    try:
        ahead = deque(itertools.islice(coming, _AHEAD))
        yield in_turn()
    finally:
        for threads in (packer, readers):
            threads.shutdown(cancel_futures=True)
