import jax
import jax.numpy as jnp
import numpy as np
import pytest
from jax.sharding import AxisType, NamedSharding
from jax.sharding import PartitionSpec as P

from autopar import AutoparError, ops
from tests.ops.reference import assert_close, normal

PARAMS, BATCH = {"w": normal(3, 2)}, {"x": normal(16, 3), "y": normal(16, 2)}


def loss(params, batch, weight=1.0, how="squared"):
    assert how == "squared"
    return weight * jnp.mean((batch["x"] @ params["w"] - batch["y"]) ** 2)


merged, whole = ops.grad_merge(loss, 4), jax.value_and_grad(loss)


@pytest.mark.parametrize(
    "transform",
    [
        lambda f: lambda *args: f(*args, weight=3.0, how="squared"),
        lambda f: jax.jit(jax.checkpoint(f)),
        lambda f: jax.jit(jax.grad(lambda *args: f(*args)[1]["w"].sum())),
        lambda f: jax.jit(lambda *args: jax.vmap(lambda w: f(*args, weight=w))(jnp.arange(2.0))),
    ],
    ids=["eager", "remat", "grad", "vmap"],
)
def test_equals_the_gradient_of_the_whole_batch(transform):
    assert_close(transform(merged)(PARAMS, BATCH), transform(whole)(PARAMS, BATCH))


@pytest.mark.parametrize("kind", [AxisType.Auto, AxisType.Explicit])
def test_a_split_batch_does_not_move(kind):
    mesh = jax.make_mesh((4, 2), ("x", "y"), (kind, kind))
    params = jax.device_put(PARAMS, NamedSharding(mesh, P(None, "y")))
    batch = jax.device_put(BATCH, NamedSharding(mesh, P("x")))
    with jax.set_mesh(mesh):
        compiled = jax.jit(merged).lower(params, batch).compile()
    assert not any(op in compiled.as_text() for op in ("all-gather", "all-to-all", "-permute"))
    assert_close(compiled(params, batch), whole(PARAMS, BATCH))


def test_each_shard_of_an_explicit_batch_must_hold_whole_micro_batches():
    batch = jax.device_put(BATCH, NamedSharding(jax.make_mesh((8,), ("x",)), P("x")))
    with pytest.raises(AutoparError, match=r"on each of 8 shards\. Use a multiple of 32 rows"):
        merged(PARAMS, batch)


@pytest.mark.parametrize("check_vma", [True, False])
def test_inside_shard_map(check_vma):
    def run(f):
        mesh = jax.make_mesh((2,), ("x",), (AxisType.Auto,))
        specs = {"in_specs": (P(), P("x")), "out_specs": P("x"), "check_vma": check_vma}
        stacked = jax.shard_map(lambda *a: jax.tree.map(jnp.atleast_1d, f(*a)), mesh=mesh, **specs)
        return jax.jit(stacked)(PARAMS, BATCH)

    assert_close(run(merged), run(whole))


def test_micro_batch_i_takes_rows_i_and_every_steps_after():
    mean, _ = ops.grad_merge(lambda w, rows: w * rows.prod(), 2)(1.0, np.float32([1, 2, 3, 4]))
    assert mean == (1 * 3 + 2 * 4) / 2


def test_bfloat16_gradients_are_summed_in_float32():
    ones = np.ones(1024, jnp.bfloat16)
    assert_close(ops.grad_merge(lambda w, x: (w * x).sum(), 1024)(ones[0], ones), [ones[0]] * 2)


def test_the_loss_is_traced_once():
    calls = []
    jax.eval_shape(ops.grad_merge(lambda *args: calls.append(1) or loss(*args), 4), PARAMS, BATCH)
    assert len(calls) == 1
