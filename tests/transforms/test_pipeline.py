"""Pipelines give one device's values, hold and send what they should, or say why they cannot be."""

import dataclasses
import json
import re

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from jax import lax
from jax.sharding import AbstractMesh
from jax.sharding import PartitionSpec as P

import autopar as ap
from autopar.selftest import decoder
from autopar.transforms.pipeline.schedule import PipelineSchedule
from benchmarks import pipelines, scanned
from tests.support import floats, make_mesh, sent_bytes
from tests.transforms.staged import (
    ROWS,
    WIDTH,
    batch,
    block,
    checked,
    gradient_of,
    through,
    weights,
)

TWO = ap.Pipeline("stage", 2, 1)


def schedule(plan):
    found = plan.summary()["pipeline"]
    return found and (found["layers"], found["microbatches"], found["repeats"])


def planned(fn, args, pipeline=TWO, shape=None, **options):
    shape = shape or {"stage": 2}
    mesh = AbstractMesh(tuple(shape.values()), tuple(shape))
    return ap.parallelize(fn, mesh, pipeline=pipeline, **options).plan(*args)


@pytest.mark.parametrize("stages", [2, 3, 4, 6])
@pytest.mark.parametrize("repeats", [1, 2, 3, 4])
def test_a_micro_batch_meets_the_groups_in_order_and_one_permute_deals_each_slot(stages, repeats):
    for count in (1, stages, 2 * stages + 1):
        table = PipelineSchedule("stage", stages, count, repeats, stages * repeats)
        met = {number: [] for number in range(count)}
        for tick, stage in np.ndindex(table.ticks, stages):
            turn, number, is_busy = table.work(tick, stage)
            if is_busy:
                met[number].append((tick, turn * stages + stage))
        for ticks, groups in (zip(*pairs, strict=True) for pairs in met.values()):
            assert groups == tuple(range(table.layers)) and len(set(ticks)) == len(ticks)
        if count >= stages:
            assert table.bubble == pytest.approx((stages - 1) / (repeats * count + stages - 1))
    slots = table.slot(np.arange(table.layers))
    for of_device in (*slots.reshape(stages, -1), *slots.reshape(-1, stages).T):
        assert sorted(of_device) == list(range(repeats))


@pytest.mark.parametrize(
    ("layers", "stages", "count", "repeats"),
    [(4, 2, 4, 1), (8, 2, 4, 2), (12, 4, 2, 3), (5, 4, 8, 1), (7, 2, 1, 2)],
)
def test_values_and_gradients(layers, stages, count, repeats):
    mesh, pipeline = make_mesh(stage=stages, data=2), ap.Pipeline("stage", count, repeats)
    plan = checked(gradient_of(), (weights(layers), batch()), mesh, pipeline)
    assert schedule(plan) == (layers, count, repeats)


@pytest.mark.slow
def test_all_that_a_scan_can_carry_read_and_stack():
    def loss(params, shared, x, lengths, key):
        def layer(carry, sliced):
            (x, key, count, penalty, average), (w, bias) = carry, sliced
            key, own = jax.random.split(key)
            y = block(x + bias, w) @ shared * lengths[:, None, None]
            y *= jax.random.bernoulli(own, 0.7, y.shape) / count
            stacked = y[:, 0], (y * y).sum(), w["gain"] + 1
            sums = penalty + (y * y).mean(), 0.9 * average + y.mean((0, 1))
            return (jnp.tanh(y), key, count + 1, *sums), stacked

        biases = floats(3, ROWS, 1, WIDTH) * shared[0, 0]
        start = x @ params["embed"], key, 1, np.float32(0.5), shared[0]
        ends, ys = lax.scan(layer, start, (params["layers"], biases), reverse=True)
        return ends[0].var() + ends[3] + ends[4].sum() + sum(y.mean() for y in ys), (ends, ys)

    args = weights(3), floats(WIDTH, WIDTH) / 3, batch(), floats(ROWS), jax.random.key(0)
    step = jax.value_and_grad(loss, (0, 1, 3), has_aux=True)
    assert schedule(checked(step, args, make_mesh(stage=2, data=2), TWO)) == (3, 2, 1)


def test_what_idle_stages_make_of_zeros_reaches_no_result():
    def layer(x, w):
        return jnp.log(x * x / (x * x).sum(-1, keepdims=True) + 1) @ w["up"] @ w["down"] + x

    checked(gradient_of(layer), (weights(4), batch()), make_mesh(stage=4), TWO)


