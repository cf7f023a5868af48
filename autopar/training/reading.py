"""How a run reads its records, and what it says of them before the first step."""

from collections.abc import Iterator
from typing import NamedTuple

import numpy as np

from autopar.models import Conversations, Processor
from autopar.models.common.data.template import CHATML
from autopar.training.corpus import Corpus, Survey, survey
from autopar.training.display import counted, say
from autopar.training.job import Job

PICTURE_TOKENS = 1280  # the most, unless --max-pixels is given. Qwen's own files allow 16,384


class Reading(NamedTuple):
    """What `Processor` is given. A checkpoint notes it, so that a run goes on as it began."""

    max_pixels: int | None
    built_in_template: bool = False

    @classmethod
    def of(cls, job: Job) -> "Reading":
        if job.max_pixels:
            return cls(job.max_pixels)
        own = Processor(job.model)
        most = PICTURE_TOKENS * (own.pixels_per_token or 0)
        return cls(most if (own.pixel_limit or 0) > most else None)

    def processor(self, job: Job) -> Processor:
        return Processor(
            job.model,
            max_pixels=self.max_pixels,
            max_tokens=job.max_tokens,
            chat_template=CHATML if self.built_in_template else None,
        )


class Records(NamedTuple):
    training: Corpus
    evaluation: Corpus | None
    skipped: int
    unused: list[str]


def read_records(job: Job, processor: Processor, data: Conversations, found: Survey) -> Records:
    """Sets the records for evaluation apart, and says what there is."""
    training, held = Corpus.of(processor, data, found), None
    skipped, unused = len(data) - len(training), found.unused
    if job.eval_fraction:
        training, held = training.split(job.eval_fraction, job.seed)
    elif job.eval_data:
        other = Conversations(job.eval_data, job.image_root)
        theirs = survey(processor, other, job.skip_long)
        held = Corpus.of(processor, other, theirs)
        skipped, unused = skipped + len(other) - len(held), sorted({*unused, *theirs.unused})
    records = Records(training, held, skipped, unused)
    for line in _findings(job, processor, records):
        say(line)
    return records


def _findings(job: Job, processor: Processor, records: Records) -> Iterator[str]:
    yield f"Training on {records.training}."
    if records.evaluation:
        yield f"Evaluating on {records.evaluation}."
    if job.skip_long:
        yield f"Skipped {counted(records.skipped, 'record')} over {processor.max_tokens:,} tokens."
    if records.unused:
        yield f"These fields of the records are not used: {', '.join(records.unused)}."
    if shrunk := records.training.total.shrunk:
        yield (
            f"Shrinking {counted(shrunk, 'picture')} to {processor.pixel_limit:,} pixels. "
            "--max-pixels sets that limit."
        )


def outliers(corpus: Corpus, records_a_row: float) -> Iterator[str]:
    """Names the few records that make the largest shape much larger than the others need."""
    fixes = ("--max-tokens {} --skip-long leaves them out", "A lower --max-pixels shrinks them")
    for needs, unit, fix in zip(corpus.needs.T, ("tokens", "patches"), fixes, strict=False):
        usual = max(
            int(np.quantile(needs, 0.95, method="lower")), round(records_a_row * needs.mean())
        )
        if needs.max() > 1.5 * usual > 0:
            count = counted(int((needs > usual).sum()), "record")
            yield (
                f"The run's memory is set by {count} of over {usual:,} {unit}. The longest has "
                f"{needs.max():,}: {corpus.origin(int(needs.argmax()))}. {fix.format(usual)}."
            )
