"""Loops, branches, checkpoints, callbacks and fallbacks, end to end."""

import jax
import jax.custom_batching
import jax.numpy as jnp
import numpy as np
import pytest
from jax import lax
from jax.experimental import io_callback
from jax.sharding import PartitionSpec as P

import autopar as ap
from tests.rules.running import GRID, LINE, assert_same, sent, with_gradient
from tests.support import floats, held_bytes, ints, make_mesh

X, W = floats(16, 8), floats(8, 8) / 3
ROWS = P("d")
SCALAR_SUM = 7  # bytes for an all-reduce of one float over 8 devices


def propagated(fn, in_specs, sizes=LINE, **options):
    return ap.parallelize(fn, make_mesh(**sizes), in_specs, strategy="propagate", **options)


def test_while_agrees_on_its_condition_and_keeps_its_state_split():
    def shrink(x, w):
        return lax.while_loop(lambda x: (x**2).sum() > 1, lambda x: jnp.tanh(x @ w) / 2, x)

    assert sent(shrink, (X, W), (ROWS, P()), ROWS) == SCALAR_SUM


def test_while_under_vmap_stops_each_example_on_its_own():
    def double(row, times):
        return lax.while_loop(lambda s: s[1] < times, lambda s: (2 * s[0], s[1] + 1), (row, 0))

    assert sent(jax.vmap(double), (X, ints(0, 6, 16)), (ROWS, ROWS), ROWS) <= SCALAR_SUM


def test_while_carries_a_partial_sum():
    def total(x, steps):
        return lax.fori_loop(0, steps, lambda i, s: s + jnp.sin(x * i).sum(0), jnp.ones(8))

    step = propagated(total, (ROWS, P()), out_specs=P())
    assert [c.op for c in step.plan(X, np.int32(5)).collectives] == ["while"]
    assert_same(step(X, np.int32(5)), jax.jit(total)(X, np.int32(5)))


def test_cond_and_switch():
    def choose(x, index):
        branches = [jnp.sin, lambda x: x - x.mean(), lambda x: jnp.zeros_like(x)]
        return lax.cond(index > 0, jnp.tanh, jnp.negative, lax.switch(index, branches, x))

    step = propagated(choose, (ROWS, P()), out_specs=ROWS)
    for index in np.array([-1, 0, 1, 2, 9], np.int32):
        assert_same(step(X, index), jax.jit(choose)(X, index))
    assert step.plan(X, np.int32(0)).wire_bytes == SCALAR_SUM


@pytest.mark.parametrize("reverse", [False, True])
def test_scan_over_layers_sums_each_weight_gradient_once(reverse):
    def layers(x, ws):
        return lax.scan(lambda x, w: (jnp.tanh(x @ w), None), x, ws, reverse=reverse, unroll=2)[0]

    ws = floats(3, 8, 8) / 3
    specs = (ROWS, ROWS, P())
    assert sent(with_gradient(layers), (X, ws), (ROWS, P()), specs) == ws.nbytes * 2 * 7 / 8


def test_scan_along_a_split_dimension_and_over_nothing():
    def running(x):
        empty = lax.scan(lambda c, row: (c + row, row), x[0], x[:0])
        return lax.scan(lambda c, row: (c / 2 + row, c), x[0], x), empty

    sent(running, (X,), (ROWS,))


def test_checkpoint_still_saves_memory():
    def held(wrap):
        def layer(x, w):
            for _ in range(4):
                x = jnp.sin(x @ w)
            return x

        def loss(w, x):
            for _ in range(4):
                x = wrap(layer)(x, w)
            return x.sum()

        step = propagated(jax.grad(loss), (P(), ROWS))
        return held_bytes(step.lower(W, jax.ShapeDtypeStruct((4096, 8), np.float32)))

    assert held(jax.checkpoint) < 0.6 * held(lambda layer: layer)


def _loss(w, batch):
    return jnp.mean(jnp.tanh(batch @ w) ** 2)


