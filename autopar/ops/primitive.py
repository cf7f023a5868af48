"""The one constructor behind every op: a Primitive that stays a single equation until lowering."""

import operator
from collections.abc import Callable, Collection, Mapping, Sequence
from functools import partial
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array, lax
from jax.core import ShapedArray
from jax.extend.core import Primitive
from jax.interpreters import batching, mlir, xla
from jax.sharding import ManualAxisType, NamedSharding, PartitionSpec
from jax.typing import ArrayLike

from autopar.errors import AutoparError

Params = Mapping[str, Any]
Operands = Sequence[Array]
Lift = Callable[[Operands, Params], tuple[Operands, Params]]


class BuiltIn(Primitive):
    """One of autopar's own primitives, which the built-in rule of its name is for."""


def shift_axis(operands: Operands, params: Params) -> tuple[Operands, Params]:
    """Account for a new leading dimension in an op whose only positional param is `axis`."""
    return operands, {**params, "axis": params["axis"] + 1} if "axis" in params else params


def define(
    name: str,
    compute: Callable[..., Any] | None,
    result_types: Callable[..., Any],
    *,
    multiple_results: bool = False,
    lift: Lift = shift_axis,
    broadcasts: Callable[[Operands, Params], Collection[int]] = lambda *_: (),
    on_cpu: Callable[..., Any] | None = None,
    built_in: bool = True,
) -> Primitive:
    """Make a primitive that runs eagerly, lowers and batches.

    Args:
        compute: the op in ordinary JAX, `(*operands, **params)`. None leaves the lowering to the
            caller.
        result_types: the same function on types. Deriving each result from an operand with
            `like` keeps its sharding and its varying mesh axes.
        lift: the operands and params of the op once every operand has a new leading dimension.
        broadcasts: which operands may have size 1 there, where vmap does not map them.
        on_cpu: takes the place of `compute` on CPU.
    """
    primitive = (BuiltIn if built_in else Primitive)(name)
    primitive.multiple_results = multiple_results
    primitive.def_impl(partial(xla.apply_primitive, primitive))
    primitive.def_abstract_eval(result_types)
    if compute is not None:
        mlir.register_lowering(primitive, partial(lower, compute))
    if on_cpu is not None:
        mlir.register_lowering(primitive, partial(lower, on_cpu), platform="cpu")

    def batch(mapped: Any, operands: Operands, dims: Sequence[int | None], **params: Any) -> Any:
        dim = None if all(d is None for d in dims) else 0
        if dim == 0:
            shared = broadcasts(operands, params)
            leading = [
                x[None]
                if d is None and i in shared
                else batching.bdim_at_front(x, d, mapped.size, mapped.explicit_mesh_axis)
                for i, (x, d) in enumerate(zip(operands, dims, strict=True))
            ]
            operands, lifted = lift(leading, params)
            params = dict(lifted)
        results = bind(primitive, *operands, **params)
        return results, [dim] * len(results) if multiple_results else dim

    batching.fancy_primitive_batchers[primitive] = batch
    return primitive


def lower(
    compute: Callable[..., Any], context: mlir.LoweringRuleContext, *values: Any, **params: Any
) -> Any:
    """Lower `compute` free of sharding types, which the op's own result types have settled."""
    types: list[Any] = [*context.avals_in, *context.avals_out]
    mesh = next((t.sharding.mesh for t in types if t.sharding.mesh.explicit_axes), None)

    def run(*operands: Array) -> list[Array]:
        return jax.tree.leaves(compute(*operands, **params))

    def run_on_auto_axes(*operands: Array) -> Any:
        assert mesh is not None
        shardings = [NamedSharding(mesh, t.sharding.spec) for t in context.avals_out]
        with jax.sharding.use_abstract_mesh(mesh):
            auto = jax.sharding.auto_axes(run, axes=mesh.explicit_axes, out_sharding=shardings)
            return auto(*operands)

    plain = [t.update(weak_type=False, manual_axis_type=ManualAxisType()) for t in context.avals_in]
    rule = mlir.lower_fun(run if mesh is None else run_on_auto_axes)
    return rule(context.replace(avals_in=plain), *values)


