"""Reads a Hugging Face checkpoint, each device's part of a tensor by itself."""

import functools
import hashlib
import json
import math
import re
from collections.abc import Callable, Iterator
from contextlib import ExitStack, contextmanager
from pathlib import Path
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from jax.sharding import Sharding
from jax.typing import DTypeLike
from numpy.typing import NDArray

from autopar.errors import AutoparError
from autopar.extras import optional_import
from autopar.models.common.checkpoints.files import (
    COMPANIONS,
    CONFIG,
    INDEX,
    WEIGHTS,
    PathLike,
    find_folder,
    read_json,
    samples,
)
from autopar.models.common.checkpoints.hf_config import config_from_hf
from autopar.models.common.config import Config
from autopar.models.common.family import ModelFamily, family_of
from autopar.models.common.weights import (
    LazyLeaf,
    Params,
    Weight,
    build_tree,
    leaves_by_path,
    weights,
)

Tensors = dict[str, Any]  # safetensors' lazy slices, by their published names
Bounds = tuple[tuple[int, int], ...]


def load_config(source: PathLike) -> Config:
    """The config of the checkpoint in a folder, or under a hub id. Reads no weights."""
    path = find_folder(source, [CONFIG]) / CONFIG
    stored = read_json(path)
    try:
        return config_from_hf(stored)
    except AutoparError as error:
        raise AutoparError(f"{path}: {error}") from None


def load(
    source: PathLike,
    dtype: DTypeLike = jnp.float32,
    shardings: Any | Callable[[Params], Any] = None,
) -> tuple[Config, Params]:
    """The config and params of a Hugging Face checkpoint.

    Args:
        source: A folder, or a hub id such as "Qwen/Qwen2-VL-2B-Instruct".
        dtype: The type of the params, whatever the checkpoint's.
        shardings: A tree of `Sharding`s like params (or a prefix of it), or a function that makes
            one from params' `ShapeDtypeStruct`s. Each process then reads only its own devices'
            shards, one leaf at a time. By default all goes to the default device.
    """
    if not jnp.issubdtype(dtype, jnp.floating):
        raise AutoparError(f"dtype must be a floating-point type, not {np.dtype(dtype)}.")
    config = load_config(source)  # first, so that an unsupported model is not downloaded
    placement = None if shardings is None else _placement(config, dtype, shardings)
    folder = find_folder(source, [INDEX, "*.safetensors"])

    def read(weight: Weight) -> jax.Array:
        @functools.cache  # replicas share one read
        def read_part(bounds: Bounds) -> NDArray[Any]:
            return _read_part(tensors, weight, bounds, dtype)

        def read_shard(index: tuple[slice, ...] | None) -> NDArray[Any]:
            pairs = zip(index or [slice(None)] * len(weight.shape), weight.shape, strict=True)
            return read_part(tuple(part.indices(size)[:2] for part, size in pairs))

        if placement is None:
            return jnp.asarray(read_shard(None))
        return jax.make_array_from_callback(weight.shape, placement[weight.path], read_shard)

    with ExitStack() as open_files:
        tensors = _open_tensors(folder, config, open_files)
        _check_tensors(folder, config, tensors)
        return config, build_tree(config, read)


@contextmanager
def open_params(source: PathLike) -> Iterator[tuple[Config, Params]]:
    """What `load` gives, with a float32 `LazyLeaf` in place of each array."""
    config, folder = load_config(source), find_folder(source, [INDEX, "*.safetensors"])

    def lazy(weight: Weight) -> LazyLeaf:
        def read(layer: int | None) -> NDArray[Any]:
            bounds = tuple((0, size) for size in weight.shape)
            if layer is None:
                return _read_part(tensors, weight, bounds, np.float32)
            return _read_part(tensors, weight, ((layer, layer + 1), *bounds[1:]), np.float32)[0, :]

        return LazyLeaf(weight.shape, np.dtype(np.float32), read)

    with ExitStack() as open_files:
        tensors = _open_tensors(folder, config, open_files)
        _check_tensors(folder, config, tensors)
        yield config, build_tree(config, lazy)


