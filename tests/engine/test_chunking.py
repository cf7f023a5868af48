"""A program that runs some part in pieces gives one device's values, and holds less."""

import functools
import json

import jax
import jax.numpy as jnp
import numpy as np
import optax
import pytest
from jax import lax
from jax.sharding import PartitionSpec as P

import autopar as ap
from autopar.cost.machine import Machine
from autopar.layouts.mesh import MeshShape
from autopar.layouts.specs import read_pin
from autopar.lowering.dist2dense import dist2dense
from autopar.models import qwen2_vl as qwen
from autopar.passes import chunking
from autopar.passes.chunking.shares import Cut, cut_step
from autopar.passes.recomputation.policy import Policies
from autopar.passes.recomputation.rewrite import recompute
from autopar.passes.simplify import simplify
from autopar.program.printing import format_program
from autopar.program.trace import trace
from autopar.progress import planning_progress
from autopar.rules import FAMILIES
from autopar.schedule.ir import moves_of, regions_of
from autopar.search import strategies
from autopar.search.economies import Budget
from autopar.spmd.graph import Boundary, Graph
from autopar.training.step import Recipe
from tests.models.fixtures import TINY, quick_jit, reference_inputs
from tests.rules.table import TABLE
from tests.support import floats, ints, make_mesh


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

    def loops(self):
        return chunking.Loops(self.program, ap.RULES)

    def values(self, *shape):
        return [y for op in self.program.walk() for y in op.results if y.shape == shape]

    def cut(self, *loops):
        self.program = chunking.run_all_in_pieces(self.program, ap.RULES, self.shape, loops)
        return self

    def micro_batch(self, pieces):
        (loop,) = self.loops().micro_batches()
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
        graph = Graph(self.program, Boundary(self.pins), ap.RULES, self.shape)
        with planning_progress() as progress:
            return strategies.choose(strategy, graph, machine, Budget(np.inf, False), progress)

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


BATCH, SEQ, WIDTH, HEADS, KV, HEAD, VOCAB, LAYERS = 8, 24, 8, 4, 2, 4, 320, 2
LOGITS = (BATCH, SEQ, VOCAB)
causal = functools.partial(jax.nn.dot_product_attention, is_causal=True)


def decoder(attend=causal, half=jnp.float32, wrap=lambda f: f, unrolled=False, **options):
    """A train step with scanned layers, float32 weights and a loss over the labels that count."""

    def norm(x, gain):
        x = x.astype(jnp.float32)
        return (x * lax.rsqrt((x * x).mean(-1, keepdims=True) + 1e-6) * gain).astype(half)

    def block(x, weights):
        h, w = norm(x, weights["norm"]), jax.tree.map(lambda a: a.astype(half), weights)
        q, k, v = (jnp.einsum("bsd,dhk->bshk", h, w[name]) for name in "qkv")
        x = x + jnp.einsum("bshk,hkd->bsd", attend(q, k, v), w["o"])
        x = lax.with_sharding_constraint(x, P("data")) if jax.typeof(x).sharding.mesh.size else x
        return x + jax.nn.silu(x @ w["up"]) @ w["down"], None

    def loss(params, tokens, labels):
        x = params["embed"].astype(half)[tokens]
        if unrolled:
            for i in range(LAYERS):
                x, _ = wrap(block)(x, jax.tree.map(lambda w, i=i: w[i], params["layers"]))
        else:
            x, _ = lax.scan(wrap(block), x, params["layers"])
        logits = (x @ params["embed"].astype(half).T).astype(jnp.float32)
        chosen = (jax.nn.one_hot(labels, VOCAB) * logits).sum(-1)
        return ((jax.nn.logsumexp(logits, -1) - chosen) * (labels >= 0)).sum() / (labels >= 0).sum()

    def step(params, tokens, labels):
        value, grads = jax.value_and_grad(loss)(params, tokens, labels)
        adam = optax.adamw(1e-4)
        return value, grads, adam.update(grads, adam.init(params), params)[1]

    shapes = {"norm": (WIDTH,), "q": (WIDTH, HEADS, HEAD), "o": (HEADS, HEAD, WIDTH)}
    shapes |= {
        "k": (WIDTH, KV, HEAD),
        "v": (WIDTH, KV, HEAD),
        "up": (WIDTH, 12),
        "down": (12, WIDTH),
    }
    layers = {n: floats(LAYERS, *s, seed=ord(n[0])) / 4 for n, s in shapes.items()}
    params = {"embed": floats(VOCAB, WIDTH) / 2, "layers": layers}
    batch = ints(0, VOCAB, BATCH, SEQ), ints(-20, VOCAB, BATCH, SEQ)
    return Case(step, params, *batch, split=(1, 2), **options)


