"""What differs between the supported versions of JAX, or has no plain public name in them."""

from __future__ import annotations

import importlib.util
import inspect
from collections.abc import Callable, Iterator, Mapping
from contextlib import AbstractContextManager, contextmanager, nullcontext
from typing import Any
from unittest import mock

import jax
from jax.extend.core import Primitive
from jax.interpreters import mlir
from jax.sharding import PartitionSpec

# JAX 0.10 gives cuDNN the offsets of packed keys as if they had as many heads as the queries.
CUDNN_PACKS_GROUPED_HEADS = jax.__version_info__ >= (0, 12, 1)
CUDNN_SKIPS_MASK_GRADIENT = jax.__version_info__ >= (0, 12, 1)
PALLAS_HAS_TRITON = jax.__version_info__ < (0, 12, 2)


def scan_operand_counts(params: Mapping[str, Any]) -> tuple[int, int]:
    """How many of a scan's operands are constants, and how many are carried."""
    if "ft_in" in params:  # since 0.11
        consts, carry, _ = params["ft_in"].unpack()
        return len(consts), len(carry)
    return params["num_consts"], params["num_carry"]


def leaves_inlining_to_xla(jit_params: Mapping[str, Any]) -> bool:
    """Whether an inner jit tells XLA when to inline it, as it can since 0.12."""
    return bool(getattr(jit_params["inline"], "name", "").startswith("XLA"))


def is_ordered(eqn: Any) -> bool:
    """Whether a callback has ordered=True. JAX exports no class for those effects."""
    kinds = {type(effect).__name__ for effect in eqn.effects}
    return not kinds.isdisjoint({"OrderedDebugEffect", "OrderedIOEffect"})


def makes_refs(jaxpr: Any) -> bool:
    return any(type(effect).__name__ == "InternalMutableArrayEffect" for effect in jaxpr.effects)


def discharge(jaxpr: Any, *inputs: Any) -> Any:
    """Evaluates a jaxpr with arrays for its Refs, whose last contents follow its results.

    JAX exports this only as what `run_state` does.
    """
    home = "jax.pallas" if importlib.util.find_spec("jax.pallas") else "jax.experimental.pallas"
    run_state = importlib.import_module(home).run_state
    (eqn,) = jax.make_jaxpr(run_state(lambda refs: None))(()).eqns
    given = {"jaxpr": jaxpr, "is_initialized": (True,) * len(inputs)}
    return eqn.primitive.impl(*inputs, **eqn.params | given)


def lowering_functions(primitive: Primitive) -> dict[str, Callable[..., Any] | None]:
    """For each platform with a lowering, and "default", the function that `mlir.lower_fun`
    made it from. That is None for a lowering that was made in any other way."""

    def function(rule: Any) -> Any:
        is_plain = getattr(rule, "__code__", None) is mlir.lower_fun(print).__code__
        return inspect.getclosurevars(rule).nonlocals.get("fun") if is_plain else None

    tables = {**mlir._platform_specific_lowerings, "default": mlir._lowerings}
    found = {name: function(t[primitive].rule) for name, t in tables.items() if primitive in t}
    # A high-level primitive, which JAX fails to expand where it lies in a linear solver.
    return found or {"default": getattr(primitive, "to_lojax", None)}


def no_mesh_is_set() -> AbstractContextManager[None]:
    """Hides the devices of `jax.set_mesh`, on which JAX 0.12.2 lays any shard_map that it lowers.
    `jax.set_mesh(None)` is refused during lowering. Where no mesh is set, nothing needs hiding."""
    try:
        from jax._src import mesh, sharding_impls  # noqa: TID251

        return sharding_impls._internal_use_concrete_mesh(mesh.empty_concrete_mesh)
    except (ImportError, AttributeError):
        return nullcontext()


def packed_cudnn_attention() -> tuple[Callable[..., Any], Any]:
    """The function behind JAX's own cuDNN attention, and its kinds of mask. Only it takes offsets.

    JAX gives it no public name, so any release may make this raise.
    """
    names = jax.nn.dot_product_attention.__globals__
    return names["cudnn_dot_product_attention"], names["MaskType"]


def cudnn_assumes(generation: int) -> AbstractContextManager[Any]:
    """Answers for a GPU that is not at hand the checks that JAX makes before it calls cuDNN."""
    return mock.patch.multiple(
        packed_cudnn_attention()[0].__module__,
        check_cudnn_version=lambda: 91100,
        check_compute_capability=lambda least: float(least) <= generation,
    )


def triton_assumes(generation: int) -> AbstractContextManager[Any]:
    """Likewise for jax-triton, which asks the driver what to compile for."""
    return mock.patch("jaxlib.gpu_triton.get_compute_capability", lambda device: 10 * generation)


@contextmanager
def triton_for_cuda_12() -> Iterator[None]:
    """For Blackwell, Triton would write the PTX of CUDA 13, which JAX's assembler may not know."""
    from triton import knobs

    with knobs.nvidia.scope():
        knobs.nvidia.ptxas_blackwell = knobs.nvidia.ptxas.path
        yield


def open_jaxpr(closed: Any) -> tuple[Any, list[Any]]:
    """A jaxpr and its constants, from a Jaxpr or a ClosedJaxpr (one class since 0.12)."""
    return getattr(closed, "jaxpr", closed), list(getattr(closed, "consts", ()))


def result_shardings(shardings: Any, types: Any) -> Any:
    """The `out_shardings` that jit can honour. Before 0.12, XLA leaves a lone empty result whole
    whatever it is asked, and JAX then cannot read that array."""
    leaves = jax.tree.leaves(types)
    if jax.__version_info__ >= (0, 12) or len(leaves) != 1 or leaves[0].size:
        return shardings
    return jax.tree.map(lambda sharding: sharding.update(spec=PartitionSpec()), shardings)
