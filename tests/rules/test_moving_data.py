"""A sum that only pools one device's elements with zeros keeps their bits. No other is bitwise."""

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from jax import lax
from jax.sharding import PartitionSpec as P

import autopar as ap
from tests.rules.running import GRID, assert_same, assert_same_bits, random_bits, sent
from tests.support import floats, make_mesh, sent_bytes

MESH = make_mesh(**GRID)
IDS = np.int32([5, 0, 63, 17])


def row(x, i):
    return lax.dynamic_index_in_dim(x, i, keepdims=False)


def on_the_mesh(fn, out_specs=None):
    return ap.parallelize(fn, MESH, (P("model"), P()), out_specs=out_specs, strategy="propagate")


def bitwise_sums(step, *args):
    moves = (move for move, _ in step.plan(*args)._schedule.moves())
    return [move.bitwise for move in moves if move.step.kind in ("all-reduce", "reduce-scatter")]


@pytest.mark.parametrize("dtype", ["float32", "bfloat16", "float8_e4m3fn", "complex64"])
@pytest.mark.parametrize(("width", "out_specs"), [(5, P()), (16, P("model"))])
def test_reading_rows_keeps_their_bits(dtype, width, out_specs):
    x = random_bits((64, width), dtype)
    step = on_the_mesh(lambda x, ids: (x[3], row(x, ids[3]), x[ids].T), out_specs)
    assert_same_bits(step(x, IDS), (x[3], x[17], x[IDS].T))
    assert set(bitwise_sums(step, x, IDS)) == {True}
    assert sent_bytes(step.lower(x, IDS).compile()) <= step.plan(x, IDS).wire_bytes


def test_through_loops_and_branches():
    def read(x, ids):
        last = lax.fori_loop(0, 4, lambda i, _: row(x, ids[i]), jnp.zeros(8))
        return last, lax.cond(ids[0] > 0, lambda: row(x, ids[2]), lambda: jnp.ones(8))

    x = random_bits((64, 8), "float32")
    assert_same_bits(on_the_mesh(read)(x, IDS), (x[17], x[63]))


def late_sum(x, ids):
    """The first carry is a true sum only from the second iteration on."""

    def iteration(i, carry):
        return carry[1], carry[1] + row(x, ids[i])

    return lax.fori_loop(0, 4, iteration, (row(x, ids[0]), row(x, ids[2])))[0]


@pytest.mark.parametrize(
    "fn",
    [
        lambda x, ids: row(x, ids[0]) + row(x, ids[2]),
        lambda x, ids: -row(x, ids[0])[::-1] - row(x, ids[2]),
        lambda x, ids: jnp.stack([row(x, ids[0]), x.sum(0)]).max(0) + x[ids].sum(0),
        lambda x, ids: lax.cond(ids[0] > 9, lambda: row(x, ids[0]), lambda: x.sum(0)),
        late_sum,
    ],
)
def test_a_true_sum_adds_floats(fn):
    x, step = floats(64, 8), on_the_mesh(fn)
    assert_same(step(x, IDS), jax.jit(fn)(x, IDS))
    assert False in bitwise_sums(step, x, IDS)


@pytest.mark.parametrize("how", ["set", "add", "max"])
@pytest.mark.parametrize("row", [0, 6, 13, 20])
def test_one_index_into_a_table_that_has_just_been_split(how, row):
    def write(x, i):
        x = lax.with_sharding_constraint(x, P())
        table = lax.with_sharding_constraint(x, P("data", "model"))
        return getattr(table.at[i], how)(x[:1], mode="drop")

    def reference(x, i):
        return getattr(x.at[i], how)(x[:1], mode="drop")

    args = floats(14, 8), np.int32([row])
    sent(write, args, (P(), P()), P("data", "model"), GRID, reference)


def test_a_scan_that_only_passes_its_carries_on_is_no_pipeline():
    def swapped(x, y, rows):
        return lax.scan(lambda pair, row: ((pair[1], row), None), (x, y), rows)[0]

    args = floats(8, 8), floats(8, 8, seed=1), floats(4, 8, 8)
    sent(swapped, args, (P("data"), P("data"), P()), P(None, "model"), GRID, strategy="auto")
