"""Readies a traced program for planning: the passes in their order."""

from __future__ import annotations

from collections.abc import Callable, Mapping
from typing import Any

from autopar.garbage import collection_paused
from autopar.ir.program import Program, Value
from autopar.ir.verifier import verifies_every_step, verify
from autopar.layouts.mesh import MeshShape
from autopar.passes.cheap_ops import copy_cheap_ops
from autopar.passes.early_slices import slice_early
from autopar.passes.flat_parts import work_on_parts
from autopar.passes.index_bounds import localize_indexing
from autopar.passes.inlining import inline_definitions
from autopar.passes.loop_bounds import bound_loops
from autopar.passes.rewriting import rewrite_and_merge
from autopar.passes.siblings import merge_siblings
from autopar.passes.sort_heads import sort_in_blocks
from autopar.passes.spatial.halo_padding import fuse_pads_into_halos
from autopar.passes.spatial.interleaving import shift_halves
from autopar.passes.spatial.offset_padding import pad_uneven_slices
from autopar.passes.spatial.reversals import mirror_between_reversals
from autopar.passes.spatial.window_padding import fold_into_padding
from autopar.spmd.rewriter import Rewriter
from autopar.spmd.rule import RuleTable

Pass = Callable[[Program, Rewriter], None]


def _on_each_block(run: Pass) -> Pass:
    def on_program(program: Program, rewriter: Rewriter) -> None:
        for block in list(program.blocks()):
            run(block, rewriter)
            block.drop_dead_ops()

    return on_program


# Each changes the program in place, as far as its ops' rules allow.
PASSES: dict[str, Pass] = {
    "inlining": _on_each_block(inline_definitions),
    "flat_parts": _on_each_block(work_on_parts),
    "early_slices": _on_each_block(slice_early),
    "sort_heads": _on_each_block(sort_in_blocks),
    "rewrites": _on_each_block(rewrite_and_merge),
    "cheap_ops": _on_each_block(copy_cheap_ops),
    "window_padding": _on_each_block(fold_into_padding),
    "halo_padding": _on_each_block(fuse_pads_into_halos),
    "offset_padding": pad_uneven_slices,
    "interleaving": _on_each_block(shift_halves),
    "siblings": _on_each_block(merge_siblings),
    "reversals": _on_each_block(mirror_between_reversals),
    "index_bounds": _on_each_block(localize_indexing),
    "loop_bounds": bound_loops,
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
        run(program, rewriter)
        if verifies_every_step():
            verify(program, name)
        after(name, program)
