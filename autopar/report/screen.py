"""A plan on one screen, however large its program."""

from __future__ import annotations

from collections.abc import Mapping, Sequence

from autopar.explain.findings import Collective, Loss
from autopar.explain.strategy import RESHARD
from autopar.ir.source import short
from autopar.report import digest, stages, timeline, verdict
from autopar.report.digest import PlanView
from autopar.report.names import grouped, listed
from autopar.report.text import WIDTH, columns, wrapped
from autopar.sizes import format_bytes, format_seconds

_ARGUMENTS, _COLLECTIVES, _LINES, _FINDINGS = 6, 4, 4, 3  # rows of each
_HEIGHT, _NAME = 45, 40  # lines, and letters

LEGEND = "[a, _, b+c] gives each dimension's mesh axes, _ is whole, and sum(a) is a partial sum."
_MORE = "More: html(), explain(scope=), explain(why=), explain(axis=, to=)."


def screen(view: PlanView) -> str:
    """Where there is much to say, the tables show fewer rows."""
    opening, lanes = (_verdict(view), _findings(view), stages.lines(view)), timeline.lines(view)
    for fewer in range(_ARGUMENTS):
        sections = (
            *opening,
            _time(view, lanes, max(_LINES - fewer, 1)),
            collectives(view, max(_COLLECTIVES - fewer, 1)),
            arguments(view, _ARGUMENTS - fewer),
            [f"Layouts: {LEGEND}", _MORE],
        )
        text = "\n\n".join("\n".join(wrapped(lines)) for lines in sections if lines)
        if text.count("\n") < _HEIGHT:
            return text
    return text.replace("\n\n", "\n")


def kernels(view: PlanView) -> str:
    names = ((path.rpartition("/")[2], name) for path, name in view.figures["kernels"].items())
    by_kernel = grouped(dict.fromkeys(names), lambda pair: pair[1])
    own = (f"{g[0][1]} for {', '.join(op for op, _ in g)}" for g in by_kernel)
    swapped = (
        f"the attention at {short(row['source'])} runs as {row['kernel']}"
        for row in view.figures["swapped_attention"]
    )
    return "; ".join((*own, *swapped))


def blame(finding: Collective | Loss) -> str:
    """The reason, and the source line unless the reason has it."""
    source = short(finding.source)
    return finding.reason if source in finding.reason else f"{source}: {finding.reason}"


def occasion(row: Collective) -> str:
    """What a collective serves. One that the strategy intends needs no one to blame."""
    is_forced = row.purpose == RESHARD and not row.reason.startswith(("conflict", "cost"))
    if is_forced or row.reason.startswith(("completes", "missing rule")):
        return blame(row)
    return f"for {row.op} at {short(row.source)}" if row.source else ""


def _breakdown(total: str, parts: Mapping[str, int]) -> str:
    each = ", ".join(f"{name} {format_bytes(size)}" for name, size in parts.items())
    return f"{total}: {each}" if each else total


