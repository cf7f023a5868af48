"""One plan, and the jitted function that runs it."""

from __future__ import annotations

from collections.abc import Mapping, Sequence
from typing import Any

import jax
from jax import lax
from jax.sharding import NamedSharding

from autopar.api.arguments import Call, Selection, split_static
from autopar.api.request import Request
from autopar.layouts.layout import Layout
from autopar.lowering.dist2dense import dist2dense
from autopar.program.trace import Traced


class Executable:
    def __init__(
        self, request: Request, static: Selection, call: Call, arrived: Mapping[int, Layout]
    ) -> None:
        self.call, self.arrived = call, arrived
        self.plan, traced = request.plan(call, arrived)
        self.layouts = [buffer.layout for buffer in self.plan._schedule.root.inputs]
        self.shardings = jax.tree.leaves((self.plan.in_shardings, self.plan.kwarg_shardings))
        # A tracer from an enclosing transformation is gone by the next call.
        self.reusable = not any(isinstance(x, jax.core.Tracer) for x in traced.captured)
        # jit takes in_shardings only for a call without keyword arguments.
        self.places_arguments = not self.plan.kwarg_shardings and not call.static.kwargs
        self.jitted = self._jit(request, static, traced)
        self._result_types = {(t.shape, t.dtype) for t in jax.tree.leaves(traced.results)}

    def _jit(self, request: Request, static: Selection, traced: Traced) -> Any:
        run = dist2dense(self.plan._schedule, request.mesh)
        types, tree = jax.tree.flatten(traced.results)

        def parallelized(*args: Any, **kwargs: Any) -> Any:
            leaves = jax.tree.leaves(split_static(args, kwargs, static)[:2])
            results = run(*leaves, *traced.captured)
            return jax.tree.unflatten(tree, map(_with_weakness, results, types))

        parallelized.__name__ = getattr(request.fn, "__name__", parallelized.__name__)
        count = len(self.call.positions) + len(self.call.static.args)
        options: dict[str, Any] = {}
        if self.places_arguments:
            options["in_shardings"] = self.plan.in_shardings
        return jax.jit(
            parallelized,
            out_shardings=self.plan.out_shardings,
            static_argnums=[position for position, _, _ in self.call.static.args],
            static_argnames=static.names,
            donate_argnums=[i for i in range(count) if request.donate.has_position(i, count)],
            donate_argnames=request.donate.names,
            keep_unused=True,
            **options,
        )

    def misplaced(self, leaves: Sequence[Any]) -> list[int]:
        """The arguments that are to be moved before the call, rather than by jit."""

        def lies_right(leaf: Any, sharding: NamedSharding, given: jax.ShapeDtypeStruct) -> bool:
            if isinstance(leaf, jax.core.Tracer):
                return True
            if not isinstance(leaf, jax.Array):
                # jit moves a host array faster, but compiles again when a result takes its place.
                may_be_state = (given.shape, given.dtype) in self._result_types
                return self.places_arguments and sharding.is_fully_addressable and not may_be_state
            alike = getattr(leaf.sharding, "mesh", None) == sharding.mesh
            return alike and leaf.sharding.is_equivalent_to(sharding, leaf.ndim)

        rows = enumerate(zip(leaves, self.shardings, self.call.types, strict=True))
        return [index for index, row in rows if not lies_right(*row)]


def _with_weakness(x: jax.Array, wanted: jax.ShapeDtypeStruct) -> Any:
    """Some collectives drop a weak type. A state that came back without it would plan again."""
    if x.weak_type == wanted.weak_type:
        return x
    return lax.convert_element_type_p.bind(
        x, new_dtype=x.dtype, weak_type=wanted.weak_type, sharding=None
    )
