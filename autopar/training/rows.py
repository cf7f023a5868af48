"""A batch that is split over hosts, each of which makes only its own rows."""

from typing import Any

import jax
import numpy as np
from jax.sharding import NamedSharding

from autopar.errors import AutoparError


def own_rows(sharding: NamedSharding, rows: int) -> list[int]:
    """Which of a batch's rows lie on this host's devices, in order."""
    leading = sharding.update(spec=jax.P(*sharding.spec[:1]))
    try:
        leading.shard_shape((rows,))
    except ValueError:
        raise AutoparError(f"{rows} rows do not split evenly as {sharding}.") from None
    slices = leading.addressable_devices_indices_map((rows,)).values()
    return sorted({row for index in slices if index for row in range(rows)[index[0]]})


def from_own_rows(sharding: NamedSharding, rows: int, own: Any) -> Any:
    """A batch on the mesh, from a tree of arrays that hold `own_rows`. Nothing is sent."""
    numbers = own_rows(sharding, rows)

    def place(array: Any) -> jax.Array:
        array = np.asarray(array)
        if array.shape[:1] != (len(numbers),):
            raise AutoparError(
                f"This host has {len(numbers)} of the {rows} rows, but an array has shape "
                f"{array.shape}. Give the rows that `own_rows` lists."
            )
        whole = (rows, *array.shape[1:])
        placed: jax.Array = jax.make_array_from_process_local_data(sharding, array, whole)
        return placed

    return jax.tree.map(place, own)
