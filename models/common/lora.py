"""LoRA: a low-rank update of some of a model's matrices, trained in their place.

An adapter is a tree like `params["text"]["layers"]`, and under "vision" like `params["vision"]`,
with `{"a": ..., "b": ...}` for each matrix that it adapts. `a` is [layers, *inputs, rank], `b` is
[layers, rank, *outputs], and the update is their product. A matrix outside a stack has no layers.
"""

import functools
import math
from collections.abc import Sequence
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from numpy.typing import NDArray

from autopar.errors import AutoparError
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

# Names for groups of matrices, each with the parts of module names that it stands for.
_GROUPS = {
    "text": ("layers",),
    "vision": ("visual",),
    "merger": ("merger", "deepstack_merger_list"),
    "all": ("model",),
    "all-linear": ("model",),
}


def adaptable(config: Config) -> list[Weight]:
    """The matrices of the linear layers, but for the head, experts and their router. The decoder's
    come first."""
    matrices = (w for w in weights(config) if len(w.stored_shape) == 2 and len(w.path) > 2)
    found = [weight for weight in matrices if "experts" not in weight.sizes]
    return sorted(found, key=lambda weight: weight.path[0])


def module_name(config: Config, weight: Weight) -> str:
    """A matrix's module in the model that transformers 5 builds, with {} for its layer."""
    family, name = family_of(config), weight.names[0].removesuffix(".weight")
    if family.tower and weight.path[0] == "vision":
        name = "model.visual." + name.removeprefix(family.tower.prefix)
    else:
        name = family.decoder_module + name.removeprefix(family.prefix)
    return name.replace(".0.", ".{}.", 1) if weight.layers else name


def target_name(config: Config, weight: Weight) -> str:
    """The target that chooses this matrix alone, in every layer."""
    return module_name(config, weight).replace(".{}", "")


def chosen(config: Config, targets: Sequence[str] | None) -> list[Weight]:
    """The matrices that `targets` name: by group, or by any whole parts of their modules' names."""
    names = {weight.path: f".{target_name(config, weight)}." for weight in adaptable(config)}
    paths = set()
    for target in targets or ("text",):
        parts = _GROUPS.get(target, (target,))
        found = {path for path, name in names.items() if any(f".{p}." in name for p in parts)}
        if not found:
            groups = "text, vision, merger, all, " if config.vision else "all, "
            ends = dict.fromkeys(".".join(name.split(".")[-3:-1]) for name in names.values())
            raise AutoparError(
                f"The LoRA target {target!r} names no matrix of a {config.model_type} model. "
                f"Choose among {groups}{', '.join(ends)}."
            )
        paths |= found
    return [weight for weight in adaptable(config) if weight.path in paths]


def init_adapter(
    config: Config, key: jax.Array, rank: int, targets: Sequence[str] | None = None
) -> Params:
    """Drawn as PEFT draws it. `b` is zero, so the model starts as it was."""
    adapter: Params = {}
    for number, weight in enumerate(chosen(config, targets)):
        layers, sizes = weight.shape[: bool(weight.layers)], tuple(weight.sizes.values())
        inputs, outputs = sizes[: (split := len(weight.stored_axes[1]))], sizes[split:]
        own_key, bound = jax.random.fold_in(key, number), math.prod(inputs) ** -0.5
        a = jax.random.uniform(own_key, (*layers, *inputs, rank), jnp.float32, -bound, bound)
        b = jnp.zeros((*layers, rank, *outputs), jnp.float32)
        node = functools.reduce(
            lambda tree, name: tree.setdefault(name, {}), _path(weight), adapter
        )
        node.update(a=a, b=b)
    return adapter


def scaled(adapter: Params, alpha: float) -> Params:
    """The adapter that `forward` and `merged` take, with its update times `alpha / rank`."""
    if "a" in adapter:
        return adapter | {"b": adapter["b"] * (alpha / adapter["a"].shape[-1])}
    return {name: scaled(part, alpha) for name, part in adapter.items()}


def attached(params: Params, adapter: Params) -> Params:
    """A tower's params with each adapter beside its matrix, under "lora"."""
    if any("a" in part for part in adapter.values()):
        return params | {"lora": adapter}
    return params | {name: attached(params[name], part) for name, part in adapter.items()}


def merged(config: Config, params: Params, adapter: Params) -> Params:
    """Params with the update added, a layer at a time as they are read on the host."""
    leaves, changed = leaves_by_path(params), {w.path for w in adapted(config, adapter)}

    def read(weight: Weight, layer: int | None) -> NDArray[Any]:
        if layer is None and weight.layers:
            return np.stack([read(weight, layer) for layer in range(weight.layers)])
        a, b = matrices(adapter, weight, layer or 0)
        base = np.asarray(leaves[weight.path] if layer is None else leaves[weight.path][layer])
        return np.asarray(base + (a @ b).reshape(base.shape))

    def leaf(weight: Weight) -> Any:
        if weight.path not in changed:
            return leaves[weight.path]
        return LazyLeaf(weight.shape, np.dtype(np.float32), functools.partial(read, weight))

    return build_tree(config, leaf)


def adapted(config: Config, adapter: Params) -> list[Weight]:
    leaves = leaves_by_path(adapter)
    return [weight for weight in adaptable(config) if (*_path(weight), "a") in leaves]


def matrices(adapter: Params, weight: Weight, layer: int) -> tuple[NDArray[Any], NDArray[Any]]:
    """One layer's [inputs, rank] and [rank, outputs]. They are views of an adapter on the host."""
    pair = functools.reduce(dict.__getitem__, _path(weight), adapter)
    a, b = (np.asarray(pair[side][layer] if weight.layers else pair[side]) for side in "ab")
    return a.reshape(-1, len(b)), b.reshape(len(b), -1)


def _path(weight: Weight) -> tuple[str, ...]:
    """Where a matrix lies in an adapter."""
    return weight.path[2:] if weight.path[0] == "text" else weight.path
