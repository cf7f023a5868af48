"""The time of a step: rates by dtype and shape, and what overlaps."""

import dataclasses
import random

import jax
import jax.numpy as jnp
import pytest
from jax import lax
from jax.sharding import AbstractMesh
from jax.sharding import PartitionSpec as P

import autopar as ap
from autopar.cost.attained import IN_FULL
from autopar.cost.hidden import exposed_shares
from autopar.cost.simulation import _Links
from benchmarks import forecasts
from tests.cost import decoding

ONE, EIGHT = AbstractMesh((1,), ("d",)), AbstractMesh((8,), ("d",))
# Round figures, free memory traffic, and collectives that compute can hide entirely.
IDEAL = ap.Hardware(
    *("ideal", "cuda", 1e12, 1e15, 1e30, 1e9, 0, 1e9, 0, 8),
    **IN_FULL | {"overlap": 1, "scatter_overlap": 1},
)
SIDE = 1024
GATHER = 7 / 8 * 4 * SIDE**2 / 1e9  # seconds, for one weight


def array(*shape, dtype=jnp.float32):
    return jax.ShapeDtypeStruct(shape, dtype)


def product(chip, m=8192, k=8192, n=8192, dtype=jnp.bfloat16, **options):
    step = ap.parallelize(lambda x, w: jnp.dot(x, w, **options), ONE, hardware=chip)
    return step.plan(array(m, k, dtype=dtype), array(k, n, dtype=dtype))


def matmul_seconds(rows):
    return 2 * rows / 8 * SIDE**2 / 1e12


def scanned(stack, x):
    return lax.scan(lambda x, w: (jnp.tanh(x @ w), None), x, stack)[0]


def fsdp(fn, weights, rows, hardware=IDEAL, **options):
    options = {"in_specs": (P(None, "d"), P("d")), "strategy": "propagate", **options}
    return ap.parallelize(fn, EIGHT, hardware=hardware, **options).plan(weights, array(rows, SIDE))


@pytest.mark.parametrize(
    ("chip", "options", "times"),
    [
        ("h100", {"dtype": jnp.float32}, 2),
        ("h100", {"dtype": jnp.float32, "precision": "highest"}, 990 / 67),
        ("h100", {"dtype": jnp.float8_e4m3fn}, 0.5),
        ("h100", {"precision": "highest"}, 1),
        ("a100", {"dtype": jnp.float8_e4m3fn}, 1),
        ("v5e", {"dtype": jnp.float32}, 1),
        ("v5e", {"dtype": jnp.float32, "precision": "highest"}, 6),
        ("v5e", {"dtype": jnp.int8}, 0.5),
        ("v5e", {"n": 8192 - 127}, 1),  # a tile that is begun is paid for
        ("v5e", {"n": 8192 - 128}, 63 / 64),
        ("v6e", {"n": 8192 - 128}, 1),
    ],
)
def test_a_matmul_is_priced_by_dtype_and_shape(chip, options, times):
    def seconds(**options):
        # An argument that a TPU must first reorder would add the time of that copy.
        hardware = dataclasses.replace(ap.Hardware.preset(chip), memory_bandwidth=1e30)
        return product(hardware, **options).step_seconds - hardware.matmul_latency

    assert seconds(**options) == pytest.approx(times * seconds())


def test_mfu_is_a_share_of_the_peak_which_small_matmuls_are_far_from():
    large, middling, small = (product("h100", n, n, n).mfu for n in (32768, 2048, 512))
    assert large == pytest.approx(ap.Hardware.preset("h100").matmul_share, rel=0.01)
    assert large > 1.3 * middling > 5 * small


def test_attention_has_its_own_rate_and_narrow_heads_waste_the_matrix_unit():
    def mfu(chip):
        step = ap.parallelize(ap.ops.flash_attention, ONE, hardware=chip)
        return step.plan(*[array(1, 16384, 8, 128, dtype=jnp.bfloat16)] * 3).mfu

    assert (mfu("v5p"), mfu("v6e")) == pytest.approx((0.5, 0.25), rel=0.01)


@pytest.mark.parametrize("rows", [8192, 65536])
def test_a_scan_gathers_behind_the_iteration_before_until_the_links_are_full(rows):
    plan = fsdp(scanned, array(10, SIDE, SIDE), rows)
    work = matmul_seconds(rows)
    assert (work < GATHER) == (rows == 8192)
    assert plan.step_seconds == pytest.approx(GATHER + work + 9 * max(GATHER, work))
    assert plan.overlapped_seconds == pytest.approx(10 * max(GATHER, work))


@pytest.mark.parametrize("overlap", [0, 0.75])
def test_compute_hides_only_its_share_of_a_collective(overlap):
    plan = fsdp(scanned, array(10, SIDE, SIDE), 65536, dataclasses.replace(IDEAL, overlap=overlap))
    waited = GATHER + 9 * (1 - overlap) * GATHER
    assert plan.step_seconds == pytest.approx(10 * matmul_seconds(65536) + waited)


def test_unrolled_layers_wait_only_for_the_first_gather():
    def layers(weights, x):
        for w in weights:
            x = jnp.tanh(x @ w)
        return x

    plan = fsdp(layers, [array(SIDE, SIDE)] * 12, 65536, in_specs=P("d"))
    assert plan.step_seconds == pytest.approx(GATHER + 12 * matmul_seconds(65536))


