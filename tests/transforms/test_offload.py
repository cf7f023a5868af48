"""Residuals and optimizer state on the host, and layers of one scan that keep other residuals."""

import dataclasses
import functools

import jax
import jax.numpy as jnp
import numpy as np
import optax
import pytest
from jax import lax
from jax.sharding import AbstractMesh
from jax.sharding import PartitionSpec as P

import autopar as ap
from autopar import thresholds
from benchmarks.scanned import Scanned, train_step
from tests.support import floats, make_mesh

LAYERS, WIDTH, ROWS = 8, 16, 512
ADAM = optax.adam(1e-2, eps=1e-2)  # a smaller one would blow up the rounding of tiny gradients
# Slow chips, so that the link to the host has time at these sizes.
SLOW = dataclasses.replace(
    ap.Hardware.preset("h100"), flops=1e9, link_bandwidth=3e7, matmul_tile=1, matmul_wave=1
)
NO_HOST = dataclasses.replace(SLOW, host_bandwidth=0)


@pytest.fixture(autouse=True)
def _small_arrays_count(monkeypatch):
    monkeypatch.setattr(thresholds, "LEAST_OFFLOAD", 256)


def layer(x, w):
    return x + (jnp.tanh(x @ w["a"]) * (x @ w["b"])) @ w["c"], x.mean()


def scanned(weights, x, **options):
    x, means = lax.scan(layer, x, weights, **options)
    return (x * x).mean() + means @ jnp.arange(LAYERS)


def unrolled(weights, x):
    for at in range(LAYERS):
        x, _ = layer(x, {name: stack[at] for name, stack in weights.items()})
    return (x * x).mean()


def arguments(rows=ROWS, width=WIDTH):
    weights = {n: floats(LAYERS, width, width, seed=i) / width for i, n in enumerate("abc")}
    return weights, floats(rows, width)


def limited(fn, args, share, hardware=SLOW, **options):
    """With a share of the memory that it would take beside its arguments, were nothing saved."""
    parallel = functools.partial(ap.parallelize, fn, make_mesh(d=2), (None, P("d")))
    free = parallel(hardware=hardware, recompute=False).plan(*args)
    given = free.memory_by_kind["arguments"]
    limit = given + share * (free.peak_bytes - given)
    return parallel(hardware=hardware, memory_limit=limit, **options)


def names(plan):
    return [transform.name for transform in plan._transforms]


def assert_close(got, wanted):
    for a, b in zip(jax.tree.leaves(got), jax.tree.leaves(wanted), strict=True):
        np.testing.assert_allclose(a, b, rtol=1e-4, atol=1e-5 * np.abs(b).max())


LOSSES = {
    "scanned": scanned,
    "reversed": functools.partial(scanned, reverse=True, unroll=3),
}


def test_residuals_of_unrolled_layers_go_to_the_host_if_nothing_else_fits():
    fn, args = jax.value_and_grad(unrolled), arguments()
    assert "offload" not in names(limited(fn, args, 0.5).plan(*args))
    step = limited(fn, args, 0.5, recompute=False)
    assert "offload" in names(step.plan(*args))
    assert_close(step(*args), jax.jit(fn)(*args))


@pytest.mark.parametrize("name", LOSSES)
def test_residuals_go_to_the_host_rather_than_be_computed_again(name):
    fn, args = jax.value_and_grad(LOSSES[name]), arguments()
    step = limited(fn, args, 0.45)
    plan, without = step.plan(*args), limited(fn, args, 0.45, offload=False).plan(*args)
    assert plan.summary()["offloaded_bytes"]["activations"] > 0
    assert "offload" not in names(without) and "Offloads" not in without.explain()
    assert plan.step_seconds < 0.97 * without.step_seconds
    assert "of activations from each device to its host" in plan.explain()
    assert_close(step(*args), jax.jit(fn)(*args))


@pytest.mark.parametrize("name", LOSSES)
def test_the_last_layers_keep_what_not_all_have_room_for(name, tmp_path):
    fn, args = jax.value_and_grad(LOSSES[name]), arguments()
    steps = [limited(fn, args, share, NO_HOST) for share in (0.36, 0.4, 0.44)]
    plans = [step.plan(*args) for step in steps]
    assert plans[0].step_seconds > plans[1].step_seconds > plans[2].step_seconds
    step, plan = next(x for x in zip(steps, plans, strict=True) if "split layers" in names(x[1]))
    assert_close(step(*args), jax.jit(fn)(*args))
    plan.save(tmp_path / "plan.json")
    again = ap.parallelize(fn, plan.mesh, plan=ap.load_plan(tmp_path / "plan.json")).plan(*args)
    assert (again.step_seconds, again.peak_bytes) == (plan.step_seconds, plan.peak_bytes)


def test_the_hosts_memory_is_a_limit():
    fn, args = jax.value_and_grad(scanned), arguments()

    def offloaded(hardware):
        plan = limited(fn, args, 0.35, hardware).plan(*args)
        return sum(plan.summary()["offloaded_bytes"].values())

    room = 0.7 * offloaded(SLOW)
    assert 0 < offloaded(dataclasses.replace(SLOW, host_memory_bytes=room)) <= room
    assert offloaded(NO_HOST) == offloaded(ap.Hardware.preset("cpu")) == 0


