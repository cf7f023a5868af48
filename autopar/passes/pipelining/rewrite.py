"""The pass: a copy of the program, with a pipeline in place of each scan over its layers."""

from __future__ import annotations

import dataclasses
from collections.abc import Mapping, Sequence

from autopar.errors import AutoparError
from autopar.passes.cheap_ops import copy_cheap_ops
from autopar.passes.chunking.body import write_piece
from autopar.passes.chunking.finding import Loop
from autopar.passes.pipelining.edges import Edges
from autopar.passes.pipelining.finding import batch_loops, layer_scans, refusal
from autopar.passes.pipelining.hoisting import hoist_casts
from autopar.passes.pipelining.loops import Pipelined
from autopar.passes.pipelining.timetable import Timetable
from autopar.program.ir import Op, Program, Value
from autopar.spmd.graph import Graph
from autopar.spmd.rewriter import Rewriter


def pipeline(graph: Graph, choice: Sequence[Sequence[int]]) -> Program:
    """The one row has the number of the mesh axis, the micro-batches and the repeats."""
    program, mesh, rules = graph.program.copy(), graph.mesh, graph.rules
    copies = dict(zip(graph.program.walk(), program.walk(), strict=True))
    scans = [copies[scan] for scan in layer_scans(graph)]
    match choice:
        case [[at, count, repeats]] if scans and 0 <= at < len(mesh.axes) and count > 0 < repeats:
            axis = mesh.axes[at]
            table = Timetable(axis, mesh[axis], count, repeats, scans[0].params["length"])
        case _:
            raise AutoparError(f"{choice} names no pipeline of this program and mesh.")
    blocks = [block for block in program.blocks() if any(op in scans for op in block.ops)]
    for block in blocks:
        hoist_casts(block, scans, rules)
    loops = dict(zip(scans, batch_loops(scans, rules), strict=True))
    check(table, loops)
    _loosen_pins(program, scans, axis)
    for block in blocks:
        _rewrite(block, loops, Edges(Rewriter(mesh, rules, {}), table))
    for block in reversed(list(program.blocks())):
        block.drop_dead_ops()
        copy_cheap_ops(block, Rewriter(mesh, rules, {}))
    return program


def check(table: Timetable, loops: Mapping[Op, Loop]) -> None:
    for scan, loop in loops.items():
        # Of unrolled layers, the first may have been left out for differing from the others.
        if table.layers + scan.params.get("rolled", 0) < table.stages * table.repeats:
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


def _loosen_pins(program: Program, scans: Sequence[Op], axis: str) -> None:
    """A model's pins were written with no stages in mind. Within the layers they speak of the other
    axes only, and so do those elsewhere that do not name the axis, or it would idle there."""
    within = {op for scan in scans for op in scan.regions[0].walk()}
    for op in program.walk():
        if not (pin := op.result_pin) or "manual" in op.params:
            continue
        if op in within:
            dims = (axes and tuple(a for a in axes if a != axis) for axes in pin.dims)
            op.result_pin = dataclasses.replace(pin, dims=tuple(dims))
        elif axis not in pin.layout.split_axes:
            op.result_pin = dataclasses.replace(pin, silent_on=axis)


def _rewrite(block: Program, loops: Mapping[Op, Loop], edges: Edges) -> None:
    out, new = edges.out, dict[Value, Value]()
    for op in block.ops:
        op.operands = [new.get(x, x) for x in op.operands]
        if op in loops:
            piece = write_piece(loops[op], edges.table.microbatches, out.mesh, out.rules)
            new.update(zip(op.results, Pipelined(op, piece, edges).write(), strict=True))
        else:
            out.add(op)
    block.ops, block.outputs = out.ops, [new.get(y, y) for y in block.outputs]
