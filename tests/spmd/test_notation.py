"""Every built-in rule prints notation that parses, and that is true of an op which JAX traced."""

import copy
import pickle

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from jax import lax
from jax.ad_checkpoint import checkpoint_name
from jax.experimental import compute_on, io_callback, xla_metadata
from jax.sharding import AbstractMesh, AxisType
from jax.sharding import PartitionSpec as P

import autopar as ap
from autopar import compat
from autopar.ir.trace import trace
from autopar.layouts.mesh import MeshShape
from autopar.passes.simplify import simplify
from autopar.spmd import examples, notation
from autopar.spmd.printing import described
from autopar.spmd.rule import signature_of
from tests.rules.test_coverage import jax_primitives
from tests.rules.test_partitioned import CENTRED

pytestmark = pytest.mark.usefixtures("quick_compilation")

MESH = AbstractMesh((4,), ("x",), axis_types=(AxisType.Auto,))
WINDOWS = (1, 2), (1, 1), [(0, 0), (0, 1)]


def keys(x):
    return jax.random.wrap_key_data(jnp.stack([x.astype(np.uint32)] * 2, -1), impl="threefry2x32")


def ints(x):
    return x.astype(np.int32)


def on_blocks(fn):
    """`fn` in a shard_map, on blocks of the operands' own shapes."""
    mapped = jax.shard_map(fn, mesh=MESH, in_specs=P("x"), out_specs=P("x"))
    return lambda *xs: mapped(*(jnp.concatenate([x] * 4) for x in xs))


def bound(name, **params):
    return lambda *xs: jax_primitives()[name].bind(*xs, **params)


def max_pool(x):
    return lax.reduce_window(x, -np.inf, lax.max, *WINDOWS)


def column_sums(x):
    return x.sum(0)


def varying(x):
    return x * lax.pcast(jnp.ones(8), "x", to="varying")


def unchecked_psum(x):
    options = {"in_specs": P(), "out_specs": P(), "check_vma": False}
    return jax.shard_map(lambda x: lax.psum(x, "x"), mesh=MESH, **options)(x)


OFFLOAD = getattr(compute_on, "compute_on2", compute_on.compute_on)
DEVICE = jax.memory.Space.Device


# For ops that the attributes of their rule's example do not suffice for: a function of floats.
def cudnn_gradient(q, k, v, *_):
    def loss(*qkv):
        return jax.nn.dot_product_attention(*qkv, implementation="cudnn").sum()

    with compat.cudnn_assumes(9):
        return jax.grad(loss)(*map(jnp.bfloat16, (q, k, v)))


