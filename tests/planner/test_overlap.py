"""Collectives behind compute: the compilers' flags, and what the schedule does for it."""

import dataclasses
import functools
import itertools

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from jax import lax
from jax.sharding import AbstractMesh
from jax.sharding import PartitionSpec as P

import autopar as ap
from autopar.api import request
from autopar.cost import flags
from autopar.planner import overlap
from autopar.planner import plan as planner
from autopar.schedule import gradients, prefetch
from autopar.schedule.ir import Barrier, is_heavy, map_blocks, moves_of, regions_of
from autopar.schedule.printing import format_schedule
from autopar.schedule.rings import possible_rings, with_rings
from autopar.schedule.verifier import verify
from tests.support import floats, make_mesh, sent_bytes

HIDING = "xla_gpu_enable_latency_hiding_scheduler"


def options_on(mesh, **options):
    return ap.parallelize(jnp.sum, mesh, **options).plan(jnp.ones(8)).compiler_options


def test_a_plan_lists_its_chips_flags_under_the_callers_own():
    mesh = AbstractMesh((8,), ("d",))
    plan = ap.parallelize(jnp.sum, mesh, hardware="h100").plan(jnp.ones(8))
    assert plan.summary()["compiler_options"][HIDING] is True
    assert HIDING in plan.explain()
    assert options_on(mesh, hardware="h100", compiler_options={HIDING: False})[HIDING] is False
    fused = "xla_tpu_enable_async_collective_fusion"
    assert fused in options_on(mesh, hardware="v5e")
    assert fused not in options_on(mesh, hardware="v6e")


def test_a_flag_in_the_environment_is_not_overridden(monkeypatch):
    jax.devices()
    monkeypatch.setenv("XLA_FLAGS", f"--{HIDING}=false")
    assert HIDING not in options_on(AbstractMesh((8,), ("d",)), hardware="h100")


def test_stand_ins_get_no_flags():
    assert options_on(jax.make_mesh((8,), ("d",)), hardware="v5e") == {}


def test_a_flag_that_the_compiler_refuses_is_dropped_with_a_warning(monkeypatch):
    monkeypatch.setitem(flags._BY_PLATFORM, "cpu", {"xla_no_such_flag": True, HIDING: True})
    step = ap.parallelize(jnp.sum, jax.make_mesh((8,), ("d",)))
    with pytest.warns(ap.AutoparWarning, match="refuses xla_no_such_flag, so"):
        assert jax.jit(lambda x: step(x) + 1)(jnp.ones(8)) == 9
    assert step.plan(jnp.ones(8)).compiler_options == {HIDING: True}
    assert step(jnp.ones(8)) == 8


WIDTH = 64
STACK = P(None, "d")


@pytest.fixture(autouse=True)
def _small_weights_count(monkeypatch):
    for module in (prefetch, gradients):
        monkeypatch.setattr(module, "LEAST_BYTES", 4 * WIDTH * WIDTH)


@pytest.fixture(autouse=True)
def _layouts_follow_the_pins(monkeypatch):
    """At these sizes the quickest plan would gather whole stacks, and leave nothing to overlap."""

    def find_plan(graph, machine, goal, progress):
        return planner.find_plan(graph, machine, goal._replace(strategy="propagate"), progress)

    monkeypatch.setattr(request, "find_plan", find_plan)


def layer(x, w):
    h = jnp.tanh(x @ w["a"]) * (x @ w["b"].T)
    return x + h @ w["c"], h.sum(1)


def scanned(**options):
    def loss(weights, x):
        x, sums = lax.scan(layer, x, weights, **options)
        return (x * x).mean() + (sums.mean(1) * jnp.arange(len(sums))).sum() / WIDTH

    return loss


def nested(weights, x):
    stages = jax.tree.map(lambda stack: stack.reshape(2, -1, WIDTH, WIDTH), weights)
    x, sums = lax.scan(functools.partial(lax.scan, layer), x, stages)
    return (x * x).mean() + sums.mean() / WIDTH


def unrolled(weights, x):
    for at in range(len(weights["a"])):
        x, _ = layer(x, {name: stack[at] for name, stack in weights.items()})
    return (x * x).mean()


def arguments(layers, rows=4096):
    normal = np.random.default_rng(0).standard_normal
    weights = {name: normal((layers, WIDTH, WIDTH), np.float32) / WIDTH for name in "abc"}
    return weights, normal((rows, WIDTH), np.float32)


