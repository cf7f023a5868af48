"""Cuts a mesh axis in two, so that its parts can split different dimensions.

2 K/V heads and their groups on model=8  ->  heads on model.major=2, groups on model.minor=4
"""

from __future__ import annotations

import itertools
import math
from collections.abc import Iterator
from dataclasses import dataclass
from typing import NamedTuple

from autopar import thresholds
from autopar.cost.priced import Priced
from autopar.errors import AutoparError
from autopar.layouts.specs import Pin
from autopar.spmd.graph import Graph
from autopar.transforms.base import Speedup
from autopar.transforms.waste import Remedy, Waste, factors_near, proposals


class AxisCut(NamedTuple):
    axis: str
    major: int  # the size of its first part


def can_cut_axes(graph: Graph) -> bool:
    """A user's own shard_map speaks of whole axes."""
    return graph.mesh.whole is graph.mesh and not any(n.op.origin.manual for n in graph.nodes)


@dataclass(frozen=True)
class SubAxes(Speedup):
    name = "sub-axes"
    cuts: tuple[AxisCut, ...]

    @classmethod
    def propose(cls, plan: Priced) -> Iterator[SubAxes]:
        """For an axis that meets a factor which only a part of it divides."""
        graph = plan.graph

        def remedies(waste: Waste) -> Iterator[Remedy[AxisCut]]:
            for axis in waste.axes:
                on = waste.layout.dim_of(axis)
                for dim in range(waste.value.ndim) if on is None else [on]:
                    own, ways = waste.layout.dims[dim], graph.mesh[axis]
                    taken = graph.mesh.ways(own if on is None else own[: own.index(axis)])
                    reach = 1 if on is None else thresholds.WASTE_REACH
                    found = factors_near(graph, (waste.value, dim), reach)
                    for size in {node.signature.factors[factor].size for node, factor in found}:
                        if size % taken == 0 and 1 < (part := math.gcd(size // taken, ways)) < ways:
                            yield Remedy((axis, part), AxisCut(axis, part))

        # Each cut adds an axis to the search, so only the likeliest is tried.
        return map(cls, itertools.islice(proposals(plan, remedies), can_cut_axes(graph)))

    def apply(self, graph: Graph) -> Graph:
        for axis, major in self.cuts:
            size = graph.mesh.get(axis, 0)
            if not (1 < major < size and size % major == 0 and can_cut_axes(graph)):
                raise AutoparError(f"The mesh {graph.mesh} has no {axis!r} to cut {major} ways.")
        mesh = graph.mesh.cut(dict(self.cuts))

        def finer(pin: Pin) -> Pin:
            return Pin(tuple(axes and mesh.parts(axes) for axes in pin.dims), pin.origin)

        return graph.with_pins(finer, mesh)
