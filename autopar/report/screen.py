"""A plan on one screen, however large its program."""

from __future__ import annotations

from collections.abc import Mapping, Sequence

from autopar.explain.diagnosis import ADVICE
from autopar.explain.findings import Collective, Loss
from autopar.explain.storage import undivided
from autopar.program.source import short
from autopar.report import digest, stages
from autopar.report.digest import PlanView
from autopar.report.names import count_of, grouped, listed
from autopar.report.text import columns, wrapped
from autopar.sizes import format_bytes, format_seconds

_ARGUMENTS, _COLLECTIVES, _LOSSES, _FALLBACKS = 8, 5, 3, 2  # rows of each
_HEIGHT = 45
_WORTH_A_MESH = 0.2  # of the peak

LEGEND = "[a, _, b+c] gives each dimension's mesh axes, _ is whole, and sum(a) is a partial sum."


def screen(view: PlanView) -> str:
    """Where long names make lines wrap, it shows fewer rows."""
    for fewer in range(_COLLECTIVES):
        sections = (
            _figures(view),
            stages.lines(view),
            arguments(view, _ARGUMENTS - fewer),
            collectives(view, _COLLECTIVES - fewer),
            _losses(view, max(_LOSSES - fewer // 2, 1)),
            _fallbacks(view),
            [f"Layouts: {LEGEND}", "More: explain(scope=), explain(why=), explain(axis=, to=)."],
        )
        text = "\n\n".join("\n".join(wrapped(lines)) for lines in sections if lines)
        if text.count("\n") < _HEIGHT:
            break
    return text


def title(view: PlanView) -> str:
    figures, mesh = view.figures, view.schedule.mesh
    return f"Plan for {mesh.devices} x {figures['hardware']} ({mesh}), by {figures['strategy']}"


def kernels(view: PlanView) -> str:
    names = ((path.rpartition("/")[2], name) for path, name in view.figures["kernels"].items())
    by_kernel = grouped(dict.fromkeys(names), lambda pair: pair[1])
    return "; ".join(f"{g[0][1]} for {', '.join(op for op, _ in g)}" for g in by_kernel)


def blame(finding: Collective | Loss) -> str:
    """The reason, and the source line unless the reason has it."""
    source = short(finding.source)
    return finding.reason if source in finding.reason else f"{source}: {finding.reason}"


def _breakdown(total: str, parts: Mapping[str, int]) -> str:
    each = ", ".join(f"{name} {format_bytes(size)}" for name, size in parts.items() if size)
    return f"{total}: {each}" if each else total


def _figures(view: PlanView) -> list[str]:
    figures = view.figures
    step, overlapped, compute, communication = (
        format_seconds(figures[f"{part}_seconds"])
        for part in ("step", "overlapped", "compute", "communication")
    )
    time = (
        f"{step} (compute {compute}, communication {communication}), "
        f"{overlapped} with full overlap; MFU {figures['mfu']:.0%}"
    )
    sent = _breakdown(format_bytes(figures["wire_bytes"]), figures["bytes_by_axis"])
    return [
        f"{title(view)}. Figures are forecasts, for one device and one step.",
        f"Time     {time}",
        memory(view),
        *([f"Saves    {saved}"] if (saved := savings(view)) else []),
        f"Sent     {sent}",
        *([f"Kernels  {kernels(view)}"] if figures["kernels"] else []),
        *([f"Flags    {_flags(view)}"] if figures["compiler_options"] else []),
        *([f"Smaller  {smaller}"] if (smaller := better_mesh(view)) else []),
        *(f"Quicker  {line}" for line in slow_attention(view)[:1]),
    ]


def savings(view: PlanView) -> str:
    """How the step holds less than its program would."""
    figures, parts = view.figures, []
    if figures["micro_batches"] > 1:
        parts.append(f"{figures['micro_batches']} micro-batches")
    if view.recomputed:
        first, size = view.recomputed[0], sum(row.bytes for row in view.recomputed)
        parts.append(
            f"recomputes {format_bytes(size)} in {format_seconds(figures['recomputed_seconds'])}, "
            f"above all {first.op} at {short(first.source)}"
        )
    parts += (f"{count} chunks at {short(source)}" for source, count in figures["chunks"].items())
    return "; ".join(parts)


def better_mesh(view: PlanView) -> str:
    stored = undivided(view.schedule)
    if stored is None or stored.spare_bytes < _WORTH_A_MESH * view.usage.peak:
        return ""
    return f"{stored}: the mesh {stored.mesh} could hold {format_bytes(stored.spare_bytes)} less"


def slow_attention(view: PlanView) -> list[str]:
    step = view.figures["step_seconds"]
    return [
        f"ap.ops.flash_attention at {short(row['source'])} would save about "
        f"{format_seconds(saved)}, {saved / step:.0%} of the step"
        for row in view.figures["slow_attention"]
        for saved in [row["seconds"] - row["flash_seconds"]]
    ]


def _flags(view: PlanView) -> str:
    (name, value), *others = view.figures["compiler_options"].items()
    more = f", and {len(others)} more in plan.compiler_options" if others else ""
    return f"{name}={value}{more}"


def peak(view: PlanView) -> str:
    held, limit = view.figures["peak_bytes"], view.figures["memory_limit"]
    return format_bytes(held) + (f" of {format_bytes(limit)}" if limit else "")


def memory(view: PlanView) -> str:
    least = view.figures["peak_bytes"] / 1000
    by_kind = {kind: n for kind, n in view.figures["memory_by_kind"].items() if n >= least}
    return _breakdown(f"Memory   {peak(view)} at the peak", by_kind)


def _heading(name: str, shown: int, rows: Sequence[object], order: str) -> str:
    return f"{name} ({order} {shown} of {len(rows)} kinds)" if len(rows) > shown else name


def arguments(view: PlanView, most: int = _ARGUMENTS) -> list[str]:
    rows = digest.arrays(view, digest.named_arguments(view))
    cells = (
        (format_bytes(row.bytes), f"{len(row.names)}x", f"{row.value}", f"{row.layout}", names)
        for row in rows[:most]
        for names in [listed(row.names)]
    )
    heading = _heading("Arguments", most, rows, "the largest")
    return [heading, *columns(cells, right=2)] if rows else []


def collectives(view: PlanView, most: int = _COLLECTIVES) -> list[str]:
    rows = digest.collectives(view.collectives)
    if not rows:
        return ["Collectives: none"]
    cells = (
        (format_seconds(c.seconds), format_bytes(c.bytes), f"{c.times}x", f"{what} {c.value}")
        for c in rows[:most]
        for what in [f"{c.kind}({'+'.join(c.axes)})"]
    )
    lines = [_heading("Collectives", most, rows, "the costliest")]
    for line, row in zip(columns(cells, right=3), rows, strict=False):
        lines += [line, f"      {blame(row)}"]
    return lines


def _losses(view: PlanView, most: int) -> list[str]:
    rows = digest.losses(view.losses)
    if not rows:
        return ["Lost splits: none"]
    by_cause = grouped(rows, lambda loss: loss.cause)
    counts = ", ".join(f"{group[0].cause} {len(group)}" for group in by_cause)
    # A gather over several axes loses each of them, and is shown for the first.
    distinct = [group[0] for group in grouped(rows, lambda loss: (loss.value, loss.source))]
    return [f"Lost splits, by cause: {counts}", *loss_lines(distinct[:most])]


def loss_lines(rows: Sequence[Loss]) -> list[str]:
    lines = []
    for group in grouped(rows, lambda loss: loss.cause):
        for loss in group:
            lines += [
                f"  {loss.axis!r} is lost, sending {format_bytes(loss.bytes)}: {loss.value}",
                f"      {blame(loss)}",
            ]
        lines.append(f"      > {group[0].advice}")
    return lines


def _fallbacks(view: PlanView) -> list[str]:
    rows = digest.fallbacks(view.fallbacks)
    if not rows:
        return []
    named = [f"{row}{f' ({count}x)' if count > 1 else ''}" for row, count in rows[:_FALLBACKS]]
    more = f", and {len(rows) - _FALLBACKS} more" if len(rows) > _FALLBACKS else ""
    heading = f"Fallbacks ({count_of(len(view.fallbacks), 'op')} run whole for want of a rule)"
    return [f"{heading}: {', '.join(named)}{more}", f"      > {ADVICE['missing rule']}"]
