"""Everything that `parallelize` was told, and the way from there to a Plan."""

from __future__ import annotations

import contextlib
import sys
import traceback
import warnings
from collections import Counter
from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass
from itertools import takewhile
from pathlib import Path
from typing import Any, Literal, NamedTuple

import jax
import numpy as np
from jax.sharding import NamedSharding, PartitionSpec

from autopar.api.arguments import Call, Parameters, Selection, match_donated
from autopar.api.contexts import is_staging
from autopar.api.dumps import print_after, print_passes_of
from autopar.api.loops import count_loops
from autopar.api.pins import (
    argument_specs,
    pin_ops,
    pin_result_memory,
    read_pins,
    shardings_of,
    spread,
)
from autopar.api.refs import is_concrete_ref, layout_of
from autopar.api.updates import replaced_arguments
from autopar.cost.machine import Machine
from autopar.cost.objectives import Time
from autopar.cost.priced import Priced
from autopar.errors import AutoparError, AutoparWarning
from autopar.explain.fit import TIGHTEST, check_fits
from autopar.garbage import collection_paused
from autopar.ir import memory
from autopar.ir.helpers import name_callers
from autopar.ir.source import short
from autopar.ir.trace import Traced, trace
from autopar.ir.verifier import verify as verify_program
from autopar.layouts.layout import Layout
from autopar.layouts.mesh import AnyMesh, MeshShape
from autopar.layouts.specs import Pin
from autopar.passes.padding import with_even_pins
from autopar.passes.simplify import simplify
from autopar.plan import cache, saving
from autopar.plan.fingerprint import fingerprint
from autopar.plan.plan import Plan, Settings
from autopar.plan.restoring import OutOfDate, check_same_call, restore, with_saved_boundary
from autopar.planner.overlap import overlapped
from autopar.planner.plan import find_plan
from autopar.progress import Progress, planning_progress
from autopar.rules import RULES
from autopar.schedule.passes import build_schedule
from autopar.schedule.verifier import verify as verify_schedule
from autopar.sizes import format_bytes
from autopar.spmd.graph import Boundary, Graph
from autopar.spmd.rule import RuleTable
from autopar.transforms.attention import FlashAttention
from autopar.transforms.base import Transform
from autopar.transforms.offload import Offload, OffloadState
from autopar.transforms.pipeline import Pipeline
from autopar.transforms.pipeline.schedule import pipeline_of

_HERE = Path(__file__).parent


class Prepared(NamedTuple):
    """A call as a graph with its pins, and the user's spec or None for each argument and result."""

    graph: Graph
    traced: Traced
    in_specs: list[Any]
    out_specs: list[Any]
    fingerprint: str  # of the program as it was traced


