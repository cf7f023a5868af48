"""Shards a scan along its length, if no iteration needs another's results.

    lax.map(f, xs)  ->  shard_map(lambda own: lax.map(f, own))(xs)

A carry may only be a sum, such as a weight's gradient: each device adds up its own terms.
"""

from __future__ import annotations

import dataclasses
from collections.abc import Iterator, Sequence
from dataclasses import dataclass
from typing import NamedTuple, TypeVar

import jax.numpy as jnp
from jax import Array

from autopar.analysis.effects import may_run_apart
from autopar.analysis.layers import summed_carries
from autopar.analysis.reach import Reach
from autopar.cost.priced import Priced
from autopar.errors import AutoparError
from autopar.ir import divergence
from autopar.ir.numbering import numbered
from autopar.ir.program import Op, Origin, Program, Value
from autopar.ir.scan import Inputs, Scan
from autopar.ir.source import short
from autopar.ir.transform import edit
from autopar.layouts.mesh import Axes, MeshShape
from autopar.layouts.specs import Pin
from autopar.spmd.graph import Graph
from autopar.spmd.rewriter import Rewriter
from autopar.spmd.rule import RuleTable
from autopar.spmd.signature import overflows_soon
from autopar.transforms.base import Speedup

T = TypeVar("T")


class Sharded(NamedTuple):
    """Some work of the program, by its number, and the axes over which it is dealt out."""

    number: int
    axes: Axes


def chosen(rows: Sequence[Sharded], work: Sequence[T], mesh: MeshShape) -> list[tuple[T, Axes]]:
    numbers = [row.number for row in rows]
    for number, axes in rows:
        if not 0 < len({*axes} & {*mesh.axes}) == len(axes) or numbers.count(number) > 1:
            raise AutoparError(f"The work {number} cannot be dealt out over {axes}, on {mesh}.")
    return [(numbered(work, number, "independent work"), axes) for number, axes in rows]


@dataclass(frozen=True)
class ShardScans(Speedup):
    name = "shard scans"
    scans: tuple[Sharded, ...]

    @classmethod
    def propose(cls, plan: Priced) -> Iterator[ShardScans]:
        """The axes that the pins carry to a scan's length, and then also those that it has no other
        use for. Scans of one length are split alike, as the two passes of one must be."""
        graph, mesh = plan.graph, plan.graph.mesh
        if not (scans := list(_shardable(graph.program, graph.rules))):
            return
        arriving: dict[int, set[str]] = {scan.length: set() for scan in scans}
        unused: dict[int, set[str]] = {length: set() for length in arriving}
        for axis in mesh.axes:
            reaches = Reach(graph, axis).reaches
            for scan in scans:
                arrays = (*scan.op.operands, *scan.op.results)
                if any(reaches(stack, 0) for stack in (*scan.operands.xs, *scan.results.ys)):
                    arriving[scan.length].add(axis)
                elif not scan.operands.carries and not any(
                    reaches(x, dim) for x in arrays for dim in range(x.ndim)
                ):
                    unused[scan.length].add(axis)

        def axes_for(scan: Scan, spare: bool) -> Axes:
            own, others = arriving[scan.length], unused[scan.length] if spare else set()
            pinned = (dim for pin in graph.pins() for dim in pin.layout.dims if set(dim) == own)
            axes: Axes = ()
            for axis in (*next(pinned, mesh.ordered(own)), *mesh.ordered(others - own)):
                divides = scan.length and scan.length % mesh.ways((*axes, axis)) == 0
                axes += (axis,) if divides and not _accumulates_over(plan, scan, axis) else ()
            return axes

        tries = ([axes_for(scan, spare) for scan in scans] for spare in (False, True))
        rows = (tuple(Sharded(*row) for row in enumerate(each) if row[1]) for each in tries)
        yield from map(cls, filter(None, dict.fromkeys(rows)))

    def apply(self, graph: Graph) -> Graph:
        program, out = graph.program.copy(), Rewriter(graph.mesh, graph.rules)
        axes = dict(chosen(self.scans, list(_shardable(program, graph.rules)), graph.mesh))

        def visit(op: Op, operands: list[Value]) -> list[Value] | None:
            op.operands = operands
            return add_sharded(Scan(op), axes[Scan(op)], out) if Scan(op) in axes else None

        for block in list(program.blocks()):
            edit(block, visit, out)
        return graph.with_program(program)


