"""Writes a Hugging Face checkpoint, with one tensor of one layer on the host at a time."""

import functools
import json
import math
import shutil
from collections.abc import Callable, Iterator, Mapping
from pathlib import Path
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
from jax.experimental import multihost_utils
from jax.sharding import Mesh, NamedSharding
from jax.sharding import PartitionSpec as P
from jax.typing import DTypeLike
from numpy.typing import NDArray

from autopar.errors import AutoparError
from autopar.files import sync, write_json, write_whole
from autopar.models.common.checkpoints.files import (
    COMPANIONS,
    CONFIG,
    INDEX,
    SHARDS,
    STAGING,
    WEIGHTS,
    PathLike,
    companions,
)
from autopar.models.common.checkpoints.hf_config import config_to_hf
from autopar.models.common.config import Config
from autopar.models.common.weights import Params, Weight, paired

_FORMATS = {"bfloat16": "BF16", "float16": "F16", "float32": "F32", "float64": "F64"}


class _Entry(NamedTuple):
    name: str
    shape: tuple[int, ...]
    dtype: np.dtype[Any]

    @property
    def nbytes(self) -> int:
        return math.prod(self.shape) * self.dtype.itemsize


def save(
    folder: PathLike,
    config: Config,
    params: Params,
    *,
    dtype: DTypeLike | None = None,
    source: PathLike | None = None,
    max_shard_bytes: int = 4 * 10**9,
    files: Mapping[str, Any] | None = None,
) -> None:
    """Writes a checkpoint that `load` and transformers read, in place of any in `folder`.

    The old checkpoint stays until the new one is complete on disk, and the folder has no
    `config.json` while they change places. With several processes, all must call this; process 0
    writes, and all raise if it fails.

    Args:
        folder: Where to write. It is made if need be.
        config: The model's sizes.
        params: Split over devices in any way, or on the host.
        dtype: The type to store. By default, each leaf's own.
        source: A folder or hub id whose tokenizer and preprocessor files are copied along.
        max_shard_bytes: Weights that are larger go into several files with an index.
        files: Bytes or JSON contents by file name, to write in place of those copied from `source`.
    """
    pairs = paired(config, params)
    entries = [
        _Entry(name, weight.stored_shape, np.dtype(leaf.dtype if dtype is None else dtype))
        for weight, leaf in pairs
        for name in weight.names
    ]
    for entry in entries:
        if entry.dtype.name not in _FORMATS:
            raise AutoparError(
                f"Cannot store {entry.name} as {entry.dtype}. Use one of {', '.join(_FORMATS)}."
            )
    for name in files or {}:
        is_json = Path(name).name == name and name.endswith(".json")
        if not (is_json or name in COMPANIONS) or name in (CONFIG, INDEX):
            raise AutoparError(
                f"files holds {name!r}. Give the name of a .json file other than {CONFIG} and "
                f"{INDEX}, with no folder."
            )
    largest = max(entries, key=lambda entry: entry.nbytes)
    contents = {**(files or {}), CONFIG: config_to_hf(config, largest.dtype.name)}

    tensors = (tensor for weight, leaf in pairs for tensor in _fetch(weight, leaf))
    failure = None
    if jax.process_index() == 0:
        try:
            _write(Path(folder).expanduser(), contents, entries, tensors, source, max_shard_bytes)
        except (OSError, AutoparError) as error:
            failure = error
    failed = failure is not None
    if jax.process_count() > 1:
        for _ in tensors:  # every process joins every gather, also after a failure
            pass
        failed = bool(multihost_utils.broadcast_one_to_all(np.int32(failed)))
    if failed:
        cause = failure or "process 0 could not write it"
        raise AutoparError(f"Cannot save the checkpoint in {folder}: {cause}") from failure


def _fetch(weight: Weight, leaf: Any) -> Iterator[NDArray[Any]]:
    """Brings a leaf to the host as its stored tensors, one by one."""
    for layer in range(weight.layers) if weight.layers else [None]:
        if isinstance(leaf, jax.Array) and isinstance(leaf.sharding, NamedSharding):
            yield from weight.to_stored(_gather(leaf, leaf.sharding, layer))
        else:
            yield from weight.to_stored(np.array(leaf if layer is None else leaf[layer]))


