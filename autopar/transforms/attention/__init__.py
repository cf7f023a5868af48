"""Replaces attention that is written out, forward and backward together, with a flash kernel.

    softmax(where(causal, q @ k.T * scale, -inf)) @ v  ->  flash_attention(q, k, v, causal=True)

`sites` finds it and proves the swap, by reading each matrix as an exact polynomial.
"""

from __future__ import annotations

import dataclasses
from collections import defaultdict
from dataclasses import dataclass
from typing import Any

from autopar.cost.machine import Machine
from autopar.cost.prices import whole_seconds
from autopar.errors import AutoparError
from autopar.ir.numbering import numbered, numbered_ops, numbers_of
from autopar.ir.program import Op, Program, Value
from autopar.ir.scan import bring, prune
from autopar.ir.transform import Replacements, edit
from autopar.passes.cheap_ops import tidy
from autopar.spmd.graph import Graph
from autopar.spmd.rewriter import Rewriter
from autopar.transforms.attention.replacement import replacement, seconds_of
from autopar.transforms.attention.sites import Site, copies_of, find_sites
from autopar.transforms.base import Transform
from autopar.traversal import post_order, reachable


@dataclass(frozen=True)
class FlashAttention(Transform):
    name = "flash attention"
    scores: tuple[int, ...]  # the matmuls that make them

    @classmethod
    def propose(cls, graph: Graph, machine: Machine) -> list[FlashAttention | None]:
        """Where a kernel is forecast to be quicker, and then, for memory, wherever it can run."""

        def is_quicker(site: Site) -> bool:
            written = sum(whole_seconds(node, machine) * node.iterations for node in site.nodes)
            return (
                seconds_of(site, graph, machine) * graph.node_of[site.scores].iterations < written
            )

        has_rules = all(name in graph.rules for name in ("flash_attention", "flash_attention_grad"))
        if not (sites := [site for site in find_sites(graph) if has_rules and not site.reason]):
            return [None]
        numbers = numbers_of(numbered_ops(graph.program))
        choices = (
            tuple(numbers[x.scores] for x in own) for own in (filter(is_quicker, sites), sites)
        )
        return [cls(scores) if scores else None for scores in dict.fromkeys(choices)]

    def sites(self, graph: Graph) -> list[Site]:
        ops, found = (
            numbered_ops(graph.program),
            {x.scores: x for x in find_sites(graph) if not x.reason},
        )
        if missing := [op for at in self.scores if (op := numbered(ops, at, "op")) not in found]:
            raise AutoparError(f"{missing[0]} makes no scores that a kernel can replace.")
        return [found[ops[at]] for at in self.scores]

    def apply(self, graph: Graph) -> Graph:
        swaps = _Swaps(graph)
        for site in self.sites(graph):
            swaps.add(site)
        return graph.with_program(swaps.finish())


class _Swaps:
    """Edits a copy of the program."""

    def __init__(self, graph: Graph) -> None:
        self.graph, self.old, self.new = graph, copies_of(graph), dict[Any, Any]()
        self.program = graph.program.copy(self.new)
        self.parents = {
            self.new[r]: (self.new[b], self.new[op]) for r, (b, op) in self.old.parent.items()
        }
        self.before: defaultdict[Op, list[Op]] = defaultdict(list)  # what is added before each op
        self.replaced = Replacements()

    def add(self, site: Site) -> None:
        """The output's ops go where the first result was made, and the others to the gradients."""
        new, kernel = self.new, replacement(site, self.graph).copy()
        places: dict[Value, tuple[Value, Program]] = {
            x: (new[view.value], new[self.old.block(view.value)])
            for x, view in zip(kernel.inputs, site.inputs.values(), strict=True)
        }
        results = list(zip(site.results, kernel.outputs[1:], strict=True))
        outputs = [kernel.outputs[0], *(y for result, y in results if result.of == "out")]
        forward = set(reachable((y.producer for y in outputs), _makers))
        late = next((x.op for x in site.results if x.of != "out"), site.results[0].op)
        backward = dataclasses.replace(site.scores.origin, backward=True, recomputed=False)
        backward = dataclasses.replace(backward, name_stack=late.origin.name_stack)

        def read(x: Value, at: Op) -> Value:
            return bring(*places[x], new[self.old.block_of[at]], self.parents)

        for op in kernel.ops:
            at, op.origin = (
                (site.results[0].op, site.scores.origin) if op in forward else (late, backward)
            )
            op.operands = [read(x, at) for x in op.operands]
            places.update((y, (y, new[self.old.block_of[at]])) for y in op.results)
            self.before[new[at]].append(op)
        self.replaced.update((new[x.view.value], read(y, x.op)) for x, y in results)

    def finish(self) -> Program:
        out = Rewriter(self.graph.mesh, self.graph.rules)
        for block in list(self.program.blocks()):
            ops = [each for op in block.ops for each in (*self.before.get(op, ()), op)]
            edit(block, lambda op, operands: None, out, self.replaced, ops)
            block.ops = list(post_order(block.ops, _makers))
        prune(self.program)
        return tidy(self.program, out)


def _makers(op: Op | None) -> list[Op]:
    return [x.producer for x in op.operands if x.producer] if op else []
