"""Finds the parts of a forward pass that can each be computed again on their own."""

from __future__ import annotations

import math
from collections.abc import Iterator, Sequence
from dataclasses import dataclass
from typing import NamedTuple

import numpy as np

from autopar.analysis.effects import may_repeat
from autopar.analysis.layers import live_bytes
from autopar.ir.program import Op, Program, Value
from autopar.ir.scan import Scan, scans_in
from autopar.spmd.graph import Graph, expected_runs
from autopar.spmd.rule import RuleTable


class Scans(NamedTuple):
    """A forward scan, and the backward scan that alone reads these of its stacked results."""

    forward: Scan
    backward: Scan
    stacks: list[Value]


@dataclass(eq=False)
class Layer:
    """A scan's body, or a run of ops between two places where little is passed on."""

    block: Program  # in which the backward pass reads it
    ops: list[Op]
    residuals: list[Value]
    free: set[Value]  # in memory anyway
    fixed: set[Op]  # never computed again
    copies: int  # of each kept value: a scan stacks one for each step
    runs: float
    scans: Scans | None = None


def find_layers(graph: Graph) -> list[Layer]:
    """Kept with the graph, since every policy is applied to the same one."""
    if Layer not in graph.analyses:
        graph.analyses[Layer] = list(_layers_in(graph.program, graph, 1))
    return list(graph.analyses[Layer])


def _layers_in(block: Program, graph: Graph, runs: float) -> Iterator[Layer]:
    late = _backward_ops(block)
    readers: dict[Value, list[Op | Program]] = {value: [block] for value in block.outputs}
    for op in block.ops:
        for value in op.operands:
            readers.setdefault(value, []).append(op)
    turn = next((at for at, op in enumerate(block.ops) if op in late), 0)
    pairs = [pair for x in scans_in(block.ops[:turn]) if (pair := _scans_of(x, readers, late))]
    yield from (_scanned(block, pair, graph, runs) for pair in pairs)
    yield from _unrolled(block, block.ops[:turn], readers, late, graph, runs)
    paired = {scan.op for pair in pairs for scan in pair[:2]}
    for op in block.ops:
        for region in () if op in paired else op.regions:
            inner = runs * expected_runs(op, graph.rules.rule_for(op).traits)
            yield from _layers_in(region, graph, inner)


def _backward_ops(block: Program) -> set[Op]:
    """With all that follows from them, such as an optimizer's update."""
    late: set[Op] = set()
    for op in block.ops:
        follows = any(value.producer in late for value in op.operands)
        if follows or not op.origin.is_forward:
            late.add(op)
    return late


def _scans_of(
    forward: Scan, readers: dict[Value, list[Op | Program]], late: set[Op]
) -> Scans | None:
    stacks: dict[Scan, list[Value]] = {}
    for stack in forward.results.ys if forward.length else ():
        own = list(dict.fromkeys(readers.get(stack, ())))
        if len(own) == 1 and (reader := Scan.of(own[0])) and reader.op in late:
            consts, carries, _ = reader.operands
            if reader.length == forward.length and not (stack in consts + carries or stack.on_host):
                stacks.setdefault(reader, []).append(stack)
    if not stacks:
        return None
    backward = max(stacks, key=lambda reader: sum(stack.nbytes for stack in stacks[reader]))
    return Scans(forward, backward, stacks[backward])


def _scanned(block: Program, scans: Scans, graph: Graph, runs: float) -> Layer:
    forward, backward, stacks = scans
    body, inside = forward.body, dict(zip(forward.op.results, forward.body.outputs, strict=True))
    residuals = list(dict.fromkeys(inside[stack] for stack in stacks))
    free = {inside[stack] for stack in set(forward.results.ys) - set(stacks)}
    free.update(forward.inputs.consts, forward.inputs.xs)
    stack_of = dict(zip(backward.body.inputs, backward.op.operands, strict=True))
    users = (op for op in backward.body.ops if _is_users(op, graph.rules))
    read = (stack_of.get(value) for op in users for value in op.operands)
    saved = {inside[stack].producer for stack in read if stack in inside}
    fixed = {op for op in body.ops if op in saved or not _can_repeat(op, graph)}
    return Layer(
        block, body.ops, residuals, free, fixed, forward.length, runs * forward.length, scans
    )


def _unrolled(
    block: Program,
    ops: Sequence[Op],
    readers: dict[Value, list[Op | Program]],
    late: set[Op],
    graph: Graph,
    runs: float,
) -> Iterator[Layer]:
    """The last layer is left out: its backward pass follows at once."""

    def read_late(op: Op) -> list[Value]:
        return [y for y in op.results if not op.regions and not late.isdisjoint(readers.get(y, ()))]

    last_read = {value: at for at, op in enumerate(ops) for value in op.operands}
    volume = np.cumsum([sum(value.nbytes for value in read_late(op)) for op in ops])
    start = 0
    for end in _narrows(live_bytes(ops), volume):
        part = list(ops[start : end + 1])
        made = [value for op in part for value in op.results]
        # Whatever passes from one layer to another is kept, so that each can start afresh.
        free = {value for op in part for value in op.operands}.difference(made)
        free.update(value for value in made if last_read.get(value, 0) > end)
        free.update(value for value in made if block in readers.get(value, ()))
        fixed = {op for op in part if op.regions or not _can_repeat(op, graph)}
        for op in part:
            if any(
                _is_users(r, graph.rules)
                for y in op.results
                for r in readers.get(y, ())
                if r in late
            ):
                fixed.add(op)
        if residuals := [value for op in part for value in read_late(op)]:
            yield Layer(block, part, residuals, free, fixed, 1, runs)
        start = end + 1


def _narrows(passed: np.ndarray, volume: np.ndarray) -> list[int]:
    """The ops after which less is passed on than anywhere nearby.

    `volume` is the running total of the residuals. Keeping n boundaries of b bytes and holding one
    layer's v / n is least for layers of sqrt(v b) bytes, so that sets what "nearby" means.
    """
    if not len(volume) or not volume[-1]:
        return []
    busy = passed[(volume > 0) & (volume < volume[-1]) & (passed > 0)]
    if not len(busy):
        return []
    reach = math.sqrt(volume[-1] * np.quantile(busy, 0.1)) / 2
    lows, highs = np.searchsorted(volume, volume - reach), np.searchsorted(volume, volume + reach)
    found: list[int] = []
    for at, (low, high) in enumerate(zip(lows, highs, strict=True)):
        is_apart = volume[at] - (volume[found[-1]] if found else 0) >= reach
        if (
            is_apart
            and volume[at] < volume[-1]
            and passed[at] <= passed[low : max(high, at + 1)].min()
        ):
            found.append(at)
    return found


def _is_users(op: Op | Program, rules: RuleTable) -> bool:
    """Whether it belongs to a jax.checkpoint, whose operands are what the user chose to keep."""
    if not isinstance(op, Op):
        return False
    traits = rules.rule_for(op).traits
    return op.origin.recomputed or (traits.aliases and traits.ports is not None)


def _can_repeat(op: Op, graph: Graph) -> bool:
    """All devices would repeat an op that cannot be split."""

    def is_split(x: Op) -> bool:
        node = graph.node_of.get(x)
        return not node or bool(node.signature.factors) or all(v.size == 1 for v in x.operands)

    return may_repeat(op, graph.rules) and all(map(is_split, op.walk()))
