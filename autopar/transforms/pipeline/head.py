"""Finds the ops between the forward and backward layers, which 1F1B runs on each micro-batch."""

from __future__ import annotations

from collections.abc import Iterable, Mapping
from typing import NamedTuple

from autopar.analysis.layers import summed_carries
from autopar.ir.program import Op, Program, Value
from autopar.ir.scan import Scan
from autopar.spmd.graph import Graph
from autopar.transforms.pipeline.batches import NoPipeline, named, refusal
from autopar.transforms.pipeline.schedule import PipelineSchedule
from autopar.transforms.tiling.cuts import Cut
from autopar.transforms.tiling.loops import Loop, Loops
from autopar.transforms.tiling.propagation import Index, Spread


class Head(NamedTuple):
    """The last norm, the logits, the loss, and their gradients."""

    forward: Scan
    backward: Scan
    loop: Loop  # whose `leaving` are all that is read after the pipeline, the layers' results too
    within: Index


def find_head(
    block: Program, layers: Mapping[Scan, Loop], graph: Graph, table: PipelineSchedule
) -> Head:
    forward, backward = next(iter(layers)), list(layers)[-1]
    is_pair = len(layers) == 2 and backward.reverse != forward.reverse
    if not (is_pair and backward.op.origin.backward and backward.op in block.ops):
        raise _refusal(forward, "the step does not run them once forwards and once backwards")
    loops, (start, dim) = Loops(graph.of_block(block)), layers[forward].start
    spread = Spread(loops.index, block, start, Cut(dim))
    passed = _passed(forward, layers[forward], spread)
    inside, waiting = {forward.op}, dict[Op, Op]()  # each with the op that makes it wait
    for op in block.ops:
        makers = [x.producer for x in op.operands]
        if cause := next((waiting[x] for x in makers if x in waiting), None):
            waiting[op] = cause
        elif op is backward.op:
            waiting[op] = op
        elif not inside.isdisjoint(makers):
            is_there = all(x in passed for x in op.operands if x.producer is forward.op)
            if is_there and spread.runs(op) and loops.follows(op, inside, spread):
                inside.add(op)
            else:
                waiting[op] = op
    own = loops.with_feeders(inside - {forward.op}, spread) - {forward.op}
    if (cause := waiting[backward.op]) is backward.op:
        cause = _unfit(forward, backward, layers, own, passed, spread)
    ops = {forward.op, *own, backward.op}
    loop = None if cause else loops.of_ops(ops, spread)
    if not loop or loop.size % table.microbatches:
        what = named(cause) if cause else "the loss"
        raise _refusal(forward, f"{what} needs the whole batch before the backward pass can start")
    made = (y for op in block.ops if op in ops for y in op.results)
    leaving = tuple(y for y in made if not ops.issuperset(loops.index.users(y, block)))
    loop = loop._replace(ops=tuple(op for op in block.ops if op in own), leaving=leaving)
    return Head(forward, backward, loop, loops.index)


def _passed(scan: Scan, loop: Loop, spread: Spread) -> set[Value]:
    """The carries that the last stage has for one micro-batch."""
    sums = summed_carries(scan, spread.index.rules)
    shares = (loop.wanted[scan.body, at] for at in range(len(sums)))
    carries = zip(scan.results.carries, shares, strict=True)
    return {y for y, share in carries if share != "sum" and share == spread.made(y)}


def _unfit(
    forward: Scan,
    backward: Scan,
    layers: Mapping[Scan, Loop],
    head: Iterable[Op],
    passed: set[Value],
    spread: Spread,
) -> Op | None:
    """The maker of an operand that the backward layers cannot take a micro-batch at a time."""
    stacked = {
        y: layers[forward].wanted[forward.body, at] for at, y in enumerate(forward.op.results)
    }
    at_once = {*passed, *(y for op in head for y in op.results)}
    consts, carries, xs = backward.given
    for x, inside in (*consts, *carries, *xs):
        share = layers[backward].made.get(inside)
        if x in at_once:
            fits = (x, inside) in carries and share == spread.made(x) != "sum"
        else:
            is_stack = (x, inside) in xs and x in forward.results.ys
            fits = x.producer is not forward.op or (is_stack and share == stacked[x] != "sum")
        if not fits:
            return x.producer
    return None


def _refusal(scan: Scan, reason: str) -> NoPipeline:
    return refusal(scan, f"under 1F1B, {reason}. Use schedule='gpipe'")