def fsdp(loss, **options):
    step = jax.value_and_grad(loss)
    options = {"hardware": "h100", "recompute": False, **options}
    mesh = jax.make_mesh((8,), ("d",))
    return ap.parallelize(step, mesh, in_specs=(STACK, P("d")), out_specs=(P(), STACK), **options)


def bodies(plan):
    return [region for each, _ in plan._schedule.walk() for region in regions_of(each)]


def prefetched(plan):
    return [len(body.prefetched) for body in bodies(plan) if body.ahead]


def assert_right(step, loss, args):
    got, wanted = step(*args), jax.jit(jax.value_and_grad(loss))(*args)
    for a, b in zip(jax.tree.leaves(got), jax.tree.leaves(wanted), strict=True):
        np.testing.assert_allclose(a, b, rtol=1e-4, atol=1e-5 * np.abs(b).max(initial=0))


@pytest.mark.parametrize(
    ("loss", "layers", "loops"),
    [
        (scanned(), 0, 0),
        (scanned(), 1, 0),
        (scanned(), 4, 2),
        (scanned(reverse=True, unroll=2), 5, 2),
        (nested, 8, 1),  # the outer loop keeps what it gathered for the backward pass
    ],
    ids=["empty", "one", "several", "reversed", "nested"],
)
def test_prefetch_keeps_the_values(loss, layers, loops):
    step, args = fsdp(loss), arguments(layers)
    assert len(prefetched(step.plan(*args))) == loops
    assert_right(step, loss, args)


def test_prefetch_is_counted_and_shown():
    args = arguments(4)
    step = fsdp(scanned())
    plan, plain = step.plan(*args), fsdp(scanned(), hardware="cpu").plan(*args)
    assert prefetched(plan)[0] == 2, "the two matmuls that read the layer's input"
    assert not prefetched(plain)
    assert fsdp(scanned(), strategy="propagate").plan(*args).wire_bytes == plan.wire_bytes
    extra = sum(prefetched(plan)) * 4 * WIDTH * WIDTH * 7 // 8
    assert plan.wire_bytes == plain.wire_bytes + extra
    assert sum(collective.bytes for collective in plan.collectives) == plan.wire_bytes
    assert "an iteration early: all-gather[d]" in format_schedule(plan._schedule)


def test_each_gradient_of_a_layer_is_sent_before_the_next_one():
    args = arguments(3)  # too few layers to prefetch, during which gradients are left to XLA
    step = fsdp(scanned())
    backward = bodies(step.plan(*args))[-1].body
    sent = [x for x in backward if moves_of(x) and x.step.kind == "reduce-scatter"]
    barriers = [x for x in backward if isinstance(x, Barrier)]
    assert len(sent) == 3
    for first, second in itertools.pairwise(sent):
        assert any(first.outputs[0] in x.inputs and second.inputs[0] in x.outputs for x in barriers)
    assert_right(step, scanned(), args)


def test_xla_is_told_the_real_limit_on_memory(monkeypatch):
    def percent(share, **options):
        monkeypatch.setenv("XLA_PYTHON_CLIENT_MEM_FRACTION", share)
        given = options_on(AbstractMesh((8,), ("d",)), hardware="h100", **options)
        return given["xla_gpu_memory_limit_slop_factor"]

    assert percent("0.92") == pytest.approx(100 * 0.92 / 0.8, abs=1)
    assert percent("0.75") == pytest.approx(100 * 0.75 / 0.8, abs=1)
    assert percent("0.92", memory_limit="32GiB") == pytest.approx(100 * 32 / 79.6 / 0.8, abs=1.5)


def test_prefetch_yields_to_the_memory_limit():
    args = arguments(4)
    peak = fsdp(scanned()).plan(*args).peak_bytes
    plan = fsdp(scanned(), memory_limit=peak - 1).plan(*args)
    assert plan.peak_bytes < peak
    assert not prefetched(plan)


def test_the_verifier_refuses_work_that_needs_the_carry_a_iteration_early():
    schedule = fsdp(scanned()).plan(*arguments(4))._schedule
    root = map_blocks(schedule.root, lambda b: b._replace(ahead=b.ahead + 1) if b.ahead else b)
    with pytest.raises(ap.AutoparError, match="cannot run an iteration early"):
        verify(dataclasses.replace(schedule, root=root))


def waits(block):
    """For each gather, how many matmuls lie between the barrier that it waits at and its reader."""
    passed, gathered, found, matmuls = set(), {}, [], 0
    for each in block.body:
        if isinstance(each, Barrier):
            passed.update(each.outputs)
        elif is_heavy(each):
            found += (matmuls - gathered.pop(b.value) for b in each.inputs if b.value in gathered)
            matmuls += 1
        elif each.inputs and each.inputs[0] in passed and moves_of(each):
            gathered[each.outputs[0].value] = matmuls
    return found


