"""A data set whose records have all been checked, with what each of them holds."""

from __future__ import annotations

from collections.abc import Iterator
from concurrent.futures import ThreadPoolExecutor
from dataclasses import dataclass
from typing import Any, NamedTuple

import jax
import numpy as np
from numpy.typing import NDArray

from autopar.errors import AutoparError
from autopar.extras import optional_import
from autopar.models import Conversations, Example, Processor
from autopar.models.common.data.processor import Counts, TooLong
from autopar.training.display import counted, progress_bar
from autopar.training.hosts import gather, together

_ROUND = 1024  # records that a host checks before it hears of a fault that another has found
_SKIPPED = Counts(*[0] * len(Counts._fields))


class Survey(NamedTuple):
    counts: NDArray[np.int32]  # a row of `Counts` for each record; zeros for one that is too long
    unused: list[str]  # the fields that play no part


def survey(processor: Processor, data: Conversations, skip_long: bool) -> Survey:
    """Checks and counts every record. The hosts share the work."""
    hosts, counts = jax.process_count(), np.zeros((len(data), len(_SKIPPED)), np.int32)
    unused: set[str] = set()

    def count(number: int) -> Counts:
        conversation = data[number]
        unused.update(conversation.unused)
        try:
            return processor.count(conversation)
        except TooLong as error:
            if skip_long:
                return _SKIPPED
            raise AutoparError(f"{error} --skip-long leaves such records out.") from None

    with ThreadPoolExecutor(4) as threads, progress_bar("Checking records", 0, len(data)) as done:
        for start in range(0, len(data), _ROUND * hosts):
            numbers = range(start, min(start + _ROUND * hosts, len(data)))
            with together():
                found = list(threads.map(count, numbers[jax.process_index() :: hosts]))
            for host, theirs in enumerate(gather(found)):
                counts[numbers[host::hosts]] = np.reshape(theirs, (-1, len(_SKIPPED)))
            done(len(numbers))
    return Survey(counts, sorted(set().union(*gather(sorted(unused)))))


@dataclass(frozen=True)
class Corpus:
    """Some of the records of `data`, numbered from 0."""

    processor: Processor
    data: Conversations
    numbers: NDArray[Any]  # in `data`
    counts: NDArray[np.int32]

    @classmethod
    def of(cls, processor: Processor, data: Conversations, found: Survey) -> Corpus:
        if not len(kept := np.flatnonzero(found.counts[:, 0])):
            raise AutoparError(
                f"Every record of {', '.join(map(str, data.paths))} has over "
                f"{processor.max_tokens:,} tokens. Raise --max-tokens, or lower --max-pixels."
            )
        return cls(processor, data, kept, found.counts[kept])

    def __len__(self) -> int:
        return len(self.numbers)

    def __str__(self) -> str:
        total = self.total
        media = [counted(total.pictures, "picture")] * bool(self.processor.config.vision)
        media += [counted(total.videos, "video")] * bool(total.videos)
        parts = [counted(len(self), "record"), *media, counted(total.tokens, "token")]
        return f"{', '.join(parts)} and {counted(total.labels, 'label')}"

    @property
    def total(self) -> Counts:
        return Counts(*self.counts.sum(axis=0, dtype=np.int64).tolist())

    @property
    def needs(self) -> NDArray[np.int32]:
        """The tokens, patches and segments of each record."""
        return self.counts[:, :3]

    @property
    def segment_lengths(self) -> tuple[int, int]:
        """How long a token's record is, and a patch's picture or frame, on average."""
        tokens, patches, segments = self.needs.T.astype(float)
        own = (patches**2 / np.maximum(segments, 1)).sum() / max(patches.sum(), 1)
        return round((tokens**2).sum() / tokens.sum()), max(round(own), 1)

    def origin(self, record: int) -> str:
        return self.data.origin(self.numbers[record])

    def example(self, record: int) -> Example:
        example = self.processor.encode(self.data[self.numbers[record]])
        media = (*example.images, *example.videos)
        patches = sum(len(item.pixel_values) for item in media)
        found = (len(example.input_ids), patches, sum(item.grid[0] for item in media))
        if (self.needs[record] < found).any():
            raise AutoparError(
                f"{self.origin(record)}: A picture has grown since it was checked. Run again."
            )
        return example

    def split(self, fraction: float, seed: int) -> tuple[Corpus, Corpus]:
        """Most of the records, and a random `fraction` of them."""
        if (count := max(round(fraction * len(self)), 1)) >= len(self):
            raise AutoparError(
                f"--eval-fraction {fraction} of {counted(len(self), 'record')} leaves none to "
                "train on. Lower it, or give --eval-data."
            )
        held = np.zeros(len(self), bool)
        held[next(self.steps(count, seed))] = True
        rest, own = (
            Corpus(self.processor, self.data, self.numbers[mask], self.counts[mask])
            for mask in (~held, held)
        )
        return rest, own

    def steps(self, batch: int, seed: int, position: int = 0) -> Iterator[list[int]]:
        """Each step's records, without end. They depend on neither the mesh nor the hosts.

        The records are shuffled anew for each pass, and `position` is a place in the joined passes.
        """
        order = optional_import("grain", "train").MapDataset.range(len(self)).shuffle(seed).repeat()
        while True:
            yield [order[position + place] for place in range(batch)]
            position += batch
