"""Finds isomorphic subgraphs: heavy work that is done alike on several matrices, as by Muon.

A value's *root* is the one matrix that it is made from, with only scalars, vectors and constants
besides. A *job* is the work on one root that leads to a heavy op or follows from one.
"""

from __future__ import annotations

import functools
from collections.abc import Hashable, Iterator, Sequence
from typing import NamedTuple

from autopar.analysis.effects import may_run_apart
from autopar.analysis.structure import structure
from autopar.ir.program import Op, Program, Value
from autopar.spmd.graph import Graph, Node
from autopar.traversal import reachable


class LikeJobs(NamedTuple):
    """Jobs of one block that are the same but for their inputs. None needs another's outputs."""

    block: Program
    jobs: list[Program]  # of the block's own ops and values


def find_like_jobs(graph: Graph) -> list[LikeJobs]:
    found = []
    for block in graph.program.blocks():
        groups: dict[Hashable, list[Program]] = {}
        for stage, job in _jobs(block, graph):
            groups.setdefault((stage, structure(job)), []).append(job)
        found += [LikeJobs(block, jobs) for jobs in groups.values() if len(jobs) > 1]
    return found


def heavy_nodes(ops: Sequence[Op], graph: Graph) -> Iterator[Node]:
    """Products, and ops that need a whole matrix, such as factorisations."""
    for op in (inner for outer in ops for inner in outer.walk()):
        node = graph.made_by[op.results[0]].node if op.results else None
        if node is None or node.role != "op" or node.traits.fuses:
            continue
        operands = zip(op.operands, node.signature.operands, strict=True)
        whole = ([n for n, f in zip(x.shape, dims, strict=True) if not f] for x, dims in operands)
        if node.signature.flops or any(map(_is_matrix, whole)):
            yield node


def _is_matrix(shape: Sequence[int]) -> bool:
    return sum(size > 1 for size in shape) > 1


def _jobs(block: Program, graph: Graph) -> Iterator[tuple[int, Program]]:
    """Each job with its stage: the length of the longest chain of jobs that it waits for."""
    roots = {x: x for x in block.inputs if _is_matrix(x.shape)}
    stages = dict.fromkeys(block.inputs, 0)
    worked: set[Value] = set()  # by a heavy op, or after one
    work: dict[Value, list[Op]] = {}

    def stage_of(op: Op, root: Value | None) -> int:
        waits = (stages[x] + (x in worked and roots[x] is not root) for x in op.operands)
        return max(waits, default=0)

    for op in block.ops:
        rooted = [x for x in op.operands if x in roots]
        own = {roots[x] for x in [x for x in rooted if _is_matrix(x.shape)] or rooted}
        root = next(iter(own)) if len(own) == 1 else None
        if root and (op.result_pin or op.has_effects or stage_of(op, root) > stages[root]):
            root = None
        stages.update(dict.fromkeys(op.results, stage_of(op, root)))
        if root is None:
            roots.update((y, y) for y in op.results if own and _is_matrix(y.shape))
            continue
        roots.update(dict.fromkeys(op.results, root))
        if not worked.isdisjoint(op.operands) or any(heavy_nodes([op], graph)):
            worked.update(op.results)
            work.setdefault(root, []).append(op)
    if len(work) < 2:
        return
    position = {op: at for at, op in enumerate(block.ops)}

    def makers(op: Op, root: Value) -> Iterator[Op]:
        for x in op.operands:
            is_light = x.ndim and graph.made_by[x].node.traits.cheap
            if x.producer and x is not root and (is_light or roots.get(x) is root):
                yield x.producer

    for root, ops in work.items():
        inside = set(reachable(ops, functools.partial(makers, root=root)))
        ordered = sorted(inside, key=position.__getitem__)
        inputs = dict.fromkeys(x for op in ordered for x in op.operands if x.producer not in inside)
        own_uses = {graph.reader[op, at] for op in ops for at in range(len(op.operands))}
        outputs = [y for op in ops for y in op.results if not own_uses.issuperset(graph.used_by[y])]
        if all(may_run_apart(op, graph.rules) for op in ordered):
            yield stages[root], Program(list(inputs), ordered, outputs)
