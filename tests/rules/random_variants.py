"""Makes the planner take random paddings, orders of rows and sub-axes, whatever they cost."""

import contextlib
from unittest import mock

from autopar.passes.recoding import numbered
from autopar.passes.sub_axes import can_cut_axes
from autopar.passes.variants import rewritten
from autopar.search import strategies


def divisor(rng, size):
    return rng.choice([n for n in range(1, size + 1) if size % n == 0])


def dimensions(rng, graph):
    values = enumerate(numbered(graph))
    found = [(at, dim, size) for at, x in values for dim, size in enumerate(x.shape) if size > 1]
    return rng.sample(found, min(len(found), 3))


def pad(rng, graph):
    most = graph.mesh.devices
    return [[at, dim, size + rng.randint(1, most)] for at, dim, size in dimensions(rng, graph)]


def regroup(rng, graph):
    rows = []
    for at, dim, size in dimensions(rng, graph):
        major = divisor(rng, size)
        a, c = divisor(rng, major), divisor(rng, size // major)
        rows.append([at, dim, a, major // a, c, size // major // c])
    return rows


def sub_axes(rng, graph):
    sizes = enumerate(graph.mesh.values() if can_cut_axes(graph) else ())
    return [[at, rng.choice([2, size // 2])] for at, size in sizes if size in (4, 8)]


@contextlib.contextmanager
def forced_variants(rng):
    def best_variant(graph, solve, progress):
        for name, draw in (("pad", pad), ("regroup", regroup), ("sub-axes", sub_axes)):
            if rng.random() < 0.7 and (choice := draw(rng, graph)):
                print(name, choice)
                graph = rewritten(graph, name, choice)
        return solve(graph)

    with mock.patch.object(strategies, "best_variant", best_variant):
        yield
