"""One table of the model's weights, from which shapes, specs and checkpoint names all derive."""

import functools
import math
import re
from collections.abc import Callable, Iterator
from dataclasses import dataclass, replace
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from jax.sharding import PartitionSpec as P
from jax.typing import DTypeLike
from numpy.typing import NDArray

from autopar.errors import AutoparError
from autopar.models.common.config import Config
from autopar.models.common.family import family_of

Params = dict[str, Any]
MeshAxes = str | tuple[str, ...] | None

# path in params | its axes | name in a checkpoint | its axes there, if they differ.
# A name with {} is one tensor per layer; in params, these are stacked on a leading axis, whose
# size goes by the first word of the path. With a second {}, each expert has its own tensor too.
# A row that opens with "flag: " is there only if that field of `TextConfig` is true.
_TEXT = """
embed | vocab hidden | embed_tokens.weight
layers/norm1/scale | hidden | layers.{}.input_layernorm.weight
layers/attn/q | hidden heads dim | layers.{}.self_attn.q_proj.weight | (heads dim) hidden
qkv_bias: layers/attn/q_bias | heads dim | layers.{}.self_attn.q_proj.bias | (heads dim)
layers/attn/k | hidden kv dim | layers.{}.self_attn.k_proj.weight | (kv dim) hidden
qkv_bias: layers/attn/k_bias | kv dim | layers.{}.self_attn.k_proj.bias | (kv dim)
layers/attn/v | hidden kv dim | layers.{}.self_attn.v_proj.weight | (kv dim) hidden
qkv_bias: layers/attn/v_bias | kv dim | layers.{}.self_attn.v_proj.bias | (kv dim)
layers/attn/o | heads dim hidden | layers.{}.self_attn.o_proj.weight | hidden (heads dim)
o_bias: layers/attn/o_bias | hidden | layers.{}.self_attn.o_proj.bias
qk_norm: layers/attn/q_norm/scale | dim | layers.{}.self_attn.q_norm.weight
qk_norm: layers/attn/k_norm/scale | dim | layers.{}.self_attn.k_norm.weight
layers/norm2/scale | hidden | layers.{}.post_attention_layernorm.weight
{mlp}
norm/scale | hidden | norm.weight
"""
_MLP = """
layers/mlp/gate | hidden mlp | layers.{}.mlp.gate_proj.weight | mlp hidden
layers/mlp/up | hidden mlp | layers.{}.mlp.up_proj.weight | mlp hidden
layers/mlp/down | mlp hidden | layers.{}.mlp.down_proj.weight | hidden mlp
mlp_bias: layers/mlp/gate_bias | mlp | layers.{}.mlp.gate_proj.bias
mlp_bias: layers/mlp/up_bias | mlp | layers.{}.mlp.up_proj.bias
mlp_bias: layers/mlp/down_bias | hidden | layers.{}.mlp.down_proj.bias
"""
_HEAD = "head | vocab hidden | lm_head.weight"


@dataclass(frozen=True)
class Weight:
    """One leaf of params, and the checkpoint tensors that hold it."""

    path: tuple[str, ...]
    sizes: dict[str, int]  # the axes of one layer, in order
    layers: int | None
    names: tuple[str, ...]
    stored_axes: tuple[tuple[str, ...], ...]  # each stored dimension is a group of axes
    stored_shape: tuple[int, ...]

    @property
    def shape(self) -> tuple[int, ...]:
        return (*([] if self.layers is None else [self.layers]), *self.sizes.values())

    @property
    def stored_order(self) -> list[str]:
        return [axis for group in self.stored_axes for axis in group]

    @property
    def tensor_sizes(self) -> dict[str, int]:
        """The axes within one stored tensor, which are all but the experts if each has its own."""
        return {axis: size for axis, size in self.sizes.items() if axis in self.stored_order}

    def to_stored(self, layers: NDArray[Any]) -> Iterator[NDArray[Any]]:
        """The tensors of one layer or of several."""
        order = [list(self.tensor_sizes).index(axis) for axis in self.stored_order]
        for tensor in layers.reshape(-1, *self.tensor_sizes.values()):
            yield tensor.transpose(order).reshape(self.stored_shape)

    def as_stored_in(self, shape: tuple[int, ...]) -> "Weight":
        """Checkpoints hold a stack of experts' matrices either way round. As in transformers, the
        table's way is taken only if the shape rules out the other."""
        if len(self.stored_shape) != 3 or shape != _turned(self.stored_shape):
            return self
        return replace(self, stored_axes=_turned(self.stored_axes), stored_shape=shape)


