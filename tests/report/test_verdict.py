"""Reports name the strategy that a plan has, and flag only what is worth mending."""

import functools
import json
import re
import warnings

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from jax import lax
from jax.sharding import AbstractMesh
from jax.sharding import PartitionSpec as P

import autopar as ap
from autopar.selftest import decoder
from autopar.sizes import format_seconds
from benchmarks import scanned
from tests.explain.test_explain import assert_one_screen
from tests.report.programs import line_of, plan_of

MODEL = scanned.Scanned(8, 4096, 16384, 32, vocab=32768, batch=32, seq=4096)
PARAMETERS = sum(leaf.size for leaf in jax.tree.leaves(MODEL.abstract_arguments()[0][0]))


def by_recipe(recipe, data=4, model=2, size=MODEL, after=lambda x, dims: x, **options):
    mesh = AbstractMesh((data, model), decoder.ALL)
    axes = decoder.RECIPES[recipe] if isinstance(recipe, str) else recipe

    def constrain(x, dims):
        return lax.with_sharding_constraint(
            after(x, dims), decoder._spec(mesh, axes, dims, x.shape)
        )

    options = {"hardware": "h100", "memory_limit": np.inf, "strategy": "propagate"} | options
    step = ap.parallelize(
        scanned.train_step(constrain), mesh, size.specs(mesh, axes), donate_argnums=0, **options
    )
    return step.plan(*size.abstract_arguments())


healthy = functools.cache(by_recipe)


@pytest.mark.parametrize(
    ("recipe", "name", "purposes"),
    [
        ("data", "data-parallel over data+model (8)", ["data parallelism: sums gradients"]),
        ("ZeRO-1", "ZeRO-1 data-parallel over data+model (8)", ["ZeRO: gathers the updated"]),
        ("FSDP", "FSDP over data+model (8)", ["FSDP: gathers weights", "FSDP: sums gradients"]),
        ("tensor", "tensor-parallel over data+model (8)", ["tensor parallelism: sums partial"]),
        ("FSDP + tensor", "FSDP over data (4), tensor-parallel over model (2)", ["FSDP: gathers"]),
        (
            "FSDP + tensor + sequence",
            "FSDP over data (4), tensor- and sequence-parallel over model (2)",
            ["tensor parallelism"],
        ),
    ],
)
def test_a_healthy_plan_is_named_and_has_no_findings(recipe, name, purposes):
    # With many tokens, propagation would gather some of these weights, and be named so.
    plan = healthy(recipe, size=MODEL._replace(batch=4)) if recipe == "tensor" else healthy(recipe)
    text = plan.explain()
    assert plan.strategy_name == name and f"Strategy {name}\n" in text
    assert all(purpose in text for purpose in purposes)
    assert plan.findings == () and "Findings: none" in text
    for report in (text, plan.html()):
        assert not any(word in report for word in ("is lost", "conflict", "<mark>"))
    assert_one_screen(text)


def test_the_verdict_has_the_model_the_batch_and_the_memory():
    plan = healthy("FSDP")
    figures, text = json.loads(json.dumps(plan.summary())), plan.explain()
    assert (figures["parameters"], figures["tokens"]) == (PARAMETERS, 32 * 4096)
    assert f"a train step of {PARAMETERS / 1e9:.1f}B parameters, on a batch of 32 x 4,096" in text
    assert f"{32 * 4096 / plan.step_seconds:,.0f} tokens/s" in text and "median error" in text
    memory = figures["memory_by_role"]
    assert memory["weights"] == pytest.approx(4 * PARAMETERS / 8, rel=0.01)
    assert memory["optimizer state"] == 2 * memory["weights"] + 4  # and Adam's count
    assert sum(memory.values()) == plan.peak_bytes
    assert sum(figures["time_by_kind"].values()) == pytest.approx(plan.step_seconds)
    assert "Bound by compute" in text and "compute |###" in text
    assert plan.losses  # which still lists every gather


