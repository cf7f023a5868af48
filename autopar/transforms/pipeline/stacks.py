"""The ops with which a stage keeps stacks of weights, residuals and gradients, and their rules.

No axis splits a stack's rows, so that reading or writing one never sends anything.
"""

from __future__ import annotations

import math
from collections.abc import Iterator, Sequence
from typing import Any

import jax.numpy as jnp
import numpy as np
from jax import Array, lax

from autopar.exchange.transfer import Transfer
from autopar.ir.program import Op, Origin, Value
from autopar.spmd.examples import example
from autopar.spmd.graph import Graph
from autopar.spmd.rewriter import Rewriter
from autopar.spmd.rule import CarriesRule, Rule, RuleTable, builtin
from autopar.spmd.signature import Label, Signature, signature
from autopar.spmd.site import Site
from autopar.transforms.pipeline.schedule import PipelineSchedule
from autopar.traversal import reachable


class _StackOp(CarriesRule):
    """Its operands are a stack, perhaps a row, and then scalars."""

    def __init__(self, name: str, shapes: str, linear: Sequence[int], **traits: Any) -> None:
        def derive(op: Op) -> Signature:
            rank = op.operands[0].ndim - 1

            def labels(value: Value) -> list[Label]:
                return [None, *range(rank)][rank + 1 - value.ndim :]

            operands, results = map(labels, op.operands), map(labels, op.results)
            return signature(op, operands, results, linear=[linear] if linear else [])

        self.name, self.rule = name, builtin(example(shapes), derive, **traits)

    def rule_in(self, table: RuleTable, op: Op) -> Rule:
        return self.rule

    def __call__(
        self, out: Rewriter, operands: list[Value], result: Value, origin: Origin, **params: Any
    ) -> Value:
        return out.add(Op(self.name, operands, [result], {"definition": self, **params}, origin))[0]


def _take(site: Site, stack: Array, index: Array) -> Any:
    return lax.dynamic_index_in_dim(stack, index, keepdims=False, allow_negative_indices=False)


def _put(site: Site, stack: Array, row: Array, index: Array) -> Any:
    return lax.dynamic_update_index_in_dim(stack, row, index, 0, allow_negative_indices=False)


def _add(site: Site, stack: Array, row: Array, index: Array, counts: Array) -> Any:
    term = lax.select(counts, row, jnp.zeros_like(row)).astype(stack.dtype)
    return _put(site, stack, _take(site, stack, index) + term, index)


def _deal(site: Site, stack: Array) -> Any:
    table: PipelineSchedule = site.op.params["timetable"]
    back, groups = site.op.params["back"], np.arange(table.stages * table.repeats)
    # For each device, where the group of each slot lies among those that it starts with.
    order = np.argsort(table.slot(groups).reshape(table.stages, -1))
    places = jnp.asarray(np.argsort(order) if back else order)[lax.axis_index(table.axis)]
    parts = stack.reshape(table.repeats, table.group, *stack.shape[1:])

    def sent(slot: int, part: Array) -> Array:
        own = groups[table.slot(groups) == slot].tolist()
        pairs = [(g // table.repeats, g % table.stages)[:: -1 if back else 1] for g in own]
        moved: Array = lax.ppermute(part, table.axis, pairs)
        return moved

    def in_order(x: Array) -> list[Array]:
        return [_take(site, x, place) for place in places]

    arrived = [sent(*pair) for pair in enumerate(parts if back else in_order(parts))]
    return jnp.concatenate(in_order(jnp.stack(arrived)) if back else arrived)


def _dealt(site: Site) -> list[Transfer]:
    table = site.op.params["timetable"]
    size = math.prod(site.operand_shape(0)) * site.op.operands[0].itemsize / table.repeats
    return [Transfer("collective-permute", (table.axis,), size, mirrored=True)] * table.repeats


_TAKE = _StackOp("take_row", "4 8, () -> 8", (), local=_take, reads_row=True, fuses=True)
_PUT = _StackOp("put_row", "4 8, 8, () -> 4 8", (), local=_put, writes_row=True)
_ADD = _StackOp(
    "add_row", "4 8, 8, (), () -> 4 8", (0, 1), local=_add, writes_row=True, addends=(0,)
)
_DEAL = _StackOp("deal_layers", "4 8 -> 4 8", (), local=_deal, exchange=_dealt)


def take_row(
    out: Rewriter, stack: Value, index: Value, origin: Origin, is_weight: bool = False
) -> Value:
    row = Value(stack.shape[1:], stack.dtype)
    return _TAKE(out, [stack, index], row, origin, is_weight=is_weight)


def put_row(out: Rewriter, stack: Value, row: Value, index: Value, origin: Origin) -> Value:
    return _PUT(out, [stack, row, index], stack.like(), origin)


def add_row(
    out: Rewriter, stack: Value, row: Value, index: Value, counts: Value, origin: Origin
) -> Value:
    """Adds nothing unless the row `counts`, whatever it holds."""
    return _ADD(out, [stack, row, index, counts], stack.like(), origin)


def deal(out: Rewriter, stack: Value, table: PipelineSchedule, origin: Origin, back: bool) -> Value:
    """From the consecutive layers that a PartitionSpec gives a device to its stage's, or back."""
    if table.repeats == 1:
        return stack
    return _DEAL(out, [stack], stack.like(), origin, timetable=table, back=back)


def sent_once(graph: Graph) -> set[Value]:
    """The weights and gradients in a pipeline's loops, of which any reshard could be done outside
    them, once for the whole stack."""
    found: set[Value] = set()
    for node in graph.nodes:
        arrays = [x for x in node.op.operands if x.ndim]
        is_copy = node.traits.fuses and len(arrays) == 1 and arrays[0] in found
        if node.op.params.get("is_weight") or (is_copy and not node.op.result_pin):
            found.update(node.op.results)

    def terms(term: Value) -> Iterator[Value]:
        maker = graph.made_by[term].node
        if maker.role == "op" and not (maker.signature.flops or maker.op.result_pin):
            passed = (maker.op.operands[at] for group in maker.signature.linear for at in group)
            yield from (x for x in passed if x.size == term.size and len(graph.used_by[x]) == 1)

    added = (n.op.operands[1] for n in graph.nodes if n.op.params.get("definition") is _ADD)
    return found.union(reachable(added, terms))
