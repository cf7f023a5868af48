"""Attention in many spellings, each drawn from a seed, and near misses that are something else."""

import functools
import random

import jax
import jax.numpy as jnp
import numpy as np
from jax import lax

from tests.support import floats, ints

BATCH, TOKENS, HEADS, DIM = 2, 128, 4, 8
LOWEST = float(jnp.finfo(jnp.float32).min)


def _shifted(s):
    return jnp.exp(s - s.max(-1, keepdims=True))


def _stopped(s):
    return jnp.exp(s - lax.stop_gradient(s.max(-1, keepdims=True)))


def _normalized(e):
    return e / e.sum(-1, keepdims=True)


@jax.custom_vjp
def _halved_gradient(x):
    return x


_halved_gradient.defvjp(lambda x: (x, None), lambda _, g: (g / 2,))

SOFTMAXES = {
    "library": jax.nn.softmax,
    "by hand": lambda s: _normalized(_shifted(s)),
    "with a stopped maximum": lambda s: _normalized(_stopped(s)),
    "by a reciprocal": lambda s: (e := _stopped(s)) * (1 / e.sum(-1)[..., None]),
    "by logsumexp": lambda s: jnp.exp(s - jax.nn.logsumexp(s, -1, keepdims=True)),
    "by log_softmax": lambda s: jnp.exp(jax.nn.log_softmax(s)),
}
NEAR_MISSES = {
    "an epsilon": lambda s: (e := _stopped(s)) / (e.sum(-1, keepdims=True) + 0.5),
    "over the queries": lambda s: jax.nn.softmax(s, -2),
    "over the heads": lambda s: jax.nn.softmax(s, 1),
    "over both": lambda s: jax.nn.softmax(s, (-2, -1)),
    "summed the other way": lambda s: (e := _stopped(s)) / (e.sum(-2, keepdims=True) + 1e-9),
    "transposed": lambda s: jnp.swapaxes(jax.nn.softmax(s), -1, -2),
    "a transposed sum": lambda s: (e := _stopped(s)) / e.sum(-1)[..., None, :],
    "with no maximum": lambda s: _normalized(jnp.exp(s)),
    "not normalized": _stopped,
    "a stopped sum": lambda s: (e := _stopped(s)) / lax.stop_gradient(e.sum(-1, keepdims=True)),
    "stopped weights": lambda s: lax.stop_gradient(jax.nn.softmax(s)),
    "half a gradient": lambda s: jax.nn.softmax(_halved_gradient(s)),
    "half a gradient of the weights": lambda s: _halved_gradient(jax.nn.softmax(s)),
    "squared": lambda s: jax.nn.softmax(s) ** 2,
    "doubled": lambda s: 2 * jax.nn.softmax(s),
    "dropout": lambda s: jax.nn.softmax(s) * jax.random.bernoulli(jax.random.key(0), 0.5, s.shape),
    "masked afterwards": lambda s: jnp.tril(jax.nn.softmax(s)),
    "clipped": lambda s: jax.nn.softmax(jnp.minimum(s, 0.5)),
    "negated": lambda s: jax.nn.softmax(-jnp.maximum(s, -30)),
    "a threshold": lambda s: jax.nn.softmax(jnp.where(s > -0.5, s, -1e9)),
    "a mild penalty": lambda s: jax.nn.softmax(jnp.where(jnp.tri(*s.shape[-2:], 0, bool), s, -3)),
    "a mild addend": lambda s: jax.nn.softmax(s - 3 * jnp.tri(*s.shape[-2:])),
    "rounded": lambda s: jax.nn.softmax(s).astype(jnp.float8_e4m3fn).astype(s.dtype),
    "reversed": lambda s: jax.nn.softmax(s)[..., ::-1],
    "rolled": lambda s: jax.nn.softmax(jnp.roll(s, 1, -1)),
    "mixed heads": lambda s: jax.nn.softmax(s + s[:, ::-1] / 2),
    "a scale for each head": lambda s: jax.nn.softmax(s * jnp.arange(1, HEADS + 1)[:, None, None]),
    "in base 2": lambda s: _normalized(jnp.exp2(s - s.max(-1, keepdims=True))),
    "a sigmoid": jax.nn.sigmoid,
    "two softmaxes": lambda s: jax.nn.softmax(s) - 0.5 * jax.nn.softmax(2 * s),
}


