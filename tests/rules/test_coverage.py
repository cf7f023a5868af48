"""No primitive of JAX lacks a rule without a reason, and no rule goes untested."""

import functools
import gc

import jax
import jax.extend.random
from jax import lax
from jax.extend.core import Primitive, primitives

import autopar as ap
from autopar.ir.builder import has_reader
from autopar.rules import FAMILIES
from autopar.rules.cudnn import RULES as CUDNN
from tests.rules.table import TABLE, table_ops

LEFT_TO_THE_FALLBACK = {
    "gone once differentiation or tracing is over": """
        accum_grad_in_ref broadcast_to call_hi_primitive call_hi_primitive_linearized create_linear
        custom_jvp_call_jaxpr custom_lin tie zeros_like
    """,
    "made only while JAX lowers another op, or exports a program": """
        dim_as_value dimension_size from_edtype iota_2x32_shape shape_assertion to_edtype
        unreachable
    """,
    "mutable state, which tracing turns into plain values or refuses": """
        addupdate box_get box_set core_map empty_ref free_ref freeze get log_extend log_read new_box
        new_log new_ref pin run_state swap unpin
    """,
    "foreign code, whose dimensions only its author knows: use ap.custom_op": """
        call_exported cudnn_fusion ffi_call pallas_call scaled_dot scaled_matmul
        scaled_matmul_wrapper
    """,
    "about the layout or memory of a whole array on its devices": """
        global_array_to_host_local_array host_local_array_to_global_array
        relayout with_memory_space_constraint
    """,
    "products of packed or block-scaled operands, which have no rule yet": "dot_general_ext",
    "needs checkify, which replaces it": "check",
    "collectives that XLA for CPU cannot run, so they run as written, untested": """
        pbroadcast pbroadcast_dynamic pmax_scatter pmin_scatter precv psend pxor
    """,
    "partial sums in JAX's own types, which tracing does not produce": """
        all_gather_reduced preduced reduced_vary_cast reduced_vary_cast_p unreduced_pmax
        unreduced_pmin unreduced_psum unreduced_reduce_scatter vary_unreduced_cast
        vary_unreduced_cast_p
    """,
}
EXCUSED = {name for names in LEFT_TO_THE_FALLBACK.values() for name in names.split()}


def is_excused(name):
    asynchronous = name.endswith(("_start", "_done"))  # halves of a collective, run as written
    # Kernels for one platform, which exist only once something has imported them.
    foreign = name.startswith(("dot_product_attention", "tpu_custom_call")) and name not in CUDNN
    return name in EXCUSED or asynchronous or foreign


@functools.cache
def jax_primitives():
    """All that the public modules export, and all others that JAX defines, bar Pallas's."""
    modules = [lax, lax.linalg, jax.random, jax.extend.random, primitives]
    ours = (module for module in gc.get_objects() if isinstance(module, type(jax)))
    modules += [module for module in ours if module.__name__.startswith("jax._src.")]
    modules = [m for m in modules if not {"pallas", "mosaic"} & set(m.__name__.split("."))]
    return {p.name: p for m in modules for p in list(vars(m).values()) if isinstance(p, Primitive)}


def test_every_primitive_has_a_rule_or_a_reason():
    names = set(jax_primitives())
    assert {"fft", "svd", "random_bits", "scatter-add", "stack"} <= names
    handled = {name for name in names if name in ap.RULES or has_reader(name)}
    assert not sorted(name for name in names - handled if not is_excused(name))
    assert not sorted(filter(is_excused, handled))


NEVER_SPLIT = {"rng_bit_generator", "cholesky_update"}  # one stream; one matrix
NO_PUBLIC_WAY_TO_MAKE = {
    "philox2x32",
    "philox4x32",
    "threefry4x32",
    "geqp3",
    "select_and_scatter",
    "stage",
    "raw_bits",
    "empty2",
    "xla_metadata_value",
}
A_LOOP_IN_OLDER_JAX = {"random_gamma_grad"}
NO_VALUE_TO_COMPARE = {"empty"}
# See the neighbouring files.
END_TO_END = ("Control flow", "Inside shard_map", "Ops that partition themselves", "Callbacks")


def test_the_table_splits_every_op_that_can_be_split():
    split = {op.name for name in TABLE for op, signature in table_ops(name) if signature.factors}
    ours = {name for name in ap.RULES if name.startswith(("topk", "cum", "log_softmax", "flash"))}
    existing = set(jax_primitives()) | ours | {"expand", "splice"}
    elsewhere = {name for family in END_TO_END for name in FAMILIES[family]} | set(CUDNN)
    excused = NEVER_SPLIT | NO_PUBLIC_WAY_TO_MAKE | A_LOOP_IN_OLDER_JAX | NO_VALUE_TO_COMPARE
    assert not sorted(existing & set(ap.RULES) - split - elsewhere - excused)
