"""Keeps an optimizer's state on the host, and fetches it for the update, one weight's at a time.

g = grad(w); m = b * m + g  ->  g = grad(w); m = to_host(b * to_device(m) + g)
"""

from __future__ import annotations

import dataclasses
from collections.abc import Collection, Iterator, Sequence
from dataclasses import dataclass

from autopar import thresholds
from autopar.errors import AutoparError
from autopar.ir import memory
from autopar.ir.builder import Builder
from autopar.ir.program import Op, Origin, Program, Value
from autopar.ir.transform import Replacements, barrier, edit
from autopar.spmd.graph import Graph
from autopar.spmd.signature import is_number
from autopar.transforms.base import Transform
from autopar.traversal import post_order


@dataclass(frozen=True)
class OffloadState(Transform):
    """State that the caller keeps on the host is fetched in the same way."""

    name = "offload state"
    arguments: tuple[int, ...] = ()  # that move to the host, with the results that replace them

    @classmethod
    def as_given(cls, graph: Graph) -> OffloadState | None:
        return cls() if _late_fetches(graph.program) else None

    @classmethod
    def propose(cls, graph: Graph, room: float) -> OffloadState | None:
        """The largest first, within `room` bytes for each device."""
        program, devices, chosen = graph.program, graph.mesh.devices, []
        early = {x for op in program.ops[: _end_of_backward(program)] for x in op.operands}
        for at in sorted(graph.boundary.movable, key=lambda at: (-program.inputs[at].nbytes, at)):
            value = program.inputs[at]
            is_state = value not in early and is_number(value) and not value.on_host
            if is_state and thresholds.LEAST_OFFLOAD <= value.nbytes / devices <= room:
                chosen.append(at)
                room -= value.nbytes / devices
        return cls(tuple(sorted(chosen))) if chosen else None

    def apply(self, graph: Graph) -> Graph:
        program, new = graph.program.copy(), Replacements()
        results = {y: True for y, x in graph.boundary.donated.items() if x in self.arguments}
        if not graph.boundary.movable.issuperset(self.arguments):
            raise AutoparError("The state that is to be offloaded is not donated, or is pinned.")
        fetches = []
        for at in self.arguments:
            value = program.inputs[at]
            program.inputs[at] = dataclasses.replace(value, on_host=True)
            fetches.append(memory.transfer(program.inputs[at], False, Origin()))
            new[value] = fetches[-1].results[0]
        program.ops[:0] = fetches
        edit(program, lambda *_: None, Builder(graph.mesh), new)
        memory.place_results(program, results)
        _fetch_in_turn(program, _late_fetches(program), Builder(graph.mesh))
        return graph.with_program(program)


def _end_of_backward(program: Program) -> int:
    """How many ops come before the update. All do, if there is no backward pass."""
    ops = reversed(list(enumerate(program.ops, 1)))
    ends = (at for at, op in ops if any(x.origin.backward for x in op.walk()))
    return next(ends, len(program.ops))


def _late_fetches(program: Program) -> set[Op]:
    """Those of arguments that only the update reads."""
    given = {value for value in program.inputs if value.on_host}
    if not given:
        return set()
    early = {x for op in program.ops[: _end_of_backward(program)] for x in op.operands}
    return {
        op
        for op in program.ops
        if op.name == "device_put" and op.operands[0] in given and op.results[0] not in early
    }


def _fetch_in_turn(program: Program, fetches: Collection[Op], out: Builder) -> None:
    """Each group's fetches wait at a barrier until the group before is back on the host."""
    end = _end_of_backward(program)
    passes = [op for op in program.ops[:end] if op not in fetches]
    update = [op for op in program.ops[:end] if op in fetches] + program.ops[end:]
    read = {x for op in update for x in op.operands}
    awaited = [y for op in passes for y in op.results if y in read and y.ndim][-1:]
    order, new = list(passes), Replacements()
    gates: dict[Op, tuple[list[Value], list[Value]]] = {}
    for group in _groups(update, fetches):
        if own := [op for op in group if op in fetches]:
            gates[own[0]] = awaited, [op.operands[0] for op in own]
            awaited = [y for op in group for y in op.results if y.on_host] or awaited
        order += [*own, *(op for op in group if op not in fetches)]

    def visit(op: Op, operands: list[Value]) -> list[Value]:
        if tied := list(dict.fromkeys(x for part in gates.get(op, ()) for x in part)):
            passed = out.add(barrier([new[x] for x in tied], op.origin))
            new.update(zip(tied, passed, strict=True))
        op.operands = [new[x] for x in op.operands]
        return out.add(op)

    edit(program, visit, out, new, order)


def _groups(update: Sequence[Op], fetches: Collection[Op]) -> Iterator[list[Op]]:
    """What the last op that is left needs, and all that can then run with no further fetch."""
    left = dict.fromkeys(update)

    def missing(op: Op) -> list[Op]:
        return [x.producer for x in op.operands if x.producer in left and x.producer]

    # A store needs only its own leaf, but a weight's update needs all of that weight's state.
    stores_first = sorted(update, key=lambda op: not any(y.on_host for y in op.results))
    for last in reversed(stores_first):
        group = list(post_order([last] if last in left else [], missing))
        for op in group:
            del left[op]
        for op in list(left) if any(op in fetches for op in group) else ():
            if op not in fetches and not missing(op):
                group.append(op)
                del left[op]
        if group:
            yield group
