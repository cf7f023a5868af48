"""A program as one flat graph of decisions: ops, the ports of regions, arguments and results."""

from __future__ import annotations

from collections.abc import Hashable, Mapping, Sequence
from dataclasses import dataclass, field
from typing import Any, Literal, NamedTuple

from autopar.layouts.layout import Layout
from autopar.layouts.mesh import MeshShape
from autopar.layouts.specs import Pin
from autopar.program.ir import Op, Program, Value
from autopar.spmd.placement import Placement
from autopar.spmd.rule import FALLBACK, OpTraits, Port, RuleTable, Slot, signature_of, value_at
from autopar.spmd.signature import Dims, Signature, signature
from autopar.spmd.site import Site

# Of a loop whose length is not known: enough that work is rather done outside it.
ASSUMED_TRIPS = 8


def expected_runs(op: Op, traits: OpTraits) -> float:
    """How often each region runs for one run of its op. Branches are taken to be equally likely."""
    if traits.alternatives:
        return 1 / len(op.regions)
    trips = traits.trips(op) if traits.trips else 1
    return ASSUMED_TRIPS if trips is None else trips


def local_bytes(value: Value, layout: Layout, mesh: MeshShape) -> int:
    return value.nbytes // mesh.ways(layout.split_axes)


@dataclass(frozen=True)
class Boundary:
    """What is asked of the program's inputs and outputs, by position."""

    inputs: Mapping[int, Pin] = field(default_factory=dict)
    outputs: Mapping[int, Pin] = field(default_factory=dict)
    donated: Mapping[int, int] = field(default_factory=dict)  # output -> the input it replaces
    updated: Mapping[int, int] = field(default_factory=dict)  # the same, but donated or not


@dataclass(eq=False, slots=True)
class Node:
    """One decision. For all roles but "op", `op` is a stand-in that passes values through."""

    index: int
    role: Literal["op", "port", "argument", "result"]
    op: Op
    traits: OpTraits
    signature: Signature
    kind: int  # equal for nodes that have the same placements at the same costs
    trips: float  # how often it is expected to run
    is_fallback: bool = False
    stays_split: bool = False


def pin_of(node: Node) -> tuple[Pin, Dims] | None:
    """A node's pin, with the dimensions of the array that it is on."""
    if node.op.operand_pin:
        return node.op.operand_pin, node.signature.operands[0]
    return (node.op.result_pin, node.signature.results[0]) if node.op.result_pin else None


class End(NamedTuple):
    """An operand or a result of a node."""

    node: Node
    position: int


class Graph:
    def __init__(
        self,
        program: Program,
        boundary: Boundary,
        rules: RuleTable,
        mesh: MeshShape,
        like: Graph | None = None,
        saves_memory: bool = False,
        rewrites: tuple[Any, ...] = (),
    ) -> None:
        """A graph `like` another numbers its kinds the same, so that they can share caches.

        One that `saves_memory` has holds, and is scheduled for a low peak before speed. `rewrites`
        are those that led here from the simplified program, for a saved plan to repeat.
        """
        self.saves_memory, self.rewrites = saves_memory, rewrites
        self.without_holds: Graph = like if like and saves_memory else self
        self.program, self.boundary, self.rules, self.mesh = program, boundary, rules, mesh
        self.nodes: list[Node] = []
        self.made_by: dict[Value, End] = {}
        self.used_by: dict[Value, list[End]] = {}
        self.reader: dict[Slot, End] = {}
        self.trips_of: dict[Value, float] = {}
        self._kinds: dict[Hashable, tuple[int, Signature]] = like._kinds if like else {}
        self._add_inputs()
        self._add_block(program, 1)
        for index in range(len(program.outputs)):
            if (program, index) not in self.reader:
                end = Op("result", [], [], operand_pin=boundary.outputs.get(index))
                self._add_port("result", Port(((program, index),), (), reduced=True), end, 1)

    def site(self, node: Node, placement: Placement) -> Site:
        return Site(node.op, node.signature, placement, self.mesh)

    def _add_inputs(self) -> None:
        """A donated argument and the result that replaces it are one decision."""
        replacing = {**self.boundary.updated, **self.boundary.donated}
        replaced_by = {source: result for result, source in replacing.items()}
        for index, value in enumerate(self.program.inputs):
            pin, sources = self.boundary.inputs.get(index), []
            if (result := replaced_by.get(index)) is not None:
                theirs = self.boundary.outputs.get(result)
                if pin is None or theirs is None or pin == theirs:
                    pin, sources = pin or theirs, [(self.program, result)]
            start = Op("argument", [], [], result_pin=pin)
            self._add_port("argument", Port(tuple(sources), (value,), reduced=True), start, 1)

    def _add_block(self, block: Program, trips: float) -> None:
        self.trips_of.update(dict.fromkeys(block.inputs, trips))
        for op in block.ops:
            self.trips_of.update(dict.fromkeys(op.results, trips))
            rule = self.rules.rule_for(op)
            traits = rule.traits
            if traits.ports:
                for port in traits.ports(op):
                    self._add_port("port", port, Op(op.name, [], [], origin=op.origin), trips)
                for region in op.regions:
                    self._add_block(region, trips * expected_runs(op, traits))
                continue
            key = op.kind()
            if key not in self._kinds:
                self._kinds[key] = len(self._kinds), signature_of(rule, op)
            kind, derived = self._kinds[key]
            node = Node(len(self.nodes), "op", op, traits, derived, kind, trips, rule is FALLBACK)
            self._add(node, [(op, position) for position in range(len(op.operands))])

    def _add_port(
        self, role: Literal["port", "argument", "result"], port: Port, op: Op, trips: float
    ) -> None:
        # Assigned, not passed to Op(), so that the values keep their true producers.
        op.operands = [value_at(slot) for slot in port.sources]
        op.results = list(port.targets)
        key = (op.kind(), len(op.operands), port.reduced)
        if key not in self._kinds:
            self._kinds[key] = len(self._kinds), _through(op, port)
        kind, derived = self._kinds[key]
        is_seen = role != "port" and self.mesh.whole is not self.mesh
        traits = OpTraits(aliases=True, allows=_has_whole_axes if is_seen else None)
        node = Node(len(self.nodes), role, op, traits, derived, kind, trips)
        node.stays_split = port.stays_split
        self._add(node, port.sources)

    def _add(self, node: Node, slots: Sequence[Slot]) -> None:
        self.nodes.append(node)
        for position, (slot, value) in enumerate(zip(slots, node.op.operands, strict=True)):
            self.reader[slot] = end = End(node, position)
            self.used_by.setdefault(value, []).append(end)
        for position, value in enumerate(node.op.results):
            self.made_by[value] = End(node, position)
            self.used_by.setdefault(value, [])


def _has_whole_axes(site: Site) -> bool:
    """Callers know only the axes of their own mesh."""
    layouts, mesh = (*site.placement.operands, *site.placement.results), site.mesh
    return all(mesh.parts(mesh.wholes(axes)) == axes for each in layouts for axes in each.dims)


def _through(op: Op, port: Port) -> Signature:
    """A value with an extra leading dimension is a scan's stack of the others."""
    rank = min(value.ndim for value in (*op.operands, *op.results))
    operands, results = (
        [[*[None] * (value.ndim - rank), *range(rank)] for value in side]
        for side in (op.operands, op.results)
    )
    return signature(op, operands, results, linear=[] if port.reduced else [range(len(operands))])
