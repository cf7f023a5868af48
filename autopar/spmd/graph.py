"""A program as one flat graph of decisions: ops, the ports of regions, arguments and results."""

from __future__ import annotations

import functools
from collections import defaultdict
from collections.abc import Callable, Hashable, Mapping, Sequence
from dataclasses import dataclass, field, replace
from typing import Any, Literal, NamedTuple

from autopar.ir import loops
from autopar.ir.program import Op, Program, Value
from autopar.layouts.layout import Layout
from autopar.layouts.mesh import MeshShape
from autopar.layouts.specs import Pin
from autopar.spmd.placement import Placement
from autopar.spmd.rule import (
    FALLBACK,
    OpTraits,
    Port,
    Rule,
    RuleTable,
    Slot,
    signature_of,
    value_at,
)
from autopar.spmd.signature import Dims, Signature, signature
from autopar.spmd.site import Site


def expected_runs(op: Op, traits: OpTraits) -> float:
    """How often each region runs for one run of its op. Branches are taken to be equally likely,
    unless a pass has noted the odds of the only one that does any work."""
    if traits.alternatives:
        return float(op.params.get("odds", 1 / len(op.regions)))
    iterations = traits.iterations(op) if traits.iterations else 1
    return loops.ASSUMED if iterations is None else iterations


def local_bytes(value: Value, layout: Layout, mesh: MeshShape) -> int:
    return value.nbytes // mesh.ways(layout.split_axes)


@dataclass(frozen=True)
class Boundary:
    """What is asked of the program's inputs and outputs, by position."""

    inputs: Mapping[int, Pin] = field(default_factory=dict)
    outputs: Mapping[int, Pin] = field(default_factory=dict)
    donated: Mapping[int, int] = field(default_factory=dict)  # output -> the input it replaces
    updated: Mapping[int, int] = field(default_factory=dict)  # the same, but donated or not
    constants: Mapping[int, Any] = field(default_factory=dict)  # inputs that are closed-over arrays
    movable: frozenset[int] = frozenset()  # donated inputs whose memory the caller leaves open


@dataclass(eq=False, slots=True)
class Node:
    """One decision. For all roles but "op", `op` is a stand-in that passes values through."""

    index: int
    role: Literal["op", "port", "argument", "result"]
    op: Op
    traits: OpTraits
    signature: Signature
    kind: int  # equal for nodes that have the same placements at the same costs
    iterations: float  # how often it is expected to run
    is_fallback: bool = False
    stays_split: bool = False
    in_place: bool = False  # it writes a part of its first operand, and leaves the rest where it is


def pin_of(node: Node) -> tuple[Pin, Dims] | None:
    """A node's pin, with the dimensions of the array that it is on."""
    if node.op.operand_pin:
        return node.op.operand_pin, node.signature.operands[0]
    return (node.op.result_pin, node.signature.results[0]) if node.op.result_pin else None


class End(NamedTuple):
    """An operand or a result of a node."""

    node: Node
    position: int


class _Kinds(dict[Hashable, tuple[int, Signature]]):
    """A number and a signature for each kind of node."""

    def __init__(self) -> None:
        super().__init__()
        self._copies: dict[Hashable, tuple[tuple[int, Signature], Op]] = {}

    def of(self, op: Op, rule: Rule) -> tuple[int, Signature]:
        # The copies of an op share its parameters, which is far quicker to see than equality.
        at, types = op.origin, [(x.shape, x.dtype, x.on_host) for x in op.operands + op.results]
        same = id(op.params), id(at.context), at.manual, at.divergent, op.operand_pin, op.result_pin
        if (known := self._copies.get(copy := (op.name, same, *types))) is None:
            if (found := self.get(key := op.kind())) is None:
                self[key] = found = len(self), signature_of(rule, op)
            self._copies[copy] = known = found, op.copy([], [])  # which keeps those ids in use
        return known[0]