@pytest.mark.parametrize("stacked", [True, False], ids=["scanned", "unrolled"])
@pytest.mark.parametrize("recomputing", ["checkpoint", "planner", "no"])
@pytest.mark.slow
def test_dropout(stacked, recomputing):
    def loss(params, x, key):
        def layer(x, sliced):
            w, number = sliced
            keep = jax.random.bernoulli(jax.random.fold_in(key, number), 0.5, x.shape)
            return x + block(x, w) * keep

        layers = params["layers"]
        layers = (layers, np.arange(4)) if stacked else list(zip(layers, range(4), strict=True))
        own = jax.checkpoint(layer) if recomputing == "checkpoint" else layer
        return through(own, x @ params["embed"], layers).var()

    args = weights(4, stacked), batch(), jax.random.key(1)
    limit = "min" if recomputing == "planner" else None
    plan = checked(jax.grad(loss), args, make_mesh(stage=2, data=2), TWO, memory_limit=limit)
    assert schedule(plan)[0] == 4 and bool(plan.recomputed) == (recomputing != "no")


def test_unrolled_layers_whose_input_needs_no_gradient():
    def loss(layers, x):
        return through(lambda x, w: jnp.tanh(x @ w), x, layers).mean()

    args = list(floats(4, WIDTH, WIDTH) / 3), floats(ROWS, WIDTH)
    assert schedule(checked(jax.grad(loss), args, make_mesh(stage=4), TWO)) == (3, 2, 1)


@pytest.mark.parametrize("layers", [2, 3])
@pytest.mark.slow
def test_an_unrolled_decoder_with_its_optimizer(layers):
    args = decoder.Decoder(layers, 16, 32, 2, 1, 32, 4, 4).arguments()
    assert schedule(checked(decoder.train_step(), args, make_mesh(stage=2), TWO))[0] == layers


@pytest.mark.slow
def test_weights_are_narrowed_before_they_are_gathered_for_both_passes():
    def narrow(x, w):
        x, w = jax.tree.map(lambda a: a.astype(jnp.bfloat16), (x, w))
        return block(x, w).astype(jnp.float32)

    specs = {"embed": P(), "head": P(), "layers": P("stage", "data")}, P("data")
    options = {"in_specs": specs, "strategy": "propagate", "pipeline": TWO}
    step = ap.parallelize(gradient_of(narrow), make_mesh(stage=2, data=2), **options)
    (params, x), exact = (weights(4), batch()), jax.jit(gradient_of())
    gathers = [c for c in step.plan(params, x).collectives if c.kind == "all-gather"]
    ups = [c for c in gathers if "[2,8,16]" in c.value and "sum" not in c.value]
    assert [c.times for c in ups if "bfloat16" in c.value] == [1]
    ours, theirs, right = (
        f(params, x)[1]["layers"]["up"] for f in (step, jax.jit(gradient_of(narrow)), exact)
    )
    assert np.linalg.norm(ours - right) < 1.5 * np.linalg.norm(theirs - right)


def test_inside_the_users_own_accumulation_gradients_are_still_reduced_once():
    step = gradient_of(differentiate=lambda loss: ap.ops.grad_merge(loss, 2))
    specs = {"embed": P(), "head": P(), "layers": P("stage")}, P("data")
    options = {"in_specs": specs, "strategy": "propagate"}
    plan = checked(step, (weights(4), batch()), make_mesh(stage=2, data=2), TWO, **options)
    assert {c.times for c in plan.collectives if "data" in c.axes and "reduce" in c.kind} == {1}


@pytest.mark.parametrize("strategy", ["auto", "propagate"])
@pytest.mark.slow
def test_with_fsdp_tensor_and_sequence_parallelism(strategy):
    def pinned(x, w):
        return lax.with_sharding_constraint(block(x, w), P(("stage", "data"), "model"))

    mesh = make_mesh(stage=2, data=2, model=2)
    layers = {"gain": P("stage"), "up": P("stage", "data", "model")}
    specs = {"embed": None, "head": None, "layers": layers | {"down": P("stage", "model", "data")}}
    params = weights(4)
    options = {"in_specs": (specs, P("data")), "strategy": strategy, "pipeline": TWO}
    with jax.set_mesh(mesh):
        step = ap.parallelize(gradient_of(pinned), mesh, **options)
        ap.testing.assert_same_result(step, params, batch())
        plan = step.plan(params, batch())
        assert sent_bytes(step.lower(params, batch()).compile()) == plan.wire_bytes
    assert {c.times for c in plan.collectives if "data" in c.axes} == {1}