def sends(block, depth=0):
    """How deep in regions each reduction over devices is, and the value that it reduces."""
    for instruction in block.body:
        for move in moves_of(instruction):
            if move.step.before.pending:
                yield depth, move.inputs[0].value
        for region in regions_of(instruction):
            yield from sends(region, depth + 1)


@pytest.mark.parametrize(
    ("options", "tolerance"),
    [
        pytest.param({}, 1e-5, marks=pytest.mark.slow),
        ({"half": jnp.bfloat16, "attend": ap.ops.flash_attention, "wrap": jax.checkpoint}, 4e-2),
        ({"unrolled": True, "wrap": jax.checkpoint}, 1e-5),
    ],
)
def test_micro_batches_hold_less_and_reduce_each_gradient_once(options, tolerance):
    case = decoder(**options)
    before = case.plan()
    after = case.micro_batch(4).plan()
    assert not case.values(*LOGITS)
    assert after.usage.peak < 0.6 * before.usage.peak
    reductions = list(sends(after.schedule.root))
    assert {depth for depth, _ in reductions} == {0}
    weights = sum(x.size for x in jax.tree.leaves(case.args[0]))
    assert sum(value.size for _, value in reductions if value.ndim) == weights
    case.check(tolerance)


@pytest.mark.parametrize("dim", [0, 1])
def test_a_loss_never_holds_whole_logits(dim):
    case = decoder(lambda q, k, v: q * jnp.repeat(k + v, HEADS // KV, 2))
    before = case.plan().usage.peak
    (loop,) = case.cut_around(LOGITS, dim, 4)
    assert not any(op.regions for op in loop.ops)
    assert not case.values(*LOGITS)
    assert case.plan().usage.peak < before
    case.check()


def squares(case):
    return [
        y
        for op in case.program.walk()
        for y in op.results
        if y.shape.count(SEQ) > 1 and y.size >= SEQ * SEQ
    ]


def cut_scores(case, size, pieces):
    """Along the first dimension of this size that allows it."""
    loops, found = case.loops(), []
    for value in squares(case):
        if value.producer.name == "dot_general" and not any(
            value in loop.shrinks for loop in found
        ):
            found += [loop for loop in loops.around(value) if loop.size == size][:1]
    case.cut(*((loop, pieces) for loop in found))
    return found


@pytest.mark.parametrize(
    ("unrolled", "size"),
    [pytest.param(False, SEQ, marks=pytest.mark.slow), (True, SEQ), (False, KV)],
)
def test_recomputed_scores_run_by_queries_or_heads_forwards_and_backwards(unrolled, size):
    case = decoder(jax.checkpoint(causal), unrolled=unrolled)
    largest = max(y.size for y in squares(case))
    assert len(cut_scores(case, size, 2)) == 2 * (LAYERS if unrolled else 1)
    assert max((y.size for y in squares(case)), default=0) == (size == KV) * largest // 2
    case.check()


def test_loops_nest_and_follow_recomputation():
    case = decoder().micro_batch(2)
    least = Policies(case.program, ap.RULES, lambda op: float(op.name == "dot_general")).within(0)
    case.program = recompute(case.program, ap.RULES, least.recomputed)
    assert len(cut_scores(case, SEQ, 2)) == 2
    assert not squares(case)
    assert len(case.cut_around((BATCH // 2, SEQ, VOCAB), 1, 3)) == 1
    case.check()


def test_scores_that_the_backward_scan_reads_have_no_short_life():
    case = decoder()
    loops, kept = case.loops(), [y for y in squares(case) if y.producer.name == "exp"]
    assert [loops.around(y) for y in kept] == [[]]


def test_a_key_finds_its_loop_again_and_the_old_program_stays():
    first, second = decoder(), decoder()
    text, loops = format_program(first.program), first.loops()
    found = [*loops.micro_batches(), *loops.around(first.values(*LOGITS)[0])]
    assert [loop.size for loop in found] == [BATCH, BATCH, SEQ]
    for loop in found:
        again = second.loops().at(tuple(json.loads(json.dumps(loop.key))))
        mine = chunking.run_all_in_pieces(first.program, ap.RULES, first.shape, [(loop, 2)])
        theirs = chunking.run_all_in_pieces(second.program, ap.RULES, first.shape, [(again, 2)])
        assert format_program(mine) == format_program(theirs) != text
        assert [str(x) for x in mine.inputs] == [str(x) for x in first.program.inputs]
        assert loop.origin.source.startswith(__file__)
    assert format_program(first.program) == text
    for key in [(), (0, 0), (0, 10**6, 0, 0), (-1, 0)]:
        with pytest.raises(ap.AutoparError, match="no part at"):
            loops.at(key)
    with pytest.raises(ap.AutoparError, match="divides 8"):
        first.cut((found[0], 3))
    with pytest.raises(ap.AutoparError, match="splits dimension 0 2 ways"):
        first.cut((found[0], 8))
    with pytest.raises(ap.AutoparError, match="overlaps"):
        first.cut((found[0], 2), (found[2], 2))


@pytest.mark.slow
def test_qwen2_vl_trains_in_micro_batches():
    config, params = qwen.load(TINY)
    batch, recipe = (
        qwen.make_batch(config, **reference_inputs(), rows=4),
        Recipe.without_files(config, dtype="float32"),
    )

    def step(state, batch):
        state, figures = recipe.step(state, batch)
        return optax.tree.get(state["optimizer"], "mu"), figures

    case = Case(step, recipe.start(params), batch, split=(1,)).micro_batch(2)
    assert not case.values(*batch["targets"].shape, config.text.vocab_size)
    rows, seq = batch["targets"].shape
    assert len(case.cut_around((rows // 2, seq, config.text.vocab_size), 1, 2)) == 1
    case.check(1e-4)


def mlp(between, scanned=False):
    def layer(x, inputs):
        return between(jnp.tanh(x @ inputs[0]), inputs[1]), None

    def loss(w, x, key):
        keys = jax.random.split(key, len(w))
        if scanned:
            return (lax.scan(layer, x, (w, keys))[0] ** 3).mean()
        return (layer(layer(x, (w[0], keys[0]))[0], (w[1], keys[1]))[0] ** 3).mean()

    return Case(
        jax.value_and_grad(loss), floats(2, 6, 6), floats(16, 6), jax.random.key(0), split=(1,)
    )


def dropout(x, key):
    return jnp.where(jax.random.bernoulli(key, 0.7, x.shape), x / 0.7, 0)


@pytest.mark.parametrize("scanned", [False, True])
def test_dropout_draws_one_devices_bits_a_piece_at_a_time(scanned):
    case = mlp(dropout, scanned).micro_batch(4)
    assert not case.values(16, 6)
    case.check()


@pytest.mark.parametrize("scanned", [False, True])
def test_bits_that_come_as_one_stream_are_drawn_whole(scanned):
    with jax.threefry_partitionable(False):
        mlp(dropout, scanned).micro_batch(4).check()


def printed(x, key):
    jax.debug.callback(lambda x: None, x)
    return x


@pytest.mark.parametrize(
    ("between", "scanned"),
    [
        (lambda x, key: x - x.mean(0), False),
        (lambda x, key: x - x.mean(0), True),
        (lambda x, key: x / lax.stop_gradient(x).max(), False),
        (lambda x, key: x @ x.T @ x, True),
        (lambda x, key: jnp.cumsum(x, 0), False),
        (lambda x, key: jax.shard_map(jnp.sin, in_specs=P("data"), out_specs=P("data"))(x), False),
        (lambda x, key: ap.custom_op()(jnp.sin)(x), False),
        (printed, True),
    ],
)
def test_what_mixes_rows_or_must_run_once_forbids_micro_batches(between, scanned):
    assert mlp(between, scanned).loops().micro_batches() == []


def test_carries_that_start_from_something_count_it_once():
    def fn(w, x, key, start):
        def step(carry, _):
            x, total, key = carry
            x = dropout(jnp.tanh(x @ w), key)
            return (x, total / 2 + x.sum(0) + w[0], jax.random.split(key)[0]), None

        (x, total, key), _ = lax.scan(step, (x, start, key), length=2)
        _, x, more = lax.while_loop(
            lambda c: c[0] < 2, lambda c: (c[0] + 1, c[1] @ w, c[2] - c[1].sum()), (0, x, start[0])
        )
        return total, more, jax.random.key_data(key), w.at[x.argmax(1)].add(x), x.min(0)

    case = Case(fn, floats(6, 6), floats(16, 6), jax.random.key(0), floats(6), split=(1,))
    assert not case.micro_batch(4).values(16, 6)
    case.check()


def _flat(x, w):
    return jnp.tanh(x.reshape(-1, 6) @ w).reshape(x.shape)


def _summing_scan(x, w):
    def step(carry, scale):
        y = jnp.tanh(carry @ w) * scale
        return y, y.sum()

    return lax.scan(step, x, jnp.arange(1.0, 3.0))[0]


_own = ap.custom_op("b s k, k n -> b s n", name="own")(lambda x, w: x @ w)
# Each takes and gives [8, 4, 6], and treats every row of the batch alone.
PARTS = [
    _flat,
    _summing_scan,
    _own,
    lambda x, w: jax.nn.softmax(x @ w),
    lambda x, w: x * lax.broadcasted_iota(jnp.float32, x.shape, 0) / 8,
    lambda x, w: x + jnp.arange(32.0).reshape(8, 4, 1) / 32,
    lambda x, w: dropout(x.reshape(32, 6), jax.random.key(1)).reshape(x.shape),
    lambda x, w: jnp.concatenate([x[..., 2:], -x[..., :2]], -1) + jnp.roll(x, 1, 1),
    lambda x, w: jnp.take_along_axis(x, jnp.argsort(x, 1), 1),
    lambda x, w: x + w[jnp.argmax(x, -1)],
    lambda x, w: lax.cond(w[0, 0] > 0, lambda: x @ w, lambda: dropout(x, jax.random.key(2))),
    lambda x, w: lax.cond(w[0, 0] < 0, lambda: x @ w, lambda: x * w[1]),
    lambda x, w: jax.checkpoint(_flat)(x, w),
    lambda x, w: lax.conv_general_dilated(
        x, jnp.stack([w, w.T]), [1], "SAME", dimension_numbers=("NWC", "WIO", "NWC")
    ),
    lambda x, w: jnp.cumsum(x, 1) * lax.top_k(x, 2)[0][..., 1:],
    lambda x, w: lax.dynamic_update_slice_in_dim(x, jnp.sin(x[:, :2]), jnp.argmax(w[0]) % 2, 1),
    lambda x, w: jnp.tile(x[:, ::2], (1, 2, 1)),
    lambda x, w: jax.nn.softmax(x @ x.mT) @ x,
]
# And these do not.
MIXING = [
    lambda x, w: x - x.mean(0),
    lambda x, w: x + x[::-1],
    lambda x, w: x.reshape(4, 8, 6).swapaxes(0, 1),
    lambda x, w: x * lax.dynamic_slice_in_dim(x, jnp.argmax(w[0]), 1),
    lambda x, w: lax.scan(lambda c, row: (c + row @ w, c), x[0], x)[1],
]


@pytest.mark.parametrize("seed", range(9))
def test_any_loop_of_a_random_program_keeps_its_values(seed):
    rng = np.random.default_rng(seed)
    mixes = seed % 3 == 2
    parts = [
        *(PARTS[i % len(PARTS)] for i in (2 * seed, 2 * seed + 1)),
        rng.choice(MIXING if mixes else PARTS),
    ]
    rng.shuffle(parts)

    def loss(w, x):
        x = x @ w
        for part in parts:
            x = part(x, w)
        y = jnp.tanh(x @ w)
        return (y**2).mean() + 0.1 * (w**2).sum(), (y.max(), y.sum(-1), (y > 0).sum())

    case = Case(
        jax.value_and_grad(loss, (0, 1), has_aux=True),
        floats(6, 6, seed=seed) / 3,
        floats(8, 4, 6),
        split=(1,),
    )
    whole = [loop for loop in case.loops().micro_batches() if loop.key == (1, 0)]
    assert whole or mixes
    if whole:
        case.cut((whole[0], 2))
    for _ in range(3):
        loops = case.loops()
        values = [y for op in case.program.walk() for y in op.results if y.ndim]
        found = [loop for y in rng.choice(values, 20) for loop in loops.around(y)]
        loop = max(found, key=lambda loop: len(loop.ops), default=None)
        if loop:
            case.cut(
                (
                    loop,
                    rng.choice([n for n in range(2, loop.size + 1) if loop.size % n == 0]).item(),
                )
            )
    case.check(1e-4)


def steps_of(node):
    """One for each factor along which the node can run in pieces."""
    shapes = enumerate(node.signature.shapes)
    cuts = [(i, Cut(dim, s)) for i, shape in shapes for dim in range(len(shape)) for s in (1, 2, 3)]
    steps = (cut_step(node, array, cut, ap.RULES) for array, cut in cuts)
    return list(dict.fromkeys(filter(None, steps)))


NO_CODE_OF_THEIR_OWN = ("casts_and_broadcasting_operands", "eigenvalues", "products")


@pytest.mark.slow
@pytest.mark.parametrize("name", [name for name in TABLE if name not in NO_CODE_OF_THEIR_OWN])
def test_each_rule_is_right_about_the_rows_that_its_op_can_run_on(name):
    """Every op that has per-device code of its own becomes a loop alone."""
    fn, args, family = TABLE[name]
    case = Case(fn, *args, mesh=make_mesh(data=1))
    whole, want = case.program, case.run()
    nodes = Graph(whole, Boundary(), ap.RULES, case.shape).nodes
    ours = (
        n for n in nodes if n.traits.local and n.op.name in FAMILIES[family] and n.op in whole.ops
    )
    choices = {node.op: steps for node in ours if (steps := steps_of(node))}
    for turn in range(min(max(map(len, choices.values())), 3)):
        loops = []
        for op, steps in choices.items():
            step = steps[(turn * len(steps) // 3 if len(steps) > 3 else turn) % len(steps)]
            made = dict(zip(op.results, step.results, strict=True))
            wanted = {(op, i): share for i, share in enumerate(step.operands)}
            counted = frozenset([op] if step.by_position else [])
            loop = chunking.Loop(
                (), step.size, {}, op.origin, whole, (op,), tuple(made), made, wanted, counted
            )
            loops.append((loop, next(n for n in range(2, step.size + 1) if step.size % n == 0)))
        case.program = whole
        for got, expected in zip(case.cut(*loops).run(), want, strict=True):
            if jnp.issubdtype(got.dtype, jnp.inexact):
                slack = 100 * float(jnp.finfo(got.dtype).eps) if got.itemsize > 2 else 2e-2
                np.testing.assert_allclose(
                    np.complex128(got), np.complex128(expected), rtol=slack, atol=slack
                )
            else:
                assert (got == expected).all()
