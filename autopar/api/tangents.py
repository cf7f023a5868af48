"""The tangents of a planned function's results. They exist only to be transposed.

A custom_vjp would do the same, but under forward mode its error speaks of code that the user never
wrote.
"""

from __future__ import annotations

from collections.abc import Callable, Sequence
from typing import Any, NoReturn

import jax
from jax.extend.core import Primitive, unmapped_aval
from jax.interpreters import ad, batching, mlir

from autopar.errors import AutoparError

# (saved values, cotangents) -> the tangents' cotangents. None is a zero, on either side.
PullBack = Callable[[Sequence[Any], Sequence[Any]], Sequence[Any]]

_tangents_p = Primitive("parallelized_tangents")
_tangents_p.multiple_results = True
_tangents_p.def_abstract_eval(lambda *_, types, **params: types)


def push_forward(
    pull_back: PullBack, saved: Sequence[Any], tangents: Sequence[Any], types: Sequence[Any]
) -> list[Any]:
    params = {"pull_back": pull_back, "saved": len(saved), "types": tuple(types)}
    return list(_tangents_p.bind(*saved, *tangents, **params))


def _refuse(*args: Any, **params: Any) -> NoReturn:
    raise AutoparError(
        "From outside, a parallelized function has reverse-mode derivatives only (jax.grad, "
        "jax.vjp). Put jax.jvp, jax.jacfwd or jax.hessian inside: "
        "ap.parallelize(jax.jacfwd(f), mesh)."
    )


def _transpose(
    cotangents: Sequence[Any], *operands: Any, pull_back: PullBack, saved: int, types: Any
) -> list[Any]:
    given = [None if isinstance(ct, ad.Zero) else ct for ct in cotangents]
    pairs = zip(pull_back(operands[:saved], given), operands[saved:], strict=True)
    return [None] * saved + [
        _typed(grad, x.aval) if grad is not None and ad.is_undefined_primal(x) else None
        for grad, x in pairs
    ]


def _typed(grad: Any, aval: Any) -> Any:
    """Over Explicit axes a cotangent must have the layout that its value arrived in."""
    return jax.sharding.reshard(grad, aval.sharding) if aval.sharding.mesh.explicit_axes else grad


def _batch(
    axis: Any, operands: Any, dims: Any, *, pull_back: PullBack, saved: int, types: Any
) -> tuple[list[Any], list[int | None]]:
    if all(dim is None for dim in dims):
        return push_forward(pull_back, operands[:saved], operands[saved:], types), [None] * len(
            types
        )
    tangents = [
        batching.bdim_at_front(x, dim, axis.size, axis.explicit_mesh_axis)
        for x, dim in zip(operands[saved:], dims[saved:], strict=True)
    ]
    mapped = jax.vmap(pull_back, (tuple(dims[:saved]), 0), axis_name=axis.name, axis_size=axis.size)
    stacked = [unmapped_aval(axis.size, 0, each, axis.explicit_mesh_axis) for each in types]
    return push_forward(mapped, operands[:saved], tangents, stacked), [0] * len(types)


_tangents_p.def_impl(_refuse)
mlir.register_lowering(_tangents_p, _refuse)
ad.primitive_jvps[_tangents_p] = _refuse
ad.primitive_transposes[_tangents_p] = _transpose
batching.fancy_primitive_batchers[_tangents_p] = _batch
