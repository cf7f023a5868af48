"""Sends residuals to the host in the forward pass, and fetches them for the backward pass.

    h = x @ w; ...; dw = h.T @ dy  ->  h = x @ w; s = to_host(h); ...; dw = to_device(s).T @ dy

A copy is slow, so each is given other layers' matmuls to run beside.
"""

from __future__ import annotations

import bisect
import dataclasses
import functools
import itertools
from collections import defaultdict
from collections.abc import Iterator, Sequence
from dataclasses import dataclass
from typing import Any, NamedTuple

import jax.numpy as jnp

from autopar import thresholds
from autopar.analysis.layers import flops_of_ops
from autopar.cost.machine import Machine
from autopar.errors import AutoparError
from autopar.ir import memory
from autopar.ir.builder import Builder
from autopar.ir.numbering import numbered, numbered_values, numbers_of
from autopar.ir.program import Op, Program, Value
from autopar.ir.scan import Inputs, Scan
from autopar.ir.transform import Replacements, barrier, edit
from autopar.spmd.graph import Graph
from autopar.spmd.signature import is_number
from autopar.transforms.base import Transform
from autopar.transforms.remat.policy import op_seconds
from autopar.transforms.remat.segments import Layer, find_layers


class Room(NamedTuple):
    """What the hosts can take."""

    bytes: float  # for each device
    ways: float  # among how many devices a residual is split
    hidden: bool = True  # only what can be copied while the forward pass computes


@dataclass(frozen=True)
class Offload(Transform):
    name = "offload"
    values: tuple[int, ...]  # stacks of residuals, or the residuals of unrolled layers

    @classmethod
    def propose(
        cls, graph: Graph, machine: Machine, room: Room, wanted: float
    ) -> tuple[Offload | None, int]:
        """As near to `wanted` bytes of the whole program as there is room for, and how many."""
        chosen, total = list[Value](), 0
        for values, most in _candidates(graph, machine, room):
            for value in values:
                if total < wanted and value.nbytes <= min(most, room.bytes * room.ways - total):
                    chosen.append(value)
                    total, most = total + value.nbytes, most - value.nbytes
        numbers = numbers_of(numbered_values(graph.program)) if chosen else {}
        return (cls(tuple(sorted(numbers[x] for x in chosen))) if chosen else None), total

    def apply(self, graph: Graph) -> Graph:
        values = numbered_values(graph.program)
        left = {numbered(values, number, "value") for number in self.values}
        copies: dict[Any, Any] = {}
        program = graph.program.copy(copies)
        flops = {copies[op]: count for op, count in flops_of_ops(graph).items()}
        unrolled: dict[Program, list[Value]] = defaultdict(list)
        for layer in find_layers(graph):
            own = [copies[x] for x in _residuals(layer) if x in left]
            left.difference_update(_residuals(layer))
            if own and layer.scans:
                forward, backward = (Scan(copies[scan.op]) for scan in layer.scans[:2])
                _offload_stacks(copies[layer.block], forward, backward, own, Builder(graph.mesh))
            elif own:
                unrolled[layer.block] += own
        if left:
            raise AutoparError("A value that is to be offloaded is no layer's residual.")
        for block, own in unrolled.items():
            work = [flops.get(op, 0.0) for op in copies[block].ops]
            _offload_values(copies[block], own, work, Builder(graph.mesh))
        return graph.with_program(program)


def _residuals(layer: Layer) -> list[Value]:
    if layer.scans is None:
        return [x for x in layer.residuals if x not in layer.block.outputs and not x.on_host]
    forward, backward, stacks = layer.scans
    return stacks if forward.reverse != backward.reverse else []


def _candidates(graph: Graph, machine: Machine, room: Room) -> Iterator[tuple[list[Value], float]]:
    """Values in the order in which to take them, with the bytes that the link has time for.

    A scan's largest come first, and of unrolled layers the earliest, which have the most time.
    """
    seconds, least = op_seconds(graph, machine), thresholds.LEAST_OFFLOAD * room.ways
    rate = thresholds.HOST_LINK_SHARE * machine.hardware.host_bandwidth * room.ways
    for _, group in itertools.groupby(find_layers(graph), lambda x: id(x.scans or x.block)):
        layers = list(group)
        values = [
            x
            for layer in layers
            for x in _residuals(layer)
            if x.nbytes >= least * layer.copies
            and is_number(x)
            and not graph.made_by[x].node.traits.cheap
        ]
        if layers[0].scans:
            values.sort(key=lambda stack: -stack.nbytes)
        elif room.hidden:  # XLA gives each copy a few milliseconds of work, however long it takes
            continue
        busy = sum(x.copies * seconds.get(op, 0.0) for x in layers for op in x.ops)
        yield values, rate * busy / graph.mesh.devices if room.hidden else float("inf")


