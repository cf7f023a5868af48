"""A mixture of experts that drops no token: rows are sorted by expert, and multiplied in groups."""

import jax
import jax.numpy as jnp
from jax import Array, lax

from autopar.models.common.config import Experts
from autopar.models.common.layers import linear
from autopar.models.common.weights import Params

ROUTER = "layers/mlp/router | hidden experts | layers.{}.mlp.gate.weight | experts hidden"


def mixture(config: Experts, params: Params, x: Array) -> Array:
    tokens, count = x.reshape(-1, x.shape[-1]), config.num_experts_per_tok
    with jax.named_scope("router"):
        logits = linear("tm,me->te", tokens, params["router"])
        scores = jax.nn.softmax(logits.astype(jnp.promote_types(x.dtype, jnp.float32)))
        shares, chosen = lax.top_k(scores, count)
        if config.norm_topk_prob:
            shares = shares / shares.sum(-1, keepdims=True)
        order = jnp.argsort(chosen.ravel())
        sizes = jnp.bincount(chosen.ravel(), length=config.num_experts)

    def grouped(rows: Array, matrices: Array) -> Array:
        product: Array = lax.ragged_dot(rows, matrices.astype(x.dtype), sizes)
        return product

    with jax.named_scope("experts"):
        both = params.get("gate_up")
        gate, up = (params["gate"], params["up"]) if both is None else jnp.unstack(both, axis=2)
        rows = tokens[order // count]
        rows = grouped(jax.nn.silu(grouped(rows, gate)) * grouped(rows, up), params["down"])
        rows = rows[jnp.argsort(order)].reshape(len(tokens), count, -1)
        return (rows * shares[..., None].astype(x.dtype)).sum(1).reshape(x.shape)
