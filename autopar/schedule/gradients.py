"""Sends each weight's gradient while the rest of its layer's backward pass runs.

    dw = x.T @ dy; dw = reduce_scatter(dw); dx = dy @ w.T
    ->  dw = x.T @ dy; dw, dy = barrier(dw, dy); dw = reduce_scatter(dw); dx = dy @ w.T

XLA would put a layer's weight gradients last, and send them as one with little to hide behind.
"""

from __future__ import annotations

import itertools

from autopar.schedule.ir import (
    Barrier,
    Block,
    Buffer,
    Instruction,
    Move,
    Run,
    Schedule,
    is_heavy,
    is_light,
    map_instructions,
    with_inputs,
)
from autopar.schedule.prefetch import LEAST_BYTES, awaited_by_matmuls
from autopar.spmd.graph import local_bytes


def with_timely_gradients(schedule: Schedule) -> Schedule:
    """In every scan. The same object if none sends a gradient."""

    def in_loop(each: Instruction) -> Instruction:
        if not (isinstance(each, Run) and each.traits.sliced):
            return each
        (body,) = each.regions
        tied = _tied(body, schedule)
        return each if tied is body else each._replace(regions=(tied,))

    return map_instructions(schedule, in_loop)


def _tied(block: Block, schedule: Schedule) -> Block:
    """A barrier after each gradient waits for the one before to be sent, so XLA cannot combine the
    two, and holds back the other matmuls on its operands.

    The first holds nothing back: its operand is computed again, best in the kernel that follows
    the other matmul. And gradients made during a prefetch are left to XLA, which sends them late.
    """
    if len(sent := _sent_gradients(block, schedule)) < 2:
        return block
    last_read = {b: at for at, each in enumerate(block.body) if is_heavy(each) for b in each.inputs}
    latest: dict[Buffer, Buffer] = {}
    body: list[Instruction] = []
    due: Buffer | None = None
    for at, each in enumerate(block.body):
        if at in sent:
            run, completed = sent[at]
            if due:
                shared = (b for b in run.inputs if last_read[b] > at)
                passed = {b: Buffer(b.value, b.layout) for b in (*each.inputs, *shared, due)}
                body.append(Barrier(tuple(latest.get(b, b) for b in passed), (*passed.values(),)))
                latest.update(passed)
            due = completed
        body.append(with_inputs(each, tuple(latest.get(b, b) for b in each.inputs)))
        if block.ahead_after in each.outputs:
            sent = {}
    return block._replace(body=body, outputs=tuple(latest.get(b, b) for b in block.outputs))


def _sent_gradients(block: Block, schedule: Schedule) -> dict[int, tuple[Run, Buffer]]:
    """The matmuls whose partial sums no other one waits for, by the place of the move that begins
    to complete each. With each is the last move's result."""
    makers, awaited, found = dict[Buffer, Run](), awaited_by_matmuls(block), {}
    for at, each in enumerate(block.body):
        if isinstance(each, Barrier):
            passed = zip(each.inputs, each.outputs, strict=True)
            makers |= {new: makers[old] for old, new in passed if old in makers}
        elif isinstance(each, Run) and is_heavy(each) and each.op.origin.backward:
            (made, *_) = each.outputs
            size = local_bytes(made.value, made.layout, schedule.mesh)
            if made.layout.pending and made not in awaited and size >= LEAST_BYTES:
                makers[made] = each
        elif is_light(each) and len(each.inputs) == 1 and each.inputs[0] in makers:
            makers[each.outputs[0]] = makers[each.inputs[0]]
        elif isinstance(each, Move) and not each.in_ring and (made := each.inputs[0]) in makers:
            for move in itertools.takewhile(lambda x: isinstance(x, Move), block.body[at:]):
                made = move.outputs[0] if move.inputs == (made,) else made
            found[at] = makers[each.inputs[0]], made
    return found