@pytest.mark.parametrize("strategy", ["auto", "propagate"])
def test_a_stage_holds_its_own_layers_and_shares_the_head(strategy):
    model = scanned.Scanned(8, 1024, 4096, vocab=65536, batch=64, seq=1024)

    def constrain(x, dims):
        return lax.with_sharding_constraint(x, P("data"))

    options = {"hardware": "h100", "strategy": strategy, "donate_argnums": 0}
    step, args = scanned.train_step(constrain), model.abstract_arguments()
    plan = planned(step, args, ap.Pipeline("stage", 16), {"stage": 4, "data": 2}, **options)
    params, (adam, *_) = plan.in_shardings[0]
    for tree in (params, adam.mu, adam.nu):
        assert {sharding.spec[0] for sharding in tree["layers"].values()} == {"stage"}
    nodes, placements = plan._schedule.graph.nodes, plan._schedule.placements
    outside = [n for n in nodes if n.signature.flops and not n.op.origin.manual]
    assert len(outside) == 3
    assert all(any("stage" in axes for axes in placements[n.index].choice) for n in outside)


def test_the_forecasts_count_the_bubble_and_what_is_in_flight():
    hardware = dataclasses.replace(ap.Hardware.preset("h100"), link_bandwidth=1e18, matmul_wave=0)
    args = scanned.Scanned(8, 4096, 16384, vocab=64, batch=32, seq=8192).abstract_arguments()
    options = {"hardware": hardware, "memory_limit": np.inf}
    plain = planned(scanned.train_step(), args, False, {"stage": 4}, **options)
    for count, repeats in ((4, 1), (16, 1), (4, 2)):
        pipeline = ap.Pipeline("stage", count, repeats)
        plan = planned(scanned.train_step(), args, pipeline, {"stage": 4}, **options)
        busy = 1 - 3 / (repeats * count + 3)
        assert plan.step_seconds * busy == pytest.approx(plain.step_seconds, rel=0.05)
        assert plan.mfu * plan.step_seconds == pytest.approx(plain.mfu * plain.step_seconds)
        # Each of its 2 layers keeps at least the MLP's two products, for all 32 rows.
        kept = 2 * 32 * 8192 * 2 * 16384 * 2
        assert kept < plan.memory_by_kind["activations"] < 1.1 * plain.peak_bytes


@pytest.mark.slow
def test_the_planner_takes_one_only_where_the_network_is_slow():
    args, step = pipelines.LLAMA_70B.abstract_arguments(), scanned.train_step()
    slow, forbidden, quick = (
        planned(step, args, pipeline, pipelines.SHAPE, hardware=hardware, donate_argnums=0)
        for hardware, pipeline in (
            (pipelines.ETHERNET, None),
            (pipelines.ETHERNET, False),
            ("v5p", None),
        )
    )
    assert slow.summary()["pipeline"]["axis"] == "data"
    assert slow.step_seconds < 0.9 * forbidden.step_seconds
    assert schedule(forbidden) is None and schedule(quick) is None


@pytest.mark.slow
def test_suggest_mesh_tries_a_stage_axis():
    args = scanned.Scanned(16, 4096, 16384, 32, batch=64, seq=256).abstract_arguments()
    options = {"hardware": pipelines.ETHERNET, "donate_argnums": 0}
    found = ap.suggest_mesh(scanned.train_step(), args, 16, **options)
    staged = [each for each in found if "stage" in each.shape]
    assert staged and all(each.plan.summary()["pipeline"]["axis"] == "stage" for each in staged)
    assert schedule(found[0].plan)
    # Here the best plan without one repeats the work on both hosts, which a pipeline need not.
    assert schedule(next(x.plan for x in found if x.shape == {"data": 4, "model": 4}))


@pytest.mark.slow
def test_a_saved_plan_runs_as_it_was(tmp_path):
    mesh, args = make_mesh(stage=2), (weights(4, stacked=False), batch())
    plan = ap.parallelize(gradient_of(), mesh, pipeline=ap.Pipeline("stage", 4, 2)).plan(*args)
    plan.save(tmp_path / "plan.json")
    again = checked(gradient_of(), args, mesh, None, plan=ap.load_plan(tmp_path / "plan.json"))
    assert schedule(again) == (4, 4, 2) and again.collectives == plan.collectives
    for other in (False, TWO):
        with pytest.raises(ap.AutoparError, match="The saved plan has Pipeline"):
            planned(gradient_of(), args, other, plan=plan)


@pytest.mark.parametrize("stacked", [True, False], ids=["scanned", "unrolled"])
@pytest.mark.slow
def test_a_pipeline_can_be_differentiated_from_outside(stacked):
    loss, args = gradient_of(differentiate=lambda loss: loss), (weights(4, stacked), batch())
    staged = ap.parallelize(loss, make_mesh(stage=2), pipeline=ap.Pipeline("stage", 2, 2))
    got, want = (jax.tree.leaves(jax.jit(jax.grad(f))(*args)) for f in (staged, loss))
    for ours, theirs in zip(got, want, strict=True):
        np.testing.assert_allclose(ours, theirs, atol=1e-5 * np.abs(theirs).max(), rtol=1e-4)


