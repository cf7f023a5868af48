"""LoRA: a low-rank update of each of the decoder's matrices, trained in their place.

An adapter is a tree like `params["text"]["layers"]`, with `{"a": ..., "b": ...}` for each matrix:
`a` is [layers, *inputs, rank], `b` is [layers, rank, *outputs], and the update is their product.
"""

import functools
import math
import re
from pathlib import Path
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from numpy.typing import NDArray

from autopar.extras import optional_import
from autopar.files import write_json, write_whole
from autopar.models.common.config import Config
from autopar.models.common.family import family_of
from autopar.models.common.weights import (
    LazyLeaf,
    Params,
    Weight,
    build_tree,
    leaves_by_path,
    weights,
)

_LAYERS = ("text", "layers")


def init_adapter(config: Config, key: jax.Array, rank: int) -> Params:
    """Drawn as PEFT draws it. `b` is zero, so the model starts as it was."""
    adapter: Params = {}
    for number, weight in enumerate(_adapted(config)):
        (layers, *sizes), split = weight.shape, len(weight.stored_axes[1])
        inputs, outputs, (part, name) = sizes[:split], sizes[split:], weight.path[2:]
        own_key, bound = jax.random.fold_in(key, number), math.prod(inputs) ** -0.5
        a = jax.random.uniform(own_key, (layers, *inputs, rank), jnp.float32, -bound, bound)
        b = jnp.zeros((layers, rank, *outputs), jnp.float32)
        adapter.setdefault(part, {})[name] = {"a": a, "b": b}
    return adapter


def scaled(adapter: Params, alpha: float) -> Params:
    """The adapter that `forward` and `merged` take, with its update times `alpha / rank`."""
    return jax.tree.map_with_path(  # type: ignore[no-any-return]
        lambda path, x: x * (alpha / x.shape[1]) if path[-1].key == "b" else x, adapter
    )


def merged(config: Config, params: Params, adapter: Params) -> Params:
    """Params with the update added, a layer at a time as they are read on the host."""
    leaves, adapted = leaves_by_path(params), {weight.path for weight in _adapted(config)}

    def read(weight: Weight, layer: int | None) -> NDArray[Any]:
        if layer is None:
            return np.stack([read(weight, layer) for layer in range(weight.shape[0])])
        a, b = _matrices(adapter, weight, layer)
        return np.asarray(leaves[weight.path][layer] + (a @ b).reshape(weight.shape[1:]))

    def leaf(weight: Weight) -> Any:
        if weight.path not in adapted:
            return leaves[weight.path]
        return LazyLeaf(weight.shape, np.dtype(np.float32), functools.partial(read, weight))

    return build_tree(config, leaf)


def save_adapter(folder: Path, config: Config, adapter: Params, alpha: float, base: str) -> None:
    """Writes what PEFT loads, from an adapter that is not yet `scaled`. `base` names the model."""
    tensors: dict[str, NDArray[Any]] = {}
    modules, decoder = [], family_of(config).decoder_module
    for weight in _adapted(config):
        modules.append(module := ".".join(weight.names[0].split(".")[-3:-1]))
        for layer in range(weight.shape[0]):
            prefix = f"base_model.model.{decoder}layers.{layer}.{module}"
            a, b = _matrices(adapter, weight, layer)
            tensors |= {
                f"{prefix}.lora_A.weight": a.T.copy(),
                f"{prefix}.lora_B.weight": b.T.copy(),
            }
    choices = "|".join(map(re.escape, modules))
    settings = {
        "peft_type": "LORA",
        "task_type": "CAUSAL_LM",
        "base_model_name_or_path": base,
        "r": len(b),
        "lora_alpha": alpha,
        "lora_dropout": 0.0,
        "bias": "none",
        # A pattern, since a vision tower may have modules of the same names.
        "target_modules": rf"{re.escape(decoder)}layers\.\d+\.({choices})",
    }
    content = optional_import("safetensors.numpy", "models").save(tensors, {"format": "pt"})
    folder.mkdir(parents=True, exist_ok=True)
    (folder / "adapter_config.json").unlink(missing_ok=True)  # so that no mixture passes for whole
    write_whole(folder / "adapter_model.safetensors", content)
    write_json(folder / "adapter_config.json", settings)


def _adapted(config: Config) -> list[Weight]:
    return [w for w in weights(config) if w.path[:2] == _LAYERS and len(w.stored_shape) == 2]


def _matrices(adapter: Params, weight: Weight, layer: int) -> tuple[NDArray[Any], NDArray[Any]]:
    """One layer's [inputs, rank] and [rank, outputs]."""
    part, name = weight.path[2:]
    a, b = (np.asarray(adapter[part][name][side][layer]) for side in "ab")
    return a.reshape(-1, len(b)), b.reshape(len(b), -1)
