"""Writes out a graph whose nodes are placed: every op in order, with the reshards between them."""

from __future__ import annotations

import functools
from collections.abc import Sequence

from autopar.exchange.reshard import Step, estimate, reshard_steps
from autopar.ir.program import Op, Program, Value
from autopar.layouts.layout import Layout
from autopar.layouts.mesh import MeshShape
from autopar.schedule.ir import Block, Buffer, Instruction, Move, Run, Schedule, grows
from autopar.spmd.graph import End, Graph
from autopar.spmd.placement import Placement


def write(graph: Graph, placements: Sequence[Placement]) -> Schedule:
    placed = Schedule(graph, placements, Block((), [], ()))
    return Schedule(graph, placements, _BlockWriter(placed, graph.program).block)


class _BlockWriter:
    """Reductions come as early as they can and gathers as late, which holds the least memory."""

    def __init__(self, schedule: Schedule, program: Program) -> None:
        self.schedule, self.graph = schedule, schedule.graph
        self.body: list[Instruction] = []
        self.versions: dict[Value, dict[Layout, Buffer]] = {}
        self.trees: dict[Value, dict[Layout, Step]] = {}
        self.arguments = set(program.inputs)
        inputs = tuple(map(self._define, program.inputs))
        for op in program.ops:
            self._run(op)
        self.block = Block(inputs, self.body, self._read(program, program.outputs))

    def _define(self, value: Value) -> Buffer:
        (maker, position), placements = self.graph.made_by[value], self.schedule.placements
        buffer = Buffer(value, placements[maker.index].results[position])
        self.versions[value] = versions = {buffer.layout: buffer}
        if maker.traits.is_residual and (held := maker.op.operands[0]) in self.arguments:
            layout = self.schedule.made(held)  # an argument is still there, for nothing
            versions.setdefault(layout, self.versions[held][layout])
        wanted = {placements[x.index].operands[at]: None for x, at in self.graph.used_by[value]}
        if not wanted.keys() <= versions.keys():
            self.trees[value] = _reshard_tree(tuple(versions), tuple(wanted), self.graph.mesh)
        return buffer

    def _run(self, op: Op) -> None:
        inputs, node = self._read(op, op.operands), self.graph.node_of.get(op)
        traits = node.traits if node else self.graph.rules.rule_for(op).traits
        regions = tuple([_BlockWriter(self.schedule, region).block for region in op.regions])
        outputs = tuple(map(self._define, op.results))
        self.body.append(Run(op, traits, node, inputs, outputs, regions))
        for value in op.results:
            for use in self.graph.used_by[value] if value in self.trees else ():
                for step in self._path(value, self.schedule.needed(use)):
                    if grows(step, self.graph.mesh):
                        break
                    self._move(value, step, use)

    def _read(self, owner: Op | Program, values: Sequence[Value]) -> tuple[Buffer, ...]:
        buffers: list[Buffer] = []
        for position, value in enumerate(values):
            if value not in self.trees and len(versions := self.versions[value]) == 1:
                buffers += versions.values()  # as most values are: read as they are made
                continue
            use = self.graph.reader[owner, position]
            layout = self.schedule.needed(use)
            for step in self._path(value, layout):
                self._move(value, step, use)
            buffers.append(self.versions[value][layout])
        return tuple(buffers)

    def _path(self, value: Value, layout: Layout) -> list[Step]:
        steps = []
        while layout not in self.versions[value]:
            steps.append(self.trees[value][layout])
            layout = steps[-1].before
        return steps[::-1]

    def _move(self, value: Value, step: Step, use: End) -> None:
        versions = self.versions[value]
        versions[step.after] = Buffer(value, step.after)
        self.body.append(Move(step, (versions[step.before],), (versions[step.after],), use))


@functools.lru_cache(maxsize=16384)
def _reshard_tree(
    have: tuple[Layout, ...], wanted: tuple[Layout, ...], mesh: MeshShape
) -> dict[Layout, Step]:
    """The step that makes each layout. One may be made first, for the others to be cut from."""

    def cost(steps: Sequence[Step]) -> tuple[float, int]:
        return sum(sent.bytes for step in steps for sent in estimate(step, mesh)), len(steps)

    def tree(relay: Layout) -> dict[Layout, Step]:
        made: dict[Layout, Step] = {}
        for target in (relay, *wanted):
            sources = (*have, *made)
            steps = min((reshard_steps(source, target, mesh) for source in sources), key=cost)
            made.update((step.after, step) for step in steps if step.after not in sources)
        return made

    relays = (have[0], *wanted, have[0].reduced()) if len(wanted) > 1 else have[:1]
    return min(map(tree, relays), key=lambda made: cost(list(made.values())))
