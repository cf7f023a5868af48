"""The pass: a copy of the program, with a pipeline in place of each scan over its layers."""

from __future__ import annotations

import dataclasses
import functools
from collections.abc import Mapping, Sequence
from typing import Any

from autopar.analysis.layers import layer_scans
from autopar.ir.program import Op, Program, Value
from autopar.ir.scan import Scan
from autopar.ir.transform import edit
from autopar.passes.cheap_ops import tidy
from autopar.passes.rewriting import rewrite_and_merge
from autopar.spmd.graph import Graph
from autopar.spmd.rewriter import Rewriter
from autopar.transforms.pipeline.alternating import alternate
from autopar.transforms.pipeline.batches import batch_loops, refusal
from autopar.transforms.pipeline.edges import Edges
from autopar.transforms.pipeline.head import find_head
from autopar.transforms.pipeline.hoisting import hoist_casts
from autopar.transforms.pipeline.loops import Pipelined
from autopar.transforms.pipeline.schedule import Alternating, PipelineSchedule
from autopar.transforms.tiling.body import write_piece
from autopar.transforms.tiling.loops import Loop


def pipelined(graph: Graph, table: PipelineSchedule) -> Program:
    copies: dict[Any, Any] = {}
    program, out = graph.program.copy(copies), Rewriter(graph.mesh, graph.rules)
    scans = [Scan(copies[scan.op]) for scan in layer_scans(graph)]
    blocks = [block for block in program.blocks() if any(Scan(op) in scans for op in block.ops)]
    for block in blocks:
        hoist_casts(block, scans, out)
        if isinstance(table, Alternating):
            _drop_barriers(block, scans, out)
    loops = batch_loops(scans, graph)
    check(table, loops)
    _loosen_pins(program, scans, table.axis)
    if isinstance(table, Alternating):
        alternate(find_head(blocks[0], loops, graph, table), loops, Edges(out, table), graph)
        return tidy(program, out)

    def visit(edges: Edges, op: Op, operands: list[Value]) -> list[Value] | None:
        if not (loop := loops.get(Scan(op))):
            return None
        op.operands = operands
        return Pipelined(Scan(op), write_piece(loop, table.microbatches, graph), edges).write()

    for block in blocks:
        edit(block, functools.partial(visit, Edges(out, table)), out)
    return tidy(program, out)


def check(table: PipelineSchedule, loops: Mapping[Scan, Loop]) -> None:
    for scan, loop in loops.items():
        # Of unrolled layers, the first may have been left out for differing from the others.
        if table.layers + scan.is_rolled < table.stages * table.repeats:
            times = f" of {table.repeats} repeats" if table.repeats > 1 else ""
            raise refusal(
                scan,
                f"{table.layers} layers are too few for {table.stages} stages{times}. "
                f"Use fewer {'repeats' if table.layers >= table.stages else 'stages'}",
            )
        if loop.size % table.microbatches:
            raise refusal(
                scan,
                f"a batch of {loop.size} cannot be cut into {table.microbatches} micro-batches. "
                "Use a larger batch, or a count of micro-batches that divides it",
            )


def _loosen_pins(program: Program, scans: Sequence[Scan], axis: str) -> None:
    """A model's pins were written with no stages in mind. Within the layers they speak of the other
    axes only, and so do those elsewhere that do not name the axis, or it would idle there."""
    within = {op for scan in scans for op in scan.body.walk()}
    for op in program.walk():
        if not (pin := op.result_pin) or "manual" in op.params:
            continue
        if op in within:
            dims = (axes and tuple(a for a in axes if a != axis) for axes in pin.dims)
            op.result_pin = dataclasses.replace(pin, dims=tuple(dims))
        elif axis not in pin.layout.split_axes:
            op.result_pin = dataclasses.replace(pin, silent_on=axis)


def _drop_barriers(block: Program, scans: Sequence[Scan], out: Rewriter) -> None:
    """Those between the passes, and what is computed again behind them. They would make the
    backward layers wait for the head's gradient, and 1F1B holds only one micro-batch's loss."""
    first, *_, last = [at for at, op in enumerate(block.ops) if Scan(op) in scans] * 2
    barriers = {op for op in block.ops[first:last] if op.name == "optimization_barrier"}
    if barriers:
        edit(block, lambda op, operands: operands if op in barriers else None, out)
        rewrite_and_merge(block, Rewriter(out.mesh, out.rules))
