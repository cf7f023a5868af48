"""The loops with which a plan runs parts of its program in pieces."""

from __future__ import annotations

import math
from collections import Counter
from typing import NamedTuple

from autopar.ir.program import Program
from autopar.ir.scan import Scan, scans_in
from autopar.schedule.ir import Schedule


class Pieces(NamedTuple):
    micro_batches: int
    chunks: dict[str, int]  # for the line that makes each large value, into how many it is cut


def pieces(schedule: Schedule) -> Pieces:
    program, chunks = schedule.graph.program, Counter[str]()
    for scan in scans_in(program.walk()):
        if scan.tiling == "chunks":
            chunks[scan.op.origin.source] = max(chunks[scan.op.origin.source], scan.length)
    micro_batches = math.prod(scan.length for scan in micro_batch_loops(program))
    return Pieces(micro_batches, dict(chunks.most_common()))


def micro_batch_loops(program: Program) -> list[Scan]:
    return [scan for scan in scans_in(program.walk()) if scan.tiling == "micro-batches"]
