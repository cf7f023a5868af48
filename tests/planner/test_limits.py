"""A memory limit holds as compiled, and the plan says what it gave up for that."""

import dataclasses
import math
import re

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from jax.sharding import AbstractMesh

import autopar as ap
from autopar.api import limits
from tests.planner.limited import PROGRAMS, array, limited
from tests.support import floats, held_bytes, ints, make_mesh

POD = AbstractMesh((8,), ("d",))


@pytest.mark.parametrize("name", PROGRAMS)
@pytest.mark.slow
def test_a_binding_limit_holds_as_compiled(name):
    step, args, limit = limited(name, make_mesh(a=2, b=4))
    assert held_bytes(step.lower(*args)) <= limit


@pytest.mark.slow
def test_a_limit_that_only_the_forecast_meets_is_refused(monkeypatch):
    monkeypatch.setattr(limits, "_compiled_bytes", lambda made: 100 * made.plan.peak_bytes)
    step, args, _ = limited("mlp", make_mesh(d=8))
    with pytest.raises(ap.AutoparError, match="smallest peak reached, as compiled"):
        step.plan(*args)


def on_small_devices():
    """A gradient whose quickest plan takes half of the hardware's memory."""
    args = floats(16, 4096), floats(512, 16), ints(0, 4096, 512)
    gradient, mesh = jax.value_and_grad(PROGRAMS["head"][0]), make_mesh(d=4)
    quickest = ap.parallelize(gradient, mesh).plan(*args)
    hardware = dataclasses.replace(quickest.hardware, memory_bytes=2 * quickest.peak_bytes)
    return ap.parallelize(gradient, mesh, hardware=hardware), args


USES = {"call": lambda step, args: step(*args), "compile": lambda s, a: s.lower(*a).compile()(*a)}


@pytest.mark.parametrize("use", USES)
def test_the_default_limit_is_checked_by_the_compilation_that_runs(use, monkeypatch, caplog):
    (step, args), checked, measure = on_small_devices(), [], limits._compiled_bytes
    monkeypatch.setattr(limits, "_compiled_bytes", lambda x: checked.append(x) or measure(x))
    with jax.log_compiles():
        plan = step.plan(*args)
        step.lower(*args).as_text()
        assert not checked
        USES[use](step, args)
        step(*jax.device_put(args, plan.in_shardings))
        step.lower(*args).compile()
    assert len(checked) == 1 and step.plan(*args) is plan
    assert caplog.text.count("Finished XLA compilation of jit(head)") == 1


@pytest.mark.parametrize(("use", "shortfall"), [("call", 3), ("compile", math.inf)])
def test_a_default_plan_that_compiles_too_large_gives_way(use, shortfall, monkeypatch, caplog):
    step, args = on_small_devices()
    first = step.plan(*args)

    def compiled_bytes(made):
        return made.plan.peak_bytes * (shortfall if made.plan.peak_bytes == first.peak_bytes else 1)

    monkeypatch.setattr(limits, "_compiled_bytes", compiled_bytes)
    lowered = step.lower(*args)
    found = USES[use](step, args)
    assert step.plan(*args).peak_bytes < first.peak_bytes and "Planning again" in caplog.text
    assert lowered.compile().as_text() == step.lower(*args).compile().as_text()
    for ours, wanted in zip(found, step.__wrapped__(*args), strict=True):
        np.testing.assert_allclose(ours, wanted, atol=1e-5, rtol=1e-5)


@pytest.mark.parametrize(("name", "limit"), [("head", 150e6), ("mlp", 206e6)])
@pytest.mark.slow
def test_min_is_as_tight_as_any_limit_and_a_looser_limit_is_met(name, limit):
    def peak(limit):
        loss, *args = PROGRAMS[name]
        step = ap.parallelize(jax.grad(loss), POD, hardware="h100", memory_limit=limit)
        return step.plan(*args).peak_bytes

    assert peak("min") <= peak(limit) <= limit