class Graph:
    def __init__(
        self,
        program: Program,
        boundary: Boundary,
        rules: RuleTable,
        mesh: MeshShape,
        like: Graph | None = None,
        saves_memory: bool = False,
    ) -> None:
        """A graph `like` another numbers its kinds the same, so that they can share caches.

        One that `saves_memory` may gather again, and is scheduled for a low peak before speed.
        """
        self.saves_memory = saves_memory
        self.program, self.boundary, self.rules, self.mesh = program, boundary, rules, mesh
        self.kinds: _Kinds = like.kinds if like else _Kinds()
        self.analyses: dict[object, Any] = {}  # what is worth keeping of them, by the analysis

    # A transform's result is often only the next one's input, so all these are made on demand.
    @functools.cached_property
    def _index(self) -> _Index:
        return _Index(self)

    @functools.cached_property
    def nodes(self) -> list[Node]:
        return self._index.nodes

    @functools.cached_property
    def made_by(self) -> dict[Value, End]:
        return self._index.made_by

    @functools.cached_property
    def used_by(self) -> dict[Value, list[End]]:
        return self._index.used_by

    @functools.cached_property
    def reader(self) -> dict[Slot, End]:
        return self._index.reader

    @functools.cached_property
    def iterations_of(self) -> dict[Value, float]:
        return self._index.iterations_of

    @functools.cached_property
    def node_of(self) -> dict[Op, Node]:
        """Of each op that has no ports."""
        return {node.op: node for node in self.nodes if node.role == "op"}

    def is_heavy(self, op: Op) -> bool:
        """Whether it is a matmul, a convolution or attention."""
        rule = self.rules.rule_for(op)
        is_light = rule.traits.fuses or rule.traits.ports
        return not is_light and self.kinds.of(op, rule)[1].flops > 0

    def with_program(self, program: Program) -> Graph:
        """For another form of the program, with the same inputs and outputs."""
        return Graph(program, self.boundary, self.rules, self.mesh, self)

    def of_block(self, block: Program) -> Graph:
        """A part of the program by itself, to be analysed."""
        return Graph(block, Boundary(), self.rules, self.mesh, self)

    def with_pins(self, change: Callable[[Pin], Pin], mesh: MeshShape) -> Graph:
        """A copy on another mesh, with each pin changed to suit."""
        program, old = self.program.copy(), self.boundary
        for op in program.walk():
            op.operand_pin = op.operand_pin and change(op.operand_pin)
            op.result_pin = op.result_pin and change(op.result_pin)
        inputs, outputs = (
            {at: change(p) for at, p in x.items()} for x in (old.inputs, old.outputs)
        )
        return Graph(program, replace(old, inputs=inputs, outputs=outputs), self.rules, mesh, self)

    def pins(self) -> list[Pin]:
        return [pinned[0] for node in self.nodes if (pinned := pin_of(node))]

    def site(self, node: Node, placement: Placement) -> Site:
        return Site(node.op, node.signature, placement, self.mesh)


