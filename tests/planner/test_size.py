"""A program's size changes the search's effort, and neither its costs nor what a pin means."""

import jax
import jax.numpy as jnp
import pytest
from jax import lax
from jax.sharding import AbstractMesh
from jax.sharding import PartitionSpec as P

import autopar as ap
from autopar.planner.evaluation import Config, Evaluator
from autopar.planner.layouts.folding import can_be_exact
from autopar.spmd.placement import split_axes
from tests.planner.limited import array, mlp

GRID = AbstractMesh((2, 4), ("data", "model"))
MEGATRON = [(P(None, "model"), P("model"))] * 2, P("data"), P()


def plan_beside(other, extra, **options):
    def step(layers, x, other):
        for _ in range(extra):
            other = jnp.sin(other)
        return jax.grad(mlp)(layers, x), other

    args = [(array(1024, 4096), array(4096, 1024))] * 2, array(65536, 1024), other
    return ap.parallelize(step, GRID, hardware="h100", **options).plan(*args)


@pytest.mark.parametrize("other", [array(), array(8)])
@pytest.mark.parametrize("options", [{}, {"in_specs": MEGATRON, "strategy": "propagate"}])
def test_unrelated_ops_change_nothing(other, options):
    small, large = plan_beside(other, 0, **options), plan_beside(other, 300, **options)
    assert can_be_exact(large._schedule.graph) == (not other.shape)
    assert large.wire_bytes == pytest.approx(small.wire_bytes, rel=0.01)
    assert large.peak_bytes == pytest.approx(small.peak_bytes, rel=0.01)


def test_a_pinned_weight_is_used_as_it_is_pinned():
    """Gathering these weights would send a fifth of the bytes."""
    plan = plan_beside(array(8), 300, in_specs=MEGATRON, strategy="propagate")
    weights = [c for c in plan.collectives if "4096" in c.value]
    assert weights and {(c.kind, c.axes) for c in weights} == {("all-reduce", ("data",))}


def branches(x, w):
    return lax.cond(x[0, 0] > 0, lambda: jnp.tanh(x @ w), lambda: jnp.sort(x, 0) @ w)


def open_loop(x, w):
    return lax.while_loop(lambda x: x.sum() < 1, lambda x: jnp.sort(x @ w, 0), x)


def many_readers(x, w):
    return jnp.sort(x, 0), jnp.sort(x.T, 1), jnp.sort(x, 1) @ w, lax.cumsum(x, 0), lax.sort(x, 0)


# A schedule also shares the first steps of two reshards, which a sum over pairs cannot see.
@pytest.mark.parametrize(("fn", "saved"), [(branches, 0), (open_loop, 0), (many_readers, 0.01)])
def test_the_search_and_the_forecast_agree(fn, saved):
    step = ap.parallelize(fn, GRID, (P("data", "model"), P("model")), hardware="cpu")
    plan = step.plan(array(4096, 4096), array(4096, 4096))
    solution = Evaluator(plan._schedule.graph, plan._machine, print).evaluate(Config())
    assert 1 - saved - 1e-4 < solution.totals.seconds / solution.answer.cost <= 1


@pytest.mark.parametrize("axes", [4, 6])
def test_many_mesh_axes_all_find_work(axes):
    mesh = AbstractMesh((2,) * axes, tuple("abcdef"[:axes]))
    plan = ap.parallelize(jax.grad(mlp), mesh).plan([(array(8192, 8192),) * 2], array(2**17, 8192))
    one = ap.parallelize(jax.grad(mlp), AbstractMesh((1,), ("a",)))
    alone = one.plan([(array(8192, 8192),) * 2], array(2**17, 8192)).summary()["compute_seconds"]
    assert plan.summary()["compute_seconds"] < 1.2 * alone / 2**axes


def test_axes_that_take_turns_all_split_the_matmuls_that_they_reach():
    """Gathering this small batch and repeating the work would send fewer bytes."""
    mesh = AbstractMesh((2,) * 5, tuple("abcde"))
    specs = P(), P(mesh.axis_names)
    step = ap.parallelize(jax.grad(mlp), mesh, specs, out_specs=P(), strategy="propagate")
    schedule = step.plan([(array(256, 256), array(256, 256))], array(32, 256))._schedule
    for node, placement in zip(schedule.graph.nodes, schedule.placements, strict=True):
        if node.signature.flops:
            assert {*split_axes(node.signature, placement.choice)} == {*mesh.axis_names}
