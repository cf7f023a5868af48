"""Small programs that together hold every built-in op that can be split, on awkward inputs.

N is a size that every mesh in use divides.
"""

import functools

import jax
import jax.ad_checkpoint
import jax.numpy as jnp
import numpy as np
from jax import lax
from jax.extend import random as jex_random
from jax.extend.core import Primitive, primitives
from jax.sharding import AbstractMesh

from autopar import RULES, ops
from autopar.ir.trace import trace
from autopar.layouts.mesh import MeshShape
from autopar.passes.simplify import simplify
from autopar.rules import FAMILIES
from tests.support import floats, ints

N = 24
X, Y = floats(N, 12), floats(N, 12, seed=1)
UNIT = np.abs(np.tanh(X)) * 0.9 + 0.05
INTS = ints(-9, 9, N, 12)
UNSIGNED = ints(0, 256, N, 12).astype(np.uint8)
BOOLS = X > 1
TIES = np.round(X)
ROUGH = np.where(INTS == 0, np.nan, np.where(INTS < -6, -np.inf, TIES)).astype(np.float32)
ROUGH[:, 0], ROUGH[:13, 1], ROUGH[:, 2] = -np.inf, -np.inf, TIES[:, 2]
COMPLEX = (X + 1j * Y).astype(np.complex64)
SEEDS = ints(0, 99, 12).astype(np.uint32)
WILD = np.array([0, 23, 24, -1, -25, 5, 5, 2**31 - 1, -(2**31), 11, 12, 6], np.int32)

TABLE = {}


def case(family, *args):
    """Only the ops of this family are checked; the others just make their operands."""
    return lambda fn: TABLE.setdefault(fn.__name__, (fn, args, family))[0]


def pulled(fn, *xs):
    """The results, and the gradients for an uneven cotangent."""
    y, pull_back = jax.vjp(fn, *xs)
    return y, pull_back(floats(*y.shape, seed=2).astype(y.dtype))


def each(names, *xs):
    """Those of the lax functions that this version of JAX has."""
    return [getattr(lax, name)(*xs) for name in names.split() if hasattr(lax, name)]


def primitive(name):
    found = (getattr(module, f"{name}_p", None) for module in (lax, lax.linalg, primitives))
    return next((p for p in found if isinstance(p, Primitive)), None)


@case("Elementwise", UNIT, Y, INTS, COMPLEX)
def pointwise(x, y, n, z):
    return [
        each("abs acos asin asinh atan atanh bessel_i0e bessel_i1e cbrt ceil cos cosh digamma", x),
        each("erf erf_inv erfc exp exp2 expm1 floor is_finite lgamma log log1p logistic neg", x),
        each("round rsqrt sign sin sinh sqrt square tan tanh stop_gradient reciprocal", x),
        each("acospi asinpi atanpi cospi sinpi tanpi exp2m1 log2 log2p1 one_minus_square", x),
        each("add sub mul div rem pow atan2 atan2pi max min nextafter complex", x, y),
        each("eq ne ge gt le lt", x, y),
        each("igamma igammac igamma_grad_a zeta", x + 1, x),
        each("fma fmuladd", x, y, x),
        each("bitwise_not clz population_count", n),
        each("bitwise_and bitwise_or bitwise_xor div", n, n + 3),
        [lax.mulhi(big, big[::-1]) for big in (n * 234567891, (n * 234567891).astype(jnp.uint32))],
        each("shift_left shift_right_arithmetic shift_right_logical", n, n & 3),
        each("real imag conj", z),
        [primitive(name).bind(x, y) for name in ("eq_to", "le_to", "lt_to", "add_jaxvals")],
        lax.acosh(x + 1),
        lax.polygamma(np.float32(1), x),
        lax.betainc(x, x, x),
        lax.clamp(np.float32(0), y, x),
        lax.integer_pow(x, 3),
        lax.reduce_precision(x, 5, 7),
        lax.select_n(n & 1, x, y),
        jnp.polyval(y[0, :3], x, unroll=4) if hasattr(lax, "polynomial") else x,
        jnp.copy(x),
        jax.ad_checkpoint.checkpoint_name(x, "kept"),
    ]


