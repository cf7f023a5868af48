"""Names the dimensions of arrays, and keeps those names through transposes and reshapes."""

from __future__ import annotations

import itertools
import math
from collections.abc import Iterable, Sequence
from typing import NamedTuple

import jax.numpy as jnp
from jax import Array

from autopar.analysis.copies import Copies
from autopar.ir.program import Op, Value
from autopar.spmd.graph import Graph, pin_of
from autopar.spmd.rule import OpTraits


class NotAttention(Exception):
    """Why the code must stay as it is written, in words that follow "stays as written:"."""


TANGLED = "its dimensions are mixed in a way that a kernel cannot follow"


class Part(NamedTuple):
    """Of a named dimension: the digits of its index from stride `low` up to stride `high`."""

    name: str
    low: int
    high: int

    def overlaps(self, other: Part) -> bool:
        return self.name == other.name and self.low < other.high and other.low < self.high


Dim = tuple[Part, ...]  # major first
Dims = tuple[Dim, ...]


class View(NamedTuple):
    value: Value
    dims: Dims


def whole(name: str, size: int) -> Dim:
    return (Part(name, 1, size),) if size > 1 else ()


def parts(dims: Iterable[Dim]) -> list[Part]:
    return [part for dim in dims for part in dim]


def size_of(some: Iterable[Part]) -> int:
    return math.prod(part.high // part.low for part in some)


def names(dims: Iterable[Dim]) -> set[str]:
    return {part.name for part in parts(dims)}


def merged(some: Iterable[Part]) -> Dim:
    found: list[Part] = []
    for part in some:
        joins = found and (found[-1].name, found[-1].low) == (part.name, part.high)
        found.append(found.pop()._replace(low=part.low) if joins else part)
    return tuple(found)


def reshaped(dims: Iterable[Dim], shape: Sequence[int]) -> Dims:
    pending, found = list(merged(parts(dims)))[::-1], []
    for size in shape:
        own = []
        while size > 1:
            part = pending.pop()
            if size % size_of([part]):
                if size_of([part]) % size:
                    raise NotAttention(TANGLED)
                pending.append(part._replace(high=part.high // size))
                part = part._replace(low=part.high // size)
            own.append(part)
            size //= size_of([part])
        found.append(tuple(own))
    return tuple(found)


def refined(dims: Sequence[Dim], *others: Sequence[Dim]) -> list[list[Part]]:
    """With each part cut wherever one of the others is."""
    every = [part for each in (dims, *others) for part in parts(each)]

    def cut(part: Part) -> list[Part]:
        ends = {end for x in every if x.name == part.name for end in (x.low, x.high)}
        inside = sorted((end for end in ends if part.low <= end <= part.high), reverse=True)
        if any(high % low for high, low in itertools.pairwise(inside)):
            raise NotAttention(TANGLED)
        return [Part(part.name, low, high) for high, low in itertools.pairwise(inside)]

    return [[piece for part in dim for piece in cut(part)] for dim in dims]


def arranged(x: Array, dims: Dims, wanted: Sequence[Dim]) -> Array:
    """With these dimensions. One of which `x` has no part gets size 1, and other parts repeat."""
    have, want = refined(dims, wanted), refined(wanted, dims)
    present = {part for dim in have for part in dim}
    want = [dim if present.intersection(dim) else [] for dim in want]
    # Parts that stay side by side are not taken apart, since a split could not follow that.
    pairs = [{pair for dim in side for pair in itertools.pairwise(dim)} for side in (have, want)]
    sizes, follower = dict[Part, int](), dict(pairs[0] & pairs[1])
    for part in reversed([part for dim in have for part in dim]):
        sizes[part] = size_of([part]) * (sizes.pop(follower[part]) if part in follower else 1)
    old = list(sizes)[::-1]
    new = [part for dim in want for part in dim if part in sizes or part not in present]
    x = x.reshape([sizes[p] for p in old]).transpose([old.index(p) for p in new if p in sizes])
    if not present.issuperset(new):
        x = jnp.expand_dims(x, [at for at, part in enumerate(new) if part not in present])
        x = jnp.broadcast_to(x, [sizes.get(part) or size_of([part]) for part in new])
    return x.reshape([size_of(dim) for dim in want])


def operand_dims(op: Op, traits: OpTraits, dims: Dims) -> Dims | None:
    """Of an op that only transposes, reshapes or repeats its operand. None for any other."""
    if traits.permutes:
        order = list(traits.permutes(op))
        return tuple(dims[order.index(at)] for at in range(len(dims)))
    if traits.repeats and (wide := traits.repeats(op)) is not None:
        return reshaped((x for at, x in enumerate(dims) if at not in wide), op.operands[0].shape)
    if traits.sums and op.operands[0].size == op.results[0].size:
        return reshaped(dims, op.operands[0].shape)
    return None


def result_dims(op: Op, traits: OpTraits, dims: Dims) -> Dims | None:
    """Of an op that only transposes, reshapes or sums its operand. None for any other."""
    if traits.permutes:
        return tuple(dims[at] for at in traits.permutes(op))
    if traits.sums:
        return tuple(dim for at, dim in enumerate(dims) if at not in traits.sums(op))
    is_reshape = traits.repeats and traits.repeats(op) is not None and not traits.repeats(op)
    return reshaped(dims, op.results[0].shape) if is_reshape else None


def is_cast(op: Op, traits: OpTraits) -> bool:
    """Between floats of 16 bits or more. A narrower one would be a quantization."""
    arrays = (*op.operands, *op.results)
    is_copy = traits.formula and traits.moves_data and len(op.operands) == 1
    return bool(is_copy) and all(
        jnp.issubdtype(x.dtype, jnp.floating) and x.itemsize > 1 for x in arrays
    )


def source_of(view: View, copies: Copies, repeats: bool = False) -> View:
    """Back through all that keeps the numbers as they are, and if so asked through repeats too."""
    while True:
        value, dims = copies.home(view.value), view.dims
        view, op = View(value, dims), value.producer
        if op is None or op.regions or op.result_pin or len(op.operands) != 1:
            return view
        (x,), traits = op.operands, copies.graph.rules.meaning_of(op)
        try:
            is_exact = (
                is_cast(op, traits) and jnp.promote_types(x.dtype, value.dtype) == value.dtype
            )
            before = dims if is_exact else operand_dims(op, traits, dims)
        except NotAttention:
            return view
        lost = {part.name for part in parts(dims)} & {"key", "depth", "width"} - names(before or ())
        if before is None or lost or (x.size < value.size and not repeats):
            return view
        view = View(x, before)


def final_form(view: View, kept: Dims, graph: Graph) -> View:
    """On through the casts, transposes and reshapes that are all that is done with a value, and
    through sums of any parts but those `kept`."""
    while len(users := graph.used_by[view.value]) == 1:
        node = users[0].node
        if node.role != "op" or pin_of(node) or len(node.op.operands) != 1:
            break
        traits = graph.rules.meaning_of(node.op)
        try:
            after = (
                view.dims if is_cast(node.op, traits) else result_dims(node.op, traits, view.dims)
            )
        except NotAttention:
            break
        summed = parts(view.dims[at] for at in traits.sums(node.op)) if traits.sums else []
        if after is None or any(x.overlaps(y) for x in summed for y in parts(kept)):
            break
        view = View(node.op.results[0], after)
    return view


def product_dims(
    op: Op, numbers: Sequence[Sequence[Sequence[int]]], dims: Dims, name: str
) -> list[View]:
    """The operands of a matmul whose result has these dimensions. `name` is for the summed one."""
    (summed, batch), views = numbers, []
    free = iter(dims[len(batch[0]) :])
    for x, own_summed, own_batch in zip(op.operands, summed, batch, strict=True):
        known = dict(zip(own_batch, dims, strict=False))
        depth = whole(name, math.prod(x.shape[at] for at in own_summed))
        known.update(
            zip(own_summed, reshaped([depth], [x.shape[at] for at in own_summed]), strict=True)
        )
        views.append(
            View(x, tuple(known[at] if at in known else next(free) for at in range(x.ndim)))
        )
    return views
