"""Lets each device run a vmapped while loop until its own examples are done.

The loop leaves a finished example as it is, so a device need not ask whether others still run. That
holds only if it sends nothing else over those axes, as a collective would wait for ever.
"""

from __future__ import annotations

from autopar.exchange.reshard import LOCAL
from autopar.schedule.ir import Block, Instruction, Move, Run, Schedule, map_blocks


def end_loops_locally(schedule: Schedule) -> Block:
    """It comes before buckets and barriers are made."""
    if not any("_batched" in op.params for op in schedule.graph.program.walk()):
        return schedule.root

    def edited(each: Instruction) -> Instruction:
        if not (isinstance(each, Run) and "_batched" in each.op.params):
            return each
        test, body = each.regions
        vote = test.body[-1]
        if not (isinstance(vote, Move) and _may_part(each, vote, schedule)):
            return each
        own = vote._replace(step=vote.step._replace(kind="own"))
        return each._replace(regions=(test._replace(body=[*test.body[:-1], own]), body))

    return map_blocks(schedule.root, lambda block: block._replace(body=[*map(edited, block.body)]))


def _may_part(loop: Run, vote: Move, schedule: Schedule) -> bool:
    (test, body), rank = loop.regions, loop.op.params["_batched"].rank
    reduction = vote.inputs[0].value.producer
    if vote.step.kind != "all-reduce" or reduction is None:
        return False
    examples = schedule.needed(schedule.graph.reader[reduction, 0]).dims
    if any(carry.layout.dims[:rank] != examples for carry in loop.outputs):
        return False
    return not any(_needs_others(x, vote, schedule) for x in (*test.body[:-1], *body.body))


def _needs_others(each: Instruction, vote: Move, schedule: Schedule) -> bool:
    axes = set(vote.step.axes)
    if isinstance(each, Move):
        return each.step.kind not in LOCAL and not axes.isdisjoint(each.step.axes)
    assert isinstance(each, Run)
    if each.op.has_effects or (each.node and each.node.is_fallback):
        return True
    exchange = each.node and each.traits.exchange and each.traits.exchange(schedule.site(each.node))
    if any(axes.intersection(sent.axes) for sent in exchange or ()):
        return True
    return any(_needs_others(x, vote, schedule) for region in each.regions for x in region.body)