@dataclass(frozen=True)
class Request:
    fn: Callable[..., Any]
    parameters: Parameters
    mesh: AnyMesh
    in_specs: Any
    kwarg_specs: Mapping[str, Any]
    out_specs: Any
    settings: Settings
    rules: RuleTable
    saved: saving.SavedPlan | None
    donate: Selection
    overrun: float = 0.0  # bytes that the compiler was seen to need beyond the search's limit

    @property
    def _aim(self) -> float:
        return max(self.settings.memory_limit - self.overrun, TIGHTEST)

    def specs_of(self, call: Call) -> list[Any]:
        return argument_specs(call, self.in_specs, self.kwarg_specs, self.parameters)

    def prepare(self, call: Call, arrived: Mapping[int, Layout]) -> Prepared:
        """`arrived` has the layouts of the unpinned arguments that pin themselves."""
        shape, specs, settings = MeshShape.of(self.mesh), self.specs_of(call), self.settings
        pins = read_pins(specs, call.types, [f"the spec for {name}" for name in call.names], shape)
        pins |= {
            i: Pin(a.dims, f"the sharding that {call.names[i]} has") for i, a in arrived.items()
        }
        traced = self._trace(call, pins)
        program = traced.program
        name_callers(program)
        for value, name, path in zip(program.inputs, call.names, call.paths, strict=False):
            value.name, value.path = name, path
        results = jax.tree.leaves_with_path(traced.results)
        out_specs = spread(self.out_specs, traced.results, "out_specs", "result")
        names = [f"the spec for result{jax.tree_util.keystr(path)}" for path, _ in results]
        for index, x in enumerate(traced.captured, len(call.types)):
            if is_concrete_ref(x):
                pins[index] = Pin(layout_of(x, shape).dims, "the sharding of a closed-over Ref")
        for index in (leaf for tree in call.donated(self.donate) for leaf in tree.leaves):
            if call.types[index].is_ref:
                raise AutoparError(
                    f"{call.names[index]} is a Ref, which is updated in place. Do not donate it."
                )
        donated = match_donated(call.donated(self.donate), call.types, traced.results)
        # A sharding names a memory, and under an outer jit the state's memory is that jit's.
        movable = (
            x
            for y, x in donated.items()
            if {memory.asks_for_host(specs[x]), memory.asks_for_host(out_specs[y])} == {None}
        )
        boundary = Boundary(
            pins,
            read_pins(out_specs, [result for _, result in results], names, shape),
            {**donated, **traced.written},
            replaced_arguments(traced.results),
            {at: x for at, x in enumerate(traced.captured, len(call.types)) if _is_readable(x)},
            frozenset(() if is_staging() else movable),
        )
        pin_result_memory(program, out_specs, {**boundary.updated, **boundary.donated})
        as_traced = fingerprint(program)
        if self.saved:
            check_same_call(self.saved, program, shape, as_traced)
        pin_ops(program, settings.op_specs, shape)
        count_loops(program, settings.while_iterations)
        closed_over = zip(program.inputs[len(call.types) :], traced.captured, strict=True)
        on_host = {v: np.asarray(x) for v, x in closed_over if _is_host_index(x)}
        print_after("trace", program)
        simplify(program, self.rules, shape, on_host, print_after)
        graph = with_even_pins(Graph(program, boundary, self.rules, shape))
        return Prepared(graph, traced, specs, out_specs, as_traced)

    def plan(
        self, call: Call, arrived: Mapping[int, Layout], earlier: Plan | None
    ) -> tuple[Plan, Traced]:
        """`earlier` is a plan for the same call in another trace context, which may do again."""
        settings = self.settings
        machine = Machine(settings.hardware, self.mesh, settings.compiler_options)
        with planning_progress() as progress, collection_paused():
            prepared = self.prepare(call, arrived)
            chosen, transforms = self._decide(prepared, machine, earlier, progress)
            print_passes_of(chosen.schedule, chosen.machine)
            chosen = overlapped(chosen, self._aim, settings.strategy == "auto", print_after)
            schedule, usage = chosen.schedule, chosen.usage
            verify_program(schedule.graph.program, "planning")
            verify_schedule(schedule)
        _, traced, specs, out_specs, as_traced = prepared
        if self.saved and self.saved.peak_bytes <= settings.memory_limit < usage.peak:
            _warn(
                f"The saved plan is now forecast to hold {format_bytes(usage.peak)}, which is over "
                f"the limit of {format_bytes(settings.memory_limit)}. Plan again if it fails."
            )
        else:
            usable = settings.hardware.memory_bytes
            check_fits(schedule, usage, settings.memory_limit, usable, settings.recompute)
        args, kwargs = call.tree.unflatten(
            shardings_of(specs, schedule, schedule.root.inputs, self.mesh)
        )
        out_tree = jax.tree.structure(traced.results)
        outs = jax.tree.unflatten(
            out_tree, shardings_of(out_specs, schedule, schedule.root.outputs, self.mesh)
        )
        paths = call.result_paths(traced.results)
        paths += [f"updated/{traced.program.inputs[i].path}" for i in traced.written.values()]
        plan = Plan(
            *(self.mesh, settings, chosen, transforms, args, kwargs, outs, as_traced, paths),
            _name=getattr(self.fn, "__name__", ""),
            _asked=prepared.graph,
        )
        _warn_of_fallbacks(plan)
        _warn_of_waste(schedule.graph)
        return plan, traced

    def _decide(
        self, prepared: Prepared, machine: Machine, earlier: Plan | None, progress: Progress
    ) -> tuple[Priced, tuple[Transform, ...]]:
        """From the saved plan, the earlier one, the cache or a search: the first that has it."""
        graph, settings, traced = prepared.graph, self.settings, prepared.fingerprint

        def restored(saved: saving.SavedPlan) -> tuple[Priced, tuple[Transform, ...]]:
            transforms, new, placements = restore(saved, graph)
            schedule = build_schedule(new, placements, machine.target)
            return Priced(schedule, Time(machine.on(new.mesh))), transforms

        if self.saved:
            try:
                found = restored(self.saved)
                _check_pipeline(settings.pipeline, found[0].graph)
                _check_allowed(settings, found[1])
                return found
            except OutOfDate:
                if self.rules is not RULES and self.saved._version == saving.VERSION:
                    raise  # the change is not ours
                graph = with_saved_boundary(self.saved, graph)
                _warn(
                    "The saved plan does not match the program as autopar now rewrites it. Its "
                    "arguments and results keep their layouts, and the rest is searched again. "
                    "Save the new plan to skip that."
                )
        elif earlier and earlier._traced == traced:
            with contextlib.suppress(AutoparError):  # its pins have changed
                return restored(earlier._saved)
        goal = settings.goal(self._aim)
        if (entry := cache.Entry.of(graph, machine, goal)) and (kept := entry.read()):
            with contextlib.suppress(AutoparError):
                found = restored(kept)
                # Which kernels are installed, or what a rule's code does, is not in the key.
                if (found[0].seconds, found[0].usage.peak) == (kept.step_seconds, kept.peak_bytes):
                    return found
        chosen = find_plan(graph, machine, goal, progress)
        if entry:
            entry.write(settings.record(chosen, chosen.config.transforms, traced))
        return chosen, chosen.config.transforms

    def _trace(self, call: Call, pins: Mapping[int, Pin]) -> Traced:
        def flat(*leaves: Any) -> Any:
            return call.apply(self.fn, leaves, self.donate)

        def typed(index: int, plain: jax.ShapeDtypeStruct) -> Any:
            spec = pins[index].layout.spec if index in pins else PartitionSpec()
            mesh, kind = self.mesh.abstract_mesh, call.memory_kind(index)
            return plain.update(sharding=NamedSharding(mesh, spec, memory_kind=kind))

        return trace(flat, [typed(*pair) for pair in enumerate(call.types)], self.mesh)


