"""A plan's forecasts beside what a pod's own compiler makes of it."""

from __future__ import annotations

from collections import Counter
from collections.abc import Iterable, Sequence
from typing import Any, NamedTuple

import jax

from autopar.api.function import Parallelized, checked_plan
from autopar.compiled.hlo import compiled_collectives
from autopar.plan.plan import Plan
from autopar.report.text import columns
from autopar.sizes import format_bytes


class Comparison(NamedTuple):
    """For one device and one step. A program that the compiler refuses has only a `refusal`."""

    plan: Plan
    peak_bytes: int | None = None
    bytes_by_kind: dict[str, int] | None = None
    refusal: str = ""

    @property
    def fits(self) -> bool:
        return self.peak_bytes is not None and self.peak_bytes <= self.plan.hardware.memory_bytes

    def summary(self) -> dict[str, Any]:
        if self.bytes_by_kind is None:
            return {"fits": False, "reason": self.refusal}
        forecast = _by_kind(self.plan.collectives)
        return {
            "fits": self.fits,
            "peak_bytes": self.peak_bytes,
            "wire_bytes": sum(self.bytes_by_kind.values()),
            "collectives": {
                kind: {
                    "bytes": self.bytes_by_kind.get(kind, 0),
                    "forecast_bytes": forecast.get(kind, 0),
                }
                for kind in forecast | self.bytes_by_kind
            },
        }

    def __str__(self) -> str:
        plan, figures = self.plan, self.summary()
        title = f"Compiled for {plan.mesh.size} x {plan.hardware.name}, and not run"
        if self.peak_bytes is None:
            return f"{title}: the compiler ran out of memory.\n{self.refusal}"
        rows = [
            ("memory", plan.peak_bytes, self.peak_bytes),
            ("sent", plan.wire_bytes, figures["wire_bytes"]),
            *(
                (f"  {k}", c["forecast_bytes"], c["bytes"])
                for k, c in figures["collectives"].items()
            ),
        ]
        cells = [
            (
                format_bytes(ours),
                format_bytes(theirs),
                f"{ours / theirs:.2f}" if theirs else "",
                name,
            )
            for name, ours, theirs in rows
        ]
        usable = format_bytes(plan.hardware.memory_bytes)
        verdict = (
            f"It {'fits' if self.fits else 'does not fit'} in the {usable} that JAX can allocate."
        )
        table = columns([("forecast", "compiled", "ratio", ""), *cells], right=3)
        return "\n".join([title, *table, verdict])


def compare(step: Parallelized, args: Sequence[Any]) -> Comparison:
    plan = checked_plan(step, *args)
    try:
        compiled = step.lower(*args).compile()
    except jax.errors.JaxRuntimeError as error:
        if error.error_code_string != "RESOURCE_EXHAUSTED":
            raise
        return Comparison(plan, refusal=str(error).partition("\n")[0])
    sent = _by_kind(compiled_collectives(compiled.as_text() or ""))
    return Comparison(plan, peak_bytes(compiled, plan.hardware.platform), sent)


def peak_bytes(compiled: jax.stages.Compiled, platform: str) -> int:
    """On one device. XLA's own figure for a GPU has the arguments in the host's memory too."""
    memory: Any = compiled.memory_analysis()
    on_host = memory.host_argument_size_in_bytes if platform in ("cuda", "rocm") else 0
    return int(memory.peak_memory_in_bytes - on_host)


def _by_kind(collectives: Iterable[Any]) -> dict[str, int]:
    sent: Counter[str] = Counter()
    for collective in collectives:
        sent[collective.kind] += round(collective.bytes)
    return dict(sent.most_common())
