"""A Schedule is what runs on each device: every op, reshard, bucket and barrier, in order."""

from __future__ import annotations

import operator
from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass, replace
from typing import NamedTuple

from autopar.exchange.reshard import Step
from autopar.ir.program import Op, Value
from autopar.layouts.layout import Layout
from autopar.layouts.mesh import MeshShape
from autopar.spmd.graph import End, Graph, Node
from autopar.spmd.placement import Placement
from autopar.spmd.rule import OpTraits
from autopar.spmd.site import Site


@dataclass(eq=False, slots=True)
class Buffer:
    """One device's block of a value. Exactly one instruction, or a block's entry, makes it."""

    value: Value
    layout: Layout


class Run(NamedTuple):
    """An op, on one device's blocks."""

    op: Op
    traits: OpTraits
    node: Node | None  # None for an op that has ports
    inputs: tuple[Buffer, ...]
    outputs: tuple[Buffer, ...]
    regions: tuple[Block, ...]


class Move(NamedTuple):
    """One step of a reshard."""

    step: Step
    inputs: tuple[Buffer, ...]
    outputs: tuple[Buffer, ...]
    wanted_by: End
    bitwise: bool = False  # at most one term of each sum is not zero, so bits are added as integers
    in_ring: bool = False  # it and the matmul next to it are a Ring


class Bucket(NamedTuple):
    """Gathers, or reduce-scatters, that travel as one collective."""

    moves: tuple[Move, ...]

    @property
    def inputs(self) -> tuple[Buffer, ...]:
        return tuple(move.inputs[0] for move in self.moves)

    @property
    def outputs(self) -> tuple[Buffer, ...]:
        return tuple(move.outputs[0] for move in self.moves)


class Barrier(NamedTuple):
    """Each output is its input, but XLA may read none until it has made them all."""

    inputs: tuple[Buffer, ...]
    outputs: tuple[Buffer, ...]


Instruction = Run | Move | Bucket | Barrier


class Ring(NamedTuple):
    """A gather and the matmul after it, or a matmul and the reduce-scatter after it, as one.

    The matmul runs once for each device's block of `dim` of one operand, and makes that block of
    `result_dim`.
    """

    move: Move
    run: Run
    operand: int
    dim: int
    result_dim: int

    @classmethod
    def of(cls, move: Move, run: Instruction | None) -> Ring | None:
        if not (isinstance(run, Run) and run.node and is_heavy(run)) or move.bitwise:
            return None
        buffers, signature = (*run.inputs, *run.outputs), run.node.signature
        takes_any_rows = run.traits.padding and not any(f.split.exchange for f in signature.factors)
        if not takes_any_rows or any(b.value.on_host or b.value.itemsize < 2 for b in buffers):
            return None
        if move.step.kind == "all-gather" and run.inputs.count(move.outputs[0]) == 1:
            dims = signature.operands[run.inputs.index(move.outputs[0])]
        elif move.step.kind == "reduce-scatter" and run.outputs == move.inputs:
            (dims,) = signature.results
        else:
            return None
        ends = zip(dims, move.step.before.dims, move.step.after.dims, strict=True)
        (cut,) = (factors for factors, before, after in ends if before != after)
        places = [(at, own.index(cut)) for at, own in enumerate(signature.operands) if cut in own]
        if len(places) != 1 or cut not in signature.results[0]:
            return None
        return cls(move, run, *places[0], signature.results[0].index(cut))

    @property
    def gathers(self) -> bool:
        return self.move.step.kind == "all-gather"

    @property
    def in_order(self) -> list[Instruction]:
        return [self.move, self.run] if self.gathers else [self.run, self.move]

    @property
    def inputs(self) -> tuple[Buffer, ...]:
        return tuple(self.move.inputs[0] if b in self.move.outputs else b for b in self.run.inputs)

    @property
    def outputs(self) -> tuple[Buffer, ...]:
        return (*self.move.outputs, *self.run.outputs) if self.gathers else self.move.outputs


class Block(NamedTuple):
    inputs: tuple[Buffer, ...]
    body: list[Instruction]
    outputs: tuple[Buffer, ...]
    # So many instructions at the start of a scan's body run an iteration early: once before the
    # loop, and then in each iteration for the next one. That is once more than the others.
    ahead: int = 0
    ahead_after: Buffer | None = None  # they wait for this, or XLA would put them first

    @property
    def prefetched(self) -> list[Buffer]:
        """What one iteration makes for the next to read."""
        read = {*self.outputs, *(b for each in self.body[self.ahead :] for b in each.inputs)}
        return [b for each in self.body[: self.ahead] for b in each.outputs if b in read]

    def rings(self) -> Iterator[Ring]:
        for before, each, after in zip(
            [None, *self.body], self.body, [*self.body[1:], None], strict=False
        ):
            if isinstance(each, Move) and each.in_ring:
                partner = after if each.step.kind == "all-gather" else before
                yield from filter(None, [Ring.of(each, partner)])


