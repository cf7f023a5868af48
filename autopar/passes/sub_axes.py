"""Cuts mesh axes in two, so that the parts of one can split different dimensions."""

from __future__ import annotations

import dataclasses
from collections.abc import Sequence

from autopar.errors import AutoparError
from autopar.layouts.specs import Pin
from autopar.spmd.graph import Graph


def can_cut_axes(graph: Graph) -> bool:
    """A user's own shard_map speaks of whole axes."""
    return graph.mesh.whole is graph.mesh and not any(n.op.origin.manual for n in graph.nodes)


def with_sub_axes(graph: Graph, choice: Sequence[Sequence[int]]) -> Graph:
    """Each row is an axis's position in the mesh, and the size of its major part."""
    names, majors = list(graph.mesh), {}
    for row in choice:
        size = graph.mesh[names[row[0]]] if len(row) == 2 and row[0] < len(names) else 0
        if not (size and 1 < row[1] < size and size % row[1] == 0 and can_cut_axes(graph)):
            raise AutoparError(f"The mesh {graph.mesh} cannot be cut as {list(row)}.")
        majors[names[row[0]]] = row[1]
    mesh = graph.mesh.cut(majors)

    def finer(pin: Pin) -> Pin:
        return Pin(tuple(axes and mesh.parts(axes) for axes in pin.dims), pin.origin)

    program, boundary = graph.program.copy(), graph.boundary
    for op in program.walk():
        op.operand_pin = op.operand_pin and finer(op.operand_pin)
        op.result_pin = op.result_pin and finer(op.result_pin)
    inputs, outputs = (
        {at: finer(pin) for at, pin in pins.items()} for pins in (boundary.inputs, boundary.outputs)
    )
    boundary = dataclasses.replace(boundary, inputs=inputs, outputs=outputs)
    return Graph(program, boundary, graph.rules, mesh)
