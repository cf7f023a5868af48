"""Locality that pads, indices, loops or leaves hide: the values, and the bytes that are sent."""

import itertools

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from jax import lax
from jax.sharding import AbstractMesh
from jax.sharding import PartitionSpec as P

import autopar as ap
from autopar.transforms.per_matrix import PerMatrix
from autopar.transforms.shard_scan import Sharded, ShardScans
from tests.rules.running import GRID, sent
from tests.support import floats, ints

pytestmark = pytest.mark.usefixtures("quick_compilation")

ROWS, HEIGHT = P("d"), P(None, "d")
IMAGE = floats(1, 64, 10, 2)
ROW = IMAGE[:, 0].nbytes


def there_and_back(fn, x, spec, *rest, **options):
    """The bytes for `fn` and its gradient, with a cotangent that is split as `x` is."""

    def both(x, cotangent, *rest):
        y, pull_back = jax.vjp(lambda x: fn(x, *rest), x)
        return y, *pull_back(cotangent)

    cotangent = floats(*jax.eval_shape(fn, x, *rest).shape, seed=1)
    return sent(both, (x, cotangent, *rest), (spec,) * (2 + len(rest)), (spec, spec), **options)


def planned(fn, args, in_specs, **options):
    mesh = AbstractMesh((8,), ("d",))
    return ap.parallelize(fn, mesh, in_specs, **{"strategy": "propagate"} | options).plan(*args)


def padded(x, width, mode, **options):
    return jnp.pad(x, ((0, 0), (width, width), (width, width), (0, 0)), mode, **options)


def conv(x, width, kernel=None):
    kernel = floats(2 * width + 1, 2 * width + 1, 2, 2) / 5 if kernel is None else kernel
    numbers = ("NHWC", "HWIO", "NHWC")
    return lax.conv_general_dilated(x, kernel, (1, 1), "VALID", dimension_numbers=numbers)


def pool(x, start, combine):
    return lax.reduce_window(x, start, combine, (1, 3, 3, 1), (1, 2, 2, 1), "VALID")


def between_walls(x):
    wall = jnp.full_like(x[:, :1], 3)
    x = jnp.concatenate([wall, x, x[:, -1:]], 1)
    return conv(jnp.concatenate([x[:, :, -1:], x, x[:, :, :1]], 2), 1)


def two_readers(x):
    x = padded(x, 1, "reflect")
    return conv(x, 1) + jnp.sin(conv(x, 1, kernel=floats(3, 3, 2, 2, seed=3)))


@pytest.mark.parametrize(
    ("fn", "rows"),
    [
        (lambda x: conv(padded(x, 6, "symmetric"), 6), 24),
        (lambda x: pool(padded(x, 1, "constant"), -np.inf, lax.max), 2),
        (lambda x: pool(padded(x, 1, "edge"), 0.0, lax.add), 3),  # one row is the stride's zeros
        (between_walls, 4),
        (two_readers, 6),
    ],
)
def test_a_window_after_a_pad_sends_only_halos(fn, rows):
    assert there_and_back(fn, IMAGE, HEIGHT) == rows * ROW


def test_a_stencil_on_a_plain_matrix_sends_only_halos():
    def blur(x):
        return jax.scipy.signal.convolve2d(jnp.pad(x, 1, "wrap"), floats(3, 3), "valid")

    x = floats(32, 6)
    assert there_and_back(blur, x, ROWS) == 4 * x[0].nbytes


@pytest.mark.parametrize("mode", ["reflect", "symmetric", "edge", "wrap", "constant"])
def test_every_pad_is_forecast_to_cost_its_halos(mode):
    width = 4 if mode in ("wrap", "constant") else 5  # the mesh divides 72 rows, but not 74
    gradient = jax.grad(lambda x: (conv(padded(x, width, mode), width) ** 2).sum())
    assert planned(gradient, (IMAGE,), HEIGHT, out_specs=HEIGHT).wire_bytes == 4 * width * ROW


def test_a_cast_may_come_between_a_pad_and_its_window():
    def loss(x, kernel):
        narrow = padded(x, 1, "wrap").astype(jnp.bfloat16)
        return (conv(narrow, 1, kernel=kernel.astype(jnp.bfloat16)) ** 2).sum()

    plan = planned(jax.grad(loss), (IMAGE, floats(3, 3, 2, 2)), (HEIGHT, P()), out_specs=HEIGHT)
    assert plan.wire_bytes == 2 * ROW / 2 + 2 * ROW