def test_a_collective_between_two_matmuls_is_waited_for():
    def layers(stack, x):
        def layer(x, w):
            return lax.with_sharding_constraint(jnp.tanh(x @ w), P()), None

        return lax.scan(layer, x, stack)[0]

    specs = P(None, None, "d"), P()
    figures = fsdp(layers, array(10, SIDE, SIDE), 256, in_specs=specs).summary()
    assert figures["communication_seconds"] > 0
    serial = figures["compute_seconds"] + figures["communication_seconds"]
    assert figures["step_seconds"] == pytest.approx(serial)


def gradient(stack, x):
    return jax.grad(lambda stack: jnp.sum(scanned(stack, x)))(stack)


def test_a_layers_gradient_is_reduced_behind_the_next_where_the_chip_can():
    def seconds(share):
        hardware = dataclasses.replace(IDEAL, scatter_overlap=share)
        plan = fsdp(gradient, array(10, SIDE, SIDE), 65536, hardware, out_specs=P(None, "d"))
        assert sum(c.times for c in plan.collectives if c.kind == "reduce-scatter") == 10
        return plan.step_seconds

    assert 9 * GATHER <= seconds(0) - seconds(1) + 1e-9 <= 10.001 * GATHER


def test_the_search_discounts_weights_and_their_gradients_but_no_activation():
    plan = fsdp(gradient, array(10, SIDE, SIDE), 65536, "h100")
    shares = exposed_shares(plan._schedule.graph, plan._machine)
    made_by = {value.producer and value.producer.name for value in shares if value.ndim == 2}
    assert made_by == {None, "dot_general"} and set(shares.values()) == {0.25}
    assert all(value.shape[-2:] == (SIDE, SIDE) for value in shares if value.ndim > 1)


def test_the_search_sends_more_where_that_hides_behind_compute():
    def plan(hardware):
        return fsdp(
            scanned,
            array(10, SIDE, SIDE),
            768,
            hardware,
            in_specs=(P(None, "d"), None),
            strategy="auto",
        )

    slow = dataclasses.replace(IDEAL, flops=5e10)
    serial, hiding = plan(dataclasses.replace(slow, overlap=0, scatter_overlap=0)), plan(slow)
    assert hiding.wire_bytes > serial.wire_bytes
    assert hiding.step_seconds < 0.7 * serial.step_seconds


def test_the_links_are_never_booked_twice():
    rng, links, busy = random.Random(0), _Links(), set()
    for _ in range(200):
        earliest, seconds = rng.randrange(1000), rng.randrange(1, 9)
        taken = [tick for tick in range(earliest, 3000) if tick not in busy][:seconds]
        busy.update(taken)
        assert links.send(earliest, seconds) == taken[-1] + 1


@pytest.mark.parametrize("chip", ["h100", "v5p"])
def test_a_published_run_is_forecast_within_a_quarter(chip):
    run = next(run for run in forecasts.published_runs() if run["hardware"] == chip)
    seconds = forecasts.forecast(run, ap.Hardware.preset(chip))
    assert seconds == pytest.approx(run["seconds"], rel=0.25)


# Only bytes take time.
BYTES_ONLY = dataclasses.replace(IDEAL, flops=1e30, memory_bandwidth=1.0)
CACHE_BYTES = 4 * decoding.STACK.size


def decoded(name, donated):
    fn, cache = decoding.STEPS[name]
    step = ap.parallelize(fn, ONE, hardware=BYTES_ONLY, donate_argnums=donated, flash=False)
    return step.plan(cache, decoding.ROW, decoding.POSITION)


@pytest.mark.parametrize("name", ["list", "stack"])
def test_a_cache_is_copied_once_unless_it_is_donated(name):
    kept, donated = decoded(name, ()), decoded(name, 0)
    assert kept.step_seconds - donated.step_seconds == pytest.approx(2 * CACHE_BYTES, rel=0.01)
    assert donated.step_seconds < 4 * CACHE_BYTES  # a slice and two matmuls read it
    assert donated.peak_bytes < 1.2 * CACHE_BYTES and kept.peak_bytes >= 2 * CACHE_BYTES


def test_a_loop_updates_every_layer_of_its_cache_in_place():
    plan = decoded("loop", 0)
    assert plan.step_seconds == pytest.approx(4 * decoded("stack", 0).step_seconds, rel=0.01)
    assert sum(plan.summary()["time_by_kind"].values()) == pytest.approx(plan.step_seconds)
    assert plan.peak_bytes < 1.2 * CACHE_BYTES


def test_a_state_that_is_returned_is_not_written_over():
    assert decoded("kept", 0).peak_bytes >= 2 * CACHE_BYTES


def test_a_lookup_reads_only_its_rows():
    step = ap.parallelize(lambda table, ids: table[ids], ONE, hardware=BYTES_ONLY)
    plan = step.plan(array(100_000, SIDE), array(16, dtype=jnp.int32))
    assert plan.step_seconds == pytest.approx(2 * 16 * SIDE * 4, rel=0.01)
