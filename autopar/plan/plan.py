"""A Plan: how one call of a function runs on a mesh, and what that should cost."""

from __future__ import annotations

import functools
import math
import os
from collections import Counter
from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from typing import Any, Literal, NamedTuple

from autopar.cost.flags import default_flags
from autopar.cost.forecast import Totals, wire_bytes
from autopar.cost.hardware import Hardware
from autopar.cost.machine import Machine
from autopar.cost.memory import Usage
from autopar.cost.priced import Priced
from autopar.errors import AutoparError
from autopar.explain import findings
from autopar.explain.alternatives import Problem, alternatives
from autopar.explain.attention import SlowAttention, slow_attention, swaps
from autopar.explain.findings import Collective, Fallback, Loss
from autopar.explain.pieces import pieces
from autopar.explain.recomputation import Recomputed, recomputed
from autopar.explain.strategy import Strategy
from autopar.explain.timing import Timing
from autopar.explain.waste import Finding, Waste
from autopar.layouts.mesh import AnyMesh
from autopar.plan import saving
from autopar.plan.fingerprint import digest, plain_params
from autopar.planner.memory import Budget
from autopar.planner.plan import Goal
from autopar.report import detail, outline, page, screen
from autopar.report.digest import PlanView
from autopar.report.verdict import provisos
from autopar.schedule.ir import Run, Schedule
from autopar.sizes import format_bytes, format_seconds
from autopar.spmd.graph import Graph
from autopar.transforms.base import Transform
from autopar.transforms.pipeline import Pipeline


class Settings(NamedTuple):
    strategy: str
    memory_limit: float
    hardware: Hardware
    op_specs: Mapping[str, Any]
    compiler_options: Mapping[str, Any]
    recompute: bool
    pipeline: Pipeline | Literal[False] | None
    flash: bool
    offload: bool
    while_iterations: int | Mapping[str, int] | None

    def goal(self, limit: float) -> Goal:
        budget = Budget(limit, self.recompute, self.offload)
        return Goal(self.strategy, budget, self.pipeline, self.flash)

    def record(
        self, plan: Priced, transforms: Sequence[Transform], traced: str
    ) -> saving.SavedPlan:
        figures = round(wire_bytes(plan.schedule)), plan.usage.peak, plan.seconds
        about = {
            "strategy": self.strategy,
            "hardware": self.hardware.to_json(),
            "op_specs": saving.encode_specs(self.op_specs),
            "traced": traced,
            "forecast": dict(
                zip(("wire_bytes", "peak_bytes", "step_seconds"), figures, strict=True)
            ),
        }
        return saving.record(plan.schedule, transforms, about)


