"""The vision tower, if there is one, and the decoder joined: logits and loss."""

from typing import Any

import jax
import jax.numpy as jnp
from jax import Array
from jax.typing import DTypeLike

from autopar import ops
from autopar.models.common import decoder, lora
from autopar.models.common.batch import Batch
from autopar.models.common.config import Config
from autopar.models.common.examples import IGNORED
from autopar.models.common.family import family_of
from autopar.models.common.weights import Params, paired


def forward(
    config: Config,
    params: Params,
    batch: Batch,
    *,
    remat: bool = False,
    dtype: DTypeLike | None = None,
    adapter: Params | None = None,
    segment_lengths: tuple[int, int] | None = None,
    max_examples: int | None = None,
) -> Array:
    """Logits [batch, seq, vocab] in float32. They mean nothing on padding, but are finite there.

    Args:
        config: The model's sizes.
        params: From `init` or `load`.
        batch: From `make_batch`.
        remat: Keep only each layer's input for the backward pass, and compute the rest again.
        dtype: The type of activations and matmuls; by default that of the weights. Norms,
            rotations, softmax and the loss are in float32 regardless.
        adapter: LoRA's low-rank matrices, from `init_adapter`.
        segment_lengths: How long a token's example is on average, and a patch's picture. It changes
            no value: without it, forecasts count attention over whole rows.
        max_examples: The most examples that a row holds. With it, cuDNN needs no loop around it,
            and gives NaN for a row that holds more.
    """
    hidden, _ = hidden_states(
        config,
        params,
        batch,
        remat=remat,
        dtype=dtype,
        adapter=adapter,
        segment_lengths=segment_lengths,
        max_examples=max_examples,
    )
    return decoder.head(config.text, params["text"], hidden)


def loss(
    config: Config,
    params: Params,
    batch: Batch,
    *,
    remat: bool = False,
    dtype: DTypeLike | None = None,
    adapter: Params | None = None,
    segment_lengths: tuple[int, int] | None = None,
    max_examples: int | None = None,
) -> Array:
    """Next-token cross-entropy, averaged over all the batch's labels; 0 if it has none."""
    logits = forward(
        config,
        params,
        batch,
        remat=remat,
        dtype=dtype,
        adapter=adapter,
        segment_lengths=segment_lengths,
        max_examples=max_examples,
    )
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
    adapter: Params | None = None,
    segment_lengths: tuple[int, int] | None = None,
    max_examples: int | None = None,
    keep_keys: bool = False,
) -> tuple[Array, Any]:
    """Everything up to the head; returns what `decoder.layers` does."""
    paired(config, params)
    if dtype is None:
        dtype = params["text"]["embed"].dtype
    tokens, patches = segment_lengths or (None, None)

    def attend(q: Array, k: Array, v: Array, _: None, window: int | None) -> Array:
        # Each packed example is a segment. So is padding, wherever it lies, so none sees it.
        ids, most = batch["attention_mask"], max_examples and max_examples + 1
        return ops.flash_attention(
            q,
            k,
            v,
            segment_ids=ids,
            window=(window and window - 1, 0),
            segment_length=tokens,
            max_segments=most,
        )

    adapter = dict(adapter or {})
    vision_tokens: list[Array] = []
    if tower := family_of(config).tower:
        with jax.named_scope("vision"):
            adapted = lora.attached(params["vision"], adapter.pop("vision", {}))
            vision_tokens = tower.encode(config.vision, adapted, batch, dtype, remat, patches)
    x = decoder.embed(config, params["text"], batch["input_ids"], dtype)
    if vision_tokens:
        x = decoder.place_vision_tokens(x, vision_tokens[0], batch["vision_index"])
    additions = [
        decoder.place_vision_tokens(0, more, batch["vision_index"]) for more in vision_tokens[1:]
    ]
    positions = batch["position_ids"]
    return decoder.layers(
        config.text,
        params["text"],
        x,
        positions,
        attend,
        adapter=adapter,
        additions=additions,
        keep_keys=keep_keys,
        remat=remat,
    )
