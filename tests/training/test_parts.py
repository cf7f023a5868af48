"""The feed, the recipe, the state's layout and the output folder, with nothing large compiled."""

import json
import math
from dataclasses import replace

import jax
import numpy as np
import pytest
from jax.sharding import AbstractMesh, NamedSharding
from jax.sharding import PartitionSpec as P
from PIL import Image

from autopar import AutoparError, training
from autopar.models import qwen2_vl as qwen
from autopar.training.buckets import choose_buckets, measure_all
from autopar.training.display import progress_bar
from autopar.training.feed import Feed
from autopar.training.output import Output
from autopar.training.placement import ParallelStep
from autopar.training.step import Recipe
from tests.support import make_mesh


def make_feed(job, mesh):
    processor = qwen.Processor(job.model, max_pixels=400 * 400)
    data = qwen.Conversations(job.data)
    return Feed(job, mesh, processor, data, measure_all(processor, data, lambda count: None))


def read(feed, position, count):
    with feed.batches(position, count) as batches:
        return [jax.device_get(batch) for batch in batches]


def test_batches_depend_on_seed_and_position_alone(job):
    feed = make_feed(job, make_mesh(data=1))
    order = [number for step in range(8) for number in feed.records(3 * step)]
    passes = np.reshape(order, (6, 4))
    assert (np.sort(passes) == np.arange(4)).all() and len(np.unique(passes, axis=0)) > 1
    reseeded = make_feed(replace(job, seed=1), make_mesh(data=1))
    assert [number for step in range(8) for number in reseeded.records(3 * step)] != order

    padded = read(make_feed(replace(job, merge=2), make_mesh(data=4, model=2)), 6, 2)
    for plain, wide in zip(read(feed, 0, 4)[2:], padded, strict=True):
        assert len(wide["targets"]) == 8 and (wide["targets"][3:] == -100).all()
        jax.tree.map(lambda a, b: np.testing.assert_array_equal(a, b[:3]), plain, wide)


@pytest.mark.parametrize("grows", [False, True])
def test_a_picture_that_changes_during_the_run_is_named_in_its_turn(job, grows):
    for path in job.data.parent.glob("pictures/*"):
        Image.new("RGB", (56, 56)).save(path)
    feed = make_feed(replace(job, batch=1), make_mesh(data=1))
    number = feed.records(2)[0]
    path = job.data.parent / json.loads(job.data.read_text().splitlines()[number])["images"][0]
    path.unlink()
    if grows:
        Image.new("RGB", (300, 300)).save(path)
    with feed.batches(0, 4) as batches:
        next(batches), next(batches)
        with pytest.raises(AutoparError, match=f"captions.jsonl, line {number + 1}: "):
            next(batches)


@pytest.mark.parametrize("seed", range(5))
def test_four_buckets_hold_every_record(seed):
    rng = np.random.default_rng(seed)
    needs = np.int32(2 ** rng.integers((6, 6, 3), (16, 15, 7), (200, 3)))
    buckets = choose_buckets(needs, batch=2)
    assert len(buckets) == 4
    for need in needs:
        assert (next(b for b in buckets if b.seq >= need[0]) >= need).all()


def test_rare_long_records_do_not_pad_the_common_ones():
    needs = np.int32([(128, 64, 8)] * 10_000 + [(2**power, 64, 8) for power in range(8, 16)])
    assert choose_buckets(needs, batch=8)[0].seq == 128


def test_the_rate_warms_up_and_decays_to_a_tenth(job):
    recipe = Recipe(qwen.preset("tiny"), replace(job, lr=1.0, warmup=4, decay_steps=8))
    rates = jax.jit(recipe.rate)(np.array([0, 3, 4, 6, 8, 100]))
    np.testing.assert_allclose(rates, [0.25, 1, 1, 0.55, 0.1, 0.1], rtol=1e-6)


@pytest.mark.slow
def test_no_device_of_a_pod_holds_more_than_a_sliver_of_the_72b_state(job):
    recipe = Recipe(
        qwen.preset("72b"), replace(job, batch=256, merge=4, dtype="bfloat16", hardware="h100")
    )
    step = ParallelStep(recipe, AbstractMesh((16, 8), ("data", "model")), qwen.Sizes(4096, 4096))
    shapes, shardings = jax.tree.leaves(step.state_shapes), jax.tree.leaves(step.state_shardings)
    held = sum(math.prod(s.shard_shape(x.shape)) for x, s in zip(shapes, shardings, strict=True))
    assert held < sum(x.size for x in shapes) / 10
    assert step.plan.peak_bytes <= 80e9 and not step.plan.fallbacks


