"""Users' own ops and rules, and check_rule's power to catch a wrong one."""

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from jax import lax
from jax.experimental import pallas
from jax.sharding import PartitionSpec as P

import autopar as ap
from autopar.testing import check_rule
from tests.rules.running import GRID, assert_same, sent, with_gradient
from tests.support import floats, ints, make_mesh

A, B = floats(8, 16), floats(16, 8)
MESH, PAIR = make_mesh(**GRID), make_mesh(x=2)
MATMUL = ap.Rule("m k, k n -> m n", linear=[(0,), (1,)])


def pallas_matmul(a, b):
    def kernel(a_ref, b_ref, out_ref):
        out_ref[...] = a_ref[...] @ b_ref[...]

    shape = jax.ShapeDtypeStruct((a.shape[0], b.shape[1]), a.dtype)
    return pallas.pallas_call(kernel, shape, interpret=True)(a, b)


@jax.custom_vjp
def clipped(a, b):
    """A product whose own gradient differs from the true one, so that its loss would show."""
    return pallas_matmul(a, b)


clipped.defvjp(
    lambda a, b: (clipped(a, b), (a, b)),
    lambda saved, g: (pallas_matmul(jnp.tanh(g), saved[1].T), pallas_matmul(saved[0].T, g)),
)
kernel = ap.custom_op(MATMUL, name="kernel")(clipped)


def test_a_pallas_kernel_is_one_op_in_every_layout():
    forward_only = ap.custom_op(MATMUL)(pallas_matmul)
    assert check_rule(forward_only, A, B, mesh=PAIR) == 5
    assert check_rule(kernel, A, B, mesh=PAIR) == 5 + 3  # and its backward op


def _scanned(product):
    return lambda a, b: lax.scan(lambda a, _: (product(a, b) @ b.T / 16, None), a, length=2)[0]


@pytest.mark.parametrize(
    "wrap",
    [
        lambda product: product,
        jax.checkpoint,
        _scanned,
        lambda product: lambda a, b: jax.vmap(product, (0, None))(a.reshape(2, 4, 16), b),
    ],
    ids=["plain", "checkpoint", "scan", "vmap"],
)
def test_a_custom_vjp_keeps_its_gradient_and_its_split(wrap):
    specs, reference = (P("data"), P()), with_gradient(wrap(clipped))
    total = sent(with_gradient(wrap(kernel)), (A, B), specs, (P("data"), *specs), GRID, reference)
    assert total == B.nbytes  # its gradient, summed over two devices


def test_the_table_can_give_or_override_a_rule():
    bare = ap.custom_op(name="bare")(clipped)

    def plan(op, rules):
        step = ap.parallelize(
            op, MESH, (P("data"), P()), None, P("data"), strategy="propagate", rules=rules
        )
        return step.plan(A, B)

    with pytest.warns(ap.AutoparWarning, match="bare has no rule"):
        assert plan(bare, ap.RULES).wire_bytes > 0
    assert plan(bare, ap.RULES | {"bare": MATMUL}).wire_bytes == 0
    assert plan(kernel, ap.RULES | {"kernel": ap.Rule("_ k, k n -> _ n")}).wire_bytes > 0


def test_integers_several_results_and_static_options():
    @ap.custom_op(ap.Rule("b n, b -> b n, b", whole="n"), name="slice")  # a built-in's name, too
    def pick(x, at, *, scale):
        return {"scaled": x * scale, "top": (at + x.argmax(-1)).astype(jnp.int32)}

    args = A, ints(0, 4, 8)
    assert check_rule(pick, *args, mesh=PAIR, scale=2.0) == 2

    def fn(x, at):
        return pick(x, at, scale=2.0), jax.grad(lambda x: pick(x, at, scale=3.0)["scaled"].sum())(x)

    assert sent(fn, args, (P("d"), P("d")), P("d")) == 0
    with pytest.raises(ap.AutoparError, match="hashable"):
        pick(*args, scale=np.ones(2))


def test_a_custom_op_inside_a_shard_map():
    product = ap.custom_op(MATMUL)(jnp.dot)
    mapped = jax.shard_map(product, mesh=MESH, in_specs=(P("data"), P()), out_specs=P("data"))
    want = jax.jit(with_gradient(jnp.dot))(A, B)
    assert_same(jax.jit(with_gradient(mapped))(A, B), want)
    assert_same(ap.parallelize(with_gradient(mapped), MESH)(A, B), want)