MAKERS = {
    "integer_pow": lambda x: x**3,
    "reduce_precision": lambda x: lax.reduce_precision(x, 5, 7),
    "name": lambda x: checkpoint_name(x, "kept"),
    "xla_metadata_value": lambda x: xla_metadata.set_xla_metadata(x, mark="1"),
    "convert_element_type": lambda x: x.astype(np.complex64),
    "literal": lambda: jax.jit(lambda: jnp.sin(np.arange(8.0)))(),
    "iota": lambda: lax.iota(np.int32, 8),
    "empty": lambda: lax.empty((8,), np.float32),
    "bitcast_convert_type": lambda x: lax.bitcast_convert_type(x, np.uint8),
    "reduce_or": lambda x: (x > 0).any(1),
    "reduce_and": lambda x: (x > 0).all(1),
    "reduce": lambda x, start: lax.reduce(x, start, lambda a, b: a + b, (1,)),
    "argmax": lambda x: x.argmax(1),
    "argmin": lambda x: x.argmin(1),
    "conv_general_dilated": lambda x, w: lax.conv_general_dilated(
        x, w, (1,), "VALID", feature_group_count=2
    ),
    "reduce_window_sum": lambda x: lax.reduce_window(x, 0.0, lax.add, *WINDOWS),
    "reduce_window_max": max_pool,
    "reduce_window_min": lambda x: lax.reduce_window(x, np.inf, lax.min, *WINDOWS),
    "select_and_gather_add": lambda t, x: jax.jvp(max_pool, (x,), (t,)),
    "select_and_scatter_add": lambda g, x: jax.vjp(max_pool, x)[1](g),
    "reduce_window": lambda x, start: lax.reduce_window(x, start, lax.mul, *WINDOWS),
    "splice": lambda x: jnp.roll(x, 1, 1),
    "dynamic_slice": lambda x, i, j: lax.dynamic_slice(x, (ints(i), ints(j)), (2, 4)),
    "approx_top_k": lambda x: lax.approx_max_k(x, 2),
    "random_bits": lambda x: jax.vmap(lambda key: jax.random.bits(key, (8,)))(keys(x)),
    "random_fold_in": lambda x, y: jax.vmap(jax.random.fold_in)(keys(x), ints(y)),
    "random_seed": lambda x: jax.vmap(jax.random.key)(ints(x)),
    "random_split": lambda x: jax.vmap(jax.random.split)(keys(x)),
    "random_gamma": lambda x, y: jax.vmap(jax.random.gamma)(keys(x), y),
    "random_poisson": lambda x, y: jax.vmap(jax.random.poisson)(keys(x), y),
    "raw_bits": lambda x: bound("raw_bits", shape=(8,))(keys(x)),
    "random_wrap": lambda x: keys(x[:, 0]),
    "random_unwrap": lambda x: jax.random.key_data(keys(x)),
    "lu_pivots_to_permutation": lambda x: lax.linalg.lu_pivots_to_permutation(ints(x), 3),
    "scan": lambda start, rows: lax.scan(lambda c, row: (c + 1, row + 1), start, rows),
    "while": lambda x, y: lax.while_loop(lambda c: c[0] < x[0], jnp.sin, y),
    "cond": lambda flag, x: lax.cond(flag > 0, jnp.sin, jnp.cos, x),
    "compute_on": lambda x: OFFLOAD(compute_type="device_host", out_memory_spaces=DEVICE)(
        column_sums
    )(x),
    "xla_metadata_call": lambda x: xla_metadata.xla_metadata_call(mark=1)(column_sums)(x),
    "jit": lambda x: jax.jit(column_sums, inline=jax.Inline.XLA_LATE)(x),
    "device_put": lambda x: jax.device_put(x, jax.memory.Space.Host),
    "sharding_constraint": lambda x: lax.with_sharding_constraint(x, P("x")),
    "shard_map_enter": on_blocks(jnp.sin),
    "shard_map_exit": on_blocks(jnp.sin),
    "pvary": on_blocks(varying),
    "axis_index": lambda: on_blocks(lambda x: x * lax.axis_index("x"))(jnp.ones(8)),
    "psum": unchecked_psum,
    "psum_invariant": on_blocks(lambda x: lax.psum(x, "x")),
    "pmax": on_blocks(lambda x: lax.pmax(x, "x")),
    "pmin": on_blocks(lambda x: lax.pmin(x, "x")),
    "ppermute": on_blocks(lambda x: lax.ppermute(x, "x", [(0, 1)])),
    "all_gather": on_blocks(lambda x: lax.all_gather(x, "x", tiled=True)),
    "all_gather_invariant": on_blocks(lambda x: lax.all_gather(x, "x", tiled=True, to="invarying")),
    "reduce_scatter": on_blocks(lambda x: lax.psum_scatter(x, "x", tiled=True)),
    "all_to_all": on_blocks(lambda x: lax.all_to_all(x, "x", 0, 0, tiled=True)),
    "ragged_all_to_all": on_blocks(
        lambda x, y, *rest: lax.ragged_all_to_all(x, y, *map(ints, rest), axis_name="x")
    ),
    "dot_product_attention_fwd_wrapper": cudnn_gradient,
    "dot_product_attention_bwd_wrapper": cudnn_gradient,
    "debug_print": lambda x: jax.debug.print("{}", x),
    "debug_callback": lambda x: jax.debug.callback(print, x),
    "inspect_sharding": lambda x: jax.debug.inspect_array_sharding(x, callback=print),
    "io_callback": lambda x: io_callback(np.sin, jax.ShapeDtypeStruct(x.shape, x.dtype), x),
    "pure_callback": lambda x: jax.pure_callback(np.sin, jax.ShapeDtypeStruct(x.shape, x.dtype), x),
    "rng_uniform": lambda low, high: lax.rng_uniform(low, high, (8,)),
    "custom_partitioning": CENTRED["text"],
    "after_all": lambda *_: lax.dce_sink(lax.after_all(lax.create_token(), lax.create_token())),
}
NO_WAY_TO_TRACE = {"stage", "empty2", "select_and_scatter"}
NEW_IN_JAX_0_12 = {"jit"}  # as an op that stays a call
OURS = {"literal", "splice", "expand", "shard_map_enter", "shard_map_exit"}