def _turned(dims: tuple[Any, ...]) -> tuple[Any, ...]:
    return dims[0], dims[2], dims[1]


@dataclass(frozen=True)
class LazyLeaf:
    """A leaf of params that stays on disk, and is read a layer at a time."""

    shape: tuple[int, ...]
    dtype: np.dtype[Any]
    read: Callable[[int | None], NDArray[Any]]  # one layer of a stack, or with None the whole

    def __getitem__(self, layer: int) -> NDArray[Any]:
        return self.read(layer)

    def __array__(self, dtype: Any = None, copy: bool | None = None) -> NDArray[Any]:
        return np.asarray(self.read(None), dtype)


def weights(config: Config) -> list[Weight]:
    family, vision, text = family_of(config), config.vision, config.text
    text_sizes = {
        "layers": text.num_hidden_layers,
        "vocab": text.vocab_size,
        "hidden": text.hidden_size,
        "heads": text.num_attention_heads,
        "kv": text.num_key_value_heads,
        "dim": text.head_dim,
        "mlp": text.intermediate_size,
    }
    if experts := text.experts:
        text_sizes |= {
            "experts": experts.num_experts,
            "mlp": experts.moe_intermediate_size,
            "two": 2,
        }

    def parse(table: str, tower: str, prefix: str, sizes: dict[str, int]) -> Iterator[Weight]:
        for line in filter(None, table.splitlines()):
            flag, _, row = line.rpartition(": ")
            path, axes, name, *stored = row.split(" | ")
            layers = sizes[path.partition("/")[0]] if "{}" in name else None
            if layers == 0 or (flag and not getattr(text, flag)):
                continue
            words = re.findall(r"\(.*?\)|\w+", stored[0] if stored else axes)
            groups = tuple(tuple(word.strip("()").split()) for word in words)
            shape = tuple(math.prod(sizes[axis] for axis in group) for group in groups)
            if vision and "pixels" in axes:  # stored as the kernel of a 3-D convolution
                side = vision.patch_size
                shape = (shape[0], vision.in_channels, vision.temporal_patch_size, side, side)
            counts = layers or 1, sizes["experts"] if name.count("{}") > 1 else 1
            names = tuple(prefix + name.format(*numbers) for numbers in np.ndindex(counts))
            own_sizes = {axis: sizes[axis] for axis in axes.split()}
            weight = Weight((tower, *path.split("/")), own_sizes, layers, names, groups, shape)
            yield weight.as_stored_in(shape)

    table: list[Weight] = []
    if family.tower and vision:
        vision_sizes = vision.own_axes | {
            "blocks": vision.depth,
            "pixels": vision.patch_dim,
            "embed": vision.embed_dim,
            "three": 3,
            "heads": vision.num_heads,
            "dim": vision.head_dim,
            "group": vision.patches_per_token,
            "merged": vision.patches_per_token * vision.embed_dim,
            "hidden": text.hidden_size,
        }
        table += parse(family.tower.weights, "vision", family.tower.prefix, vision_sizes)
    decoder = _TEXT.replace("{mlp}", family.experts or _MLP)
    table += parse(decoder, "text", family.prefix, text_sizes)
    table += parse("" if config.tie_word_embeddings else _HEAD, "text", "", text_sizes)
    return table


def build_tree(config: Config, make_leaf: Callable[[Weight], Any]) -> Params:
    """A tree with the structure of params."""
    tree: Params = {}
    for weight in weights(config):
        *parents, name = weight.path
        node = tree
        for parent in parents:
            node = node.setdefault(parent, {})
        node[name] = make_leaf(weight)
    return tree


