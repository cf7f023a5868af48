"""What `parallelize` returns: it plans and compiles once for a signature, then runs that plan."""

from __future__ import annotations

import functools
from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass
from typing import Any

import jax
import numpy as np
from jax.sharding import Mesh, NamedSharding

from autopar.api.arguments import Args, Call, Kwargs, Selection, Static, split_static
from autopar.api.executable import Executable
from autopar.api.hosts import check_hosts_agree
from autopar.api.request import Request
from autopar.cost.hardware import Hardware
from autopar.errors import AutoparError
from autopar.layouts.devices import compiles_only
from autopar.layouts.layout import Layout
from autopar.layouts.mesh import AnyMesh, MeshShape
from autopar.layouts.specs import read_pin
from autopar.plan import saving
from autopar.plan.plan import Plan
from autopar.spmd.graph import pin_of

_RECENT_CALLS = 16
_NO_STATIC = Static()
_ARRAY_TYPES: set[type] = set()  # JAX does not export its concrete classes


@dataclass(slots=True)
class _Recent:
    key: tuple[Any, ...]
    executable: Executable
    misplaced: list[int]


class Parallelized:
    """A function on a mesh."""

    __wrapped__: Callable[..., Any]

    def __init__(self, request: Request, static: Selection, options: Mapping[str, Any]) -> None:
        functools.update_wrapper(self, request.fn, updated=())
        self._request, self._static, self._options = request, static, options
        self._executables: dict[Any, list[Executable]] = {}
        self._recent: tuple[_Recent, ...] = ()  # replaced whole, since threads may share it
        self._agreed: set[Executable] = set()

    def __call__(self, *args: Any, **kwargs: Any) -> Any:
        dynamic, static = self._split(args, kwargs)
        leaves, tree = jax.tree.flatten(dynamic)
        key = (tree, static, _context(), _arrivals(leaves))
        for recent in self._recent:
            if recent.key == key:
                recent.key = key  # a loop's arrays share these very objects, which compare quickly
                break
        else:
            recent = self._prepare_call(key, dynamic, static, leaves)
        if recent.misplaced:
            shardings = [recent.executable.shardings[index] for index in recent.misplaced]
            moved = jax.device_put([leaves[index] for index in recent.misplaced], shardings)
            for index, leaf in zip(recent.misplaced, moved, strict=True):
                leaves[index] = leaf
            args, kwargs = static.merge(*jax.tree.unflatten(tree, leaves))
        return recent.executable.jitted(*args, **kwargs)

    def plan(self, *args: Any, **kwargs: Any) -> Plan:
        """The plan for these arrays or ShapeDtypeStructs. It touches no device."""
        return self._executable(*self._split(args, kwargs)).plan

    def trace(self, *args: Any, **kwargs: Any) -> jax.stages.Traced:
        """JAX's own Traced, whose `lower(lowering_platforms=...)` can target any platform."""
        executable = self._executable(*self._split(args, kwargs))
        call = executable.call
        placed = (
            t.update(sharding=s) for t, s in zip(call.types, executable.shardings, strict=True)
        )
        args, kwargs = call.static.merge(*call.tree.unflatten(placed))
        traced: jax.stages.Traced = executable.jitted.trace(*args, **kwargs)
        return traced

    def lower(self, *args: Any, **kwargs: Any) -> jax.stages.Lowered:
        """JAX's own Lowered. On an AbstractMesh it is for the hardware's platform."""
        is_abstract = not isinstance(self._request.mesh, Mesh)
        platforms = (hardware_of(self).platform,) if is_abstract else None
        lowered: jax.stages.Lowered = self.trace(*args, **kwargs).lower(
            lowering_platforms=platforms
        )
        return lowered

    def __get__(self, instance: Any, owner: Any = None) -> Any:
        return self if instance is None else _Method(self, instance)

    def _split(self, args: Args, kwargs: Kwargs) -> tuple[tuple[Args, Kwargs], Static]:
        if not any(self._static):
            return (args, kwargs), _NO_STATIC
        args, kwargs, static = split_static(args, kwargs, self._static)
        return (args, kwargs), static

    def _prepare_call(
        self, key: tuple[Any, ...], dynamic: tuple[Args, Kwargs], static: Static, leaves: list[Any]
    ) -> _Recent:
        mesh = self._request.mesh
        _check_can_run(mesh, leaves)
        executable = self._executable(dynamic, static)
        if not isinstance(mesh, Mesh):
            return _Recent(key, executable, [])
        if executable not in self._agreed and mesh.is_multi_process:
            check_hosts_agree(mesh, saving.decisions_digest(executable.plan._saved))
            self._agreed.add(executable)
        recent = _Recent(key, executable, executable.misplaced(leaves))
        if executable.reusable:
            self._recent = (recent, *self._recent[: _RECENT_CALLS - 1])
        return recent

    def _executable(self, dynamic: tuple[Args, Kwargs], static: Static) -> Executable:
        request = self._request
        call = Call.of(*dynamic, static, request.parameters)
        arrived = {
            index: layout
            for index, (leaf, spec) in enumerate(
                zip(jax.tree.leaves(dynamic), request.specs_of(call), strict=True)
            )
            if spec is None and not request.saved and (layout := _split_layout(leaf, request.mesh))
        }
        known = self._executables.setdefault((call.tree, static, call.types, _context()), [])
        for executable in known:
            as_planned = all(
                executable.layouts[index] is layout for index, layout in arrived.items()
            )
            if as_planned and executable.arrived.keys() <= arrived.keys():
                return executable
        executable = Executable(request, self._static, call, arrived)
        if executable.reusable:
            known.append(executable)
        return executable