@case("Elementwise", X, INTS, BOOLS, np.float32(2))
def casts_and_broadcasting_operands(x, n, mask, scalar):
    narrow = n.astype(jnp.int8) * 14
    return [
        [x.astype(dtype) for dtype in (jnp.bfloat16, jnp.int32, jnp.complex64, bool)],
        x.astype(jnp.bfloat16).astype(jnp.float32),
        narrow.astype(jnp.int32),
        jnp.where(mask, x * scalar, -jnp.inf) + x[:1] / x[:, :1],
        mask | mask[:1],
    ]


@case("Shapes and constants", floats(N, 6, 4), floats(12, 1), np.float32(3), UNSIGNED)
def shapes(x, column, scalar, small):
    return [
        [x.reshape(shape) for shape in [(-1,), (4, 6, 24), (6, 96), (N, 4, 6), (16, 36), (1, -1)]],
        lax.reshape(x, (24, 24), (1, 2, 0)),
        x.transpose(2, 0, 1),
        lax.squeeze(column, [-1]),
        lax.broadcast_in_dim(column, (4, 12, 6), (1, 2)),
        pulled(lambda c: ops.expand(c, (6, -1, 4)), column),
        ops.expand(scalar, (12,)),
        jnp.stack([x, x * 2], -2),
        jnp.unstack(x, axis=-1),
        jnp.tile(column, (2, 12)),
        [lax.broadcasted_iota(t, (N, 12), d) for t, d in [(jnp.float32, 0), (jnp.uint8, 1)]],
        lax.bitcast_convert_type(lax.bitcast_convert_type(x, jnp.uint8), jnp.int32),
        small.reshape(12, N),
        x.reshape(N, 2, 12).reshape(3, 16, 12).reshape(48, 12),
    ]


@case("Reductions", ROUGH, TIES, BOOLS, UNSIGNED, COMPLEX)
def reductions(rough, ties, mask, small, z):
    return [
        [f(x, axis=0) for f in (jnp.max, jnp.min, jnp.argmax, jnp.argmin) for x in (rough, small)],
        [f(mask, axis=-2) for f in (jnp.any, jnp.all, jnp.argmax, jnp.max)],
        [f(small, (0,)) for f in (lax.reduce_or, lax.reduce_and, lax.reduce_xor, lax.reduce_sum)],
        [rough.sum(0), ties.sum(), z.sum(-1), ties.max(), jnp.prod(ties + 0.5, (0, 1))],
        lax.reduce((ties, rough), (1.0, 2.0), lambda a, b: (a[0] + b[0], a[1] + b[1]), (0,)),
    ]


@case("Reductions", X, ROUGH, np.float32(1))
def log_softmax(x, rough, scalar):
    return [
        pulled(lambda x: ops.log_softmax(x, -2), x),
        jax.jvp(ops.log_softmax, (x,), (x,)),
        ops.log_softmax(rough, 0),
        ops.log_softmax(x.astype(jnp.bfloat16)),
        ops.log_softmax(scalar),
    ]


@case(
    "Matrix products",
    floats(6, 12, 4),
    floats(6, 4, 12),
    floats(3, 12, 12),
    np.array([5, 0, 17], np.int32),
)
def products(a, b, experts, sizes):
    narrow = (a[0] * 50).astype(jnp.int8)
    return [
        a @ b,
        lax.dot(narrow.T, narrow, preferred_element_type=jnp.int32),
        lax.dot_general(a, b, (((2, 1), (1, 2)), ((), ()))),
        pulled(lambda x, w: lax.ragged_dot(x, w, sizes), X, experts),
    ]


def convolution(kernel, strides, padding, **options):
    def run(x, w):
        layout = ("NWC", "WIO", "NWC")
        conv = functools.partial(lax.conv_general_dilated, dimension_numbers=layout, **options)
        return pulled(lambda x, w: conv(x, w, strides, padding), x, w)

    return run, (floats(2, N, 12), floats(*kernel)), "Convolutions and pooling"


