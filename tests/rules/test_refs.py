"""Refs: inside the function, as arguments, and closed over."""

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from jax import lax
from jax.sharding import AxisType, NamedSharding
from jax.sharding import PartitionSpec as P

import autopar as ap
from tests.rules.running import LINE, assert_same, sent, with_gradient
from tests.support import floats, make_mesh, sent_bytes

X, ROWS, MESH = floats(16, 8), P("d"), make_mesh(**LINE)


def ref_in(spec, x=X, mesh=MESH):
    return jax.new_ref(jax.device_put(x, NamedSharding(mesh, spec)))


def test_through_loops_branches_and_calls():
    def fn(x, flag):
        state, count = jax.new_ref(x), jax.new_ref(0)

        def turn():
            count[...] += 1
            state[:, count[...]] = state[:, 0] * 2

        lax.scan(lambda *_: (turn(), None), None, length=2)
        lax.cond(flag, turn, lambda: None)
        lax.while_loop(lambda i: i < count[...], lambda i: (state.addupdate(x), i + 1)[1], 0)
        jax.jit(turn)()
        return jax.ref.freeze(state), count[...]

    assert sent(fn, (X, np.True_), (ROWS, P()), (ROWS, P())) == 0


def test_under_grad():
    def fn(x):
        state = jax.new_ref(x)
        state[:, 4:] *= jnp.sin(state[:, :4])
        return state[...]

    assert sent(with_gradient(fn), (X,), ROWS, ROWS) == 0


def add_to(total, x):
    before = total[...]
    total[...] += x
    return 2 * before


@pytest.mark.parametrize("kind", [AxisType.Auto, AxisType.Explicit])
def test_an_argument_is_updated_where_it_lies(kind):
    mesh = jax.make_mesh((8,), ("d",), (kind,))
    step = ap.parallelize(add_to, mesh, (None, ROWS), out_specs=ROWS)
    for spec in (ROWS, P(), P(None, "d")):
        total = ref_in(spec, mesh=mesh)
        step(total, X)
        assert_same((step(total, X), total[...]), (4 * X, 3 * X))
        assert total.sharding.is_equivalent_to(NamedSharding(mesh, spec), 2)
    total = ref_in(ROWS, mesh=mesh)
    assert sent_bytes(step.lower(total, X).compile()) == step.plan(total, X).wire_bytes == 0
    assert_same(total[...], X)
    assert "updated/total" in step.plan(total, X)._result_paths and str(step.plan(total, X))


def test_closed_over_refs_are_read_on_every_call():
    total, column = ref_in(ROWS), ref_in(P(), np.int32([0]))

    def fn(x):
        total[...] += x[:, column[...]]

    step = ap.parallelize(fn, MESH, ROWS)
    step(X)
    column[...] += 3
    step(X)
    assert_same(total[...], X + X[:, :1] + X[:, 3:4])
    assert step.plan(X).wire_bytes == 0


def test_inside_another_jit():
    step, count = ap.parallelize(add_to, MESH, (None, ROWS)), ref_in(P(), np.int32(0))
    counting = ap.parallelize(lambda: add_to(count, 1), MESH)

    @jax.jit
    def twice(x):
        total = jax.new_ref(x)
        lax.fori_loop(0, 2, lambda *_: (step(total, x), counting(), None)[-1], None)
        return total[...]

    assert_same((twice(X), count[...]), (3 * X, np.int32(2)))


def test_a_ref_neither_moves_nor_is_donated():
    elsewhere = jax.new_ref(jnp.asarray(X))
    with pytest.raises(ap.AutoparError, match=r"closed-over .* cannot move.*device_put"):
        ap.parallelize(lambda x: add_to(elsewhere, x), MESH)(X)
    with pytest.raises(ap.AutoparError, match=r"total is a Ref .* cannot move"):
        ap.parallelize(add_to, MESH, ROWS)(ref_in(P()), X)
    with pytest.raises(ap.AutoparError, match=r"total is a Ref.* Do not donate"):
        ap.parallelize(add_to, MESH, donate_argnums=0)(ref_in(ROWS), X)
    assert_same(elsewhere[...], X)


def test_a_gradient_from_outside_is_refused():
    step, total = ap.parallelize(add_to, MESH), ref_in(ROWS)
    with pytest.raises(ap.AutoparError, match="Ref cannot be differentiated from outside"):
        jax.grad(lambda x: step(total, x).sum())(X)
    assert_same(total[...], X)