class _Index:
    def __init__(self, graph: Graph) -> None:
        self.graph, program = graph, graph.program
        self.nodes: list[Node] = []
        self.made_by: dict[Value, End] = {}
        self.used_by: defaultdict[Value, list[End]] = defaultdict(list)
        self.reader: dict[Slot, End] = {}
        self.iterations_of: dict[Value, float] = {}
        self._add_inputs()
        self._add_block(program, 1)
        for index in range(len(program.outputs)):
            if (program, index) not in self.reader:
                end = Op("result", [], [], operand_pin=graph.boundary.outputs.get(index))
                self._add_port("result", Port(((program, index),), (), reduced=True), end, 1)

    def _add_inputs(self) -> None:
        """A donated argument and the result that replaces it are one decision."""
        replacing = {**self.graph.boundary.updated, **self.graph.boundary.donated}
        replaced_by = {source: result for result, source in replacing.items()}
        for index, value in enumerate(self.graph.program.inputs):
            pin, sources = self.graph.boundary.inputs.get(index), []
            if (result := replaced_by.get(index)) is not None:
                theirs = self.graph.boundary.outputs.get(result)
                if pin is None or theirs is None or pin == theirs:
                    pin, sources = pin or theirs, [(self.graph.program, result)]
            start = Op("argument", [], [], result_pin=pin)
            self._add_port("argument", Port(tuple(sources), (value,), reduced=True), start, 1)

    def _add_block(self, block: Program, iterations: float) -> None:
        self.iterations_of.update(dict.fromkeys(block.inputs, iterations))
        in_place = functools.cache(lambda: self._updates_in_place(block, iterations))
        for op in block.ops:
            self.iterations_of.update(dict.fromkeys(op.results, iterations))
            rule = self.graph.rules.rule_for(op)
            traits = rule.traits
            if traits.ports:
                for port in traits.ports(op):
                    origin = replace(op.origin, manual=port.manual) if port.manual else op.origin
                    self._add_port("port", port, Op(op.name, [], [], origin=origin), iterations)
                for region in op.regions:
                    self._add_block(region, iterations * expected_runs(op, traits))
                continue
            kind, derived = self.graph.kinds.of(op, rule)
            node = Node(
                len(self.nodes), "op", op, traits, derived, kind, iterations, rule is FALLBACK
            )
            if traits.overwrites and op in in_place():
                kinds, node.in_place = self.graph.kinds, True
                node.kind = kinds.setdefault((kind, "in place"), (len(kinds), derived))[0]
            self._add(node, [(op, position) for position in range(len(op.operands))])

    def _updates_in_place(self, block: Program, iterations: float) -> set[Op]:
        """Updates, as of a K/V cache, that are the last to read an earlier update's result. The
        first of such a chain is one too if its array is a loop's, or is donated to its end."""
        kept = set(block.outputs)
        last_reader = {x: op for op in block.ops for x in op.operands if x not in kept}
        found, first = set[Op](), dict[Value, Op]()
        for op in block.ops:
            if self.graph.rules.rule_for(op).traits.overwrites:
                x, y = op.operands[0], op.results[0]
                if x in first and last_reader.get(x) is op:
                    first[y] = first[x]
                    found.add(op)
                else:
                    first[y] = op
        donated = self.graph.boundary.donated if block is self.graph.program else {}
        for at, y in enumerate(block.outputs):
            if (start := first.get(y)) and last_reader.get(x := start.operands[0]) is start:
                is_donated = at in donated and block.inputs[donated[at]] is x
                if is_donated or (iterations > 1 and x.producer is None):
                    found.add(start)
        return found

    def _add_port(
        self, role: Literal["port", "argument", "result"], port: Port, op: Op, iterations: float
    ) -> None:
        # Assigned, not passed to Op(), so that the values keep their true producers.
        op.operands = [value_at(slot) for slot in port.sources]
        op.results = list(port.targets)
        kinds, key = self.graph.kinds, (op.kind(), len(op.operands), port.reduced)
        if key not in kinds:
            kinds[key] = len(kinds), _through(op, port)
        kind, derived = kinds[key]
        is_seen = role != "port" and self.graph.mesh.whole is not self.graph.mesh
        traits = _OF_CALLERS if is_seen else _OF_PORTS
        node = Node(len(self.nodes), role, op, traits, derived, kind, iterations)
        node.stays_split = port.stays_split
        self._add(node, port.sources)

    def _add(self, node: Node, slots: Sequence[Slot]) -> None:
        self.nodes.append(node)
        for position, (slot, value) in enumerate(zip(slots, node.op.operands, strict=True)):
            self.reader[slot] = end = End(node, position)
            self.used_by[value].append(end)
        for position, value in enumerate(node.op.results):
            self.made_by[value] = End(node, position)


def _has_whole_axes(site: Site) -> bool:
    """Callers know only the axes of their own mesh."""
    layouts, mesh = (*site.placement.operands, *site.placement.results), site.mesh
    return all(mesh.parts(mesh.wholes(axes)) == axes for each in layouts for axes in each.dims)


_OF_PORTS, _OF_CALLERS = OpTraits(aliases=True), OpTraits(aliases=True, allows=_has_whole_axes)


def _through(op: Op, port: Port) -> Signature:
    """A value with an extra leading dimension is a scan's stack of the others."""
    rank = min(value.ndim for value in (*op.operands, *op.results))
    operands, results = (
        [[*[None] * (value.ndim - rank), *range(rank)] for value in side]
        for side in (op.operands, op.results)
    )
    return signature(op, operands, results, linear=[] if port.reduced else [range(len(operands))])
