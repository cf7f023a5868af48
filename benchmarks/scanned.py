"""The decoder as it is trained on a pod: scanned layers, and bfloat16 over float32 weights."""

from __future__ import annotations

from collections.abc import Callable
from typing import Any

import jax
import jax.numpy as jnp
from jax import Array, lax
from jax.ad_checkpoint import checkpoint_name

import autopar as ap
from autopar.selftest.decoder import Constrain, Decoder, with_adam


class Scanned(Decoder):
    """The layers' weights are stacked."""

    def weights(self, make: Callable[[str], Any]) -> Any:
        named = super().weights(str)
        stacked = jax.tree.map(lambda dims: f"layers {dims}", named["layers"][0])
        return jax.tree.map(make, named | {"layers": stacked})


def is_attention(primitive: Any, *_: Any, **__: Any) -> bool:
    return bool(primitive.name == "flash_attention")


def train_step(
    constrain: Constrain = lambda x, dims: x,
    attend: Callable[..., Array] = lambda *qkv: ap.ops.flash_attention(*qkv, causal=True),
    keep: tuple[str, ...] | None = None,
) -> Callable[..., Any]:
    """With `keep`, a layer is a jax.checkpoint that saves the products with the weights named,
    and autopar's attention op if "attention" is."""

    def product(x: Array, w: Any, name: str, dims: str) -> Array:
        y = jnp.tensordot(x, w[name].astype(x.dtype), x.ndim - 2)
        return constrain(y, dims) if keep is None else checkpoint_name(constrain(y, dims), name)

    def normalised(x: Array, scale: Array) -> Array:
        wide = x.astype(jnp.float32)
        wide *= lax.rsqrt(jnp.mean(wide * wide, -1, keepdims=True) + 1e-6)
        return constrain((wide * scale).astype(x.dtype), "batch _ _")

    def attention(w: Any, x: Array) -> Array:
        q = product(x, w, "q", "batch _ heads _")
        k, v = (product(x, w, name, "batch _ kv_heads _") for name in "kv")
        return product(attend(q, k, v), w, "out", "batch seq _")

    def mlp(w: Any, x: Array) -> Array:
        gated = jax.nn.silu(product(x, w, "gate", "batch _ mlp"))
        return product(gated * product(x, w, "up", "batch _ mlp"), w, "down", "batch seq _")

    def layer(x: Array, w: Any) -> tuple[Array, None]:
        for branch, norm in ((attention, "attn_norm"), (mlp, "mlp_norm")):
            x = constrain(x + branch(w, normalised(x, w[norm])), "batch seq _")
        return x, None

    if keep is not None:
        policies = jax.checkpoint_policies
        policy = policies.save_only_these_names(*keep)
        if "attention" in keep:
            policy = policies.save_from_both_policies(policy, is_attention)
        layer = jax.checkpoint(layer, policy=policy, prevent_cse=False)

    def loss(weights: Any, ids: Array, targets: Array) -> Array:
        x = constrain(weights["table"].astype(jnp.bfloat16)[ids], "batch seq _")
        x = constrain(lax.scan(layer, x, weights["layers"])[0], "batch _ _")
        logits = product(x, weights, "head", "batch _ vocab").astype(jnp.float32)
        # Not by indexing, whose gradient is a scatter as large as the logits.
        right = jnp.sum(logits * jax.nn.one_hot(targets, logits.shape[-1]), -1)
        return jnp.mean(jax.nn.logsumexp(logits, -1) - right)

    return with_adam(lambda weights, batch: loss(weights, *batch))
