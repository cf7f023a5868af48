"""The passes that do not always pay, by name. The search chooses them; a saved plan lists them."""

from __future__ import annotations

from collections.abc import Callable, Sequence

from autopar.errors import AutoparError
from autopar.passes.chunking import Loops, run_all_in_pieces
from autopar.passes.experts import sort_in_groups
from autopar.passes.flattening import regroup
from autopar.passes.growing import grow
from autopar.passes.lengths import split_lengths
from autopar.passes.owners import deal_to_owners
from autopar.passes.pipelining.rewrite import pipeline
from autopar.passes.pipelining.rolling import roll
from autopar.passes.recomputation.rewrite import recompute
from autopar.passes.sub_axes import with_sub_axes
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


def _on_program(run: Callable[[Graph, Choice], Program]) -> Callable[[Graph, Choice], Graph]:
    return lambda old, choice: Graph(run(old, choice), old.boundary, old.rules, old.mesh, old)


# Each makes a new graph with the same inputs and outputs. A choice that does not suit the program
# can come from a file, and raises AutoparError.
PASSES: dict[str, Callable[[Graph, Choice], Graph]] = {
    "split lengths": _on_program(split_lengths),
    "owners": _on_program(deal_to_owners),
    "expert groups": _on_program(sort_in_groups),
    "pad": _on_program(grow),
    "regroup": _on_program(regroup),
    "sub-axes": with_sub_axes,
    "roll": _on_program(roll),
    "micro-batches": _on_program(_in_pieces),
    "recompute": _on_program(_recompute),
    "chunks": _on_program(_in_pieces),
    "pipeline": _on_program(pipeline),
}


def rewritten(graph: Graph, name: str, choice: Choice) -> Graph:
    if name not in PASSES:
        raise AutoparError(f"There is no rewrite named {name!r}.")
    new = PASSES[name](graph, choice)
    verify(new.program, name)
    new.rewrites = (*graph.rewrites, (name, choice))
    return new
