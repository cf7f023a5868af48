"""The schedule's passes and its verifier, each on its own."""

import dataclasses
import re

import jax
import jax.numpy as jnp
import pytest
from jax import lax
from jax.sharding import AbstractMesh
from jax.sharding import PartitionSpec as P

import autopar as ap
from autopar.layouts.layout import Layout
from autopar.schedule.buckets import fill_buckets
from autopar.schedule.builder import write
from autopar.schedule.ir import Barrier, Bucket, Buffer, Move, Run, is_backward, moves_of
from autopar.schedule.verifier import verify
from tests.planner.limited import array
from tests.rules.running import assert_same
from tests.support import floats, make_mesh

LINE = AbstractMesh((8,), ("d",))


def of_kind(schedule, kind):
    return [each for each, _ in schedule.walk() if isinstance(each, kind)]


def test_small_neighbouring_gathers_share_a_bucket_and_large_ones_do_not():
    args = [array(64), array(128), array(2**20), array(64, dtype=jnp.int32)]
    step = ap.parallelize(lambda *xs: xs, LINE, P("d"), out_specs=P(), hardware="cpu")
    schedule = step.plan(*args)._schedule
    (bucket,) = of_kind(schedule, Bucket)
    assert [buffer.value.shape for buffer in bucket.outputs] == [(64,), (128,)]
    assert len(of_kind(schedule, Move)) == 2
    plain = write(schedule.graph, schedule.placements).root
    assert fill_buckets(plain, schedule.mesh, 256).body == plain.body  # only one is so small


def test_what_is_lowered_is_what_is_scheduled_and_forecast():
    args = floats(64), floats(8, 16), floats(2**16)
    step = ap.parallelize(lambda *xs: xs, make_mesh(d=8), P("d"), out_specs=P())
    plan, text = step.plan(*args), step.lower(*args).as_text()
    assert text.count("stablehlo.all_gather") == 2 < len(plan.collectives)
    assert_same(step(*args), args)
    alone = ap.parallelize(lambda x: x, make_mesh(d=8), P("d"), out_specs=P()).plan(args[0])
    assert plan.collectives[0].seconds < 0.6 * alone.collectives[0].seconds  # half the latency


def deep(weights, x):
    for w in weights:
        x = jnp.tanh(x @ w)
    return jnp.mean(x**2)


def fsdp(**options):
    pins = {"in_specs": P("d"), "out_specs": P("d"), "strategy": "propagate", "recompute": False}
    step = ap.parallelize(jax.grad(deep), make_mesh(d=8), **pins, **options)
    return step, ([array(256, 256)] * 4, array(2048, 256))


def test_only_a_plan_that_saves_memory_makes_its_gathers_wait():
    step, args = fsdp()
    assert not of_kind(step.plan(*args)._schedule, Barrier)
    step, args = fsdp(memory_limit="min")
    schedule = step.plan(*args)._schedule
    barriers = of_kind(schedule, Barrier)
    assert step.lower(*args).as_text().count("optimization_barrier") == len(barriers)
    waited = {buffer for barrier in barriers for buffer in barrier.outputs}
    gathers = [move for move, _ in schedule.moves() if move.step.kind == "all-gather"]
    assert len(gathers) == 7 and sum(move.inputs[0] in waited for move in gathers) >= 5


def test_a_backward_loop_waits_for_the_gradients_before_it():
    def loss(weights, x):
        hidden, _ = lax.scan(lambda x, w: (jnp.tanh(x @ w), None), x, weights[0])
        return jnp.mean((hidden @ weights[1]) ** 2)

    args = (array(4, 64, 64), array(64, 512)), array(256, 64)
    body = ap.parallelize(jax.grad(loss), LINE, (P(), P("d"))).plan(*args)._schedule.root.body
    at = next(at for at, each in enumerate(body) if is_backward(each) and each.regions)
    assert (64, 512) in [buffer.value.shape for buffer in body[at - 1].inputs]
    assert isinstance(body[at - 1], Barrier) and body[at - 1].outputs[0] in body[at].inputs


def swap_operands(body):
    at = next(at for at, each in enumerate(body) if isinstance(each, Run) and len(each.inputs) == 2)
    body[at] = body[at]._replace(inputs=body[at].inputs[::-1])


def skip_a_reshard(body):
    move = next(each for each in body if moves_of(each))
    body.remove(move)
    for at, each in enumerate(body):
        body[at] = each._replace(
            inputs=tuple(move.inputs[0] if b in move.outputs else b for b in each.inputs)
        )


def change_a_collective(body):
    at = next(at for at, each in enumerate(body) if isinstance(each, Move))
    body[at] = body[at]._replace(step=body[at].step._replace(kind="all-reduce"))


def drop_an_op(body):
    body.remove(next(each for each in body if isinstance(each, Run)))


def move_a_reshard_last(body):
    body.append(body.pop(next(at for at, each in enumerate(body) if isinstance(each, Move))))


def add_a_barrier_that_gathers(body):
    (made,) = body[0].outputs
    body.insert(1, Barrier((made,), (Buffer(made.value, Layout([("d",), ()])),)))


@pytest.mark.parametrize(
    ("damage", "message"),
    [
        (swap_operands, "dot_general .* needs its float32"),
        (skip_a_reshard, r"needs its float32\[256,256\] as \[_, _\], but is given .* \[d, _\]"),
        (change_a_collective, "all-reduce over .* cannot take"),
        (drop_an_op, "does not run its program's ops"),
        (move_a_reshard_last, "reads a value before it is made"),
        (add_a_barrier_that_gathers, "a barrier changes a value or its layout"),
    ],
)
def test_the_verifier_finds(damage, message):
    step, args = fsdp()
    schedule = step.plan(*args)._schedule
    verify(schedule)
    damage(schedule.root.body)
    with pytest.raises(ap.AutoparError, match=message):
        verify(schedule)


def test_the_verifier_holds_a_placement_to_its_rule():
    step, args = fsdp()
    schedule = step.plan(*args)._schedule
    placements = list(schedule.placements)
    at = next(node.index for node in schedule.graph.nodes if node.signature.flops)
    placements[at] = placements[at]._replace(results=(Layout.whole(2),))
    with pytest.raises(ap.AutoparError, match=r"the rule of dot_general .* does not allow"):
        verify(dataclasses.replace(schedule, placements=placements))


def test_the_ir_can_be_printed_after_any_pass(monkeypatch, capsys):
    monkeypatch.setenv("AUTOPAR_PRINT_AFTER", "all")
    step, args = fsdp(memory_limit="min")
    step.plan(*args)
    stages = dict(re.findall(r"(?s)== after (\w+)\n(.*?)(?=== after|\Z)", capsys.readouterr().err))
    assert list(stages)[:2] == ["trace", "inlining"] and "= tanh(" in stages["trace"]
    assert "= residual(" in stages["search"] and "all-gather[d]" in stages["reshards"]
    assert stages["reshards"].count("= barrier(") == 0 < stages["barriers"].count("= barrier(")
    monkeypatch.setenv("AUTOPAR_PRINT_AFTER", "bucket")
    with pytest.raises(ap.AutoparError, match=r"names 'bucket'.* buckets"):
        fsdp()[0].plan(*args)
