"""Runs a jaxpr that was traced for the whole mesh inside one device's code.

Its types and equations name the mesh as it was then, so JAX cannot evaluate it in a shard_map.
"""

from __future__ import annotations

from typing import Any

import jax
from jax.core import ShapedArray
from jax.extend.core import jaxpr_as_fun
from jax.interpreters import mlir

from autopar.errors import AutoparError
from autopar.ops.primitive import define


def _result_types(*operands: ShapedArray, call: Any, **_: Any) -> list[ShapedArray]:
    if [x.shape for x in operands] != [x.shape for x in call.in_avals]:
        raise AutoparError(
            "A rule splits a custom_partitioning op, whose function was traced for whole arrays. "
            "Give the op a sharding_rule in def_partition instead, or wrap it in ap.custom_op."
        )
    return [ShapedArray(y.shape, y.dtype) for y in call.out_avals]


def _lower(context: mlir.LoweringRuleContext, *values: Any, call: Any, **_: Any) -> Any:
    types = [*call.in_avals, *call.out_avals]
    meshes = (t.sharding.mesh for t in types if not t.sharding.mesh.empty)
    with jax.sharding.use_abstract_mesh(next(meshes, jax.sharding.AbstractMesh((), ()))):
        return mlir.lower_fun(jaxpr_as_fun(call))(context.replace(avals_in=call.in_avals), *values)


whole_call_p = define("whole_call", None, _result_types, multiple_results=True)
mlir.register_lowering(whole_call_p, _lower)