TABLE |= {
    "conv_same": convolution((3, 12, 4), (1,), "SAME"),
    "conv_strided": convolution((5, 12, 6), (2,), "SAME"),
    "conv_dilated_causal": convolution((3, 12, 2), (1,), [(10, 0)], rhs_dilation=(5,)),
    "conv_grouped": convolution((2, 2, 12), (1,), [(-1, 2)], feature_group_count=6),
    "conv_depthwise": convolution((3, 1, 12), (1,), "SAME", feature_group_count=12),
    "conv_transposed": convolution((4, 12, 2), (1,), [(2, 2)], lhs_dilation=(2,)),
    "conv_up_and_down": convolution((3, 12, 2), (2,), [(1, 3)], lhs_dilation=(3,)),
    "conv_patches": convolution((2, 12, 2), (2,), "VALID"),
}


@case("Convolutions and pooling", floats(2, 2, 12, 12), floats(2, 2, 3, 3))
def conv_in_two_dimensions(x, w):
    return pulled(lambda x, w: lax.conv(x, w, (1, 1), "SAME"), x, w)


def pool(start, combine, window, strides, padding, **options):
    return lambda x: lax.reduce_window(x, start, combine, window, strides, padding, **options)


@case("Convolutions and pooling", TIES, ROUGH, UNSIGNED)
def pooling(x, rough, small):
    overlapping = pool(-np.inf, lax.max, (3, 3), (2, 1), "SAME")
    return [
        pulled(pool(0.0, lax.add, (3, 2), (2, 1), "SAME"), x),
        pulled(pool(0.0, lax.add, (2, 1), (2, 1), "VALID"), x),
        pulled(pool(-np.inf, lax.max, (2, 1), (2, 1), "VALID"), x),
        pulled(pool(np.inf, lax.min, (5, 1), (1, 1), [(4, 0), (0, 0)]), x),
        pulled(overlapping, x),
        jax.jvp(overlapping, (x,), (X,)),
        pool(np.inf, lax.min, (2, 1), (1, 1), "SAME", window_dilation=(7, 1))(rough),
        pool(0.0, lax.add, (3, 1), (1, 1), [(1, 2), (0, 0)], base_dilation=(2, 1))(x),
        pool(np.uint8(255), lax.min, (3, 1), (1, 1), "SAME")(small),
        pool(1.0, lax.mul, (2, 1), (2, 1), "VALID")(x),
    ]


def attention(tokens, heads, kv_heads, attend, key_tokens=None):
    keys = (2, key_tokens or tokens, kv_heads, 4)
    arrays = floats(2, tokens, heads, 4), floats(*keys), floats(*keys, seed=1)
    return functools.partial(pulled, attend), arrays, "Attention"