def _by_hand(w, batch):
    def add(total, micro_batch):
        return jax.tree.map(jnp.add, total, jax.value_and_grad(_loss)(w, micro_batch)), None

    micro_batches = batch.reshape(-1, 4, 8).swapaxes(0, 1)
    return lax.scan(add, (0.0, jnp.zeros_like(w)), micro_batches)[0]


@pytest.mark.parametrize("accumulate", [ap.ops.grad_merge(_loss, 4), _by_hand])
def test_micro_batches_reduce_once_a_step(accumulate):
    args = W, floats(64, 8)
    assert sent(accumulate, args, (P(), ROWS), P()) == (W.nbytes + 4) * 2 * 7 / 8


def test_gradients_accumulate_across_calls_through_a_keyword():
    def add(w, batch, *, total):
        return total + jax.grad(_loss)(w, batch)

    step, total = propagated(add, (P(), ROWS), donate_argnames="total"), jnp.zeros_like(W)
    for _ in range(3):
        total = step(W, X, total=total)
    assert_same(total, 3 * jax.jit(jax.grad(_loss))(W, X))


def test_prints_and_callbacks_run_once_on_whole_arrays(capfd):
    seen = []

    def record(x):
        seen.append(np.asarray(x))
        return np.float32(len(seen))

    def noisy(x):
        jax.debug.print("total {}", x.astype(jnp.int32).sum())
        lax.fori_loop(0, 2, lambda i, _: jax.debug.print("turn {}", i), None)
        jax.debug.callback(record, x)
        count = io_callback(lambda x: np.int32(len(x)), jax.ShapeDtypeStruct((), np.int32), x)
        return jax.pure_callback(np.flipud, jax.ShapeDtypeStruct(x.shape, x.dtype), x), count

    flipped, count = propagated(noisy, (P("data", "model"),), GRID)(X)
    jax.effects_barrier()
    assert_same((flipped, count), (X[::-1], np.int32(16)))
    assert sorted(capfd.readouterr().out.splitlines()) == [
        f"total {X.astype(np.int32).sum()}",
        "turn 0",
        "turn 1",
    ]
    np.testing.assert_array_equal(seen, [X])


@pytest.mark.parametrize(
    "effect",
    [
        lambda x: jax.debug.print("{}", x, ordered=True),
        lambda x: io_callback(print, None, x, ordered=True),
    ],
)
def test_ordered_effects_are_refused(effect):
    with pytest.raises(ap.AutoparError, match="ordered=True"):
        propagated(effect, (ROWS,)).plan(X)


@pytest.mark.parametrize("op", ["cumsum", "slice", "gather"])
def test_an_op_without_a_rule_runs_whole_and_says_so(op):
    def fn(x):
        y = jnp.cumsum(x, 1)[1:][np.arange(0, 15, 2)]
        return lax.scan(lambda c, _: (jnp.sin(c), None), y, length=2)[0] * 2

    step = propagated(fn, (ROWS,), rules=ap.RULES.without(op))
    with pytest.warns(ap.AutoparWarning, match=rf"{op} at .*test_control_flow.py:\d+ has no rule"):
        result = step(X)
    assert {fallback.op for fallback in step.plan(X).fallbacks} == {op}
    assert_same(result, jax.jit(fn)(X))


def test_a_table_without_the_rules_for_control_flow_is_refused():
    step = propagated(lambda x: lax.map(jnp.sin, x), (ROWS,), rules={"sin": ap.Rule("a -> a")})
    with pytest.raises(ap.AutoparError, match=r"scan at .* rules=ap.RULES \|"):
        step.plan(X)


def test_calls_with_their_own_transposes_and_batching_are_inlined():
    doubled = jax.custom_batching.custom_vmap(lambda x: 2 * x)
    doubled.def_vmap(lambda size, batched, x: (2 * x, *batched))

    def fn(x, w):
        y = jax.custom_derivatives.linear_call(jnp.multiply, jnp.multiply, w[0] * W[0], x)
        return doubled(y)

    assert sent(fn, (X, W), (ROWS, P()), ROWS) == 0


