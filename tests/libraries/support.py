"""The checks that every library's model gets. A model is `loss(weights, tokens, real)`."""

import jax
import numpy as np
import optax
from jax.sharding import AbstractMesh
from jax.sharding import PartitionSpec as P

import autopar as ap
from autopar.explain.attention import NO_QUICKER
from tests.support import HAS_TRITON, floats, ints

VOCABULARY, HEADS = 64, 4
# One row is whole and two end in padding. One starts with it, so that some queries see no key.
_POSITIONS = np.arange(128)
REAL = np.stack([_POSITIONS >= 0, _POSITIONS < 87, _POSITIONS >= 23, _POSITIONS < 5])
TOKENS = ints(0, VOCABULARY, *REAL.shape)


def random_weights(shapes):
    """Quicker than compiling the library's initializers. A vector is the gain of a norm."""
    leaves, tree = jax.tree.flatten(shapes)
    return tree.unflatten(
        floats(*x.shape, seed=i) / 8 + (x.ndim == 1) for i, x in enumerate(leaves)
    )


def next_token_loss(logits, tokens):
    """Padding counts too, since what a model gives there must not change either."""
    logits = logits[:, :-1].astype("float32")
    return optax.softmax_cross_entropy_with_integer_labels(logits, tokens[:, 1:]).mean()


def tiny_step(loss, weights, mesh):
    """Loss and gradients on fake devices, by a plan for H100s, and that plan."""

    def split(weight):  # by heads if it has them: left alone, so small a model is replicated
        dim = weight.shape.index(HEADS) if HEADS in weight.shape else weight.ndim - 1
        return P(*[None] * dim, "model")

    specs = jax.tree.map(split, weights), P("data"), P("data")
    step = ap.parallelize(jax.value_and_grad(loss), mesh, in_specs=specs, hardware="h100")
    return step, step.plan(weights, TOKENS, REAL)


def assert_kernels(plan, layers=1):
    """Forward and backward, for padded rows. Without Triton, such attention is only found."""
    if HAS_TRITON or plan.kernels:
        assert len(plan.kernels) == 2 * layers
    else:
        assert any(NO_QUICKER in finding.text for finding in plan.findings)


def assert_as_accurate(step, loss, exact_loss, weights):
    """In bfloat16, no gradient is over twice as far from float32's as it is on one device."""
    others = (jax.jit(jax.value_and_grad(fn)) for fn in (loss, exact_loss))
    ours, theirs, exact = jax.device_get([fn(weights, TOKENS, REAL) for fn in (step, *others)])
    np.testing.assert_allclose(ours[0], exact[0], rtol=2**-8)
    for got, plain, want in zip(
        *(jax.tree.leaves(x[1]) for x in (ours, theirs, exact)), strict=True
    ):
        assert np.linalg.norm(got - want) <= 2 * np.linalg.norm(plain - want)


def pod_plan(loss, shapes):
    """A step of AdamW for 64 x 8,192 tokens on 64 H100s. It must fit, and have no fallbacks."""
    adamw = optax.adamw(1e-4)

    def step(state, tokens, real):
        weights, moments = state
        value, grads = jax.value_and_grad(loss)(weights, tokens, real)
        updates, moments = adamw.update(grads, moments, weights)
        return (optax.apply_updates(weights, updates), moments), value

    mesh = AbstractMesh((8, 8), ("data", "model"))
    batch = (jax.ShapeDtypeStruct((64, 8192), dtype) for dtype in ("int32", "bool"))
    state = shapes, jax.eval_shape(adamw.init, shapes)
    plan = ap.parallelize(step, mesh, hardware="h100", donate_argnums=0).plan(state, *batch)
    ap.testing.assert_no_fallbacks(plan)
    assert plan.peak_bytes <= plan.summary()["memory_limit"]
    return plan
