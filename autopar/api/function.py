"""What `parallelize` returns: it plans and compiles once for a signature, then runs that plan."""

from __future__ import annotations

import functools
from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass
from typing import Any, NamedTuple
from weakref import WeakKeyDictionary

import jax
import numpy as np
from jax.sharding import Mesh, NamedSharding

from autopar.api import stages
from autopar.api.arguments import Args, Call, Kwargs, Selection, Static, fix_arguments, split_static
from autopar.api.contexts import FLAGS, TraceContext, current_context, is_staging, value_of
from autopar.api.eager import run_eagerly
from autopar.api.executable import Executable
from autopar.api.hosts import check_hosts_agree
from autopar.api.leaves import holds_fixed
from autopar.api.limits import checks_when_planning, needs_check, within_limit
from autopar.api.objects import holds_objects, pack
from autopar.api.refs import is_concrete_ref, layout_of
from autopar.api.repeats import Repeats
from autopar.api.request import Request
from autopar.api.updates import apply_updates, keep_moved
from autopar.cost.hardware import Hardware
from autopar.errors import AutoparError
from autopar.layouts.devices import compiles_only
from autopar.layouts.layout import Layout
from autopar.layouts.mesh import AnyMesh, MeshShape
from autopar.layouts.specs import read_pin
from autopar.ops.target import assuming
from autopar.plan.plan import Plan
from autopar.plan.saving import offloaded_arguments
from autopar.spmd.graph import pin_of

_RECENT_CALLS = 16
_NO_STATIC = Static()
_ARRAY_TYPES: set[type] = set()  # JAX does not export its concrete classes


class _Asked(NamedTuple):
    call: Call
    arrived: dict[int, Layout]  # of the unpinned arguments that are already split


@dataclass(slots=True)
class _Recent:
    key: tuple[Any, ...]
    executable: Executable
    run: Callable[..., Any]
    misplaced: list[int]
    repeats: Repeats | None = None