def _gather(leaf: jax.Array, sharding: NamedSharding, layer: int | None) -> NDArray[Any]:
    # Explicit axes refuse to index a split dimension, so view the same shards under Auto axes.
    mesh = Mesh(sharding.mesh.devices, sharding.mesh.axis_names)
    shards = [shard.data for shard in leaf.addressable_shards]
    auto = NamedSharding(mesh, sharding.spec, memory_kind=sharding.memory_kind)
    with jax.set_mesh(mesh):
        leaf = jax.make_array_from_single_device_arrays(leaf.shape, auto, shards)
        return np.asarray(_whole_layer(mesh)(leaf, layer).addressable_data(0))


@functools.lru_cache(maxsize=1)
def _whole_layer(mesh: Mesh) -> Callable[[jax.Array, int | None], jax.Array]:
    def pick(leaf: jax.Array, layer: jax.Array | None) -> jax.Array:
        return leaf if layer is None else jnp.take(leaf, layer, axis=0, mode="clip")

    return jax.jit(pick, out_shardings=NamedSharding(mesh, P()))


def _write(
    folder: Path,
    contents: Mapping[str, Any],
    entries: list[_Entry],
    tensors: Iterator[NDArray[Any]],
    source: PathLike | None,
    max_shard_bytes: int,
) -> None:
    copied, staging = [] if source is None else companions(source), folder / STAGING
    shutil.rmtree(staging, ignore_errors=True)  # left by a save that was killed
    staging.mkdir(parents=True)
    try:
        for path in copied:
            shutil.copyfile(path, staging / path.name)
        _write_weights(staging, entries, tensors, max_shard_bytes)
        for name, content in contents.items():
            write = write_whole if isinstance(content, bytes) else write_json
            write(staging / name, content)
        for path in staging.iterdir():
            sync(path)
    except BaseException:
        shutil.rmtree(staging, ignore_errors=True)
        raise

    # The config goes first and comes last: no mixture of old and new files passes for whole.
    for path in (folder / CONFIG, folder / WEIGHTS, folder / INDEX, *folder.glob(SHARDS)):
        path.unlink(missing_ok=True)
    for path in sorted(staging.iterdir(), key=lambda path: path.name == CONFIG):
        path.replace(folder / path.name)
    staging.rmdir()


def _write_weights(
    folder: Path, entries: list[_Entry], tensors: Iterator[NDArray[Any]], max_shard_bytes: int
) -> None:
    shards: list[list[_Entry]] = []
    room = 0
    for entry in entries:
        if entry.nbytes > room:
            shards.append([])
            room = max_shard_bytes
        shards[-1].append(entry)
        room -= entry.nbytes
    if len(shards) == 1:
        _write_safetensors(folder / WEIGHTS, entries, tensors)
        return
    weight_map: dict[str, str] = {}
    for number, shard in enumerate(shards, start=1):
        name = f"model-{number:05}-of-{len(shards):05}.safetensors"
        _write_safetensors(folder / name, shard, tensors)
        weight_map |= {entry.name: name for entry in shard}
    total = sum(entry.nbytes for entry in entries)
    write_json(folder / INDEX, {"metadata": {"total_size": total}, "weight_map": weight_map})


def _write_safetensors(path: Path, entries: list[_Entry], tensors: Iterator[NDArray[Any]]) -> None:
    """Streams the next tensors into a file. The library's writer wants them all in memory."""
    header: dict[str, Any] = {"__metadata__": {"format": "pt"}}
    offset = 0
    for entry in entries:
        header[entry.name] = {
            "dtype": _FORMATS[entry.dtype.name],
            "shape": entry.shape,
            "data_offsets": [offset, offset + entry.nbytes],
        }
        offset += entry.nbytes
    encoded = json.dumps(header).encode()
    encoded += b" " * (-len(encoded) % 8)
    with path.open("wb") as file:
        file.write(len(encoded).to_bytes(8, "little") + encoded)
        for entry in entries:
            file.write(np.ascontiguousarray(next(tensors), entry.dtype).view(np.uint8).data)
