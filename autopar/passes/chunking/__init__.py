"""Runs parts of a program in pieces: a loop is a mesh axis in time.

A rule says which of an op's factors are free and which leave a partial sum. A connected run of ops
that share such a factor becomes a scan over pieces of it, with the sums in its carry. Over a whole
step that gives micro-batches; around logits or attention's scores, they are never held whole.

`Loops` answers many questions about one program for the cost of indexing it once.
"""

from __future__ import annotations

from autopar.layouts.mesh import MeshShape
from autopar.passes.chunking.copying import run_all_in_pieces as run_all_in_pieces
from autopar.passes.chunking.finding import Loop as Loop
from autopar.passes.chunking.finding import Loops as Loops
from autopar.program.ir import Program, Value
from autopar.spmd.rule import RuleTable


def loops_around(program: Program, rules: RuleTable, value: Value) -> list[Loop]:
    return Loops(program, rules).around(value)


def micro_batches(program: Program, rules: RuleTable) -> list[Loop]:
    return Loops(program, rules).micro_batches()


def loop_at(program: Program, rules: RuleTable, key: tuple[int, ...]) -> Loop:
    return Loops(program, rules).at(key)


def run_in_pieces(
    program: Program, rules: RuleTable, mesh: MeshShape, loop: Loop, pieces: int
) -> Program:
    """A new program with inputs of the same types, names and order."""
    return run_all_in_pieces(program, rules, mesh, [(loop, pieces)])
