"""`parallelize`: plans and compiles once for each signature, then runs exactly that plan."""

from __future__ import annotations

import functools
from collections import deque
from collections.abc import Callable, Iterable, Mapping, Sequence
from typing import Any, NamedTuple

import jax
import numpy as np
from jax import lax
from jax.sharding import Mesh, NamedSharding

from autopar.calling.arguments import (
    Args,
    Call,
    Kwargs,
    Parameters,
    Selection,
    Static,
    split_static,
)
from autopar.calling.hosts import check_hosts_agree, spans_all_hosts
from autopar.calling.request import Request
from autopar.errors import AutoparError
from autopar.layouts.layout import Layout
from autopar.layouts.mesh import AnyMesh, MeshShape
from autopar.layouts.specs import read_pin
from autopar.lowering.dist2dense import dist2dense
from autopar.plan import Plan, Settings
from autopar.planning import saving
from autopar.planning.hardware import Hardware, resolve_hardware
from autopar.planning.strategies import STRATEGIES, TIGHTEST
from autopar.program.trace import Traced
from autopar.rules import RULES
from autopar.sizes import parse_bytes
from autopar.spmd.rule import Rule, RuleTable

_RECENT_CALLS = 16


def parallelize(
    fn: Callable[..., Any] | None = None,
    mesh: AnyMesh | None = None,
    in_specs: Any = None,
    kwarg_specs: Mapping[str, Any] | None = None,
    out_specs: Any = None,
    op_specs: Mapping[str, Any] | None = None,
    strategy: str = "auto",
    memory_limit: float | str | None = None,
    hardware: Hardware | str | None = None,
    rules: Mapping[str, Rule] = RULES,
    plan: Plan | saving.SavedPlan | None = None,
    static_argnums: int | Iterable[int] = (),
    static_argnames: str | Iterable[str] = (),
    donate_argnums: int | Iterable[int] = (),
    donate_argnames: str | Iterable[str] = (),
) -> Any:
    """Runs a function written for one device on a mesh. Also a decorator, given `mesh=`.

    Args:
        mesh: any jax Mesh. An AbstractMesh plans and lowers, but does not run.
        in_specs: a prefix of the positional arguments, as jit's `in_shardings`, of PartitionSpecs,
            NamedShardings and `by_path`s. None is autopar's choice.
        kwarg_specs: the same for keyword arguments, by name.
        out_specs: the same for the result.
        op_specs: from patterns over `scope/op name` to the spec of the op's first result.
        strategy: "auto" searches for the shortest step; "propagate" carries the pins through the
            program and sends the fewest bytes.
        memory_limit: for each device: bytes, text such as "80GiB", or "min". By default the
            hardware's.
        hardware: a name such as "h100", a file from `autopar calibrate`, or a Hardware. By default
            it is detected.
        rules: from op name to Rule.
        plan: from `load_plan`, to skip planning.
    """
    options = {name: value for name, value in locals().items() if name != "fn"}
    if fn is None:
        return functools.partial(parallelize, **options)
    if not callable(fn):
        raise AutoparError(
            f"parallelize needs a function first, not {fn!r}. As a decorator, write @ap.parallelize(mesh=mesh)."
        )
    if not isinstance(mesh, Mesh | jax.sharding.AbstractMesh) or mesh.empty:
        raise AutoparError(
            f"parallelize needs a jax Mesh or AbstractMesh, not {mesh!r}. "
            "Make one with jax.make_mesh((2, 4), ('data', 'model'))."
        )
    if strategy not in STRATEGIES:
        raise AutoparError(f"strategy must be 'auto' or 'propagate', not {strategy!r}.")
    for name in ("kwarg_specs", "op_specs"):
        if not isinstance(options[name] or {}, Mapping):
            raise AutoparError(f"{name} must be a dict from names to specs, not {options[name]!r}.")
    saved = plan._saved if isinstance(plan, Plan) else plan
    if saved is not None:
        if not isinstance(saved, saving.SavedPlan):
            raise AutoparError(
                f"plan must come from ap.load_plan(path) or step.plan(...), not {plan!r}."
            )
        strategy = saving.saved_setting(saved, "strategy")
        op_specs = op_specs or saving.decode_specs(saving.saved_setting(saved, "op_specs"))
        hardware = hardware or Hardware.from_json(saving.saved_setting(saved, "hardware"))
    machine = resolve_hardware(hardware, mesh)
    settings = Settings(strategy, _read_limit(memory_limit, machine), machine, op_specs or {})
    parameters = Parameters(fn)
    static = parameters.select("static", static_argnums, static_argnames)
    donate = parameters.select("donate", donate_argnums, donate_argnames)
    if set(static.numbers) & set(donate.numbers) or set(static.names) & set(donate.names):
        raise AutoparError("An argument cannot be both static and donated.")
    table = rules if isinstance(rules, RuleTable) else RuleTable(rules)
    request = Request(
        fn, parameters, mesh, in_specs, kwarg_specs or {}, out_specs, settings, table, saved, donate
    )
    return Parallelized(request, static)