@pytest.mark.slow
def test_micro_batches_change_no_roles():
    size = scanned.Scanned(2, 256, 1024, 8, vocab=512, batch=256, seq=512)
    whole = by_recipe("FSDP", size=size)
    plan = by_recipe("FSDP", size=size, memory_limit=whole.peak_bytes // 8)
    assert re.fullmatch(rf"{re.escape(whole.strategy_name)}, \d+ micro-batches", plan.strategy_name)
    for key in ("parameters", "tokens"):
        assert plan.summary()[key] == whole.summary()[key]


def test_one_long_row_is_split_as_a_sequence():
    size = MODEL._replace(batch=1, seq=131072)
    step = ap.parallelize(scanned.train_step(), AbstractMesh((8,), ("d",)), (P(), P(None, "d")))
    assert step.plan(*size.abstract_arguments()).strategy_name == "context-parallel over d (8)"


def test_a_table_of_positions_does_not_make_the_sequence_the_batch():
    def model(w, x):
        return x @ w * jnp.cos(jnp.einsum("t,d->td", jnp.arange(16.0), jnp.arange(64.0)))

    plan = plan_of(model, (64, 64), (8, 16, 64), in_specs=(P(), P(("data", "model"))))
    assert plan.strategy_name == "data-parallel over data+model (8)"


def test_experts_and_a_split_sequence():
    def experts(w, x):
        return jnp.einsum("ebf,efd->ebd", jnp.einsum("ebd,edf->ebf", x, w[0]), w[1])

    def mixture(w, x):
        return (x @ w["in"] + experts((w["up"], w["down"]), jnp.stack([x] * 4)).sum(0)) @ w["in"]

    shapes = {"in": (64, 64), "up": (4, 64, 256), "down": (4, 256, 64)}, (32, 64)
    specs = {"in": P(), "up": P("model"), "down": P("model")}, P("data")
    name = plan_of(mixture, *shapes, in_specs=specs).strategy_name
    assert name == "data-parallel over data (2), expert-parallel over model (4)"
    specs = P(), P("data", "model")
    name = plan_of(lambda w, x: x @ w @ w, (64, 64), (8, 16, 64), in_specs=specs).strategy_name
    assert name == "data-parallel over data (2), context-parallel over model (4)"


def test_an_axis_with_nothing_to_do():
    plan, busy = by_recipe({"batch": "data"}), healthy("data")
    assert plan.strategy_name == "data-parallel over data (4), replicated over model (2)"
    (found,) = (each for each in plan.findings if each.kind == "repeated work")
    assert "'model'" in found.text
    assert found.seconds == pytest.approx(plan.step_seconds - busy.step_seconds, rel=0.25)


def test_a_pin_that_gathers_the_batch():
    def whole(x, dims):
        if dims == "batch _ mlp":
            x = lax.with_sharding_constraint(x, P())  # the pin
        return x

    plan = by_recipe("FSDP", after=whole)
    first = plan.findings[0]
    assert first.kind == "pin" and line_of(__file__, "the pin") in first.text
    gain = plan.step_seconds - healthy("FSDP").step_seconds
    assert first.seconds == pytest.approx(gain, rel=0.25)
    assert "<mark>" in plan.html()


@pytest.mark.slow
def test_tensor_parallelism_across_hosts():
    size = MODEL._replace(kv_heads=32, seq=1024)
    plan = by_recipe("FSDP + tensor", data=2, model=32, size=size)
    found = {each.kind: each for each in plan.findings}
    assert "Bound by communication over model" in plan.explain()
    assert plan.mfu < 0.2 and "the pins rule out" in found["pin"].text
    data, model = (int(axis.partition("=")[2]) for axis in found["mesh"].fix[:-1].split(","))
    better = by_recipe("FSDP + tensor", data=data, model=model, size=size)
    assert found["mesh"].seconds == pytest.approx(plan.step_seconds - better.step_seconds, rel=0.1)
    assert [each.seconds for each in plan.findings] == sorted(
        (each.seconds for each in plan.findings), reverse=True
    )


def test_a_fallback_is_charged_with_the_work_that_it_repeats():
    rules = ap.RULES.without("logistic")
    with warnings.catch_warnings(action="ignore", category=ap.AutoparWarning):
        plan = by_recipe("FSDP", rules=rules)
    (found,) = plan.findings
    assert found.kind == "fallback" and "logistic at benchmarks/scanned.py" in found.text
    gain = plan.step_seconds - healthy("FSDP").step_seconds
    assert found.seconds == pytest.approx(gain, rel=0.3)


def test_a_size_that_does_not_divide():
    plan = plan_of(jnp.matmul, (4099, 4099), (4099, 4099), sizes={"data": 8}, hardware="h100")
    assert "8 does not divide 4099" in next(x for x in plan.findings if x.kind == "size").text


def linear(x, w):
    return x @ w


def test_lines_point_at_the_model_and_not_at_its_helper():
    def model(up, down, x):
        hidden = jnp.tanh(linear(x, up))
        return linear(hidden, down)  # the second layer

    specs = P(None, "model"), P("model"), P("data")
    plan = plan_of(model, (8, 16), (16, 8), (4, 8), in_specs=specs, out_specs=P("data"))
    assert f"dot_general at {line_of(__file__, 'the second layer')}" in plan.collectives[0].reason


def test_a_split_sequence_with_gathered_weights_has_both_names():
    size = MODEL._replace(batch=1, seq=131072)
    step = ap.parallelize(
        scanned.train_step(), AbstractMesh((8,), ("d",)), memory_limit="24GiB", donate_argnums=0
    )
    plan = step.plan(*size.abstract_arguments())
    assert plan.strategy_name == "context-parallel and FSDP over d (8)"


def test_a_peak_before_any_gradient_says_so():
    def loss(w, x):
        return jnp.sin(jnp.outer(jnp.tanh(x @ w).sum(1), jnp.arange(4096.0))).cumsum(1).max()

    plan = plan_of(jax.grad(loss), (8, 8), (64, 8))
    assert plan.summary()["memory_by_role"]["gradients"] == 0
    for report in (" ".join(plan.explain().split()), plan.html()):
        assert "no gradients are held at that moment" in report and "gradients 0 B" not in report


def test_light_work_that_every_device_repeats_is_a_finding():
    def ranks(x):
        return jnp.sort(jnp.sin(x))  # the sort

    found = plan_of(ranks, (2**28,), sizes={"data": 8}, hardware="h100").findings[0]
    assert found.kind == "repeated work" and line_of(__file__, "the sort") in found.text


def test_waiting_for_a_third_of_the_step_is_a_finding():
    def layers(w, x):
        return jnp.tanh(jnp.tanh(x @ w) @ w) @ w

    options = {"sizes": {"data": 16}, "hardware": "h100", "strategy": "auto"}
    plan = plan_of(layers, (16384, 16384), (1024, 16384), **options)
    share = plan.summary()["time_by_kind"]["waiting for the links"] / plan.step_seconds
    assert 0.3 < share < 0.5
    (found,) = plan.findings
    assert found.kind == "communication" and "over data" in found.text


def test_why_gives_the_next_best_layout_and_its_cost():
    def step(w, x):
        return w - jax.grad(lambda w: jnp.tanh(x @ w).sum())(w)

    def planned(*pins):
        options = {"hardware": "h100", "strategy": "auto", "in_specs": pins or None}
        return plan_of(step, (4096, 4096), (2**18, 4096), sizes={"data": 8}, **options)

    plan = planned()
    layout, time = re.search(
        r"next best is (\[.*\]): a step of (\S+ \S+)", plan.explain(why="x")
    ).groups()
    spec = P(*(None if axis == "_" else axis for axis in layout[1:-1].split(", ")))
    other = planned(None, spec)
    assert other.in_shardings[1] != plan.in_shardings[1] and other.step_seconds > plan.step_seconds
    assert time == format_seconds(other.step_seconds)
    assert "next best" not in other.explain(why="x")
