"""One step of decoding, in which each layer writes a row of its cache and then reads it all."""

import jax
import jax.numpy as jnp
from jax import lax

LAYERS, LAYER = 8, (64, 4096, 128)
STACK = jax.ShapeDtypeStruct((LAYERS, *LAYER), jnp.float32)
LIST = [jax.ShapeDtypeStruct(LAYER, jnp.float32)] * LAYERS
ROW, POSITION = jax.ShapeDtypeStruct((64, 128), jnp.float32), jax.ShapeDtypeStruct((), jnp.int32)


def _attend(x, rows):
    return jnp.einsum("bt,btk->bk", jnp.tanh(jnp.einsum("bk,btk->bt", x, rows)), rows)


def with_a_list(caches, x, position):
    written = []
    for cache in caches:
        written.append(lax.dynamic_update_slice(cache, x[:, None], (0, position, 0)))
        x = _attend(x, written[-1])
    return written, x


def with_a_stack(cache, x, position):
    for layer in range(LAYERS):
        cache = lax.dynamic_update_slice(cache, x[None, :, None], (layer, 0, position, 0))
        x = _attend(x, cache[layer])
    return cache, x


def in_a_loop(cache, x, position):
    return lax.fori_loop(0, 4, lambda i, state: with_a_stack(*state, position + i), (cache, x))


def keeping_each_state(cache, x, position):
    first, x = with_a_stack(cache, x, position)
    return with_a_stack(first, x, position + 1), first


STEPS = {
    "list": (with_a_list, LIST),
    "stack": (with_a_stack, STACK),
    "loop": (in_a_loop, STACK),
    "kept": (keeping_each_state, STACK),
}
