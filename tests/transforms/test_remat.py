"""A step that does not fit computes residuals again, and gives one device's values."""

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from jax import lax
from jax.ad_checkpoint import checkpoint_name
from jax.experimental import io_callback
from jax.sharding import AbstractMesh
from jax.sharding import PartitionSpec as P

import autopar as ap
from autopar import thresholds
from tests.rules.running import assert_same
from tests.support import floats, held_bytes, make_mesh

LAYERS, WIDTH, ROWS = 12, 32, 2048


def layer(x, weights, key):
    up, down = weights
    normed = x * lax.rsqrt((x * x).mean(-1, keepdims=True) + 1e-6)
    hidden = jax.nn.gelu(checkpoint_name(normed @ up, "up"))
    hidden *= jax.random.bernoulli(key, 0.9, hidden.shape)
    return x + jnp.tanh(hidden @ down)


def scanned(weights, x, keys, layer=layer):
    x, sizes = lax.scan(lambda x, w: (layer(x, *w), x.std()), x, (weights, keys))
    return jnp.mean(x**2) + sizes.sum()


def unrolled(weights, x, keys, layer=layer):
    for number in range(LAYERS):
        x = layer(x, [stack[number] for stack in weights], keys[number])
    return jnp.mean(x**2)


def nested(weights, x, keys):
    def twice(x, weights, key):
        return lax.scan(lambda x, _: (layer(x, weights, key), None), x, length=2)[0]

    return scanned(weights, x, keys, twice)


ARGS = (
    [floats(LAYERS, WIDTH, 4 * WIDTH) / 8, floats(LAYERS, 4 * WIDTH, WIDTH) / 16],
    floats(ROWS, WIDTH),
    jax.random.split(jax.random.key(0), LAYERS),
)


def step_of(loss, mesh=None, **options):
    options = {"in_specs": (None, P("d"), None)} | options
    return ap.parallelize(jax.value_and_grad(loss), mesh or make_mesh(d=4), **options)


@pytest.mark.parametrize("loss", [scanned, unrolled, nested])
@pytest.mark.slow
def test_fits_as_compiled_with_the_same_values_and_dropout(loss):
    plain = step_of(loss).plan(*ARGS)
    limit = plain.peak_bytes // 3
    step = step_of(loss, memory_limit=limit)
    plan = step.plan(*ARGS)
    assert plan.recomputed and not plain.recomputed
    assert plan.peak_bytes <= limit and held_bytes(step.lower(*ARGS)) <= limit
    assert_same(step(*ARGS), jax.jit(jax.value_and_grad(loss))(*ARGS))


@pytest.mark.parametrize("loss", [scanned, unrolled])
@pytest.mark.slow
def test_more_memory_buys_a_quicker_step(loss, in_one_piece):
    def plan(limit):
        return step_of(loss, AbstractMesh((4,), ("d",)), hardware="cpu", memory_limit=limit).plan(
            *ARGS
        )

    def matmuls(plan):
        return sum(row.times for row in plan.recomputed if row.op == "dot_general")

    plain, least = plan(None), plan("min")
    between = plan(plain.peak_bytes * 0.7)
    assert least.peak_bytes < between.peak_bytes < plain.peak_bytes
    assert matmuls(least) == pytest.approx(2 * LAYERS, abs=4) and matmuls(between) == 0
    assert least.step_seconds > between.step_seconds
    assert least.mfu * least.step_seconds == pytest.approx(plain.mfu * plain.step_seconds)
    row = least.recomputed[0]
    assert row.source.startswith(__file__) and row.bytes > 0 and row.seconds > 0


def test_it_can_be_turned_off():
    limit = step_of(scanned).plan(*ARGS).peak_bytes // 3
    with pytest.raises(ap.AutoparError, match=r"(?s)No plan fits.*recompute=True"):
        step_of(scanned, memory_limit=limit, recompute=False).plan(*ARGS)
    with pytest.raises(ap.AutoparError, match="recompute must be True or False"):
        step_of(scanned, recompute="no")


@pytest.fixture
def in_one_piece(monkeypatch):
    """The smallest plan then recomputes all that it may, with no chunks or micro-batches."""
    monkeypatch.setattr(thresholds, "AIMS", 0)


@pytest.mark.parametrize("loss", [scanned, unrolled])
def test_what_a_checkpoint_saves_stays_saved(loss, in_one_piece):
    policy = jax.checkpoint_policies.save_only_these_names("up")
    own = jax.checkpoint(layer, policy=policy)
    plan = step_of(lambda *args: loss(*args, own), memory_limit="min").plan(*ARGS)
    assert sum(row.times for row in plan.recomputed if row.op == "dot_general") == LAYERS


def test_an_effect_fires_once(in_one_piece):
    calls = []

    def noisy(x, weights, key):
        shape = jax.ShapeDtypeStruct((), np.float32)
        scale = io_callback(note, shape, jax.random.key_data(key))
        return layer(x, weights, key) * (1 + scale / 100)

    def note(key):
        calls.append(key)
        return np.float32(len(calls))

    step = step_of(lambda *args: scanned(*args, noisy), memory_limit="min")
    assert step.plan(*ARGS).recomputed
    jax.block_until_ready(step(*ARGS))
    assert len(calls) == LAYERS


def test_a_saved_plan_recomputes_the_same(tmp_path, in_one_piece):
    plan = step_of(scanned, memory_limit="min").plan(*ARGS)
    plan.save(tmp_path / "plan.json")
    again = step_of(scanned, plan=ap.load_plan(tmp_path / "plan.json")).plan(*ARGS)
    assert again.recomputed == plan.recomputed and again.peak_bytes == plan.peak_bytes
