"""Layout: a PartitionSpec, plus the axes over which a value is still a partial result."""

from __future__ import annotations

from collections.abc import Iterable, Sequence
from typing import Any, ClassVar, Literal

from jax.sharding import PartitionSpec

from autopar.layouts.mesh import Axes, MeshShape, joined_names

Shape = tuple[int, ...]
Reduction = Literal["sum", "max", "min"]
Pending = tuple[tuple[str, Reduction], ...]


class Layout:
    """How one value lies over the mesh. Immutable, and interned: equal Layouts are one object.

    It prints as `[data, _, model+expert]`: each dimension's mesh axes, major first, with `_` for a
    whole dimension. `[data, _] sum(model)` has yet to be summed over `model`.
    """

    __slots__ = ("dims", "pending", "split_axes", "used_axes")
    _interned: ClassVar[dict[tuple[tuple[Axes, ...], Pending], Layout]] = {}

    dims: tuple[Axes, ...]
    pending: Pending
    split_axes: Axes
    used_axes: frozenset[str]

    def __new__(cls, dims: Iterable[Axes], pending: Iterable[tuple[str, Reduction]] = ()) -> Layout:
        key = (tuple(dims), tuple(sorted(pending)))
        if (known := cls._interned.get(key)) is not None:
            return known
        self = object.__new__(cls)
        split = tuple(axis for axes in key[0] for axis in axes)
        used = frozenset((*split, *(axis for axis, _ in key[1])))
        for name, value in zip(cls.__slots__, (*key, split, used), strict=True):
            object.__setattr__(self, name, value)
        return cls._interned.setdefault(key, self)

    @classmethod
    def whole(cls, rank: int) -> Layout:
        return cls(((),) * rank)

    @property
    def spec(self) -> PartitionSpec:
        """One entry for each dimension."""
        return PartitionSpec(*(axes[0] if len(axes) == 1 else axes or None for axes in self.dims))

    @property
    def partial(self) -> dict[str, Reduction]:
        """The reduction still owed over each mesh axis."""
        return dict(self.pending)

    def reduced(self) -> Layout:
        return Layout(self.dims)

    def with_dim(self, dim: int, axes: Axes) -> Layout:
        return Layout((*self.dims[:dim], axes, *self.dims[dim + 1 :]), self.pending)

    def dim_of(self, axis: str) -> int | None:
        return next((dim for dim, axes in enumerate(self.dims) if axis in axes), None)

    def local_shape(self, shape: Sequence[int], mesh: MeshShape) -> Shape:
        return tuple(size // mesh.ways(axes) for size, axes in zip(shape, self.dims, strict=True))

    def fault(self, shape: Sequence[int], mesh: MeshShape) -> str | None:
        """Why a value of this shape cannot lie so, if it cannot."""
        if len(self.dims) != len(shape):
            return f"it has {len(self.dims)} dimensions, and the value {len(shape)}"
        if len(self.used_axes) != len(self.split_axes) + len(self.pending):
            return "it uses a mesh axis twice"
        if not self.used_axes.issubset(mesh.axes):
            return f"it uses an axis that does not split the mesh {mesh}"
        for dim, (size, axes) in enumerate(zip(shape, self.dims, strict=True)):
            if size % mesh.ways(axes):
                return f"dimension {dim} of size {size} does not split {mesh.ways(axes)} ways"
        return None

    def __repr__(self) -> str:
        dims = ", ".join(joined_names(axes) or "_" for axes in self.dims)
        return " ".join([f"[{dims}]", *(f"{kind}({axis})" for axis, kind in self.pending)])

    def __setattr__(self, name: str, value: object) -> None:
        raise AttributeError("a Layout is immutable")

    def __reduce__(self) -> tuple[Any, ...]:
        return Layout, (self.dims, self.pending)