@pytest.mark.slow
def test_chunks_leave_the_batch_to_the_pipeline():
    def loss(layers, x):
        def layer(x, w):
            h = x @ w
            return x + jax.nn.softmax(h @ h.mT) @ h

        return (through(layer, x, layers).astype("float32") ** 2).mean()

    args = [jax.ShapeDtypeStruct(s, jnp.bfloat16) for s in [(16, 1024, 1024), (128, 16384, 1024)]]
    shape, pipeline = {"stage": 4, "data": 2}, ap.Pipeline("stage")
    plan = planned(jax.grad(loss), args, pipeline, shape, hardware="h100")
    assert schedule(plan) and plan.peak_bytes < plan.hardware.memory_bytes


def test_a_float16_carry_is_rounded_once():
    def total(layers, x):
        def layer(carry, w):
            return (carry[0] @ w, carry[1] + carry[0].T @ np.ones(8, "float16")), None

        return lax.scan(layer, (x, jnp.full(4, -6e4, "float16")), layers)[0][1]

    args = np.tile(np.eye(4, dtype="float16"), (4, 1, 1)), np.full((8, 4), 3e3, "float16")
    checked(total, args, make_mesh(stage=2), TWO)


def test_the_reports_name_the_schedule_and_draw_it():
    plan = planned(gradient_of(), (weights(4), batch()), ap.Pipeline("stage", 2, 2))
    words = "circular schedule over stage: 2 stages of 2 layers, 2 micro-batches in 2 rounds"
    assert f"{words}; bubble 20%" in plan.explain()
    assert re.search(r"stage 0 +0101\.\.abab.*\n.*stage 1 +\.0101abab\.", plan.explain())
    assert words in plan.html() and len(re.findall(r'<rect class="\w+ward', plan.html())) == 16
    figures = json.loads(json.dumps(plan.summary()))["pipeline"]
    assert (figures["schedule"], figures["bubble"]) == ("circular", pytest.approx(0.2))


def batch_norm(x, w):
    return block(x - x.mean((0, 1)), w)


def shuffled(x, w):
    return block(jnp.sort(x, 0), w)


def printing(x, w):
    jax.debug.print("{}", w["gain"][0])
    return block(x, w)


def looping(x, w):
    return block(x * lax.while_loop(lambda n: n < w["gain"][0], lambda n: n + 1, 1), w)


@pytest.mark.parametrize("stacked", [True, False], ids=["scanned", "unrolled"])
@pytest.mark.parametrize(
    ("layer", "reason"),
    [
        (batch_norm, "a statistic of the whole batch"),
        (shuffled, "mixes the rows"),
        (printing, "has effects"),
        (looping, "might never end"),
    ],
)
def test_a_layer_that_cannot_be_is_named(layer, reason, stacked):
    line = f"test_pipeline.py:{layer.__code__.co_firstlineno + 1}"
    with pytest.raises(ap.AutoparError, match=f"cannot be pipelined.*{reason}") as caught:
        planned(gradient_of(layer), (weights(4, stacked), batch()))
    assert line in str(caught.value)


@pytest.mark.parametrize(
    ("layers", "rows", "pipeline", "reason"),
    [
        (4, 2, ap.Pipeline("stage", 4), "a batch of 2 cannot be cut into 4 micro-batches"),
        (4, 1, ap.Pipeline("stage"), "batch has one row"),
        (3, 8, ap.Pipeline("stage", 2, 2), "3 layers are too few for 2 stages of 2 repeats"),
    ],
)
def test_sizes_that_do_not_suit(layers, rows, pipeline, reason):
    with pytest.raises(ap.AutoparError, match=rf"staged.py:\d+ cannot be pipelined.*{reason}"):
        planned(gradient_of(), (weights(layers), batch(rows)), pipeline)


def test_no_repeated_layers():
    with pytest.raises(ap.AutoparError, match=r"staged.py:\d+, is in no repeated layers"):
        planned(gradient_of(), (weights(1, stacked=False), batch()))


@pytest.mark.parametrize(
    ("pipeline", "message"),
    [
        (lambda: True, "must be None, False or an ap.Pipeline"),
        (lambda: ap.Pipeline("pipe"), "unknown mesh axis 'pipe'"),
        (lambda: ap.Pipeline(("stage", "data")), "one mesh axis"),
        (lambda: ap.Pipeline("stage", 0), "microbatches must be an int of at least 1"),
        (lambda: ap.Pipeline("stage", repeats=1.5), "repeats must be an int"),
    ],
)
def test_bad_options(pipeline, message):
    with pytest.raises(ap.AutoparError, match=message):
        planned(gradient_of(), (weights(2), batch()), pipeline())
