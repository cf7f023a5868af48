import dataclasses
import itertools
import re
import subprocess
import sys

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from jax.sharding import AbstractMesh
from jax.sharding import PartitionSpec as P

import autopar as ap
from autopar.cost.forecast import totals
from autopar.cost.machine import Machine
from autopar.planner.layouts.folding import fold
from autopar.planner.layouts.roles import any_roles
from autopar.schedule.builder import write
from autopar.selftest.decoder import ADAM, RECIPES, Decoder, train_step, with_adam
from autopar.spmd.placement import every_placement
from autopar.testing.compare import difference
from tests.support import floats, held_bytes, make_mesh, sent_bytes

GRID = AbstractMesh((2, 4), ("data", "model"))
WIDE = Decoder(layers=4, width=2048, mlp=8192, heads=16, vocab=8192, batch=32, seq=512)


def array(*shape):
    return jax.ShapeDtypeStruct(shape, np.float32)


def plan_decoder(model, mesh=GRID, **options):
    step = ap.parallelize(train_step(), mesh, hardware="h100", donate_argnums=0, **options)
    return step.plan(*model.abstract_arguments())


def shared_product(x, w):
    y = x @ w
    return jnp.tanh(y) * y


@pytest.mark.parametrize(
    ("fn", "shapes", "sizes", "in_specs", "out_specs"),
    [
        (lambda x, a, b: x @ a @ b, [(4096, 512), (512, 8192), (8192, 512)], (2, 4), P(), P()),
        (shared_product, [(512, 16384), (16384, 4096)], (2, 4), P("a"), P(None, "b")),
        (lambda x: jnp.sort(x, 0).sum(1), [(8192, 6144)], (3, 2), P("b"), P()),
        (lambda x, w: (x @ w).T, [(8192, 8192), (8192, 64)], (2, 2, 2), P("c", "a"), P("b")),
    ],
)
def test_equals_brute_force_on_small_graphs(fn, shapes, sizes, in_specs, out_specs):
    mesh = AbstractMesh(sizes, tuple("abc"[: len(sizes)]))
    # Without overlap a step's time is a sum, of which the search finds the least.
    serial = dataclasses.replace(ap.Hardware.preset("h100"), overlap=0, scatter_overlap=0)
    step = ap.parallelize(fn, mesh, in_specs=in_specs, out_specs=out_specs, hardware=serial)
    plan = step.plan(*(array(*shape) for shape in shapes))
    schedule = plan._schedule
    graph = schedule.graph
    assert not plan._transforms  # another form has too many ops to try every plan

    def open_to(node):
        if node.role != "op":
            return [schedule.placements[node.index]]
        # Passing partial sums on is tried wherever there is a sum to pass: after the first op.
        roles = dict.fromkeys(graph.mesh.axes, range(-1, len(node.signature.factors)))
        first = all(value.producer is None for value in node.op.operands)
        return every_placement(node.signature, graph.mesh, roles if first else None)

    everything = itertools.product(*map(open_to, graph.nodes))
    best = min(totals(write(graph, each), plan._machine).seconds for each in everything)
    assert plan.step_seconds == pytest.approx(best, rel=1e-5)


@pytest.mark.parametrize("recipe", ["ZeRO-1", "FSDP + tensor"])
@pytest.mark.slow
def test_honours_pins_and_is_no_worse_than_propagation(recipe):
    specs = WIDE.specs(GRID, RECIPES[recipe])
    auto, carried = (plan_decoder(WIDE, in_specs=specs, strategy=s) for s in ("auto", "propagate"))
    assert auto.in_shardings == carried.in_shardings
    assert auto.step_seconds <= carried.step_seconds


@pytest.mark.slow
def test_the_shapes_decide_between_data_and_tensor_parallelism():
    many_tokens = plan_decoder(WIDE._replace(batch=512))
    assert not [c for c in many_tokens.collectives if "[512,512," in c.value]
    few_tokens = plan_decoder(WIDE._replace(width=8192, batch=2, seq=256))
    assert not [c for c in few_tokens.collectives if re.search(r"\[8192,8192\]", c.value)]


def test_experts_are_split_and_tokens_travel_to_them():
    def layer(tokens, up, down):
        return jnp.einsum(
            "gecf,efd->gecd", jax.nn.relu(jnp.einsum("gecd,edf->gecf", tokens, up)), down
        )

    mesh = AbstractMesh((8,), ("d",))
    step = ap.parallelize(
        layer,
        mesh,
        in_specs=(P("d"), None, None),
        out_specs=P("d"),
        hardware="h100",
        memory_limit="3GiB",
    )
    plan = step.plan(array(8, 8, 512, 4096), array(8, 4096, 16384), array(8, 16384, 4096))
    assert [s.spec for s in plan.in_shardings[1:]] == [P("d"), P("d")]
    assert [c.kind for c in plan.collectives] == ["all-to-all"] * 2


def test_one_long_sequence_is_split():
    def loss(weights, x):
        q, k, v = (jnp.einsum("bsd,dhk->bshk", x, w) for w in weights)
        return jnp.sum(ap.ops.flash_attention(q, k, v, causal=True) ** 2)

    args = [array(256, 1, 128)] * 3, array(1, 131072, 256)
    peaks = [
        ap.parallelize(
            jax.grad(loss), AbstractMesh((n,), ("s",)), hardware="h100", memory_limit="min"
        )
        .plan(*args)
        .peak_bytes
        for n in (2, 8)
    ]
    assert peaks[1] < 0.3 * peaks[0]


