"""The sentences with which every report opens."""

from __future__ import annotations

from collections import Counter
from collections.abc import Mapping

from autopar.cost.attained import COMPARED, MEDIAN_ERROR, RATIOS
from autopar.explain import timing
from autopar.explain.findings import fallbacks, while_loops
from autopar.explain.waste import Finding
from autopar.ir.source import short
from autopar.report.digest import PlanView
from autopar.report.names import count_of
from autopar.schedule.ir import Schedule
from autopar.sizes import format_bytes, format_seconds

_BOUNDS = {
    timing.MATMULS: "compute",
    timing.RECOMPUTATION: "compute",
    timing.OTHER_OPS: "memory bandwidth",
    timing.WAITING: "communication",
}
_LOOPS = 2  # that are named
_BASES = {
    "bound": "which is its bound",
    "given": "as given",
    "assumed": "which is assumed: set while_iterations",
}


def title(view: PlanView) -> str:
    figures, mesh = view.figures, view.schedule.mesh.whole
    name = f"{view.name} on " if view.name.isidentifier() else ""
    return (
        f"Plan for {name}{mesh.devices} x {figures['hardware']} ({mesh}), by {figures['strategy']}"
    )


def subject(view: PlanView) -> str:
    """What was planned."""
    anatomy, count = view.strategy.anatomy, view.figures["parameters"]
    kind = "a train step" if anatomy.trains else "a forward pass" if count else "a function"
    size = f" of {_rounded(count)} parameters" if count else ""
    if anatomy.tokens:
        return f"{kind}{size}, on a batch of {anatomy.tokens[0]:,} x {anatomy.tokens[1]:,} tokens"
    return f"{kind}{size}, on a batch of {count_of(rows, 'row')}" if (rows := _rows(view)) else kind


def rate(view: PlanView) -> str:
    """Empty if the step has no batch."""
    tokens, seconds = view.figures["tokens"], view.figures["step_seconds"]
    count = tokens or _rows(view)
    return f"{count / seconds:,.0f} {'tokens' if tokens else 'rows'}/s" if count and seconds else ""


def error(view: PlanView) -> str:
    """How far to trust the forecast of time."""
    return "; ".join(filter(None, (provisos(view.schedule), _known_error(view))))


def provisos(schedule: Schedule) -> str:
    """What the forecast of time leaves out or assumes."""
    names = ", ".join(sorted({each.op for each in fallbacks(schedule)}))
    parts = [f"without the arithmetic of {names}, for want of a rule"] * bool(names)
    loops = sorted(while_loops(schedule), key=lambda loop: loop.basis != "assumed")
    for source, count, basis in loops[:_LOOPS]:
        parts.append(f"if the while_loop at {short(source)} runs {count:,} times, {_BASES[basis]}")
    parts += [f"{count_of(len(loops) - _LOOPS, 'more loop')} in summary()"] * (len(loops) > _LOOPS)
    return "; ".join(parts)


def uncounted(view: PlanView) -> str:
    """What the count of bytes leaves out."""
    is_open = any(loop.basis == "assumed" for loop in while_loops(view.schedule))
    return " (with one iteration of each loop of unknown length)" * is_open


def _known_error(view: PlanView) -> str:
    hardware = view.machine.hardware
    if hardware.platform == "cpu":
        return "for a CPU, the error is not known"
    known = (
        f"median error {MEDIAN_ERROR:.0%}, at worst {RATIOS[0]}x to {RATIOS[1]}x of measured runs"
    )
    return known if hardware.name in COMPARED else f"{known} on other chips"


def bound(view: PlanView) -> str:
    """What takes the most of the step, and all the shares."""
    parts, step = view.figures["time_by_kind"], view.figures["step_seconds"]
    if not step:
        return "nothing"
    totals: Counter[str] = Counter()
    for kind, seconds in parts.items():
        totals[_BOUNDS.get(kind, kind)] += seconds
    ((name, _),) = totals.most_common(1)
    attained = view.figures["mfu"] * step / (parts.get(timing.MATMULS) or step)
    if name == "compute" and attained < view.machine.hardware.matmul_share / 3:
        name += ", in matmuls far below the peak rate"
    elif name == "communication":
        name += f" over {'+'.join(map(str, max(view.collectives, key=lambda c: c.seconds).axes))}"
    shares = (f"{kind} {s / step:.0%}" for kind, s in parts.items() if s >= 0.005 * step)
    return f"{name}: {', '.join(shares)}"


def lanes(view: PlanView) -> str:
    overlapped, compute, communication = (
        format_seconds(view.figures[f"{part}_seconds"])
        for part in ("overlapped", "compute", "communication")
    )
    return f"compute {compute}, communication {communication}; {overlapped} with full overlap"


def peak(view: PlanView) -> str:
    held, limit = view.figures["peak_bytes"], view.figures["memory_limit"]
    return format_bytes(held) + (f" of {format_bytes(limit)}" if limit else "")


def memory(view: PlanView) -> dict[str, int]:
    """Less what is negligible."""
    sizes: Mapping[str, int] = view.figures["memory_by_role"]
    return {role: size for role, size in sizes.items() if size > view.figures["peak_bytes"] / 200}


def after_the_peak(view: PlanView) -> str:
    """Why a train step lists no gradients."""
    is_early = view.strategy.anatomy.trains and not view.figures["memory_by_role"]["gradients"]
    return "no gradients are held at that moment" * is_early


def gain(view: PlanView, finding: Finding) -> str:
    step = view.figures["step_seconds"]
    if not finding.seconds:
        return ""
    saved = f"{format_seconds(finding.seconds)}, {finding.seconds / step:.0%} of the step"
    return f"That would save about {saved}."


def complaint(finding: Finding) -> str:
    source = short(finding.source)
    kind = "fallback for a missing rule" if finding.kind == "fallback" else finding.kind
    return f"{kind}: {finding.text}" + (f" ({source})" if source not in finding.text else "")


def _rows(view: PlanView) -> int:
    anatomy = view.strategy.anatomy
    if anatomy.batch is None:
        return 0
    value, dim = anatomy.batch
    return 1 if anatomy.has_one_row else value.shape[dim]


def _rounded(count: int) -> str:
    units = ((10**12, "T"), (10**9, "B"), (10**6, "M"))
    return next((f"{count / n:.1f}{unit}" for n, unit in units if count >= n), f"{count:,}")
