"""A primitive with no rule is planned as the ordinary JAX that it lowers to."""

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from jax import lax
from jax.experimental import sparse
from jax.extend.core import Primitive
from jax.interpreters import mlir
from jax.sharding import AbstractMesh
from jax.sharding import PartitionSpec as P

import autopar as ap
from tests.rules.running import GRID, LINE, assert_same, sent, with_gradient
from tests.support import floats, ints, make_mesh

X, ROWS = floats(16, 8), P("d")


def primitive(name, fn, **by_platform):
    made = Primitive(name)
    made.def_abstract_eval(lambda x, *_, **params: x.update(weak_type=False))
    mlir.register_lowering(made, mlir.lower_fun(fn, multiple_results=False))
    for platform, lowering in by_platform.items():
        mlir.register_lowering(made, lowering, platform)
    return made.bind


def plan_of(fn, *args, **options):
    mesh = AbstractMesh((8,), ("d",))
    return ap.parallelize(fn, mesh, ROWS, strategy="propagate", **options).plan(*args)


def fallbacks_of(fn, **options):
    with pytest.warns(ap.AutoparWarning, match="has no rule"):
        return {fallback.op for fallback in plan_of(fn, X, **options).fallbacks}


def test_definitions_within_definitions_and_loops():
    def halving(x, *, times):
        if not times:
            return jnp.cumsum(jax.new_ref(x)[...], 1)
        return lax.fori_loop(0, 2, lambda _, x: op(x / 2, times=times - 1), x)

    op = primitive("scan", halving)
    assert sent(lambda x: op(x, times=2), (X,), ROWS, ROWS) == 0


def test_what_it_sends_is_told_of_the_callers_line():
    op = primitive("centred", lambda x: x - x.mean(0))

    def fn(x):
        with jax.named_scope("outer"):
            return op(x)

    (found,) = plan_of(fn, X).collectives
    assert (found.scope, found.source) == ("outer", f"{__file__}:{fn.__code__.co_firstlineno + 2}")


def test_a_weak_operand_stays_weak():
    op = primitive("scaled", lambda x, scale: (x.astype(jnp.int8) * scale).astype(x.dtype))
    assert sent(lambda x: op(x, 100), (ints(2, 9, 16),), ROWS, ROWS) == 0


def test_an_effect_happens_once():
    seen = []
    op = primitive("noted", lambda x: (jax.debug.callback(seen.append, x.sum()), x)[1])
    ap.parallelize(op, make_mesh(**LINE), ROWS)(np.arange(8)).block_until_ready()
    jax.effects_barrier()
    assert seen == [28]


def test_each_platform_keeps_its_own_definition():
    op = primitive("which", jnp.sin, cpu=mlir.lower_fun(jnp.cos, multiple_results=False))
    assert sent(op, (X,), ROWS, ROWS, reference=jnp.cos) == 0


def test_kernels_endless_and_failing_definitions_stay_fallbacks():
    with_kernel = primitive("with_kernel", jnp.sin, cuda=lambda context, x: [x])
    endless = primitive("endless", lambda x, *, n: endless(x, n=n + 1) + endless(x, n=n + 2))
    failing, misshapen = primitive("failing", np.sin), primitive("misshapen", jnp.sum)
    found = fallbacks_of(lambda x: misshapen(failing(endless(with_kernel(x), n=0))))
    assert found == {"with_kernel", "endless", "failing", "misshapen"}


def test_the_table_has_the_last_word():
    op = primitive("sums", lambda x: jnp.cumsum(x, 1))
    assert fallbacks_of(op, rules=ap.RULES.without("cumsum")) == {"cumsum"}
    whole = ap.RULES | {"sums": ap.Rule("_ _ -> _ _")}
    assert plan_of(op, X).wire_bytes == 0 < plan_of(op, X, rules=whole).wire_bytes


def test_inside_a_shard_map_whose_shards_loop_for_different_times():
    def doubled(x):
        return lax.while_loop(lambda x: jnp.abs(x).sum() < 1e3, lambda x: 2 * x, x)

    op, x = primitive("doubled", doubled), X * np.repeat(np.float32([1, 9]), 8)[:, None]
    mapped = jax.shard_map(op, in_specs=P("data"), out_specs=P("data"), axis_names={"data"})

    def by_halves(x):
        return jnp.concatenate([doubled(x[:8]), doubled(x[8:])])

    assert sent(mapped, (x,), P("data", "model"), P("data"), GRID, by_halves) == 3 * 64


def test_a_sparse_product_and_its_gradient_keep_the_entries_split():
    places = ints(0, 16, 512, 2)

    def product(entries, vector):
        return sparse.BCOO((entries, places), shape=(16, 16)) @ vector

    # The product and the vector's gradient are each summed over the devices.
    specs, args = (ROWS, P()), (floats(512), floats(16))
    assert sent(with_gradient(product), args, specs, (P(), *specs)) == 2 * (2 * 7 / 8 * 64)


def test_compressed_rows_times_split_columns():
    matrix = sparse.BCSR.fromdense(np.triu(floats(16, 16)))
    assert sent(lambda x: matrix @ x, (X,), P(None, "d"), P(None, "d")) == 0


@pytest.mark.parametrize("name", ["cg", "bicgstab", "gmres"])
def test_linear_solvers_send_no_vector(name):
    def solve(b):
        solver = getattr(jax.scipy.sparse.linalg, name)
        return solver(lambda u: 5 * u - jnp.roll(u, 1) - jnp.roll(u, -1), b, maxiter=9)[0]

    plan = plan_of(with_gradient(solve), floats(2**16))
    assert not plan.losses and "all-gather" not in {sent.kind for sent in plan.collectives}


def test_a_root_and_its_gradient():
    def square_root(x):
        def newton(f, y):
            return lax.fori_loop(0, 8, lambda _, y: y - f(y) / (2 * y), y)

        return lax.custom_root(lambda y: y * y - x, x, newton, lambda g, y: y / g(jnp.ones_like(y)))

    assert sent(with_gradient(square_root), (np.abs(X) + 1,), ROWS, ROWS) == 0


def test_equinox_checks_and_loops_stay_split_over_a_batch():
    eqx = pytest.importorskip("equinox")

    def grown(x):
        x = eqx.error_if(x, jnp.isnan(x).any(), "not a number")
        return eqx.internal.while_loop(
            lambda x: x @ x < 99, lambda x: 2 * x, x, max_steps=4, kind="checkpointed"
        )

    fn = with_gradient(jax.vmap(grown))
    step = ap.parallelize(fn, make_mesh(**LINE), ROWS, out_specs=ROWS, strategy="propagate")
    assert_same(step(X), jax.jit(fn)(X))
    assert {sent.kind for sent in step.plan(X).collectives} == {"all-reduce"}


@pytest.mark.slow
def test_a_diffrax_solve_and_its_gradient_stay_split_over_a_batch():
    dx = pytest.importorskip("diffrax")

    def solve(y):
        term, steps = dx.ODETerm(lambda t, y, _: -jnp.tanh(y)), dx.PIDController(1e-5, 1e-5)
        return dx.diffeqsolve(term, dx.Tsit5(), 0, 1, 0.1, y, stepsize_controller=steps).ys[0]

    fn = with_gradient(jax.vmap(solve))
    step = ap.parallelize(fn, make_mesh(**LINE), ROWS, out_specs=ROWS, strategy="propagate")
    assert_same(step(X), jax.jit(fn)(X), atol=1e-4)
    assert {sent.kind for sent in step.plan(X).collectives} == {"all-reduce"}
