"""A draw that no device can make a part of is right, and the plan says what it costs."""

import jax
import pytest
from jax.sharding import AbstractMesh
from jax.sharding import PartitionSpec as P

import autopar as ap
from tests.rules.running import sent
from tests.support import floats

pytestmark = pytest.mark.usefixtures("quick_compilation")

X, MESH = floats(64, 32), AbstractMesh((8,), ("d",))
WHOLE = r"at .*test_generators.py:\d+ makes all of uint32\[64,32\] on every device.*threefry2x32"


def noisy(impl):
    return lambda x: x + jax.random.uniform(jax.random.key(0, impl=impl), x.shape)


@pytest.mark.parametrize("impl", ["rbg", "unsafe_rbg"])
def test_rbg_names_its_line_and_the_fix(impl):
    with pytest.warns(ap.AutoparWarning, match=WHOLE):
        assert sent(noisy(impl), (X,), P("d"), P("d")) == 0


def test_so_does_threefry_that_is_not_partitionable():
    with jax.threefry_partitionable(False), pytest.warns(ap.AutoparWarning, match=WHOLE):
        ap.parallelize(noisy("threefry2x32"), MESH, P("d")).plan(X)


def test_nothing_is_said_where_nothing_is_wasted(recwarn):
    ap.parallelize(noisy("threefry2x32"), MESH, P("d")).plan(X)
    ap.parallelize(noisy("rbg"), MESH, P("d")).plan(X[:8, :2])
    ap.parallelize(noisy("rbg"), AbstractMesh((1,), ("d",))).plan(X)
    assert not recwarn.list
