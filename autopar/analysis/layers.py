"""Finds a step's repeated layers, whether they are scanned or unrolled."""

from __future__ import annotations

import functools
import re
from collections import Counter
from collections.abc import Hashable, Iterator, Sequence

import jax.numpy as jnp
import numpy as np

from autopar.analysis.structure import labelled
from autopar.ir.program import Op, Program, Value
from autopar.ir.scan import Scan
from autopar.spmd.graph import Graph
from autopar.spmd.rule import RuleTable
from autopar.spmd.signature import is_number

_CONTEXT = 2  # how many steps away a difference still tells two heavy ops apart


def flops_of_ops(graph: Graph) -> dict[Op, float]:
    """The FLOPs of each op in a step, with those of its regions."""
    own = {node.op: node.signature.flops * node.iterations for node in graph.nodes}
    return {
        op: sum(own.get(x, 0.0) for x in op.walk()) if op.regions else own.get(op, 0.0)
        for op in graph.program.walk()
    }


def live_bytes(ops: Sequence[Op]) -> np.ndarray:
    """After each op, the bytes that it and those before hand on to those after. Layers end where
    that is least."""
    last_read = {x: at for at, op in enumerate(ops) for x in op.operands}
    change = [0] * len(ops)
    for at, op in enumerate(ops):
        for y in op.results:
            change[at] += (size := y.nbytes)
            change[last_read.get(y, at)] -= size
    return np.cumsum(change, dtype=float)


def layer_scans(graph: Graph) -> list[Scan]:
    """The forward scan over layers that does the most work, with its backward scan and any other
    run of the same layers, in their order. Empty if there is none."""
    if not (found := list(_sequential_scans(graph.program, graph.rules))):
        return []
    flops = flops_of_ops(graph)

    def work(scan: Scan) -> tuple[bool, float, int]:
        made = sum(y.size for op in scan.body.walk() for y in op.results)
        return not scan.op.origin.backward, flops[scan.op], scan.length * made

    first = max(found, key=work)
    stacks, place = {*first.operands.xs, *first.results.ys}, first.op.origin

    def is_related(scan: Scan) -> bool:
        at = scan.op.origin
        same_place = (at.source, at.scope) == (place.source, place.scope)
        reads = at.backward and not stacks.isdisjoint(scan.operands.xs)
        return scan.length == first.length and (same_place or reads)

    return list(filter(is_related, found))


def _sequential_scans(block: Program, rules: RuleTable) -> Iterator[Scan]:
    """The outermost scans whose iterations depend on each other, but for loops over steps."""
    for op in (op for op in block.ops if op.regions):
        is_step = not op.origin.backward and any(x.origin.backward for x in op.walk())
        scan = Scan.of(op)
        if scan and not (scan.tiling or is_step or all(summed_carries(scan, rules))):
            yield scan
        elif not (op.origin.manual or rules.rule_for(op).traits.alternatives):
            for region in op.regions:
                yield from _sequential_scans(region, rules)


def summed_carries(scan: Scan, rules: RuleTable) -> list[bool]:
    """For each carry, whether the iterations only add to it."""
    body = scan.body
    uses = Counter(x for op in body.ops for x in op.operands) + Counter(body.outputs)
    reader = {x: op for op in body.ops for x in op.operands}

    def is_sum(value: Value, end: Value) -> bool:
        """Whether `value` is read only to add to it, until it is `end`."""
        while uses[value] == 1 and (op := reader.get(value)):
            is_added_to = op.operands.index(value) in rules.meaning_of(op).addends
            if not is_added_to or op.results[0].shape != value.shape:
                return False
            value = op.results[0]
        is_coarse = value.itemsize == 1 and jnp.issubdtype(value.dtype, jnp.floating)
        return value is end and uses[value] == 1 and is_number(value) and not is_coarse

    return list(map(is_sum, scan.inputs.carries, scan.outputs.carries))


def like_nodes(graph: Graph, labels: Sequence[Hashable]) -> list[int]:
    """Equal colours for the same op in every layer, unless its `labels` differ.

    A heavy op is known by its line and its surroundings, and any other node by its path from the
    nearest heavy op. That tells one weight's update from another's, yet stays local, so the first
    and last layers do not make all the others differ.
    """
    links: list[list[tuple[int, int]]] = [[] for _ in graph.nodes]
    for value, (maker, made_at) in graph.made_by.items():
        if value.ndim:  # scalars, such as a learning rate, connect everything to everything
            for user, used_at in graph.used_by[value]:
                link = made_at << 20 | used_at
                links[maker.index].append((link, user.index))
                links[user.index].append((1 << 40 | link, maker.index))
    own = labelled(
        (n.kind, n.role, at.helper or at.source, _unnumbered(at.scope), labels[n.index])
        for n in graph.nodes
        for at in [n.op.origin]
    )
    around = own
    for _ in range(_CONTEXT):
        around = labelled(
            (colour, frozenset([(link, around[other]) for link, other in near]))
            for colour, near in zip(around, links, strict=True)
        )
    colours = {node.index: around[node.index] for node in graph.nodes if node.signature.flops}
    frontier, fresh = list(colours), len(graph.nodes)
    while frontier:
        paths: dict[int, tuple[int, int]] = {}
        for index in frontier:
            for link, other in links[index]:
                if other not in colours:
                    path = (colours[index], link)
                    paths[other] = min(path, paths.get(other, path))
        for index, number in zip(
            paths, labelled((own[i], p) for i, p in paths.items()), strict=True
        ):
            colours[index] = fresh + number
        frontier, fresh = list(paths), fresh + len(paths)
    return [colours.get(index, fresh + colour) for index, colour in enumerate(around)]


@functools.lru_cache(maxsize=4096)
def _unnumbered(scope: str) -> str:
    return re.sub(r"\d+", "", scope)