def adam_step(state, x):
    value, grads = jax.value_and_grad(scanned)(state[0], x)
    updates, moments = ADAM.update(grads, state[1])
    return (optax.apply_updates(state[0], updates), moments), value


def adam_arguments():
    weights, x = arguments(rows=4, width=64)
    return (weights, ADAM.init(weights)), x


def without_room_for_the_moments(**options):
    weights = 3 * LAYERS * 64 * 64 * 4 / 2
    options = {"hardware": SLOW, "memory_limit": 3.6 * weights, "donate_argnums": 0, **options}
    return ap.parallelize(adam_step, make_mesh(d=2), **options)


def on_host(tree):
    return {x.sharding.memory_kind == "pinned_host" for x in jax.tree.leaves(tree) if x.ndim}


def assert_trains_right(step, steps=3):
    (state, x), (wanted, _) = adam_arguments(), adam_arguments()
    for _ in range(steps):
        (state, value), (wanted, loss) = step(state, x), jax.jit(adam_step)(wanted, x)
        assert_close(value, loss)
    assert_close(state[1], wanted[1])
    return state, x


def test_the_optimizers_state_stays_on_the_host_under_one_plan():
    step = without_room_for_the_moments()
    plan = step.plan(*adam_arguments())
    state, x = assert_trains_right(step)
    assert (on_host(state[0]), on_host(state[1])) == ({False}, {True})
    assert step.plan(state, x) is plan
    assert plan.summary()["offloaded_bytes"] == {
        "state": 3 * LAYERS * 64 * 64 * 4,
        "activations": 0,
    }
    with pytest.raises(ap.AutoparError, match="No plan fits"):
        without_room_for_the_moments(offload=False).plan(*adam_arguments())


def test_the_first_step_frees_the_state_that_it_moves_to_the_host():
    state, x = adam_arguments()
    state = jax.tree.map(jnp.asarray, state)
    without_room_for_the_moments()(state, x)
    assert all(moment.is_deleted() for moment in state[1][0].mu.values())


def test_a_saved_plan_takes_state_from_the_devices_and_from_the_host(tmp_path):
    without_room_for_the_moments().plan(*adam_arguments()).save(tmp_path / "plan.json")
    saved = ap.load_plan(tmp_path / "plan.json")
    state, x = assert_trains_right(without_room_for_the_moments(plan=saved))
    assert without_room_for_the_moments(plan=saved).plan(state, x).peak_bytes == saved.peak_bytes
    with pytest.raises(ap.AutoparError, match="Drop offload=False"):
        without_room_for_the_moments(plan=saved, offload=False).plan(*adam_arguments())


def test_state_that_is_not_donated_or_is_a_loops_carry_is_not_moved():
    with pytest.raises(ap.AutoparError, match="No plan fits"):
        without_room_for_the_moments(donate_argnums=()).plan(*adam_arguments())
    step, (state, x) = without_room_for_the_moments(), adam_arguments()
    step.plan(state, x)
    with pytest.raises(ap.AutoparError, match="No plan fits"):
        lax.scan(step, state, x[None])


def test_a_step_with_room_to_spare_computes_its_light_ops_again():
    args = Scanned(32, 4096, 14336, 32, 8, 128256, batch=64, seq=2048).abstract_arguments()
    mesh = AbstractMesh((8, 8), ("data", "model"))
    options = {"hardware": "h100", "memory_limit": np.inf}
    lean, stored = (
        ap.parallelize(train_step(), mesh, **options, recompute=choice).plan(*args)
        for choice in (True, False)
    )
    assert lean.step_seconds < 0.97 * stored.step_seconds
    assert lean.recomputed and "dot_general" not in {row.op for row in lean.recomputed}


def test_propagation_keeps_the_planners_recomputation_and_offloading():
    model = Scanned(80, 8192, 28672, 64, 8, 128256, batch=64, seq=8192)
    args, mesh = model.abstract_arguments(), AbstractMesh((64,), ("d",))
    options = {"hardware": "h100", "donate_argnums": 0}
    auto = ap.parallelize(train_step(), mesh, **options).plan(*args)
    specs = jax.tree.map(lambda x: x.spec, auto.in_shardings)
    ordered = ap.parallelize(train_step(), mesh, specs, strategy="propagate", **options).plan(*args)
    assert "FSDP" in ordered.strategy_name and "offload" in names(ordered)
    assert ordered.step_seconds < 1.03 * auto.step_seconds


def test_a_step_that_offloads_lowers_for_tpus():
    model = Scanned(16, 4096, 14336, 32, 8, 32768, batch=32, seq=8192)
    args, mesh = model.abstract_arguments(), AbstractMesh((16,), ("d",))
    step = ap.parallelize(train_step(), mesh, hardware="v5e", donate_argnums=0)
    assert "offload" in names(step.plan(*args))
    assert "pinned_host" in step.lower(*args).as_text()
