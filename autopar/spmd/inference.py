"""Asks one rule directly, in PartitionSpecs."""

from __future__ import annotations

import contextlib
import functools
import itertools
import math
from collections.abc import Callable, Iterator, Mapping, Sequence
from typing import Any, NamedTuple

import jax
import numpy as np
from jax import lax
from jax.extend.core import primitives
from jax.sharding import NamedSharding, PartitionSpec

from autopar.errors import AutoparError
from autopar.exchange.reshard import reshard_steps, transfers
from autopar.layouts.layout import Layout, Shape
from autopar.layouts.mesh import MeshShape
from autopar.layouts.specs import read_pin
from autopar.program.builder import Builder
from autopar.program.ir import Op, Origin, Value
from autopar.spmd.notation import Notation
from autopar.spmd.placement import Placement, every_placement, split_axes
from autopar.spmd.signature import Signature
from autopar.spmd.site import Site

Inferred = tuple[tuple[PartitionSpec, ...], tuple[Layout, ...]]


class Options(NamedTuple):
    op: Op
    signature: Signature
    mesh: MeshShape
    shapes: list[Shape]  # as the caller gave them: a wrapper may flatten before the op
    exchanged: dict[Placement, float]  # what the op itself sends in each placement


def options(
    op: Op, signature: Signature, behaviour: Any, mesh: MeshShape, shapes: Sequence[Any]
) -> Options:
    sites = (Site(op, signature, p, mesh) for p in every_placement(signature, mesh))
    exchanged = {
        site.placement: sum(t.bytes for t in behaviour.exchange(site)) if behaviour.exchange else 0
        for site in sites
        if behaviour.allows is None or behaviour.allows(site)
    }
    return Options(op, signature, mesh, [_shape(shape) for shape in shapes], exchanged)


def forwards(options: Options, specs: Sequence[Any]) -> Inferred:
    op, mesh = options.op, options.mesh
    given = _layouts(specs, options.shapes, mesh, f"in_specs for {op.name}")
    arriving = [
        _reshaped(layout, shape, value.shape)
        for layout, shape, value in zip(given, options.shapes, op.operands, strict=False)
    ]
    return _best(options, arriving, op.operands, forward=True)


def backwards(options: Options, specs: Sequence[Any]) -> Inferred:
    op = options.op
    specs = [specs] * len(op.results) if isinstance(specs, PartitionSpec) else specs
    shapes = [value.shape for value in op.results[: max(len(specs), 1)]]
    wanted = _layouts(specs, shapes, options.mesh, f"out_specs for {op.name}")
    return _best(options, wanted, op.results, forward=False)


def _best(
    options: Options, given: Sequence[Layout], values: Sequence[Value], *, forward: bool
) -> Inferred:
    """Axes stay on dimensions where some spec has them. As many are kept as can be without an
    exchange; then the fewest bytes decide."""
    signature, mesh = options.signature, options.mesh
    dims = signature.operands if forward else signature.results
    offered = {
        (axis, factor)
        for layout, array in zip(given, dims, strict=False)
        for axes, factors in zip(layout.dims, array, strict=True)
        for axis, factor in itertools.product(axes, factors)
    }
    offered |= {
        (axis, len(signature.factors) + group)
        for layout in given
        for axis in layout.partial
        for group in range(len(signature.linear))
    }

    def rank(placement: Placement) -> tuple[float, ...]:
        theirs = placement.operands if forward else placement.results
        sent = options.exchanged[placement]
        for ours, other, value in zip(given, theirs, values, strict=False):
            steps = (
                reshard_steps(ours, other, mesh) if forward else reshard_steps(other, ours, mesh)
            )
            sent += sum(
                t.bytes for s in steps for t in transfers(s, value.shape, value.itemsize, mesh)
            )
        plain = zip(signature.factors, placement.choice, strict=False)
        kept = sum(len(axes) for factor, axes in plain if not factor.split.exchange)
        return -kept, sent, -len(split_axes(signature, placement.choice))

    usable = (
        placement
        for placement in options.exchanged
        if all(
            (axis, slot) in offered for slot, axes in enumerate(placement.choice) for axis in axes
        )
    )
    best = min(usable, key=rank)
    required = zip(best.operands, options.op.operands, options.shapes, strict=False)
    return tuple(_reshaped(a, v.shape, shape).spec for a, v, shape in required), best.results