def _positions(keys):
    return jnp.arange(TOKENS)[:, None], jnp.arange(keys)


def _offset(low, high):
    def mask(data, keys):
        i, j = _positions(keys)
        return (j - i >= low) & (j - i <= high)

    return mask


def _same_segment(data, keys):
    return (data["ids"][:, :, None] == data["ids"][:, None])[:, None]


def _causal(data, keys):
    return jnp.tril(jnp.ones((TOKENS, keys), bool), keys - TOKENS)


def _present(data, keys):
    return jnp.arange(keys) >= data["start"][:, None, None, None]


MASKS = {
    "none": None,
    "tril": _causal,
    "numpy": lambda data, keys: np.tri(TOKENS, keys, dtype=bool),
    "from the first key": _offset(-1000, 0),
    "strictly causal": _offset(-1000, -1),
    "anticausal": _offset(0, 1000),
    "a window": _offset(-17, 0),
    "both ways": lambda data, keys: abs(jnp.subtract(*_positions(keys))) < 9,
    "a window ahead": _offset(3, 20),
    "a prefix": lambda data, keys: _causal(data, keys) | (jnp.arange(keys) < 20),
    "every other key": lambda data, keys: jnp.subtract(*_positions(keys)) % 2 == 0,
    "padding": _present,
    "causal padding": lambda data, keys: _present(data, keys) & _causal(data, keys),
    "padded rows": lambda data, keys: _present(data, keys) & _present(data, TOKENS).swapaxes(2, 3),
    "an array": lambda data, keys: data["noise"][..., :keys] > 1.9,
    "segments": _same_segment,
    "causal segments": lambda data, keys: _same_segment(data, keys) & _causal(data, keys),
    "other segments": lambda data, keys: ~_same_segment(data, keys),
    "shifted segments": lambda data, keys: (data["ids"][:, :, None] == data["ids"][:, None] + 1)[
        :, None
    ],
}


def _opaque(x):
    """Like an argument, of which nothing is known."""
    return jnp.floor(x)


HIDINGS = {
    "where": lambda s, mask: jnp.where(mask, s, -1e30),
    "where not": lambda s, mask: jnp.where(~jnp.asarray(mask), LOWEST, s),
    "infinity": lambda s, mask: jnp.where(mask, s, -jnp.inf),
    "added": lambda s, mask: s + jnp.where(mask, 0, LOWEST),
    "multiplied": lambda s, mask: s + (1 - jnp.asarray(mask, jnp.float32)) * -1e9,
    "as floats": lambda s, mask: s + _opaque(jnp.where(mask, 0, LOWEST)),
    "as milder floats": lambda s, mask: s + _opaque(jnp.where(mask, 0, -1e9)),
    "as infinite floats": lambda s, mask: s + _opaque(jnp.where(mask, 0, -jnp.inf)),
    "as in BERT": lambda s, mask: s - 10_000.0 * (1 - jnp.asarray(mask, jnp.float32)),
}


