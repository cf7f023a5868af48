"""Matrix products in which groups of consecutive rows each meet a matrix of their own."""

from __future__ import annotations

import functools
import math
from collections.abc import Hashable, Sequence
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array, lax

from autopar.ir.program import Op, Value
from autopar.layouts.mesh import AnyMesh
from autopar.ops.grouped import choice
from autopar.ops.grouped.call import Call
from autopar.ops.grouped.primitive import grouped_matmul
from autopar.ops.primitive import with_zeros
from autopar.ops.target import Target, planned_for
from autopar.rules.contractions import name_dims, named
from autopar.spmd.examples import example
from autopar.spmd.rewriter import Rewriter
from autopar.spmd.routing import Groups
from autopar.spmd.rule import KernelUse, Padding, builtin
from autopar.spmd.signature import SUM, Label, Signature, Split, signature
from autopar.spmd.site import Site

_NUMBERS = "ragged_dot_dimension_numbers"
_SHARES = "_shares"  # of so many rows, the groups cover one on average
_UNREAD = "_unread"  # nothing reads the result's rows after the last group


class _Dims(NamedTuple):
    """Named as in any product, with g for the groups."""

    lhs: list[Label]
    rhs: list[Label]
    outer: list[Label]  # those of the sizes, before g
    result: list[Label]
    ragged: str

    @staticmethod
    def of(op: Op) -> _Dims:
        numbers = op.params[_NUMBERS]
        lhs, rhs = name_dims(op, numbers.dot_dimension_numbers)
        rhs = ["g" if dim in numbers.rhs_group_dimensions else name for dim, name in enumerate(rhs)]
        contracted, batch = ([lhs[d] for d in pair[0]] for pair in numbers.dot_dimension_numbers)
        ragged = str(lhs[numbers.lhs_ragged_dimensions[0]])
        order = [*batch, *(contracted if ragged in contracted else named("m", lhs))]
        outer = order[: order.index(ragged)] if op.operands[2].ndim > 1 else []
        result = ["g"] * (ragged in contracted) + [*batch, *named("m", lhs), *named("n", rhs)]
        return _Dims(lhs, rhs, outer, result, ragged)

    def without(self, name: Label) -> _Dims:
        lhs, rhs, outer, result = ([own for own in dims if own != name] for dims in self[:4])
        return _Dims(lhs, rhs, outer, result, self.ragged)

    def sides(self) -> tuple[list[Label], list[Label], list[Label]]:
        """The dimensions that make up the rows, with the ragged one first, the first factor's
        others, and the second factor's own."""
        like = [name for name in named(self.ragged[0], self.lhs) if name != self.ragged]
        rows: list[Label] = [self.ragged, *like]
        return rows, [name for name in self.lhs if name not in rows], [*named("n", self.rhs)]

    def numbers(self) -> lax.RaggedDotDimensionNumbers:
        def shared(letter: str) -> Any:
            names = sorted(named(letter, self.lhs), key=lambda name: int(name[1:]))
            return tuple(tuple(map(dims.index, names)) for dims in (self.lhs, self.rhs))

        groups = [dim for dim, name in enumerate(self.rhs) if name == "g"]
        ragged = [self.lhs.index(self.ragged)]
        return lax.RaggedDotDimensionNumbers((shared("k"), shared("b")), ragged, groups)


def _derive(op: Op) -> Signature:
    """A device needs all the sizes, to know where its own groups start."""
    dims, (x, y, _) = _Dims.of(op), op.operands
    sums: dict[Hashable, Split] = dict.fromkeys(named("k", dims.lhs), SUM)
    columns = math.prod(y.shape[dims.rhs.index(name)] for name in named("n", dims.rhs))
    return signature(
        op,
        [dims.lhs, dims.rhs, [*dims.outer, None]],
        [dims.result],
        sums | ({"g": SUM} if "g" in dims.rhs else {}),
        linear=[[0], [1]],
        flops=2.0 * x.size * columns / op.params.get(_SHARES, 1),
    )


def _allows(site: Site) -> bool:
    """A range of rows meets few ranges of groups, so splitting both would leave devices idle."""
    return not (site.axes("g") and site.axes(_Dims.of(site.op).ragged))


def _local(site: Site, x: Array, y: Array, sizes: Array) -> Array:
    return _each_block(site, _Dims.of(site.op), x, y, sizes)