def test_nearest_resizing_sends_nothing():
    def resize(x):
        return jax.image.resize(x, (1, 96, 5, 2), "nearest")

    assert there_and_back(resize, IMAGE, HEIGHT) == 0


def test_linear_resizing_sends_halos_and_spreads_a_nan_as_one_device_does():
    def resize(x):
        return jax.image.resize(x, (1, 128, 10, 2), "linear")

    image, flags = IMAGE.copy(), 2 * IMAGE[:, 0].size * 7 / 8
    image[0, 17, 3, 1] = np.nan
    assert there_and_back(resize, image, HEIGHT) == 4 * ROW + 2 * flags


def test_uneven_repeats_send_nothing():
    counts = np.arange(64) % 2 * 2 + 1
    assert there_and_back(lambda x: jnp.repeat(x, counts, 1), IMAGE, HEIGHT) == 0


BEAMS = {
    "top_k": lambda scores: lax.top_k(scores.reshape(8, -1), 4)[1] // scores.shape[-1],
    "argmax": lambda scores: scores[..., :4].argmax(-1),
    "argsort": lambda scores: scores[..., 0].argsort(-1),
    "mod": lambda scores: (scores[..., 0] * 100).astype(int) % 4,
    "clip": lambda scores: jnp.clip((scores[..., 0] * 3).astype(int), 0, 3),
}


@pytest.mark.parametrize("choose", BEAMS.values(), ids=BEAMS)
def test_beams_are_reordered_at_home(choose):
    def reorder(cache, scores):
        return cache[(4 * jnp.arange(8)[:, None] + choose(scores)).reshape(-1)]

    assert planned(reorder, (floats(32, 5), floats(8, 4, 6)), ROWS, out_specs=ROWS).wire_bytes == 0


def test_bounds_are_followed_into_a_loop_and_its_gradient():
    def search(cache, scores):
        offsets = jnp.repeat(4 * jnp.arange(8), 4)

        def step(cache, _):
            beams = (scores[..., :4] * cache.reshape(8, 4, -1)[..., :4]).argmax(-1)
            return jnp.sin(cache[offsets + beams.reshape(-1)]), None

        return lax.scan(step, cache, length=3)[0]

    assert there_and_back(search, floats(32, 5), ROWS, floats(8, 4, 6)) == 0


def test_indices_that_stray_a_little_cost_a_halo():
    def warp(x, shifts):
        rows = jnp.arange(64) + jnp.clip(shifts, 0, 2)
        return jnp.take(x, rows, 0, mode="fill", fill_value=7.0)

    x = floats(64, 5)
    assert there_and_back(warp, x, ROWS, ints(-3, 6, 64)) == 2 * 2 * x[0].nbytes


