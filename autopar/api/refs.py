"""Refs that are arguments or are closed over. As under jit, a Ref stays where it lies."""

from __future__ import annotations

from collections.abc import Sequence
from typing import Any

import jax
from jax.sharding import NamedSharding, PartitionSpec

from autopar.errors import AutoparError
from autopar.layouts.layout import Layout
from autopar.layouts.mesh import AnyMesh, MeshShape
from autopar.layouts.specs import read_pin
from autopar.schedule.ir import Schedule


def layout_of(ref: jax.Ref, mesh: MeshShape) -> Layout:
    """Whole if it lies on another mesh, which is enough to plan with."""
    own = ref.sharding
    on_mesh = isinstance(own, NamedSharding) and dict(own.mesh.shape) == dict(mesh)
    return read_pin(own if on_mesh else PartitionSpec(), ref.shape, mesh, "a Ref's sharding").layout


def check_refs_lie_right(inputs: Sequence[Any], schedule: Schedule, mesh: AnyMesh) -> None:
    buffers = schedule.root.inputs
    for x, buffer, layout in zip(inputs, buffers, schedule.seen(buffers), strict=True):
        spec = layout.spec
        if is_concrete_ref(x) and not x.sharding.is_equivalent_to(
            NamedSharding(mesh, spec), x.ndim
        ):
            raise AutoparError(
                f"{buffer.value.name} is a Ref in {x.sharding}, but the plan needs it on the mesh "
                f"as {spec}, and a Ref cannot move. Make it there, as in "
                "jax.new_ref(jax.device_put(x, jax.NamedSharding(mesh, spec)))."
            )


def is_concrete_ref(x: Any) -> bool:
    return isinstance(x, jax.Ref) and not isinstance(x, jax.core.Tracer)
