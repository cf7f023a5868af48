"""Makes the planner take random paddings, orders of rows and sub-axes, whatever they cost."""

import functools
from unittest import mock

from autopar.ir.numbering import numbered_values
from autopar.planner import plan
from autopar.transforms.pad import Pad, PaddedDim
from autopar.transforms.regroup import Order, Regroup, RegroupedDim
from autopar.transforms.sub_axes import AxisCut, SubAxes, can_cut_axes


def forced(*draws):
    """In place of the speedups that pay, those that each function gives for the graph so far."""
    real = plan.with_speedups

    def with_speedups(planner, config, kinds):
        for draw in draws:
            if transform := draw(planner.graph(config)):
                print(transform)
                config = config._replace(speedups=(*config.speedups, transform))
        return real(planner, config, ())

    return mock.patch.object(plan, "with_speedups", with_speedups)


def divisor(rng, size):
    return rng.choice([n for n in range(1, size + 1) if size % n == 0])


def dimensions(rng, graph):
    values = enumerate(numbered_values(graph.program))
    found = [(at, dim, size) for at, x in values for dim, size in enumerate(x.shape) if size > 1]
    return rng.sample(found, min(len(found), 3))


def pad(rng, graph):
    most, dims = graph.mesh.devices, dimensions(rng, graph)
    return Pad(tuple(PaddedDim(at, dim, size + rng.randint(1, most)) for at, dim, size in dims))


def regroup(rng, graph):
    dims = []
    for at, dim, size in dimensions(rng, graph):
        major = divisor(rng, size)
        a, c = divisor(rng, major), divisor(rng, size // major)
        dims.append(RegroupedDim(at, dim, Order(a, major // a, c, size // major // c)))
    return Regroup(tuple(dims))


def sub_axes(rng, graph):
    sizes = graph.mesh.items() if can_cut_axes(graph) else ()
    cuts = tuple(AxisCut(axis, rng.choice([2, n // 2])) for axis, n in sizes if n in (4, 8))
    return SubAxes(cuts) if cuts else None


def forced_variants(rng):
    def sometimes(draw, graph):
        return rng.random() < 0.7 and draw(rng, graph)

    return forced(*(functools.partial(sometimes, draw) for draw in (pad, regroup, sub_axes)))