class _Method(functools.partial[Any]):
    """A parallelized method of one instance."""

    def __getattr__(self, name: str) -> Any:
        if name not in ("plan", "trace", "lower"):
            raise AttributeError(name)
        return functools.partial(getattr(self.func, name), *self.args)


def options_of(step: Parallelized) -> dict[str, Any]:
    """What `parallelize` was given besides the function."""
    return {name: value for name, value in step._options.items() if value is not None}


def hardware_of(step: Parallelized) -> Hardware:
    return step._request.settings.hardware


def has_pins(step: Parallelized, args: Sequence[Any], kwargs: Mapping[str, Any]) -> bool:
    """Whether the options or the function's own code could name a mesh axis."""
    dynamic, static = step._split(tuple(args), dict(kwargs))
    graph = step._request.prepare(Call.of(*dynamic, static, step._request.parameters), {}).graph
    return any(pin_of(node) for node in graph.nodes)


def _check_can_run(mesh: AnyMesh, leaves: Sequence[Any]) -> None:
    if any(isinstance(leaf, jax.ShapeDtypeStruct) for leaf in leaves):
        raise AutoparError(
            "A ShapeDtypeStruct cannot be run. Use step.plan(...) or step.lower(...)."
        )
    if not isinstance(mesh, Mesh) and not any(isinstance(x, jax.core.Tracer) for x in leaves):
        raise AutoparError(
            "An AbstractMesh has no devices to run on. Use step.plan(...) or step.lower(...), "
            "or parallelize over jax.make_mesh(...)."
        )
    if isinstance(mesh, Mesh) and compiles_only(mesh.devices.flat[0]):
        raise AutoparError(
            "The devices of an offline mesh cannot run anything. Use step.plan(...) or "
            "step.lower(...).compile(), or parallelize over jax.make_mesh(...)."
        )
    around = jax.sharding.get_abstract_mesh()
    if not around.empty and around != mesh.abstract_mesh:
        raise AutoparError(
            f"The function is parallelized over {mesh.abstract_mesh}, but called under {around}: "
            "in jax.set_mesh, a shard_map or another parallelized function. Call it outside, or "
            "call the plain function, step.__wrapped__."
        )


def _context() -> tuple[Any, ...]:
    """The settings of JAX that change what a function traces to."""
    config: Any = jax.config
    return (
        config.jax_enable_x64,
        config.jax_default_matmul_precision,
        config.jax_threefry_partitionable,
        config.jax_default_prng_impl,
    )


def _arrivals(leaves: list[Any]) -> list[Any]:
    """The type and place of every argument. It runs on each call, so `isinstance` is too slow."""
    return [(x.aval, x.sharding) if type(x) in _ARRAY_TYPES else _arrival(x) for x in leaves]


def _arrival(leaf: Any) -> Any:
    if isinstance(leaf, (np.ndarray, np.generic)):
        return leaf.shape, leaf.dtype, type(leaf)
    if isinstance(leaf, jax.core.Tracer):
        return "tracer", leaf.aval
    if isinstance(leaf, jax.Array):
        _ARRAY_TYPES.add(type(leaf))
        return _arrivals([leaf])[0]
    return type(leaf)


def _split_layout(leaf: Any, mesh: AnyMesh) -> Layout | None:
    """How an argument lies, if it is split over this mesh."""
    sharding = getattr(leaf.aval if isinstance(leaf, jax.core.Tracer) else leaf, "sharding", None)
    shape = MeshShape.of(mesh)
    if not isinstance(sharding, NamedSharding) or dict(sharding.mesh.shape) != dict(shape):
        return None
    layout = read_pin(sharding.spec, leaf.shape, shape, "an argument's own sharding").layout
    return layout if layout.split_axes else None
