"""Collective matmuls: a gather or a reduce-scatter goes round a ring, one block at a time, while
the matmul next to it works on the block before."""

from __future__ import annotations

import dataclasses
from collections import Counter
from collections.abc import Collection, Iterator

from autopar.schedule.ir import Block, Buffer, Move, Ring, Schedule, map_blocks, regions_of

# A ring is unrolled, and past this many devices its pieces are too thin and its program too long.
_MOST_DEVICES = 8


def possible_rings(schedule: Schedule) -> list[Ring]:
    inner = (region for each, _ in schedule.walk() for region in regions_of(each))
    return [
        ring
        for block in (schedule.root, *inner)
        for ring in _possible(block)
        if schedule.mesh.ways(ring.move.step.axes) <= _MOST_DEVICES
    ]


def with_rings(schedule: Schedule, results: Collection[Buffer]) -> Schedule:
    """The collectives that make these buffers become rings, unless their matmul has one."""

    def rewrite(block: Block) -> Block:
        taken = {ring.run.op for ring in block.rings()}
        rings = {
            ring.run.op: ring
            for ring in _possible(block)
            if ring.move.outputs[0] in results and ring.run.op not in taken
        }
        moved = {id(ring.move) for ring in rings.values()}
        pairs = {
            id(ring.run): ring._replace(move=ring.move._replace(in_ring=True)).in_order
            for ring in rings.values()
        }
        kept = (each for each in block.body if id(each) not in moved)
        body = [new for each in kept for new in pairs.get(id(each), [each])]
        return block._replace(body=body) if rings else block

    return dataclasses.replace(schedule, root=map_blocks(schedule.root, rewrite))


def _possible(block: Block) -> Iterator[Ring]:
    """A gather with its first reader, and a reduce-scatter with the matmul that only it reads."""
    body = block.body[block.ahead :]
    first_reader = {buffer: each for each in reversed(body) for buffer in each.inputs}
    maker = {buffer: each for each in body for buffer in each.outputs}
    reads = Counter(buffer for each in body for buffer in each.inputs)
    reads.update(filter(None, (*block.outputs, block.ahead_after)))
    for move in body:
        if isinstance(move, Move) and not move.in_ring:
            (source,), (target,) = move.inputs, move.outputs
            alone = maker.get(source) if reads[source] == 1 else None
            if ring := Ring.of(move, first_reader.get(target)) or Ring.of(move, alone):
                yield ring