def _each_block(site: Site, dims: _Dims, x: Array, y: Array, sizes: Array) -> Array:
    """One product for each vector of sizes, as that is the form for which there are kernels."""
    if not dims.outer:
        return _one_block(site, dims, x, y, sizes)
    name = dims.outer[0]

    def block(index: Array | int) -> Array:
        operands = (
            lax.dynamic_index_in_dim(array, index, own.index(name), False) if name in own else array
            for array, own in zip((x, y, sizes), dims[:3], strict=True)
        )
        return _each_block(site, dims.without(name), *operands)

    def write(index: Array, stack: Array) -> Array:
        return jnp.asarray(lax.dynamic_update_index_in_dim(stack, block(index), index, 0))

    if name in dims.result:
        if len(sizes) == 1:
            return jnp.expand_dims(block(0), dims.result.index(name))
        like = jax.eval_shape(block, 0)
        x, y, zeros = with_zeros(x, y, (len(sizes), *like.shape), like.dtype)
        stack = lax.fori_loop(0, len(sizes), write, zeros)
        return jnp.moveaxis(stack, 0, dims.result.index(name))
    total: Array = block(0)
    if len(sizes) > 1:
        dtype = total.dtype
        wide = np.dtype(np.float32) if jnp.issubdtype(dtype, jnp.floating) else dtype
        wide = max(dtype, wide, key=lambda each: each.itemsize)
        total = lax.fori_loop(
            1, len(sizes), lambda i, sum: sum + block(i).astype(wide), total.astype(wide)
        ).astype(dtype)
    return total


def _one_block(site: Site, dims: _Dims, x: Array, y: Array, sizes: Array) -> Array:
    primitive, along = site.op.primitive, dims.lhs.index(dims.ragged)
    assert primitive is not None
    params = {name: value for name, value in site.op.params.items() if name[0] != "_"}
    params |= {_NUMBERS: dims.numbers(), "out_sharding": None}
    product = functools.partial(primitive.bind, **params)
    if call := _call(site):
        plain = functools.partial(_as_matrices, call, dims)
        product = functools.partial(lax.platform_dependent, tpu=product, default=plain)
    if not (axes := site.axes("g") or site.axes(dims.ragged)):
        return jnp.asarray(product(x, y, sizes))
    rows, sizes = x.shape[along], sizes.astype(np.int32)
    edges = jnp.cumulative_sum(sizes, include_initial=True, dtype=np.int32)
    if not site.axes("g"):
        return jnp.asarray(
            product(x, y, jnp.diff(jnp.clip(edges - lax.axis_index(axes) * rows, 0, rows)))
        )
    count = len(sizes) // site.ways("g")
    edges = lax.dynamic_slice_in_dim(
        jnp.clip(edges, 0, rows), lax.axis_index(axes) * count, count + 1
    )
    # A product's first group starts at its first row.
    x = jnp.roll(x, -edges[0], along)
    if dims.ragged in dims.rhs:
        y = jnp.roll(y, -edges[0], dims.rhs.index(dims.ragged))
    result = jnp.asarray(product(x, y, jnp.diff(edges)))
    if dims.ragged not in dims.result:
        return result
    along = dims.result.index(dims.ragged)
    # A kernel need not write the rows past its last group.
    is_mine = lax.broadcasted_iota(np.int32, result.shape, along) < edges[-1] - edges[0]
    return jnp.roll(lax.select(is_mine, result, jnp.zeros_like(result)), edges[0], along)


def _call(site: Site) -> Call | None:
    """One block's. None for what is left to XLA, which except on a TPU multiplies every row by
    every group's matrix."""
    op, dims = site.op, _Dims.of(site.op)
    sizes = dict(zip(dims.lhs, site.operand_shape(0), strict=True))
    sizes |= zip(dims.rhs, site.operand_shape(1), strict=True)
    groups = site.operand_shape(2)[-1] // site.ways("g")
    room = op.params.get(_SHARES, 1) * site.ways("g")
    for name in dims.outer:
        dims = dims.without(name)
    is_plain = op.params.get("group_offset") is None and not named("b", dims.lhs)
    if not (is_plain and all(sizes.values()) and (groups > 2 or room > 1)):
        return None
    rows, k, n = (math.prod(sizes[name] for name in side) for side in dims.sides())
    x, y, result = (value.dtype for value in (*op.operands[:2], *op.results))
    contracts, zeroes = dims.ragged in dims.rhs, not op.params.get(_UNREAD)
    call = Call(rows, k, n, groups, contracts, (x, y, result), op.params["precision"], room, zeroes)
    return call._replace(transposed=not contracts and dims.rhs[-1] in dims.lhs)


