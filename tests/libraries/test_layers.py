"""A decoder around the attention layers of Flax and Equinox, as those libraries wrote them."""

import functools

import jax
import jax.numpy as jnp
import pytest

import autopar as ap
from tests.libraries.support import (
    HEADS,
    REAL,
    TOKENS,
    VOCABULARY,
    assert_as_accurate,
    assert_kernels,
    next_token_loss,
    pod_plan,
    random_weights,
    tiny_step,
)
from tests.support import import_nnx


def flax_mask(flax, real, padded):
    causal = flax.make_causal_mask(real)
    return flax.combine_masks(causal, flax.make_attention_mask(real, real)) if padded else causal


def linen(width, heads, padded):
    nn = pytest.importorskip("flax.linen", exc_type=ImportError)
    layer = nn.MultiHeadDotProductAttention(heads, use_bias=False)

    def attend(weights, x, real):
        return layer.apply(weights, x, mask=flax_mask(nn, real, padded))

    return lambda key: layer.init(key, jnp.zeros((1, 1, width))), attend


def nnx(width, heads, padded):
    nnx = import_nnx()

    def init(key):
        return nnx.MultiHeadAttention(heads, width, use_bias=False, rngs=nnx.Rngs(key))

    return init, lambda layer, x, real: layer(x, mask=flax_mask(nnx, real, padded), decode=False)


def equinox(width, heads, padded):
    eqx = pytest.importorskip("equinox")

    def init(key):
        return eqx.nn.MultiheadAttention(heads, width, key=key)

    _, rest = eqx.partition(
        eqx.filter_eval_shape(init, jax.random.key(0)), lambda x: hasattr(x, "shape")
    )

    def attend(weights, x, real):
        causal = jnp.tril(jnp.ones((len(x), len(x)), bool))
        return eqx.combine(weights, rest)(x, x, x, causal & real if padded else causal)

    return lambda key: eqx.filter(init(key), eqx.is_array), jax.vmap(attend, (None, 0, 0))


def decoder(library, padded, layers=2, width=64, heads=HEADS, hidden=128, vocabulary=VOCABULARY):
    """The shapes of its weights, and its loss."""
    init_attention, attend = library(width, heads, padded)
    draw, norm = jax.nn.initializers.lecun_normal(), jax.nn.standardize

    def init_layer(key):
        attention, up, down = jax.random.split(key, 3)
        return init_attention(attention), draw(up, (width, 2 * hidden)), draw(down, (hidden, width))

    def init():
        keys = jax.random.split(jax.random.key(0), 2 + layers)
        embed, head = draw(keys[0], (vocabulary, width)), draw(keys[1], (width, vocabulary))
        return embed, jax.vmap(init_layer)(keys[2:]), head

    def loss(weights, tokens, real, dtype="float32"):
        def layer(x, weights):
            attention, up, down = weights
            x += attend(attention, norm(x), real)
            return x + jax.nn.glu(norm(x) @ up) @ down, None

        embed, stack, head = jax.tree.map(lambda w: w.astype(dtype), weights)
        return next_token_loss(norm(jax.lax.scan(layer, embed[tokens], stack)[0]) @ head, tokens)

    return jax.eval_shape(init), loss


libraries = pytest.mark.parametrize("library", [linen, nnx, equinox])
pytestmark = pytest.mark.usefixtures("quick_compilation")


@pytest.mark.parametrize(
    "library", [linen, *(pytest.param(other, marks=pytest.mark.slow) for other in (nnx, equinox))]
)
def test_padded_rows_have_the_loss_and_gradients_of_one_device(library, mesh):
    shapes, loss = decoder(library, padded=True)
    weights = random_weights(shapes)
    step, plan = tiny_step(loss, weights, mesh)
    ap.testing.assert_same_result(step, weights, TOKENS, REAL)
    assert_kernels(plan)


@pytest.mark.slow
@libraries
def test_causal_bfloat16_is_as_accurate_as_on_one_device(library, mesh):
    shapes, exact = decoder(library, padded=False)
    weights, loss = random_weights(shapes), functools.partial(exact, dtype="bfloat16")
    step, plan = tiny_step(loss, weights, mesh)
    assert_as_accurate(step, loss, exact, weights)
    assert plan.kernels


@pytest.mark.slow
@libraries
def test_8b_fits_64_gpus_with_a_kernel(library):
    shapes, loss = decoder(library, True, 32, width=4096, heads=32, hidden=12288, vocabulary=128256)
    plan = pod_plan(functools.partial(loss, dtype="bfloat16"), shapes)
    assert_kernels(plan)
