"""The head of a sort, taken in blocks, has the bits that the one sort gives."""

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from jax import lax
from jax.sharding import PartitionSpec as P

import autopar as ap
from tests.rules.running import assert_same_bits, sent, with_gradient
from tests.support import floats, ints, make_mesh

COLUMNS = (P(None, "d"),)
GATHERED = 2 * 512 * 4 * 7 / 8


def _best(x, ids):
    return ids, jnp.take_along_axis(x, ids, 1)


HEADS = {
    "head": lambda x: jnp.sort(x)[:, :5],
    "tail": lambda x: jnp.argsort(x)[:, -5:],
    "reversed": lambda x: jnp.argsort(x)[:, ::-1][:, :5],
    "descending": lambda x: _best(x, jnp.argsort(x, descending=True)[:, :5]),
    "negated": lambda x: _best(x, jnp.argsort(-x)[:, :5]),
    "kth": lambda x: jnp.sort(x, descending=True)[:, 3],
    "strided": lambda x: lax.slice(jnp.argsort(x), (0, 1), (2, 7), (1, 2)),
    "negated twice": lambda x: (-jnp.sort(-x))[:, :5],
    "narrowed": lambda x: jnp.argsort(x)[:, ::-1].astype(jnp.int16)[:, 1:6:2],
    "gathered first": lambda x: jnp.take_along_axis(x, jnp.argsort(-x), 1)[:, -5:],
    "with a bias": lambda x: (jnp.argsort(x) + jnp.arange(512))[:, -5:],
    "turned": lambda x: jnp.argsort(x).T[:5],
    "two keys": lambda x: lax.sort((jnp.floor(x), -x), num_keys=2)[1][:, :3],
}


@pytest.mark.parametrize("name", HEADS)
def test_ties_zeros_and_nans_fall_as_on_one_device(name):
    odd = np.array([-0.0, 0.0, np.nan, np.inf, -np.inf, 1, 1, -1], np.float32)
    step = ap.parallelize(HEADS[name], make_mesh(d=8), COLUMNS, strategy="propagate")
    for x in (odd[ints(0, 8, 2, 512)], odd[ints(0, 2, 2, 512)], np.round(floats(2, 512))):
        assert_same_bits(step(x), jax.jit(HEADS[name])(x))
    assert step.plan(x).wire_bytes < GATHERED / 4


def test_the_gradient_of_a_head():
    sent(with_gradient(HEADS["head"]), (np.round(floats(2, 512)),), COLUMNS)


def test_a_sort_that_is_read_at_both_ends_stays_whole():
    sent(lambda x: ((y := jnp.sort(x))[:, :2], y[:, -2:]), (floats(2, 512),), COLUMNS)


@pytest.mark.parametrize("axis", [0, 1])
def test_the_best_of_all_beams_tie_as_on_one_device(axis):
    def best(x):
        flat = x.reshape(2, -1)
        return lax.top_k(flat if axis else x.transpose(1, 2, 0).reshape(-1, 2), 4, axis=axis)

    odd = np.array([-0.0, 0.0, np.nan, np.inf, -np.inf, 1, 1, -1], np.float32)
    step = ap.parallelize(best, make_mesh(d=8), (P(None, None, "d"),), strategy="propagate")
    for x in (odd[ints(0, 8, 2, 5, 2048)], odd[ints(0, 2, 2, 5, 2048)], floats(2, 5, 2048)):
        assert_same_bits(step(x), jax.jit(best)(x))
    assert step.plan(x).wire_bytes < x.nbytes / 8 / 8
