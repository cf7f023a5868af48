"""`assert_reaches` and `plan.losses`, on programs small enough to have one sensible plan."""

import inspect

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from jax import lax
from jax.sharding import PartitionSpec as P

import autopar as ap
from autopar.explain.paths import AxisTrace
from tests.report.programs import line_of, plan_of

ATTENTION = "flash_attn_unpadded"
SHAPE = (8, 16, 4, 8)  # batch, tokens, heads, dim
BATCH, WHOLE = P("data"), P(None, None, None, None)


def widen(cos):
    return ap.ops.expand(cos, (-1, -1, SHAPE[2], -1))  # the expand


def attend(q):
    bounds = jnp.broadcast_to(jnp.array([0, 16]), (len(q), 2))
    return ap.ops.flash_attn_unpadded(q, q, q, bounds, bounds)  # the attention


def rotated(x, cos):
    return attend(x * widen(cos))


def planned(fn, x=BATCH, cos=BATCH, **options):
    return plan_of(fn, SHAPE, (8, 16, 1, 8), in_specs=(x, cos), **options)


def failure(plan, axis="data", op=ATTENTION):
    with pytest.raises(AssertionError) as caught:
        ap.testing.assert_reaches(plan, axis=axis, through="expand", op=op)
    return str(caught.value)


def clauses(plan, axis="data", op=ATTENTION):
    """Whether (a), (b) and (c) of the definition hold, worked out apart from the check."""
    schedule = plan._schedule
    nodes = [node for node in schedule.graph.nodes if node.role == "op"]
    expands = [node for node in nodes if node.op.name == "expand"]
    (end,) = (node for node in nodes if node.op.name == op)

    def arrives(value):
        return axis in schedule.made(value).used_axes and any(
            use.node is end or any(map(arrives, use.node.op.results))
            for use in schedule.graph.used_by[value]
            if axis in schedule.needed(use).used_axes
        )

    def gathers(node):
        had, has = schedule.made(node.op.operands[0]), schedule.placements[node.index].operands[0]
        return axis in had.split_axes and axis not in has.split_axes

    return (
        AxisTrace(schedule, axis).splits_work(end),
        any(arrives(node.op.results[0]) for node in expands),
        not any(map(gathers, expands)),
    )


def in_scan(x, cos):
    wide = widen(cos)
    return lax.scan(lambda x, _: (attend(x * wide), None), x, length=3)[0]


def only_by_the_carry(x, cos):
    """The expand's result gets to the attention in the next iteration."""
    return lax.scan(lambda x, _: (attend(x) * widen(cos), None), x, length=3)[0]


def in_remat(x, cos):
    wide = widen(cos)
    return jax.value_and_grad(lambda x: jax.checkpoint(lambda x: attend(x * wide))(x).sum())(x)


def in_cond(x, cos):
    return lax.cond(x[0, 0, 0, 0] > 0, lambda w: attend(x * w), lambda w: x, widen(cos))


NESTED = [rotated, in_scan, only_by_the_carry, in_remat, in_cond]


@pytest.mark.parametrize("fn", NESTED)
def test_the_batch_axis_arrives(fn):
    ap.testing.assert_reaches(planned(fn), axis="data", through="expand", op=ATTENTION)


def test_a_sound_plan_has_no_loss():
    assert planned(in_scan).losses == ()


@pytest.mark.parametrize("fn", NESTED)
def test_a_missing_rule_is_named_with_its_line_and_the_path(fn):
    with pytest.warns(ap.AutoparWarning, match="expand"):
        plan = planned(fn, rules=ap.RULES.without("expand"))
    culprit, cause, path = failure(plan).partition("Cause: missing rule")
    assert cause and f"dropped by expand at {line_of(__file__, 'the expand')}" in culprit
    assert path.endswith(f"{ATTENTION} at {line_of(__file__, 'the attention')}")
    (loss,) = (loss for loss in plan.losses if loss.cause == "missing rule")
    assert (loss.axis, loss.op) == ("data", "expand")
    assert loss.source.endswith(line_of(__file__, "the expand"))


