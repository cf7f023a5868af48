"""Sends a message from each host to all the others."""

from __future__ import annotations

from collections.abc import Iterable
from typing import Any

import jax
import numpy as np
from jax.sharding import Mesh, NamedSharding
from jax.sharding import PartitionSpec as P


def all_gather(devices: Iterable[Any], own: bytes) -> dict[int, bytes]:
    """The message of each host of these devices, by process index. All of them must call this."""
    line = Mesh(np.array(sorted(devices, key=lambda d: (d.process_index, d.id))), "devices")
    lengths = [int.from_bytes(row) for row in _rows(line, len(own).to_bytes(4))]
    rows, width = [b""] * line.size, 1024
    while width < max(lengths):  # each width is a compilation
        width *= 8
    if any(lengths):
        rows = _rows(line, own.ljust(width))
    found = zip(line.devices.flat, rows, lengths, strict=True)
    return {device.process_index: row[:length] for device, row, length in found}


def _rows(line: Mesh, own: bytes) -> list[bytes]:
    """One row for each device, with its host's bytes."""
    local = np.tile(np.frombuffer(own, np.uint8), (len(line.local_devices), 1))
    with jax.set_mesh(line):
        split = NamedSharding(line, P("devices"))
        rows = jax.make_array_from_process_local_data(split, local, (line.size, len(own)))
        whole = jax.jit(_identity, out_shardings=NamedSharding(line, P()))(rows)
    return [row.tobytes() for row in np.asarray(whole)]


def _identity(x: jax.Array) -> jax.Array:
    return x
