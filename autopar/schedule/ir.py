"""A Schedule is the program with a Layout on every buffer, and every reshard written out."""

from __future__ import annotations

import functools
from collections.abc import Iterator, Sequence
from dataclasses import dataclass
from typing import NamedTuple

from autopar.errors import AutoparError
from autopar.exchange.reshard import Step, estimate, reshard_steps
from autopar.layouts.layout import Layout
from autopar.layouts.mesh import MeshShape
from autopar.program.ir import Op, Program, Value
from autopar.spmd.graph import End, Graph, Node
from autopar.spmd.placement import Placement
from autopar.spmd.rule import OpTraits

HOLD = "hold"  # the op that keeps a value from the forward pass for the backward pass


@dataclass(eq=False, slots=True)
class Buffer:
    value: Value
    layout: Layout


class Move(NamedTuple):
    step: Step
    inputs: tuple[Buffer]
    outputs: tuple[Buffer]
    wanted_by: End


class Run(NamedTuple):
    op: Op
    traits: OpTraits
    node: Node | None  # None for an op that has ports
    inputs: tuple[Buffer, ...]
    outputs: tuple[Buffer, ...]
    regions: tuple[Block, ...]


class Block(NamedTuple):
    inputs: tuple[Buffer, ...]
    body: list[Move | Run]
    outputs: tuple[Buffer, ...]


class Schedule:
    def __init__(self, graph: Graph, placements: Sequence[Placement]) -> None:
        self.graph, self.mesh, self.placements = graph, graph.mesh, placements
        self._nodes = {node.op: node for node in graph.nodes}
        self.root = _BlockWriter(self, graph.program).block
        verify(self)

    def made(self, value: Value) -> Layout:
        node, position = self.graph.made_by[value]
        return self.placements[node.index].results[position]

    def needed(self, use: End) -> Layout:
        return self.placements[use.node.index].operands[use.position]

    def node_of(self, op: Op) -> Node | None:
        return self._nodes.get(op)

    def walk(self, block: Block | None = None, times: int = 1) -> Iterator[tuple[Move | Run, int]]:
        """Every instruction, and how often it runs. A while loop's body counts once."""
        for instruction in (block or self.root).body:
            yield instruction, times
            if isinstance(instruction, Run):
                for region in instruction.regions:
                    yield from self.walk(region, times * trips(instruction))


def trips(run: Run) -> int:
    count = run.traits.trips(run.op) if run.traits.trips else 1
    return 1 if count is None else count


def grows(step: Step, mesh: MeshShape) -> bool:
    return mesh.ways(step.after.split_axes) < mesh.ways(step.before.split_axes)


class _BlockWriter:
    """Reductions come as early as they can and gathers as late, which holds the least memory."""

    def __init__(self, schedule: Schedule, program: Program) -> None:
        self.schedule, self.graph = schedule, schedule.graph
        self.body: list[Move | Run] = []
        self.versions: dict[Value, dict[Layout, Buffer]] = {}
        self.trees: dict[Value, dict[Layout, Step]] = {}
        self.arguments = set(program.inputs)
        inputs = tuple(map(self._define, program.inputs))
        for op in program.ops:
            self._run(op)
        self.block = Block(inputs, self.body, self._read(program, program.outputs))

    def _define(self, value: Value) -> Buffer:
        buffer = Buffer(value, self.schedule.made(value))
        self.versions[value] = versions = {buffer.layout: buffer}
        op = value.producer
        if op and op.name == HOLD and op.operands[0] in self.arguments:  # still there, for nothing
            layout = self.schedule.made(op.operands[0])
            versions.setdefault(layout, self.versions[op.operands[0]][layout])
        wanted = dict.fromkeys(map(self.schedule.needed, self.graph.used_by[value]))
        self.trees[value] = _reshard_tree(tuple(versions), tuple(wanted), self.graph.mesh)
        return buffer

    def _run(self, op: Op) -> None:
        inputs, node = self._read(op, op.operands), self.schedule.node_of(op)
        traits = node.traits if node else self.graph.rules.rule_for(op).traits
        regions = tuple(_BlockWriter(self.schedule, region).block for region in op.regions)
        outputs = tuple(map(self._define, op.results))
        self.body.append(Run(op, traits, node, inputs, outputs, regions))
        for value in op.results:
            for use in self.graph.used_by[value] if self.trees[value] else ():
                for step in self._path(value, self.schedule.needed(use)):
                    if grows(step, self.graph.mesh):
                        break
                    self._move(value, step, use)

    def _read(self, owner: Op | Program, values: Sequence[Value]) -> tuple[Buffer, ...]:
        buffers = []
        for position, value in enumerate(values):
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


def verify(schedule: Schedule) -> None:
    """Every buffer has a valid Layout and is made before it is read. No sum is left owing."""
    mesh = schedule.mesh
    valid = functools.cache(lambda layout, shape: layout.fault(shape, mesh))

    def check(block: Block) -> None:
        ready = set(block.inputs)
        for instruction in block.body:
            where = instruction.op if isinstance(instruction, Run) else instruction.step.kind
            if not ready.issuperset(instruction.inputs):
                raise _bug(f"{where} reads a value before it is made")
            ready.update(instruction.outputs)
            for region in instruction.regions if isinstance(instruction, Run) else ():
                check(region)
        for buffer in ready:
            if fault := valid(buffer.layout, buffer.value.shape):
                maker = buffer.value.producer or buffer.value.name
                raise _bug(
                    f"{buffer.value} from {maker} has the layout {buffer.layout}, but {fault}"
                )

    check(schedule.root)
    if any(buffer.layout.pending for buffer in (*schedule.root.inputs, *schedule.root.outputs)):
        raise _bug("an argument or a result is a partial sum")


def _bug(what: str) -> AutoparError:
    return AutoparError(f"The plan is invalid: {what}. Check any rule of your own with check_rule.")