@dataclass(frozen=True, eq=False)
class Schedule:
    graph: Graph
    placements: Sequence[Placement]  # for each node
    root: Block

    @property
    def mesh(self) -> MeshShape:
        return self.graph.mesh

    def made(self, value: Value) -> Layout:
        node, position = self.graph.made_by[value]
        return self.placements[node.index].results[position]

    def needed(self, use: End) -> Layout:
        return self.placements[use.node.index].operands[use.position]

    def seen(self, buffers: Sequence[Buffer]) -> list[Layout]:
        """The layouts of arguments or results, on the caller's own mesh."""
        return [Layout(map(self.mesh.wholes, buffer.layout.dims)) for buffer in buffers]

    def site(self, node: Node) -> Site:
        return self.graph.site(node, self.placements[node.index])

    def walk(self) -> Iterator[tuple[Instruction, int]]:
        """Every instruction, and how often it runs. A loop of unknown length is listed once."""
        return _walk(self.root, 1, 1)

    def moves(self) -> Iterator[tuple[Move, int]]:
        """As `walk`, but only the moves, those in buckets too."""
        return ((move, times) for each, times in self.walk() for move in moves_of(each))


def _walk(block: Block, entries: int, iterations: int) -> Iterator[tuple[Instruction, int]]:
    for at, instruction in enumerate(block.body):
        yield instruction, entries * (iterations + (at < block.ahead))
        if isinstance(instruction, Run):
            for region in instruction.regions:
                yield from _walk(region, entries * iterations, known_iterations(instruction))


def moves_of(instruction: Instruction) -> tuple[Move, ...]:
    if isinstance(instruction, Bucket):
        return instruction.moves
    return (instruction,) if isinstance(instruction, Move) else ()


def regions_of(instruction: Instruction) -> tuple[Block, ...]:
    return instruction.regions if isinstance(instruction, Run) else ()


def with_inputs(instruction: Instruction, inputs: tuple[Buffer, ...]) -> Instruction:
    if isinstance(instruction, Bucket):
        pairs = zip(instruction.moves, inputs, strict=True)
        return Bucket(tuple(move._replace(inputs=(buffer,)) for move, buffer in pairs))
    return instruction._replace(inputs=inputs)


def known_iterations(run: Run) -> int:
    count = run.traits.iterations(run.op) if run.traits.iterations else 1
    return 1 if count is None else count


def is_residual(instruction: Instruction | None) -> bool:
    return isinstance(instruction, Run) and instruction.traits.is_residual


def is_backward(instruction: Instruction) -> bool:
    return isinstance(instruction, Run) and instruction.op.origin.backward


def is_heavy(instruction: Instruction) -> bool:
    """Whether it is a matmul, a convolution or attention."""
    node = instruction.node if isinstance(instruction, Run) else None
    return node is not None and node.signature.flops > 0


def is_light(instruction: Instruction) -> bool:
    """Whether it is an op that is nearly free and has no effect, and so may run out of turn."""
    if not isinstance(instruction, Run) or instruction.node is None:
        return False
    return instruction.traits.fuses or instruction.traits.aliases


def grows(step: Step, mesh: MeshShape) -> bool:
    return mesh.ways(step.after.split_axes) < mesh.ways(step.before.split_axes)


def map_blocks(block: Block, rewrite: Callable[[Block], Block]) -> Block:
    """Rewrites a block and every region within it. It stays the same object if nothing changes."""
    body = list(block.body)
    for at, each in enumerate(body):
        if isinstance(each, Run) and each.regions:
            regions = tuple(map_blocks(region, rewrite) for region in each.regions)
            if any(map(operator.is_not, regions, each.regions)):
                body[at] = each._replace(regions=regions)
    changed = any(map(operator.is_not, body, block.body))
    return rewrite(block._replace(body=body) if changed else block)


def map_instructions(schedule: Schedule, change: Callable[[Instruction], Instruction]) -> Schedule:
    """Changes each instruction of every block. The same object if none changes."""

    def rewrite(block: Block) -> Block:
        body = list(map(change, block.body))
        changed = any(new is not old for new, old in zip(body, block.body, strict=True))
        return block._replace(body=body) if changed else block

    root = map_blocks(schedule.root, rewrite)
    return schedule if root is schedule.root else replace(schedule, root=root)
