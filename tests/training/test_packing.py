"""Which records a step has, and how they are packed into rows."""

import itertools
import json
from dataclasses import replace

import jax
import numpy as np
import pytest
from PIL import Image

from autopar import AutoparError, models
from autopar.training.buckets import Buckets, row_counts
from autopar.training.corpus import Corpus, survey
from autopar.training.dealing import deal, row_loads
from autopar.training.feed import batches
from tests.support import make_mesh


def make_corpus(job):
    processor = models.Processor(job.model, max_pixels=400 * 400)
    data = models.Conversations(job.data)
    return Corpus.of(processor, data, survey(processor, data, skip_long=False))


def take(steps, count):
    return list(itertools.islice(steps, count))


def mixed_needs(rng, count):
    """0 to 4 pictures of 16 to 400 tokens, in records of 200 to 2,000."""
    pictures = rng.integers(0, 5, count)
    shown = np.array([rng.integers(16, 400, n).sum() for n in pictures])
    return np.stack(
        [np.maximum(rng.integers(200, 2001, count), shown + 50), 4 * shown, pictures], 1
    )


def test_a_steps_records_depend_on_seed_and_position_alone(job):
    corpus = make_corpus(job)
    steps = take(corpus.steps(3, seed=0), 8)
    passes = np.reshape(steps, (6, 4))
    assert (np.sort(passes) == np.arange(4)).all() and len(np.unique(passes, axis=0)) > 1
    assert take(corpus.steps(3, seed=1), 8) != steps
    assert take(corpus.steps(3, seed=0, position=6), 6) == steps[2:]


def test_held_out_records_are_never_trained_on(job):
    rest, held = make_corpus(job).split(0.3, seed=0)
    assert len(held) == 1 and sorted([*rest.numbers, *held.numbers]) == [0, 1, 2, 3]
    with pytest.raises(AutoparError, match="leaves none to train on"):
        make_corpus(job).split(0.9, seed=0)


@pytest.mark.parametrize("rows", [1, 2, 8])
def test_a_batch_holds_every_label_of_its_records(job, rows):
    corpus = make_corpus(job)
    steps = take(corpus.steps(3, seed=0), 2)
    with batches(corpus, Buckets(corpus.needs, steps, rows, 4), make_mesh(data=rows), steps) as new:
        for records, batch in zip(steps, jax.device_get(list(new)), strict=True):
            labels = np.concatenate([corpus.example(record).labels for record in records])
            assert len(targets := batch["targets"]) == rows
            assert sorted(targets[targets >= 0]) == sorted(labels[labels >= 0])


@pytest.mark.parametrize("grows", [False, True])
def test_a_picture_that_changes_during_the_run_is_named_in_its_turn(job, grows):
    for path in job.data.parent.glob("pictures/*"):
        Image.new("RGB", (56, 56)).save(path)
    corpus = make_corpus(replace(job, batch=1))
    steps = take(corpus.steps(1, seed=0), 4)
    (number,) = steps[2]
    path = job.data.parent / json.loads(job.data.read_text().splitlines()[number])["images"][0]
    path.unlink()
    if grows:
        Image.new("RGB", (300, 300)).save(path)
    with batches(corpus, Buckets(corpus.needs, steps, 1, 4), make_mesh(data=1), steps) as coming:
        next(coming), next(coming)
        with pytest.raises(AutoparError, match=f"captions.jsonl, line {number + 1}: "):
            next(coming)


@pytest.mark.parametrize("seed", range(3))
def test_tokens_and_patches_are_both_dealt_evenly(seed):
    needs = mixed_needs(np.random.default_rng(seed), 128)[:, :2]
    loads = row_loads(needs, deal(needs, 8), 8)
    assert (loads.sum(axis=0) == needs.sum(axis=0)).all()
    assert (loads.max(axis=0) < 1.01 * loads.mean(axis=0)).all()


def test_steps_outside_the_sample_are_padded_by_a_tenth_at_most():
    rng = np.random.default_rng(0)
    needs = mixed_needs(rng, 3000)
    steps = [rng.choice(3000, 128, replace=False).tolist() for _ in range(180)]
    sample, later = steps[:128], steps[128:]
    buckets = Buckets(needs, sample, row_counts(needs, sample, 8)[0], 4)
    assert len(buckets.shapes) <= 8 and max(buckets.padding(later)) <= 0.1
    assert {buckets.pack(records).sizes for records in later} <= set(buckets.shapes)


@pytest.mark.parametrize("seed", range(5))
def test_any_step_gets_a_shape_that_holds_it(seed):
    rng = np.random.default_rng(seed)
    needs = np.int32(2 ** rng.integers((6, 6, 0), (16, 15, 7), (200, 3)))
    buckets = Buckets(needs, rng.integers(0, 200, (16, 12)).tolist(), 2, 4)
    for records in [*rng.integers(0, 200, (8, 12)).tolist(), [int(needs[:, 0].argmax())] * 12]:
        rows, sizes = buckets.pack(records)
        assert sorted(itertools.chain(*rows)) == sorted(records)
        assert all((needs[row].sum(axis=0) <= sizes).all() for row in rows)


def test_rare_long_records_do_not_pad_the_common_ones():
    needs = np.int32([(128, 64, 1)] * 10_000 + [(2**power, 64, 1) for power in range(8, 16)])
    sample = np.arange(512).reshape(64, 8).tolist()
    assert Buckets(needs, sample, 8, 4).pack(sample[0]).sizes.seq == 128
