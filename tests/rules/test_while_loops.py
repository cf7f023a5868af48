"""How long a while_loop is taken to run, and who waits for whom in a vmapped one."""

import re

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from jax import lax
from jax.sharding import AbstractMesh
from jax.sharding import PartitionSpec as P

import autopar as ap
from tests.rules.running import EAGER_TO_SPLIT, GRID, sent
from tests.support import floats, make_mesh

STEPS = np.arange(16, dtype=np.int32) ** 2 % 23  # some devices finish at once


def settle(x, steps, step=jnp.sin):
    return lax.while_loop(lambda s: s[1] < steps, lambda s: (step(s[0]), s[1] + 1), (x, 0))


@pytest.mark.parametrize("options", [{}, {"strategy": "auto", "hardware": EAGER_TO_SPLIT}])
def test_each_device_runs_its_own_examples_to_their_end(options):
    assert sent(jax.vmap(settle), (floats(16, 3), STEPS), (P("d"),) * 2, P("d"), **options) == 0


def test_two_vmaps_on_two_axes_send_nothing():
    tiles, args = P("data", "model"), (floats(4, 4, 3), STEPS.reshape(4, 4))
    assert sent(jax.vmap(jax.vmap(settle)), args, (tiles,) * 2, tiles, GRID) == 0


def test_loops_within_loops_send_nothing():
    def outer(x, steps):
        return settle(x, steps % 3, lambda y: settle(y, steps)[0])

    assert sent(jax.vmap(outer), (floats(16, 3), STEPS), (P("d"),) * 2, P("d")) == 0


def test_devices_that_share_an_example_stay_in_step():
    def solve(w, x, steps):
        return jax.vmap(lambda x, n: settle(x, n, lambda y: jnp.tanh(y @ w)))(x, steps)

    args = floats(8, 8) / 8, floats(16, 8), np.sort(STEPS)
    specs = P("model"), P("data", "model"), P("data")
    sent(solve, args, specs, sizes=GRID)
    step = ap.parallelize(solve, make_mesh(**GRID), specs, strategy="propagate")
    assert set(step.plan(*args).bytes_by_axis) == {"model"}


def test_devices_that_exchange_across_examples_agree_on_the_end():
    def solve(x, steps):
        return settle(x, steps, lambda y: jnp.sin(y + lax.pmean(y, "examples")))

    batched = jax.vmap(solve, axis_name="examples")
    assert sent(batched, (floats(16, 3), STEPS), (P("d"),) * 2, P("d")) > 0


def test_a_print_in_the_loop_runs_as_often_as_on_one_device():
    seen = []

    def noting(y):
        jax.debug.callback(lambda: seen.append(1))
        return jnp.sin(y)

    def solve(x, steps):
        return jax.vmap(settle, (0, 0, None))(x, steps, noting)

    counts = []
    for run in (jax.jit(solve), ap.parallelize(solve, make_mesh(d=8), (P("d"),) * 2)):
        jax.block_until_ready(run(floats(16, 3), STEPS))
        jax.effects_barrier()
        counts.append(len(seen))
    assert counts[1] == 2 * counts[0] > 0


def plan_of(test, start=0, step=1, **options):
    def fn(x):
        with jax.named_scope("solver"):
            return lax.while_loop(lambda s: test(*s), lambda s: (s[0] + step, s[1] / 2), (start, x))

    return ap.parallelize(fn, AbstractMesh((8,), ("d",)), **options).plan(floats(8))


def unknown(i, x):
    return x.max() > 1e-3


@pytest.mark.parametrize(
    ("test", "start", "step", "count"),
    [
        (lambda i, x: i < 2048, 0, 1, 2048),
        (lambda i, x: i <= 100, 10, 3, 31),
        (lambda i, x: i > 0, 50, -2, 25),
        (lambda i, x: i != 70, 0, 1, 70),
        (lambda i, x: unknown(i, x) & (i < 300), 0, 1, 300),
        (lambda i, x: ~((i >= 40) | (x < 0).all()), 0, 1, 40),
        (lambda i, x: unknown(i, x) | (i < 300), 0, 1, None),
        (lambda i, x: i < 2**30, 0, 1, None),
        (unknown, 0, 1, None),
    ],
)
def test_the_bound_is_read_from_the_condition(test, start, step, count):
    plan = plan_of(test, start, step)
    (loop,) = plan.summary()["while_loops"]
    assert (loop["iterations"], loop["basis"]) == ((count, "bound") if count else (1000, "assumed"))
    time = " ".join(re.search(r"^Time.*?^Bound", plan.explain(), re.M | re.S)[0].split())
    assert f"runs {loop['iterations']:,} times" in time and ("is assumed" in time) == (not count)
    assert ("one iteration of each loop" in plan.explain()) == (not count)


@pytest.mark.parametrize("given", [77, {"solver": 77}, {"test_while_loops.py:*": 77}])
def test_a_count_can_be_given(given):
    (loop,) = plan_of(unknown, while_iterations=given).summary()["while_loops"]
    assert (loop["iterations"], loop["basis"]) == (77, "given")


@pytest.mark.parametrize(
    ("given", "message"),
    [(0, "positive int"), (True, "positive int"), ({"a": 1.5}, "positive"), ({"a": 1}, "no while")],
)
def test_a_bad_count_is_refused(given, message):
    with pytest.raises(ap.AutoparError, match=message):
        plan_of(unknown, while_iterations=given)


def test_a_saved_plan_outlives_its_count(tmp_path):
    plan_of(unknown, while_iterations=77).save(tmp_path / "plan.json")
    again = plan_of(unknown, plan=ap.load_plan(tmp_path / "plan.json"), while_iterations=5)
    assert again.summary()["while_loops"][0]["iterations"] == 5


def test_a_long_loop_is_laid_out_and_timed_as_the_same_scan():
    def token(weights, x):
        return x + jax.nn.relu(x @ weights[0]) @ weights[1]

    def by_while(weights, x):
        return settle(x, 2048, lambda x: token(weights, x))[0]

    def by_scan(weights, x):
        return lax.scan(lambda x, _: (token(weights, x), None), x, length=2048)[0]

    up, down, x = (
        jax.ShapeDtypeStruct(s, "bfloat16") for s in ((4096, 16384), (16384, 4096), (64, 4096))
    )
    mesh = AbstractMesh((4, 8), ("hosts", "gpus"))
    a, b = (
        ap.parallelize(f, mesh, hardware="h100").plan((up, down), x) for f in (by_while, by_scan)
    )
    assert (
        a.strategy_name == b.strategy_name and "tensor-parallel over hosts" not in a.strategy_name
    )
    assert a.step_seconds == pytest.approx(b.step_seconds, rel=0.02)
