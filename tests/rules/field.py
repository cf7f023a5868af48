"""Small programs whose sharding is easily lost, each with what an expert's shard_map would send."""

from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
from jax import lax
from jax.sharding import PartitionSpec as P

from tests.rules.running import GRID, LINE, with_gradient
from tests.support import floats, ints


class Case(NamedTuple):
    fn: Any
    args: tuple
    in_specs: tuple
    out_specs: Any
    sizes: dict
    best: float


CASES = {}
WHOLE, ROWS, COLUMNS, TILES = P(), P("d"), P(None, "d"), P("data", "model")
ALL_REDUCE = 2 * 7 / 8  # bytes sent for each byte of the value, on 8 devices


def case(*inputs, out, best, sizes=LINE):
    """`inputs` are pairs of an array and its spec."""

    def register(fn):
        args, specs = zip(*inputs, strict=True)
        CASES[fn.__name__] = Case(fn, args, specs, out, sizes, best)
        return fn

    return register


TALL = floats(64, 96), ROWS
ROW = 96 * 4
SQUARE = floats(64, 256), TILES  # blocks of 32 by 64
SEED = np.int32(7), WHOLE

# Shifts and stencils.


@case(TALL, out=ROWS, best=3 * ROW)
def roll(x):
    return jnp.roll(x, 3, 0)


@case(TALL, out=ROWS, best=8 * ROW)
def roll_far(x):
    return jnp.roll(x, -19, 0)


@case(TALL, out=ROWS, best=8 * ROW)
def reversed_rows(x):
    return x[::-1]


@case(TALL, out=ROWS, best=2 * ROW)
def shift_down(x):
    return jnp.pad(x, [(2, 0), (0, 0)])[:-2]


@case(TALL, out=ROWS, best=ROW)
def differences(x):
    return jnp.diff(x, axis=0, prepend=0)


@case(TALL, out=ROWS, best=ROW)
def differences_then_pad(x):
    return jnp.pad(jnp.diff(x, axis=0), [(1, 0), (0, 0)])


@case(TALL, out=WHOLE, best=ROW + 4 * ALL_REDUCE)
def total_variation(x):
    return jnp.abs(x[1:] - x[:-1]).mean()


@case(TALL, out=ROWS, best=2 * ROW)
def heat_step(u):
    return u.at[1:-1].add(0.1 * (u[2:] - 2 * u[1:-1] + u[:-2]))


@case(TALL, out=ROWS, best=4 * ROW)
def five_taps(x):
    padded = jnp.pad(x, [(2, 2), (0, 0)])
    return sum((i + 1) * padded[i : i + 64] for i in range(5))


@case(TALL, out=ROWS, best=2 * ROW)
def edge_padded_blur(x):
    padded = jnp.pad(x, [(1, 1), (0, 0)], "edge")
    return padded[:-2] + padded[1:-1] + padded[2:]


@case(TALL, out=ROWS, best=2 * ROW)
def reflect_padded_blur(x):
    padded = jnp.pad(x, [(1, 1), (0, 0)], "reflect")
    return padded[:-2] + padded[1:-1] + padded[2:]


@case(SQUARE, out=TILES, sizes=GRID, best=2 * (32 + 64) * 4)
def periodic_laplacian(u):
    return sum(jnp.roll(u, step, axis) for step in (1, -1) for axis in (0, 1)) - 4 * u


@case(SQUARE, out=TILES, sizes=GRID, best=(2 * 32 + 64) * 4)
def jacobi_step(u):
    return u.at[1:-1, 1:-1].set((u[2:, 1:-1] + u[:-2, 1:-1] + u[1:-1, 2:] + u[1:-1, :-2]) / 4)


@case(SQUARE, out=TILES, sizes=GRID, best=2 * (34 + 64) * 4)
def nine_point_stencil(u):
    return sum(jnp.roll(u, (i, j), (0, 1)) for i in (-1, 0, 1) for j in (-1, 0, 1))


@case(TALL, out=ROWS, best=5 * 2 * ROW)
def diffusion_loop(u):
    return lax.fori_loop(0, 5, lambda _, u: (jnp.roll(u, 1, 0) + jnp.roll(u, -1, 0)) / 2, u)


@case(
    (floats(4, 64, 32), COLUMNS),
    (ints(0, 32, 4, 64), COLUMNS),
    out=(WHOLE, COLUMNS),
    best=4 * 4 + 4 * ALL_REDUCE,  # one column of labels, and the loss
)
def next_token_loss(logits, tokens):
    def loss(logits):
        scores = jax.nn.log_softmax(logits[:, :-1])
        return -jnp.take_along_axis(scores, tokens[:, 1:, None], -1).mean()

    return jax.value_and_grad(loss)(logits)


