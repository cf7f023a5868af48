"""1F1B gives one device's values, holds few micro-batches, or says why it cannot be."""

import re

import jax
import jax.numpy as jnp
import numpy as np
import optax
import pytest
from jax import lax
from jax.sharding import AbstractMesh
from jax.sharding import PartitionSpec as P

import autopar as ap
from autopar.transforms.pipeline.schedule import Alternating, timetable
from benchmarks import scanned
from tests.support import floats, ints, make_mesh
from tests.transforms.staged import (
    ROWS,
    TOKENS,
    WIDTH,
    batch,
    block,
    checked,
    gradient_of,
    through,
    weights,
)

pytestmark = pytest.mark.usefixtures("quick_compilation")

FOUR = ap.Pipeline("stage", 4, 1, "1f1b")


@pytest.mark.parametrize("stages", [2, 3, 8])
@pytest.mark.parametrize("repeats", [1, 2, 3])
def test_the_table_keeps_each_micro_batch_in_order_and_its_residuals_safe(stages, repeats):
    for count in (1, stages, 3 * stages + 1, 8 * stages):
        table = Alternating("stage", stages, count, repeats, stages * repeats)
        forward, backward = timetable(table, False), timetable(table, True)
        for number in range(count):
            groups = [
                (turn * count + number, at) for turn in range(repeats) for at in range(stages)
            ]
            there, back = (
                [[*x[:, at]].index(job) for job, at in groups] for x in (forward, backward)
            )
            assert set(np.diff(there)) == {1} and set(np.diff(back)) == {-1}
            assert there[-1] == back[-1]
        for stage, places in enumerate(table.places()):
            kept = {}
            for begins, ends in zip(forward[:, stage], backward[:, stage], strict=True):
                if begins >= 0:
                    assert kept.setdefault(places.flat[begins], begins) == begins
                if ends >= 0:
                    assert kept.pop(places.flat[ends]) == ends
    assert stages <= table.held < 2 * stages
    assert table.bubble == pytest.approx((stages - 1) / (repeats * count + stages - 1))


@pytest.mark.parametrize(
    ("layers", "stages", "count", "repeats"),
    [(4, 2, 8, 1), (7, 2, 4, 2), pytest.param(12, 4, 2, 3, marks=pytest.mark.slow)],
)
def test_values_and_gradients(layers, stages, count, repeats):
    mesh, pipeline = make_mesh(stage=stages, data=2), ap.Pipeline("stage", count, repeats, "1f1b")
    plan = checked(gradient_of(), (weights(layers), batch(16)), mesh, pipeline)
    assert plan.summary()["pipeline"]["schedule"] == "1f1b"


@pytest.mark.parametrize("repeats", [1, pytest.param(2, marks=pytest.mark.slow)])
def test_a_masked_loss_with_a_tied_head_a_penalty_and_metrics(repeats):
    def loss(params, ids, mask, key):
        def layer(carry, w):
            (x, key, penalty), (key, own) = carry, jax.random.split(carry[1])
            y = block(x, w) * jax.random.bernoulli(own, 0.8, x.shape) * mask[..., None]
            return (y, key, penalty + (y * y).mean()), y[:, 0]

        start = params["embed"][ids], key, np.float32(0)
        (x, _, penalty), firsts = lax.scan(layer, start, params["layers"])
        logits = x @ params["embed"].T
        each = optax.softmax_cross_entropy_with_integer_labels(logits, jnp.roll(ids, -1, 1))
        total = (each * mask).sum() / mask.sum() + 0.1 * penalty
        return total, (x, firsts, logits.max(), each)

    args = weights(4), ints(0, WIDTH, ROWS, TOKENS), floats(ROWS, TOKENS) > -0.5, jax.random.key(0)
    step, pipeline = (
        jax.value_and_grad(loss, has_aux=True),
        ap.Pipeline("stage", 4, repeats, "1f1b"),
    )
    checked(step, args, make_mesh(stage=2, data=2), pipeline)


@pytest.mark.slow
@pytest.mark.parametrize("stacked", [True, False], ids=["scanned", "unrolled"])
def test_with_recomputation_and_accumulation(stacked):
    step = gradient_of(differentiate=lambda loss: ap.ops.grad_merge(loss, 2))
    args, mesh = (weights(4, stacked), batch(16)), make_mesh(stage=2, data=2)
    assert checked(step, args, mesh, FOUR, memory_limit="min").recomputed