def fingerprint(source: PathLike, *, with_weights: bool = True) -> str:
    """Tells checkpoints apart quickly, by config, tokenizer and 64 samples of each weights file."""
    large = [INDEX, "*.safetensors"] if with_weights else []
    folder = find_folder(source, [CONFIG, *COMPANIONS, *large])
    digest = hashlib.sha256(json.dumps(read_json(folder / CONFIG), sort_keys=True).encode())
    for path in (folder / "tokenizer.json", folder / "preprocessor_config.json"):
        digest.update(path.read_bytes() if path.is_file() else b"")
    for path in _weight_files(folder) if with_weights else []:
        with _readable(path):
            digest.update(b"".join(samples(path)))
    return digest.hexdigest()


def stored_dtype(source: PathLike) -> str:
    """The type in which a checkpoint stores its embedding, and so as a rule all its matrices."""
    config, folder = load_config(source), find_folder(source, [INDEX, "*.safetensors"])
    with ExitStack() as open_files:
        tensors = _open_tensors(folder, config, open_files)
        _check_tensors(folder, config, tensors)
        stored = tensors[family_of(config).prefix + "embed_tokens.weight"].get_dtype()
    return {"BF16": "bfloat16", "F16": "float16"}.get(stored, "float32")


def _placement(config: Config, dtype: DTypeLike, shardings: Any) -> dict[tuple[str, ...], Sharding]:
    abstract = build_tree(config, lambda weight: jax.ShapeDtypeStruct(weight.shape, dtype))
    tree = shardings(abstract) if callable(shardings) else shardings
    try:
        placement = leaves_by_path(jax.tree.broadcast(tree, abstract))
    except ValueError as error:
        raise AutoparError(f"shardings does not have the structure of params: {error}") from None
    for weight in weights(config):
        sharding, name = placement.get(weight.path), "/".join(weight.path)
        if not isinstance(sharding, Sharding):
            raise AutoparError(
                f"shardings has {sharding!r} for {name}. Give a NamedSharding(mesh, spec)."
            )
        try:
            sharding.shard_shape(weight.shape)
        except (ValueError, IndexError, AssertionError) as error:
            raise AutoparError(
                f"{name}, of shape {weight.shape}, cannot be split as {sharding}: {error}"
            ) from None
    return placement


def _weight_files(folder: Path) -> list[Path]:
    if (folder / WEIGHTS).exists():  # as in transformers, the single file wins
        return [folder / WEIGHTS]
    if not (folder / INDEX).exists():
        raise AutoparError(
            f"{folder} has neither {WEIGHTS} nor {INDEX}. Only safetensors checkpoints can be read."
        )
    weight_map = read_json(folder / INDEX).get("weight_map")
    if not isinstance(weight_map, dict) or not all(
        isinstance(name, str) and Path(name).name == name for name in weight_map.values()
    ):
        raise AutoparError(f"{folder / INDEX} needs a weight_map from tensors to files beside it.")
    return [folder / name for name in sorted(set(weight_map.values()))]


@contextmanager
def _readable(path: Path) -> Iterator[None]:
    safetensors = optional_import("safetensors", "models")
    try:
        yield
    except (OSError, safetensors.SafetensorError) as error:
        raise AutoparError(
            f"{path} is missing or damaged ({error}). Download or copy it again."
        ) from error


def _open_tensors(folder: Path, config: Config, open_files: ExitStack) -> Tensors:
    safetensors = optional_import("safetensors", "models")
    tensors = {}
    for path in _weight_files(folder):
        with _readable(path):
            file = open_files.enter_context(safetensors.safe_open(path, framework="numpy"))
        for stored_name in file.keys():  # noqa: SIM118 (not a mapping)
            name = published_name(family_of(config), stored_name)
            if name in tensors:
                raise AutoparError(f"The checkpoint in {folder} holds {name} twice.")
            tensors[name] = file.get_slice(stored_name)
    return tensors


def published_name(family: ModelFamily, name: str) -> str:
    """Versions of transformers differ on where a vision model's two towers lie."""
    if family.tower is None:
        return name
    if found := re.match(r"(model\.)?visual\.", name):
        return family.tower.prefix + name[found.end() :]
    return re.sub(r"^model\.(language_model\.)?", family.prefix, name)


