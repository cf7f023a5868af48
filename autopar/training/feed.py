"""Streams batches to the mesh. Which records a step gets depends on neither mesh nor hosts."""

import contextlib
import functools
from collections.abc import Iterator
from typing import Any

import numpy as np
from jax.sharding import Mesh, NamedSharding
from numpy.typing import NDArray

from autopar.errors import AutoparError
from autopar.extras import optional_import
from autopar.models import qwen2_vl as qwen
from autopar.training.buckets import choose_buckets
from autopar.training.job import Job
from autopar.training.placement import batch_spec, padded_rows
from autopar.training.rows import from_own_rows, own_rows

Batch = dict[str, Any]

_NO_EXAMPLE = qwen.Example(np.zeros(0, np.int32), np.zeros(0, np.int32))


class Feed:
    """The records are shuffled anew for each pass, and the passes joined into one endless order.

    A position is a place in that order. Every host knows what each record `needs`, so all arrive
    at the same bucket without a word.
    """

    def __init__(
        self,
        job: Job,
        mesh: Mesh,
        processor: qwen.Processor,
        data: qwen.Conversations,
        needs: NDArray[np.int32],
    ) -> None:
        self._job, self._processor, self._data, self._needs = job, processor, data, needs
        self._grain = optional_import("grain", "train")
        self._order = self._grain.MapDataset.range(len(data)).shuffle(job.seed).repeat()
        self.buckets = choose_buckets(needs, job.batch)
        self.sharding, self.rows = NamedSharding(mesh, batch_spec(mesh)), padded_rows(job, mesh)
        self._own = own_rows(self.sharding, self.rows)

    def records(self, position: int) -> list[int]:
        """The numbers of the records in the batch that starts at `position`."""
        return [self._order[position + row] for row in range(self._job.batch)]

    def bucket(self, position: int) -> qwen.Sizes:
        longest = self._needs[self.records(position), 0].max()
        return next(sizes for sizes in self.buckets if sizes.seq >= longest)

    @contextlib.contextmanager
    def batches(self, position: int, count: int) -> Iterator[Iterator[Batch]]:
        """Threads read, decode and place the next batches while a step runs."""
        grain, own = self._grain, len(self._own)
        threads = grain.ReadOptions(num_threads=min(own, 16), prefetch_buffer_size=own)
        stream = (
            grain.MapDataset.range(count * own)
            .map(functools.partial(self._example, position))
            .to_iter_dataset(threads)
            .batch(own, batch_fn=list)
            .map_with_index(functools.partial(self._batch, position))
        )
        ahead = grain.experimental.ThreadPrefetchIterDataset(stream, prefetch_buffer_size=2)
        with contextlib.closing(iter(ahead)) as results:
            yield map(_raise_fault, results)

    # Faults travel as values, so that they arrive in their turn and grain adds nothing to them.
    def _example(self, start: int, index: int) -> qwen.Example | AutoparError:
        step, place = divmod(index, len(self._own))
        if (row := self._own[place]) >= self._job.batch:
            return _NO_EXAMPLE
        number = self._order[start + step * self._job.batch + row]
        try:
            conversation = self._data[number]
            example = self._processor.encode(conversation)
        except AutoparError as error:
            return error
        if (qwen.batch_sizes(self._processor.config, [example]) > self._needs[number]).any():
            return AutoparError(
                f"{conversation.origin}: A picture has grown since it was checked. Run again."
            )
        return example

    def _batch(self, start: int, step: int, examples: list[Any]) -> Batch | AutoparError:
        if faults := [example for example in examples if isinstance(example, AutoparError)]:
            return faults[0]
        sizes = self.bucket(start + step * self._job.batch)
        own = qwen.collate(self._processor.config, examples, sizes=sizes)
        batch: Batch = from_own_rows(self.sharding, self.rows, own)
        return batch


def _raise_fault(result: Batch | AutoparError) -> Batch:
    if isinstance(result, AutoparError):
        raise result
    return result