def real_op(name):
    """An op of this name that JAX traced, on operands like those of the rule's example."""
    traits, mesh = ap.RULES[name].traits, MeshShape.of(MESH)
    shown = traits.example(name)
    if name not in MAKERS:
        call = traits.call or bound(name)
        return examples.traced_op(name, call, mesh, [x.shape for x in shown.operands], shown.params)
    types = [jax.ShapeDtypeStruct(x.shape, np.float32) for x in shown.operands]
    program = trace(MAKERS[name], types, MESH).program
    if name == "splice":
        simplify(program, ap.RULES, mesh, {})
    return next(op for op in program.walk() if op.name == name)


def can_be_traced(name):
    if name in NO_WAY_TO_TRACE or (name in NEW_IN_JAX_0_12 and jax.__version_info__ < (0, 12)):
        return False
    return (
        name in OURS
        or name in jax_primitives()
        or name.startswith(("topk", "cum", "log_softmax", "flash"))
    )


@pytest.mark.parametrize("name", ap.RULES)
def test_the_notation_parses_and_is_true(name):
    rule = ap.RULES[name]
    written = ap.Rule(rule.notation)
    op = real_op(name) if can_be_traced(name) else rule.traits.example(name)
    assert repr(rule) == described(signature_of(rule, op))
    assert repr(rule).startswith(rule.notation)
    parsed = notation.parse(written.notation)
    for patterns, values in ((parsed.operands, op.operands), (parsed.results, op.results)):
        assert len(patterns) == len(values) or (patterns, values) == (((),), [])


def test_some_forms_as_they_print():
    assert ap.RULES["svd"].notation == "... _ _ -> ... _, ... _ _, ... _ _"
    assert ap.RULES["iota"].notation == "-> ..."
    assert repr(ap.RULES["pad"]) == "... a, () -> ... a  [a: exchange, linear in 0 + 1]"


def test_a_printed_rule_serves_as_a_rule_of_ones_own():
    rules = ap.RULES | {name: ap.Rule(ap.RULES[name].notation) for name in ("svd", "iota")}
    step = ap.parallelize(
        lambda x: (lax.linalg.svd(x), jnp.arange(4)),
        MESH,
        P("x"),
        rules=rules,
        strategy="propagate",
    )
    assert step.plan(jnp.ones((8, 3, 3))).wire_bytes == 0


def test_rules_are_immutable_values():
    rule = ap.Rule("a r -> a", reduce={"r": "max"})
    for twin in (pickle.loads(pickle.dumps(rule)), copy.deepcopy(rule)):
        assert twin == rule and hash(twin) == hash(rule) and twin.reduce == {"r": "max"}
        with pytest.raises(TypeError):
            twin.reduce["r"] = "min"
    assert len({*ap.RULES.values()}) > 100
    assert pickle.loads(pickle.dumps(ap.RULES["pure_callback"])) == ap.RULES["pure_callback"]
