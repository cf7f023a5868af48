"""Changes a block in many places, each in time that does not grow with the block."""

from __future__ import annotations

import heapq
import itertools
from collections import defaultdict
from collections.abc import Iterator, Sequence

from autopar.program.ir import Op, Program, Value
from autopar.spmd.rule import Slot

Place = tuple[int, ...]  # ops run in the order of their places, and no two have the same


class Editor:
    def __init__(self, block: Program) -> None:
        self._block = block
        self._places: dict[Op, Place] = {}
        self._unvisited: list[tuple[Place, Op]] = []
        self._edits = itertools.count(0, -1)  # a later insertion goes before an earlier one
        self.users: defaultdict[Value, dict[Slot, None]] = defaultdict(dict)  # as ordered sets
        self.insert_after(None, block.ops)
        for position, value in enumerate(block.outputs):
            self.users[value][block, position] = None

    def visit(self) -> Iterator[Op]:
        """Each op once, those added meanwhile too, and always the earliest that is left."""
        while self._unvisited:
            _, op = heapq.heappop(self._unvisited)
            if op in self._places:
                yield op

    def insert_after(self, earlier: Op | None, ops: Sequence[Op]) -> None:
        """Directly after `earlier`, or at the block's start."""
        start = (*(self._places[earlier] if earlier else ()), next(self._edits))
        for index, op in enumerate(ops):
            self._places[op] = place = (*start, index)
            heapq.heappush(self._unvisited, (place, op))
            for position, value in enumerate(op.operands):
                self.users[value][op, position] = None

    def replace(self, old: Op, ops: Sequence[Op]) -> None:
        self.insert_after(old, ops)
        del self._places[old]
        for position, value in enumerate(old.operands):
            del self.users[value][old, position]

    def finish(self) -> None:
        self._block.ops = sorted(self._places, key=self._places.__getitem__)