@case(TALL, (floats(2, 96), WHOLE), out=ROWS, best=2 * ROW)
def sliding_cache(cache, new):
    return jnp.concatenate([cache[2:], new])


@case(TALL, out=ROWS, best=0)
def pair_sums(x):
    return x[::2] + x[1::2]


@case(TALL, out=ROWS, best=0)
def repeated_rows(x):
    return jnp.repeat(x, 2, 0)


@case(TALL, TALL, out=ROWS, best=0)
def interleaved(a, b):
    return jnp.stack([a, 2 * b], 1).reshape(128, 96)


@case(TALL, out=ROWS, best=0)
def interleaved_by_writes(x):
    return jnp.zeros((128, 96)).at[::2].set(x).at[1::2].set(2 * x)


@case(TALL, TALL, out=ROWS, best=16 * ROW)
def joined(a, b):
    return jnp.concatenate([a, 2 * b])


@case((floats(16, 256), COLUMNS), out=COLUMNS, best=16 * 32 * 4)
def gated_halves(x):
    gate, up = jnp.split(x, 2, -1)
    return jax.nn.silu(gate) * up


@case((floats(16, 384), COLUMNS), out=COLUMNS, best=2 * 16 * 48 * 4)  # there, and back
def fused_qkv_by_slices(y):
    return with_gradient(lambda y: y[:, :128] * y[:, 128:256] + y[:, 256:])(y)


@case((floats(16, 384), COLUMNS), out=COLUMNS, best=16 * 48 * 4)
def fused_qkv_by_reshape(y):
    return jnp.unstack(y.reshape(16, 3, 8, 16), axis=1)


@case(TALL, out=ROWS, best=ROW)
def roll_by_index(x):
    return x[(jnp.arange(64) + 1) % 64]


@case(TALL, out=ROWS, best=0)
def boundary_conditions(u):
    return u.at[0].set(u[1]).at[-1].set(u[-2])


# Windows.

SIGNAL = floats(2, 64, 48), COLUMNS
STEP = 2 * 48 * 4
NWC = ("NWC", "WIO", "NWC")


@case(SIGNAL, (floats(4, 1, 48), WHOLE), out=COLUMNS, best=3 * STEP)
def causal_depthwise_conv(x, w):
    padded = jnp.pad(x, [(0, 0), (3, 0), (0, 0)])
    return lax.conv_general_dilated(padded, w, (1,), "VALID", None, None, NWC, 48)


@case(SIGNAL, (floats(4, 48, 8), WHOLE), out=COLUMNS, best=2 * STEP)
def upsampling_conv(x, w):
    return lax.conv_transpose(x, w, (2,), "SAME", dimension_numbers=NWC)


@case(
    (floats(16, 6, 6, 8), ROWS),
    (floats(3, 3, 2, 8), WHOLE),
    out=(ROWS, ROWS, WHOLE),
    best=3 * 3 * 2 * 8 * 4 * ALL_REDUCE,
)
def grouped_conv_gradient(x, w):
    layout = ("NHWC", "HWIO", "NHWC")
    return with_gradient(
        lambda x, w: lax.conv_general_dilated(x, w, (2, 2), "SAME", None, None, layout, 4)
    )(x, w)


def _max_pool(x):
    return lax.reduce_window(x, -jnp.inf, lax.max, (1, 3, 1), (1, 2, 1), "SAME")


@case(SIGNAL, out=COLUMNS, best=2 * STEP)  # a halo there, and its gradient back
def overlapping_max_pool(x):
    return with_gradient(_max_pool)(x)


@case(SIGNAL, out=COLUMNS, best=4 * STEP)
def average_pool(x):
    return jax.grad(
        lambda x: (lax.reduce_window(x, 0.0, lax.add, (1, 3, 1), (1, 1, 1), "SAME") ** 2).sum()
    )(x)


# Indexing.

CACHE = floats(8, 64, 16)
POSITIONS = np.array([0, 63, 64, 7, 8, 99, 31, 32], np.int32)


@case((CACHE, COLUMNS), (floats(8, 16), WHOLE), (POSITIONS, WHOLE), out=COLUMNS, best=0)
def cache_write_per_example(cache, entry, at):
    return cache.at[jnp.arange(8), at].set(entry)


@case(
    (CACHE, TILES),
    (floats(8, 3, 16), P("data")),
    (POSITIONS, P("data")),
    out=TILES,
    sizes=GRID,
    best=0,
)
def cache_write_of_several_tokens(cache, entries, at):
    return jax.vmap(lambda c, e, i: lax.dynamic_update_slice_in_dim(c, e, i, 0))(cache, entries, at)


@case((CACHE, COLUMNS), (POSITIONS, WHOLE), out=WHOLE, best=8 * 2 * 16 * 4 * ALL_REDUCE)
def cache_read_per_example(cache, at):
    return jax.vmap(lambda c, i: lax.dynamic_slice_in_dim(c, i, 2))(cache, at)