def bind(primitive: Primitive, *operands: Array, **params: Any) -> Any:
    """Apply `primitive`. Inside shard_map, first make all operands vary over the same axes."""
    varying = [jax.typeof(x).manual_axis_type.varying for x in operands]
    union = frozenset().union(*varying)
    together = [
        lax.pcast(x, tuple(sorted(union - own)), to="varying")
        for x, own in zip(operands, varying, strict=True)
    ]
    return primitive.bind(*together, **params)


def like(
    source: ShapedArray,
    shape: Sequence[int] | None = None,
    dtype: Any = None,
    spec: Sequence[Any] | None = None,
) -> ShapedArray:
    """The type of `source`, with the given parts replaced."""
    sharding = source.sharding
    if spec is not None:
        sharding = sharding.update(spec=sharding.spec.update(partitions=tuple(spec)))
    result: ShapedArray = source.update(shape, dtype, weak_type=False, sharding=sharding)
    return result


def spec_of(x: Any) -> list[Any]:
    """The explicit mesh axes of each dimension of a type."""
    partitions = x.sharding.spec.partitions
    return [*partitions, *[None] * (x.ndim - len(partitions))]


def whole_along(x: Array, axis: int) -> Array:
    """`x`, gathered along `axis` if its type says that an Explicit mesh axis splits it there."""
    aval = jax.typeof(x)
    spec = spec_of(aval)
    if spec[axis] is None:
        return x
    spec[axis] = None
    whole: Array = jax.sharding.reshard(x, NamedSharding(aval.sharding.mesh, PartitionSpec(*spec)))
    return whole


def widened(dtype: Any) -> Any:
    """The type to accumulate in: float32, or `dtype` if that is wider."""
    return dtype if jnp.dtype(dtype).itemsize >= 4 else jnp.dtype(jnp.float32)


def as_array(op: str, name: str, x: ArrayLike) -> Array:
    try:
        return jnp.asarray(x)
    except (TypeError, ValueError) as error:
        raise AutoparError(f"{op}: {name} must be an array, not {type(x).__name__}.") from error


def as_real(op: str, x: ArrayLike) -> Array:
    x = as_array(op, "x", x)
    if not any(jnp.issubdtype(x.dtype, kind) for kind in (jnp.floating, jnp.integer, jnp.bool)):
        raise AutoparError(f"{op}: x is {x.dtype}, which has no order. Pass real numbers.")
    return x


def as_int(op: str, name: str, value: Any) -> int:
    try:
        return operator.index(value)
    except TypeError as error:
        raise AutoparError(
            f"{op}: {name} must be a Python int, not {value!r}. Under jit, make it static."
        ) from error


def as_flag(op: str, name: str, value: Any) -> bool:
    if not isinstance(value, bool | np.bool_):
        raise AutoparError(f"{op}: {name} must be True or False, not {value!r}.")
    return bool(value)


def as_axis(op: str, axis: Any, shape: Sequence[int]) -> int:
    """`axis` counted from the front. A 0-D value has the one axis of a vector."""
    index, rank = as_int(op, "axis", axis), max(len(shape), 1)
    if not -rank <= index < rank:
        raise AutoparError(
            f"{op}: axis {index} is out of range for shape {tuple(shape)}. "
            f"Use an axis from {-rank} to {rank - 1}."
        )
    return index % rank


def with_zeros(x: Array, y: Array, shape: Sequence[int], dtype: Any) -> tuple[Array, Array, Array]:
    """A product's operands, and zeros to collect it in that cannot be made before them. XLA would
    make all of a layer's zeros at its start, and hold them."""
    x, y, zero = lax.optimization_barrier((x, y, jnp.zeros((), dtype)))
    return x, y, lax.broadcast(zero, shape)


def uninitialised(shape: Sequence[int], dtype: Any) -> Array:
    """On a GPU. A TPU's compiler sees by itself that the zeros are never read."""
    empty, zeros = (partial(make, tuple(shape), dtype) for make in (lax.empty, jnp.zeros))
    made: Array = lax.platform_dependent(cuda=empty, rocm=empty, default=zeros)
    return made
