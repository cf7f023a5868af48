"""The passes that do not always pay, by name. The search chooses them; a saved plan lists them."""

from __future__ import annotations

from collections.abc import Callable, Sequence

from autopar.errors import AutoparError
from autopar.passes.chunking import Loops, run_all_in_pieces
from autopar.passes.recomputation.rewrite import recompute
from autopar.passes.verifier import verify
from autopar.program.ir import Program
from autopar.spmd.graph import Graph

Choice = Sequence[Sequence[int]]  # rows of counts, which JSON keeps as they are


def _recompute(graph: Graph, choice: Choice) -> Program:
    return recompute(graph.program, graph.rules, [position for row in choice for position in row])


def _in_pieces(graph: Graph, choice: Choice) -> Program:
    """Each row is a loop's key, and then its count of pieces."""
    loops = Loops(graph.program, graph.rules)
    chosen = [(loops.at(tuple(row[:-1])), row[-1]) for row in choice]
    return run_all_in_pieces(graph.program, graph.rules, graph.mesh, chosen)


# Each makes a new program with the same inputs and outputs. A choice that does not suit the program
# can come from a file, and raises AutoparError.
PASSES: dict[str, Callable[[Graph, Choice], Program]] = {
    "micro-batches": _in_pieces,
    "recompute": _recompute,
    "chunks": _in_pieces,
}


def rewritten(graph: Graph, name: str, choice: Choice) -> Graph:
    if name not in PASSES:
        raise AutoparError(f"There is no rewrite named {name!r}.")
    program = PASSES[name](graph, choice)
    verify(program, name)
    rewrites = (*graph.rewrites, (name, choice))
    return Graph(program, graph.boundary, graph.rules, graph.mesh, graph, rewrites=rewrites)
