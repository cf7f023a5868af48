"""What a plan tells its reader: collectives, lost splits, and ops without a rule."""

from __future__ import annotations

import itertools
from collections.abc import Mapping
from dataclasses import dataclass, field
from typing import NamedTuple

from autopar.cost.forecast import communication, sent_by
from autopar.cost.machine import Machine
from autopar.explain import diagnosis
from autopar.explain.diagnosis import CauseKind, Positions
from autopar.explain.paths import AxisTrace
from autopar.explain.strategy import Strategy
from autopar.ir import loops
from autopar.ir.program import Op
from autopar.ir.source import short
from autopar.layouts.mesh import Axes
from autopar.schedule.ir import Move, Run, Schedule

_SUMS = ("all-reduce", "reduce-scatter")


class Parts(NamedTuple):
    """What a finding's `value` and `reason` are made of, for reports that group or reword them."""

    type: str
    moved: str  # the types with their layouts
    argument: str = ""  # the path of the argument behind the value
    link: str = ""  # "of" if the value is that argument, and "from" if it is made of it
    positions: Positions = ()

    def value(self, argument: str) -> str:
        return f"{self.moved} {self.link} {argument}" if self.link else self.moved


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
    _parts: Parts = field(repr=False)
    purpose: str = ""  # such as "FSDP: gathers weights"


@dataclass(frozen=True)
class Loss:
    """A value stops being split over `axis`. `op`, `scope` and `source` are the culprit's.

    `bytes` is all that the gather sends, also when it loses other axes along with this one.
    """

    axis: str
    op: str
    scope: str
    source: str
    cause: CauseKind
    reason: str
    value: str
    bytes: int
    _parts: Parts = field(repr=False)

    @property
    def advice(self) -> str:
        return diagnosis.ADVICE[self.cause]

    def __str__(self) -> str:
        return f"{self.value} loses {self.axis!r} ({self.reason})"


@dataclass(frozen=True)
class Fallback:
    """An op that has no rule, so that every device runs all of it."""

    op: str
    scope: str
    source: str

    def __str__(self) -> str:
        return f"{self.op} at {short(self.source)}" if self.source else self.op


class WhileLoop(NamedTuple):
    source: str
    iterations: int
    basis: str  # "bound", "given" or "assumed"


def while_loops(schedule: Schedule) -> list[WhileLoop]:
    """As the forecasts count them, the outermost first."""
    found, assumed = [], loops.Iterations(loops.ASSUMED, "assumed")
    for op in (op for op in schedule.graph.program.walk() if op.name == "while"):
        own = op.params.get("_iterations", assumed)
        found.append(WhileLoop(op.origin.source, own.count, own.source))
    return list(dict.fromkeys(found))


def collectives(strategy: Strategy, machine: Machine) -> list[Collective]:
    schedule = strategy.schedule
    found, traces = [], _traces(schedule)
    for instruction, times in schedule.walk():
        sent = communication(instruction, schedule, machine)
        for _, group in itertools.groupby(sent, lambda s: (id(s.by), *s.transfer[:2])):
            rounds = list(group)
            (kind, axes, *_), (op, reason, value, parts) = (
                rounds[0].transfer,
                _account(schedule, traces, rounds[0].by),
            )
            found.append(
                Collective(
                    kind=kind,
                    axes=schedule.mesh.wholes(axes),
                    bytes=round(times * sum(each.transfer.bytes for each in rounds)),
                    source=op.origin.source,
                    reason=reason,
                    op=str(op.name),
                    scope=diagnosis.scope_of(op),
                    value=value,
                    times=times * len(rounds),
                    seconds=times * sum(each.seconds for each in rounds),
                    _parts=parts,
                    purpose=strategy.purpose(rounds[0].by, axes),
                )
            )
    return found


def losses(schedule: Schedule) -> list[Loss]:
    found, traces = [], _traces(schedule)
    for move, times in schedule.moves():
        lost = {schedule.mesh.wholes([a]): a for a in diagnosis.lost_axes(schedule, move)}
        for (whole,), axis in lost.items():
            cause = traces[axis].why_left(move)
            op = cause.node.op if cause.node.op.origin.source else _op_of(schedule, move)
            value, parts = _moved(schedule, move, cause.positions)
            found.append(
                Loss(
                    axis=whole,
                    op=str(op.name),
                    scope=diagnosis.scope_of(op),
                    source=op.origin.source,
                    cause=cause.kind,
                    reason=cause.text,
                    value=value,
                    bytes=round(times * sum(sent.bytes for sent in sent_by(move, schedule))),
                    _parts=parts,
                )
            )
    return found


def fallbacks(schedule: Schedule) -> list[Fallback]:
    ops = (node.op for node in schedule.graph.nodes if node.is_fallback)
    return [Fallback(str(op.name), diagnosis.scope_of(op), op.origin.source) for op in ops]


def _traces(schedule: Schedule) -> dict[str, AxisTrace]:
    return {axis: AxisTrace(schedule, axis) for axis in schedule.mesh.axes}


def _account(
    schedule: Schedule, traces: Mapping[str, AxisTrace], instruction: Move | Run
) -> tuple[Op, str, str, Parts]:
    """The op that answers for what an instruction sends, the reason, and the value."""
    if isinstance(instruction, Move):
        reason, positions = _reason(schedule, traces, instruction)
        return _op_of(schedule, instruction), reason, *_moved(schedule, instruction, positions)
    assert instruction.node is not None
    reason = f"{diagnosis.describe(instruction.node)} exchanges data by its rule"
    made = ", ".join(f"{b.value} {b.layout}" for b in instruction.outputs)
    first = next((repr(b.value) for b in instruction.outputs), "")
    return instruction.op, reason, made, Parts(first, made)


def _reason(
    schedule: Schedule, traces: Mapping[str, AxisTrace], move: Move
) -> tuple[str, Positions]:
    step = move.step
    if step.kind in _SUMS:
        maker = diagnosis.describe(schedule.graph.made_by[move.inputs[0].value].node)
        return f"completes the partial {step.before.partial[step.axes[0]]} from {maker}", ()
    # A permute also runs over axes that stay on their dimensions.
    split = [axis for axis in step.axes if axis in step.before.split_axes]
    axis = min(split, key=lambda axis: step.before.dim_of(axis) == step.after.dim_of(axis))
    cause = traces[axis].why_left(move)
    return cause.text, cause.positions


def _op_of(schedule: Schedule, move: Move) -> Op:
    """A sum belongs to the op that left it owing, and any other move to the op that wants it."""
    maker, user = schedule.graph.made_by[move.inputs[0].value].node.op, move.wanted_by.node.op
    first, second = (maker, user) if move.step.kind in _SUMS else (user, maker)
    return first if first.origin.source or not second.origin.source else second


def _moved(schedule: Schedule, move: Move, positions: Positions) -> tuple[str, Parts]:
    value = move.inputs[0].value
    parts = Parts(
        repr(value), f"{value} {move.step.before} -> {move.step.after}", positions=positions
    )
    if (argument := diagnosis.argument_behind(schedule.graph, value)) is None:
        return parts.moved, parts
    parts = parts._replace(argument=argument.path, link="of" if argument is value else "from")
    return parts.value(argument.name), parts
