"""Sizes that the mesh does not divide: padding, parts of an axis, and flattened dimensions."""

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from jax import lax
from jax.sharding import AbstractMesh
from jax.sharding import PartitionSpec as P

import autopar as ap
from tests.rules.running import assert_same
from tests.support import floats, ints, make_mesh, sent_bytes

pytestmark = pytest.mark.usefixtures("quick_compilation")


def shape(*sizes, dtype="bfloat16"):
    return jax.ShapeDtypeStruct(sizes, dtype)


def rewrites(plan):
    return [transform.name for transform in plan._transforms]


def split(x, *spec):
    return lax.with_sharding_constraint(x, P(*spec))


@pytest.mark.parametrize("mode", ["fill", "clip"])
def test_an_odd_vocabulary_is_split_and_indices_beyond_it_keep_their_meaning(mode):
    def run(table, x, ids, pin=lambda x, *spec: x):
        def loss(table):
            logits = pin(x @ pin(table, "d").T, None, "d")
            picked = jnp.take_along_axis(ap.ops.log_softmax(logits), ids[:, None], 1, mode=mode)
            rows = jnp.take(pin(table, "d"), ids, 0, mode=mode)
            return jnp.nansum(picked) + jnp.nansum(rows), (picked, (-logits * logits).argmax(1))

        return jax.value_and_grad(loss, has_aux=True)(table)

    args = floats(13, 8), floats(6, 8), np.int32([0, 12, 13, 15, 99, -1])
    step = ap.parallelize(lambda *args: run(*args, split), make_mesh(d=8))
    assert_same(step(*args), run(*args))
    assert "float32[6,16] [_, d]" in step.plan(*args).explain(scope="*")


def test_a_padded_batch_passes_scans_attention_and_dropout():
    def run(weights, x, key, pin=lambda x, *spec: x):
        def layer(x, w):
            q = (x @ w).reshape(*x.shape[:2], 2, 4)
            mixed = ap.ops.flash_attention(q, q, q, causal=True).reshape(x.shape)
            return x + jnp.log(mixed**2), x.max()  # which is -inf in a row of zeros

        def loss(weights):
            kept = pin(x, "d") * jax.random.bernoulli(key, 0.9, x.shape)
            y, peaks = lax.scan(layer, kept + x, weights)
            return jnp.mean(jnp.cumsum(y, 0, dtype=y.dtype)) + peaks.sum()

        return jax.value_and_grad(loss)(weights)

    args = floats(2, 8, 8) / 8 + 1, floats(7, 4, 8) / 8 + 1, jax.random.key(0)
    step = ap.parallelize(lambda *xs: run(*xs, split), make_mesh(d=4), strategy="propagate")
    assert_same(step(*args), jax.jit(run)(*args), atol=1e-3)
    assert "[8,4,2,4] [d, _, _, _]" in step.plan(*args).explain(why="flash_attention")


def test_one_row_under_a_constraint_stays_whole_and_keys_are_refused():
    step = ap.parallelize(lambda x: split(x, "d"), make_mesh(d=4))
    assert_same(step(floats(1, 3)), floats(1, 3))
    with pytest.raises(ap.AutoparError, match=r"does not divide dimension 0 .* Pad it yourself"):
        step(jax.random.split(jax.random.key(0), 3))


def test_the_search_pads_heads_where_that_is_quicker():
    def seconds(heads):
        def attend(w, x):
            q, k, v = (x @ part for part in w[:3])
            qkv = (y.reshape(1, 1000, heads, 128) for y in (q, k, v))
            return ap.ops.flash_attention(*qkv).reshape(q.shape) @ w[3].T

        step = ap.parallelize(attend, AbstractMesh((7,), ("d",)), hardware="h100")
        plan = step.plan([shape(8192, heads * 128)] * 4, shape(1, 1000, 8192))
        return plan.step_seconds, plan.mfu * plan.step_seconds, rewrites(plan)

    (uneven, work, how), (even, more_work, _) = seconds(54), seconds(56)
    assert how == ["pad"] and uneven < 1.15 * even
    assert work / more_work == pytest.approx(54 / 56), "padding does not count towards MFU"


def grouped_attention(q, k, v):
    k, v = (x.reshape(len(q), 2, 16) for x in (k, v))
    scores = jnp.einsum("thgw,shw->hgts", q.reshape(len(q), 2, 4, 16), k)
    return jnp.einsum("hgts,shw->thgw", jax.nn.softmax(scores / 4), v).reshape(q.shape)


@pytest.mark.parametrize("make", [make_mesh, lambda d: jax.make_mesh((d,), ("d",))])
def test_two_heads_share_an_axis_of_eight(make, tmp_path):
    args, columns = (floats(32, 128), floats(32, 32), floats(32, 32, seed=1)), P(None, "d")
    step = ap.parallelize(grouped_attention, make(d=8), columns, None, columns, None, "propagate")
    plan = step.plan(*args)
    assert sent_bytes(step.lower(*args).compile()) == plan.wire_bytes == 2 * 3 * 32 * 4 * 4
    assert_same(step(*args), grouped_attention(*args))
    assert plan.bytes_by_axis.keys() == {"d"} and plan.summary()["mesh"] == {"d": 8}
    assert "'d.minor' reaches" in plan.explain(axis="d", to="exp")
    assert "d.major" in plan.html()
    ap.testing.assert_reaches(plan, "d", through="exp", op="div")
    plan.save(tmp_path / "plan.json")
    again = ap.parallelize(grouped_attention, make(d=8), plan=ap.load_plan(tmp_path / "plan.json"))
    assert again.plan(*args).wire_bytes == plan.wire_bytes
    assert again.plan(*args).in_shardings[1].spec == columns


def test_flattened_tokens_stay_where_they_are_forward_and_backward():
    def run(w, x, labels):
        def loss(w, x):
            rows = lax.scan(lambda y, w: (jnp.tanh(y @ w), None), x.reshape(-1, 8), w)[0]
            picked = jnp.take_along_axis(rows, labels.reshape(-1, 1), 1)
            return picked.sum(), rows.reshape(x.shape)

        return jax.grad(loss, 1, has_aux=True)(w, x)

    args, tokens = (floats(2, 8, 8), floats(4, 12, 8), ints(0, 8, 4, 12)), P("a", "b")
    specs = {"in_specs": (P(), tokens, tokens), "out_specs": tokens}
    step = ap.parallelize(run, make_mesh(a=2, b=4), **specs, strategy="propagate")
    assert sent_bytes(step.lower(*args).compile()) == 0
    assert_same(step(*args), run(*args))


def test_the_plan_and_the_error_name_a_mesh_that_divides_the_arguments():
    def plan(mesh, layers):
        step = ap.parallelize(lambda w: w * 0.9, mesh, hardware="h100", donate_argnums=0)
        return step.plan(shape(layers, 8192, 2**16, dtype="float32"))

    with pytest.raises(ap.AutoparError, match=r"mesh d_outer=3,d=32, since d=96 does not divide"):
        plan(AbstractMesh((96,), ("d",)), 64)
    assert "The mesh d_outer=3,d=32 could hold" in plan(AbstractMesh((96,), ("d",)), 4).explain()
    assert "could hold" not in plan(AbstractMesh((3, 32), ("d_outer", "d")), 64).explain()
