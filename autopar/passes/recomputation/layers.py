"""Finds the parts of a forward pass that can each be computed again on their own."""

from __future__ import annotations

import math
from collections.abc import Iterator, Sequence
from dataclasses import dataclass
from typing import NamedTuple

import numpy as np

from autopar.program.ir import Op, Program, Value
from autopar.spmd.graph import expected_runs
from autopar.spmd.rule import FALLBACK, RuleTable


class Scans(NamedTuple):
    """A forward scan, and the backward scan that alone reads these of its stacked results."""

    forward: Op
    backward: Op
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


def find_layers(block: Program, rules: RuleTable, runs: float = 1) -> Iterator[Layer]:
    late = _backward_ops(block)
    readers: dict[Value, list[Op | Program]] = {value: [block] for value in block.outputs}
    for op in block.ops:
        for value in op.operands:
            readers.setdefault(value, []).append(op)
    turn = next((at for at, op in enumerate(block.ops) if op in late), 0)
    pairs = [pair for op in block.ops[:turn] if (pair := _scans_of(op, readers, late, rules))]
    yield from (_scanned(block, pair, rules, runs) for pair in pairs)
    yield from _unrolled(block, block.ops[:turn], readers, late, rules, runs)
    paired = {op for pair in pairs for op in pair[:2]}
    for op in block.ops:
        for region in () if op in paired else op.regions:
            inner = runs * expected_runs(op, rules.rule_for(op).traits)
            yield from find_layers(region, rules, inner)


def _backward_ops(block: Program) -> set[Op]:
    """With all that follows from them, such as an optimizer's update."""
    late: set[Op] = set()
    for op in block.ops:
        follows = any(value.producer in late for value in op.operands)
        if op.origin.backward or op.origin.recomputed or follows:
            late.add(op)
    return late


def _length(op: Op | Program, rules: RuleTable) -> int | None:
    """Of a scan. None for anything else."""
    trips = rules.rule_for(op).traits.trips if isinstance(op, Op) and op.regions else None
    return trips(op) if trips and isinstance(op, Op) else None


def first_stack(scan: Op) -> int:
    """The position of a scan's first stacked operand."""
    return int(scan.params["consts"] + scan.params["carry"])


def _scans_of(
    forward: Op, readers: dict[Value, list[Op | Program]], late: set[Op], rules: RuleTable
) -> Scans | None:
    if not (length := _length(forward, rules)):
        return None
    stacks: dict[Op, list[Value]] = {}
    for stack in forward.results[forward.params["carry"] :]:
        match list(dict.fromkeys(readers.get(stack, ()))):
            case [Op() as reader] if reader in late and _length(reader, rules) == length:
                if stack not in reader.operands[: first_stack(reader)] and not stack.on_host:
                    stacks.setdefault(reader, []).append(stack)
    if not stacks:
        return None
    backward = max(stacks, key=lambda reader: sum(stack.nbytes for stack in stacks[reader]))
    return Scans(forward, backward, stacks[backward])


def _scanned(block: Program, scans: Scans, rules: RuleTable, runs: float) -> Layer:
    forward, backward, stacks = scans
    (body,), (later,), carry = forward.regions, backward.regions, forward.params["carry"]
    inside = dict(zip(forward.results, body.outputs, strict=True))
    residuals = list(dict.fromkeys(inside[stack] for stack in stacks))
    free = {inside[stack] for stack in set(forward.results[carry:]) - set(stacks)}
    free.update(body.inputs[: forward.params["consts"]], body.inputs[first_stack(forward) :])
    stack_of = dict(zip(later.inputs, backward.operands, strict=True))
    read = (
        stack_of.get(value) for op in later.ops if _is_users(op, rules) for value in op.operands
    )
    saved = {inside[stack].producer for stack in read if stack in inside}
    fixed = {op for op in body.ops if op in saved or not _can_repeat(op, rules)}
    length = forward.params["length"]
    return Layer(block, body.ops, residuals, free, fixed, length, runs * length, scans)


def _unrolled(
    block: Program,
    ops: Sequence[Op],
    readers: dict[Value, list[Op | Program]],
    late: set[Op],
    rules: RuleTable,
    runs: float,
) -> Iterator[Layer]:
    """The last layer is left out: its backward pass follows at once."""

    def read_late(op: Op) -> list[Value]:
        return [y for y in op.results if not op.regions and not late.isdisjoint(readers.get(y, ()))]

    last_read = {value: at for at, op in enumerate(ops) for value in op.operands}
    change = np.zeros(len(ops) + 1)
    for at, op in enumerate(ops):
        for value in op.results:
            change[at] += value.nbytes
            change[last_read.get(value, at)] -= value.nbytes
    volume = np.cumsum([sum(value.nbytes for value in read_late(op)) for op in ops])
    start = 0
    for end in _narrows(change.cumsum()[:-1], volume):
        part = list(ops[start : end + 1])
        made = [value for op in part for value in op.results]
        # Whatever passes from one layer to another is kept, so that each can start afresh.
        free = {value for op in part for value in op.operands}.difference(made)
        free.update(value for value in made if last_read.get(value, 0) > end)
        free.update(value for value in made if block in readers.get(value, ()))
        fixed = {op for op in part if op.regions or not _can_repeat(op, rules)}
        for op in part:
            if any(
                _is_users(r, rules) for y in op.results for r in readers.get(y, ()) if r in late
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


def _can_repeat(op: Op, rules: RuleTable) -> bool:
    """Random bits follow from their key, so they can. A callback or foreign code may differ."""
    rule = rules.rule_for(op)
    if op.has_effects or rule.traits.stateful or rule is FALLBACK or op.origin.manual:
        return False
    if any(value.on_host for value in (*op.operands, *op.results)):
        return False
    if rule.traits.ports:
        return all(_can_repeat(inner, rules) for region in op.regions for inner in region.ops)
    is_small = all(value.size == 1 for value in op.operands)
    return is_small or bool(rules.signature_for(op).factors)  # else all devices would repeat it
