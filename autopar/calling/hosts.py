"""With several hosts, different plans would wait on each other's collectives for ever."""

from __future__ import annotations

import jax
import numpy as np
from jax.experimental import multihost_utils
from jax.sharding import Mesh

from autopar.errors import AutoparError


def spans_all_hosts(mesh: Mesh) -> bool:
    return len({device.process_index for device in mesh.devices.flat}) == jax.process_count() > 1


def check_hosts_agree(digest: str) -> None:
    with jax.core.eval_context():  # even under an outer jit, compare now
        digests = multihost_utils.process_allgather(np.frombuffer(bytes.fromhex(digest), np.uint8))
    if others := [host for host, theirs in enumerate(digests) if (theirs != digests[0]).any()]:
        raise AutoparError(
            f"The hosts do not have the same plan: host 0 differs from hosts {others}. Every host "
            "must run the same function with the same shapes, specs, rules and versions."
        )