@case((CACHE, COLUMNS), (np.int32(70), WHOLE), out=WHOLE, best=8 * 16 * 4 * ALL_REDUCE)
def cache_read_past_end(cache, at):
    return lax.dynamic_index_in_dim(cache, at, 1)


@case((CACHE, COLUMNS), (floats(8, 16), WHOLE), out=WHOLE, best=8 * (16 + 2) * 4 * ALL_REDUCE)
def decode_against_split_cache(cache, query):
    return jnp.einsum("bs,bsd->bd", jax.nn.softmax(jnp.einsum("bsd,bd->bs", cache, query)), cache)


@case(TALL, (ints(0, 96, 64), ROWS), out=ROWS, best=0)
def mark_own_label(x, labels):
    return x.at[np.arange(64), labels].add(-1.0)


@case(TALL, (ints(0, 96, 64, 3), ROWS), out=ROWS, best=0)
def pick_several(x, columns):
    return x[jnp.arange(64)[:, None], columns]


@case((floats(64, 64), ROWS), out=ROWS, best=0)
def diagonal(x):
    return jnp.diagonal(x), x.at[jnp.arange(64), jnp.arange(64)].set(0.0)


@case((floats(512, 8), ROWS), (ints(0, 16, 512), ROWS), out=ROWS, best=16 * 8 * 4 * 7 / 8)
def segment_sum(x, segments):
    return jax.ops.segment_sum(x, segments, 16)


@case((floats(512, 8), ROWS), (ints(0, 16, 512), ROWS), out=WHOLE, best=16 * 8 * 4 * ALL_REDUCE)
def segment_max(x, segments):
    return jax.ops.segment_max(x, segments, 16)


@case((ints(0, 32, 1024), ROWS), out=WHOLE, best=32 * 4 * ALL_REDUCE)
def bincount(ids):
    return jnp.bincount(ids, length=32)


@case(
    (floats(512, 32), P("model")),
    (ints(0, 512, 4, 16), P("data")),
    out=P("data", None, "model"),
    sizes=GRID,
    best=2 * 16 * 32 * 4 * 3 / 4,  # each looks up its own rows; then one reduce-scatter
)
def tied_embeddings(table, ids):
    return jnp.take(table, ids, 0)


# Choosing over a split vocabulary.

LOGITS = floats(16, 1024), TILES


@case(LOGITS, out=P("data"), sizes=GRID, best=2 * 8 * 4 * 1.5)
def greedy(logits):
    return logits.argmax(-1)


@case(LOGITS, SEED, out=P("data"), sizes=GRID, best=2 * 8 * 4 * 1.5)
def sampling(logits, seed):
    return jax.random.categorical(jax.random.key(seed), logits)


@case(LOGITS, out=TILES, sizes=GRID, best=2 * 8 * 4 * 4)  # two rounds of values; no index is used
def top_k_mask(logits):
    return jnp.where(logits < lax.top_k(logits, 4)[0][:, -1:], -jnp.inf, logits)


@case(TALL, (floats(96, 16), WHOLE), out=ROWS, best=0)
def top_k_routing(x, router):
    weights, experts = lax.top_k(jax.nn.softmax(x @ router), 2)
    return jnp.zeros((64, 16)).at[jnp.arange(64)[:, None], experts].set(weights)


# Whole-axis ops, and changes of layout.

SHARD = 16 * 32 * 4


@case((floats(16, 256), COLUMNS), out=COLUMNS, best=2 * SHARD * 7 / 8)
def sort_along_shards(x):
    return jnp.sort(x)


@case((floats(16, 256), COLUMNS), out=COLUMNS, best=2 * SHARD * 7 / 8)
def spectrum_along_shards(x):
    return jnp.abs(jnp.fft.fft(x))


@case((floats(64, 64), ROWS), out=COLUMNS, best=8 * 64 * 8 * 7 / 8)
def fft_in_two_dimensions(x):
    return jnp.fft.fft2(x)


@case((floats(64, 64), TILES), out=P("model", "data"), sizes=GRID, best=32 * 16 * 4)
def swap_mesh_axes(x):
    return x + 1


@case((floats(64, 64), TILES), out=TILES, sizes=GRID, best=32 * 16 * 4)
def symmetrise(x):
    return x + x.T


@case((floats(8, 16, 12), TILES), out=P(("data", "model")), sizes=GRID, best=4 * 4 * 12 * 4 * 3 / 4)
def merge_split_dimensions(x):
    return x.reshape(128, 12)


@case((floats(128, 12), P(("data", "model"))), out=TILES, sizes=GRID, best=0)
def cut_a_split_dimension(x):
    return x.reshape(2, 64, 12)


