"""Notices large arguments that are moved to the mesh again, unchanged, on call after call.

They are not placed once for the caller: a copy that outlived the call would hold memory unseen.
"""

from __future__ import annotations

import math
import warnings
import weakref
from collections.abc import Sequence
from typing import Any, NamedTuple

import jax
import numpy as np

from autopar.api.contexts import is_staging, value_of
from autopar.api.executable import Executable
from autopar.errors import AutoparWarning
from autopar.sizes import format_bytes

_LEAST_BYTES = 2**20  # over all devices; less takes about as long as the call itself
_CALLS = 3
_SAMPLES = 1024


class _Seen(NamedTuple):
    array: weakref.ref[Any]
    calls: int
    sample: bytes


class Repeats:
    """Watches the arguments that calls of one kind move."""

    def __init__(self, executable: Executable, sizes: dict[int, int]) -> None:
        self._executable, self._sizes = executable, sizes
        self._seen: dict[int, _Seen] = {}

    @classmethod
    def of(
        cls, executable: Executable, leaves: Sequence[Any], misplaced: Sequence[int]
    ) -> Repeats | None:
        """None if they move too little to matter."""
        sizes, moved = {}, set(misplaced)
        for index, (leaf, sharding) in enumerate(zip(leaves, executable.shardings, strict=True)):
            x = value_of(leaf)
            if isinstance(x, np.ndarray) or (index in moved and isinstance(x, jax.Array)):
                block = math.prod(sharding.shard_shape(x.shape)) * x.dtype.itemsize
                sizes[index] = block * sharding.num_devices
        return cls(executable, sizes) if sum(sizes.values()) >= _LEAST_BYTES else None

    def note(self, leaves: Sequence[Any]) -> None:
        """Warns once, from the line that called the function."""
        seen = {i: _again(value_of(leaves[i]), self._seen.get(i)) for i in self._sizes}
        self._seen = seen
        repeated = {i: self._sizes.get(i, 0) for i, each in seen.items() if each.calls >= _CALLS}
        if sum(repeated.values()) < _LEAST_BYTES or is_staging():
            return
        self._sizes = {}
        name = self._executable.call.names[max(repeated, key=repeated.__getitem__)]
        others = f" and {len(repeated) - 1} more" * (len(repeated) > 1)
        warnings.warn(
            f"Each call moves the same arrays to the mesh again: {name}{others}, "
            f"{format_bytes(sum(repeated.values()))} over all devices. Place them once, with "
            "jax.device_put to their part of step.plan(...).in_shardings.",
            AutoparWarning,
            stacklevel=3,
        )


def _again(x: Any, before: _Seen | None) -> _Seen:
    if before is None or before.array() is not x:
        return _Seen(weakref.ref(x), 1, b"")
    sample = _sample(x)
    is_same = before.calls == 1 or sample == before.sample
    return _Seen(before.array, before.calls + 1 if is_same else 2, sample)


def _sample(x: Any) -> bytes:
    """Tells a buffer that is filled anew for each call. JAX's own arrays never change."""
    if not isinstance(x, np.ndarray):
        return b""
    return x.flat[np.linspace(0, x.size - 1, min(x.size, _SAMPLES), dtype=int)].tobytes()
