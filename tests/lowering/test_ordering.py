"""On CPUs, no collective may run beside a loop or a branch that sends."""

import itertools

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from jax import lax
from jax.sharding import AbstractMesh, NamedSharding
from jax.sharding import PartitionSpec as P

import autopar as ap
from autopar.compiled.hlo import Module
from tests.rules.running import assert_same, assert_same_bits, random_bits
from tests.support import floats, make_mesh

MESH, ROWS = make_mesh(d=8), P("d")


def races(hlo):
    """Pairs of statements that send, of which one has a body and neither needs the other."""
    module = Module(hlo)
    for name, body in module.computations.items():
        needs, senders = {}, []
        for each in body:
            needs[each.name] = set(each.inputs()).union(*map(needs.get, each.inputs()))
            blocks = each.called("(?:body|condition|computations?)")
            if any(map(module.collectives, blocks)) or "channel_id" in each.rest:
                senders.append((each.name, bool(blocks)))
        for (first, loops), (second, loops_too) in itertools.combinations(senders, 2):
            if (loops or loops_too) and first not in needs[second]:
                yield name, first, second


def centred(x):
    return jnp.sin(x - x.mean(0))


def scan(x, body=centred, length=3, **options):
    return lax.scan(lambda x, _: (body(x), None), x, length=length, **options)[0]


def two_loops(x):
    return scan(x) + scan(x * 2) + centred(x)


LOOPS = {
    "last": scan,  # nothing reads its token
    "unrolled": lambda x: scan(x, lambda y: scan(y) + centred(y), 4, unroll=2),
    "one iteration": lambda x: scan(x, two_loops, 1),
    "permutes": lambda x: scan(jnp.roll(x, 1, 0), lambda x: jnp.sin(jnp.roll(x, 1, 0))),
    "while": lambda x: lax.while_loop(lambda x: (x**2).sum() > 1, lambda x: x / 2, x),
    "cond": lambda x: lax.cond(x[0, 0] > 0, two_loops, jnp.cos, x),
}


@pytest.mark.parametrize("name", LOOPS)
def test_loops_and_collectives_wait_for_each_other(name):
    def beside(x, y):
        return y.sum(0), LOOPS[name](x), () if name == "last" else y.max(0)

    args = np.abs(floats(512, 4)), floats(8, 6)
    step = ap.parallelize(beside, MESH, ROWS, out_specs=(P(), ROWS, P()), strategy="propagate")
    compiled = step.lower(*args).compile()
    assert not list(races(compiled.as_text()))
    assert_same(compiled(*args), jax.jit(beside)(*args))


def test_a_backward_pass_from_outside_waits_for_the_forward_pass():
    def loss(x):
        return (scan(x) ** 2).sum()

    step, x = ap.parallelize(loss, MESH, ROWS, strategy="propagate"), floats(512, 4)
    compiled = jax.jit(jax.value_and_grad(step)).lower(x).compile()
    assert not list(races(compiled.as_text()))
    assert_same(compiled(x), jax.jit(jax.value_and_grad(loss))(x))


@pytest.mark.slow
def test_a_collective_beside_a_loop_gets_its_own_data():
    """Out of order, this aborts on JAX 0.10.2. With so many carries, XLA hands the body to other
    threads. The sort puts an all-reduce after the loop, and the slices keep their buffers apart."""

    def beside(xs, y):
        def layer(xs):
            return [jnp.sin(x + xs[0][:, :1].sum(0) / 16) for x in xs]

        xs, z = scan(xs, layer, 8), jnp.sort(y * 1.5, 1)
        return z[:, :1].sum(0), xs, z, [x[:, :1] > 0 for x in xs], [x[:, 1:2] * 2 for x in xs]

    args = list(floats(24, 8, 4096)), floats(8, 4)
    step = ap.parallelize(beside, MESH, ROWS, strategy="propagate")
    placed = jax.device_put(args, NamedSharding(MESH, ROWS))
    for _ in range(20):
        assert_same(jax.block_until_ready(step(*placed))[0], np.sort(args[1] * 1.5)[:, :1].sum(0))


def test_what_is_sent_after_a_loop_keeps_its_bits():
    dtypes = "float32", "float16", "complex64", "bool", "int4", "key"
    sent = [*(random_bits((8, 16), dtype) for dtype in dtypes), np.zeros((8, 0), "f")]

    def through_loops(x, sent):
        return scan(x), sent

    step = ap.parallelize(through_loops, MESH, ROWS, out_specs=(ROWS, P()), strategy="propagate")
    assert_same_bits(step(floats(512, 4), sent)[1], sent)


@pytest.mark.slow
def test_vmap_around_ordered_loops():
    def both(x):
        return LOOPS["while"](x), LOOPS["cond"](x)

    x = floats(3, 512, 4)
    step = ap.parallelize(both, MESH, ROWS, strategy="propagate")
    assert_same(jax.vmap(step)(x), jax.vmap(both)(x))


def test_accelerators_get_no_token():
    def text(mesh):
        return ap.parallelize(two_loops, mesh, ROWS, hardware="h100").lower(x).as_text()

    x = jax.ShapeDtypeStruct((2**20, 64), jnp.float32)
    assert "stablehlo.or" in text(MESH)
    assert "stablehlo.or" not in text(AbstractMesh((8,), ("d",)))