def _read_limit(limit: float | str | None, hardware: Hardware) -> float:
    if limit is None:
        return hardware.memory_bytes
    if isinstance(limit, str) and limit.strip().lower() == "min":
        return TIGHTEST
    try:
        return limit if limit == float("inf") else parse_bytes(limit)  # type: ignore[return-value]
    except AutoparError as error:
        raise AutoparError(f"memory_limit: {error} 'min' asks for the tightest plan.") from None


class _Executable:
    """One plan, and the jitted function that runs it."""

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

    def _jit(self, request: Request, static: Selection, traced: Traced) -> Any:
        run = dist2dense(self.plan._schedule, request.mesh)
        types, tree = jax.tree.flatten(traced.results)

        def parallelized(*args: Any, **kwargs: Any) -> Any:
            leaves = jax.tree.leaves(split_static(args, kwargs, static)[:2])
            return tree.unflatten(map(_with_weakness, run(*leaves, *traced.captured), types))

        parallelized.__name__ = getattr(request.fn, "__name__", parallelized.__name__)
        count = len(self.call.positions) + len(self.call.static.args)
        options = {"in_shardings": self.plan.in_shardings} if self.places_arguments else {}
        return jax.jit(
            parallelized,
            out_shardings=self.plan.out_shardings,
            static_argnums=[position for position, _, _ in self.call.static.args],
            static_argnames=static.names,
            donate_argnums=[i for i in range(count) if request.donate.has_position(i, count)],
            donate_argnames=request.donate.names,
            keep_unused=True,
            **options,  # type: ignore[arg-type]
        )

    def misplaced(self, leaves: Sequence[Any]) -> list[int]:
        """The arguments that jit would not move to their layouts by itself."""

        def lies_right(leaf: Any, sharding: NamedSharding) -> bool:
            if isinstance(leaf, jax.core.Tracer):
                return True
            if not isinstance(leaf, jax.Array):
                return self.places_arguments and sharding.is_fully_addressable
            alike = getattr(leaf.sharding, "mesh", None) == sharding.mesh
            return alike and leaf.sharding.is_equivalent_to(sharding, leaf.ndim)

        pairs = enumerate(zip(leaves, self.shardings, strict=True))
        return [index for index, pair in pairs if not lies_right(*pair)]


def _with_weakness(x: jax.Array, wanted: jax.ShapeDtypeStruct) -> Any:
    """Some collectives drop a weak type. A state that came back without it would plan again."""
    if x.weak_type == wanted.weak_type:
        return x
    return lax.convert_element_type_p.bind(
        x, new_dtype=x.dtype, weak_type=wanted.weak_type, sharding=None
    )


class _Recent(NamedTuple):
    key: tuple[Any, ...]
    executable: _Executable
    misplaced: list[int]


