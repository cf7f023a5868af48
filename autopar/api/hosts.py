"""With several hosts, different plans would wait on each other's collectives for ever."""

from __future__ import annotations

import hashlib
import queue
import threading

import jax
import numpy as np
from jax.sharding import Mesh, NamedSharding
from jax.sharding import PartitionSpec as P

from autopar.errors import AutoparError

PATIENCE_SECONDS = 1200.0
_ADVICE = (
    "Every host must run the same function on the same mesh, with the same shapes, specs, rules "
    "and versions."
)


def check_hosts_agree(mesh: Mesh, decisions: str) -> None:
    """Compares a plan's digest and the mesh's order of devices among the hosts of that mesh."""
    devices = sorted(mesh.devices.flat, key=lambda device: device.id)
    digest = hashlib.sha256(f"{decisions} {mesh.device_ids.tolist()}".encode()).digest()
    digests = _gather_in_time(Mesh(np.array(devices), "devices"), digest)
    odd = {d.process_index for d, row in zip(devices, digests, strict=True) if row != digests[0]}
    if odd:
        raise AutoparError(
            f"The hosts do not have the same plan: host {devices[0].process_index} differs from "
            f"hosts {sorted(odd)}. {_ADVICE}"
        )


def _gather_in_time(line: Mesh, own: bytes) -> list[bytes]:
    """In a thread, which can be given up on, and is outside any jit or mesh of the caller's."""
    results: queue.SimpleQueue[list[bytes] | Exception] = queue.SimpleQueue()

    def gather() -> None:
        try:
            row, split = np.frombuffer(own, np.uint8)[None], NamedSharding(line, P("devices"))
            rows = jax.make_array_from_callback((line.size, len(own)), split, lambda _: row)
            whole = jax.jit(lambda x: x, out_shardings=NamedSharding(line, P()))(rows)
            results.put([theirs.tobytes() for theirs in np.asarray(whole)])
        except Exception as error:
            results.put(error)

    threading.Thread(target=gather, daemon=True).start()
    try:
        result = results.get(timeout=PATIENCE_SECONDS)
    except queue.Empty:
        raise AutoparError(
            f"This host has a new plan, and for {PATIENCE_SECONDS:.0f} s another has not come to "
            f"compare its own. {_ADVICE}"
        ) from None
    if isinstance(result, Exception):
        raise result
    return result
