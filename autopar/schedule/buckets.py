"""Sends small neighbouring gathers, or reduce-scatters, as one. The bytes stay the same.

XLA does this for all-reduces on every platform, but not for these on all.
"""

from __future__ import annotations

from collections.abc import Iterator, Sequence

import jax.numpy as jnp
import numpy as np
from jax import Array

from autopar.cost.objectives import local_bytes
from autopar.exchange import device
from autopar.exchange.reshard import Step
from autopar.layouts.mesh import MeshShape
from autopar.schedule.holds import has_holds
from autopar.schedule.ir import Block, Buffer, Move, Run, Schedule
from autopar.search.folding import is_small
from autopar.spmd.signature import is_number

_SMALL = 2**18  # bytes; for a larger block, the copy into a bucket costs more than a collective
_FULL = 2**22


def in_buckets(schedule: Schedule, block: Block) -> Iterator[Run | list[Move]]:
    """The block's ops in order, and between them its moves, in lists that can travel together."""
    mesh = schedule.mesh
    # A bucket holds several copies at once, and a small program has too few moves to gain.
    if has_holds(schedule.graph) or is_small(schedule.graph):
        yield from (each if isinstance(each, Run) else [each] for each in block.body)
        return
    waiting: dict[tuple[int, object], list[Move]] = {}
    depth: dict[Buffer, int] = {}
    for instruction in (*block.body, None):
        if isinstance(instruction, Move):
            (source,), step = instruction.inputs, instruction.step
            depth[instruction.outputs[0]] = level = depth.get(source, 0) + 1
            joins = step.kind in ("all-gather", "reduce-scatter") and is_number(source.value)
            alike = (step.kind, step.axes, source.value.dtype)
            small = joins and 0 < _size(instruction, mesh) <= _SMALL
            waiting.setdefault((level, alike if small else source), []).append(instruction)
            continue
        for (_, key), moves in sorted(waiting.items(), key=lambda item: item[0][0]):
            yield from (
                ([move] for move in moves) if isinstance(key, Buffer) else _filled(moves, mesh)
            )
        waiting, depth = {}, {}
        if instruction is not None:
            yield instruction


def _size(move: Move, mesh: MeshShape) -> int:
    return max(local_bytes(b.value, b.layout, mesh) for b in (*move.inputs, *move.outputs))


def _filled(moves: Sequence[Move], mesh: MeshShape) -> Iterator[list[Move]]:
    bucket: list[Move] = []
    room = _FULL
    for move in moves:
        if _size(move, mesh) > room:
            yield bucket
            bucket, room = [], _FULL
        bucket.append(move)
        room -= _size(move, mesh)
    yield bucket


def run_together(steps: Sequence[Step], blocks: Sequence[Array], mesh: MeshShape) -> list[Array]:
    axes, n = steps[0].axes, mesh.ways(steps[0].axes)
    dims = [next(d for d, a in enumerate(s.before.dims) if a != s.after.dims[d]) for s in steps]
    if steps[0].kind == "all-gather":
        joined = device.all_gather(
            jnp.concatenate([x.ravel() for x in blocks]), axes, 0, tiled=False
        )
        parts = jnp.split(joined, np.cumsum([x.size for x in blocks[:-1]]), axis=1)
        return [
            jnp.moveaxis(part.reshape(n, *x.shape), 0, dim).reshape(_resized(x, dim, -1))
            for part, x, dim in zip(parts, blocks, dims, strict=True)
        ]
    rows = [
        jnp.moveaxis(x.reshape(_resized(x, dim, n, -1)), dim, 0).reshape(n, -1)
        for x, dim in zip(blocks, dims, strict=True)
    ]
    joined = device.reduce_scatter(jnp.concatenate(rows, axis=1), axes, 0, tiled=False)
    parts = jnp.split(joined, np.cumsum([x.size // n for x in blocks[:-1]]))
    return [p.reshape(_resized(x, d, -1)) for p, x, d in zip(parts, blocks, dims, strict=True)]


def _resized(x: Array, dim: int, *sizes: int) -> tuple[int, ...]:
    return (*x.shape[:dim], *sizes, *x.shape[dim + 1 :])