def _layouts(
    specs: Sequence[Any], shapes: Sequence[Shape], mesh: MeshShape, what: str
) -> list[Layout]:
    specs = [specs] if isinstance(specs, PartitionSpec | NamedSharding | Layout) else specs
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


def _shape(shape: Any) -> Shape:
    return tuple(getattr(shape, "shape", shape))


def example_op(
    name: str,
    call: Callable[..., Any] | None,
    mesh: MeshShape,
    shapes: Sequence[Any],
    attributes: Mapping[str, Any],
) -> Op:
    """Traces the op. A bare shape is float32 if the op takes that, else an integer or a bool."""
    bare = (np.float32, np.int32, np.bool_)
    dtypes = [[shape.dtype] if hasattr(shape, "dtype") else bare for shape in shapes]
    errors: list[Exception] = []
    for make in [call] if call else _makers(name):
        for attempt in sorted(itertools.islice(itertools.product(*dtypes), 3**5), key=_oddness):
            inputs = [
                Value(_shape(s), jax.dtypes.result_type(d))
                for s, d in zip(shapes, attempt, strict=True)
            ]
            builder = Builder(mesh)
            try:
                builder.call(functools.partial(make, **attributes), inputs, Origin())
            except (AutoparError, TypeError, ValueError, KeyError, AttributeError) as error:
                errors.append(error)
                continue
            with contextlib.suppress(StopIteration):
                return next(op for op in builder.ops if op.name == name)
    raise AutoparError(
        f"Cannot make {name} from the shapes {[_shape(s) for s in shapes]} and the attributes "
        f"{dict(attributes)}: {errors[0] if errors else 'JAX emits no such op for them'}"
    )


def _oddness(dtypes: Sequence[Any]) -> int:
    return sum({np.int32: 1, np.bool_: 2}.get(dtype, 0) for dtype in dtypes)


def _makers(name: str) -> Iterator[Callable[..., Any]]:
    """The op by its function in lax, or by its primitive with its exact parameters."""
    attribute = name.replace("-", "_")
    for module in (lax, lax.linalg):
        if function := getattr(module, attribute, None):
            yield function
    for module in (lax, lax.linalg, primitives):
        if primitive := getattr(module, f"{attribute}_p", None):
            yield primitive.bind


def op_from_notation(name: str, notation: Notation, shapes: Sequence[Any]) -> Op:
    """A stand-in op for a rule that is all notation. Only what can be split needs a true size."""
    operands = [Value(_shape(s), np.dtype(getattr(s, "dtype", np.float32))) for s in shapes]
    sizes: dict[str, int] = {}
    batch: Shape = ()
    for pattern, value in zip(notation.operands, operands, strict=False):
        dims, shape = list(pattern), list(value.shape)
        if ("...",) in dims:
            at, extra = dims.index(("...",)), len(shape) - len(dims) + 1
            batch = np.broadcast_shapes(batch, tuple(shape[at : at + extra]))
            del dims[at], shape[at : at + extra]
        for dim, size in zip(dims, shape, strict=False):
            if len(dim) == 1 and dim != ("_",):
                sizes[dim[0]] = max(size, sizes.get(dim[0], 1))

    def shape_of(dim: tuple[str, ...]) -> Shape:
        return batch if dim == ("...",) else (math.prod(sizes.get(name, 1) for name in dim),)

    results = [
        Value(tuple(itertools.chain(*map(shape_of, pattern))), np.dtype(np.float32))
        for pattern in notation.results
    ]
    return Op(name or "the op", operands, results)
