"""A program that runs some part in pieces gives one device's values, and holds less."""

import functools

import jax
import jax.numpy as jnp
import optax
import pytest
from jax import lax
from jax.sharding import PartitionSpec as P

import autopar as ap
from autopar.cost.machine import Machine
from autopar.ir.numbering import numbered_values
from autopar.ir.printing import format_program
from autopar.models import qwen2_vl as qwen
from autopar.schedule.ir import moves_of, regions_of
from autopar.training.step import Recipe
from autopar.transforms.remat import Remat
from autopar.transforms.remat.policy import Policies
from autopar.transforms.tiling import Chunks, Tile
from tests.models.fixtures import TINY, reference_inputs
from tests.support import floats, ints
from tests.transforms.tiled import Case, dropout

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
    # Only what has a batch can shrink. The weights and their gradients are whole on every device.
    more, less = (
        sum(held.bytes for held in plan.usage.at_peak if held.buffer.layout.split_axes)
        for plan in (before, after)
    )
    assert less < 0.4 * more and after.usage.peak < before.usage.peak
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
    least = Policies(case.graph, Machine(ap.Hardware.preset("h100"), case.mesh)).within(0)
    case.program = Remat(least.recomputed).apply(case.graph).program
    assert len(cut_scores(case, SEQ, 2)) == 2
    assert not squares(case)
    assert len(case.cut_around((BATCH // 2, SEQ, VOCAB), 1, 3)) == 1
    case.check()


def test_scores_that_the_backward_scan_reads_have_no_short_life():
    case = decoder()
    loops, kept = case.loops(), [y for y in squares(case) if y.producer.name == "exp"]
    assert [loops.around(y) for y in kept] == [[]]


def test_a_config_finds_its_loop_again_and_the_old_program_stays():
    first, second = decoder(), decoder()
    text, loops = format_program(first.program), first.loops()
    found = [*loops.micro_batches, *loops.around(first.values(*LOGITS)[0])]
    assert [loop.size for loop in found] == [BATCH, BATCH, SEQ]
    for loop in found:
        tile = Tile(numbered_values(first.program).index(loop.start[0]), loop.start[1], 2)
        mine, theirs = (Chunks((tile,)).apply(case.graph).program for case in (first, second))
        assert format_program(mine) == format_program(theirs) != text
        assert [str(x) for x in mine.inputs] == [str(x) for x in first.program.inputs]
        assert loop.origin.source.startswith(__file__)
    assert format_program(first.program) == text
    for value, dim in [(0, 0), (0, 9), (10**6, 0), (-1, 0)]:
        with pytest.raises(ap.AutoparError, match=r"cannot run in pieces|has no value"):
            Chunks((Tile(value, dim, 2),)).apply(first.graph)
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
            return (lax.scan(layer, x, (w, keys))[0] ** 4).mean()
        return (layer(layer(x, (w[0], keys[0]))[0], (w[1], keys[1]))[0] ** 4).mean()

    return Case(
        jax.value_and_grad(loss), floats(2, 6, 6), floats(16, 6), jax.random.key(0), split=(1,)
    )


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
    assert mlp(between, scanned).loops().micro_batches == []


def test_carries_that_start_from_something_count_it_once():
    def fn(w, x, key, start):
        def step(carry, _):
            x, total, key = carry
            x = dropout(jnp.tanh(x @ w), key)
            return (x, total / 2 + x.sum(0) + w[0], jax.random.split(key)[0]), None

        (x, total, key), _ = lax.scan(step, (x, start, key), length=2)
        _, x, more = lax.while_loop(
            lambda c: c[0] < 2,
            lambda c: (c[0] + 1, c[1] @ w, c[2] - abs(c[1]).sum()),
            (0, x, start[0]),
        )
        return total, more, jax.random.key_data(key), w.at[x.argmax(1)].add(x), x.min(0)

    case = Case(fn, floats(6, 6), floats(16, 6), jax.random.key(0), floats(6), split=(1,))
    assert not case.micro_batch(4).values(16, 6)
    case.check()