def test_the_axis_may_start_at_the_expanded_dimension():
    plan = planned(rotated, x=P("data", None, "model"))
    assert "model" not in plan.in_shardings[1].spec
    ap.testing.assert_reaches(plan, axis="model", through="expand", op=ATTENTION)


def test_a_path_may_pass_through_a_partial_sum():
    def fn(x, cos, w):
        return jnp.einsum("bthd,b->thd", x * widen(cos), w).sum(0)

    plan = plan_of(fn, SHAPE, (8, 16, 1, 8), (8,), in_specs=P("data"))
    ap.testing.assert_reaches(plan, axis="data", through="expand", op="dot_general")
    # The sum passes through the last op, which is so on an unbroken path but not itself split.
    assert clauses(plan, op="reduce_sum") == (False, True, True)
    assert "'data' holds a partial sum" in failure(plan, op="reduce_sum")


def test_an_op_that_runs_whole_fails():
    plan = planned(rotated, op_specs={ATTENTION: WHOLE})
    assert not clauses(plan)[0]
    assert f"pin: op_specs['{ATTENTION}']" in failure(plan)


def test_a_broken_path_fails_though_the_op_is_split():
    def fn(x, cos):
        wide = lax.with_sharding_constraint(widen(cos), WHOLE)  # the constraint
        return attend(x * wide)

    plan = planned(fn, op_specs={"expand": P("data")})
    assert clauses(plan) == (True, False, True)
    line = line_of(__file__, "the constraint")
    assert f"pin: with_sharding_constraint at {line} asks for [_, _, _, _]" in failure(plan)
    (loss,) = plan.losses
    assert (loss.axis, loss.cause) == ("data", "pin") and loss.source.endswith(line)
    assert loss.bytes == plan.wire_bytes == 8 * 16 * 4 * 8 * 4 // 2


def test_a_second_expand_that_gathers_fails_though_a_path_is_whole():
    def fn(x, cos, sin):
        with jax.named_scope("sin"):
            wide = ap.ops.expand(sin, SHAPE)  # the other expand
        return attend(x * widen(cos) + wide)

    narrow = (8, 16, 1, 8)
    plan = plan_of(fn, SHAPE, narrow, narrow, in_specs=P("data"), op_specs={"sin/expand": WHOLE})
    assert clauses(plan) == (True, True, False)
    assert f"dropped by sin/expand at {line_of(__file__, 'the other expand')}" in failure(plan)


def test_one_unbroken_path_is_enough():
    def fn(x, cos):
        wide = widen(cos)
        return attend(x * wide + lax.with_sharding_constraint(wide, WHOLE))

    plan = planned(fn, op_specs={"expand": P("data")})
    ap.testing.assert_reaches(plan, axis="data", through="expand", op=ATTENTION)


def test_every_op_that_is_fed_counts_and_no_other():
    def fn(x, cos, feeds):
        with jax.named_scope("second"):
            second = attend(x * widen(cos) if feeds else x)
        return rotated(x, cos), second

    options = {"op_specs": {f"second/{ATTENTION}": WHOLE}}
    unfed = planned(lambda x, cos: fn(x, cos, False), **options)
    ap.testing.assert_reaches(unfed, axis="data", through="expand", op=ATTENTION)
    assert "does not reach second/" in failure(planned(lambda x, cos: fn(x, cos, True), **options))


def test_a_conflict_names_the_op_that_has_another_use_for_the_axis():
    def fn(x, cos, w):
        q = jnp.einsum("bthd,dke->bthke", widen(cos), w)  # the product
        return attend(q.sum(3))

    plan = plan_of(
        fn,
        SHAPE,
        (8, 16, 1, 8),
        (8, 4096, 8),
        in_specs=(None, P("data"), P(None, "data")),
        op_specs={"expand": P("data")},
    )
    line = line_of(__file__, "the product")
    assert f"Cause: conflict: dot_general at {line} uses 'data' for dimension 1" in failure(plan)
    (loss,) = plan.losses
    assert (loss.cause, loss.op) == ("conflict", "dot_general") and loss.source.endswith(line)