class Parallelized:
    """A function on a mesh."""

    __wrapped__: Callable[..., Any]

    def __init__(self, request: Request, static: Selection, options: Mapping[str, Any]) -> None:
        functools.update_wrapper(self, request.fn, updated=())
        self._request, self._static, self._options = request, static, options
        # Those of a context go when JAX forgets it.
        self._executables = WeakKeyDictionary[TraceContext, dict[Any, list[Executable]]]()
        self._plans: dict[Any, Plan] = {}  # the latest for each signature, in any context
        self._recent: tuple[_Recent, ...] = ()  # replaced whole, since threads may share it
        self._agreed: set[str] = set()
        self._takes_objects = self._takes_fixed = False  # looking on each call would be slow

    def __call__(self, *args: Any, **kwargs: Any) -> Any:
        given, static = self._split(args, kwargs)
        objects: list[Any] = []
        if FLAGS.jax_disable_jit:
            return self._run_eagerly(given, static)
        dynamic = pack(given, objects) if self._takes_objects else given
        if self._takes_fixed:
            dynamic = self._fixed(dynamic, static)
        if dynamic is not given:
            args, kwargs = static.merge(*dynamic)
        leaves, tree = jax.tree.flatten(dynamic)
        key = (tree, static, current_context(), _arrivals(leaves))
        for recent in self._recent:
            if recent.key == key:
                recent.key = key  # a loop's arrays share these very objects, which compare quickly
                break
        else:
            takes = holds_objects(given), self._fixed(given, static) is not given
            if takes[0] > self._takes_objects or takes[1] > self._takes_fixed:
                self._takes_objects |= takes[0]
                self._takes_fixed |= takes[1]
                args, kwargs = static.merge(*given)
                return self(*args, **kwargs)
            recent = self._prepare_call(key, dynamic, static, leaves)
        if recent.repeats:
            recent.repeats.note(leaves)
        if recent.misplaced:
            dynamic = jax.tree.unflatten(tree, recent.executable.moved(leaves, recent.misplaced))
            args, kwargs = static.merge(*dynamic)
            if objects and not is_staging():
                keep_moved(objects, dynamic)
        return apply_updates(recent.run(*args, **kwargs), objects, recent.executable.returns_fixed)

    def plan(self, *args: Any, **kwargs: Any) -> Plan:
        """The plan for these arrays or ShapeDtypeStructs. It touches no device."""
        return self._executable_for(self._asked_by(args, kwargs)).shown_plan

    def trace(self, *args: Any, **kwargs: Any) -> jax.stages.Traced:
        """JAX's own Traced, whose `lower(lowering_platforms=...)` can target any platform."""
        with jax.disable_jit(False):
            return self._executable_for(self._asked_by(args, kwargs)).trace()

    def lower(self, *args: Any, **kwargs: Any) -> jax.stages.Lowered:
        """JAX's own Lowered. On an AbstractMesh it is for the hardware's platform."""
        asked, context = self._asked_by(args, kwargs), current_context()
        lower = functools.partial(self._lower, has_objects=holds_objects((args, kwargs)))
        lowered = lower(executable := self._executable_for(asked))

        def checked() -> jax.stages.Lowered:
            if current_context() is not context:  # the function would now trace differently
                return lowered
            return lower(self._executable_for(asked, compiles=True))

        is_settled = not needs_check(self._request, executable)
        return lowered if is_settled else stages.Unchecked(lowered, checked)

    def _lower(self, executable: Executable, has_objects: bool) -> jax.stages.Lowered:
        is_abstract = not isinstance(self._request.mesh, Mesh)
        platforms = (hardware_of(self).platform,) if is_abstract else None
        with jax.disable_jit(False):
            traced = executable.trace()  # a Lowered with Refs cannot give its `out_info`
        with assuming(hardware_of(self).name):
            lowered: jax.stages.Lowered = traced.lower(lowering_platforms=platforms)
        ends = traced.args_info, traced.out_info
        is_plain = not (has_objects or holds_objects(traced.out_info) or holds_fixed(ends))
        return lowered if is_plain else stages.Lowered(lowered)

    def __get__(self, instance: Any, owner: Any = None) -> Any:
        return self if instance is None else _Method(self, instance)

    def _split(self, args: Args, kwargs: Kwargs) -> tuple[tuple[Args, Kwargs], Static]:
        if not any(self._static):
            return (args, kwargs), _NO_STATIC
        args, kwargs, static = split_static(args, kwargs, self._static)
        return (args, kwargs), static

    def _fixed(self, dynamic: tuple[Args, Kwargs], static: Static) -> tuple[Args, Kwargs]:
        return fix_arguments(dynamic, static, self._request.parameters)

    def _run_eagerly(self, given: tuple[Args, Kwargs], static: Static) -> Any:
        request, objects = self._request, list[Any]()
        dynamic = self._fixed(pack(given, objects), static)
        leaves = jax.tree.leaves(dynamic)
        _check_can_run(request.mesh, leaves)
        call = Call.of(*dynamic, static, request.parameters)
        plain = functools.partial(call.apply, request.fn, donate=request.donate)
        return apply_updates(run_eagerly(plain, leaves, request.mesh), objects)

    def _prepare_call(
        self, key: tuple[Any, ...], dynamic: tuple[Args, Kwargs], static: Static, leaves: list[Any]
    ) -> _Recent:
        mesh = self._request.mesh
        _check_can_run(mesh, leaves)
        is_own_program = not any(isinstance(leaf, jax.core.Tracer) for leaf in leaves)
        executable = self._executable(self._asked(dynamic, static), compiles=is_own_program)
        if not isinstance(mesh, Mesh):
            return _Recent(key, executable, executable.run, [])
        if mesh.is_multi_process and executable.digest not in self._agreed:
            check_hosts_agree(mesh, executable.digest)
            self._agreed.add(executable.digest)
        misplaced = executable.misplaced(leaves)
        in_gradient = any(value_of(leaf) is not leaf for leaf in leaves)
        run = executable.run_transformed if in_gradient else executable.run
        recent = _Recent(key, executable, run, misplaced, Repeats.of(executable, leaves, misplaced))
        if executable.reusable:
            self._recent = (recent, *self._recent[: _RECENT_CALLS - 1])
        return recent

    def _asked_by(self, args: Args, kwargs: Kwargs) -> _Asked:
        dynamic, static = self._split(args, kwargs)
        return self._asked(self._fixed(pack(dynamic, []), static), static)

    def _asked(self, dynamic: tuple[Args, Kwargs], static: Static) -> _Asked:
        request = self._request
        call = Call.of(*dynamic, static, request.parameters)
        specs = request.specs_of(call)
        call = call.under(specs, offloaded_arguments(request.saved) if request.saved else ())
        arrived = {
            index: layout
            for index, (leaf, spec) in enumerate(zip(jax.tree.leaves(dynamic), specs, strict=True))
            if spec is None and not request.saved and (layout := _split_layout(leaf, request.mesh))
        }
        return _Asked(call, arrived)

    def _executable_for(self, asked: _Asked, compiles: bool = False) -> Executable:
        with jax.disable_jit(False):  # which would unroll loops, in a plan that is kept
            return self._executable(asked, compiles)

    def _executable(self, asked: _Asked, compiles: bool) -> Executable:
        """`compiles` says that it is about to be compiled, so that a check costs nothing more."""
        request, (call, arrived) = self._request, asked
        signature = (call.tree, call.static, call.types)
        known = self._executables.setdefault(current_context(), {}).setdefault(signature, [])
        key = (signature, call.on_host, *arrived.items())
        for executable in known:
            if executable.serves(call, arrived):
                break
        else:
            executable = Executable(request, self._static, call, arrived, self._plans.get(key))
        if (compiles or checks_when_planning(request)) and needs_check(request, executable):
            first, executable = executable, within_limit(request, self._static, executable, arrived)
            known[:] = [other for other in known if other is not first]
        if executable not in known:
            self._plans[key] = executable.plan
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


