"""`suggest_mesh` ranks the shapes for a number of devices."""

import jax
import numpy as np
import pytest
from jax import lax
from jax.sharding import PartitionSpec as P

import autopar as ap
from tests.api.tiny import mlp, sgd


def shaped(*shape):
    return jax.ShapeDtypeStruct(shape, np.float32)


ARGS = ({"up": shaped(1024, 4096), "down": shaped(4096, 1024)}, shaped(4096, 1024))


def sizes(ranking):
    return sorted(tuple(suggestion.shape.values()) for suggestion in ranking)


def test_quickest_first_with_the_plans_that_parallelize_gives():
    ranking = ap.suggest_mesh(sgd, ARGS, 4, hardware="h100", donate_argnums=0)
    seconds = [suggestion.plan.step_seconds for suggestion in ranking]
    assert seconds == sorted(seconds)
    step = ap.parallelize(sgd, ranking[0].mesh, hardware="h100", donate_argnums=0)
    assert step.plan(*ARGS).step_seconds == seconds[0]
    assert "forecast" in repr(ranking[0])


def test_mirrors_are_skipped_only_where_nothing_tells_them_apart():
    assert sizes(ap.suggest_mesh(mlp, ARGS, 16, hardware="v5p")) == [(4, 4), (8, 2), (16, 1)]
    across_hosts = ap.suggest_mesh(mlp, ARGS, 16, hardware="h100")
    assert sizes(across_hosts) == [(2, 8), (4, 4), (8, 2), (16, 1)]
    assert sizes(ap.suggest_mesh(mlp, ARGS, 2, in_specs=(None, P("model")))) == [(1, 2), (2, 1)]

    def constrained(x):
        return lax.with_sharding_constraint(x, P("model"))

    assert sizes(ap.suggest_mesh(constrained, ARGS[1:], 2)) == [(1, 2), (2, 1)]


def test_shapes_without_a_plan_come_last_with_the_reason():
    weights = {"up": P(None, "model"), "down": P("model")}
    ranking = ap.suggest_mesh(
        mlp,
        (ARGS[0],),
        8,
        kwargs={"x": shaped(4, 1024)},
        in_specs=(weights,),
        kwarg_specs={"x": P("data")},
        memory_limit="12MiB",
    )
    assert sizes(ranking[:2]) == [(1, 8), (2, 4)]
    reasons = {s.shape["data"]: s.reason for s in ranking[2:] if s.plan is None}
    assert "8 does not divide 4" in reasons[8] and "No plan fits in 12.0 MiB" in reasons[4]
    assert "does not divide" in repr(ranking[2])


def test_three_axes_and_one_device():
    ranking = ap.suggest_mesh(mlp, ARGS, 8, axes=("a", "b", "c"))
    assert sizes(ranking) == [(2, 2, 2), (4, 2, 1), (8, 1, 1)]
    assert sizes(ap.suggest_mesh(mlp, ARGS, 1)) == [(1, 1)]


@pytest.mark.parametrize(
    ("options", "message"),
    [
        ({"devices": 0}, "must be a count"),
        ({"devices": "8"}, "must be a count"),
        ({"devices": 10**12}, "too many"),
        ({"devices": 2**20, "axes": tuple("abcdefgh")}, "over 1000 shapes"),
        ({"axes": ("a", "a")}, "different names"),
        ({"args": ARGS[1]}, "tuple of arguments"),
        ({"mesh": None}, "chooses the mesh"),
        ({"in_specs": P("rows")}, "unknown mesh axis"),
    ],
)
def test_mistakes(options, message):
    with pytest.raises(ap.AutoparError, match=message):
        ap.suggest_mesh(mlp, **{"args": ARGS, "devices": 4, **options})
