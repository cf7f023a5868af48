"""A Plan: how one call of a function runs on a mesh, and what that should cost."""

from __future__ import annotations

import functools
import os
from collections import Counter
from collections.abc import Mapping
from dataclasses import dataclass
from html import escape
from typing import Any, NamedTuple

from autopar.layouts.mesh import AnyMesh
from autopar.planning import findings, saving
from autopar.planning.findings import Collective, Fallback, Loss
from autopar.planning.forecast import Totals, totals
from autopar.planning.hardware import Hardware, Machine
from autopar.planning.memory import Usage
from autopar.planning.schedule import Run, Schedule


class Settings(NamedTuple):
    strategy: str
    memory_limit: float
    hardware: Hardware
    op_specs: Mapping[str, Any]


@dataclass(frozen=True, eq=False, repr=False)
class Plan:
    """Made by `step.plan(...)`. Every figure is a forecast, for one device and one step."""

    mesh: AnyMesh
    _settings: Settings
    _schedule: Schedule
    _usage: Usage
    _machine: Machine
    in_shardings: tuple[Any, ...]
    kwarg_shardings: dict[str, Any]
    out_shardings: Any

    @property
    def hardware(self) -> Hardware:
        return self._settings.hardware

    @property
    def wire_bytes(self) -> int:
        return round(self._totals.wire_bytes)

    @property
    def peak_bytes(self) -> int:
        return self._usage.peak

    @property
    def step_seconds(self) -> float:
        """Compute plus communication, with nothing overlapped."""
        return self._totals.seconds

    @property
    def overlapped_seconds(self) -> float:
        """The step time if communication and compute overlapped entirely."""
        return max(self._totals.compute_seconds, self._totals.communication_seconds)

    @property
    def mfu(self) -> float:
        """The share of the mesh's peak FLOP/s that the function's own arithmetic uses."""
        capacity = self.step_seconds * self.hardware.flops * self._schedule.mesh.devices
        return self._totals.model_flops / capacity if capacity else 0.0

    @property
    def memory_by_kind(self) -> dict[str, int]:
        """What `peak_bytes` is made of."""
        return self._usage.by_kind()

    @property
    def bytes_by_axis(self) -> dict[str, int]:
        """A collective over several axes is listed under `a+b`."""
        sent: Counter[str] = Counter()
        for collective in self.collectives:
            sent["+".join(self._schedule.mesh.ordered(collective.axes))] += collective.bytes
        return dict(sent.most_common())

    @functools.cached_property
    def collectives(self) -> tuple[Collective, ...]:
        return tuple(findings.collectives(self._schedule, self._machine))

    @functools.cached_property
    def losses(self) -> tuple[Loss, ...]:
        return tuple(findings.losses(self._schedule))

    @functools.cached_property
    def fallbacks(self) -> tuple[Fallback, ...]:
        return tuple(findings.fallbacks(self._schedule))

    @property
    def kernels(self) -> dict[str, str]:
        """For each op that has a choice of kernels, the one that this hardware gets."""
        schedule = self._schedule
        runs = (run for run, _ in schedule.walk() if isinstance(run, Run))
        return {
            run.op.path: kernel(
                schedule.graph.site(node, schedule.placements[node.index]), self.hardware.platform
            )
            for run in runs
            if (node := run.node) and (kernel := run.behaviour.kernel)
        }

    def summary(self) -> dict[str, Any]:
        """The forecast figures, ready for `json.dumps`. Sizes are bytes, and times seconds."""
        limit = self._settings.memory_limit
        return {
            "version": 1,
            "mesh": dict(self._schedule.mesh),
            "strategy": self._settings.strategy,
            "hardware": self.hardware.name,
            "step_seconds": self.step_seconds,
            "overlapped_seconds": self.overlapped_seconds,
            "compute_seconds": self._totals.compute_seconds,
            "communication_seconds": self._totals.communication_seconds,
            "mfu": self.mfu,
            "peak_bytes": self.peak_bytes,
            "memory_limit": int(limit) if 0 < limit < float("inf") else None,
            "memory_by_kind": self.memory_by_kind,
            "wire_bytes": self.wire_bytes,
            "bytes_by_axis": self.bytes_by_axis,
            "kernels": self.kernels,
            "losses": len(self.losses),
            "fallbacks": len(self.fallbacks),
        }

    def explain(self) -> str:
        """The plan on one screen."""
        return "\n".join(f"{name}: {value}" for name, value in self.summary().items())

    def html(self) -> str:
        """The report as one self-contained page."""
        return f"<!doctype html><meta charset=utf-8><pre>{escape(self.explain())}</pre>"

    def save(self, path: str | os.PathLike[str]) -> None:
        """Writes versioned JSON, for `ap.load_plan`."""
        self._saved.save(path)

    @functools.cached_property
    def _totals(self) -> Totals:
        return totals(self._schedule, self._machine)

    @functools.cached_property
    def _saved(self) -> saving.SavedPlan:
        figures = ("wire_bytes", "peak_bytes", "step_seconds")
        about = {
            "strategy": self._settings.strategy,
            "hardware": self.hardware.to_json(),
            "op_specs": saving.encode_specs(self._settings.op_specs),
            "forecast": {name: getattr(self, name) for name in figures},
        }
        return saving.record(self._schedule, about)
