"""A Placement is one way to run an op on a mesh: what each mesh axis does, and the Layouts."""

from __future__ import annotations

import functools
from collections.abc import Iterable, Iterator, Mapping, Sequence
from typing import NamedTuple

from autopar.layouts.layout import Layout, Reduction, Shape
from autopar.layouts.mesh import Axes, MeshShape
from autopar.spmd.signature import Dims, Signature

# For each factor, the axes that split it, major first. Then for each linear group of operands,
# the axes over which their partial sums pass through. An axis that is absent repeats the work.
Choice = tuple[Axes, ...]
IDLE = -1  # as a role: the axis is in no slot of the Choice


class Placement(NamedTuple):
    choice: Choice
    operands: tuple[Layout, ...]
    results: tuple[Layout, ...]

    def role(self, axis: str) -> int:
        return next((slot for slot, axes in enumerate(self.choice) if axis in axes), IDLE)


def split_axes(signature: Signature, choice: Choice) -> Axes:
    """The axes that share out the op's work."""
    return tuple(axis for axes in choice[: len(signature.factors)] for axis in axes)


def idle_choice(signature: Signature) -> Choice:
    return ((),) * (len(signature.factors) + len(signature.linear))


def whole_placement(signature: Signature, mesh: MeshShape) -> Placement:
    found = place(signature, idle_choice(signature), mesh)
    assert found, "no size forbids running whole"
    return found


def all_roles(signature: Signature) -> tuple[int, ...]:
    return tuple(range(IDLE, len(signature.factors) + len(signature.linear)))


def place(signature: Signature, choice: Choice, mesh: MeshShape) -> Placement | None:
    """The layouts that follow from a choice, or None if the sizes do not allow it."""
    factors, count = signature.factors, len(signature.operands)
    ways = [mesh.ways(axes) for axes in choice]
    if any(factor.size % n for factor, n in zip(factors, ways, strict=False)):
        return None
    passes = list(zip(signature.linear, choice[len(factors) :], strict=True))
    splits = [(f, factor.split) for f, factor in enumerate(factors) if choice[f]]
    reduced = [(f, how) for f, how in splits if how.reduction]

    def exchanges(dim: tuple[int, ...]) -> bool:
        """Then the rule's own code puts the dimension in order, and `allows` says when it can."""
        return any(factors[f].split.exchange for f in dim)

    def dim_axes(dim: tuple[int, ...], size: int) -> Axes | None:
        if len(dim) == 1:
            return choice[dim[0]] if size % ways[dim[0]] == 0 else ()
        for position, minor in enumerate(dim):
            unfinished = any(ways[major] < factors[major].size for major in dim[:position])
            if signature.row_major and choice[minor] and unfinished and not exchanges(dim):
                return None
        axes = tuple(axis for f in dim for axis in choice[f])
        return None if size % mesh.ways(axes) else axes

    def lay_out(index: int, dims: Dims, shape: Shape) -> Layout | None:
        split = [dim_axes(dim, size) for dim, size in zip(dims, shape, strict=True)]
        if None in split:
            return None
        is_result = index >= count
        pending: list[tuple[str, Reduction]] = [
            (axis, "sum") for group, axes in passes if is_result or index in group for axis in axes
        ]
        for f, how in reduced:
            lacks = not any(axes and choice[f][0] in axes for axes in split)
            if how.reduction and (lacks if is_result else index in how.addends):
                pending += [(axis, how.reduction) for axis in choice[f]]
        if len({how for _, how in pending}) > 1:  # a sum and a maximum do not commute
            return None
        return Layout((axes or () for axes in split), pending)

    arrays = zip((*signature.operands, *signature.results), signature.shapes, strict=True)
    layouts = []
    for index, (dims, shape) in enumerate(arrays):
        if (layout := lay_out(index, dims, shape)) is None:
            return None
        layouts.append(layout)
    return Placement(choice, tuple(layouts[:count]), tuple(layouts[count:]))


@functools.lru_cache(maxsize=16384)
def placements(
    signature: Signature,
    mesh: MeshShape,
    roles: tuple[tuple[str, tuple[int, ...]], ...],
    base: Choice,
) -> tuple[Placement, ...]:
    """Every valid way to add the given axes, each in one of its roles, to the choice `base`."""
    choices: Iterable[Choice] = [base]
    for axis, allowed in roles:
        choices = [new for old in choices for new in _add(signature, old, axis, allowed, mesh)]
    placed = (place(signature, choice, mesh) for choice in choices)
    return tuple(placement for placement in placed if placement is not None)


def every_placement(
    signature: Signature, mesh: MeshShape, roles: Mapping[str, Sequence[int]] | None = None
) -> tuple[Placement, ...]:
    roles = dict.fromkeys(mesh.axes, all_roles(signature)) if roles is None else roles
    frozen = tuple((axis, tuple(allowed)) for axis, allowed in roles.items())
    return placements(signature, mesh, frozen, idle_choice(signature))


def _add(
    signature: Signature, choice: Choice, axis: str, roles: Sequence[int], mesh: MeshShape
) -> Iterator[Choice]:
    for role in roles:
        if role == IDLE:
            yield choice
            continue
        axes = choice[role]
        if role >= len(signature.factors):
            orders = [mesh.ordered((*axes, axis))]
        elif signature.factors[role].size % (mesh.ways(axes) * mesh[axis]) == 0:
            orders = [(*axes[:at], axis, *axes[at:]) for at in range(len(axes), -1, -1)]
        else:
            continue
        yield from ((*choice[:role], order, *choice[role + 1 :]) for order in orders)
