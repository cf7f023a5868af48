"""Readies a traced program for planning: the passes in their order, each of them verified."""

from __future__ import annotations

from collections.abc import Callable, Mapping
from typing import Any

from autopar.garbage import collection_paused
from autopar.layouts.mesh import MeshShape
from autopar.passes.bounds import localize_indexing
from autopar.passes.cheap_ops import copy_cheap_ops
from autopar.passes.framing import frame_uneven_dims
from autopar.passes.inlining import inline_definitions
from autopar.passes.margins import fold_margins
from autopar.passes.padding import fold_into_padding
from autopar.passes.rewriting import rewrite_and_merge
from autopar.passes.siblings import merge_siblings
from autopar.passes.verifier import verify
from autopar.program.ir import Program, Value
from autopar.spmd.rewriter import Rewriter
from autopar.spmd.rule import RuleTable

# Each changes one block in place, as far as its ops' rules allow, and may leave dead ops behind.
PASSES: dict[str, Callable[[Program, Rewriter], None]] = {
    "inlining": inline_definitions,
    "rewrites": rewrite_and_merge,
    "cheap_ops": copy_cheap_ops,
    "padding": fold_into_padding,
    "margins": fold_margins,
    "framing": frame_uneven_dims,
    "siblings": merge_siblings,
    "bounds": localize_indexing,
}


@collection_paused()
def simplify(
    program: Program,
    rules: RuleTable,
    mesh: MeshShape,
    constants: Mapping[Value, Any],
    after: Callable[[str, Program], None] = lambda name, program: None,
) -> None:
    """`constants` are the inputs whose contents are known: NumPy arrays that were closed over."""
    rewriter = Rewriter(mesh, rules, constants)
    for name, run in PASSES.items():
        for block in list(program.blocks()):
            run(block, rewriter)
            block.drop_dead_ops()
        verify(program, name)
        after(name, program)
