"""Small models with repeated layers, and a check of their pipelines against one device."""

import jax
import jax.numpy as jnp
from jax import lax

import autopar as ap
from autopar.testing.compare import difference
from tests.models.fixtures import quick_jit
from tests.support import floats

WIDTH, ROWS, TOKENS = 8, 8, 4


def block(x, w):
    """Mixes the tokens of a row, so that only the batch can be cut."""
    h = x * lax.rsqrt((x * x).mean(-1, keepdims=True) + 1e-6) * w["gain"]
    h = jax.nn.softmax(jnp.einsum("bsd,btd->bst", h, h)) @ h
    return x + jnp.tanh(h @ w["up"]) @ w["down"]


def weights(layers, stacked=True):
    shapes = {"gain": (WIDTH,), "up": (WIDTH, 2 * WIDTH), "down": (2 * WIDTH, WIDTH)}
    stacks = {name: floats(layers, *shape) / 3 for name, shape in shapes.items()}
    apart = [{name: stack[at] for name, stack in stacks.items()} for at in range(layers)]
    embed, head = floats(2, WIDTH, WIDTH) / 3
    return {"embed": embed, "layers": stacks if stacked else apart, "head": head}


def through(layer, x, layers):
    if not isinstance(layers, list):
        return lax.scan(lambda x, w: (layer(x, w), None), x, layers)[0]
    for w in layers:
        x = layer(x, w)
    return x


def gradient_of(layer=block, differentiate=jax.value_and_grad):
    def loss(params, x):
        x = through(layer, x @ params["embed"], params["layers"])
        return ((x @ params["head"]) ** 2).mean()

    return differentiate(loss)


def batch(rows=ROWS):
    return floats(rows, TOKENS, WIDTH)


def checked(fn, args, mesh, pipeline, **options):
    """The plan, once its results have been found equal to one device's."""
    step = ap.parallelize(fn, mesh, pipeline=pipeline, **options)
    got, want = (jax.tree.leaves(f(*args)) for f in (step, quick_jit(fn)))
    for ours, theirs in zip(got, want, strict=True):
        assert not difference(ours, theirs)
    return step.plan(*args)