@pytest.mark.slow
def test_all_that_a_scan_can_carry_read_and_stack():
    def loss(params, shared, x, lengths):
        def layer(carry, sliced):
            (x, count, average), (w, bias) = carry, sliced
            y = block(x + bias, w) @ shared * lengths[:, None, None] / count
            stacked = y[:, 0], (y * y).sum(), w["gain"] + 1
            return (jnp.tanh(y), count + 1, 0.9 * average + y.mean((0, 1))), stacked

        biases = floats(3, ROWS, 1, WIDTH) * shared[0, 0]
        start = x @ params["embed"], 1, shared[0]
        ends, ys = lax.scan(layer, start, (params["layers"], biases), reverse=True)
        return (ends[0] ** 2).mean() + ends[2].sum() + sum(y.mean() for y in ys), (ends, ys)

    args = weights(3), floats(WIDTH, WIDTH) / 3, batch(), floats(ROWS)
    checked(jax.value_and_grad(loss, (0, 1, 3), has_aux=True), args, make_mesh(stage=2), FOUR)


@pytest.mark.slow
def test_with_fsdp_and_tensor_parallelism():
    layers = {"gain": P("stage"), "up": P("stage", "data", "model")}
    specs = {"embed": None, "head": None, "layers": layers | {"down": P("stage", "model", "data")}}
    options = {"in_specs": (specs, P("data")), "strategy": "propagate"}
    mesh = make_mesh(stage=2, data=2, model=2)
    checked(gradient_of(), (weights(4), batch()), mesh, FOUR, **options)


@pytest.mark.slow
def test_values_that_are_computed_again_around_the_layers_do_not_hold_them_up():
    def loss(params, x):
        scale = jax.checkpoint(lambda w: jnp.sin(w).sum(0))(params["embed"])
        x = through(lambda x, w: block(x * scale, w), x, params["layers"])
        return jax.checkpoint(lambda x, w: (jnp.tanh(x @ w) ** 2).mean())(x, params["head"])

    checked(jax.grad(loss), (weights(2), batch()), make_mesh(stage=2), FOUR, memory_limit="min")


def contrastive(params, x):
    rows = through(block, x, params["layers"]).mean(1)
    return jax.nn.logsumexp(rows @ rows.T, 1).mean()


def centred(params, x):
    return through(block, x, params["layers"]).var()


@pytest.mark.parametrize(
    ("step", "reason"),
    [
        (jax.grad(contrastive), r"at .*test_1f1b.py:\d+ needs the whole batch"),
        (jax.grad(centred), r"at .*test_1f1b.py:\d+ needs the whole batch"),
        (centred, "once forwards and once backwards"),
    ],
    ids=["contrastive", "variance", "no gradient"],
)
def test_a_loss_of_the_whole_batch_is_refused_with_its_line(step, reason):
    staged = ap.parallelize(step, AbstractMesh((2,), ("stage",)), pipeline=FOUR)
    with pytest.raises(ap.AutoparError, match=f"{reason}.*gpipe"):
        staged.plan(weights(4), batch())


def test_an_unknown_schedule_is_refused():
    with pytest.raises(ap.AutoparError, match="'gpipe', '1f1b' or None"):
        ap.Pipeline("stage", schedule="zero-bubble")


def test_the_planner_takes_it_for_memory_and_the_report_draws_it(tmp_path):
    model = scanned.Scanned(8, 1024, 4096, vocab=4096, batch=24, seq=1024)

    def plan(schedule, **options):
        pipeline, mesh = ap.Pipeline("stage", 24, 1, schedule), AbstractMesh((2,), ("stage",))
        step = ap.parallelize(
            scanned.train_step(), mesh, hardware="h100", pipeline=pipeline, **options
        )
        return step.plan(*model.abstract_arguments())

    roomy = plan(None)
    tight = plan(None, memory_limit=roomy.peak_bytes // 2)
    assert [x.summary()["pipeline"]["schedule"] for x in (roomy, tight)] == ["plain", "1f1b"]
    assert tight.step_seconds < 1.05 * roomy.step_seconds
    assert re.search(r"stage 0 +01\.2a3b4c.*\n +stage 1 +\.0a1b2c", tight.explain())
    assert "1F1B schedule" in str(tight.html())
    tight.save(tmp_path / "plan.json")
    saved = ap.load_plan(tmp_path / "plan.json")
    assert plan("1f1b", plan=saved).step_seconds == tight.step_seconds
    with pytest.raises(ap.AutoparError, match=r"has Pipeline.*1f1b"):
        plan("gpipe", plan=saved)
