"""The decoder. Training and cached decoding share it, and differ in how queries meet keys.

In the einsums: b batch, s sequence, m hidden width, h heads, d head dimension, f MLP width,
v vocabulary, r an adapter's rank.
"""

import functools
from collections.abc import Callable, Sequence
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array
from jax.typing import DTypeLike

from autopar.models.common.config import NO_TOKEN, Config, TextConfig
from autopar.models.common.experts import mixture
from autopar.models.common.layers import projection, rms_norm, rotary, rotate, scan_layers
from autopar.models.common.rope import frequencies
from autopar.models.common.weights import Params

# (q, k, v, this layer's slice of `memory`, its window) -> the attended values
Attend = Callable[[Array, Array, Array, Any, int | None], Array]


def embed(config: Config, params: Params, ids: Array, dtype: DTypeLike) -> Array:
    with jax.named_scope("text/embed"):
        x = jnp.take(params["embed"], ids, axis=0, mode="clip").astype(dtype)
        if config.pad_token_id == NO_TOKEN:
            return x
        # As in transformers, looking the padding token up does not train its row.
        return jnp.where(ids[..., None] == config.pad_token_id, jax.lax.stop_gradient(x), x)


def place_vision_tokens(x: Array | float, vision_tokens: Array, index: Array) -> Array:
    """Puts token `index` of a row's own vision tokens wherever `index` is not -1."""
    with jax.named_scope("text/place"):
        index = jnp.expand_dims(index, -1)
        placed = jnp.take_along_axis(vision_tokens, jnp.maximum(index, 0), axis=1, mode="clip")
        return jnp.where(index >= 0, placed, x)


def layers(
    config: TextConfig,
    params: Params,
    x: Array,
    positions: Array,
    attend: Attend,
    *,
    adapter: Params | None = None,
    additions: Sequence[Array] = (),
    memory: Any = None,
    keep_keys: bool = False,
    remat: bool = False,
) -> tuple[Array, Any]:
    """The last layer's output and, with `keep_keys`, every layer's keys and values.

    The first of `additions` is added to the first layer's output, and so on.
    """

    def attention(is_full: Array | None, q: Array, k: Array, v: Array, past: Any) -> Array:
        def within(window: int | None) -> Callable[[], Array]:
            return lambda: attend(q, k, v, past, window)

        own = within(config.sliding_window)
        return own() if is_full is None else jax.lax.cond(is_full, within(None), own)

    def block(x: Array, sliced: tuple[Params, Params, Any, list[Array], Any]) -> tuple[Array, Any]:
        layer, low_rank, own_memory, is_own, is_full = sliced
        with jax.named_scope("block"):
            normed = rms_norm(layer["norm1"], x, config.rms_norm_eps)
            with jax.named_scope("attn"):
                project = functools.partial(projection, layer["attn"], low_rank.get("attn", {}))
                q, k, v = (project(name, "bsm,mhd->bshd", normed) for name in "qkv")
                if config.qk_norm:
                    q = rms_norm(layer["attn"]["q_norm"], q, config.rms_norm_eps)
                    k = rms_norm(layer["attn"]["k_norm"], k, config.rms_norm_eps)
                q, k = rotate(q, cos, sin), rotate(k, cos, sin)
                x = x + project("o", "bshd,hdm->bsm", attention(is_full, q, k, v, own_memory))
            normed = rms_norm(layer["norm2"], x, config.rms_norm_eps)
            x = x + _mlp(config, layer["mlp"], low_rank.get("mlp", {}), normed)
            for wanted, addition in zip(is_own, additions, strict=True):
                x = x + jnp.where(wanted, addition, 0)
            return x, (k, v) if keep_keys else None

    with jax.named_scope("text"):
        cos, sin = _rotary(config, positions)
        owners = list(np.eye(len(additions), config.num_hidden_layers, dtype=bool))
        full = config.full_attention_layers
        are_full = np.isin(np.arange(config.num_hidden_layers), full) if full else None
        stacked = params["layers"], adapter or {}, memory, owners, are_full
        return scan_layers(block, x, stacked, remat)


def head(config: TextConfig, params: Params, x: Array) -> Array:
    """Logits, in at least float32."""
    with jax.named_scope("text/head"):
        x = rms_norm(params["norm"], x, config.rms_norm_eps)
        table = params["head" if "head" in params else "embed"].astype(x.dtype)
        wide = jnp.promote_types(x.dtype, jnp.float32)
        return jnp.einsum("...m,vm->...v", x, table, preferred_element_type=wide)


def _rotary(config: TextConfig, positions: Array) -> tuple[Array, Array]:
    sections, pairs = np.array(config.mrope_section or [config.head_dim // 2]), config.head_dim // 2
    if config.mrope_interleaved:  # the coordinates take turns, and time gets what is left over
        turn, coordinate = np.divmod(np.arange(pairs), 3)
        coordinate = np.where(turn < sections[coordinate], coordinate, 0)
    else:
        coordinate = np.repeat(np.arange(len(sections)), sections)
    speeds = frequencies(config.head_dim, config.rope_theta, config.rope_scaling)
    cos, sin = rotary(positions, np.eye(len(sections))[:, coordinate] * speeds)
    if config.rope_scaling is None:
        return cos, sin
    with jax.named_scope("rotary"):
        return cos * config.rope_scaling.amplitude, sin * config.rope_scaling.amplitude


def _mlp(config: TextConfig, params: Params, low_rank: Params, x: Array) -> Array:
    with jax.named_scope("mlp"):
        if config.experts:
            return mixture(config.experts, params, x)
        project = functools.partial(projection, params, low_rank)
        gate, up = (project(name, "bsm,mf->bsf", x) for name in ("gate", "up"))
        return project("down", "bsf,fm->bsm", jax.nn.silu(gate) * up)
