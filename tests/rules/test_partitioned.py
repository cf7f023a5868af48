"""Ops made with custom_partitioning split as their own rule and callback say."""

import jax
import jax.numpy as jnp
import pytest
from jax import lax
from jax.experimental.custom_partitioning import ArrayMapping, SdyShardingRule, custom_partitioning
from jax.sharding import AbstractMesh, NamedSharding
from jax.sharding import PartitionSpec as P

import autopar as ap
from tests.rules.running import GRID, sent, with_gradient
from tests.support import floats

X, W = floats(16, 8), floats(8, 8)
ROWS, BOTH = P("data"), P("data", "model")


def centred(x):
    return x - x.mean(-1, keepdims=True)


def kernel(x):
    """As `centred`, but on whole arrays in Python, so only a `partition` can split it."""
    return jax.pure_callback(centred, jax.ShapeDtypeStruct(x.shape, x.dtype), x)


def as_offered(mesh, operands, result):
    return mesh, centred, result.sharding, (operands[0].sharding,)


def by_rows(mesh, operands, result):
    rows = NamedSharding(mesh, P(*operands[0].sharding.spec[:-1]))
    return mesh, centred, rows, (rows,)


def refusing(mesh, operands, result):
    if operands[0].sharding.spec[-1]:
        raise ValueError("The last dimension must be whole.")
    return as_offered(mesh, operands, result)


def made(fn, partition, rule=None, **factors):
    op = custom_partitioning(fn)
    op.def_partition(partition, sharding_rule=rule, **factors)
    return op


def from_types(mesh, operands, results):
    assert dict(mesh.shape) == GRID and operands[0].shape == results[0].shape == [16, 8]
    return "b n -> b n", {"need_replication_factors": ("n",)}


BN = (ArrayMapping("b", "n"),)
CENTRED = {
    "text": made(kernel, as_offered, "... n -> ... n", need_replication_factors=("n",)),
    "object": made(kernel, as_offered, SdyShardingRule(BN, BN, need_replication_factors=("n",))),
    "callable": made(kernel, as_offered, from_types),
    "the callback asks for less": made(kernel, by_rows, "b n -> b n"),
    "the callback raises": made(kernel, refusing, "b n -> b n"),
    "the callback sends no halo": made(
        kernel, as_offered, "b n -> b n", permutation_factors=("n",)
    ),
}


@pytest.mark.parametrize("op", CENTRED.values(), ids=CENTRED)
def test_rows_stay_split_and_columns_are_joined(op):
    # One all-to-all of a device's 16 numbers, which moves 'model' to the rows.
    assert sent(op, (X,), BOTH, P(("data", "model")), GRID, centred) == 48


def test_in_a_scan_and_under_grad():
    op = jax.custom_vjp(lambda x: CENTRED["text"](x))
    op.defvjp(lambda x: (op(x), None), lambda _, g: (CENTRED["text"](g),))

    def layers(op):
        return with_gradient(lambda x: lax.scan(lambda x, _: (op(x @ W), None), x, length=2)[0])

    assert sent(layers(op), (X,), P("d"), P("d"), reference=layers(centred)) == 0


@pytest.mark.parametrize("factors", [{}, {"reduction_factors": ("k",)}])
def test_the_callback_completes_its_own_sum(factors):
    def partition(mesh, operands, result):
        inner = operands[0].sharding.spec[1] or ()
        shardings = tuple(x.sharding for x in operands)
        return mesh, lambda a, b: lax.psum(a @ b, inner), result.sharding, shardings

    op = made(lambda a, b: a @ b, partition, "m k, k n -> m n", **factors)
    assert sent(op, (X, W), (BOTH, P("model")), ROWS, GRID) == 2 * 3 / 4 * 8 * 8 * 4


def test_a_permutation_factor_sends_the_callbacks_halo():
    def partition(mesh, operands, result):
        axis = result.sharding.spec[0]
        ring = [(i, (i + 1) % mesh.shape[axis]) for i in range(mesh.shape[axis])]

        def roll(x):
            return jnp.concatenate([lax.ppermute(x[-1:], axis, ring), x[:-1]])

        return mesh, roll, result.sharding, (result.sharding,)

    op = made(lambda x: jnp.roll(x, 1, 0), partition, "i j -> i j", permutation_factors=("i",))
    assert sent(op, (X,), P("d"), P("d")) == 8 * 4


def test_compound_factors_static_arguments_and_trees():
    def pairs(scale, tree):
        return {"y": scale * tree["x"].reshape(-1, 2, 8)}

    def partition(scale, mesh, operands, result):
        result, operands = jax.tree.map(lambda x: x.sharding, (result, operands))
        return mesh, lambda tree: pairs(scale, tree), result, operands

    op = custom_partitioning(pairs, static_argnums=(0,))
    op.def_partition(partition, sharding_rule="(a b) n -> a b n")
    step = ap.parallelize(lambda x: op(3, {"x": x}), AbstractMesh((8,), ("d",)), P("d"))
    assert "custom_partitioning" in {node.op.name for node in step.plan(X)._schedule.graph.nodes}
    assert sent(step.__wrapped__, (X,), P("d"), P("d")) == 0


@pytest.mark.parametrize("op", [made(centred, as_offered), made(centred, None, "b n -> b n")])
def test_with_no_rule_or_no_callback_the_function_itself_is_split(op):
    assert sent(op, (X,), BOTH, BOTH, GRID, centred) == 2 * 3 / 4 * 8 * 4


def test_where_its_operand_is_whole_the_function_itself_runs():
    def looped(x):
        return lax.fori_loop(0, 2, lambda _, x: jnp.where(x > 0, centred(x), 1), x)

    def only_rows(mesh, operands, result):
        return mesh, looped, NamedSharding(mesh, P("d")), (NamedSharding(mesh, P("d")),)

    op = made(looped, only_rows, "b n -> b n")
    assert sent(op, (X,), P(), P()) == sent(op, (X,), P("d"), P("d")) == 0


def test_without_its_rule_it_is_a_fallback():
    with pytest.warns(ap.AutoparWarning, match="custom_partitioning has no rule"):
        rules = ap.RULES.without("custom_partitioning")
        assert sent(made(centred, by_rows, "b n -> b n"), (X,), P("d"), rules=rules) == 7 * 64


def test_a_rule_that_does_not_fit():
    step = ap.parallelize(made(centred, by_rows, "n -> n"), AbstractMesh((8,), ("d",)))
    with pytest.raises(ap.AutoparError, match=r"sharding_rule of .*Name each dimension"):
        step.plan(X)