def test_a_gather_before_the_expand_is_traced_back():
    def fn(x, cos):
        return rotated(x, lax.with_sharding_constraint(cos, WHOLE))  # the early constraint

    plan = planned(fn, x=WHOLE, out_specs=P(), op_specs={"expand": P(P.UNCONSTRAINED)})
    assert line_of(__file__, "the early constraint") in failure(plan)


def test_an_axis_that_nothing_brings_fails():
    assert "nothing brings 'model'" in failure(planned(rotated), axis="model")


@pytest.mark.parametrize(
    "fn", [lambda x, cos: attend(x), lambda x, cos: attend(x) * widen(cos), lambda x, c: widen(c)]
)
def test_it_cannot_pass_for_want_of_ops(fn):
    assert f"No expand feeds any {ATTENTION}" in failure(planned(fn))


def test_a_donated_argument_is_not_fed_by_its_replacement():
    plan = planned(lambda x, cos: attend(x) * widen(cos), donate_argnums=0)
    assert "No expand feeds" in failure(plan)


@pytest.mark.parametrize(
    ("change", "message"),
    [
        ({"axis": "date"}, "'date' is unknown. The mesh is data=2,model=1"),
        ({"axis": "model"}, "'model' has size 1"),
        ({"axis": ["data"]}, "is unknown"),
        ({"through": "expnad"}, "'expnad' is unknown.*expand"),
        ({"op": "flash_attn"}, f"'flash_attn' is unknown.*{ATTENTION}"),
        ({"plan": rotated}, "Expected a Plan"),
    ],
)
def test_a_mistake_in_the_question_is_an_error_and_not_a_failure(change, message):
    plan = planned(rotated, sizes={"data": 2, "model": 1})
    question = {"plan": plan, "axis": "data", "through": "expand", "op": ATTENTION} | change
    assert list(question) == list(inspect.signature(ap.testing.assert_reaches).parameters)
    with pytest.raises(ap.AutoparError, match=message):
        ap.testing.assert_reaches(**question)


def test_a_dimension_that_a_rule_keeps_whole_is_a_loss():
    op = ap.custom_op(ap.Rule("a -> a", whole=["a"]), name="kernel")(jnp.sort)
    (loss,) = plan_of(lambda x: op(jnp.sin(x)), (8,), in_specs=P("data")).losses
    assert (loss.cause, loss.op) == ("whole dimension", "kernel")


def test_the_end_of_a_split_that_the_plan_chose_is_a_trade():
    op = ap.custom_op(ap.Rule("a b -> a b", whole=["a", "b"]), name="kernel")(jnp.sort)
    mesh, big = jax.sharding.AbstractMesh((4,), ("data",)), np.ones((1024, 1024), np.float32)
    loss = ap.parallelize(lambda x: op(x @ x), mesh, hardware="cpu").plan(big).losses[-1]
    assert (loss.cause, loss.op) == ("cost", "kernel") and "whole" in loss.reason


def test_a_size_that_the_axis_does_not_divide_is_a_loss():
    (loss,) = plan_of(lambda x: x.reshape(2, 6), (12,), in_specs=P("model")).losses
    assert (loss.cause, loss.op) == ("size", "reshape") and "4 ways" in loss.reason


def test_a_pinned_result_is_a_loss():
    (loss,) = plan_of(jnp.sin, (8,), in_specs=P("data"), out_specs=P()).losses
    assert loss.cause == "pin" and "the spec for result asks for [_]" in str(loss)


def test_neither_a_sum_nor_a_move_to_another_dimension_is_a_loss():
    summed = plan_of(lambda x: x.sum(0), (8, 8), in_specs=P("data"), out_specs=P())
    moved = plan_of(jnp.sin, (8, 8), in_specs=P("data"), out_specs=P(None, "data"))
    assert summed.collectives and moved.collectives
    assert not moved.losses and all(loss.cause == "cost" for loss in summed.losses)
