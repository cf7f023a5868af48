"""Dropless mixtures of experts, and the ragged products in them."""

import itertools

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from jax import lax
from jax.sharding import AbstractMesh
from jax.sharding import PartitionSpec as P

import autopar as ap
from autopar.ir.trace import trace
from autopar.layouts.mesh import MeshShape
from autopar.passes.simplify import simplify
from autopar.spmd.graph import Boundary, Graph
from autopar.transforms.experts import ExpertGroups
from autopar.transforms.experts.tracking import track_orders
from tests.fuzz.random_experts import always_in
from tests.rules.running import GRID, LINE, sent
from tests.support import floats, ints, make_mesh
from tests.transforms.mixtures import WAYS, Mixture, plain, scanned, weights, with_gradients

pytestmark = pytest.mark.usefixtures("quick_compilation")

TOKENS, UP, DOWN = floats(32, 4), floats(8, 4, 64) / 2, floats(8, 64, 4) / 8
CHOICE = ints(-3, 11, 32)  # some of which name no expert


def graph_of(fn, *args):
    mesh, (leaves, tree) = AbstractMesh((8,), ("d",)), jax.tree.flatten(args)
    types = [jax.ShapeDtypeStruct(x.shape, x.dtype) for x in leaves]
    program = trace(lambda *xs: fn(*tree.unflatten(xs)), types, mesh).program
    simplify(program, ap.RULES, MeshShape.of(mesh), {})
    return Graph(program, Boundary(), ap.RULES, MeshShape.of(mesh))


def groups_of(graph, shares=1):
    """For each sort that can be split, into how many of four groups of tokens."""
    return [order.groups for order in track_orders(graph, 4, shares).orders.values()]


def routed(
    count=lambda choice: jnp.bincount(choice, length=8),
    sort=jnp.argsort,
    between=lambda hidden, order: jnp.cos(hidden),
    unsort=lambda y, order: y[jnp.argsort(order)],
):
    def layer(tokens, choice, up, down):
        order = sort(choice)
        sizes = count(choice)
        hidden = between(lax.ragged_dot(tokens[order], up, sizes), order)
        return unsort(lax.ragged_dot(hidden, down, sizes), order)

    return layer


def one_hot_sum(choice):
    return jax.nn.one_hot(choice, 8, dtype=np.int32).sum(0)


@pytest.mark.parametrize(
    ("x", "y", "sizes", "numbers"),
    [
        ((6, 2), (4, 2, 3), [1, 0, 3, 1], (([1], [1]), ([], []), [0], [0])),
        ((6, 3), (6, 1), [0, 5, 0, 3], (([0], [0]), ([], []), [0], [])),
        ((4, 3, 1), (1, 2, 1), [[1, 2], [3, 0]] * 2, (([2], [0]), ([], []), [1], [1])),
        ((4, 2, 1), (4, 2, 1), [[1, 1], [0, 2]] * 2, (([0, 1], [0, 1]), ([], []), [1], [])),
        ((2, 4, 1), (2, 2, 1, 1), [[1, 2], [4, 0]], (([2], [2]), ([0], [1]), [1], [0])),
        ((4, 1, 3), (4, 3, 1), [1, 3], (([2], [1]), ([0], [0]), [0], [])),
    ],
    ids=["rows", "contracted", "blocks of rows", "contracted blocks", "batched", "ragged batch"],
)
def test_a_ragged_product_is_right_in_every_layout(x, y, sizes, numbers):
    numbers = lax.RaggedDotDimensionNumbers(numbers[:2], *numbers[2:])
    args = floats(*x), floats(*y, seed=1), np.array(sizes, np.int32)
    layouts = ap.testing.check_rule(
        lambda *xs: lax.ragged_dot_general(*xs, numbers), *args, mesh=make_mesh(x=2)
    )
    assert layouts >= 3


@pytest.mark.parametrize(
    "ways",
    list(zip(*map(itertools.cycle, WAYS[:-1]), WAYS[-1], strict=False)),
    ids="-".join,
)
def test_the_usual_ways_to_write_it_are_followed_through_a_scan_and_its_gradient(ways):
    fn = with_gradients(scanned(Mixture(*ways)))
    assert groups_of(graph_of(fn, weights(8, 4, 6, layers=(2,)), TOKENS), shares=2) == [4]


