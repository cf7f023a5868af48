"""The rewrites that save memory, by name. The search chooses them, and a saved plan lists them."""

from __future__ import annotations

from collections.abc import Callable, Sequence

from autopar.errors import AutoparError
from autopar.passes.recomputation.rewrite import recompute
from autopar.program.ir import Program
from autopar.spmd.graph import Graph

Choice = Sequence[Sequence[int]]  # rows of numbers, which JSON keeps as they are


def _recompute(graph: Graph, choice: Choice) -> Program:
    return recompute(graph.program, graph.rules, [position for row in choice for position in row])


PASSES: dict[str, Callable[[Graph, Choice], Program]] = {"recompute": _recompute}


def rewritten(graph: Graph, name: str, choice: Choice) -> Graph:
    if name not in PASSES:
        raise AutoparError(f"There is no rewrite named {name!r}.")
    program = PASSES[name](graph, choice)
    rewrites = (*graph.rewrites, (name, choice))
    return Graph(program, graph.boundary, graph.rules, graph.mesh, graph, rewrites=rewrites)
