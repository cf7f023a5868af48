"""Cuts a scan over layers, and its backward scan, in two. Each part can then keep other residuals.

    y, r = scan(f, x, ws)  ->  h, r1 = scan(f, x, ws[:k]); y, r2 = scan(f, h, ws[k:])

Both parts read their rows from the whole stack of weights, since a slice of it would be a copy.
"""

from __future__ import annotations

import dataclasses
from collections.abc import Mapping
from dataclasses import dataclass
from typing import Any

import jax.numpy as jnp

from autopar.errors import AutoparError
from autopar.ir.builder import Builder
from autopar.ir.numbering import numbered, numbered_ops
from autopar.ir.program import Op, Value
from autopar.ir.scan import Scan
from autopar.ir.transform import edit
from autopar.spmd.graph import Graph
from autopar.transforms.base import Transform
from autopar.transforms.remat.segments import find_layers


@dataclass(frozen=True)
class SplitLayers(Transform):
    name = "split layers"
    scan: int  # the number of the forward scan
    last: int  # how many of its iterations the second part runs

    def apply(self, graph: Graph) -> Graph:
        op = numbered(numbered_ops(graph.program), self.scan, "op")
        layer = next((x for x in find_layers(graph) if x.scans and x.scans.forward.op is op), None)
        if not (layer and layer.scans and 0 < self.last < layer.copies):
            raise AutoparError(f"{op} has no {self.last} layers to split off.")
        copies: dict[Any, Any] = {}
        program, out = graph.program.copy(copies), Builder(graph.mesh)
        scans = [copies[scan.op] for scan in layer.scans[:2]]
        stacks: dict[Value, list[Value]] = {copies[x]: [] for x in layer.scans.stacks}
        cut = self.last if layer.scans.forward.reverse else layer.copies - self.last

        def visit(op: Op, operands: list[Value]) -> list[Value] | None:
            return _in_two(Scan(op), operands, cut, stacks, out) if op in scans else None

        edit(copies[layer.block], visit, out)
        return graph.with_program(program)


def _in_two(
    scan: Scan, operands: list[Value], cut: int, stacks: Mapping[Value, list[Value]], out: Builder
) -> list[Value]:
    """Rows below `cut` and the others. The two parts of each of the `stacks` stay apart."""
    consts, carries, xs = scan.split_inputs(operands)
    bounds, made = ((0, cut), (cut, scan.length - cut)), {}
    for part in (1, 0) if scan.reverse else (0, 1):
        start, length = bounds[part]
        rows = [stacks[x][part] if x in stacks else x for x in xs]
        ys = [dataclasses.replace(y, shape=(length, *y.shape[1:])) for y in scan.results.ys]
        results = [*(x.like() for x in carries), *ys]
        op = scan.op.copy([*consts, *carries, *rows], results, (scan.body.copy(),))
        op.params = op.params | {"length": length, "start": start}
        carries, made[part] = scan.split_outputs(out.add(op))
    joined = []
    for y, *parts in zip(scan.results.ys, made[0], made[1], strict=True):
        if y in stacks:
            stacks[y].extend(parts)
            joined.append(y)
        else:
            joined += out.call(lambda *both: jnp.concatenate(both), parts, scan.op.origin)
    return [*carries, *joined]