def _einsums(q, k, v, weigh):
    k, v = (jnp.repeat(x, HEADS // x.shape[2], 2) for x in (k, v))
    return jnp.einsum("bhqk,bkhd->bqhd", weigh(jnp.einsum("bqhd,bkhd->bhqk", q, k)), v)


def _matmuls(q, k, v, weigh):
    q, k, v = (jnp.repeat(x, HEADS // x.shape[2], 2).swapaxes(1, 2) for x in (q, k, v))
    return (weigh(q @ k.swapaxes(-1, -2)) @ v).swapaxes(1, 2)


def _grouped(q, k, v, weigh):
    s = jnp.einsum("bqngd,bknd->bngqk", q.reshape(*q.shape[:2], k.shape[2], -1, DIM), k)
    weights = weigh(s.reshape(BATCH, HEADS, *s.shape[3:])).reshape(s.shape)
    return jnp.einsum("bngqk,bknd->bqngd", weights, v).reshape(*q.shape[:3], -1)


def _tiled(q, k, v, weigh):
    k, v = (jnp.tile(x, (1, 1, HEADS // x.shape[2], 1)) for x in (k, v))
    weights = weigh(jnp.einsum("bkhd,bqhd->khbq", k, q).transpose(2, 1, 3, 0))
    return jnp.einsum("bkhd,bhqk->bqhd", v, weights)


def _merged(q, k, v, weigh):
    def flat(x):
        x = jnp.repeat(x, HEADS // x.shape[2], 2).swapaxes(1, 2)
        return x.reshape(-1, *x.shape[2:])

    s = flat(q) @ flat(k).mT
    out = weigh(s.reshape(BATCH, HEADS, *s.shape[1:])).reshape(s.shape) @ flat(v)
    return out.reshape(BATCH, HEADS, TOKENS, -1).swapaxes(1, 2)


PRODUCTS = {f.__name__[1:]: f for f in (_einsums, _matmuls, _grouped, _tiled, _merged)}


def _layers(attend, q, *rest, wrap=lambda f: f):
    def layer(q, scale):
        return q + attend(q * scale, *rest)[..., :1], None

    return lax.scan(wrap(layer), q, jnp.array([0.5, 1.0]))[0]


def _mapped(attend, q, *rest):
    return jax.vmap(lambda q: attend(q, *rest))(jnp.stack([q, -q]))


def _nested(attend, q, *rest):
    return _layers(functools.partial(_layers, attend), q, *rest)


WRAPPINGS = {
    "bare": lambda attend, *xs: attend(*xs),
    "checkpoint": lambda attend, *xs: jax.checkpoint(attend)(*xs),
    "scan": _layers,
    "scan of checkpoints": functools.partial(_layers, wrap=jax.checkpoint),
    "nested scans": _nested,
    "vmap": _mapped,
}
CHOICES = {
    "product": PRODUCTS,
    "softmax": SOFTMAXES,
    "mask": MASKS,
    "hiding": HIDINGS,
    "wrapping": WRAPPINGS,
    "kv_heads": (4, 2, 1),
    "keys": (TOKENS, TOKENS, 192),
    "width": (DIM, DIM, 4),
    "cap": (None, None, 2.0),
    "bias": (None, None, (HEADS, 1, 1), (1, HEADS, TOKENS, 1), (BATCH, 1, TOKENS, 1)),
    "padding": (0, -1e12, -1e35, -np.inf),  # of the bias, on the first keys
    "wrt": ("qkvb", "qkvb", "qkvb", "q", "kv", "v", ""),
}


def drawn(seed, **fixed):
    rng = random.Random(seed)
    spelling = {name: rng.choice(list(options)) for name, options in CHOICES.items()} | fixed
    return spelling | {"keys": TOKENS} if "segments" in spelling["mask"] else spelling


def plain(**changes):
    return {name: next(iter(options)) for name, options in CHOICES.items()} | changes


def step_of(
    product, softmax, mask, hiding, wrapping, kv_heads, keys, width, cap, bias, padding, wrt
):
    """A function that gives the output and the gradients in `wrt`, and its arguments."""

    def attend(q, k, v, b, data):
        def weigh(s):
            s = s / DIM**0.5
            s = cap * jnp.tanh(s / cap) if cap else s
            s = s + b if bias else s
            s = HIDINGS[hiding](s, MASKS[mask](data, keys)) if MASKS[mask] else s
            return (SOFTMAXES | NEAR_MISSES)[softmax](s)

        return PRODUCTS[product](q, k, v, weigh)

    def loss(wanted, others, data):
        out = WRAPPINGS[wrapping](attend, *map((wanted | others).get, "qkvb"), data)
        return (out * floats(*out.shape)).sum(), out

    arrays = {
        "q": floats(BATCH, TOKENS, HEADS, DIM),
        "k": floats(BATCH, keys, kv_heads, DIM, seed=1),
        "v": floats(BATCH, keys, kv_heads, width, seed=2),
        "b": np.where(
            np.arange(keys) < 20, np.float32(padding), floats(*(bias or (1,))[:-1], keys)
        ),
    }
    data = {
        "ids": np.sort(ints(0, 4, BATCH, TOKENS)),
        "start": np.array([0, 40]),
        "noise": floats(BATCH, 1, TOKENS, 192),
    }
    wanted = {name: arrays.pop(name) for name in wrt}
    return jax.grad(loss, has_aux=True), wanted, arrays, data