@pytest.mark.parametrize(
    "offset",
    [
        lambda raw: jnp.minimum(raw, 3),
        lambda raw: lax.rem(raw, 4),
        lambda raw: ((raw % 4).astype(jnp.int8) * 100 // 100).astype(int),  # it wraps around
        lambda raw: jnp.take(jnp.arange(4), raw, mode="fill", fill_value=9),
    ],
)
def test_indices_that_only_look_local_are_not_trusted(offset):
    def read(x, raw):
        return x[jnp.arange(32) // 4 * 4 + offset(raw)]

    assert sent(read, (floats(32, 5), ints(-9, 9, 32)), (ROWS, ROWS), ROWS) > 0


def mapped_loss(weight, x, batch_size):
    scores = lax.map(lambda row: jax.nn.logsumexp(row @ weight), x, batch_size=batch_size)
    return (scores**2).sum()


def test_a_map_and_its_gradient_split_along_their_length():
    gradients = jax.grad(lambda *args: mapped_loss(*args, 4), (0, 1))
    weight = floats(6, 5) / 8
    got = sent(gradients, (weight, floats(64, 6) / 8), (P(), ROWS), (P(), ROWS))
    assert got == 2 * weight.nbytes * 7 / 8


def test_iterations_may_branch_and_draw_on_some_axes_alone():
    def iteration(row, key):
        row = lax.while_loop(lambda r: jnp.abs(r).sum() < 20, lambda r: 2 * r, row)
        return row + jax.random.uniform(key, row.shape)

    def fn(x):
        return lax.map(lambda pair: iteration(*pair), (x, jax.random.split(jax.random.key(0), 8)))

    assert sent(fn, (floats(8, 6),), (P("model"),), P("model"), sizes=GRID) == 0


def test_a_carry_that_is_read_keeps_a_scan_whole():
    def running(x):
        return lax.scan(lambda total, row: (total + row, total), x[0] * 0, x, reverse=True)

    assert sent(running, (floats(16, 3),), (ROWS,)) > 0


def test_split_iterations_all_count_as_the_models_work():
    def flops(spec):
        plan = planned(
            lambda w, x: mapped_loss(w, x, None), (floats(6, 5), floats(64, 6)), (P(), spec)
        )
        return plan.mfu * plan.step_seconds

    assert flops(ROWS) == pytest.approx(flops(P()))


def newton_schulz(m, gain):
    m = m / jnp.linalg.norm(m)
    return gain * lax.fori_loop(0, 5, lambda _, m: 1.5 * m - 0.5 * (m @ m.T) @ m, m)


def test_eleven_leaves_are_dealt_out_to_eight_owners():
    count, rounds = 11, 2

    def update(weights, gain):
        return [w - newton_schulz(w + v, gain) for w, v in itertools.pairwise(weights)]

    weights = [floats(16, 24, seed=seed) for seed in range(count + 1)]
    got = sent(update, (weights, np.float32(0.1)), ([ROWS] * len(weights), P()), [ROWS] * count)
    assert got == 2 * rounds * weights[0].nbytes * 7 / 8


def test_factorisations_that_need_each_other_are_dealt_in_turn():
    def twice(leaves):
        first = [jnp.linalg.qr(x)[0] for x in leaves]
        total = sum(q[0, 0] for q in first)
        return [jnp.linalg.qr(q + x * total)[0] for q, x in zip(first, leaves[::-1], strict=True)]

    leaves = [floats(16, 4, seed=seed) for seed in range(8)]
    assert sent(twice, (leaves,), ([ROWS] * 8,), [ROWS] * 8) < 5 * leaves[0].nbytes


@pytest.mark.parametrize("kind", [ShardScans, PerMatrix])
def test_a_senseless_choice_is_refused(kind):
    def fn(a, b):
        return lax.map(jnp.sin, a + b), a @ a.T, b @ b.T

    graph = planned(fn, (floats(8, 4),) * 2, (P(), P()))._schedule.graph
    assert any(op.origin.manual for op in kind((Sharded(0, ("d",)),)).apply(graph).program.walk())
    for row in ((0, ()), (9, ("d",)), (0, ("e",)), (0, ("d", "d"))):
        with pytest.raises(ap.AutoparError, match="work"):
            kind((Sharded(*row),)).apply(graph)


CUBE = floats(8, 16, 8)
SHARE = CUBE.size // 8 * 8 * 7 / 8  # of complex numbers, in one all-to-all


@pytest.mark.parametrize("spec", [P("d"), P(None, None, "d")])
def test_an_fft_transposes_once(spec):
    assert sent(lambda x: jnp.fft.fftn(x, norm="forward"), (CUBE,), spec) == SHARE


def test_a_real_fft_and_its_inverse_transpose_once_each():
    def smooth(x):
        return jnp.fft.irfftn(jnp.fft.rfftn(x) * 0.5)

    assert there_and_back(smooth, CUBE, ROWS) == 4 * SHARE * 5 / 8


def test_a_real_fft_whose_columns_do_not_divide_goes_there_and_back():
    x = floats(16, 28)
    assert sent(lambda x: jnp.fft.rfft2(x, norm="forward"), (x,), ROWS, ROWS) == 2 * 2 * 16 * 7


def test_pencils_transpose_once_over_each_axis():
    got = sent(jnp.fft.ifftn, (CUBE * 1j,), P("data", "model"), sizes=GRID)
    assert got == CUBE.size * (1 / 2 + 3 / 4)
