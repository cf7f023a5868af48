"""A random chain whose steps hide in primitives, in partitioned ops and behind Refs."""

import jax
import jax.numpy as jnp
import numpy as np
from jax import lax
from jax.experimental.custom_partitioning import custom_partitioning
from jax.extend.core import Primitive
from jax.interpreters import mlir
from jax.sharding import NamedSharding
from jax.sharding import PartitionSpec as P

from tests.fuzz.random_programs import Program
from tests.fuzz.random_steps import MOVES, SUMS
from tests.rules.running import assert_same
from tests.support import ints


def in_a_primitive(rng, fn):
    def result_type(x):
        y = jax.eval_shape(fn, jax.ShapeDtypeStruct(x.shape, x.dtype))
        return jax.core.ShapedArray(y.shape, y.dtype)

    primitive = Primitive("hidden")
    primitive.def_abstract_eval(result_type)
    mlir.register_lowering(primitive, mlir.lower_fun(fn, multiple_results=False))
    return primitive.bind


def through_a_ref(rng, fn):
    times = rng.randint(0, 2)

    def run(x):
        state = jax.new_ref(y := fn(x))
        lax.fori_loop(0, times, lambda i, _: jax.ref.addupdate(state, i % len(y), y[0]), None)
        lax.cond(
            y.sum() % 2 == 0, lambda: jax.ref.set(state, ..., state[...] - y[::-1]), lambda: None
        )
        return state[...]

    return run


def before_a_partitioned_op(rng, fn):
    """A running sum, whose rule may promise too much, or be missing."""
    pick, manner = rng.randrange(12), rng.choice(["exact", "lax", "none"])

    def run(x):
        y = fn(x)
        axis, names = pick % y.ndim, " ".join("abcdefgh"[: y.ndim])

        def sums(y):
            return lax.cumsum(y, axis)

        def partition(mesh, operands, result):
            spec = list(result.sharding.spec)
            if manner == "lax":
                spec[axis] = None
            return mesh, sums, NamedSharding(mesh, P(*spec)), (NamedSharding(mesh, P(*spec)),)

        op = custom_partitioning(sums)
        whole = {"need_replication_factors": (names.split()[axis],)} if manner == "exact" else {}
        rule = None if manner == "none" else f"{names} -> {names}"
        op.def_partition(partition, sharding_rule=rule, **whole)
        return op(y)

    return run


HIDINGS = [in_a_primitive, through_a_ref, before_a_partitioned_op]


def libraries(rng):
    program = Program(rng, MOVES + SUMS * 3, rng.randint(2, 4), np.int32, may_be_empty=False)
    for index, (fn, pin) in enumerate(program.chain):
        # A partitioned op within a primitive does not lower on one device.
        for hide in sorted(rng.choices(HIDINGS, k=2), key=lambda f: f is before_a_partitioned_op):
            fn = hide(rng, fn)
        program.chain[index] = fn, pin

    def run(x, pinned):
        return (program.run(x, jnp.add, pinned=pinned),)

    x = ints(-99, 99, *program.argument.shape)
    got, want, surplus = program.compare(run, (x,), [program.result])
    assert_same(got, want, rtol=0, atol=0)
    assert surplus <= 1
