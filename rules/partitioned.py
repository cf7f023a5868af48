"""Ops made with JAX's `custom_partitioning`.

The sharding rule says which splits to consider. But it is the `partition` callback that JAX holds
to be right, and many rules promise more than their callback does. So a placement counts only if the
callback takes it as it is, and then the callback's own per-device code runs.
"""

from __future__ import annotations

import functools
import math
from collections.abc import Callable, Hashable, Iterator, Sequence
from typing import Any, NamedTuple

import jax
from jax import Array
from jax.experimental.custom_partitioning import BATCHING, SdyShardingRule, custom_partitioning
from jax.extend.core import jaxpr_as_fun
from jax.extend.mlir import ir
from jax.interpreters import mlir
from jax.sharding import AbstractMesh, AxisType, NamedSharding

from autopar.errors import AutoparError
from autopar.exchange.transfer import Transfer
from autopar.ir.context import traced_mesh
from autopar.ir.program import Op, Program, Value
from autopar.ir.promotion import standard_promotion
from autopar.ir.trace import inlined
from autopar.layouts.layout import Layout
from autopar.layouts.mesh import MeshShape
from autopar.layouts.specs import read_pin
from autopar.rules import control, manual
from autopar.spmd.examples import example
from autopar.spmd.graph import expected_runs
from autopar.spmd.placement import Placement, every_placement, split_axes
from autopar.spmd.rule import builtin
from autopar.spmd.signature import (
    EXCHANGE,
    Signature,
    Split,
    signature,
    whole_signature,
    with_minor_factors,
)
from autopar.spmd.site import Site

Dims = list[list[str]]


class _PerDevice(NamedTuple):
    run: Callable[..., Any]
    sent: list[Transfer]


def _parsed(text: str, **options: Any) -> SdyShardingRule:
    """JAX exports its parser only in this way."""
    holder = custom_partitioning(None)
    holder.def_partition(None, sharding_rule=text, **options)
    assert isinstance(holder.sharding_rule, SdyShardingRule)
    return holder.sharding_rule


def _follows_its_rule(op: Op) -> bool:
    """Effects must happen once, and the callback knows nothing of a user's shard_map around it."""
    params = op.params
    has_rule = params["sharding_rule"] is not None and params["decode_shardings"]
    has_effects = "call" in params and params["call"].effects  # the rule's example has no function
    return has_rule and not (op.origin.manual or has_effects)


def _sharding_rule(op: Op) -> SdyShardingRule:
    rule = op.params["sharding_rule"]
    if callable(rule):
        with mlir.make_ir_context(), ir.Location.unknown():
            types = ([_ir_type(value) for value in side] for side in (op.operands, op.results))
            rule = rule(*op.params["static_args"], traced_mesh(op.origin), *types)
    rule, options = rule if isinstance(rule, tuple | list) else (rule, {})
    return rule if isinstance(rule, SdyShardingRule) else _parsed(rule, **options)


def _ir_type(value: Value) -> Any:
    return ir.RankedTensorType.get(value.shape, mlir.dtype_to_ir_type(value.dtype))


def _spelled_out(op: Op, mappings: Sequence[Any], values: Sequence[Value]) -> list[Dims]:
    """Each dimension's factors, with one for every dimension that a leading `...` stands for."""
    arrays = []
    for mapping, value in zip(mappings, values, strict=False):
        dims = [[dim] if isinstance(dim, str) else list(dim) for dim in mapping]
        if dims and (group := dims[0][0]).startswith(BATCHING):
            count = value.ndim - len(dims) + 1
            dims[:1] = [[f"...{group[1:] or 0}.{dim}"] for dim in range(count)]
        arrays.append(dims)
    if len(mappings) != len(values) or [*map(len, arrays)] != [value.ndim for value in values]:
        raise AutoparError(
            f"The sharding_rule of {op} has {tuple(mappings)} for the arrays {list(values)}. "
            "Name each dimension of each array, or start with '...'."
        )
    return arrays


def _signature(op: Op) -> Signature:
    """The callback's code completes its own sums and sends its own halos."""
    if not _follows_its_rule(op):
        return whole_signature(op)
    rule = _sharding_rule(op)
    operands = _spelled_out(op, rule.operand_mappings, op.operands)
    results = _spelled_out(op, rule.result_mappings, op.results)
    dims = [dim for array in (*operands, *results) for dim in array]
    shape = [size for value in (*op.operands, *op.results) for size in value.shape]
    sizes = dict(rule.factor_sizes)
    for dim, size in zip(dims, shape, strict=True):
        if len(dim) == 1:
            sizes[dim[0]] = math.gcd(sizes.get(dim[0], 0), size or 1)

    given = {name for array in operands for dim in array for name in dim}
    kept = given.intersection(*({name for dim in array for name in dim} for array in results))
    summed = (given - kept) | set(rule.reduction_factors)
    sends = summed | set(rule.permutation_factors)
    # `place` leaves the order within such a dimension to the op, and a callback expects blocks.
    minor = {name for dim in dims if sends.intersection(dim) for name in dim[1:]}
    whole = with_minor_factors({*rule.need_replication_factors, *minor}, dims)

    def labels(arrays: list[Dims]) -> list[Dims]:
        return [[[name for name in dim if name not in whole] for dim in array] for array in arrays]

    used: dict[Hashable, int] = {name: size for name, size in sizes.items() if name not in whole}
    flops = 2.0 * math.prod(sizes.values()) if summed and len(operands) > 1 else 0.0
    splits: dict[Hashable, Split] = dict.fromkeys(sends, EXCHANGE)
    return signature(op, labels(operands), labels(results), splits, sizes=used, flops=flops)


