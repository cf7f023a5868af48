"""Asks one rule directly, in PartitionSpecs."""

from __future__ import annotations

import itertools
import math
from collections.abc import Iterator, Sequence
from typing import TYPE_CHECKING, Any, NamedTuple

from jax.sharding import NamedSharding, PartitionSpec

from autopar.errors import AutoparError
from autopar.exchange.reshard import reshard_steps, transfers
from autopar.ir.program import Op, Value
from autopar.layouts.layout import Layout, Shape
from autopar.layouts.mesh import MeshShape
from autopar.layouts.specs import read_pin
from autopar.spmd.examples import shape_of
from autopar.spmd.placement import Placement, every_placement, split_axes
from autopar.spmd.signature import Dims, Signature
from autopar.spmd.site import Site

if TYPE_CHECKING:
    from autopar.spmd.rule import OpTraits

Inferred = tuple[tuple[PartitionSpec, ...], tuple[Layout, ...]]
_ONE_SPEC = (PartitionSpec, NamedSharding, Layout)


class Question(NamedTuple):
    op: Op
    signature: Signature
    mesh: MeshShape
    shapes: list[Shape]  # as the caller gave them: a wrapper may reshape before the op
    exchanged: dict[Placement, float]  # what the op itself sends in each placement


def ask(
    op: Op, signature: Signature, traits: OpTraits, mesh: MeshShape, shapes: Sequence[Any]
) -> Question:
    sites = (Site(op, signature, p, mesh) for p in every_placement(signature, mesh))
    exchanged = {
        site.placement: sum(t.bytes for t in traits.exchange(site)) if traits.exchange else 0
        for site in sites
        if traits.allows is None or traits.allows(site)
    }
    return Question(op, signature, mesh, [shape_of(shape) for shape in shapes], exchanged)


def forwards(question: Question, specs: Sequence[Any]) -> Inferred:
    op, shapes = question.op, question.shapes
    given = _layouts(specs, shapes, question.mesh, f"in_specs for {op.name}")
    arriving = map(_reshaped, given, shapes, (value.shape for value in op.operands))
    return _best(question, list(arriving), forward=True)


def backwards(question: Question, specs: Sequence[Any]) -> Inferred:
    """One spec stands for all results, and results beyond the specs given are free."""
    op = question.op
    specs = [specs] * len(op.results) if isinstance(specs, _ONE_SPEC) else specs
    shapes = [value.shape for value in op.results[: max(len(specs), 1)]]
    wanted = _layouts(specs, shapes, question.mesh, f"out_specs for {op.name}")
    return _best(question, wanted, forward=False)


def _best(question: Question, given: Sequence[Layout], *, forward: bool) -> Inferred:
    """Axes stay on dimensions where some spec has them. As many are kept as can be: all that are
    wanted of the results, and those of the operands that cost nothing. Then bytes decide."""
    op, signature, mesh, shapes, exchanged = question
    offered = set(_offers(signature, given, signature.operands if forward else signature.results))

    def is_offered(placement: Placement) -> bool:
        roles = enumerate(placement.choice)
        return all((axis, slot) in offered for slot, axes in roles for axis in axes)

    def rank(placement: Placement) -> tuple[float, ...]:
        if forward:
            moves = list(zip(op.operands, given, placement.operands, strict=False))
        else:
            moves = list(zip(op.results, placement.results, given, strict=False))
        moved = sum(_moved_bytes(*move, mesh) for move in moves)
        lost = {
            axis for _, old, new in moves for axis in old.split_axes if axis not in new.used_axes
        }
        kept = {
            axis
            for factor, axes in zip(signature.factors, placement.choice, strict=False)
            for axis in axes
            if not (forward and (factor.split.exchange or axis in lost))
        }
        working = len(split_axes(signature, placement.choice))
        return -len(kept), exchanged[placement] + moved, -working, moved

    best = min(filter(is_offered, exchanged), key=rank)
    required = map(_reshaped, best.operands, (value.shape for value in op.operands), shapes)
    scalars = bool(shapes) and shapes[0] == () != op.operands[0].shape  # run as vectors of one
    results = tuple(Layout(()) if scalars else layout for layout in best.results)
    return tuple(layout.spec for layout in required), results


def _offers(
    signature: Signature, given: Sequence[Layout], arrays: Sequence[Dims]
) -> Iterator[tuple[str, int]]:
    """The slots of a Choice that each axis could take without moving to another dimension."""
    passes = range(len(signature.factors), len(signature.factors) + len(signature.linear))
    for layout, dims in zip(given, arrays, strict=False):
        for axes, factors in zip(layout.dims, dims, strict=True):
            yield from itertools.product(axes, factors)
        sums = (axis for axis, how in layout.pending if how == "sum")
        yield from itertools.product(sums, passes)


def _moved_bytes(value: Value, source: Layout, target: Layout, mesh: MeshShape) -> float:
    steps = reshard_steps(source, target, mesh)
    return sum(
        t.bytes for step in steps for t in transfers(step, value.shape, value.itemsize, mesh)
    )


def _layouts(
    specs: Sequence[Any], shapes: Sequence[Shape], mesh: MeshShape, what: str
) -> list[Layout]:
    specs = [specs] if isinstance(specs, _ONE_SPEC) else specs
    if len(specs) != len(shapes):
        raise AutoparError(f"{what}: got {len(specs)} specs for {len(shapes)} arrays.")
    return [
        spec
        if isinstance(spec, Layout)
        else read_pin(PartitionSpec() if spec is None else spec, shape, mesh, what).layout
        for spec, shape in zip(specs, shapes, strict=True)
    ]


def _reshaped(layout: Layout, old: Shape, new: Shape) -> Layout:
    """Across a wrapper's flattening, only a split of the leading dimension survives."""
    if old == new:
        return layout
    flattens = old and new and math.prod(old) == math.prod(new)
    return Layout([layout.dims[0] if flattens and dim == 0 else () for dim in range(len(new))])