def test_chunks_keep_the_values_and_are_reported():
    args = floats(16, 4096), floats(512, 16), ints(0, 4096, 512)
    gradient, mesh = jax.value_and_grad(PROGRAMS["head"][0]), make_mesh(d=4)
    limit = ap.parallelize(gradient, mesh).plan(*args).peak_bytes // 3
    step = ap.parallelize(gradient, mesh, memory_limit=limit)
    ap.testing.assert_same_result(step, *args)
    plan = step.plan(*args)
    ((source, count),) = plan.summary()["chunks"].items()
    assert "limited.py" in source and count > 1
    assert re.search(rf"Saves .*{count} chunks at \S*limited.py:\d+", plan.explain())
    assert f"{count} chunks at" in plan.html()


@pytest.mark.slow
def test_micro_batches_keep_the_values_and_are_reported():
    args = [floats(16, 9)] * 4, floats(64, 16, 16)
    gradient, mesh = jax.value_and_grad(PROGRAMS["spectral"][0]), make_mesh(d=4)
    limit = ap.parallelize(gradient, mesh).plan(*args).peak_bytes // 2
    step = ap.parallelize(gradient, mesh, memory_limit=limit)
    ap.testing.assert_same_result(step, *args)
    count = step.plan(*args).summary()["micro_batches"]
    assert count > 1 and f"Saves    {count} micro-batches" in step.plan(*args).explain()


def by_hand(q, k, v):
    scores = jnp.einsum("bqhd,bkhd->bhqk", q, k) / 8
    return jnp.einsum("bhqk,bkhd->bqhd", jax.nn.softmax(scores), v)


def attending(attend, tokens, **options):
    def loss(weights, x):
        def layer(x, w):
            mixed = attend(*(jnp.einsum("bsd,dhk->bshk", x, part) for part in w))
            return x + mixed.reshape(x.shape), None

        return jnp.mean(jax.lax.scan(layer, x, weights)[0].astype("float32") ** 2)

    args = array(4, 3, 1024, 16, 64, dtype="bfloat16"), array(8, tokens, 1024, dtype="bfloat16")
    return ap.parallelize(jax.grad(loss), POD, hardware="h100", **options).plan(*args)


@pytest.mark.parametrize("attend", [by_hand, jax.nn.dot_product_attention])
@pytest.mark.parametrize("limit", [None, "2GiB"])
def test_the_plan_says_what_flash_attention_would_save(attend, limit):
    plan, flash = (attending(attend, 8192, memory_limit=limit, flash=x) for x in (False, True))
    (row,) = plan.summary()["slow_attention"]
    assert row["source"].startswith(__file__) and bool(plan.summary()["chunks"]) == bool(limit)
    saved = plan.step_seconds - flash.step_seconds
    assert row["seconds"] - row["flash_seconds"] == pytest.approx(saved, rel=0.2)
    assert re.search(r"attention at \S*test_limits.py:\d+ .*\n.*Drop flash=False", plan.explain())
    # Also in micro-batches of one row, which the limit brings.
    assert "a train step of 12.6M parameters, on a batch of 8 rows" in plan.explain()
    assert not flash.summary()["slow_attention"]


def test_logits_are_not_taken_for_attention():
    loss, *args = PROGRAMS["head"]
    assert not ap.parallelize(jax.grad(loss), POD).plan(*args).summary()["slow_attention"]


def advice(fn, *args, **options):
    with pytest.raises(ap.AutoparError) as refusal:
        ap.parallelize(fn, POD, hardware="h100", **options).plan(*args)
    return str(refusal.value).partition("should make it fit:")[2]


def test_the_advice_has_only_changes_that_are_not_in_use_and_would_do():
    def update(w):
        return w * 0.9

    w = array(2**18, 2**18)
    assert "donate_argnums" in advice(update, w)
    ap.parallelize(update, POD, hardware="h100", donate_argnums=0).plan(w)
    larger = advice(update, array(2**19, 2**19), donate_argnums=0)
    assert re.findall(r"- (.*)", larger) == ["32 devices, if the sizes divide by them"]
    assert "pins that split" in advice(update, w, in_specs=jax.P(), donate_argnums=0)