@dataclass(frozen=True, eq=False, repr=False)
class Plan:
    """Made by `step.plan(...)`. Every figure is a forecast, for one device and one step."""

    mesh: AnyMesh
    _settings: Settings
    _priced: Priced
    _transforms: tuple[Transform, ...]
    in_shardings: tuple[Any, ...]
    kwarg_shardings: dict[str, Any]
    out_shardings: Any
    _traced: str  # the fingerprint of the program before any pass
    _result_paths: list[str]
    _name: str  # of the function
    _asked: Graph  # before the search rewrote it

    @property
    def _schedule(self) -> Schedule:
        return self._priced.schedule

    @property
    def _usage(self) -> Usage:
        return self._priced.usage

    @property
    def _totals(self) -> Totals:
        return self._priced.totals

    @property
    def _machine(self) -> Machine:
        return self._priced.machine

    @property
    def hardware(self) -> Hardware:
        return self._settings.hardware

    @functools.cached_property
    def compiler_options(self) -> Mapping[str, Any]:
        """What XLA is given: the chip's flags for overlap, and over them the caller's own."""
        return {
            **default_flags(self.hardware, self.mesh, self._settings.memory_limit, self._usage),
            **self._settings.compiler_options,
        }

    @functools.cached_property
    def wire_bytes(self) -> int:
        return round(wire_bytes(self._schedule))

    @property
    def peak_bytes(self) -> int:
        return self._usage.peak

    @property
    def step_seconds(self) -> float:
        """The best forecast of the real step, in which some collectives run beside compute."""
        return self._totals.seconds

    @property
    def overlapped_seconds(self) -> float:
        """The step time if communication, offloading and compute overlapped entirely."""
        totals = self._totals
        return max(totals.compute_seconds, totals.communication_seconds, totals.host_seconds)

    @property
    def mfu(self) -> float:
        """The share of the mesh's peak FLOP/s that the function's own arithmetic uses.

        What is computed again for the backward pass takes time, but does not count.
        """
        capacity = self.step_seconds * self.hardware.flops * self._schedule.mesh.devices
        return self._totals.model_flops / capacity if capacity else 0.0

    @property
    def strategy_name(self) -> str:
        """What each mesh axis does, as in "FSDP over data (32), tensor-parallel over model (8)"."""
        return self._strategy.name

    @functools.cached_property
    def findings(self) -> tuple[Finding, ...]:
        """What wastes time and can be mended, the costliest first. A good plan has none.

        For a plan that wastes much, this searches again without its pins and on other meshes.
        """
        settings, times = self._settings, self._timing
        waste = Waste(self._strategy, times, self._machine, self._totals)
        found = waste.findings(self.peak_bytes, self._slow_attention)
        goal = settings.goal(settings.memory_limit)._replace(pipeline=None)
        problem = Problem(self._asked, goal, self.hardware)
        found += alternatives(problem, times, self._time_by_kind, self.collectives, found)
        return tuple(sorted(found, key=lambda finding: -finding.seconds))

    @property
    def memory_by_kind(self) -> dict[str, int]:
        """What `peak_bytes` is made of."""
        return self._usage.by_kind()

    @property
    def bytes_by_axis(self) -> dict[str, int]:
        """A collective over several axes is listed under `a+b`."""
        sent: Counter[str] = Counter()
        for collective in self.collectives:
            sent["+".join(self._schedule.mesh.whole.ordered(collective.axes))] += collective.bytes
        return dict(sent.most_common())

    @functools.cached_property
    def collectives(self) -> tuple[Collective, ...]:
        return tuple(findings.collectives(self._strategy, self._machine))

    @functools.cached_property
    def losses(self) -> tuple[Loss, ...]:
        return tuple(findings.losses(self._schedule))

    @functools.cached_property
    def fallbacks(self) -> tuple[Fallback, ...]:
        return tuple(findings.fallbacks(self._schedule))

    @functools.cached_property
    def recomputed(self) -> tuple[Recomputed, ...]:
        """What the backward pass computes again, by the planner's choice or a jax.checkpoint's."""
        return tuple(recomputed(self._schedule, self._machine))

    @property
    def kernels(self) -> dict[str, str]:
        """For each op that has a choice of kernels, the one that this hardware gets."""
        schedule, platform, name = self._schedule, self.hardware.platform, self.hardware.name
        runs = (run for run, _ in schedule.walk() if isinstance(run, Run))
        return {
            run.op.path: str(kernel(schedule.site(node), platform, name, self.mesh))
            for run in runs
            if (node := run.node) and (kernel := run.traits.kernel)
        }

    def summary(self) -> dict[str, Any]:
        """The forecast figures, ready for `json.dumps`. Sizes are bytes, and times seconds."""
        limit, cut = self._settings.memory_limit, pieces(self._schedule)
        table, anatomy = self._strategy.table, self._strategy.anatomy
        swapped = swaps(self._asked, self._schedule, self._machine)
        return {
            "version": 1,
            "mesh": dict(self._schedule.mesh.whole),
            "strategy": self._settings.strategy,
            "strategy_name": self.strategy_name,
            "hardware": self.hardware.name,
            "parameters": sum(x.size for x in anatomy.arguments("weights")),
            "tokens": math.prod(anatomy.tokens) if anatomy.tokens else None,
            "step_seconds": self.step_seconds,
            "overlapped_seconds": self.overlapped_seconds,
            "compute_seconds": self._totals.compute_seconds,
            "communication_seconds": self._totals.communication_seconds,
            "host_seconds": self._totals.host_seconds,
            "time_by_kind": self._time_by_kind,
            "mfu": self.mfu,
            "peak_bytes": self.peak_bytes,
            "memory_limit": int(limit) if 0 < limit < float("inf") else None,
            "memory_by_kind": self.memory_by_kind,
            "memory_by_role": anatomy.memory(self._usage),
            "recomputed_seconds": sum(row.seconds for row in self.recomputed),
            "offloaded_bytes": self._usage.offloaded._asdict(),
            "micro_batches": cut.micro_batches,
            "chunks": cut.chunks,
            "pipeline": table
            and {**table._asdict(), "schedule": table.name, "bubble": table.bubble},
            "slow_attention": [row._asdict() for row in self._slow_attention],
            "swapped_attention": [row._asdict() for row in swapped],
            "wire_bytes": self.wire_bytes,
            "bytes_by_axis": self.bytes_by_axis,
            "kernels": self.kernels,
            "while_loops": [row._asdict() for row in findings.while_loops(self._schedule)],
            "compiler_options": dict(self.compiler_options),
            "losses": len(self.losses),
            "fallbacks": len(self.fallbacks),
        }

    def explain(
        self,
        *,
        scope: str | None = None,
        why: str | None = None,
        axis: str | None = None,
        to: str | None = None,
    ) -> str:
        """The plan on one screen, or the answer to one question. Patterns are globs.

        Args:
            scope: every op's layouts under this name scope; "*" is the whole program.
            why: why an argument (`params/layers/0/w`) or an op's result (`attn/dot_general`) has
                its layout.
            axis: every place where this mesh axis is lost.
            to: with `axis`, its path from the arguments to these ops.
        """
        asked = {"scope": scope, "why": why, "axis": axis, "to": to}
        for name, value in asked.items():
            if not isinstance(value, str | None):
                raise AutoparError(f"explain takes text for {name}, not {value!r}.")
        match scope, why, axis, to:
            case None, None, None, None:
                return screen.screen(self._view)
            case str(scope), None, None, None:
                return detail.scope(self._view, scope)
            case None, str(why), None, None:
                return detail.why(self._view, why)
            case None, None, str(axis), None:
                return detail.axis_losses(self._view, axis)
            case None, None, str(axis), str(to):
                return detail.axis_path(self._view, axis, to)
        raise AutoparError("explain answers one question: scope=, why=, axis=, or axis= with to=.")

    def diff(self, other: Plan) -> str:
        """What changes from this plan to the other: the forecasts, layouts and collectives."""
        return outline.diff(self._view, checked(other)._view)

    def html(self) -> str:
        """The report as one page that needs no other file and no network."""
        return page.page(self._view)

    def _repr_html_(self) -> str:
        return page.fragment(self._view)

    def __repr__(self) -> str:
        time = f"{format_seconds(self.step_seconds)} {provisos(self._schedule)}".rstrip()
        return (
            f"<Plan on {self._schedule.mesh.whole}, forecast: {time}, "
            f"{format_bytes(self.peak_bytes)} held, {format_bytes(self.wire_bytes)} sent>"
        )

    def save(self, path: str | os.PathLike[str]) -> None:
        """Writes versioned JSON, for `ap.load_plan`."""
        self._saved.save(path)

    @functools.cached_property
    def _digest(self) -> str:
        """Equal on two hosts if and only if they would run the same per-device program."""
        # A saved plan leaves the constants open.
        constants = [plain_params(op) for op in self._schedule.graph.program.walk()]
        return digest([saving.decisions_of(self._saved), constants])

    @functools.cached_property
    def _slow_attention(self) -> list[SlowAttention]:
        step, may_swap = self.step_seconds, self._settings.flash
        return slow_attention(self._asked, self._schedule, self._machine, step, may_swap)

    @functools.cached_property
    def _view(self) -> PlanView:
        return PlanView(
            mesh=self.mesh,
            schedule=self._schedule,
            machine=self._machine,
            usage=self._usage,
            figures=self.summary(),
            result_names=self._result_paths,
            collectives=self.collectives,
            losses=self.losses,
            fallbacks=self.fallbacks,
            recomputed=self.recomputed,
            name=self._name,
            strategy=self._strategy,
            timing=self._timing,
            findings=lambda: self.findings,
        )

    @functools.cached_property
    def _strategy(self) -> Strategy:
        return Strategy(self._schedule)

    @functools.cached_property
    def _timing(self) -> Timing:
        return Timing(self._schedule, self._machine)

    @functools.cached_property
    def _time_by_kind(self) -> dict[str, float]:
        return self._timing.parts(self._totals.compute_seconds, self.step_seconds)

    @functools.cached_property
    def _saved(self) -> saving.SavedPlan:
        return self._settings.record(self._priced, self._transforms, self._traced)


def checked(plan: object) -> Plan:
    if not isinstance(plan, Plan):
        raise AutoparError(f"Expected a Plan, from step.plan(...), but got {type(plan).__name__}.")
    return plan
