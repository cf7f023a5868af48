"""Reads the plans of versions 1 and 2.

Version 2 added the traced program's fingerprint, the layouts of arguments and results, and
transforms as rows of integers. Version 3 has typed transforms, and leaves scalar constants out of
its fingerprints and its numbering.
"""

from __future__ import annotations

from collections.abc import Callable, Iterator, Mapping, Sequence
from typing import Any

from autopar.errors import AutoparError
from autopar.ir.numbering import constant_ops, numbered_ops, numbered_values, numbers_of
from autopar.ir.program import Program
from autopar.layouts.layout import Layout
from autopar.plan.fingerprint import digest, plain_params, slots_of
from autopar.spmd.graph import Graph
from autopar.transforms.base import Transform
from autopar.transforms.experts import ExpertGroups
from autopar.transforms.pad import Pad, PaddedDim
from autopar.transforms.per_matrix import PerMatrix
from autopar.transforms.pipeline import Stages
from autopar.transforms.pipeline.rolling import Roll
from autopar.transforms.regather import Regather
from autopar.transforms.regroup import Order, Regroup, RegroupedDim
from autopar.transforms.remat import Remat
from autopar.transforms.shard_scan import Sharded, ShardScans
from autopar.transforms.sub_axes import AxisCut, SubAxes
from autopar.transforms.tiling import Chunks, MicroBatches, Tile


def old_fingerprint(program: Program) -> str:
    numbers = numbers_of(numbered_values(program, ()))
    rows: list[Any] = [list(map(repr, numbers))]
    for block in program.blocks():
        for op in block.ops:
            name = "hold" if op.name == "residual" else op.name
            rows.append([name, plain_params(op), [numbers[value] for value in op.operands]])
        rows.append([numbers[value] for value in block.outputs])
    return digest(rows)


def old_transforms(content: Mapping[str, Any]) -> Iterator[Callable[[Graph], Transform]]:
    """Each needs the graph that it applies to, since that is what its numbers refer to."""

    def reader(name: str, rows: list[list[int]]) -> Callable[[Graph], Transform]:
        def read(graph: Graph) -> Transform:
            try:
                return _transform(name, rows, graph)
            except (LookupError, TypeError, ValueError) as error:
                raise AutoparError(f"{rows} is no {name} of this program.") from error

        return read

    yield from (reader(*rewrite) for rewrite in content.get("rewrites", ()))
    if content["holds"]:
        yield lambda graph: Regather()


def _transform(name: str, rows: list[list[int]], graph: Graph) -> Transform:
    program, axes = graph.program, graph.mesh.axes
    numbers, values = numbers_of(numbered_values(program)), list(graph.made_by)
    match name:
        case "split lengths" | "owners":
            work = tuple(Sharded(number, tuple(axes[at] for at in own)) for number, *own in rows)
            return PerMatrix(work) if name == "owners" else ShardScans(work)
        case "expert groups":
            return ExpertGroups(*rows[0])
        case "pad":
            return Pad(tuple(PaddedDim(numbers[values[at]], *rest) for at, *rest in rows))
        case "regroup":
            dims = (RegroupedDim(numbers[values[at]], dim, Order(*x)) for at, dim, *x in rows)
            return Regroup(tuple(dims))
        case "sub-axes":
            return SubAxes(tuple(AxisCut(list(graph.mesh)[at], major) for at, major in rows))
        case "roll":
            return Roll()
        case "micro-batches":
            return MicroBatches(Tile(*rows[0]))
        case "recompute":
            every, own = list(program.walk()), numbers_of(numbered_ops(program))
            ops = [every[at] for at in rows[0]]
            has_constants = not constant_ops(program).isdisjoint(ops)
            return Remat(tuple(own[op] for op in ops if op in own), has_constants)
        case "chunks":
            blocks = list(program.blocks())
            tiles = (Tile(numbers[blocks[b].ops[op].results[y]], *x) for b, op, y, *x in rows)
            return Chunks(tuple(tiles))
        case "pipeline":
            ((at, microbatches, repeats),) = rows
            return Stages(axes[at], microbatches, repeats)
    raise ValueError(name)


def version_1_results(
    content: Mapping[str, Any],
    graph: Graph,
    layouts: Sequence[Layout],
    can_lie: Callable[[Sequence[Layout]], bool],
) -> list[Layout]:
    """Version 1 lists the results' layouts after the operands of all top-level ops, and before
    those within regions, with no count of either. So take the run of layouts that fits the results
    and lies nearest to where today's program would have it, counted from either end."""
    program = (Regather().apply(graph) if content["holds"] else graph).program
    count = len(program.outputs)
    arguments = [layouts[number] for number in content["made"][: len(program.inputs)]]
    needed = [layouts[number] for number in content["needed"]]
    from_start = sum(len(op.operands) for op in program.ops)
    from_end = len(needed) - (len(list(slots_of(program, ()))) - from_start)
    exact = not any(op.regions for op in program.ops)

    def fits(start: int) -> bool:
        found, boundary = needed[start : start + count], graph.boundary
        return (
            can_lie(found)
            and all(pin.admits(found[at]) for at, pin in boundary.outputs.items())
            and all(
                found[y] is arguments[x]
                for y, x in boundary.donated.items()
                if y not in boundary.outputs
            )
        )

    starts = sorted(
        range(len(needed) - count + 1),
        key=lambda start: min((abs(start - from_end), 0), (abs(start - from_start), 1)),
    )
    start = from_end if exact else next(filter(fits, starts), from_end)
    return needed[start : start + count]