def _offload_stacks(
    block: Program, forward: Scan, backward: Scan, stacks: Sequence[Value], out: Builder
) -> None:
    """Each iteration sends the residuals of the one before, and fetches those of the one after.

    So row i on the host is from layer i - 1, and the last layer's never leave the device.
    """
    rows, carries_before = dict(forward.made.ys), len(forward.inputs.carries)
    for stack in stacks:
        row, origin = rows[stack], (rows[stack].producer or forward.op).origin
        zeros = functools.partial(jnp.zeros, row.shape, row.dtype)
        (start,) = out.call(zeros, [], forward.op.origin)
        stored = dataclasses.replace(stack, on_host=True)

        earlier, last = forward.add_carry(start, row)
        forward.body.ops.insert(0, send := memory.transfer(earlier, True, origin))
        ys = [(stored, send.results[0]) if x is stack else (x, y) for x, y in forward.made.ys]
        forward.rewire(forward.given, ys)

        stored_row = dataclasses.replace(row.like(), on_host=True)
        fetch = memory.transfer(stored_row, False, dataclasses.replace(origin, backward=True))
        at_hand, _ = backward.add_carry(last, fetch.results[0])
        consts, carries, xs = backward.given
        renamed = Replacements((inside, at_hand) for x, inside in xs if x is stack)
        xs = [*(pair for pair in xs if pair[0] is not stack), (stored, stored_row)]
        backward.rewire(Inputs(consts, carries, xs), backward.made.ys)
        backward.body.ops.insert(0, fetch)
        edit(backward.body, lambda *_: None, Builder(out.mesh), renamed)
    if carries_before:
        _first_of_all(forward, carries_before, Builder(out.mesh))
    at = block.ops.index(forward.op)
    block.ops[at:at] = out.ops


def _first_of_all(scan: Scan, others: int, out: Builder) -> None:
    """Makes the layer wait for the carries after the first `others`, which are to be sent.

    XLA copies each before it is sent, and would put that copy just ahead of the next value.
    """
    body, carries = scan.body, scan.inputs.carries
    tied = [max(carries[:others], key=lambda x: x.nbytes), *carries[others:]]
    gate = barrier(tied, scan.op.origin)
    edit(body, lambda *_: None, out, Replacements(zip(tied, gate.results, strict=True)))
    body.ops.insert(0, gate)


def _offload_values(
    block: Program, values: Sequence[Value], work: Sequence[float], out: Builder
) -> None:
    """The copies go at an even pace, by the FLOPs in `work`, and barriers tie them to matmuls.

    Left alone, XLA would end each send as late, and start each fetch as early, as it can.
    """
    ops, chosen = block.ops, set(values)
    turn = next(at for at, op in enumerate(ops) if not op.origin.is_forward)
    clock = list(itertools.accumulate(work))
    made = {y: at for at, op in enumerate(ops) for y in op.results if y in chosen}
    late = reversed(list(enumerate(ops))[turn:])
    needed = {x: at for at, op in late for x in op.operands if x in chosen}
    pace = clock[max(turn - 1, 0)] * thresholds.HOST_LINK_SHARE / sum(x.nbytes for x in values)
    anchors = _anchors(block, work)

    def anchor(time: float, first: int, last: int) -> int:
        """The last matmul to end by then, or else the first op, of those in this range."""
        end = min(bisect.bisect_right(clock, time) - 1, last)
        found = anchors[bisect.bisect_right(anchors, end) - 1] if anchors else first
        return found if first <= found <= last else first

    sent, fetched = defaultdict[Op, list[Value]](list), defaultdict[Op, list[Value]](list)
    time = 0.0
    for value in sorted(values, key=made.__getitem__):
        time = max(time, clock[made[value]]) + pace * value.nbytes
        after = next(iter(anchors[bisect.bisect_right(anchors, made[value]) :] or anchors[-1:]), 0)
        sent[ops[anchor(time, min(max(after, made[value]), turn - 1), turn - 1)]].append(value)
    time = clock[-1]
    for value in sorted(values, key=needed.__getitem__, reverse=True):
        time = min(time, clock[needed[value] - 1]) - pace * value.nbytes
        fetched[ops[anchor(time, turn - 1, needed[value] - 1)]].append(value)
    new, stored = Replacements(), dict[Value, Value]()

    def visit(op: Op, operands: list[Value]) -> list[Value]:
        op.operands = operands
        results = list(out.add(op))
        for value in filter(chosen.__contains__, results):
            (stored[value],) = out.add(memory.transfer(value, True, op.origin))
        if tied := list(dict.fromkeys((*sent.get(op, ()), *fetched.get(op, ())))):
            passed = out.add(barrier([*results, *(stored[x] for x in tied)], op.origin))
            results, on_host = passed[: len(results)], passed[len(results) :]
            stored.update(zip(tied, on_host, strict=True))
        for value in fetched.get(op, ()):
            (new[value],) = out.add(memory.transfer(stored[value], False, op.origin))
        return results

    edit(block, visit, out, new)


def _anchors(block: Program, work: Sequence[float]) -> list[int]:
    """The matmuls that a later one waits for. XLA is free to put off any other."""
    awaited, found = set[Value](), []
    for at, op in reversed(list(enumerate(block.ops))):
        is_awaited = not awaited.isdisjoint(op.results)
        if is_awaited or work[at]:
            awaited.update(op.operands)
        if is_awaited and work[at]:
            found.append(at)
    return found[::-1]
