"""The loops with which a plan runs parts of its program in pieces."""

from __future__ import annotations

import math
from collections import Counter
from typing import NamedTuple

from autopar.program.ir import Op, Program
from autopar.schedule.ir import Schedule


class Pieces(NamedTuple):
    micro_batches: int
    chunks: dict[str, int]  # for the line that makes each large value, into how many it is cut


def pieces(schedule: Schedule) -> Pieces:
    program, chunks = schedule.graph.program, Counter[str]()
    for op in program.walk():
        if op.params.get("pieces") == "chunks":
            chunks[op.origin.source] = max(chunks[op.origin.source], op.params["length"])
    micro_batches = math.prod(op.params["length"] for op in micro_batch_loops(program))
    return Pieces(micro_batches, dict(chunks.most_common()))


def micro_batch_loops(program: Program) -> list[Op]:
    return [op for op in program.walk() if op.params.get("pieces") == "micro-batches"]