class Parallelized:
    """A function on a mesh."""

    def __init__(self, request: Request, static: Selection) -> None:
        functools.update_wrapper(self, request.fn, updated=())
        self._request, self._static = request, static
        self._executables: dict[Any, list[_Executable]] = {}
        self._recent: deque[_Recent] = deque(maxlen=_RECENT_CALLS)
        self._agreed: set[_Executable] = set()

    def __call__(self, *args: Any, **kwargs: Any) -> Any:
        dynamic, static = self._split(args, kwargs)
        leaves, tree = jax.tree.flatten(dynamic)
        # Arrays that come back from a step keep these very objects, so comparing is quick.
        key = (tree, static, _context(), [_arrival(leaf) for leaf in leaves])
        for recent in self._recent:
            if recent.key == key:
                break
        else:
            recent = self._prepare_call(key, dynamic, static, leaves)
        if recent.misplaced:
            shardings = [recent.executable.shardings[index] for index in recent.misplaced]
            moved = jax.device_put([leaves[index] for index in recent.misplaced], shardings)
            for index, leaf in zip(recent.misplaced, moved, strict=True):
                leaves[index] = leaf
            args, kwargs = static.merge(*tree.unflatten(leaves))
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
        traced = self.trace(*args, **kwargs)
        if isinstance(self._request.mesh, Mesh):
            return traced.lower()
        return traced.lower(lowering_platforms=(self._request.settings.hardware.platform,))

    def __get__(self, instance: Any, owner: Any = None) -> Any:
        return self if instance is None else functools.partial(self, instance)

    def _split(self, args: Args, kwargs: Kwargs) -> tuple[tuple[Args, Kwargs], Static]:
        if not any(self._static):
            return (args, kwargs), _NO_STATIC
        args, kwargs, static = split_static(args, kwargs, self._static)
        return (args, kwargs), static

    def _prepare_call(
        self, key: tuple[Any, ...], dynamic: tuple[Args, Kwargs], static: Static, leaves: list[Any]
    ) -> _Recent:
        mesh, executable = self._request.mesh, self._executable(dynamic, static)
        if any(isinstance(leaf, jax.ShapeDtypeStruct) for leaf in leaves):
            raise AutoparError(
                "A ShapeDtypeStruct cannot be run. Use step.plan(...) or step.lower(...)."
            )
        if not isinstance(mesh, Mesh):
            if not any(isinstance(leaf, jax.core.Tracer) for leaf in leaves):
                raise AutoparError(
                    "An AbstractMesh has no devices to run on. Use step.plan(...) or "
                    "step.lower(...), or parallelize over jax.make_mesh(...)."
                )
            return _Recent(key, executable, [])
        if executable not in self._agreed and spans_all_hosts(mesh):
            check_hosts_agree(saving.decisions_digest(executable.plan._saved))
            self._agreed.add(executable)
        recent = _Recent(key, executable, executable.misplaced(leaves))
        if executable.reusable:
            self._recent.appendleft(recent)
        return recent

    def _executable(self, dynamic: tuple[Args, Kwargs], static: Static) -> _Executable:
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
        executable = _Executable(request, self._static, call, arrived)
        if executable.reusable:
            known.append(executable)
        return executable


_NO_STATIC = Static()


def _context() -> tuple[Any, ...]:
    """The settings of JAX that change what a function traces to."""
    config = jax.config
    return (
        config.jax_enable_x64,
        config.jax_default_matmul_precision,
        config.jax_threefry_partitionable,
    )


def _arrival(leaf: Any) -> tuple[Any, ...]:
    try:
        return leaf.aval, leaf.sharding
    except AttributeError:
        if isinstance(leaf, np.ndarray | np.generic):
            return leaf.shape, leaf.dtype, None
        return (type(leaf), getattr(leaf, "aval", None), None, None)


def _split_layout(leaf: Any, mesh: AnyMesh) -> Layout | None:
    """How an argument lies, if it is split over this mesh."""
    sharding = (
        leaf.aval.sharding if isinstance(leaf, jax.core.Tracer) else getattr(leaf, "sharding", None)
    )
    shape = MeshShape.of(mesh)
    if not isinstance(sharding, NamedSharding) or dict(sharding.mesh.shape) != dict(shape):
        return None
    layout = read_pin(sharding.spec, leaf.shape, shape, "an argument's own sharding").layout
    return layout if layout.split_axes else None
