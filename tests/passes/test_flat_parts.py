"""Work on a raveled pytree leaves each of its arrays where it is."""

import jax.numpy as jnp
import pytest
from jax.flatten_util import ravel_pytree
from jax.sharding import PartitionSpec as P

from tests.rules.running import sent
from tests.support import floats

TREE = floats(18, 64), floats(64, 6), floats(3, 5, 32), floats(7)
SPECS = P(None, "d"), P("d"), P(None, None, "d"), P()
A_FEW_NUMBERS = 128  # bytes

WORK = {
    "norm": lambda v, unravel: jnp.linalg.norm(v),
    "product": lambda v, unravel: v @ jnp.sin(v),
    "extremes": lambda v, unravel: jnp.abs(v).max() + v.min(),
    "count": lambda v, unravel: (v > 0).sum(),
    "all": lambda v, unravel: (jnp.isfinite(v).all(), (v > 0).all(), (v > 2).any()),
    "clipped": lambda v, unravel: unravel(v * jnp.minimum(1, 1 / jnp.linalg.norm(v))),
    "selected": lambda v, unravel: unravel(jnp.where(v > v.mean(), v, 0)),
}


@pytest.mark.parametrize("name", WORK)
def test_only_totals_are_sent(name):
    assert sent(lambda *tree: WORK[name](*ravel_pytree(tree)), TREE, SPECS) < A_FEW_NUMBERS


def test_each_example_of_many_arrays_has_its_norm():
    def norms(*arrays):
        return jnp.linalg.norm(jnp.concatenate([x.reshape(4, -1) for x in arrays], 1), axis=1)

    # JAX joins so many in two steps.
    arrays = tuple(floats(4, 3, 16, seed=seed) for seed in range(20))
    assert sent(norms, arrays, (P(None, None, "d"),) * 20) < A_FEW_NUMBERS


@pytest.mark.parametrize(
    "work",
    [
        lambda v: (v * jnp.arange(v.size)).sum(),
        lambda v: jnp.argmax(v),
        lambda v: jnp.cumsum(v)[-1],
        lambda v: jnp.split(v * 2, [384, 1536, 2016]),
        lambda v: (v / v.max(), (v * v[::-1]).sum()),
    ],
)
def test_work_that_depends_on_the_order_sees_the_joined_array(work):
    sent(lambda *tree: work(ravel_pytree(tree)[0]), TREE, SPECS)
