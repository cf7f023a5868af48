"""Follows one cut through a block: from op to op by their factors, and into regions by ports."""

from __future__ import annotations

import functools
from collections.abc import Callable, Iterator

from autopar.analysis.dimensions import ends_of
from autopar.analysis.effects import may_repeat
from autopar.ir.numbering import numbered_values
from autopar.ir.program import Op, Program, Value
from autopar.spmd.graph import End, Graph, Node
from autopar.transforms.tiling.cuts import Cut, Share, Step, cut_step, sum_step
from autopar.traversal import reachable

_MOST_REMADE = 16  # ops that are repeated for one reader of a mask


class Index:
    """Where each op, node and value of a program is."""

    def __init__(self, graph: Graph) -> None:
        program = self.program = graph.program
        self.graph, self.rules = graph, graph.rules
        self.may_repeat = functools.cache(functools.partial(may_repeat, rules=graph.rules))
        self.light_maker = functools.cache(self._light_maker)
        self.blocks = list(program.blocks())
        self.block_of = {op: block for block in self.blocks for op in block.ops}
        self.position = {op: i for block in self.blocks for i, op in enumerate(block.ops)}
        self._parent = {region: op for op in program.walk() for region in op.regions}
        self._steps: dict[tuple[int, int, Cut], Step | None] = {}
        self._own: dict[Op, list[Node]] = {}
        for op in program.walk():
            ends = [graph.reader[op, i] for i in range(len(op.operands))]
            ends += [graph.reader[r, i] for r in op.regions for i in range(len(r.outputs))]
            ends += [graph.made_by[y] for y in op.results]
            self._own[op] = list(dict.fromkeys(end.node for end in ends))
        self._home = {node: op for op, nodes in self._own.items() for node in nodes}

    def cut_step(self, node: Node, array: int, cut: Cut) -> Step | None:
        if (key := (node.kind, array, cut)) not in self._steps:
            self._steps[key] = cut_step(node, array, cut, self.rules)
        return self._steps[key]

    def nodes(self, op: Op) -> Iterator[Node]:
        """The op's own node or its ports, and all within its regions."""
        yield from self._own[op]
        for region in op.regions:
            for inner in region.walk():
                yield from self._own[inner]

    def owner(self, node: Node, block: Program) -> Op | None:
        """The op of this block that the node is part of. None at the block's edge and beyond."""
        op = self._home.get(node)
        while op and self.block_of[op] is not block:
            op = self._parent.get(self.block_of[op])
        return op

    def users(self, value: Value, block: Program) -> list[Op | None]:
        """With None for an output of the block."""
        return [self.owner(end.node, block) for end in self.graph.used_by[value]]

    def source(self, value: Value) -> Value:
        """For a region's input that is the same in every run, the value outside."""
        node = self.graph.made_by[value].node
        operands = node.op.operands
        is_passed = node.role == "port" and not value.producer and len(operands) == 1
        return self.source(operands[0]) if is_passed and operands[0].ndim == value.ndim else value

    def _light_maker(self, value: Value) -> Op | None:
        """The op that makes a constant, an iota, a broadcast, or a mask that is worked out from
        those. It costs less to make such a value again than to hold it."""
        value = self.source(value)
        held, pending = 0, [value]
        for _ in range(_MOST_REMADE):
            x = self.source(pending.pop())
            op, traits = x.producer, self.graph.made_by[x].node.traits
            if not op or op.result_pin or len(op.results) > 1 or not self.may_repeat(op):
                held += x.size
            elif traits.cheap:
                held += 0 if x is value else sum(operand.size for operand in op.operands)
            elif traits.pointwise:
                pending += op.operands
            else:
                held += x.size
            if held >= value.size or not pending:
                break
        return None if held >= value.size or pending else value.producer

    def flops(self, op: Op) -> float:
        return sum(node.signature.flops * node.iterations for node in self.nodes(op))


class Spread:
    """The steps that follow from one cut. Where two cuts of a value meet, the first holds, and
    `joins` tells of the clash."""

    def __init__(
        self,
        index: Index,
        block: Program,
        start: Value,
        cut: Cut,
        enters: Callable[[Op, Value], bool] = lambda op, through: True,
    ) -> None:
        self.index, self.block, self.start = index, block, (start, cut.dim)
        self.steps: dict[Node, Step] = {}
        self.reached: dict[Op, None] = {}  # the block's ops that have a step, as an ordered set

        def neighbours(cut_value: tuple[Value, Cut]) -> Iterator[tuple[Value, Cut]]:
            value, cut = cut_value
            for node, array in ends_of(index.graph, value):
                if node in self.steps or not (owner := index.owner(node, block)):
                    continue
                if enters(owner, value) and (step := index.cut_step(node, array, cut)):
                    self.steps[node], self.reached[owner] = step, None
                    arrays = (*node.op.operands, *node.op.results)
                    shares = zip(arrays, (*step.operands, *step.results), strict=True)
                    yield from ((x, share) for x, share in shares if isinstance(share, Cut))

        self.seen = set(reachable([(start, cut)], neighbours))
        self._pass_sums_to_edges()

    def _pass_sums_to_edges(self) -> None:
        """A partial sum that is made in a region can be added up only once it is out."""
        pending = list(self.steps)
        while pending:
            maker = pending.pop()
            owner = self.index.owner(maker, self.block)
            for value in maker.op.results:
                for node, position in self.index.graph.used_by[value]:
                    if self.made(value) != "sum" or node in self.steps:
                        continue
                    is_within = self.index.owner(node, self.block) is owner
                    if is_within and (step := sum_step(node, position)):
                        self.steps[node] = step
                        pending.append(node)

    def made(self, value: Value) -> Share:
        node, position = self.index.graph.made_by[value]
        return self.steps[node].results[position] if node in self.steps else None

    def wanted(self, end: End) -> Share:
        return self.steps[end.node].operands[end.position] if end.node in self.steps else None

    def joins(self, value: Value, end: End) -> bool:
        """Whether what a piece makes of a value will do for this reader. From all of it, a piece
        can take any share."""
        return self.made(value) in (None, self.wanted(end))

    def runs(self, op: Op) -> bool:
        """Whether an op of the block can run in a piece, given its operands as it wants them."""
        inner = (y for region in op.regions for y in numbered_values(region, ()))
        used_by = self.index.graph.used_by
        return self.index.may_repeat(op) and all(
            self.joins(y, end) for y in inner for end in used_by[y]
        )
