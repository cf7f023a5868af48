"""Runs a function op by op, with no plan, for `jax.disable_jit` and `jax.debug_nans`."""

from __future__ import annotations

from collections.abc import Callable, Sequence
from typing import Any

import jax
import numpy as np
from jax.extend.core import Literal, primitives
from jax.sharding import AxisType, Mesh, NamedSharding, PartitionSpec

from autopar import compat
from autopar.api.contexts import FLAGS, is_staging, value_of
from autopar.ir import jax_errors
from autopar.ir.source import failing_line, user_line
from autopar.layouts.mesh import AnyMesh

OnLeaves = Callable[[Sequence[Any]], Any]


def is_hunting_nans() -> bool:
    """For the body of a jit. Once a result has a NaN, jit calls it again to see where it arose."""
    return bool(FLAGS.jax_debug_nans or FLAGS.jax_debug_infs) and not is_staging()


def run_eagerly(fn: OnLeaves, leaves: Sequence[Any], mesh: AnyMesh) -> Any:
    """With the mesh's axes in scope as they are when it is traced, so that constraints work."""
    try:
        if not mesh.explicit_axes:
            return _run_on(mesh, fn, leaves)
        twin = mesh.update(axis_types=(AxisType.Auto,) * len(mesh.axis_names))
        try:
            results = _run_on(twin, fn, leaves)
        except (ValueError, TypeError) as error:
            if not jax_errors.needs_explicit_axes(error):
                raise
            return _run_on(mesh, fn, leaves)
        return jax.tree.map(lambda x: _on_mesh(x, mesh), results)
    except FloatingPointError as error:
        if line := getattr(error, "traced_at", "") or failing_line(error):
            error.args = (f"{line}: {error}",)
        raise


def replay(jaxpr: Any, operands: Sequence[Any]) -> list[Any]:
    """As `eval_jaxpr`, which under disable_jit overlooks the NaNs of an inner jit."""
    env = dict(zip((*jaxpr.constvars, *jaxpr.invars), operands, strict=True))

    def read(atoms: Sequence[Any]) -> list[Any]:
        return [atom.val if isinstance(atom, Literal) else env[atom] for atom in atoms]

    for eqn in jaxpr.eqns:
        primitive, given = eqn.primitive, read(eqn.invars)
        try:
            if primitive is primitives.jit_p:
                inner, consts = compat.open_jaxpr(eqn.params["jaxpr"])
                made = replay(inner, [*consts, *given])
            else:
                made = primitive.bind(*given, **primitive.get_bind_params(eqn.params))
        except FloatingPointError as error:
            line = getattr(error, "traced_at", "") or user_line(eqn.source_info.traceback)
            vars(error)["traced_at"] = line
            raise
        env.update(zip(eqn.outvars, made if primitive.multiple_results else [made], strict=True))
    return read(jaxpr.outvars)


def _run_on(mesh: AnyMesh, fn: OnLeaves, leaves: Sequence[Any]) -> Any:
    placed = [_on_mesh(x, mesh) for x in leaves]
    with jax.core.eval_context():  # set_mesh refuses under jax.grad, where ops run all the same
        scope = (
            jax.set_mesh(mesh) if isinstance(mesh, Mesh) else jax.sharding.use_abstract_mesh(mesh)
        )
    with scope, jax.disable_jit():  # which also opens up inner jits and loops
        return fn(placed)


def _on_mesh(x: Any, mesh: AnyMesh) -> Any:
    """An array keeps its layout if it is split over the same axes, and is otherwise whole."""
    if not isinstance(x, jax.Array | np.ndarray) or not isinstance(mesh, Mesh):
        return x
    now: Any = getattr(value_of(x), "sharding", None)
    alike = isinstance(now, NamedSharding) and now.mesh.shape == mesh.shape
    return jax.device_put(x, NamedSharding(mesh, now.spec if alike else PartitionSpec()))