def _check_tensors(folder: Path, config: Config, tensors: Tensors) -> None:
    embedding = family_of(config).prefix + "embed_tokens.weight"
    table = (_as_stored(weight, tensors) for weight in weights(config))
    shapes = {name: weight.stored_shape for weight in table for name in weight.names}
    if config.tie_word_embeddings and "lm_head.weight" in tensors:
        shapes["lm_head.weight"] = shapes[embedding]
    missing = [name for name in shapes if name not in tensors]
    extra = [name for name in tensors if name not in shapes and not name.endswith(".inv_freq")]
    for names, fault in ((missing, "lacks"), (extra, "has no place for")):
        if names:
            more = f" and {len(names) - 3} more" if len(names) > 3 else ""
            subject = "The checkpoint" if names is missing else "The config"
            raise AutoparError(
                f"{subject} in {folder} {fault} {', '.join(names[:3])}{more}. "
                f"Do {CONFIG} and the weights belong together?"
            )
    for name, shape in shapes.items():
        if (found := tuple(tensors[name].get_shape())) != shape:
            raise AutoparError(
                f"{name} in {folder} has shape {found}, but {CONFIG} calls for {shape}."
            )
        if (kind := tensors[name].get_dtype()) not in ("BF16", "F16", "F32", "F64"):
            raise AutoparError(
                f"{name} in {folder} is stored as {kind}. Quantised weights are not supported."
            )
    if config.tie_word_embeddings and "lm_head.weight" in tensors:
        # Training an untied head changes every row, so the first tells.
        head, embed = tensors["lm_head.weight"], tensors[embedding]
        if not np.array_equal(head[:1], embed[:1]):
            raise AutoparError(
                f"lm_head.weight in {folder} differs from the embedding, to which {CONFIG} ties "
                "it. Set tie_word_embeddings to false."
            )


def _as_stored(weight: Weight, tensors: Tensors) -> Weight:
    first = tensors.get(weight.names[0])
    shape = weight.stored_shape if first is None else tuple(first.get_shape())
    return weight if shape == weight.stored_shape else weight.as_stored_in(shape)


def _read_part(tensors: Tensors, weight: Weight, bounds: Bounds, dtype: DTypeLike) -> NDArray[Any]:
    """The part of a leaf that lies within `bounds`: a start and a stop for each dimension."""
    weight, shape = _as_stored(weight, tensors), [stop - start for start, stop in bounds]
    (first, last), *own = bounds if weight.layers else ((0, 1), *bounds)
    wanted = dict(zip(weight.sizes, own, strict=True))

    # A stored dimension can be cut along the major axis of its group. Other cuts follow the read.
    stored_index, read_shape, rest = [], [], []
    for (major, *minors), stored_size in zip(weight.stored_axes, weight.stored_shape, strict=False):
        stride = math.prod(weight.sizes[axis] for axis in minors)
        if stored_size == weight.sizes[major] * stride:
            start, stop = wanted[major]
            stored_index.append(slice(start * stride, stop * stride))
            read_shape.append(stop - start)
            rest.append(slice(None))
        else:  # the patch kernel's pixels, which fill all the remaining stored dimensions
            minors = [major]
        read_shape += [weight.sizes[axis] for axis in minors]
        rest += [slice(*wanted[axis]) for axis in minors]

    order = [weight.stored_order.index(axis) for axis in weight.tensor_sizes]
    names = np.reshape(weight.names, (weight.layers or 1, -1))[first:last]
    names = names if weight.tensor_sizes == weight.sizes else names[:, slice(*wanted["experts"])]
    within = (wanted[axis] for axis in weight.tensor_sizes)
    part = np.empty([names.size, *(stop - start for start, stop in within)], dtype)
    for at, name in enumerate(names.flat):
        stored = tensors[name][tuple(stored_index)]
        part[at] = stored.reshape(read_shape)[tuple(rest)].transpose(order)
    return part.reshape(shape)
