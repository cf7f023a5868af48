"""The check that a function gives on a mesh what it gives on one device."""

from __future__ import annotations

import functools
from collections.abc import Callable
from typing import Any

import jax
from jax.extend.core import ClosedJaxpr, Jaxpr, primitives
from jax.sharding import AxisType

from autopar import compat
from autopar.api.function import Parallelized
from autopar.api.leaves import fix, unfix
from autopar.errors import AutoparError
from autopar.ir import jax_errors
from autopar.ir.names import name_of
from autopar.layouts.mesh import AnyMesh
from autopar.testing.compare import difference


def assert_same_result(
    step: Callable[..., Any],
    /,
    *args: Any,
    rtol: float | None = None,
    atol: float | None = None,
    reference: Callable[..., Any] | None = None,
    **kwargs: Any,
) -> None:
    """Runs `step` on its mesh and its function on one device, and compares every replica.

    The arguments survive even if `step` donates them. Integers must be equal. By default floats
    may differ by 1e-4 of their value plus 1e-5 of the array's largest, and more below float32.

    Args:
        step: made by `parallelize`.
        reference: what to run on one device, for a function that itself needs several.
    """
    __tracebackhide__ = True
    if not isinstance(step, Parallelized):
        raise AutoparError(f"assert_same_result takes what ap.parallelize returns, not {step!r}.")
    dynamic, static = step._split(args, kwargs)
    args, kwargs = static.merge(*jax.tree.map(_copied, dynamic))
    got = fix(step(*args, **kwargs))

    def plain(args: Any, kwargs: Any) -> Any:
        args, kwargs = static.merge(*unfix((args, kwargs)))
        return fix((reference or step._request.fn)(*args, **kwargs))

    want = _on_one_device(plain, fix(dynamic), step._request.mesh)
    ours: Any = jax.tree.structure(got)
    if ours != (theirs := jax.tree.structure(want)):
        raise AssertionError(f"The result is {ours}, but on one device {theirs}.")
    pairs = zip(jax.tree.leaves_with_path(got), jax.tree.leaves(want), strict=True)
    faults = [
        f"result{jax.tree_util.keystr(path)} {fault}"
        for (path, leaf), expected in pairs
        if (fault := difference(leaf, expected, rtol, atol))
    ]
    if faults:
        more = [f"... and {len(faults) - 10} more."] if len(faults) > 10 else []
        raise AssertionError("\n".join([*faults[:10], *more]))


def _copied(leaf: Any) -> Any:
    return leaf.copy() if isinstance(leaf, jax.Array) else leaf


def _plain_type(leaf: Any) -> jax.ShapeDtypeStruct:
    aval = jax.typeof(leaf)
    return jax.ShapeDtypeStruct(aval.shape, aval.dtype, weak_type=aval.weak_type)


def _on_one_device(fn: Callable[..., Any], args: tuple[Any, ...], mesh: AnyMesh) -> Any:
    """Traced with the mesh's axes in scope, so that constraints are valid, and run without them."""
    types = jax.tree.map(_plain_type, args)
    auto = mesh.abstract_mesh.update_axis_types(dict.fromkeys(mesh.axis_names, AxisType.Auto))
    try:
        with jax.sharding.use_abstract_mesh(auto):
            closed, results = jax.make_jaxpr(fn, return_shape=True)(*types)
        jaxpr, constants = compat.open_jaxpr(_unconstrained(closed))
        with jax.set_mesh(None):
            on_host = jax.device_get((constants, jax.tree.leaves(args)))
            constants, leaves = jax.device_put(on_host, jax.local_devices()[0])
            values = jax.jit(functools.partial(jax.core.eval_jaxpr, jaxpr))(constants, *leaves)
    except ValueError as error:
        if not jax_errors.needs_several_devices(error):
            raise
        raise AutoparError(
            "The function needs several devices, as shard_map and out_sharding do. Give a version "
            f"for one device as reference=. JAX says: {error}"
        ) from error
    return jax.tree.unflatten(jax.tree.structure(results), values)


def _unconstrained(item: Any) -> Any:
    """A jaxpr, or a parameter of an equation, with a plain copy for each sharding constraint."""
    if type(item) is tuple:
        return tuple(map(_unconstrained, item))
    if not isinstance(item, Jaxpr | ClosedJaxpr):
        return item
    if (inner := compat.open_jaxpr(item)[0]) is not item:
        return item.replace(jaxpr=_unconstrained(inner))  # type: ignore[no-untyped-call]
    eqns = [
        eqn.replace(primitive=primitives.copy_p, params={})
        if name_of(eqn.primitive) == "sharding_constraint"
        else eqn.replace(params={key: _unconstrained(x) for key, x in eqn.params.items()})
        for eqn in item.eqns
    ]
    return item.replace(eqns=eqns)
