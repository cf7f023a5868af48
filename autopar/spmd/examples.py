"""Makes one op from shapes and attributes, so that its rule can be asked or shown."""

from __future__ import annotations

import functools
import itertools
import math
from collections.abc import Callable, Iterator, Mapping, Sequence
from dataclasses import dataclass
from typing import Any

import jax
import numpy as np
from jax import lax
from jax.extend.core import Primitive, primitives

from autopar.errors import AutoparError
from autopar.ir.builder import Builder
from autopar.ir.program import Op, Origin, Program, Value
from autopar.layouts.layout import Shape
from autopar.layouts.mesh import MeshShape
from autopar.spmd.notation import REST, Notation, solve_sizes

_GUESSES = (np.float32, np.int32, np.bool_, np.complex64, np.uint32)  # for a bare shape, in order
_MOST_MIXTURES = 64


@dataclass(frozen=True)
class Example:
    """A typical op, from which its rule's notation is derived. It is never run."""

    shapes: str
    params: tuple[tuple[str, Any], ...]
    dtype: Any
    regions: tuple[str, ...]

    def __call__(self, name: str) -> Op:
        dtype = (
            jax.random.key_dtype("threefry2x32") if self.dtype == "key" else np.dtype(self.dtype)
        )

        def sides(shapes: str) -> Iterator[list[Value]]:
            for side in shapes.split("->"):
                arrays = side.split(",") if side.strip() else []
                yield [
                    Value(tuple(map(int, array.strip(" ()").split())), dtype) for array in arrays
                ]

        regions = tuple(Program(xs, [], ys) for xs, ys in map(sides, self.regions))
        operands, results = sides(self.shapes)
        return Op(name, operands, results, dict(self.params), regions=regions)


def example(
    shapes: str, /, *, of: Any = np.float32, regions: Sequence[str] = (), **params: Any
) -> Example:
    """`shapes` and each region's are as in "8 4, 4 -> ()". All arrays are `of` one dtype."""
    return Example(shapes, tuple(params.items()), of, tuple(regions))


def shape_of(given: Any) -> Shape:
    shape = getattr(given, "shape", given)
    if not isinstance(shape, tuple | list):
        raise AutoparError(
            f"shapes needs one shape for each operand, as in [(8, 16)], but holds {given!r}."
        )
    return tuple(shape)


def traced_op(
    name: str,
    call: Callable[..., Any] | None,
    mesh: MeshShape,
    shapes: Sequence[Any],
    attributes: Mapping[str, Any],
) -> Op:
    """`call` is the function that makes the op, if neither lax nor its primitive will do."""
    errors: list[Exception] = []
    sizes = [shape_of(shape) for shape in shapes]
    for dtypes, make in itertools.product(_dtypes(shapes), list(_makers(name, call))):
        builder = Builder(mesh)
        try:
            inputs = list(map(Value, sizes, dtypes))
            builder.call(functools.partial(make, **attributes), inputs, Origin())
        except Exception as error:  # a primitive checks its parameters in any way it likes
            errors.append(error)
        else:
            if op := next((op for op in builder.ops if op.name == name), None):
                return op
    raise AutoparError(
        f"Cannot make {name} from the shapes {sizes} and the attributes {dict(attributes)}: "
        f"{errors[0] if errors else 'JAX emits no such op for them. Plan a function instead.'}"
    )


def _dtypes(shapes: Sequence[Any]) -> Iterator[list[Any]]:
    """Likely dtypes first: all the same, then floats with more and more others among them."""
    bare = [i for i, shape in enumerate(shapes) if not hasattr(shape, "dtype")]
    guesses: list[dict[int, Any]] = [dict.fromkeys(bare, dtype) for dtype in _GUESSES]
    mixed = (
        dict.fromkeys(chosen, dtype)
        for count in range(1, len(bare))
        for dtype in (np.int32, np.bool_)
        for chosen in itertools.combinations(bare[::-1], count)
    )
    guesses += itertools.islice(mixed, _MOST_MIXTURES)
    for guess in guesses if bare else [{}]:
        given = (getattr(s, "dtype", guess.get(i, np.float32)) for i, s in enumerate(shapes))
        yield [jax.dtypes.canonicalize_dtype(dtype, allow_extended_dtype=True) for dtype in given]


def _makers(name: str, call: Callable[..., Any] | None) -> Iterator[Callable[..., Any]]:
    """The op by a function, or by its primitive with its exact parameters."""
    attribute = name.replace("-", "_")
    functions = (call, getattr(lax, attribute, None), getattr(lax.linalg, attribute, None))
    yield from filter(None, functions)
    exported = (p for module in (lax, lax.linalg, primitives) for p in vars(module).values())
    yield from {p.bind for p in exported if isinstance(p, Primitive) and p.name == name}


def described_op(name: str, notation: Notation, shapes: Sequence[Any]) -> Op:
    """A stand-in op for a rule that is all notation. Only what can be split needs a true size."""
    operands = [Value(shape_of(s), np.dtype(getattr(s, "dtype", np.float32))) for s in shapes]
    named: list[tuple[tuple[str, ...], int]] = []
    batch: Shape = ()
    for pattern, value in zip(notation.operands, operands, strict=False):
        dims, shape = list(pattern), list(value.shape)
        if REST in dims:
            at, extra = dims.index(REST), len(shape) - len(dims) + 1
            batch = np.broadcast_shapes(batch, tuple(shape[at : at + extra]))
            del dims[at], shape[at : at + extra]
        named += zip(dims, shape, strict=False)
    sizes = solve_sizes(named)

    def spell_out(dim: tuple[str, ...]) -> Shape:
        return batch if dim == REST else (math.prod(sizes.get(name, 1) for name in dim),)

    dtype = operands[0].dtype if operands else np.dtype(np.float32)
    results = [Value(sum(map(spell_out, pattern), ()), dtype) for pattern in notation.results]
    return Op(name or "the op", operands, results)
