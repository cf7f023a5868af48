"""The loops with which a plan runs parts of its program in pieces."""

from __future__ import annotations

from collections import Counter
from typing import NamedTuple

from autopar.schedule.ir import Schedule


class Pieces(NamedTuple):
    micro_batches: int
    chunks: dict[str, int]  # for the line that makes each large value, into how many it is cut


def pieces(schedule: Schedule) -> Pieces:
    micro_batches, chunks = 1, Counter[str]()
    for op in schedule.graph.program.walk():
        if op.params.get("pieces") == "micro-batches":
            micro_batches *= op.params["length"]
        elif op.params.get("pieces") == "chunks":
            chunks[op.origin.source] = max(chunks[op.origin.source], op.params["length"])
    return Pieces(micro_batches, dict(chunks.most_common()))
