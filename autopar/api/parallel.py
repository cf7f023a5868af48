"""`parallelize`: checks its options, and wraps a function so that it runs on a mesh."""

from __future__ import annotations

import functools
import math
from collections.abc import Callable, Iterable, Mapping
from typing import Any, Literal

from jax.sharding import AbstractMesh, Mesh

from autopar.api.arguments import Parameters
from autopar.api.function import Parallelized
from autopar.api.loops import Counts, check_counts
from autopar.api.request import Request
from autopar.cost.hardware import Hardware, resolve_hardware
from autopar.errors import AutoparError
from autopar.explain.fit import TIGHTEST
from autopar.layouts.mesh import AnyMesh
from autopar.plan import saving
from autopar.plan.plan import Plan, Settings
from autopar.planner.plan import STRATEGIES
from autopar.rules import RULES
from autopar.sizes import parse_bytes
from autopar.spmd.rule import Rule, RuleTable
from autopar.transforms.pipeline import Pipeline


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
    compiler_options: Mapping[str, Any] | None = None,
    recompute: bool = True,
    pipeline: Pipeline | Literal[False] | None = None,
    flash: bool = True,
    offload: bool = True,
    while_iterations: Counts = None,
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
        compiler_options: for XLA, as jit's.
        recompute: whether values may be computed again, and a step that does not fit run in
            chunks. A jax.checkpoint of your own holds either way.
        pipeline: a Pipeline runs the repeated layers as stages over a mesh axis. None lets "auto"
            take one if it is quicker, and False never does.
        flash: whether attention that is written out in matmuls and a softmax may run as a flash
            kernel, where that is quicker or is needed to fit.
        offload: whether residuals, and donated state, may be kept in the host's memory. What your
            own code puts there stays there either way.
        while_iterations: how often a while_loop typically runs, for the forecasts and the choice of
            layouts: one count, or a dict by "file.py:line" or name scope.
    """
    options = {name: value for name, value in locals().items() if name != "fn"}
    if fn is None:
        return functools.partial(parallelize, **options)
    if not callable(fn) or isinstance(fn, Mesh | AbstractMesh):
        raise AutoparError(
            f"parallelize needs a function first, not {fn!r}. "
            "As a decorator, write @ap.parallelize(mesh=mesh)."
        )
    if not isinstance(mesh, Mesh | AbstractMesh) or mesh.empty:
        raise AutoparError(
            f"parallelize needs a jax Mesh or AbstractMesh, not {mesh!r}. "
            "Make one with jax.make_mesh((2, 4), ('data', 'model'), (AxisType.Auto,) * 2)."
        )
    if strategy not in STRATEGIES:
        raise AutoparError(f"strategy must be 'auto' or 'propagate', not {strategy!r}.")
    for name in ("recompute", "flash", "offload"):
        if not isinstance(options[name], bool):
            raise AutoparError(f"{name} must be True or False, not {options[name]!r}.")
    _check_pipeline(pipeline, mesh)
    check_counts(while_iterations)
    for name in ("kwarg_specs", "op_specs"):
        named = {} if options[name] is None else options[name]
        if not isinstance(named, Mapping) or not all(isinstance(key, str) for key in named):
            raise AutoparError(f"{name} must be a dict from names to specs, not {options[name]!r}.")
    saved = plan._saved if isinstance(plan, Plan) else plan
    if saved is not None:
        if not isinstance(saved, saving.SavedPlan):
            raise AutoparError(
                f"plan must come from ap.load_plan(path) or step.plan(...), not {plan!r}."
            )
        strategy = saving.saved_setting(saved, "strategy")
        op_specs = op_specs or saving.decode_specs(saving.saved_setting(saved, "op_specs"))
        hardware = hardware or saving.saved_hardware(saved)
    machine = resolve_hardware(hardware, mesh)
    limit, for_xla = _read_limit(memory_limit, machine), _read_compiler_options(compiler_options)
    allowed = recompute, pipeline, flash, offload
    settings = Settings(
        strategy, limit, machine, op_specs or {}, for_xla, *allowed, while_iterations
    )
    parameters = Parameters(fn)
    static = parameters.select("static", static_argnums, static_argnames)
    donate = parameters.select("donate", donate_argnums, donate_argnames)
    if set(static.numbers) & set(donate.numbers) or set(static.names) & set(donate.names):
        raise AutoparError("An argument cannot be both static and donated.")
    table = rules if isinstance(rules, RuleTable) else RuleTable(rules)
    request = Request(
        fn, parameters, mesh, in_specs, kwarg_specs or {}, out_specs, settings, table, saved, donate
    )
    return Parallelized(request, static, options)


def _check_pipeline(pipeline: object, mesh: AnyMesh) -> None:
    if pipeline is None or pipeline is False:
        return
    if not isinstance(pipeline, Pipeline):
        raise AutoparError(
            f"pipeline must be None, False or an ap.Pipeline(axis), not {pipeline!r}."
        )
    if pipeline.axis not in mesh.axis_names:
        raise AutoparError(
            f"The pipeline names the unknown mesh axis {pipeline.axis!r}. "
            f"Use one of the mesh's axes: {', '.join(map(str, mesh.axis_names))}."
        )


def _read_compiler_options(given: Any) -> dict[str, Any]:
    """XLA checks the names when it compiles, since they differ by platform."""
    if given is None:
        return {}
    if not isinstance(given, Mapping) or not all(
        isinstance(name, str) and isinstance(value, str | int | float)
        for name, value in given.items()
    ):
        raise AutoparError(
            "compiler_options must be a dict from names to strings, numbers or booleans, "
            f"not {given!r}."
        )
    return dict(given)


def _read_limit(limit: float | str | None, hardware: Hardware) -> float:
    if limit is None:
        return hardware.memory_bytes
    if isinstance(limit, str) and limit.strip().lower() == "min":
        return TIGHTEST
    try:
        return math.inf if limit == math.inf else parse_bytes(limit)
    except AutoparError as error:
        raise AutoparError(f"memory_limit: {error} 'min' asks for the tightest plan.") from None