@functools.lru_cache(maxsize=1024)
def _per_device(op: Op, placement: Placement, mesh: MeshShape) -> _PerDevice | None:
    """None if the callback asks for other layouts than these."""
    params, values = op.params, (*op.operands, *op.results)
    count, layouts = len(op.operands), (*placement.operands, *placement.results)
    operands, results = params["in_tree"], params["out_tree"]
    devices = AbstractMesh(tuple(mesh.values()), tuple(mesh), (AxisType.Auto,) * len(mesh))
    offered = [
        jax.ShapeDtypeStruct(x.shape, x.dtype, sharding=NamedSharding(devices, layout.spec))
        for x, layout in zip(values, layouts, strict=True)
    ]
    blocks = [
        Value(layout.local_shape(x.shape, mesh), x.dtype)
        for x, layout in zip(values, layouts, strict=True)
    ]
    _, fn, given, taken = params["partition"](
        *params["static_args"],
        devices,
        operands.unflatten(offered[:count]),
        results.unflatten(offered[count:]),
    )
    asked = zip(
        (*operands.flatten_up_to(taken), *results.flatten_up_to(given)), values, strict=True
    )
    if tuple(read_pin(sharding, x.shape, mesh, str(op)).layout for sharding, x in asked) != layouts:
        return None

    def run(*arrays: Array) -> list[Array]:
        return jax.tree.leaves(fn(*operands.unflatten(arrays)))

    inside = devices.update_axis_types(dict.fromkeys(mesh, AxisType.Manual))
    with jax.sharding.use_abstract_mesh(inside), standard_promotion():
        types = (jax.ShapeDtypeStruct(x.shape, x.dtype) for x in blocks[:count])
        closed = jax.make_jaxpr(run, axis_env=list(mesh.items()))(*types)
        body = inlined(closed, blocks[:count], op.origin, mesh)
    if [(y.shape, y.dtype) for y in body.outputs] != [(y.shape, y.dtype) for y in blocks[count:]]:
        return None
    return _PerDevice(run, list(_sent_by(body, mesh)))


def _sent_by(block: Program, mesh: MeshShape, times: float = 1) -> Iterator[Transfer]:
    for op in block.ops:
        for region in op.regions:
            runs = expected_runs(op, control.RULES[op.name].traits)
            yield from _sent_by(region, mesh, times * runs)
        if (rule := manual.RULES.get(op.name)) and (exchange := rule.traits.exchange):
            sides = (
                tuple(Layout.whole(x.ndim) for x in side) for side in (op.operands, op.results)
            )
            site = Site(op, Signature((), (), (), ()), Placement((), *sides), mesh)
            yield from (sent._replace(bytes=sent.bytes * times) for sent in exchange(site))


def _code(site: Site) -> _PerDevice | None:
    """None where nothing is split, or where the callback does not take the placement."""
    if not split_axes(site.signature, site.placement.choice):
        return None
    try:
        code = _per_device(site.op, site.placement, site.mesh)
    except Exception:  # callbacks refuse a layout with errors of any kind
        return None
    owing = (factor.name for factor in site.signature.factors if factor.split.exchange)
    used = {axis for sent in code.sent for axis in sent.axes} if code else set()
    return code if all(used.issuperset(site.axes(name)) for name in owing) else None


def _allows(site: Site) -> bool:
    return not split_axes(site.signature, site.placement.choice) or _code(site) is not None


def _exchange(site: Site) -> list[Transfer]:
    return code.sent if (code := _code(site)) else []


def _local(site: Site, *operands: Array) -> Any:
    return (code.run if (code := _code(site)) else site.bind)(*operands)


def _plain_function(op: Op, mesh: MeshShape) -> Callable[..., Any] | None:
    """An op that does not say how to split it here is split as the function that it wraps."""
    derived = _signature(op)
    if any(_code(Site(op, derived, each, mesh)) for each in every_placement(derived, mesh)):
        return None
    plain: Callable[..., Any] = jaxpr_as_fun(op.params["call"])
    return plain


RULES = {
    "custom_partitioning": builtin(
        example(
            "4 8 -> 4 8",
            sharding_rule=_parsed("b n -> b n", need_replication_factors=("n",)),
            decode_shardings=True,
        ),
        _signature,
        local=_local,
        exchange=_exchange,
        allows=_allows,
        definition=_plain_function,
    )
}
