"""Turns unrolled layers that are alike into scans, as if the model had been written with one.

for w in ws: x = layer(x, w)  ->  x, _ = scan(layer, x, stack(ws))
"""

from __future__ import annotations

from collections.abc import Sequence
from dataclasses import dataclass
from itertools import chain
from typing import Any

from jax import Array, lax

from autopar.analysis.layers import flops_of_ops
from autopar.analysis.unrolled import Layers, unrolled_layers
from autopar.ir.program import Op, Origin, Program, Value
from autopar.ir.scan import Inputs, Scan
from autopar.ir.source import short
from autopar.spmd.graph import Graph
from autopar.spmd.rewriter import Rewriter
from autopar.spmd.rule import RuleTable
from autopar.transforms.base import Transform
from autopar.transforms.pipeline.batches import NoPipeline, named

Column = tuple[Value, ...]  # the same value of each layer, in the forward pass's order


@dataclass(frozen=True)
class Roll(Transform):
    """There is nothing to choose: it takes the layers that do the most work."""

    name = "roll"

    def apply(self, graph: Graph) -> Graph:
        return graph.with_program(_rolled(graph))


def _rolled(graph: Graph) -> Program:
    copies: dict[Any, Any] = {}
    program = graph.program.copy(copies)
    flops = {copies[op]: work for op, work in flops_of_ops(graph).items()}
    found = [(b, *unrolled_layers(_working_ops(b, graph.rules), flops)) for b in program.blocks()]
    block, forward, backward = max(
        found, key=lambda x: sum(map(flops.__getitem__, chain(*x[1] or x[2])))
    )
    if not (forward or backward):
        heaviest = max(program.walk(), key=flops.__getitem__, default=None)
        where = f", such as {named(heaviest)}," if heaviest else ""
        raise NoPipeline(
            f"The step cannot be pipelined: its work{where} is in no repeated layers. It needs a "
            "lax.scan over layers, or a Python loop over layers that do the same with equal shapes."
        )
    _Roller(block, Rewriter(graph.mesh, graph.rules)).roll(forward, backward, flops)
    block.drop_dead_ops()
    return program


def _working_ops(block: Program, rules: RuleTable) -> list[Op]:
    """All but the constants and broadcasts that are made again at the end, as results."""
    read = {x.producer for op in block.ops for x in op.operands}
    return [op for op in block.ops if op in read or not rules.rule_for(op).traits.cheap]


class _Roller:
    def __init__(self, block: Program, out: Rewriter) -> None:
        self.block, self.out = block, out
        self._stacks: dict[Column, Value] = {}
        self._inside: dict[Column, tuple[Op, Value]] = {}  # what a scan could stack, and its row
        self._rows: dict[Value, tuple[Column, int]] = {}  # where each value of a layer now lies
        self._new: dict[Value, Value] = {}

    def roll(self, forward: Layers, backward: Layers, flops: dict[Op, float]) -> None:
        ops = self.block.ops
        for layers in filter(None, (forward, backward)):
            before, ops = _around(layers, ops)
            self._keep(before)
            at = max(layers[0], key=flops.__getitem__).origin
            self._add_scan(layers, Origin(at.source, at.scope, layers is backward))
        self._keep(ops)
        self.block.outputs = [self._read(y) for y in self.block.outputs]
        self.block.ops = self.out.ops

    def _keep(self, ops: Sequence[Op]) -> None:
        for op in ops:
            op.operands = [self._read(x) for x in op.operands]
            self.out.add(op)

    def _read(self, value: Value) -> Value:
        if value not in self._new and value in self._rows and value.producer:
            (column, at), origin = self._rows[value], value.producer.origin
            stack = self._stack(column, origin)
            (self._new[value],) = self.out.call(
                lambda x: lax.index_in_dim(x, at, keepdims=False), [stack], _place(origin)
            )
        return self._new.get(value, value)

    def _stack(self, column: Column, origin: Origin) -> Value:
        if column in self._stacks:
            return self._stacks[column]
        if column in self._inside:
            scan, row = self._inside[column]
            scan.regions[0].outputs.append(row)
            scan.results.append(stack := Value((len(column), *row.shape), row.dtype, scan))
        else:
            (stack,) = self.out.call(_stacked, [self._read(x) for x in column], origin)
        return self._stacks.setdefault(column, stack)

    def _add_scan(self, layers: Layers, origin: Origin) -> None:
        """Columns are in the order of the iterations here."""
        order = slice(None, None, -1 if origin.backward else 1)
        made = {y for layer in layers for op in layer for y in op.results}
        results = [
            column
            for ops in zip(*layers, strict=True)
            for column in zip(*(op.results for op in ops), strict=True)
        ]
        inside = {column: column[0].like() for column in results}
        leading_to = {column[:-1]: column for column in results}
        consts: list[Column] = []
        carries: list[Column] = []
        sliced: list[Column] = []
        body = []
        for ops in zip(*layers, strict=True):
            operands = list(zip(*(op.operands for op in ops), strict=True))
            for column in operands:
                if column in inside:
                    continue
                if made.isdisjoint(column):
                    (consts if len(set(column)) == 1 else sliced).append(column)
                elif column[1:] in leading_to and column[0] not in made:
                    carries.append(column)
                else:
                    raise _not_alike(ops[-1], "reads more than the layer before it")
                inside[column] = column[0].like()
            own = [inside[column] for column in zip(*(op.results for op in ops), strict=True)]
            body.append(ops[0].copy([inside[column] for column in operands], own, ops[0].regions))
        ends = [leading_to[column[1:]] for column in carries]
        inputs = [inside[column] for column in (*consts, *carries, *sliced)]
        given = Inputs(
            [self._read(column[0]) for column in consts],
            [self._read(column[0]) for column in carries],
            [self._stack(column[order], origin) for column in sliced],
        )
        region = Program(inputs, body, [inside[column] for column in ends])
        scan = Scan.build(given, region, len(layers), origin, origin.backward, rolled=True).op
        self._new.update(zip((column[-1] for column in ends), self.out.add(scan), strict=True))
        self._inside.update((c[order], (scan, inside[c])) for c in (*results, *carries))
        for column in results:
            self._rows.update((y, (column[order], at)) for at, y in enumerate(column[order]))


def _around(layers: Layers, ops: Sequence[Op]) -> tuple[list[Op], list[Op]]:
    """The other ops: those that go before the layers, and those that go after."""
    own = {op for layer in layers for op in layer}
    end = ops.index(layers[-1][-1]) + 1
    before: list[Op] = []
    after: dict[Op | None, Op] = {}
    for op in ops[:end]:
        between = [after[x.producer] for x in op.operands if x.producer in after]
        if op.has_effects and op in own:
            raise _not_alike(op, "has effects")
        if op not in own and (between or any(x.producer in own for x in op.operands)):
            after[op] = op
        elif op not in own:
            before.append(op)
        elif between:
            raise _not_alike(between[0], "is not the same in each of them")
    return before, [*after.values(), *ops[end:]]


def _not_alike(op: Op, why: str) -> NoPipeline:
    return NoPipeline(
        f"The layers around {short(op.origin.source)} cannot be pipelined: {op.name} there {why}. "
        "Make them alike, or write them as a lax.scan."
    )


def _stacked(*rows: Array) -> Array:
    return lax.concatenate([lax.expand_dims(row, (0,)) for row in rows], 0)


def _place(origin: Origin) -> Origin:
    return Origin(origin.source, origin.scope, origin.backward)