RIGHT = {
    "maximum": (ap.Rule("a r -> a", reduce={"r": "max"}), lambda x: x.max(1), A),
    "batch": (ap.Rule("... _ -> ... _"), jax.nn.softmax, floats(2, 4, 6)),
    "group": (ap.Rule("a b -> (a b)"), jnp.ravel, floats(2, 8)),
    "minor to a whole factor": (
        ap.Rule("c a b -> c (a b)", whole="a"),
        lambda x: x.reshape(len(x), -1),
        floats(2, 2, 4),
    ),
    "a factor that the op makes": (ap.Rule("a -> a n"), lambda x: x[:, None] * jnp.arange(4), A[0]),
    "a sum and a maximum": (
        ap.Rule("r s -> ", reduce={"r": "max"}, whole="s"),
        lambda x: x.sum(1).max(),
        A,
    ),
}


@pytest.mark.parametrize("name", RIGHT)
def test_a_right_rule_passes(name):
    rule, fn, x = RIGHT[name]
    assert check_rule(ap.custom_op(rule)(fn), x, mesh=make_mesh(x=2, y=2)) > 0


@jax.custom_vjp
def _centred_gradient(x):
    return 2 * x


_centred_gradient.defvjp(lambda x: (2 * x, None), lambda _, g: (g - g.mean(),))

WRONG = {
    "swapped factors": (ap.Rule("a b -> b a"), jnp.sin, floats(8, 8)),
    "missing whole": (ap.Rule("a b -> a b"), jax.nn.softmax, A),
    "false linear": (ap.Rule("a b -> a b", linear=[0]), jax.nn.relu, A),
    "a mean is no sum": (ap.Rule("a r -> a"), lambda x: x.mean(1), A),
    "min for max": (ap.Rule("a r -> a", reduce={"r": "min"}), lambda x: x.max(1), A),
    "a fixed size": (ap.Rule("a b -> a b"), lambda x: x + np.ones((8, 16), np.float32), A),
    "positions": (ap.Rule("a -> a"), lambda x: x + jnp.arange(len(x)), A[0]),
    "only backward": (ap.Rule("a b -> a b"), _centred_gradient, A),
}


@pytest.mark.parametrize("name", WRONG)
def test_a_wrong_rule_is_caught(name):
    rule, fn, x = WRONG[name]
    culprit = "mine_grad" if name == "only backward" else "mine"
    with pytest.raises(AssertionError, match=rf"The rule of {culprit}\b.* is wrong for \["):
        check_rule(ap.custom_op(rule, name="mine")(fn), x, mesh=PAIR)


def test_a_check_of_nothing_is_an_error():
    with pytest.raises(ap.AutoparError, match="checked nothing"):
        check_rule(jnp.sin, floats(3, 5), mesh=PAIR)
    with pytest.raises(AssertionError, match="sin has no rule"):
        check_rule(jnp.sin, A, mesh=PAIR, rules=ap.RULES.without("sin"))


@pytest.mark.parametrize(
    ("make", "message"),
    [
        (lambda: ap.Rule("a b"), "exactly one '->'"),
        (lambda: ap.Rule("a a -> a"), "repeats a factor"),
        (lambda: ap.Rule("a[b] -> a"), "cannot be read"),
        (lambda: ap.Rule("(... a) -> a"), "cannot be read"),
        (lambda: ap.Rule("a -> a", whole="b"), "no factor 'b'"),
        (lambda: ap.Rule("a r -> a", reduce={"r": "mean"}), "'sum', 'max' or 'min'"),
        (lambda: ap.Rule("a -> a", linear=[1]), "names an operand"),
        (lambda: ap.Rule(None), "text"),
        (lambda: ap.custom_op(jnp.sin), "needs a rule"),
        (lambda: check_rule(ap.custom_op("a -> a")(jnp.sin), A, mesh=PAIR), "names 1 dimensions"),
        (
            lambda: check_rule(ap.custom_op("a b -> a b")(jnp.add), A, A, mesh=PAIR),
            "has 1 operands",
        ),
        (
            lambda: check_rule(ap.custom_op("a b -> a b")(jnp.transpose), A, mesh=PAIR),
            "does not fit",
        ),
    ],
)
def test_a_malformed_rule_is_explained(make, message):
    with pytest.raises(ap.AutoparError, match=message):
        make()
