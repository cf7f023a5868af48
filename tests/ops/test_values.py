"""Edge values and shapes of expand, topk, log_softmax, cummax and cummin."""

import math
from functools import partial

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from numpy.testing import assert_array_equal

from autopar import ops
from autopar.ops.cumulative import cummax_grad_p, cummax_jvp_p
from autopar.ops.top import topk_grad_p, topk_jvp_p
from tests.ops.reference import assert_close, normal, quick_jit

DTYPES = ["float32", "bfloat16", "float64", "int8", "int32", "uint32", "bool"]


@pytest.fixture(params=DTYPES)
def awkward(request):
    """Rows drawn from the extremes of one dtype, with many ties."""
    dtype = jnp.dtype(request.param)
    if jnp.issubdtype(dtype, jnp.floating):
        pool = [np.nan, -np.nan, np.inf, -np.inf, 0.0, -0.0, 0.0, -0.0, 1, -1]
    elif jnp.issubdtype(dtype, jnp.integer):
        low, high = np.iinfo(dtype).min, np.iinfo(dtype).max
        pool = [low, low + 1, 0, 1, (low + high) // 2, high - 1, high]
    else:
        pool = [False, True]
    with jax.enable_x64(dtype.itemsize == 8):
        yield np.array(pool, dtype)[np.random.default_rng(0).integers(0, len(pool), (16, 12))]


def accelerator_form(f, x):
    """`f(x)` by the lowering that GPUs and TPUs get, run on CPU."""
    x = jnp.asarray(x)
    exported = jax.export.export(
        jax.jit(f), platforms=["tpu"], disabled_checks=[jax.export.DisabledSafetyCheck.platform()]
    )(x)
    return quick_jit(exported.call)(x)


on_each_platform = pytest.mark.parametrize(
    "run", [lambda f, x: jax.jit(f)(x), accelerator_form], ids=["cpu", "accelerator"]
)


def as_numbers(x):
    return np.float64(x) if jnp.issubdtype(x.dtype, jnp.floating) else np.asarray(x)


@on_each_platform
def test_topk_ranks_nan_above_all_and_breaks_ties_by_index(awkward, run):
    results = run(lambda x: [ops.topk(x, 9, largest=flag) for flag in (True, False)], awkward)
    rows = as_numbers(awkward)
    ranks = [[(math.isnan(v), 0 if math.isnan(v) else v) for v in row] for row in rows.tolist()]
    for largest, (values, indices) in zip((True, False), results, strict=True):
        want = [sorted(range(12), key=rank.__getitem__, reverse=largest)[:9] for rank in ranks]
        assert (values.dtype, indices.dtype) == (awkward.dtype, np.int32)
        assert_array_equal(indices, want)
        assert_array_equal(as_numbers(values), np.take_along_axis(rows, np.array(want), -1))


@pytest.mark.filterwarnings("ignore:invalid value")
@on_each_platform
def test_running_extremes_keep_nan_and_the_last_index(awkward, run):
    results = run(lambda x: [ops.cummax(x, 1), ops.cummin(x, 1)], awkward)
    rows = as_numbers(awkward)
    for extreme, (values, indices) in zip((np.maximum, np.minimum), results, strict=True):
        want = extreme.accumulate(rows, 1)
        seen = np.where((rows == want) | (rows != rows), np.arange(12), 0)
        assert (values.dtype, indices.dtype) == (awkward.dtype, np.int32)
        assert_array_equal(as_numbers(values), want)
        assert_array_equal(indices, np.maximum.accumulate(seen, 1))


def test_cummax_flattens_by_default_and_takes_the_index_type():
    with jax.enable_x64():
        values, indices = ops.cummax(np.array([[1, 3, 3], [2, 3, 5]]), dtype="int64")
    assert (values.tolist(), indices.tolist()) == ([1, 3, 3, 3, 3, 5], [0, 1, 2, 2, 4, 5])
    assert indices.dtype == np.int64


def test_zero_dimensional_values():
    def results(x):
        return (
            ops.topk(x, 1),
            ops.cummax(x, -1),
            ops.cummin(x),
            ops.log_softmax(x),
            ops.expand(x, [2]),
        )

    two, zero = np.float32(2), np.int32(0)
    want = (two, zero), (two, zero), (two[None], zero[None]), two * 0, np.full(2, two)
    assert_close(jax.jit(results)(two), want)
    floats = lambda x: sum(y.sum() for y in jax.tree.leaves(results(x)) if y.dtype == np.float32)  # noqa: E731
    assert jax.jit(jax.grad(floats))(two) == 1 + 1 + 1 + 0 + 2


@pytest.mark.parametrize("shape", [(0, 3), (3, 0)])
def test_empty_arrays(shape):
    def results(x):
        return (
            ops.topk(x, 0)[0],
            ops.cummax(x, 1)[0],
            ops.log_softmax(x),
            ops.expand(x, (0, -1, -1)),
        )

    values, tangents = jax.jit(lambda x: jax.jvp(results, (x,), (x,)))(np.zeros(shape, "f"))
    assert [y.shape for y in values] == [y.shape for y in tangents]
    assert [y.shape for y in values] == [(shape[0], 0), shape, shape, (0, *shape)]


@pytest.mark.parametrize(
    ("gradient", "tangent"),
    [(partial(topk_grad_p.bind, size=4), topk_jvp_p.bind), (cummax_grad_p.bind, cummax_jvp_p.bind)],
)
def test_indices_out_of_range_are_dropped(gradient, tangent):
    """A device that holds part of the axis relies on this."""
    x, indices = np.float32([1, 2, 4, 8]), np.int32([-1, 2, 4, 2])
    assert gradient(x, indices, axis=0).tolist() == [0, 0, 10, 0]
    assert tangent(x, indices, axis=0).tolist() == [0, 4, 0, 4]


def test_a_bfloat16_gradient_is_summed_in_float32():
    falling = -np.arange(1024).astype(jnp.bfloat16)
    assert jax.jit(jax.grad(lambda x: ops.cummax(x)[0].sum()))(falling)[0] == 1024


def test_log_softmax_of_large_masked_and_integer_logits():
    x = np.float32([[1e4, 1e4, -np.inf], [-1e30, 0, 0]])
    half = math.log(0.5)
    assert_close(ops.log_softmax(x), np.float32([[half, half, -np.inf], [-1e30, half, half]]))
    grad = jax.jit(jax.grad(lambda x: ops.log_softmax(x)[:, 1].sum()))(x)
    assert_close(grad, np.float32([[-0.5, 0.5, 0], [0, 0.5, -0.5]]))
    assert_close(ops.log_softmax(np.array([7, 7])), np.float32([half, half]))


def test_expand_adds_leading_dimensions_also_under_vmap():
    x = normal(3, 5, 1)
    f = jax.vmap(lambda x: ops.expand(x, (2, -1, 4)), in_axes=1)
    assert_array_equal(jax.jit(f)(x), np.broadcast_to(x.swapaxes(0, 1)[:, None], (5, 2, 3, 4)))
    assert_array_equal(jax.jit(jax.grad(lambda x: f(x).sum()))(x), np.full_like(x, 8))


def test_an_expand_that_changes_nothing_is_still_an_equation():
    (eqn,) = jax.make_jaxpr(lambda x: ops.expand(x, (-1, 2)))(np.zeros((3, 2), "f")).eqns
    assert (eqn.primitive.name, eqn.params) == ("expand", {"shape": (3, 2)})