def _shardable(block: Program, rules: RuleTable) -> Iterator[Scan]:
    """The outermost scans whose iterations could run on different devices."""
    for op in (op for op in block.ops if op.regions):
        if (scan := Scan.of(op)) and _may_regroup_carries(scan, rules) and may_run_apart(op, rules):
            yield scan
        else:
            for region in op.regions:
                yield from _shardable(region, rules)


def _may_regroup_carries(scan: Scan, rules: RuleTable) -> bool:
    """A narrow float adds up to another number in another order. Gradients in bfloat16 may, as
    they do over a split batch."""
    is_gradient = any(op.origin.backward for op in scan.op.walk())
    return all(summed_carries(scan, rules)) and not any(
        overflows_soon(y) or (y.dtype == jnp.bfloat16 and not is_gradient)
        for y in scan.results.carries
    )


def _accumulates_over(plan: Priced, scan: Scan, axis: str) -> bool:
    """Whether this is a loop over micro-batches, with weights that the axis splits. It is there to
    save memory, which whole weights and gradients on every device would undo."""
    if not scan.operands.carries or scan.op.origin.backward:
        return False
    return any(axis in plan.schedule.made(x).split_axes for x in scan.operands.consts)


def add_sharded(scan: Scan, axes: Axes, out: Rewriter) -> list[Value]:
    """Adds ops in which each device along `axes` runs its share of the iterations, and gives what
    stands in for the scan's results. They take over its body."""
    ways, origin, (consts, starts, stacks) = out.mesh.ways(axes), scan.op.origin, scan.operands
    if scan.length % ways:
        raise AutoparError(f"The {scan.length} iterations of {scan.op} do not split {ways} ways.")
    inside = dataclasses.replace(origin, manual=frozenset(axes))
    zeros = out.call(lambda: [jnp.zeros(x.shape, x.dtype) for x in starts], [], inside)
    given = Inputs(consts, zeros, [enter(out, stack, axes, origin) for stack in stacks])
    own = Scan.build(given, scan.body, scan.length // ways, origin)
    own.op.params = scan.op.params | {"length": own.length}
    for op in own.op.walk():
        op.origin = dataclasses.replace(op.origin, manual=inside.manual)
    if len(axes) < len(out.mesh.axes):
        divergence.mark_all_divergent([own.op])
    sums, parts = own.split_outputs(out.add(own.op))
    stacked, totals = [leave(out, part, axes, origin) for part in parts], []
    for start, part in zip(starts, sums, strict=True):
        (row,) = out.call(lambda x: x[None], [part], inside)
        totals += out.call(_total, [start, leave(out, row, axes, origin)], origin)
    return [*totals, *stacked]


def enter(out: Rewriter, stack: Value, axes: Axes, origin: Origin) -> Value:
    """A device's own rows, for ops to which these axes are manual."""
    own = Value((stack.shape[0] // out.mesh.ways(axes), *stack.shape[1:]), stack.dtype)
    edge, pin = {"manual": frozenset(axes)}, _rows_over(axes, stack, origin)
    return out.add(Op("shard_map_enter", [stack], [own], edge, origin, operand_pin=pin))[0]


def leave(out: Rewriter, own: Value, axes: Axes, origin: Origin) -> Value:
    """The rows of all devices along these axes."""
    stack = Value((own.shape[0] * out.mesh.ways(axes), *own.shape[1:]), own.dtype)
    edge, pin = {"manual": frozenset(axes)}, _rows_over(axes, stack, origin)
    return out.add(Op("shard_map_exit", [own], [stack], edge, origin, result_pin=pin))[0]


def _rows_over(axes: Axes, stack: Value, origin: Origin) -> Pin:
    return Pin((axes, *[None] * (stack.ndim - 1)), f"the work at {short(origin.source)}")


def _total(start: Array, parts: Array) -> Array:
    return start + parts.sum(0, dtype=parts.dtype)
