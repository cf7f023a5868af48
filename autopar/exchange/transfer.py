"""One collective, and the bytes that a device sends for it under a ring algorithm."""

from __future__ import annotations

from typing import Literal, NamedTuple

from autopar.layouts.mesh import Axes, MeshShape

Kind = Literal["all-gather", "all-reduce", "reduce-scatter", "all-to-all", "collective-permute"]


class Transfer(NamedTuple):
    kind: Kind
    axes: Axes
    bytes: float
    mirrored: bool = False  # a permute between the two ends of the axes, not between neighbours


def transfer(kind: Kind, axes: Axes, operand_bytes: float, mesh: MeshShape) -> Transfer:
    """`operand_bytes` is the size of the array that each device hands to the collective."""
    n = mesh.ways(axes)
    share = {
        "all-gather": n - 1,
        "all-reduce": 2 * (n - 1) / n,
        "reduce-scatter": (n - 1) / n,
        "all-to-all": (n - 1) / n,
        "collective-permute": 1,
    }[kind]
    return Transfer(kind, axes, share * operand_bytes)