SEGMENTS = np.sort(ints(0, 4, 2, N))
BOUNDS = np.array([[0, 5, 5, 20], [0, 13, 24, 24]], np.int32)
TABLE |= {
    "attention_grouped": attention(N, 12, 2, ops.flash_attention),
    "attention_causal": attention(
        12, 12, 3, functools.partial(ops.flash_attention, causal=True), N
    ),
    "attention_segments": attention(
        N, 6, 1, functools.partial(ops.flash_attention, segment_ids=SEGMENTS, causal=True)
    ),
    "attention_packed": attention(
        N, 2, 2, lambda *qkv: ops.flash_attn_unpadded(*qkv, BOUNDS, BOUNDS // 2, causal=True), 12
    ),
}


@case("Static slicing", X, BOOLS, np.float32(7))
def static_slices(x, mask, fill):
    return [
        [
            x[3:15],
            x[5:6],
            x[1:, 2:],
            mask[12:],
            x[1::2],
            x[2::2],
            x[::5],
            x[::-1],
            mask[::-1, ::-1],
        ],
        [lax.pad(x, fill, [c, (0, 0, 0)]) for c in [(5, 19, 0), (-3, 3, 0), (1, 0, 1), (2, -1, 1)]],
        jnp.concatenate([x, x * 2], -2),
        jnp.concatenate([x[0], x[:, 0]]),
        lax.split(x, (12, 1, 11), 0),
        jnp.split(x, 3, -1),
        jnp.roll(x, (5, -1), (0, 1)),
        jnp.pad(x, 2)[1:-3, 4:],
        [
            jnp.pad(x, [(2, 1), (0, 0)], mode)[by : by + N]
            for mode in ("edge", "reflect")
            for by in (0, 1, 3)
        ],
        x.at[2:9, 1:].set(x[10:17, :-1]),
    ]


@case("Dynamic slicing", X, BOOLS, np.array([-30, -1, 0, 5, 21, 24, 99], np.int32))
def dynamic_slices(x, mask, starts):
    raw = {"allow_negative_indices": False}
    places = [*lax.split(starts, [1] * 7), starts[4:5].astype(jnp.uint8)]
    places = [lax.squeeze(at, [0]) for at in places]
    return [
        [
            lax.dynamic_slice_in_dim(x, at, n, **raw)
            for at, n in zip(places, [1, 3, 13, 4] * 2, strict=True)
        ],
        [
            lax.dynamic_update_slice_in_dim(x, Y[:n], at, 0, **raw)
            for at, n in zip(places, [3, 1, 2, 13] * 2, strict=True)
        ],
        lax.dynamic_slice(mask, (places[3], places[6]), (4, 5)),
        lax.dynamic_update_slice(mask, ~BOOLS[:7, :5], (places[3], places[3])),
    ]


MODES = ("clip", "fill", "promise_in_bounds")
ROWS = lax.GatherDimensionNumbers((1,), (0,), (0,))
INTO_ROWS = lax.ScatterDimensionNumbers((1,), (0,), (0,))


@case("Gather and scatter", X, WILD[:, None], BOOLS, ints(-3, 15, N, 6), SEEDS)
def gathers(x, rows, mask, columns, seeds):
    windows = lax.GatherDimensionNumbers((1, 2), (), (0, 1))
    return [
        [lax.gather(x, rows, ROWS, (1, 12), mode=mode) for mode in MODES],
        [lax.gather(x, rows, ROWS, (1, 5), mode="fill", fill_value=fill) for fill in (0, 7)],
        [lax.gather(x, rows.astype(t), ROWS, (1, 12), mode="fill") for t in ("uint32", "int8")],
        lax.gather(mask, rows, ROWS, (1, 12), mode="fill"),
        [lax.gather(x, columns[:, :2], windows, (1, 3), mode=mode) for mode in MODES[:2]],
        lax.gather(x, columns[:, :2], windows, (1, 12), mode="fill"),
        [lax.gather(x, columns[:, :2], windows, (5, 3), mode=mode) for mode in MODES[:2]],
        jax.vmap(lambda row, at: lax.dynamic_slice(row, (at,), (5,)))(x, columns[:, 0]),
        jnp.take_along_axis(x, columns, -1),
        x[columns[:, 0], columns[:, 1]],
        x[jnp.arange(N), columns[:, 0]],
        jax.vmap(jax.random.key)(seeds)[columns[:, 0]],
    ]


@case("Gather and scatter", X, WILD[:, None], floats(12, 12), BOOLS, ints(-3, 15, N, 6))
def scatters(x, rows, updates, mask, columns):
    kinds = (lax.scatter_add, lax.scatter_sub, lax.scatter_mul, lax.scatter_max, lax.scatter_min)
    boxes = lax.ScatterDimensionNumbers((0, 2), (), (0, 1))
    same = jnp.broadcast_to(updates[0], updates.shape)  # which duplicate wins is unspecified
    return [
        [kind(x, rows, updates, INTO_ROWS, mode=mode) for kind in kinds for mode in MODES[:2]],
        [lax.scatter(x, rows, same, INTO_ROWS, mode=mode) for mode in MODES],
        lax.scatter_add(x, rows, updates[:, :5], INTO_ROWS, mode="promise_in_bounds"),
        lax.scatter_max(mask, rows, updates > 0, INTO_ROWS),
        x.at[jnp.arange(N)[:, None], columns].add(x[:, :6]),
        x.at[columns[:, 0], columns[:, 1]].min(ROUGH[:, 3]),
        [
            lax.scatter_add(x, columns[:2, :2], X[:6, :5].reshape(3, 2, 5), boxes, mode=m)
            for m in MODES[:2]
        ],
        jax.vmap(lambda row, at: lax.dynamic_update_slice(row, Y[0, :5], (at,)))(x, columns[:, 0]),
        x.at[columns[0]].apply(jnp.sin),
    ]


@case("Sorting and top-k", ROUGH, TIES, UNSIGNED, BOOLS, np.float32(1))
def ordering(rough, ties, small, mask, scalar):
    return [
        lax.sort((ties, rough), 0),
        lax.top_k(rough, 5),
        lax.top_k(small, 3, axis=0),
        lax.approx_max_k(X + ties * 0, 2),
        [ops.topk(rough, k, -2, largest) for k, largest in [(1, True), (7, False), (N, True)]],
        ops.topk(mask, 4, 0),
        ops.topk(scalar, 1),
        pulled(lambda x: ops.topk(x, 5, 0)[0], ties),
        jax.jvp(lambda x: ops.topk(x, 6)[0], (ties,), (X,)),
    ]


@case("Running sums and extremes", ROUGH, TIES, UNSIGNED, BOOLS, np.float32(1))
def running(rough, ties, small, mask, scalar):
    return [
        [f(rough, 0) for f in (lax.cumsum, lax.cummax, lax.cumlogsumexp, ops.cummax, ops.cummin)],
        [f(ties + 0.5, 0, reverse=True) for f in (lax.cumsum, lax.cumprod, lax.cummin)],
        [lax.cumsum(small, 1), ops.cummin(small), ops.cummax(mask, -2), ops.cummax(scalar)],
        [pulled(lambda x, f=f: f(x, -2)[0], ties) for f in (ops.cummax, ops.cummin)],
        [jax.jvp(lambda x, f=f: f(x, 0)[0], (ties,), (X,)) for f in (ops.cummax, ops.cummin)],
    ]


@case("Random numbers", SEEDS, UNIT[:12, 0])
def randomness(seeds, rates):
    random, keys = jax.random, jax.vmap(jax.random.key)(seeds)
    others = jax.vmap(functools.partial(random.key, impl="rbg"))(seeds)
    return [
        [random.bits(keys[0], (N, 12), dtype) for dtype in (jnp.uint8, jnp.uint32)],
        jax.vmap(lambda key: random.bits(key, (6, 4), jnp.uint16))(keys),
        jax.vmap(random.split)(keys).reshape(N)[::-1].T,
        jax.vmap(random.fold_in)(keys, seeds),
        random.wrap_key_data(random.key_data(random.clone(keys))),
        jax.vmap(lambda key: random.bits(key, (12,)))(others),
        jex_random.threefry2x32_p.bind(seeds, seeds, seeds, seeds),
        jax.vmap(random.gamma)(keys, rates),
        jax.vmap(random.poisson)(keys, rates) if jax.__version_info__ >= (0, 12) else (),
    ]


@case("Linear algebra and FFT", floats(12, 3, 3), floats(12, 3, 6), floats(12, 3), COMPLEX)
def linear_algebra(a, b, v, z):
    linalg, positive = lax.linalg, a @ a.mT + np.eye(3, dtype=np.float32)
    return [
        [linalg.cholesky(positive), linalg.eigh(positive), linalg.lu(a), linalg.svd(b)],
        [linalg.qr(a), linalg.qr(a, pivoting=True), linalg.schur(a)],
        [linalg.hessenberg(a), linalg.tridiagonal(positive), linalg.householder_product(a, v)],
        [jnp.linalg.qr(a, "raw"), linalg.ormqr(a, v, b)],
        linalg.lu_pivots_to_permutation(ints(0, 3, 12, 3) + (v > 9), 3),
        linalg.triangular_solve(positive, b, left_side=True),
        linalg.triangular_solve(positive, b.mT, lower=True, transpose_a=True),
        linalg.tridiagonal_solve(v, v + 9, v, b),
        linalg.symmetric_product(b, positive),
        [jnp.fft.fft(z), jnp.fft.irfft(jnp.fft.rfft(z.real)), jnp.fft.fft2(b)],
    ]


@case("Linear algebra and FFT", floats(12, 3, 3))
def eigenvalues(a):
    """Apart, as JAX 0.10 sometimes gets them wrong beside other LAPACK calls on one device."""
    return lax.linalg.eig(a)


@functools.cache
def table_ops(name):
    """The ops of one case, each with its Signature."""
    fn, args, family = TABLE[name]
    mesh = AbstractMesh((2,), ("x",))
    program = trace(fn, [jax.ShapeDtypeStruct(x.shape, x.dtype) for x in args], mesh).program
    simplify(program, RULES, MeshShape.of(mesh), {})
    return [(op, RULES.signature_for(op)) for op in program.ops if op.name in FAMILIES[family]]
