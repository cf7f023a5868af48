"""Reinforcement learning: samples with a K/V cache, and trains the same weights on the samples.

JAX_NUM_CPU_DEVICES=8 python examples/rollouts_and_training.py
"""

from typing import NamedTuple

import jax
import jax.numpy as jnp
import optax
from jax import lax

import autopar as ap

optimizer = optax.adam(1e-2)


class Sizes(NamedTuple):
    layers: int = 2
    heads: int = 4
    head: int = 8
    vocab: int = 16
    rollouts: int = 64
    tokens: int = 8


def init(sizes):
    heads, width = (sizes.heads, sizes.head), sizes.heads * sizes.head
    layer = dict.fromkeys("qkvo", (width, *heads)) | dict.fromkeys("ud", (width, 4 * width))
    keys = iter(jax.random.split(jax.random.key(0), 2 + sizes.layers * len(layer)))

    def draw(*shape):
        return jax.random.normal(next(keys), shape) / (2 * width**0.5)

    params = {name: draw(sizes.vocab, width) for name in ("embed", "unembed")}
    params["layers"] = [
        {k: draw(*shape) for k, shape in layer.items()} for _ in range(sizes.layers)
    ]
    return params, optimizer.init(params)


def forward(params, tokens, cache=None, at=0):
    """The logits of the tokens that follow, and the cache with these tokens' keys and values."""
    x, written = params["embed"][tokens], []
    for number, w in enumerate(params["layers"]):
        q, *kv = (jnp.einsum("btd,dhk->bthk", x, w[name]) for name in "qkv")
        if cache:
            pairs = zip(cache[number], kv, strict=True)
            kv = [lax.dynamic_update_slice_in_dim(old, new, at, 1) for old, new in pairs]
        sees = jnp.arange(kv[0].shape[1]) <= at + jnp.arange(q.shape[1])[:, None]
        x += jnp.einsum("bthk,dhk->btd", jax.nn.dot_product_attention(q, *kv, mask=sees), w["o"])
        x += jax.nn.relu(x @ w["u"]) @ w["d"].T
        written.append(kv)
    return (x @ params["unembed"].T).astype(jnp.float32), written


def rollout(policy, key, sizes):
    def one_token(state, at):
        logits, cache = forward(policy, *state, at)
        token = jax.random.categorical(jax.random.fold_in(key, at), logits)
        return (token, cache), token[:, 0]

    empty = jnp.zeros((sizes.rollouts, sizes.tokens, sizes.heads, sizes.head), jnp.bfloat16)
    start = jnp.zeros((sizes.rollouts, 1), jnp.int32), [[empty, empty]] * sizes.layers
    return lax.scan(one_token, start, jnp.arange(sizes.tokens))[1].T


def narrowed(params):
    return jax.tree.map(lambda w: w.astype(jnp.bfloat16), params)


def train(state, tokens, rewards):
    def loss(params):
        logits, _ = forward(narrowed(params), jnp.pad(tokens[:, :-1], ((0, 0), (1, 0))))
        surprise = optax.softmax_cross_entropy_with_integer_labels(logits, tokens)
        return (surprise.mean(1) * (rewards - rewards.mean())).mean()

    updates, moments = optimizer.update(jax.grad(loss)(state[0]), state[1])
    return optax.apply_updates(state[0], updates), moments


def build(mesh, sizes, **options):
    """Each function and its plan. Nothing is pinned, so training and sampling each get the layout
    that suits them, and `publish` moves the weights from the one to the other."""
    state = jax.eval_shape(lambda: init(sizes))
    policy, key = jax.eval_shape(narrowed, state[0]), jax.random.key(0)
    tokens = jax.ShapeDtypeStruct((sizes.rollouts, sizes.tokens), "int32")
    rewards = jax.ShapeDtypeStruct((sizes.rollouts,), "float32")

    sample = ap.parallelize(rollout, mesh, static_argnums=2, **options)
    learn = ap.parallelize(train, mesh, donate_argnums=0, **options)
    sampling, learning = sample.plan(policy, key, sizes), learn.plan(state, tokens, rewards)
    ends = {"in_specs": (learning.in_shardings[0][0],), "out_specs": sampling.in_shardings[0]}
    publish = ap.parallelize(narrowed, mesh, **ends, **options)
    return (sample, learn, publish), (sampling, learning, publish.plan(state[0]))


def main():
    mesh = jax.make_mesh((jax.device_count(),), ("devices",), (jax.sharding.AxisType.Auto,))
    (sample, learn, publish), plans = build(mesh, sizes := Sizes())
    for name, plan in zip(("sampling", "training", "publishing"), plans, strict=True):
        print(f"{name}: {plan!r}")
    state = jax.jit(lambda: init(sizes), out_shardings=plans[1].in_shardings[0])()
    for step in range(20):
        tokens = sample(publish(state[0]), jax.random.key(step), sizes)
        rewards = (jax.device_get(tokens) == 7).mean(1, dtype="float32")  # any Python will do
        state = learn(state, jax.device_put(tokens, plans[1].in_shardings[1]), rewards)
        print(f"step {step} reward {rewards.mean():.3f}")


if __name__ == "__main__":
    main()