def leaves_by_path(tree: Params) -> dict[tuple[str, ...], Any]:
    return {
        tuple(jax.tree_util.keystr((key,), simple=True) for key in path): leaf
        for path, leaf in jax.tree.leaves_with_path(tree)
    }


def paired(config: Config, params: Params) -> list[tuple[Weight, Any]]:
    """Each weight with its leaf, once `params` is known to fit `config`."""
    table, leaves = weights(config), leaves_by_path(params)
    wanted = {weight.path: weight.shape for weight in table}
    for path in wanted | leaves:
        found = np.shape(leaves[path]) if path in leaves else None
        if found != wanted.get(path):
            raise AutoparError(
                f"params does not fit the config at {'/'.join(path)}: it has {_describe(found)}, "
                f"and the config calls for {_describe(wanted.get(path))}."
            )
    return [(weight, leaves[weight.path]) for weight in table]


def _describe(shape: tuple[int, ...] | None) -> str:
    return "nothing" if shape is None else f"shape {shape}"


@functools.partial(jax.jit, static_argnames=("config", "dtype"))
def init(config: Config, key: jax.Array, dtype: DTypeLike = jnp.float32) -> Params:
    """Random params, drawn as transformers draws them. Works under `jit` and `eval_shape`."""
    numbers = {weight.path: number for number, weight in enumerate(weights(config))}

    def normal(key: jax.Array, shape: tuple[int, ...]) -> jax.Array:
        return (0.02 * jax.random.normal(key, shape, jnp.float32)).astype(dtype)

    def draw(weight: Weight) -> jax.Array:
        with jax.named_scope(f"{weight.path[0]}/init"):
            if len(weight.stored_shape) == 1:
                return jnp.full(weight.shape, weight.path[-1] == "scale", dtype)
            own_key = jax.random.fold_in(key, numbers[weight.path])
            if weight.layers is None:
                return normal(own_key, weight.shape)
            # XLA's CPU compiler takes many seconds over a draw with short last dimensions.
            *leading, before, last = weight.sizes.values()
            merge = list(weight.sizes)[-1] == "dim"
            shape = (*leading, before * last) if merge else (*leading, before, last)
            keys = jax.random.split(own_key, weight.layers)
            return jnp.reshape(jax.lax.map(lambda key: normal(key, shape), keys), weight.shape)

    return build_tree(config, draw)


def param_specs(config: Config, tensor: MeshAxes = "model", fsdp: MeshAxes = None) -> Params:
    """The usual hand recipe (Megatron's), as a `PartitionSpec` for every leaf of params.

    Heads, MLP widths and the vocabulary are split over `tensor`, and the hidden width of every
    matrix over `fsdp`. Either may be None. Layers are never split. A model with fewer than 4 K/V
    heads keeps them whole over `tensor`, so that its axis may be larger than their number.
    """
    used = [
        a for axes in (tensor, fsdp) for a in (axes if isinstance(axes, tuple) else [axes]) if a
    ]
    if len(set(used)) < len(used):
        raise AutoparError(f"tensor={tensor!r} and fsdp={fsdp!r} must name different mesh axes.")
    split: dict[str, MeshAxes] = dict.fromkeys(("heads", "mlp", "merged", "vocab"), tensor)
    if config.text.num_key_value_heads >= 4:
        split["kv"] = tensor

    def spec(weight: Weight) -> P:
        is_matrix = len(weight.stored_shape) > 1
        own = split | dict.fromkeys(("embed", "hidden"), fsdp if is_matrix else None)
        return P(*([] if weight.layers is None else [None]), *map(own.get, weight.sizes))

    return build_tree(config, spec)


def to_hf(config: Config, params: Params) -> dict[str, NDArray[Any]]:
    """Params, or their gradients, as NumPy arrays under the published checkpoints' names."""
    tensors: dict[str, NDArray[Any]] = {}
    for weight, leaf in paired(config, params):
        tensors.update(zip(weight.names, weight.to_stored(np.asarray(leaf)), strict=True))
    return tensors