def _verdict(view: PlanView) -> list[str]:
    figures = view.figures
    speed = (f"{format_seconds(figures['step_seconds'])} a step", verdict.rate(view))
    time = f"{', '.join(filter(None, speed))}, MFU {figures['mfu']:.0%} ({verdict.error(view)})"
    sent = _breakdown(format_bytes(figures["wire_bytes"]), figures["bytes_by_axis"])
    return [
        f"{verdict.title(view)}. Figures are forecasts.",
        f"Step     {verdict.subject(view)}",
        f"Strategy {figures['strategy_name']}",
        f"Time     {time}",
        f"Bound by {verdict.bound(view)}",
        memory(view),
        *([f"Saves    {saved}"] if (saved := savings(view)) else []),
        *([f"Offloads {offloads}"] if (offloads := offloading(view)) else []),
        *([f"Experts  {room}"] if (room := room_for_experts(view)) else []),
        f"Sent     {sent}{verdict.uncounted(view)}",
        *([f"Kernels  {kernels(view)}"] if figures["kernels"] else []),
        *([f"Flags    {_flags(view)}"] if figures["compiler_options"] else []),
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


def offloading(view: PlanView) -> str:
    """What the host holds for each device, and for how long its link is busy."""
    sizes = {name: size for name, size in view.figures["offloaded_bytes"].items() if size}
    parts = " and ".join(f"{format_bytes(size)} of {name}" for name, size in sizes.items())
    seconds = format_seconds(view.figures["host_seconds"])
    return parts and f"{parts} from each device to its host, in {seconds} of copies"


def room_for_experts(view: PlanView) -> str:
    """What the forecasts allow for uneven routing."""
    schedule = view.schedule
    products = (n for n in schedule.graph.nodes if n.traits.routing)
    uses = ((n.traits.in_use(n.op)[0], n) for n in products if n.traits.in_use)
    share, node = min(uses, key=lambda use: use[0], default=(1, None))
    if node is None or share == 1:
        return ""
    rows = schedule.site(node).operand_shape()[2]
    return (
        f"memory has room for {rows:,} rows on a device, {round(1 / share)}x what even routing "
        "sends it, so none is dropped; time and bytes are for even routing"
    )


def _flags(view: PlanView) -> str:
    (name, value), *others = view.figures["compiler_options"].items()
    more = f", and {len(others)} more in plan.compiler_options" if others else ""
    return f"{name}={value}{more}"


def memory(view: PlanView) -> str:
    held = _breakdown(f"Memory   {verdict.peak(view)} on each device", verdict.memory(view))
    return "; ".join(filter(None, (held, verdict.after_the_peak(view))))


def _findings(view: PlanView) -> list[str]:
    if not (found := view.findings()):
        return ["Findings: none"]
    lines = [_heading("Findings", _FINDINGS, found, "the costliest")]
    for number, each in enumerate(found[:_FINDINGS], 1):
        lines.append(f"  {number}. {verdict.complaint(each)}")
        lines.append(f"     {each.fix} {verdict.gain(view, each)}".rstrip())
    return lines


def _time(view: PlanView, lanes: Sequence[str], most: int) -> list[str]:
    def cell(seconds: float, lane: str) -> str:
        return f"{format_seconds(seconds)} {lane}" if seconds else ""

    cells = (
        (
            cell(compute, "compute"),
            cell(links, "links"),
            f"{op} at {short(source)}" if source else op,
        )
        for op, source, compute, links in view.timing.lines(view.collectives)[:most]
    )
    heading = f"Where the time goes ({verdict.lanes(view)})"
    return [heading, *lanes, *columns(cells, right=2)] if lanes else []


def _heading(name: str, shown: int, rows: Sequence[object], order: str) -> str:
    return f"{name} ({order} {shown} of {len(rows)})" if len(rows) > shown else name


def arguments(view: PlanView, most: int = _ARGUMENTS) -> list[str]:
    rows = digest.arguments(view)
    cells = (
        (
            role,
            format_bytes(row.bytes),
            f"{len(row.names)}x",
            f"{row.value}",
            f"{row.layout}",
            names,
        )
        for role, row in rows[:most]
        for names in [_tail(listed(row.names))]
    )
    heading = _heading("Arguments on each device", most, rows, "the largest")
    return [heading, *columns(cells, right=3)] if rows else []


def _tail(names: str) -> str:
    """The end of a path says more than its start."""
    start = names.find("/", len(names) - _NAME) if len(names) > _NAME else -1
    return names if start < 0 else f"...{names[start:]}"


def collectives(view: PlanView, most: int = _COLLECTIVES) -> list[str]:
    """Those with one purpose share a row, under which stands the costliest of them."""
    groups = grouped(digest.collectives(view.collectives), lambda c: (c.purpose, c.kind, c.axes))
    if not groups:
        return ["Collectives: none"]
    groups.sort(key=lambda group: -sum(c.seconds for c in group))
    cells = (
        (
            format_seconds(sum(c.seconds for c in group)),
            format_bytes(sum(c.bytes for c in group)),
            f"{sum(c.times for c in group)}x",
            f"{group[0].kind}({'+'.join(group[0].axes)})",
            group[0].purpose,
        )
        for group in groups[:most]
    )
    lines = [_heading("Collectives", most, groups, "the costliest")]
    for line, (first, *others) in zip(columns(cells, right=3), groups, strict=False):
        value, why = f"      {'above all ' * bool(others)}{first.value}", occasion(first)
        together = f"{value}, {why}" if why else value
        lines += [line, together] if len(together) <= WIDTH else [line, f"{value},", f"      {why}"]
    return lines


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