def _check_allowed(settings: Settings, saved: Sequence[Transform]) -> None:
    for each in saved:
        offloads = isinstance(each, Offload) or (isinstance(each, OffloadState) and each.arguments)
        if isinstance(each, FlashAttention) and not settings.flash:
            does, option = "runs attention as a flash kernel", "flash"
        elif offloads and not settings.offload:
            does, option = "offloads to the host", "offload"
        else:
            continue
        raise AutoparError(f"The saved plan {does}. Drop {option}=False, or plan again.")


def _check_pipeline(wanted: Pipeline | Literal[False] | None, saved: Graph) -> None:
    table = pipeline_of(saved.program)
    if wanted and saved.mesh.whole[wanted.axis] > 1:
        agrees = table and all(
            x in (None, getattr(table, name)) for name, x in vars(wanted).items()
        )
    else:
        agrees = wanted is None or not table
    if not agrees:
        own = table and Pipeline(table.axis, table.microbatches, table.repeats, table.schedule)
        has = own or "no pipeline"
        raise AutoparError(f"The saved plan has {has}. Drop pipeline={wanted}, or plan again.")


def _warn_of_fallbacks(plan: Plan) -> None:
    for fallback, count in Counter(map(str, plan.fallbacks)).items():
        _warn(
            f"{fallback} has no rule{f' ({count} times)' if count > 1 else ''}, so its operands "
            "are gathered and every device runs all of it. Give it one with ap.custom_op."
        )


def _warn_of_waste(graph: Graph) -> None:
    ops = (node.op for node in graph.nodes if node.role == "op" and graph.mesh.axes)
    asked = ((op, ask(op)) for op in ops if (ask := graph.rules.meaning_of(op).warning))
    for text in dict.fromkeys(
        f"{op.name} at {short(op.origin.source)} {why}" for op, why in asked if why
    ):
        _warn(text)


def _warn(message: str) -> None:
    """From the line that called into this folder."""
    files = (Path(frame.f_code.co_filename) for frame, _ in traceback.walk_stack(sys._getframe()))
    level = 1 + len(list(takewhile(lambda file: file.parent == _HERE, files)))
    warnings.warn(message, AutoparWarning, stacklevel=level)


def _is_readable(x: Any) -> bool:
    """Whether a closed-over array's contents are fixed, and at hand."""
    is_fixed = not (is_concrete_ref(x) or isinstance(x, jax.core.Tracer))
    is_near = not isinstance(x, jax.Array) or (is_fixed and x.is_fully_addressable)
    return is_fixed and is_near and not jax.numpy.issubdtype(x.dtype, jax.dtypes.extended)


def _is_host_index(x: Any) -> bool:
    """Closed-over integers are often an arange, which rules can put to use."""
    return _is_readable(x) and x.dtype.kind in "biu" and bool(x.size <= 2**20)