@pytest.mark.slow
def test_limits_are_met_and_cost_time():
    loose, tightest = plan_decoder(WIDE), plan_decoder(WIDE, memory_limit="min")
    assert tightest.peak_bytes < 0.85 * loose.peak_bytes
    limit = (tightest.peak_bytes + loose.peak_bytes) // 2
    between = plan_decoder(WIDE, memory_limit=limit)
    assert between.peak_bytes <= limit
    assert loose.step_seconds <= between.step_seconds <= tightest.step_seconds


def test_a_limit_that_cannot_be_met_says_what_is_large():
    with pytest.raises(ap.AutoparError) as raised:
        plan_decoder(WIDE._replace(layers=1), memory_limit="100MiB")
    for part in ("100.0 MiB", "smallest peak", "float32[", "devices"):
        assert part in str(raised.value)


def deep_mlp(weights, x):
    for w in weights:
        x = jnp.tanh(x @ w)
    return jnp.mean(x**2)


def test_fsdp_frees_gathered_weights_under_a_limit():
    weights, x = [floats(256, 256, seed=i) / 16 for i in range(12)], floats(8 * 256, 256)
    fn, mesh = jax.grad(deep_mlp), make_mesh(d=8)
    pins = {"in_specs": P("d"), "out_specs": P("d"), "strategy": "propagate"}
    kept = ap.parallelize(fn, mesh, **pins)
    limit = kept.plan(weights, x).peak_bytes - 7 * weights[0].nbytes
    freed = ap.parallelize(fn, mesh, memory_limit=limit, **pins)
    before, after = (held_bytes(step.lower(weights, x)) for step in (kept, freed))
    assert after < before - 5 * weights[0].nbytes
    assert after == pytest.approx(freed.plan(weights, x).peak_bytes, rel=0.2)
    assert not any(map(difference, freed(weights, x), jax.jit(fn)(weights, x)))


@pytest.mark.slow
def test_forecasts_match_the_compiled_program():
    model, mesh = WIDE._replace(layers=1), make_mesh(data=2, model=4)
    step = ap.parallelize(train_step(), mesh, hardware="h100", donate_argnums=0)
    plan, lowered = step.plan(*model.abstract_arguments()), step.lower(*model.abstract_arguments())
    assert plan.wire_bytes == pytest.approx(sent_bytes(lowered.compile()), rel=0.02)
    assert plan.peak_bytes == pytest.approx(held_bytes(lowered), rel=0.2)


@pytest.mark.slow
def test_a_long_sequence_is_forecast_with_the_gradients_that_a_cpu_puts_off():
    args = Decoder(1, 1024, 4096, 8, 2, 8000, 1, 8192).abstract_arguments()
    step = ap.parallelize(train_step(), make_mesh(data=2, model=4), donate_argnums=0)
    assert step.plan(*args).peak_bytes == pytest.approx(held_bytes(step.lower(*args)), rel=0.1)


@pytest.mark.slow
def test_repeated_layers_fold_into_the_same_decisions():
    graphs = [plan_decoder(WIDE._replace(layers=n))._schedule.graph for n in (4, 8)]
    few, many = (max(fold(graph, any_roles(graph))) for graph in graphs)
    assert many == few < len(graphs[0].nodes) / 2


def test_scanned_layers_are_gathered_one_at_a_time():
    def loss(stack, x):
        return jnp.mean(jax.lax.scan(lambda x, w: (jnp.tanh(x @ w), None), x, stack)[0] ** 2)

    weights = array(16, 512, 512)
    state = weights, jax.eval_shape(ADAM.init, weights)
    specs = (P(None, "model"), None), P("model")
    step = ap.parallelize(with_adam(loss), GRID, in_specs=specs, strategy="propagate")
    gathers = [c for c in step.plan(state, array(65536, 512)).collectives if c.kind == "all-gather"]
    assert [c.times for c in gathers] == [17, 17]  # with the one that is prefetched in vain


def test_an_axis_that_crosses_hosts_is_dearer():
    h100 = ap.Hardware.preset("h100")
    one_host = dataclasses.replace(h100, island_size=64)

    def seconds(axis, hardware):
        mesh = AbstractMesh((8, 8), ("outer", "inner"))
        step = ap.parallelize(lambda x: x, mesh, in_specs=P(axis), out_specs=P(), hardware=hardware)
        return step.plan(array(2**28)).step_seconds

    assert seconds("inner", h100) == seconds("outer", one_host)
    assert seconds("inner", h100) == pytest.approx(2**30 * 7 / 8 / (0.8 * 450e9), rel=0.01)
    assert seconds("outer", h100) == pytest.approx(2**30 * 7 / 8 / (0.9 * 50e9), rel=0.01)


@pytest.mark.parametrize(
    ("kind", "name"),
    [
        ("NVIDIA H100 80GB HBM3", "h100"),
        ("NVIDIA A100-SXM4-80GB", "a100"),
        ("TPU v5 lite", "v5e"),
        ("TPU v5", "v5p"),
        ("TPU v6 lite", "v6e"),
        ("TPU v4", "v4"),
        ("B200", "b200"),
    ],
)
def test_device_kinds_find_their_presets(kind, name):
    assert ap.Hardware.preset(kind).name == name


def test_fake_devices_are_detected():
    mesh = make_mesh(d=8)
    assert Machine(ap.Hardware.detect(mesh), mesh).hardware.name == "cpu"


@pytest.mark.slow
def test_every_process_finds_the_same_plan(tmp_path):
    script = (
        "import sys; from tests.planner.test_auto import *;"
        "plan_decoder(WIDE._replace(layers=2), memory_limit='min').save(sys.argv[1])"
    )
    subprocess.run([sys.executable, "-c", script, tmp_path / "theirs"], check=True)
    plan_decoder(WIDE._replace(layers=2), memory_limit="min").save(tmp_path / "ours")
    assert (tmp_path / "ours").read_bytes() == (tmp_path / "theirs").read_bytes()
