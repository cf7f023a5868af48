import itertools
import random

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from jax import lax
from jax.sharding import PartitionSpec as P

from autopar.exchange.reshard import estimate, reshard_steps, transfers
from autopar.exchange.steps import run_step
from autopar.layouts.layout import Layout
from autopar.layouts.mesh import MeshShape
from tests.support import make_mesh, sent_bytes

SHAPE = (24, 24, 24)


def random_layout(rng, mesh):
    dims, pending = [[] for _ in SHAPE], []
    for axis in rng.sample(mesh.axes, len(mesh.axes)):
        place = rng.randrange(len(SHAPE) + 2)
        if place < len(SHAPE):
            dims[place].append(axis)
        elif place == len(SHAPE):
            pending.append((axis, "sum"))
    return Layout(map(tuple, dims), pending)


def share(source, target, mesh):
    steps = reshard_steps(source, target, mesh)
    return sum(t.bytes for step in steps for t in estimate(step, mesh))


@pytest.mark.parametrize("sizes", [{"x": 2, "y": 4}, {"x": 2, "y": 2, "z": 2}, {"x": 3, "y": 2}])
def test_any_layout_reaches_any_other_with_the_forecast_bytes(sizes):
    mesh, shape, rng = make_mesh(**sizes), MeshShape(sizes), random.Random(0)
    pairs = [(random_layout(rng, shape), random_layout(rng, shape)) for _ in range(40)]
    whole = np.arange(np.prod(SHAPE), dtype=np.int32).reshape(SHAPE)

    def move(x, source, target):
        for axis in source.partial:  # unequal shares that add up to x
            n = shape[axis]
            x = jnp.where(lax.axis_index(axis) == 1, x * (2 - n), x)
        for step in reshard_steps(source, target, shape):
            x = run_step(step, x, SHAPE, shape)
        return x[None]

    def stacked(layout):
        return P(tuple(a for a in shape if a not in layout.split_axes), *layout.spec)

    run = jax.jit(
        jax.shard_map(
            lambda *xs: [move(x, *pair) for x, pair in zip(xs, pairs, strict=True)],
            mesh=mesh,
            in_specs=tuple(source.spec for source, _ in pairs),
            out_specs=[stacked(target) for _, target in pairs],
            check_vma=False,
        )
    )
    compiled = run.lower(*[whole] * len(pairs)).compile()
    for got, (source, target) in zip(compiled(*[whole] * len(pairs)), pairs, strict=True):
        idle = [axis for axis in shape if axis not in target.split_axes]
        copies = np.asarray(got).reshape(*(shape[axis] for axis in idle), *SHAPE)
        copies = copies.sum(tuple(idle.index(axis) for axis in target.partial))
        assert (copies == whole).all(), (source, target)
    steps = itertools.chain(*(reshard_steps(*pair, shape) for pair in pairs))
    forecast = sum(t.bytes for step in steps for t in transfers(step, SHAPE, 4, shape))
    assert 0.97 * forecast <= sent_bytes(compiled) <= forecast


@pytest.mark.parametrize(
    ("source", "target", "kinds", "expected"),
    [
        (Layout([("y",), ("x",), ()]), Layout([(), (), ("x", "y")]), ["all-to-all"], 7 / 64),
        (Layout([("x", "y")]), Layout([("y", "x")]), ["collective-permute"], 1 / 8),
        (Layout([("x",), ("y",)]), Layout([("y",), ("x",)]), ["collective-permute"], 1 / 8),
        (Layout([()], [("y", "sum")]), Layout([("y",)]), ["reduce-scatter"], 3 / 4),
        (Layout([()], [("y", "sum")]), Layout([("x",)]), ["slice", "all-reduce"], 3 / 4),
        (Layout([("x", "y")]), Layout([()]), ["all-gather"], 7 / 8),
    ],
)
def test_known_best_sequences(source, target, kinds, expected):
    mesh = MeshShape({"x": 2, "y": 4})
    assert [step.kind for step in reshard_steps(source, target, mesh)] == kinds
    assert share(source, target, mesh) == pytest.approx(expected)
