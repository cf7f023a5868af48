"""A plan's decisions as stable text, for snapshots and for comparing two plans.

It has no path, line number or time, and its lines are sorted, so that moving code changes nothing.
"""

from __future__ import annotations

import difflib
from collections.abc import Iterable, Sequence

from autopar.explain.diagnosis import scope_of
from autopar.report import digest
from autopar.report.digest import PlanView
from autopar.report.names import grouped, merged, printable, skeleton
from autopar.report.text import columns
from autopar.schedule.ir import Buffer
from autopar.sizes import format_bytes, format_seconds

_FIGURES = {
    "step_seconds": ("step time", format_seconds),
    "peak_bytes": ("peak memory", format_bytes),
    "wire_bytes": ("sent", format_bytes),
}


def outline(view: PlanView) -> list[str]:
    sections = {
        "arguments": _arrays(digest.named_arguments(view)),
        "results": _arrays(digest.named_results(view)),
        "heavy ops": _heavy_ops(view),
        "collectives": _collectives(view),
        "fallbacks": _folded((f"{_place(f.scope)}: ", f.op) for f in view.fallbacks),
    }
    lines = [f"mesh {view.schedule.mesh}"]
    for name, rows in sections.items():
        lines += [name, *(f"  {row}" for row in sorted(rows))]
    return [printable(line) for line in lines]


def changes(old: Sequence[str], new: Sequence[str]) -> list[str]:
    """The lines that went and came, under the headings of their sections."""
    marked = []
    for tag, i, j, k, m in difflib.SequenceMatcher(None, old, new, autojunk=False).get_opcodes():
        if tag == "equal":
            marked += [f"  {line}" for line in old[i:j] if not line.startswith(" ")]
        else:
            marked += [*(f"- {line}" for line in old[i:j]), *(f"+ {line}" for line in new[k:m])]
    followers = zip(marked, [*marked[1:], " "], strict=True)
    return [line for line, after in followers if line[0] != " " or after[0] != " "]


def diff(old: PlanView, new: PlanView) -> str:
    rows = [
        (label, show(before), "->", show(after), f"x{after / before:.2f}" if before else "")
        for key, (label, show) in _FIGURES.items()
        for before, after in [(old.figures[key], new.figures[key])]
    ]
    lines = changes(outline(old), outline(new)) or ["The plans make the same decisions."]
    return "\n".join(["Forecasts, for one device and one step", *columns(rows), "", *lines])


def _place(scope: str) -> str:
    return scope or "(no scope)"


def _folded(rows: Iterable[tuple[str, str]]) -> list[str]:
    """Rows of a name and a fact. Those of one fact fold if their names differ only in numbers."""
    return [
        merged(name for name, _ in group) + group[0][1] + (f" ({len(group)}x)" if group[1:] else "")
        for group in grouped(rows, lambda row: (skeleton(row[0]), row[1]))
    ]


def _arrays(named: Iterable[tuple[str, Buffer]]) -> list[str]:
    return _folded((name, f": {buffer.value} {buffer.layout}") for name, buffer in named)


def _heavy_ops(view: PlanView) -> list[str]:
    """A matmul that runs whole on every device may send nothing, yet is a regression."""
    schedule = view.schedule
    return _folded(
        (f"{_place(scope_of(node.op))}: ", f"{node.op.name} {', '.join(operands)}")
        for node in schedule.graph.nodes
        if node.signature.flops
        for layouts in [schedule.placements[node.index].operands]
        for operands in [map("{} {}".format, node.op.operands, layouts)]
    )


def _collectives(view: PlanView) -> list[str]:
    return [
        f"{_place(merged(c.scope for c in group))}: {group[0].kind}({'+'.join(group[0].axes)}) "
        f"sends {sum(c.bytes for c in group):,} bytes ({sum(c.times for c in group)}x)"
        for group in grouped(view.collectives, lambda c: (skeleton(c.scope), c.kind, c.axes))
    ]