def test_two_stateful_draws_differ_and_every_device_agrees_on_them():
    draws = propagated(lambda: [lax.rng_uniform(0.0, 1.0, (4,)) for _ in range(2)], ())()
    assert not np.array_equal(*draws)
    assert_same(draws, list(map(np.asarray, draws)))


def test_64_bit_draws_and_positions():
    def fn(x, at):
        noise = jax.random.uniform(jax.random.key(1), x.shape, jnp.float64)
        return x + noise, lax.dynamic_slice_in_dim(x, at, 1, allow_negative_indices=False)

    with jax.enable_x64(True):
        sent(fn, (X.astype(np.float64), np.int64(5 - 2**32)), (ROWS, P()), (ROWS, P()))


def test_a_window_past_the_end_survives_the_reshard_after_it():
    """XLA merges the two dynamic slices, and would clamp the first by the size of the second."""
    numbers = lax.GatherDimensionNumbers((0, 1), (), (0,))

    def windows(x, at):
        gathered = lax.gather(x, at[None], numbers, (8, 8), mode="clip")
        return lax.dynamic_slice_in_dim(x, at, 8), gathered

    sent(windows, (X, np.int32(15)), (P(), P()), ROWS)


def test_sizes_that_the_mesh_does_not_divide():
    def odd(x, w):
        y = jnp.concatenate([x, x[:5]])[2:] @ w[:, :7]  # 19 by 7
        return jnp.cumsum(jax.nn.softmax(y, 0), 0).reshape(7, 19)[::3]

    sent(with_gradient(odd), (X, W), (P("data", "model"), P("model")), sizes=GRID)


def test_spare_rows_of_a_frame_reach_no_result():
    def logs(x):  # the row that frames these 15 holds log(0) and 0 / 0
        steps = jnp.abs(x[1:] - x[:-1])
        y = jnp.log(steps) + steps / steps
        return y.sum(0), y.max(0), (-y).min(), y.T @ y, (y > -9).all(), jnp.pad(y, [(1, 0), (0, 0)])

    assert sent(logs, (floats(16, 4),), (ROWS,)) < 16 * 4 * 4


def test_frames_in_two_dimensions_around_a_loop():
    def smooth(u):
        inner = lax.fori_loop(0, 2, lambda _, v: jnp.sin(v), u[2:, 2:] - u[:-2, :-2])
        return u.at[1:-1, 1:-1].add(jnp.tanh(inner))

    sent(with_gradient(smooth), (floats(16, 12),), (P("data", "model"),), sizes=GRID)


def test_the_working_axis_of_a_running_or_ranking_op():
    """Nothing is sent with the other dimension split, and little with the working axis split."""
    fns = [
        lambda x: lax.top_k(x, 4),
        lambda x: ap.ops.topk(x, 4, largest=False),
        jax.nn.log_softmax,
        ap.ops.log_softmax,
        lambda x: lax.cumsum(x, 1),
        lambda x: ap.ops.cummax(x, 1),
        lambda x: ap.ops.cummin(x, -1),
    ]
    x = np.round(floats(8, 1024) * 4)

    def every(x):
        return [(fn(x), with_gradient(fn)(x)[1]) for fn in fns]

    assert sent(every, (x,), (ROWS,), ROWS) == 0
    assert sent(every, (x[:2],), (P(None, "d"),)) < x[:2].nbytes / 8 * 7 / 4


@pytest.mark.parametrize("scan", [lax.cummax, lax.cumprod])
def test_the_gradients_that_jax_spells_out_stay_split(scan):
    def forecast(shape, spec):
        step = propagated(with_gradient(lambda x: scan(x, 1)), (spec,), out_specs=spec)
        return step.plan(jax.ShapeDtypeStruct(shape, np.float32)).wire_bytes

    assert forecast((8, 16), ROWS) == 0
    assert forecast((1, 256), P(None, "d")) < 256 * 4 / 4
