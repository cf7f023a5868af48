"""Sends small neighbouring gathers, or reduce-scatters, as one. The bytes stay the same."""

from __future__ import annotations

from collections.abc import Hashable, Iterator, Sequence

from autopar.layouts.mesh import MeshShape
from autopar.schedule.ir import Block, Bucket, Buffer, Instruction, Move
from autopar.spmd.graph import local_bytes
from autopar.spmd.signature import is_number

_MOST_MOVES = 16  # in a bucket: past that, all but a sixteenth of the latency is saved already


def fill_buckets(block: Block, mesh: MeshShape, most_bytes: int) -> Block:
    """Moves join only between two ops, so nothing is made earlier or later than before."""
    body: list[Instruction] = []
    moves: list[Move] = []
    for instruction in block.body:
        if isinstance(instruction, Move):
            moves.append(instruction)
        else:
            body += (*_grouped(moves, mesh, most_bytes), instruction)
            moves = []
    return block._replace(body=[*body, *_grouped(moves, mesh, most_bytes)])


def _grouped(moves: Sequence[Move], mesh: MeshShape, most_bytes: int) -> Iterator[Move | Bucket]:
    """Level by level, since one move may read what another has made."""
    groups: dict[tuple[int, Hashable], list[Move]] = {}
    levels: dict[Buffer, int] = {}
    for move in moves:
        (source,), (target,), step = move.inputs, move.outputs, move.step
        levels[target] = level = levels.get(source, 0) + 1
        size = max(local_bytes(b.value, b.layout, mesh) for b in (source, target))
        joins = step.kind in ("all-gather", "reduce-scatter") and is_number(source.value)
        alike = (step.kind, step.axes, source.value.dtype)
        small = joins and not move.bitwise and 0 < size <= most_bytes
        groups.setdefault((level, alike if small else target), []).append(move)
    for _, group in sorted(groups.items(), key=lambda item: item[0][0]):
        for start in range(0, len(group), _MOST_MOVES):
            first, *others = group[start : start + _MOST_MOVES]
            yield Bucket((first, *others)) if others else first