def _as_matrices(call: Call, dims: _Dims, x: Array, y: Array, sizes: Array) -> Array:
    (rows, k, n), (first, second, _) = dims.sides(), call.operands()
    extents = dict(zip((*dims.lhs, *dims.rhs, "g"), (*x.shape, *y.shape, len(sizes)), strict=True))
    order, made = (rows + n, ["g", *k, *n]) if call.contracts else (["g", *k, *n], rows + n)
    order = ["g", *n, *k] if call.transposed else order
    x = x.transpose([*map(dims.lhs.index, rows + k)]).reshape(first.shape)
    y = y.transpose([*map(dims.rhs.index, order)]).reshape(second.shape)
    sizes = sizes.astype(np.int32) * (call.rows // extents[dims.ragged])
    result = grouped_matmul(call, x, y, sizes).reshape([extents[name] for name in made])
    return result.transpose([*map(made.index, dims.result)])


def _kernel(site: Site, platform: str, name: str, mesh: AnyMesh | None) -> KernelUse:
    """Without a mesh, the kernel is judged by shapes and the hardware's name, and not tried."""
    if platform == "tpu":
        return KernelUse("XLA's own")
    if not (call := _call(site)):
        groups = site.operand_shape(2)[-1] // site.ways("g")
        reason = "no kernel takes its dimensions" if groups > 2 else None
        return KernelUse("a dense matmul", reason, max(groups, 1))
    if platform == "cpu":
        return KernelUse("tiles")
    kernel, reason = choice.foresee(call, planned_for(platform, name, mesh), mesh is not None)
    slowdown, moved, launches = choice.work(kernel, call)
    blocks = math.prod(site.operand_shape(2)[:-1])
    # Each block reads all the matrices, or adds to all their sums in float32.
    again = (blocks - 1) * call.groups * call.k * call.n * (12 if call.contracts else 2)
    return KernelUse(kernel, reason, slowdown, blocks * moved + again, blocks * launches)


def _in_use(op: Op) -> list[float]:
    dims, share = _Dims.of(op), 1 / op.params.get(_SHARES, 1)
    return [share if dims.ragged in own else 1 for own in dims[:4]]


def _scratch(site: Site, platform: str) -> int:
    """The kernel's own, the blocks' sum in float32, and copies of one block's rows: cut out of the
    others, or rolled to where the device's groups start."""
    dims, (x, y, _), (result,) = _Dims.of(site.op), site.op.operands, site.op.results
    contracts, made = dims.ragged in dims.rhs, math.prod(site.result_shape())
    blocks = max(math.prod(site.operand_shape(2)[:-1]), 1)
    call = _call(site) if platform != "tpu" else None
    own = call and choice.scratch_bytes(choice.foresee(call, Target(platform), False).kernel, call)
    sums = 4 * made * (contracts and blocks > 1)
    other = math.prod(site.operand_shape(1)) * y.itemsize if contracts else made * result.itemsize
    rows = (math.prod(site.operand_shape()) * x.itemsize + other) // blocks
    return (own or 0) + sums + rows * ((blocks > 1) + bool(site.axes("g")))


def _part(op: Op) -> Groups | None:
    """If the first dimension is the ragged one, and nothing is batched."""
    dims = _Dims.of(op)
    if dims.outer or named("b", dims.lhs) or dims.lhs[0] != dims.ragged:
        return None
    contracts = dims.ragged in dims.rhs
    if contracts and not named("k", dims.rhs) == [dims.ragged] == dims.rhs[:1]:
        return None
    return Groups(contracts, functools.partial(_in_blocks, op))


def _in_blocks(op: Op, rewriter: Rewriter, x: Value, y: Value, sizes: Value, zeroes: bool) -> Value:
    """The blocks come just before the rows, and the shares are a batch dimension."""
    dims, shape, (*shares, blocks, count) = _Dims.of(op), op.results[0].shape, sizes.shape
    batch: list[Label] = ["b0"] * len(shares)

    def reshaped(value: Value, shape: Sequence[int]) -> Value:
        return rewriter.call(lambda array: array.reshape(shape), [value], op.origin)[0]

    if dims.ragged in dims.rhs:
        lhs, rhs = ([*batch, "k0", "k1", *own[1:]] for own in dims[:2])
        dims, made = dims._replace(lhs=lhs, rhs=rhs, ragged="k1"), (count, *shares, *shape[1:])
    else:
        at = dims.rhs.index("g")
        y = reshaped(y, (*y.shape[:at], *shares, count, *y.shape[at + 1 :]))
        rhs = [*dims.rhs[:at], *batch, *dims.rhs[at:]]
        dims = dims._replace(lhs=[*batch, "m", *dims.lhs], rhs=rhs)
        made = (*shares, blocks, shape[0] // blocks, *shape[1:])
    new = op.copy([x, y, sizes], [Value(made, op.results[0].dtype)])
    new.params = op.params | {_NUMBERS: dims.numbers(), _SHARES: math.prod(shares)}
    new.params |= {} if zeroes else {_UNREAD: True}
    new.operand_pin = new.result_pin = None
    (result,) = rewriter.add(new)
    if not shares or "g" in dims.rhs:
        return result
    return rewriter.call(lambda z: z.swapaxes(0, 1).reshape(shape), [result], op.origin)[0]


def _has_no_position(op: Op, factor: Hashable) -> bool:
    return factor not in ("g", _Dims.of(op).ragged)


_BY_ROWS = lax.RaggedDotDimensionNumbers((((1,), (1,)), ((), ())), (0,), (0,))

RULES = {
    "ragged_dot_general": builtin(
        example("4 6, 2 6 8, 2 -> 4 8", ragged_dot_dimension_numbers=_BY_ROWS),
        _derive,
        local=_local,
        allows=_allows,
        kernel=_kernel,
        in_use=_in_use,
        scratch=_scratch,
        routing=_part,
        pieces=Padding(allows=_has_no_position),
    ),
}