def checked_plan(step: Parallelized, *args: Any) -> Plan:
    """The plan that a call would run. If it is near the limit, that takes all hosts' compilers."""
    return step._executable_for(step._asked_by(args, {}), compiles=True).shown_plan


def hardware_of(step: Parallelized) -> Hardware:
    return step._request.settings.hardware


def has_pins(step: Parallelized, given: Sequence[Any], named: Mapping[str, Any]) -> bool:
    """Whether the options or the function's own code could name a mesh axis."""
    dynamic, static = step._split(tuple(given), dict(named))
    args, kwargs = step._fixed(pack(dynamic, []), static)
    graph = step._request.prepare(Call.of(args, kwargs, static, step._request.parameters), {}).graph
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


def _arrivals(leaves: list[Any]) -> list[Any]:
    """The type and place of every argument. It runs on each call, so `isinstance` is too slow."""
    return [(x.aval, x.sharding) if type(x) in _ARRAY_TYPES else _arrival(x) for x in leaves]


def _arrival(leaf: Any) -> Any:
    if isinstance(leaf, (np.ndarray, np.generic)):
        return leaf.shape, leaf.dtype, type(leaf)
    if isinstance(leaf, jax.core.Tracer):
        return "tracer", leaf.aval, None if (value := value_of(leaf)) is leaf else _arrival(value)
    if isinstance(leaf, jax.Array) or is_concrete_ref(leaf):
        _ARRAY_TYPES.add(type(leaf))
        return _arrivals([leaf])[0]
    return type(leaf)


def _split_layout(leaf: Any, mesh: AnyMesh) -> Layout | None:
    """How an argument lies, if it is split over this mesh or is a Ref."""
    if is_concrete_ref(leaf):
        return layout_of(leaf, MeshShape.of(mesh))
    leaf = value_of(leaf)
    sharding = getattr(leaf.aval if isinstance(leaf, jax.core.Tracer) else leaf, "sharding", None)
    shape = MeshShape.of(mesh)
    if not isinstance(sharding, NamedSharding) or dict(sharding.mesh.shape) != dict(shape):
        return None
    layout = read_pin(sharding.spec, leaf.shape, shape, "an argument's own sharding").layout
    return layout if layout.split_axes else None
