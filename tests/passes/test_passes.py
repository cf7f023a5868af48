"""The passes from Program to Program: their order, their verifier and how their work grows."""

import cProfile
import pstats

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from jax import lax
from jax.sharding import AbstractMesh
from jax.sharding import PartitionSpec as P

import autopar as ap
from autopar import ops
from autopar.ir.trace import trace
from autopar.ir.verifier import verify
from autopar.layouts.mesh import MeshShape
from autopar.passes.simplify import PASSES, simplify
from tests.rules.running import sent
from tests.support import floats

pytestmark = pytest.mark.usefixtures("quick_compilation")

MESH = AbstractMesh((2, 4), ("data", "model"))


def traced(fn, shape=(64, 64)):
    return trace(fn, [jax.ShapeDtypeStruct(shape, np.float32)], MESH).program


def roughness(x):
    return ((x[1:] - x[:-1]) ** 2).sum()


def test_each_pass_is_shown_by_name():
    sizes = {}

    def after(name, program):
        sizes[name] = {y.shape for op in program.ops for y in op.results if y.ndim}

    simplify(traced(roughness), ap.RULES, MeshShape.of(MESH), {}, after)
    assert list(sizes) == list(PASSES)
    assert sizes["halo_padding"] == {(63, 64)} and sizes["offset_padding"] == {(64, 64)}


def out_of_order(program):
    program.ops.reverse()


def made_twice(program):
    program.ops.append(program.ops[0])


def wrong_producer(program):
    program.ops[0].results[0].producer = None


def open_region(program):
    program.ops[-1].regions[0].outputs[0] = program.inputs[0]


@pytest.mark.parametrize(
    ("spoil", "message"),
    [
        (out_of_order, "before it is made"),
        (made_twice, "made twice"),
        (wrong_producer, "another producer"),
        (open_region, "from another block"),
    ],
)
def test_the_verifier_names_the_pass_and_the_fault(spoil, message):
    program = traced(lambda x: lax.scan(lambda c, row: (c + row, None), x[0], jnp.sin(x)))
    verify(program, "mine")
    spoil(program)
    with pytest.raises(ap.AutoparError, match=f"'mine'.*{message}"):
        verify(program, "mine")


@pytest.mark.filterwarnings("ignore::autopar.AutoparWarning")
@pytest.mark.parametrize("missing", ["splice", "slice", "iota", "select_n"])
def test_a_table_may_lack_what_a_pass_needs(missing):
    def fn(x):
        return roughness(x), jnp.roll(x, 1, 0) + x[np.arange(64) % 2]

    sent(fn, (floats(64, 8),), P("d"), rules=ap.RULES.without(missing))


def test_a_lent_rule_does_not_say_what_an_op_computes():
    def read(x):
        return x[jnp.arange(8) * 2 - 1 + 1]

    sent(read, (floats(16),), P("d"), rules=ap.RULES | {"sub": ap.RULES["add"]})


def uneven_slices(x, count):
    total = 0.0
    for _ in range(count):
        x = jnp.tanh(x)
        total += roughness(x)
    return total


def frames_across_one_long_span(x, count):
    """Each step is framed along its rows, while all share columns that are not worth a frame."""
    x, kept = x[:, 1:], []
    for _ in range(count):
        x = jnp.tanh(x)
        kept.append(((x[1:] - x[:-1]) ** 2).sum(0))
    return x, kept


def chain_of_splices(x, count):
    corners = []
    for step in range(count):
        x = lax.slice_in_dim(x, 1, None, axis=step % 2)
        corners.append(x[1:, 1:])
    return corners


def chain_of_constants(x, count):
    rows = jnp.arange(8)
    for _ in range(count):
        rows = lax.rem(rows + 1, 8)
    return x[rows]


def chain_of_cheap_ops(x, count):
    wide, uses = jnp.ones(x.shape), []
    for _ in range(count):
        wide = ops.expand(wide, x.shape)
        uses.append(x * wide)
    return uses


def chain_of_views(x, count):
    uses = []
    for step in range(count):
        x = x.reshape(-1, 2 + 2 * (step % 2))
        uses.append(x[1:])
    return uses


def wide_split(x, count):
    parts = jnp.split(x[: 16 * count], 4 * count)
    joined = lax.concatenate([jnp.sin(part[1:]) for part in parts], 0)
    return [joined[at : at + 2] for at in range(4 * count)]


def distinct_ops(x, count):
    for step in range(count):
        x = lax.integer_pow(x, step + 2)
    return x


CHAINS = [
    uneven_slices,
    frames_across_one_long_span,
    chain_of_splices,
    chain_of_constants,
    chain_of_cheap_ops,
    chain_of_views,
    wide_split,
    distinct_ops,
]


@pytest.mark.parametrize("chain", CHAINS)
def test_the_passes_grow_linearly(chain):
    """Counts calls, which unlike seconds do not depend on the machine's load."""

    def calls(count):
        program = traced(lambda x: chain(x, count), (4096, 4096))
        with cProfile.Profile() as profile:
            simplify(program, ap.RULES, MeshShape.of(MESH), {})
        return pstats.Stats(profile).total_calls

    few, more, many = map(calls, (40, 80, 120))
    assert many - more <= 1.1 * (more - few) + 0.1 * few
