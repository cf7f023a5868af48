"""Tells each op that reads by index how far from its own block a device can have to reach.

    x[arange(n) + clip(offsets, -2, 2)]  ->  a gather with a halo of 2

The indices are still computed when the program runs.
"""

from __future__ import annotations

from autopar.analysis.intervals import Intervals
from autopar.ir.program import Program
from autopar.spmd.rewriter import Rewriter


def localize_indexing(block: Program, rewriter: Rewriter) -> None:
    """It also sees into the block's regions, whose inputs it can bound."""
    readers = [(op, how) for op in block.walk() if (how := rewriter.meaning(op).localize)]
    bounds = Intervals(block, rewriter) if readers else None
    for op, localize in readers:
        if bounds and rewriter.may_restate(op):
            op.params = localize(op, bounds.of, rewriter.mesh.devices) | op.params
