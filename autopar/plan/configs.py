"""The configs of transforms as JSON, and back."""

from __future__ import annotations

import dataclasses
import typing
from typing import Any

from autopar.planner.plan import SPEEDUPS
from autopar.transforms.attention import FlashAttention
from autopar.transforms.base import Transform
from autopar.transforms.experts import ExpertExchange
from autopar.transforms.experts.owned_rows import OwnedRows
from autopar.transforms.offload import Offload, OffloadState
from autopar.transforms.pipeline import Stages
from autopar.transforms.pipeline.rolling import Roll
from autopar.transforms.regather import Regather
from autopar.transforms.remat import Remat
from autopar.transforms.remat.split import SplitLayers
from autopar.transforms.tiling import Chunks, MicroBatches

_FOR_MEMORY = MicroBatches, SplitLayers, Remat, Offload, Chunks, OffloadState, Regather
_FOR_TIME = FlashAttention, *SPEEDUPS, ExpertExchange, OwnedRows, Roll, Stages
_KINDS = {kind.name: kind for kind in (*_FOR_TIME, *_FOR_MEMORY)}


def encode(value: Any) -> Any:
    if isinstance(value, Transform):
        return {"name": value.name, **{name: encode(x) for name, x in vars(value).items()}}
    if hasattr(value, "_fields"):
        return {name: encode(x) for name, x in value._asdict().items()}
    return list(map(encode, value)) if isinstance(value, tuple) else value


def decode(entry: Any) -> Transform:
    """Raises ValueError for anything that `encode` cannot have written."""
    if not isinstance(entry, dict) or str(entry.get("name")) not in _KINDS:
        raise ValueError(entry)
    transform: Transform = _read(
        _KINDS[entry["name"]], {k: entry[k] for k in entry.keys() - {"name"}}
    )
    return transform


def _read(kind: Any, value: Any) -> Any:
    if typing.get_origin(kind) is tuple and isinstance(value, list):
        return tuple(_read(typing.get_args(kind)[0], item) for item in value)
    if type(value) is kind and (kind is not int or value >= 0):
        return value
    if isinstance(value, dict) and (dataclasses.is_dataclass(kind) or hasattr(kind, "_fields")):
        fields = {k: t for k, t in typing.get_type_hints(kind).items() if k != "name"}
        if fields.keys() == value.keys():
            return kind(**{name: _read(fields[name], value[name]) for name in fields})
    raise ValueError(value)
