"""Computes residuals again in the backward pass, instead of keeping them from the forward pass.

    h = gelu(a); y = h @ w; ...; dw = h.T @ dy  ->  h = gelu(a); y = h @ w; ...; dw = gelu(a).T @ dy

`policy.Policies` proposes what to compute again for a budget of memory.
"""

from __future__ import annotations

from dataclasses import dataclass

from autopar.ir.numbering import constant_ops, numbered, numbered_ops
from autopar.spmd.graph import Graph
from autopar.transforms.base import Transform
from autopar.transforms.remat.rewrite import recompute


@dataclass(frozen=True)
class Remat(Transform):
    name = "recompute"
    ops: tuple[int, ...]  # those that run twice
    constants: bool = True  # whether the scalar constants that they read are made again too

    def apply(self, graph: Graph) -> Graph:
        ops = numbered_ops(graph.program)
        chosen = {numbered(ops, number, "op") for number in self.ops}
        chosen |= constant_ops(graph.program) if self.constants else set()
        return graph.with_program(recompute(graph, chosen))
