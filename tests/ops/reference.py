"""The ops written the obvious way, for the tests to compare with."""

from functools import partial

import jax
import jax.numpy as jnp
import numpy as np

# These programs run once, on a few numbers: optimising the machine code would take far longer.
quick_jit = partial(jax.jit, compiler_options={"xla_backend_optimization_level": 0})


def normal(*shape, seed=0, dtype=np.float32):
    return np.random.default_rng([seed, *shape]).standard_normal(shape).astype(dtype)


def assert_close(got, want, tolerance=2e-5):
    got, want = jax.tree.leaves(got), jax.tree.leaves(want)
    for a, b in zip(got, want, strict=True):
        assert (a.shape, a.dtype) == (b.shape, b.dtype)
        np.testing.assert_allclose(np.float64(a), np.float64(b), tolerance, tolerance)


def topk(x, k, axis=-1, largest=True):
    order = jnp.argsort(-x if largest else x, axis=axis)
    indices = jax.lax.slice_in_dim(order, 0, k, axis=axis % x.ndim)
    return jnp.take_along_axis(x, indices, axis), indices


def cummax(x, axis):
    x = jnp.moveaxis(x, axis, -1)
    n = x.shape[-1]
    prefixes = jnp.where(np.tri(n, dtype=bool), x[..., None, :], -jnp.inf)
    indices = n - 1 - prefixes[..., ::-1].argmax(-1)
    return tuple(jnp.moveaxis(a, -1, axis) for a in (jnp.take_along_axis(x, indices, -1), indices))


def cummin(x, axis):
    values, indices = cummax(-x, axis)
    return -values, indices


def attention(q, k, v, seen, scale=None):
    """Dense attention in float32, under a `[..., tq, tk]` mask."""
    dtype, group = q.dtype, q.shape[-2] // k.shape[-2]
    q, k, v = (jnp.float32(x) for x in (q, jnp.repeat(k, group, -2), jnp.repeat(v, group, -2)))
    scores = jnp.einsum("...qhd,...khd->...hqk", q, k) * (scale or q.shape[-1] ** -0.5)
    seen = seen[..., None, :, :]
    weights = jax.nn.softmax(jnp.where(seen, scores, -1e30)) * seen
    return jnp.einsum("...hqk,...khd->...qhd", weights, v).astype(dtype)


def attention_with_gradients(q, k, v, seen, scale=None):
    """`with_gradients` of `attention`, worked out in NumPy, which needs no compiling."""
    dtype, kv_shape, scale = q.dtype, k.shape, scale or q.shape[-1] ** -0.5
    dout, group = normal(*q.shape, seed=9, dtype=dtype), q.shape[-2] // k.shape[-2]
    arrays = q, np.repeat(k, group, -2), np.repeat(v, group, -2), dout
    q, k, v, dout = (np.float64(x).swapaxes(-2, -3) for x in arrays)
    seen = seen[..., None, :, :]
    scores = np.where(seen, q @ k.mT * scale, -1e30)
    weights = np.exp(scores - scores.max(-1, keepdims=True))
    weights *= seen / weights.sum(-1, keepdims=True)
    dweights = dout @ v.mT
    dscores = weights * (dweights - (weights * dweights).sum(-1, keepdims=True)) * scale
    results = weights @ v, dscores @ k, dscores.mT @ q, weights.mT @ dout
    out, dq, *repeated = (x.swapaxes(-2, -3) for x in results)
    dk, dv = (x.reshape(*kv_shape[:-1], group, -1).sum(-2) for x in repeated)
    return [x.astype(dtype) for x in (out, dq, dk, dv)]


def dense_attention(
    q,
    k,
    v,
    bias=None,
    sinks=None,
    *,
    mask=True,
    causal=False,
    window=(None, None),
    softcap=None,
    segment_ids=None,
):
    """`ops.flash_attention` with any of its options, in float32."""
    (tq, heads, dim), tk, dtype = q.shape[-3:], k.shape[-3], q.dtype
    k, v = (jnp.repeat(jnp.float32(x), heads // x.shape[-2], -2) for x in (k, v))
    scores = jnp.einsum("...qhd,...khd->...hqk", jnp.float32(q), k) * dim**-0.5
    scores = softcap * jnp.tanh(scores / softcap) if softcap else scores
    scores = scores if bias is None else scores + jnp.float32(bias)
    ahead = np.arange(tk) - (np.arange(tq)[:, None] + tk - tq)
    left, right = (np.inf if side is None else side for side in window)
    seen = (
        mask
        & (scores > -jnp.inf)
        & (-left <= ahead)
        & (ahead <= right)
        & ((ahead <= 0) | (not causal))
    )
    if segment_ids is not None:
        seen &= segment_ids[..., None, :, None] == segment_ids[..., None, None, :]
    sink = -jnp.inf if sinks is None else sinks[:, None, None]
    sink = jnp.where(seen.any(-1, keepdims=True), sink, 0.0)
    weights = jax.nn.softmax(jnp.concatenate([jnp.where(seen, scores, -jnp.inf), sink], -1))
    return jnp.einsum("...hqk,...khd->...qhd", weights[..., :-1], v).astype(dtype)


def on_arrays(attend, **options):
    """The output and all gradients, as a function of q, k, v, and maybe a bias and sinks."""

    def f(q, k, v, bias=None, sinks=None):
        return attend(q, k, v, bias=bias, sinks=sinks, **options)

    return partial(with_gradients, f)


def random_mask(*shape):
    return normal(*shape, seed=5) > -0.3


def left_padding(lengths, tokens, penalty):
    """A bias as transformers makes it, in which a row of padding has the penalty on every key."""
    real = np.arange(tokens) >= tokens - np.array(lengths)[:, None, None, None]
    return np.where(real & np.tri(tokens, dtype=bool), 0, penalty).astype(np.float32)


def packed_mask(cu_q, cu_k, tq, tk, causal):
    if np.ndim(cu_q) > 1:
        return np.stack([packed_mask(*cu, tq, tk, causal) for cu in zip(cu_q, cu_k, strict=True)])
    seen = np.zeros((tq, tk), bool)
    for q0, q1, k0, k1 in zip(cu_q, cu_q[1:], cu_k, cu_k[1:], strict=False):
        rows, columns = q1 - q0, k1 - k0
        seen[q0:q1, k0:k1] = np.tri(rows, columns, columns - rows) if causal else True
    return seen


def with_gradients(f, *args):
    """`f(*args)`, and the gradients of its first result against a fixed cotangent."""

    def first(*args):
        results = f(*args)
        return jax.tree.leaves(results)[0], results

    out, pullback, results = jax.vjp(first, *args, has_aux=True)
    return results, pullback(jnp.zeros_like(out) + normal(*out.shape, seed=9, dtype=out.dtype))
