"""A Site is an op in one Placement: what a rule's cost and per-device code are told."""

from __future__ import annotations

from collections.abc import Callable, Hashable, Sequence
from dataclasses import dataclass
from typing import Any, NamedTuple

from jax import Array, lax

from autopar.exchange.transfer import Kind, Transfer, transfer
from autopar.ir.program import Op
from autopar.layouts.layout import Shape
from autopar.layouts.mesh import Axes, MeshShape
from autopar.spmd.placement import Placement
from autopar.spmd.signature import Signature


class Ahead(NamedTuple):
    """The part of a loop's body that runs an iteration early.

    The rest also takes the iteration's row and this part's results, and also gives back the row, at
    the time when the next iteration's part should start.
    """

    reads: Sequence[int]  # the operands whose slices it takes
    run: Callable[..., list[Array]]


@dataclass(frozen=True)
class Site:
    op: Op
    signature: Signature
    placement: Placement
    mesh: MeshShape
    regions: Sequence[Callable[..., list[Array]]] = ()  # their per-device code
    ahead: Ahead | None = None

    def axes(self, factor: Hashable) -> Axes:
        """The mesh axes that split the factor of this name, if any do."""
        pairs = zip(self.signature.factors, self.placement.choice, strict=False)
        return next((axes for known, axes in pairs if known.name == factor), ())

    def ways(self, factor: Hashable) -> int:
        return self.mesh.ways(self.axes(factor))

    def operand_shape(self, index: int = 0) -> Shape:
        return self.placement.operands[index].local_shape(self.op.operands[index].shape, self.mesh)

    def result_shape(self, index: int = 0) -> Shape:
        return self.placement.results[index].local_shape(self.op.results[index].shape, self.mesh)

    def operand_offset(self, dim: int, index: int = 0) -> Array | int:
        """Where this device's block of an operand starts."""
        return _offset(self.placement.operands[index].dims[dim], self.operand_shape(index)[dim])

    def result_offset(self, dim: int, index: int = 0) -> Array | int:
        return _offset(self.placement.results[index].dims[dim], self.result_shape(index)[dim])

    def sends(self, kind: Kind, factor: Hashable, operand_bytes: float) -> Transfer:
        return transfer(kind, self.axes(factor), operand_bytes, self.mesh)

    def bind(self, *operands: Any, **changes: Any) -> list[Array]:
        """Runs the op itself on per-device operands, with some parameters changed.

        A parameter whose name starts with `_` is a note by one of autopar's passes, and not JAX's.
        """
        primitive = self.op.primitive
        assert primitive is not None, f"{self.op} is not a JAX primitive"
        # Inside shard_map there is nothing left for JAX to shard.
        unsharded = {name: None for name in ("sharding", "out_sharding") if name in self.op.params}
        own = {name: value for name, value in self.op.params.items() if name[0] != "_"}
        params = primitive.get_bind_params(own | unsharded | changes)
        results = primitive.bind(*operands, **params)
        return list(results) if primitive.multiple_results else [results]


def _offset(axes: Axes, block: int) -> Array | int:
    return lax.axis_index(axes) * block if axes else 0
