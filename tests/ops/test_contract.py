"""What every op promises: one equation each way, and the same numbers however it is run."""

from collections import Counter
from collections.abc import Callable
from dataclasses import dataclass
from functools import cached_property

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from jax.extend.core import subjaxprs
from jax.interpreters.partial_eval import dce_jaxpr
from jax.sharding import AxisType, NamedSharding
from jax.sharding import PartitionSpec as P

from autopar import AutoparError, ops
from tests.ops import reference
from tests.ops.reference import assert_close, normal, quick_jit, with_gradients


@dataclass
class Case:
    """An op that works on each row of its arguments' leading dimension on its own."""

    name: str
    op: Callable
    reference: Callable
    args: tuple

    def first(self, *args):
        return jax.tree.leaves(self.op(*args))[0]

    def loss(self, *args):
        return jnp.sin(self.first(*args)).sum()

    @cached_property
    def expected(self):
        return quick_jit(lambda *args: with_gradients(self.reference, *args))(*self.args)

    def check(self, f, args=None):
        got = quick_jit(lambda *args: with_gradients(f, *args))(*(args or self.args))
        assert_close(got, self.expected)
        return got


X = np.round(normal(4, 8, 3))  # with ties
QKV = normal(4, 8, 4, 2), normal(4, 8, 2, 2), normal(4, 8, 2, 2, seed=1)
CU, IDS = np.array([0, 3, 7]), np.array([0, 0, 1, 1, 1, 0, 2, 2])
SMOOTH = [
    Case(
        "expand",
        lambda x: ops.expand(x, (-1, -1, 3)),
        lambda x: jnp.broadcast_to(x, X.shape),
        (X[..., :1],),
    ),
    Case("topk", lambda x: ops.topk(x, 3, -2), lambda x: reference.topk(x, 3, 1), (X,)),
    Case("log_softmax", lambda x: ops.log_softmax(x, 1), lambda x: jax.nn.log_softmax(x, 1), (X,)),
    Case("cummax", lambda x: ops.cummax(x, 1), lambda x: reference.cummax(x, 1), (X,)),
    Case("cummin", lambda x: ops.cummin(x, -2), lambda x: reference.cummin(x, 1), (X,)),
]
ATTENTION = [
    Case(
        "flash_attention",
        lambda *qkv: ops.flash_attention(*qkv, segment_ids=IDS, causal=True),
        lambda *qkv: reference.attention(*qkv, np.tril(IDS[:, None] == IDS)),
        QKV,
    ),
    Case(
        "flash_attn_unpadded",
        lambda *qkv: ops.flash_attn_unpadded(*qkv, CU, CU),
        lambda *qkv: reference.attention(*qkv, reference.packed_mask(CU, CU, 8, 8, False)),
        QKV,
    ),
]


def each(cases):
    return pytest.mark.parametrize("case", cases, ids=lambda case: case.name)


every_op = each(SMOOTH + ATTENTION)


def count_equations(jaxpr):
    own = Counter(eqn.primitive.name for eqn in jaxpr.eqns)
    return sum(map(count_equations, subjaxprs(jaxpr)), own)


def scanned(f):
    """`f` on each half of the rows in turn."""

    def run(*args):
        halves = [x.reshape(2, -1, *x.shape[1:]) for x in args]
        return jax.tree.map(jnp.concatenate, jax.lax.map(lambda xs: f(*xs), halves))

    return run


def test_the_cases_cover_every_op():
    assert {case.name for case in SMOOTH + ATTENTION} | {"grad_merge"} == set(ops.__all__)


@every_op
def test_eagerly(case):
    assert_close(with_gradients(case.op, *case.args), case.expected)
    with jax.disable_jit():
        assert_close(case.op(*case.args), case.expected[0])


@every_op
def test_under_scan_and_remat(case):
    case.check(scanned(jax.checkpoint(case.op)))


@every_op
@pytest.mark.parametrize(
    ("wrap", "forwards"), [(jax.jit, 1), (jax.vmap, 1), (scanned, 1), (jax.checkpoint, 2)]
)
def test_one_equation_each_way(case, wrap, forwards):
    args = [x[None] for x in case.args] if wrap is jax.vmap else case.args
    f = wrap(lambda *args: jnp.sin(case.first(*args)))
    traced = jax.jit(jax.value_and_grad(lambda *args: f(*args).sum())).trace(*args)
    jaxpr, _ = dce_jaxpr(traced.lojax.jaxpr.jaxpr, True)
    ours = {name: n for name, n in count_equations(jaxpr).items() if name.startswith(case.name)}
    backward = {} if case.name == "expand" else {f"{case.name}_grad": 1}
    assert ours == {case.name: forwards, **backward}


@every_op
def test_under_vmap(case):
    def mapped(*args):
        stacked = [x.reshape(2, 2, *x.shape[1:]).swapaxes(0, 1) for x in args]
        return jax.tree.map(jnp.concatenate, jax.vmap(case.op, in_axes=1)(*stacked))

    case.check(mapped)


@every_op
@pytest.mark.parametrize("check_vma", [True, False])
def test_inside_shard_map(case, check_vma):
    mesh = jax.make_mesh((2,), ("x",), (AxisType.Auto,))
    specs = {"in_specs": P("x"), "out_specs": P("x")}
    case.check(jax.shard_map(case.op, mesh=mesh, check_vma=check_vma, **specs))


@every_op
@pytest.mark.parametrize("kind", [AxisType.Auto, AxisType.Explicit])
def test_on_a_mesh_that_splits_the_rows_and_the_working_axis(case, kind):
    mesh = jax.make_mesh((2, 2), ("x", "y"), (kind, kind))
    args = jax.device_put(case.args, NamedSharding(mesh, P("x", "y")))
    assert case.expected  # computed outside the mesh
    with jax.set_mesh(mesh):
        results, grads = case.check(case.op, args)
    if kind == AxisType.Explicit:
        assert all(y.sharding.spec[0] == "x" for y in jax.tree.leaves(results))
        assert [jax.typeof(g) for g in grads] == [jax.typeof(x) for x in args]


@every_op
def test_eagerly_on_an_explicit_mesh_that_is_not_set(case):
    mesh = jax.make_mesh((2,), ("x",), (AxisType.Explicit,))
    results = case.op(*jax.device_put(case.args, NamedSharding(mesh, P("x"))))
    assert_close(results, case.expected[0])
    assert all(y.sharding.spec[0] == "x" for y in jax.tree.leaves(results))


@each(SMOOTH)
def test_forward_mode_and_second_order(case):
    (x,), t = case.args, normal(*case.args[0].shape, seed=2)

    def derivatives(f):
        def loss(x):
            return jnp.sin(jax.tree.leaves(f(x))[0]).sum()

        def slope(x):
            return jax.jvp(loss, (x,), (t * x,))[1]

        over_reverse = jax.jvp(jax.grad(loss), (x,), (t,))[1]
        twice_reverse = jax.grad(lambda x: (jax.grad(loss)(x) * t).sum())(x)
        return slope(x), jax.grad(slope)(x), over_reverse, twice_reverse

    assert_close(*quick_jit(lambda: (derivatives(case.op), derivatives(case.reference)))())


@each(ATTENTION)
def test_a_missing_derivative_names_the_op(case):
    def tangent(*args):
        return jax.jvp(case.op, args, args)

    second = jax.grad(lambda *args: jax.grad(case.loss)(*args).sum())
    for f in (tangent, jax.jit(tangent), jax.jit(second), jax.jit(jax.hessian(case.loss))):
        with pytest.raises(AutoparError, match=f"{case.name} has a first reverse-mode"):
            f(*case.args)
