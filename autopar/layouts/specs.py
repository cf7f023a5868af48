"""Users' PartitionSpecs and NamedShardings, checked and turned into Pins."""

from __future__ import annotations

from collections.abc import Sequence
from dataclasses import dataclass, field

from jax.sharding import NamedSharding, PartitionSpec

from autopar.errors import AutoparError
from autopar.layouts.layout import Layout
from autopar.layouts.mesh import Axes, MeshShape


@dataclass(frozen=True)
class Pin:
    """A layout that the user asked for. A dimension of None was left UNCONSTRAINED."""

    dims: tuple[Axes | None, ...]
    origin: str = field(compare=False)
    silent_on: str | None = None  # an axis that may split any dimension besides

    @property
    def layout(self) -> Layout:
        return Layout(axes or () for axes in self.dims)

    def admits(self, layout: Layout) -> bool:
        dims = (tuple(axis for axis in axes if axis != self.silent_on) for axes in layout.dims)
        return all(want in (None, got) for want, got in zip(self.dims, dims, strict=True))


def read_pin(
    spec: object, shape: Sequence[int], mesh: MeshShape, origin: str, uneven: bool = False
) -> Pin:
    """`origin` names the argument or the line that gave the spec, for errors and reports.

    With `uneven`, a dimension that its axes do not divide is left for a pass to pad.
    """
    if isinstance(spec, NamedSharding):
        _check_same_mesh(spec, mesh, origin)
        spec = spec.spec
    if not isinstance(spec, PartitionSpec):
        raise AutoparError(
            f"{origin}: expected a PartitionSpec, a NamedSharding or None, but got {spec!r}."
        )
    if spec.unreduced:
        raise AutoparError(f"{origin}: {spec} is unreduced. Leave partial sums to the plan.")
    entries = [spec[i] for i in range(len(spec))]
    if len(entries) > len(shape):
        raise AutoparError(
            f"{origin}: {spec} has {len(entries)} entries, but the value has shape {tuple(shape)}, "
            f"of rank {len(shape)}. Give at most one entry for each dimension."
        )
    entries += [None] * (len(shape) - len(entries))
    dims: list[Axes | None] = []
    seen: list[str] = []
    for dim, (entry, size) in enumerate(zip(entries, shape, strict=True)):
        if entry is PartitionSpec.UNCONSTRAINED:
            dims.append(None)
            continue
        axes = () if entry is None else entry if isinstance(entry, tuple) else (entry,)
        for axis in axes:
            if axis not in mesh:
                raise AutoparError(
                    f"{origin}: {spec} names the unknown mesh axis {axis!r}. "
                    f"Use one of the mesh's axes: {mesh}."
                )
            if axis in seen:
                raise AutoparError(
                    f"{origin}: {spec} uses the mesh axis {axis!r} twice. "
                    "An axis can split only one dimension of a value."
                )
            seen.append(axis)
        if size % mesh.ways(axes) and not uneven:
            raise AutoparError(
                f"{origin}: {spec} splits dimension {dim} of shape {tuple(shape)} over "
                f"{' and '.join(map(repr, axes))}, but {mesh.ways(axes)} does not divide {size}. "
                f"Pad it to a multiple of {mesh.ways(axes)}, or leave the dimension whole."
            )
        dims.append(tuple(axis for axis in axes if mesh[axis] > 1))
    return Pin(tuple(dims), origin)


def _check_same_mesh(sharding: NamedSharding, mesh: MeshShape, origin: str) -> None:
    theirs = MeshShape.of(sharding.mesh)
    if dict(theirs) != dict(mesh) and not sharding.is_fully_replicated:
        raise AutoparError(
            f"{origin}: the sharding is on the mesh {theirs}, but the function is parallelized "
            f"over {mesh}. Use one mesh, or give a bare PartitionSpec."
        )


def short_spec(layout: Layout) -> PartitionSpec:
    """The spec as people write it, without trailing Nones."""
    rank = max((dim + 1 for dim, axes in enumerate(layout.dims) if axes), default=0)
    return Layout(layout.dims[:rank]).spec
