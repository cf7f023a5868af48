"""What a plan tells its reader: collectives, lost splits, and ops without a rule."""

from __future__ import annotations

import itertools
from dataclasses import dataclass

from autopar.layouts.mesh import Axes
from autopar.planning.diagnosis import CauseKind, describe, lost_axes, reason, why_moved
from autopar.planning.forecast import sent_by
from autopar.planning.hardware import Machine
from autopar.planning.schedule import Move, Schedule
from autopar.program.ir import Op


@dataclass(frozen=True)
class Collective:
    """`bytes` and `seconds` are for one device and a whole step, over all `times` that it runs."""

    kind: str
    axes: Axes
    bytes: int
    source: str
    reason: str
    op: str
    scope: str
    value: str
    times: int
    seconds: float


@dataclass(frozen=True)
class Loss:
    """A value stops being split over `axis`. `op`, `scope` and `source` are the culprit's."""

    axis: str
    op: str
    scope: str
    source: str
    cause: CauseKind
    reason: str
    value: str
    bytes: int

    def __str__(self) -> str:
        return f"{self.value} loses {self.axis!r}: {self.reason}"


@dataclass(frozen=True)
class Fallback:
    op: str
    scope: str
    source: str

    def __str__(self) -> str:
        return f"{self.op} at {self.source}"


def collectives(schedule: Schedule, machine: Machine) -> list[Collective]:
    found = []
    for instruction, times in schedule.walk():
        if not (sent := sent_by(instruction, schedule)):
            continue
        if isinstance(instruction, Move):
            op, why, value = (
                _op_of(schedule, instruction),
                reason(schedule, instruction),
                _moved(instruction),
            )
        else:
            assert instruction.node is not None
            op, why = instruction.op, f"{describe(instruction.node)} exchanges data by its rule"
            value = ", ".join(f"{b.value} {b.layout}" for b in instruction.outputs)
        for (kind, axes), group in itertools.groupby(sent, key=lambda t: (t.kind, t.axes)):
            rounds = list(group)
            size, seconds = sum(t.bytes for t in rounds), sum(map(machine.seconds, rounds))
            place = (op.origin.source, why, op.name, op.origin.scope, value)
            found.append(
                Collective(
                    kind, axes, round(size * times), *place, times * len(rounds), seconds * times
                )
            )
    return found


def losses(schedule: Schedule) -> list[Loss]:
    found = []
    for move, times in schedule.walk():
        if not isinstance(move, Move):
            continue
        for axis in lost_axes(schedule, move):
            dim = move.step.before.dim_of(axis)
            assert dim is not None
            cause = why_moved(schedule, move.wanted_by, dim, axis)
            op = cause.node.op if cause.node.op.origin.source else _op_of(schedule, move)
            size = round(times * sum(sent.bytes for sent in sent_by(move, schedule)))
            place = (op.name, op.origin.scope, op.origin.source)
            found.append(Loss(axis, *place, cause.kind, cause.text, _moved(move), size))
    return found


def fallbacks(schedule: Schedule) -> list[Fallback]:
    ops = (node.op for node in schedule.graph.nodes if node.is_fallback)
    return [Fallback(op.name, op.origin.scope, op.origin.source) for op in ops]


def _op_of(schedule: Schedule, move: Move) -> Op:
    """A sum belongs to the op that left it owing, and any other move to the op that wants it."""
    maker, user = schedule.graph.made_by[move.inputs[0].value].node.op, move.wanted_by.node.op
    first, second = (maker, user) if move.step.before.pending else (user, maker)
    return first if first.origin.source else second


def _moved(move: Move) -> str:
    value = move.inputs[0].value
    return f"{value.name} {value} {move.step.before} -> {move.step.after}".lstrip()
