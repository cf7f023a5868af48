"""A program, with the means to run parts of it in pieces."""

import functools

import jax
import jax.numpy as jnp
import numpy as np
from jax.sharding import PartitionSpec as P

import autopar as ap
from autopar.cost.machine import Machine
from autopar.ir.trace import trace
from autopar.layouts.mesh import MeshShape
from autopar.layouts.specs import read_pin
from autopar.lowering.dist2dense import dist2dense
from autopar.passes.simplify import simplify
from autopar.planner.memory import Budget
from autopar.planner.plan import Goal, find_plan
from autopar.progress import planning_progress
from autopar.spmd.graph import Boundary, Graph
from autopar.transforms.tiling.loops import Loops
from autopar.transforms.tiling.rewrite import run_all_in_pieces
from tests.models.fixtures import quick_jit
from tests.support import make_mesh


class Case:
    """A function as a Program, which tests transform and then plan or run."""

    def __init__(self, fn, *args, mesh=None, split=()):
        """The first dimension of the arguments in `split` is split over `data`."""
        self.fn, self.args, self.mesh = fn, args, mesh or make_mesh(data=2)
        self.shape = MeshShape.of(self.mesh)
        self.leaves, tree = jax.tree.flatten(args)
        types = [jax.ShapeDtypeStruct(x.shape, x.dtype) for x in self.leaves]
        self.traced = trace(lambda *xs: fn(*tree.unflatten(xs)), types, self.mesh)
        self.program = self.traced.program
        simplify(self.program, ap.RULES, self.shape, {})
        homes = [i for i, arg in enumerate(args) for _ in jax.tree.leaves(arg)]
        specs = [P("data") if home in split else P() for home in homes]
        self.pins = {i: read_pin(s, types[i].shape, self.shape, "") for i, s in enumerate(specs)}

    @property
    def graph(self):
        return Graph(self.program, Boundary(self.pins), ap.RULES, self.shape)

    def loops(self):
        return Loops(self.graph)

    def values(self, *shape):
        return [y for op in self.program.walk() for y in op.results if y.shape == shape]

    def cut(self, *loops):
        self.program = run_all_in_pieces(self.loops().index, loops)
        return self

    def micro_batch(self, pieces):
        (loop,) = self.loops().micro_batches
        return self.cut((loop, pieces))

    def cut_around(self, shape, dim, pieces):
        """Every loop that holds a value of this shape in pieces of this dimension."""
        loops, found = self.loops(), []
        for value in self.values(*shape):
            if not any(value in loop.shrinks for loop in found):
                found += [loop for loop in loops.around(value) if loop.shrinks[value] == dim]
        self.cut(*((loop, pieces) for loop in found))
        return found

    def plan(self, strategy="propagate"):
        machine = Machine(ap.Hardware.preset("h100"), self.mesh)
        with planning_progress() as progress:
            return find_plan(
                self.graph, machine, Goal(strategy, Budget(np.inf, False, False), False), progress
            )

    @functools.cached_property
    def want(self):
        return jax.tree.leaves(quick_jit(self.fn)(*self.args))

    def run(self):
        run = quick_jit(dist2dense(self.plan().schedule, self.mesh))
        return run(*self.leaves, *self.traced.captured)

    def check(self, tolerance=1e-5):
        for got, want in zip(self.run(), self.want, strict=True):
            assert got.dtype == want.dtype
            got, want = np.asarray(got, np.float64), np.asarray(want, np.float64)
            np.testing.assert_allclose(got, want, rtol=0, atol=tolerance * np.abs(want).max())


def dropout(x, key):
    return jnp.where(jax.random.bernoulli(key, 0.7, x.shape), x / 0.7, 0)
