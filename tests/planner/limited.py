"""Small programs of many kinds, for holding their memory limits against the compilers."""

import jax
import jax.numpy as jnp
from jax import lax

import autopar as ap


def array(*shape, dtype=jnp.float32):
    return jax.ShapeDtypeStruct(shape, dtype)


def mlp(weights, x):
    for up, down in weights:
        x = x + jax.nn.gelu(x @ up) @ down
    return jnp.mean(x**2)


def dropout(weights, x, key):
    for w, key in zip(weights, jax.random.split(key, len(weights)), strict=True):  # noqa: B020
        x = jnp.where(jax.random.bernoulli(key, 0.9, x.shape), jnp.tanh(x @ w) / 0.9, 0)
    return jnp.mean(x**2)


def cnn(kernels, x):
    for kernel in kernels:
        x = jax.nn.relu(
            lax.conv_general_dilated(
                x, kernel, (1, 1), "SAME", None, None, ("NHWC", "HWIO", "NHWC")
            )
        )
    return jnp.mean(x**2)


def experts(weights, x):
    router, up, down = weights
    gates = jax.nn.softmax(x @ router)
    hidden = jax.nn.relu(jnp.einsum("td,edf->etf", x, up))
    return jnp.mean(jnp.einsum("etd,te->td", jnp.einsum("etf,efd->etd", hidden, down), gates) ** 2)


def attention(weights, x):
    q, k, v = (jnp.einsum("bsd,dhk->bshk", x, w) for w in weights)
    return jnp.mean(jax.nn.dot_product_attention(q, k, v, is_causal=True) ** 2)


def spectral(filters, x):
    for response in filters:
        x = jnp.tanh(jnp.fft.irfft2(jnp.fft.rfft2(x) * response))
    return jnp.mean(x**2)


def head(table, x, labels):
    return -jnp.take_along_axis(jax.nn.log_softmax(x @ table), labels[:, None], -1).mean()


KEY = jax.eval_shape(jax.random.key, 0)
PROGRAMS = {
    "mlp": (mlp, [(array(1024, 4096), array(4096, 1024))] * 4, array(16384, 1024)),
    "dropout": (dropout, [array(1024, 1024)] * 6, array(65536, 1024), KEY),
    "cnn": (cnn, [array(3, 3, 128, 128)] * 6, array(64, 128, 128, 128)),
    "experts": (
        experts,
        (array(512, 8), array(8, 512, 2048), array(8, 2048, 512)),
        array(16384, 512),
    ),
    "attention": (attention, [array(1024, 8, 128)] * 3, array(16, 2048, 1024)),
    "spectral": (spectral, [array(512, 257)] * 4, array(256, 512, 512)),
    "head": (head, array(1024, 32768), array(16384, 1024), array(16384, dtype=jnp.int32)),
}


def limited(name, mesh):
    """A program's gradient under a limit that its quickest plan exceeds by a half."""
    loss, *args = PROGRAMS[name]
    limit = ap.parallelize(jax.grad(loss), mesh).plan(*args).peak_bytes * 2 // 3
    return ap.parallelize(jax.grad(loss), mesh, memory_limit=limit), args, limit
