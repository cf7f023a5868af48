"""Generation with a K/V cache, as pure functions for one device.

A cache is a dict of arrays whose shapes never change, so a step can take it as donated:

    keys, values  [layers, batch, slots, kv heads, dim]
    mask          [batch, slots]   true where a slot holds a real token
    position      [batch]          the next token's position
    slot          []               where the next token goes, in every row
"""

import math

import jax
import jax.numpy as jnp
from jax import Array
from jax.typing import DTypeLike

from autopar import ops
from autopar.errors import AutoparError
from autopar.models.common import decoder
from autopar.models.common.batch import Batch
from autopar.models.common.config import Config
from autopar.models.common.model import hidden_states
from autopar.models.common.weights import Params

Cache = dict[str, Array]


def prefill(
    config: Config,
    params: Params,
    batch: Batch,
    max_new_tokens: int,
    *,
    dtype: DTypeLike | None = None,
) -> tuple[Array, Cache]:
    """The logits [batch, vocab] after each row's last real token, and the prompts' cache.

    The cache has room for `max_new_tokens` (static) calls of `decode_step`, which compute in
    `dtype` too. Prompts may differ in length, and be padded on either side.
    """
    if not isinstance(max_new_tokens, int) or max_new_tokens < 1:
        raise AutoparError(f"max_new_tokens must be a positive Python int, not {max_new_tokens}.")
    hidden, (keys, values) = hidden_states(config, params, batch, dtype=dtype, keep_keys=True)
    with jax.named_scope("text/cache"):
        real = jnp.asarray(batch["attention_mask"]) != 0
        last = jnp.where(real, jax.lax.broadcasted_iota(jnp.int32, real.shape, 1), 0).max(axis=1)
        hidden = jnp.take_along_axis(hidden, last[:, None, None], axis=1, mode="clip").squeeze(1)
        room = [(0, 0), (0, 0), (0, max_new_tokens), (0, 0), (0, 0)]
        cache = {
            "keys": jnp.pad(keys, room),
            "values": jnp.pad(values, room),
            "mask": jnp.pad(real, room[1:3]),
            "position": jnp.max(batch["position_ids"], axis=(1, 2)) + 1,
            "slot": jnp.int32(real.shape[1]),
        }
    return decoder.head(config.text, params["text"], hidden), cache


def decode_step(config: Config, params: Params, cache: Cache, tokens: Array) -> tuple[Array, Cache]:
    """Appends `tokens` [batch]; returns the next logits [batch, vocab] and the longer cache.

    A step past the cache's room returns NaN logits, as a compiled function cannot raise.
    """
    if jnp.shape(tokens) != cache["position"].shape:
        raise AutoparError(
            f"tokens has shape {jnp.shape(tokens)}, but the cache needs {cache['position'].shape}."
        )

    def attend(
        q: Array, k: Array, v: Array, past: tuple[Array, Array], window: int | None
    ) -> Array:
        mask = cache["mask"]
        if window:  # It counts real tokens, since padding may follow the prompt.
            mask &= jax.lax.cumsum(mask.astype(jnp.int32), 1, reverse=True) < window
        return _attend_to_cache(q, k, v, *past, mask)

    with jax.named_scope("text/cache"):
        ids = jnp.expand_dims(tokens, 1)
        positions = jnp.broadcast_to(
            cache["position"][:, None, None], (*ids.shape, config.text.coordinates)
        )
    x = decoder.embed(config, params["text"], ids, cache["keys"].dtype)
    # The loop only reads the cache. Writing all layers at once afterwards can be done in place.
    memory = (cache["keys"], cache["values"])
    x, (keys, values) = decoder.layers(
        config.text, params["text"], x, positions, attend, memory=memory, keep_keys=True
    )
    logits = decoder.head(config.text, params["text"], x)
    with jax.named_scope("text/cache"):
        slot, mask = cache["slot"], cache["mask"]
        return jnp.where(slot < mask.shape[1], logits.squeeze(1), jnp.nan), {
            "keys": jax.lax.dynamic_update_slice_in_dim(cache["keys"], keys, slot, axis=2),
            "values": jax.lax.dynamic_update_slice_in_dim(cache["values"], values, slot, axis=2),
            "mask": mask | (jax.lax.broadcasted_iota(jnp.int32, mask.shape, 1) == slot),
            "position": cache["position"] + 1,
            "slot": slot + 1,
        }


def sample(
    logits: Array, key: Array | None = None, *, top_k: int = 1, temperature: float = 1.0
) -> Array:
    """One token for each row of `logits`: the likeliest, or a draw from the `top_k` likeliest.

    Only the candidates leave `ops.topk`, so the vocabulary can stay split. `top_k` and
    `temperature` are static; a temperature of 0 takes the likeliest.
    """
    if top_k < 1 or not temperature >= 0:
        raise AutoparError(
            f"top_k ({top_k}) must be at least 1, and temperature ({temperature}) at least 0."
        )
    with jax.named_scope("text/sample"):
        if top_k == 1 or temperature == 0:
            return ops.topk(logits, 1)[1].squeeze(-1)
        if key is None:
            raise AutoparError(f"Sampling with top_k={top_k} needs a random key.")
        scores, candidates = ops.topk(logits, min(top_k, logits.shape[-1]))
        choice = jax.random.categorical(key, scores / temperature)
        return jnp.take_along_axis(candidates, choice[..., None], axis=-1, mode="clip").squeeze(-1)


def _attend_to_cache(
    q: Array, k: Array, v: Array, past_k: Array, past_v: Array, mask: Array
) -> Array:
    """One query a row, over the cache and its own key. k is K/V heads, g the queries of each."""
    rows, _, heads, dim = q.shape
    kv_heads, wide = k.shape[2], jnp.promote_types(q.dtype, jnp.float32)
    grouped = q.reshape(rows, kv_heads, heads // kv_heads, dim)

    def scores(keys: Array) -> Array:
        dots = jnp.einsum("bkgd,bskd->bkgs", grouped, keys, preferred_element_type=wide)
        return dots / math.sqrt(dim)

    def mix(weights: Array, values: Array) -> Array:
        weights = weights.astype(values.dtype)
        return jnp.einsum("bkgs,bskd->bkgd", weights, values, preferred_element_type=wide)

    past, own = jnp.where(mask[:, None, None], scores(past_k), -jnp.inf), scores(k)
    peak = jnp.maximum(past.max(axis=-1, keepdims=True), own)
    past, own = jnp.exp(past - peak), jnp.exp(own - peak)
    attended = (mix(past, past_v) + mix(own, v)) / (past.sum(axis=-1, keepdims=True) + own)
    return attended.astype(q.dtype).reshape(q.shape)
