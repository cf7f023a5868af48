"""Pads a dimension that the mesh does not divide, so that it can be split.

logits = x @ w, with w: [d, 50257]  ->  logits = x @ pad(w), with pad(w): [d, 50264]
"""

from __future__ import annotations

import functools
from collections.abc import Iterator
from dataclasses import dataclass
from fractions import Fraction
from typing import NamedTuple

from autopar import thresholds
from autopar.analysis.dimensions import ends_of, factors_at
from autopar.cost.priced import Priced
from autopar.errors import AutoparError
from autopar.ir.numbering import numbered, numbered_values, numbers_of
from autopar.passes.padding import Padded, Padder
from autopar.spmd.graph import Graph
from autopar.transforms.base import Speedup
from autopar.transforms.waste import Remedy, Waste, proposals


class PaddedDim(NamedTuple):
    value: int
    dim: int
    size: int  # that it grows to


@dataclass(frozen=True)
class Pad(Speedup):
    name = "pad"
    dims: tuple[PaddedDim, ...]

    @classmethod
    def propose(cls, plan: Priced) -> Iterator[Pad]:
        """For a dimension that could take the wasted axes if it were a little longer."""
        graph, mesh = plan.graph, plan.graph.mesh
        numbers = functools.cache(lambda: numbers_of(numbered_values(graph.program)))

        def remedies(waste: Waste) -> Iterator[Remedy[PaddedDim]]:
            value, sets = waste.value, (waste.axes, *((axis,) for axis in waste.axes))
            for dim, (size, own) in enumerate(zip(value.shape, waste.layout.dims, strict=True)):
                spares = (-size % mesh.ways(mesh.ordered((*own, *axes))) for axes in sets)
                spare = next(
                    (n for n in spares if 0 < n <= thresholds.MOST_PADDING * (size + n)), 0
                )
                if spare and any(factors_at(end, dim) for end in ends_of(graph, value)):
                    yield Remedy((size, spare), PaddedDim(numbers()[value], dim, size + spare))

        return map(cls, proposals(plan, remedies))

    def apply(self, graph: Graph) -> Graph:
        padder, values = Padder(graph), numbered_values(graph.program)
        for number, dim, size in self.dims:
            old = numbered((value := numbered(values, number, "value")).shape, dim, "dimension")
            if not 0 < old < size <= old + graph.mesh.devices:
                raise AutoparError(f"Dimension {dim} of {value} cannot be padded to {size}.")
            padder.spread((value, dim), Padded(Fraction(size, old)))
        return graph.with_program(padder.program())