def test_a_plan_that_saves_memory_leaves_a_matmul_for_each_gather_to_hide_behind():
    args = arguments(6, rows=512)
    limit = fsdp(unrolled).plan(*args).peak_bytes * 0.9
    step = fsdp(unrolled, memory_limit=limit)
    schedule = step.plan(*args)._schedule
    assert schedule.graph.saves_memory
    found = waits(schedule.root)
    assert len(found) > 8
    assert found.count(0) <= 1, "only the backward pass's first"
    assert_right(step, unrolled, args)


def tensor_and_sequence_parallel(hardware, mesh, **options):
    def loss(weights, x):
        def block(x, w):
            hidden = jnp.tanh(x @ w[0])
            return x + lax.with_sharding_constraint(hidden @ w[1], P(None, mesh.axis_names)), None

        return jnp.mean(lax.scan(block, x, weights)[0].astype("float32") ** 2)

    axes = mesh.axis_names
    specs = (P(None, None, axes), P(None, axes)), P(None, axes)
    return ap.parallelize(jax.value_and_grad(loss), mesh, specs, hardware=hardware, **options)


def rings(plan):
    return [ring for body in bodies(plan) for ring in body.rings()]


def test_a_collective_matmul_is_taken_only_where_it_pays(monkeypatch):
    monkeypatch.setattr(planner, "SPEEDUPS", ())  # sub-axes would leave less to hide

    def plan(tokens, hardware="h100", **options):
        shapes = (2, 8192, 32768), (2, 32768, 8192), (2, tokens, 8192)
        up, down, x = (jax.ShapeDtypeStruct(shape, "bfloat16") for shape in shapes)
        step = tensor_and_sequence_parallel(hardware, AbstractMesh((8,), ("d",)), **options)
        return step.plan((up, down), x)

    large = plan(16384)
    assert {ring.gathers for ring in rings(large)} == {True, False}
    assert "ring reduce-scatter[d]" in format_schedule(large._schedule)
    assert sum(collective.bytes for collective in large.collectives) == large.wire_bytes
    assert not rings(plan(64))
    assert not rings(plan(16384, strategy="propagate"))
    serial = plan(16384, dataclasses.replace(ap.Hardware.preset("h100"), overlap=0))
    assert not rings(serial)
    assert large.step_seconds < serial.step_seconds and large.wire_bytes == serial.wire_bytes


@pytest.mark.parametrize("sizes", [{"d": 4}, {"a": 2, "b": 3}], ids=["one axis", "two"])
def test_a_collective_matmul_keeps_the_values_and_the_bytes(sizes):
    # Slow chips with no latency, so that rings pay at small sizes.
    free = dict.fromkeys(("link_latency", "matmul_latency"), 1e-12)
    slow = {"flops": 1e9, "link_bandwidth": 1e8, "matmul_tile": 1, "matmul_wave": 1}
    hardware = dataclasses.replace(ap.Hardware.preset("h100"), **free, **slow)
    step = tensor_and_sequence_parallel(hardware, make_mesh(**sizes))
    args = (floats(2, 16, 96) / 4, floats(2, 96, 16) / 8), floats(2, 24, 16)
    plan = step.plan(*args)
    assert {ring.gathers for ring in rings(plan)} == {True, False}
    assert sent_bytes(step.lower(*args).compile()) == plan.wire_bytes
    ap.testing.assert_same_result(step, *args)


def test_the_verifier_refuses_a_ring_without_its_matmul():
    schedule = fsdp(scanned(), strategy="propagate").plan(*arguments(4))._schedule

    def in_rings(block):
        body = [each._replace(in_ring=True) if moves_of(each) else each for each in block.body]
        return block._replace(body=body)

    with pytest.raises(ap.AutoparError, match="collective matmul is not next to"):
        verify(dataclasses.replace(schedule, root=map_blocks(schedule.root, in_rings)))


def test_no_barrier_comes_between_a_gradient_and_its_ring(monkeypatch):
    monkeypatch.setattr(overlap, "PASSES", {})
    schedule = fsdp(scanned()).plan(*arguments(3))._schedule
    scatters = [ring.move.outputs[0] for ring in possible_rings(schedule) if not ring.gathers]
    assert len(scatters) > 1
    verify(gradients.with_timely_gradients(with_rings(schedule, scatters)))