def test_keys_and_indices_are_followed_through_sorts_slices_and_broadcasts():
    def layer(p, x):
        chosen = jnp.argsort(-x @ p["router"])[:, :2].ravel()
        keys, ids = lax.sort((chosen, jnp.arange(len(chosen)) // 2))
        y = plain(p, jnp.take_along_axis(x, ids[:, None], 0), one_hot_sum(keys), keys)
        return jnp.zeros_like(x).at[ids].add(y)

    step = ap.parallelize(layer, AbstractMesh((8,), ("d",)), (P(), P("d")), strategy="propagate")
    plan = step.plan(weights(8, 4, 6), TOKENS)
    assert (plan.wire_bytes, plan.out_shardings.spec[0]) == (0, "d")


READS_THE_ORDER = {
    "never put back": routed(unsort=lambda y, order: y),
    "put back by the order itself": routed(unsort=lambda y, order: y[order]),
    "put back one row off": routed(unsort=lambda y, order: y[(jnp.argsort(order) + 1) % 32]),
    "written two rows to one": routed(unsort=lambda y, order: (y * 0).at[order // 2].set(y)),
    "the ranks are a result": routed(unsort=lambda y, order: jnp.argsort(order) + y.sum()),
    "scaled by place": routed(between=lambda h, order: h * jnp.arange(32.0)[:, None]),
    "a running sum": routed(between=lambda h, order: h.cumsum(0)),
    "neighbours": routed(between=lambda h, order: jnp.roll(h, 1, 0)),
    "dropout": routed(
        between=lambda h, _: h * jax.random.bernoulli(jax.random.key(0), 0.5, h.shape)
    ),
    "descending": routed(sort=lambda choice: jnp.argsort(choice, descending=True)),
}
NOT_THE_COUNTS = {
    "a capacity": routed(lambda choice: jnp.minimum(jnp.bincount(choice, length=8), 3)),
    "other keys": routed(sort=lambda choice: jnp.argsort(-choice)),
    "shifted": routed(lambda choice: jnp.bincount(choice + 1, length=8)),
    "some keys": routed(lambda choice: jnp.bincount(choice[:16], length=8)),
    "weighted": routed(lambda choice: jnp.bincount(choice, jnp.full(32, 2), length=8)),
    "negative keys wrap": routed(lambda choice: jnp.zeros(8, int).at[choice].add(1)),
    "negative keys are not counted": routed(one_hot_sum),
}


@pytest.mark.parametrize("name", READS_THE_ORDER)
def test_a_program_that_reads_the_order_is_left_alone(name):
    graph = graph_of(READS_THE_ORDER[name], TOKENS, CHOICE, UP, DOWN)
    assert groups_of(graph) == groups_of(graph, shares=2) == []


@pytest.mark.parametrize("name", NOT_THE_COUNTS)
def test_with_other_sizes_than_the_counts_only_the_experts_are_split(name):
    graph = graph_of(NOT_THE_COUNTS[name], TOKENS, CHOICE, UP, DOWN)
    assert (groups_of(graph), groups_of(graph, shares=2)) == ([], [1])


def test_split_tokens_send_nothing_to_whole_experts():
    assert sent(routed(), (TOKENS, CHOICE, UP, DOWN), (P("d"), P("d"), P(), P()), P("d")) == 0


def test_with_other_sizes_split_experts_gather_the_tokens_and_scatter_the_results():
    least = (2 * TOKENS.nbytes + CHOICE.nbytes) * 7 / 8
    assert sent(routed(one_hot_sum), (TOKENS, CHOICE, UP, DOWN), (P("d"),) * 4, P("d")) == least


def test_no_token_is_dropped_when_all_choose_one_device():
    fn = with_gradients(scanned(Mixture(experts="fused", combine="segment_sum")))
    p = weights(8, 4, 6, layers=(2,), skew=100.0)
    specs = {name: P(None, "model") if name in ("up", "down") else P() for name in p}
    with always_in(2, 4):
        sent(fn, (p, TOKENS), (specs, P("data")), sizes=GRID)  # compares with one device


def test_a_pin_on_sorted_rows_holds_in_each_share():
    layer = routed(between=lambda h, order: lax.with_sharding_constraint(h, P(None, "d")))
    graph = ExpertGroups(2, 4).apply(graph_of(layer, TOKENS, CHOICE, UP, DOWN))
    pins = [op.result_pin.dims for op in graph.program.ops if op.result_pin]
    assert pins == [(None, (), ("d",))]


def test_the_same_work_on_each_device_takes_as_long_on_more_of_them(tmp_path):
    def plan(devices, **options):
        args = weights(16, 256, 256), jax.ShapeDtypeStruct((8192 * devices, 256), np.float32)
        mesh = AbstractMesh((devices,), ("d",))
        return ap.parallelize(Mixture(), mesh, hardware="h100", **options).plan(*args)

    few, many = plan(4), plan(256)
    assert many.step_seconds < 1.1 * few.step_seconds
    assert many.peak_bytes < 1.1 * few.peak_bytes
    few.save(tmp_path / "plan.json")
    assert plan(4, plan=ap.load_plan(tmp_path / "plan.json")).summary() == few.summary()


@pytest.mark.parametrize("choice", [(0, 1), (1, 1), (5, 1), (1, 3)])
def test_a_senseless_choice_is_refused(choice):
    with pytest.raises(ap.AutoparError, match="groups of tokens"):
        ExpertGroups(*choice).apply(graph_of(routed(), TOKENS, CHOICE, UP, DOWN))


def test_a_users_ragged_all_to_all_is_priced():
    mesh = make_mesh(**LINE)

    @jax.shard_map(mesh=mesh, in_specs=P("d"), out_specs=P("d"))
    def exchange(rows, at):
        return lax.ragged_all_to_all(rows, jnp.tile(rows, (2, 1)), at, at, at, at, axis_name="d")

    plan = ap.parallelize(exchange, mesh, (P("d"), P("d"))).plan(floats(128, 4), ints(0, 2, 64))
    assert plan.wire_bytes == (16 * 4 + 8) * 4 * 7 / 8
    assert {collective.kind for collective in plan.collectives} == {"all-to-all"}