def test_metrics_are_rewound_to_the_checkpoint(job):
    output = Output(job)
    with output.claim():
        lines = [json.dumps({"step": step, "loss": 1.0}) + "\n" for step in (1, 2, 3)]
        (job.out / "metrics.jsonl").write_text("".join(lines) + '{"step": 4, "lo')
        for step in (4, 2, 0):
            output.rewind_metrics(step)
            assert (job.out / "metrics.jsonl").read_text() == "".join(lines[:step])


def test_kept_sizes_serve_only_the_same_data(job):
    output, sizes = Output(job), np.int32([[64, 128, 8]])
    with output.claim():
        assert output.known_sizes("a") is None
        output.keep_sizes("a", sizes)
        np.testing.assert_array_equal(output.known_sizes("a"), sizes)
        assert output.known_sizes("b") is None
        (path := job.out / "checkpoints/sizes.npz").write_bytes(path.read_bytes()[:50])
        assert output.known_sizes("a") is None


def test_a_second_run_is_kept_out(job):
    with Output(job).claim(), pytest.raises(AutoparError, match="Another run"), Output(job).claim():
        pass
    with Output(job).claim():
        pass


def test_a_terminal_gets_a_bar(monkeypatch, capsys):
    for name, value in {"TTY_COMPATIBLE": "1", "TERM": "xterm", "COLUMNS": "100"}.items():
        monkeypatch.setenv(name, value)
    with progress_bar("Step", 2, 4) as advance:
        advance(1, "loss 0.5000  1,234 tokens/s")
    shown = capsys.readouterr().err
    assert "3/4" in shown and "━" in shown and "loss 0.5000  1,234 tokens/s" in shown


@pytest.fixture
def state():
    split = NamedSharding(make_mesh(data=2, model=4), P("data", "model"))
    values = np.arange(64, dtype=np.float32).reshape(8, 8)
    return {"w": jax.device_put(values, split), "key": jax.random.key(7)}


def test_a_checkpoint_moves_to_another_mesh_with_its_random_key(state, tmp_path):
    checkpoints = training.Checkpoints(tmp_path, keep=2)
    for step in (1, 2, 3):
        checkpoints.save(step, state, {"at": step})
    assert sorted(path.name for path in tmp_path.iterdir()) == ["step_00000002", "step_00000003"]
    assert checkpoints.notes(checkpoints.latest()) == {"at": 3}
    with pytest.raises(AutoparError, match="already holds step 3"):
        checkpoints.save(3, state)
    with pytest.raises(AutoparError, match="plain JSON"):
        checkpoints.save(4, state, {"at": np.int64(4)})

    mesh = make_mesh(x=4)
    shardings = {"w": NamedSharding(mesh, P(None, "x")), "key": NamedSharding(mesh, P())}
    restored = checkpoints.restore(3, state, shardings)
    assert restored["w"].sharding == shardings["w"]
    np.testing.assert_array_equal(restored["w"], state["w"])
    np.testing.assert_array_equal(jax.random.key_data(restored["key"]), [0, 7])


@pytest.mark.filterwarnings("ignore::pytest.PytestUnraisableExceptionWarning")  # reads left over
def test_a_checkpoint_that_is_damaged_or_too_new_is_refused(state, tmp_path):
    checkpoints, whole = training.Checkpoints(tmp_path), NamedSharding(make_mesh(x=1), P())
    checkpoints.save(1, state)
    with pytest.raises(AutoparError, match="Cannot read"):
        checkpoints.restore(1, state | {"w": np.zeros((4, 8), np.float32)}, whole)
    for path in tmp_path.glob("**/d/*"):
        path.write_bytes(b"")
    with pytest.raises(AutoparError, match="delete it to resume"):
        checkpoints.restore(1, state, whole)
    manifest = tmp_path / "step_00000001/manifest.json"
    manifest.write_text(manifest.read_text().replace('"version": 1', '"version": 2'))
    with pytest.raises(AutoparError, match=r"version 2.*Upgrade"):
        checkpoints.restore(1, state, whole)
