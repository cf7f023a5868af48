"""The two towers joined: logits and loss."""

from typing import Any

import jax
import jax.numpy as jnp
from jax import Array
from jax.typing import DTypeLike

from autopar import ops
from autopar.models.qwen2_vl import text, vision
from autopar.models.qwen2_vl.batch import Batch
from autopar.models.qwen2_vl.config import Config
from autopar.models.qwen2_vl.examples import IGNORED
from autopar.models.qwen2_vl.weights import Params, paired


def forward(
    config: Config,
    params: Params,
    batch: Batch,
    *,
    remat: bool = False,
    dtype: DTypeLike | None = None,
) -> Array:
    """Logits [batch, seq, vocab] in float32. They mean nothing on padding, but are finite there.

    Args:
        config: The model's sizes.
        params: From `init` or `load`.
        batch: From `make_batch`.
        remat: Keep only each layer's input for the backward pass, and compute the rest again.
        dtype: The type of activations and matmuls; by default that of the weights. Norms,
            rotations, softmax and the loss are in float32 regardless.
    """
    hidden, _ = hidden_states(config, params, batch, remat=remat, dtype=dtype)
    return text.head(config.text, params["text"], hidden)


def loss(
    config: Config,
    params: Params,
    batch: Batch,
    *,
    remat: bool = False,
    dtype: DTypeLike | None = None,
) -> Array:
    """Next-token cross-entropy, averaged over all the batch's labels; 0 if it has none."""
    logits = forward(config, params, batch, remat=remat, dtype=dtype)
    with jax.named_scope("text/loss"):
        targets = jnp.asarray(batch["targets"])
        # A masked sum rather than a gather: it is as cheap when the vocabulary is split.
        is_target = jax.lax.broadcasted_iota(targets.dtype, logits.shape, 2) == targets[..., None]
        surprise = jax.nn.logsumexp(logits, axis=-1) - jnp.where(is_target, logits, 0).sum(-1)
        counted = targets != IGNORED
        return jnp.where(counted, surprise, 0).sum() / jnp.maximum(counted.sum(), 1)


def hidden_states(
    config: Config,
    params: Params,
    batch: Batch,
    *,
    dtype: DTypeLike | None,
    remat: bool = False,
    keep_keys: bool = False,
) -> tuple[Array, Any]:
    """Everything up to the head; returns what `text.decoder` does."""
    paired(config, params)
    if dtype is None:
        dtype = params["text"]["embed"].dtype

    def attend(q: Array, k: Array, v: Array, _: None) -> Array:
        # Padding is a segment of its own, wherever it lies, so no real token sees it.
        return ops.flash_attention(q, k, v, segment_ids=batch["attention_mask"], causal=True)

    vision_tokens = vision.encode_patches(config.vision, params["vision"], batch, dtype, remat)
    x = text.embed(params["text"], batch["input_ids"], dtype)
    x = text.place_vision_tokens(x, vision_tokens, batch["vision_index"])
    positions = batch["position_ids"]
    return text.decoder(
        config.text, params["text"], x, positions, attend, keep_keys=keep_keys, remat=remat
    )
