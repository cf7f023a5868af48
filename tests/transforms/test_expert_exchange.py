"""Tokens that travel to their experts: alone, in micro-batches and in pipelines."""

import functools
import math

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from jax import lax
from jax.sharding import AbstractMesh
from jax.sharding import PartitionSpec as P

import autopar as ap
from autopar.exchange import ragged
from autopar.models.common import experts as reference
from autopar.models.common.config import Experts
from autopar.rules import experts as rules
from autopar.transforms.experts import ExpertExchange
from benchmarks import expert_parallel
from tests.fuzz.random_experts import always_in
from tests.rules.running import GRID, assert_same, sent
from tests.support import floats, make_mesh
from tests.transforms.mixtures import Mixture, weights, with_gradients
from tests.transforms.staged import checked
from tests.transforms.test_experts import CHOICE, DOWN, TOKENS, UP, routed

pytestmark = pytest.mark.usefixtures("quick_compilation")


def split(p, *spec):
    return {name: P(*spec) if name in ("up", "down") else P() for name in p}


def as_documented(x, into, sources, sizes, targets, arriving, *, axis_name):
    """lax.ragged_all_to_all, which a CPU lacks. Rows that no run writes stay as they are."""
    me, count = lax.axis_index(axis_name), lax.axis_size(axis_name)
    x, *tables = lax.all_gather((x, sources, sizes, targets), axis_name)
    sources, sizes, targets = (t.reshape(count, count, -1)[:, me].ravel() for t in tables)
    place = jnp.arange(len(into))[:, None] - targets
    is_in = (place >= 0) & (place < jnp.where(sizes == arriving, sizes, 0))
    run = is_in.argmax(1)
    rows = x[run // (len(sizes) // count), sources[run] + place[jnp.arange(len(into)), run]]
    return jnp.where(jnp.expand_dims(is_in.any(1), range(1, rows.ndim)), rows, into)


@pytest.fixture(params=["in rounds", "as on a GPU"])
def platform(request, monkeypatch):
    """On a GPU, the rows that nothing has written may hold anything."""
    if request.param == "as on a GPU":
        monkeypatch.setattr(lax, "ragged_all_to_all", as_documented)
        monkeypatch.setattr(ragged, "in_rounds", ragged._natively)
        monkeypatch.setattr(
            rules, "uninitialised", lambda shape, t: jnp.full(shape, np.nan).astype(t)
        )


@pytest.mark.parametrize(
    ("skew", "pieces"), [(100.0, 1), pytest.param(2.0, 2, marks=pytest.mark.slow)]
)
def test_no_token_is_dropped_however_skewed_the_routing(skew, pieces, platform):
    """With much skew, two experts on one device get all tokens, and the others none."""
    fn, p = with_gradients(Mixture(experts="biased")), weights(8, 4, 6, skew=skew)
    options = {"in_specs": (split(p, "model"), P(tuple(GRID))), "strategy": "propagate"}
    with always_in(2, 4, pieces):
        plan = checked(fn, (p, TOKENS), make_mesh(**GRID), None, **options)
    assert {c.axes for c in plan.collectives if "experts" in c.purpose} == {("model",)}


def test_rows_that_have_no_expert_come_back_as_on_one_device(platform):
    layer = routed(unsort=lambda y, order: jnp.cos(y)[jnp.argsort(order)])
    with always_in(1, 8, 1):
        options = {"in_specs": (P("d"),) * 4, "strategy": "propagate"}
        checked(layer, (TOKENS, CHOICE, UP, DOWN), make_mesh(d=8), None, **options)


def test_each_copy_of_a_token_goes_out_and_back_once_in_each_pass():
    p = jax.tree.map(lambda x: jax.ShapeDtypeStruct(x.shape, x.dtype), weights(64, 64, 64))
    specs = split(p, "e"), P("e")
    step = ap.parallelize(
        jax.grad(lambda p, x: (Mixture()(p, x) ** 2).sum(), (0, 1)),
        AbstractMesh((16,), ("e",)),
        specs,
        out_specs=specs,
        strategy="propagate",
        hardware="h100",
    )
    args = p, jax.ShapeDtypeStruct((16 * 256, 64), "float32")
    plan, routed_bytes = step.plan(*args), 2 * 256 * 64 * 4
    exchanged = sum(c.bytes for c in plan.collectives if c.kind == "all-to-all")
    assert exchanged == 4 * routed_bytes * 15 / 16
    assert plan.wire_bytes < 4.5 * routed_bytes
    assert plan.strategy_name == "expert-parallel over e (16)"
    assert "room for 8,192 rows on a device, 16x what even routing" in plan.explain()
    for_tpus = step.trace(*args).lower(lowering_platforms=("tpu",)).as_text()
    assert for_tpus.count("custom_call @ragged_all_to_all") == 4 and "ragged_dot" in for_tpus


def test_fake_devices_send_what_the_plan_says_in_each_round():
    args, specs = (floats(128, 4), np.arange(128, dtype=np.int32) % 8, UP, DOWN), (P("d"),) * 4
    counts = 7 * 8 * 4
    assert sent(routed(), args, specs, P("d")) <= 2 * 16 * 4 * 4 * 7 / 8 + 9 / 8 * counts


def stack(penalty=lambda scores: 0):
    def loss(p, x):
        def layer(x, p):
            tokens = x.reshape(-1, x.shape[-1])
            scores = jax.nn.softmax(tokens @ p["router"])
            return x + Mixture()(p, tokens).reshape(x.shape), penalty(scores)

        x, terms = lax.scan(layer, x, p)
        return (x**2).mean() + math.prod(jax.tree.leaves(terms)).sum()

    return jax.value_and_grad(loss)


def load(scores):
    return (scores == scores.max(1, keepdims=True)).mean(0)


LAYERS, ROWS = weights(4, 4, 6, layers=(4,), skew=1.0), floats(16, 3, 4)


@pytest.mark.parametrize("schedule", [pytest.param("gpipe", marks=pytest.mark.slow), "1f1b"])
def test_experts_in_a_pipeline(schedule):
    options = {"in_specs": (split(LAYERS, "stage", "e"), P("e")), "strategy": "propagate"}
    mesh, pipeline = make_mesh(stage=2, e=2), ap.Pipeline("stage", schedule=schedule)
    checked(stack(lambda scores: (scores**2).mean()), (LAYERS, ROWS), mesh, pipeline, **options)


@pytest.mark.slow
def test_a_balancing_loss_of_the_whole_batch_keeps_its_value_or_is_refused_with_its_line():
    mesh, args = make_mesh(stage=2, e=2), (LAYERS, ROWS)
    outside = stack(lambda scores: (load(scores), scores.mean(0)))
    checked(outside, args, mesh, ap.Pipeline("stage"))
    inside = stack(lambda scores: (load(scores) * scores.mean(0)).sum())
    for step, schedule in ((outside, "1f1b"), (inside, None)):
        with pytest.raises(ap.AutoparError, match=r"test_expert_exchange.py:\d+ .*whole batch"):
            checked(step, args, mesh, ap.Pipeline("stage", schedule=schedule))


def test_stages_keep_experts_that_are_too_large_to_gather_in_shares(tmp_path):
    sizes = {"router": (1024, 64), "skew": (64,), "bias": (64, 8)}
    sizes |= {"up": (64, 1024, 4096), "down": (64, 4096, 1024)}
    p = {name: jax.ShapeDtypeStruct((8, *shape), "bfloat16") for name, shape in sizes.items()}

    def plan(**options):
        mesh, pipeline = AbstractMesh((2, 8), ("stage", "e")), ap.Pipeline("stage", repeats=1)
        step = ap.parallelize(stack(), mesh, hardware="h100", pipeline=pipeline, **options)
        return step.plan(p, jax.ShapeDtypeStruct((64, 1024, 1024), "bfloat16"))

    found = plan(memory_limit="12GiB")
    assert ExpertExchange(1, 8, 8) in found._transforms
    assert not [c for c in found.collectives if c.kind == "all-gather" and "4096" in c.value]
    found.save(tmp_path / "plan.json")
    assert plan(plan=ap.load_plan(tmp_path / "plan.json")).wire_bytes == found.wire_bytes


@pytest.mark.slow
def test_a_batch_that_does_not_fit_runs_in_micro_batches():
    options = {"in_specs": (split(LAYERS, None, "e"), P("e")), "memory_limit": "min"}
    with always_in(1, 2, 1):
        plan = checked(stack(), (LAYERS, floats(16, 32, 4)), make_mesh(e=2), False, **options)
    assert plan.summary()["micro_batches"] > 1


@pytest.mark.slow
def test_the_benchmarks_recipe_computes_the_models_layer():
    mesh, config = make_mesh(data=2, model=4), Experts(8, 2, 6, norm_topk_prob=True)
    p = {"router": floats(4, 8), "gate": floats(8, 4, 6), "up": floats(8, 4, 6, seed=1)}
    p["down"] = floats(8, 6, 4)
    layers = functools.partial(expert_parallel.mixture, mesh), reference.mixture
    got, want = (jax.jit(with_gradients(functools.partial(f, config)))(p, ROWS) for f in layers)
    assert_same(got, want, atol=1e-3)