@case((floats(16, 96), COLUMNS), out=P(None, None, "d"), best=16 * 12 * 4)
def cut_into_fewer_heads_than_devices(x):
    return x.reshape(16, 3, 32)


@case((floats(16, 4, 4), ROWS), (floats(16, 4), ROWS), out=ROWS, best=0)
def batched_solves(a, b):
    a = a @ a.mT + jnp.eye(4)
    return jnp.linalg.solve(a, b[..., None]), jnp.linalg.slogdet(a)[1], jnp.linalg.cholesky(a)


@case(SQUARE, SEED, out=TILES, sizes=GRID, best=0)
def dropout(x, seed):
    return jnp.where(jax.random.bernoulli(jax.random.key(seed), 0.9, x.shape), x / 0.9, 0)


@case((floats(64, 64), ROWS), (floats(64, 64), COLUMNS), out=(ROWS, COLUMNS), best=0)
def shared_mask(a, b):
    mask = jnp.tril(jnp.ones((64, 64), bool))
    return jnp.where(mask, a, 0), jnp.where(mask, b, 0)


@case((floats(4, 1024), COLUMNS), out=COLUMNS, best=3 * 16)
def returns_to_go(rewards):
    return jnp.cumsum(rewards[:, ::-1], 1)[:, ::-1]


@case((floats(4, 1024), COLUMNS), out=COLUMNS, best=4 * 16)
def exclusive_sum(x):
    return jnp.concatenate([jnp.zeros((4, 1)), jnp.cumsum(x[:, :-1], 1)], 1)


@case(TALL, out=ROWS, best=2 * ROW * ALL_REDUCE)
def batch_norm(x):
    return (x - x.mean(0)) / jnp.sqrt(x.var(0) + 1e-5)


# The head of a sort, constant permutations, and reshapes.

LOGITS = floats(8, 1024), COLUMNS


@case(LOGITS, out=WHOLE, best=2 * 8 * 4 * 4 * 7)
def head_of_an_argsort(logits):
    return jnp.argsort(logits, 1, descending=True)[:, :4]


@case(LOGITS, out=WHOLE, best=8 * 4 * 4 * 7)
def tail_of_a_sort(logits):
    return jnp.sort(logits, 1)[:, -4:]


@case((floats(4, 128), COLUMNS), out=COLUMNS, best=3 * 16)
def chained_rolls(x):
    total = x
    for _ in range(3):
        x = jnp.roll(x, -1, 1)
        total += jnp.sin(x)
    return total


_ZIGZAG = np.arange(64).reshape(16, 4)[[n for i in range(8) for n in (i, 15 - i)]].ravel()


@case(TALL, out=ROWS, best=8 * ROW)
def to_zigzag_order(x):
    return x[_ZIGZAG]


@case(TALL, out=ROWS, best=8 * ROW)
def from_zigzag_order(x):
    return jnp.zeros_like(x).at[_ZIGZAG].set(x)


@case((floats(96, 8), ROWS), (floats(12), WHOLE), out=ROWS, best=0)
def blocks_across_shards(w, scales):
    return (w.reshape(12, 8, 8) * scales[:, None, None]).reshape(w.shape)


@case((floats(4, 6, 64), P(None, None, "d")), out=WHOLE, best=16 * ALL_REDUCE)
def flattened_norms(x):
    return jnp.linalg.norm(x.reshape(4, -1), axis=1)


@case((floats(4, 256) / 4, COLUMNS), (floats(4, 256), COLUMNS), out=COLUMNS, best=3 * 2 * 16)
def linear_recurrence(a, b):
    return lax.associative_scan(lambda x, y: (x[0] * y[0], x[1] * y[0] + y[1]), (a, b), axis=1)[1]


@case((floats(4, 256) / 4, COLUMNS), (floats(4, 256), COLUMNS), out=COLUMNS, best=3 * 2 * 16)
def linear_recurrence_backwards(a, b):
    def combine(x, y):
        return x[0] * y[0], x[1] * y[0] + y[1]

    return lax.associative_scan(combine, (a, b), reverse=True, axis=1)[1]


_STRIPES = np.arange(64).reshape(8, 8).T.ravel()


@case(TALL, out=ROWS, best=7 * ROW)
def to_striped_order(x):
    return x[_STRIPES]


@case((floats(128, 12), ROWS), out=ROWS, best=14 * 12 * 4)
def from_striped_order(x):
    return jnp.zeros_like(x).at[np.arange(128).reshape(16, 8).T.ravel()].set(x)


@case(TALL, out=ROWS, best=8 * ROW)
def to_a_zigzag_order_that_is_computed(x):
    chunks = jnp.arange(64).reshape(16, 4)
    return x[jnp.stack([chunks[:8], chunks[:7:-1]], 1).ravel()]
