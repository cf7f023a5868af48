"""A pipeline's schedule in words, as lines of text, and as a picture."""

from __future__ import annotations

import itertools
from collections.abc import Iterator
from typing import NamedTuple

import numpy as np

from autopar.ir.scan import scans_in
from autopar.report.digest import PlanView
from autopar.report.markup import Content, Markup, tag
from autopar.report.names import count_of
from autopar.transforms.pipeline.schedule import (
    Alternating,
    PipelineSchedule,
    pipeline_of,
    timetable,
)

_COLUMNS, _LINES = 61, 4  # of text
_WIDTH, _LABEL, _ROW, _MOST_ROWS, _MOST_NUMBERS, _MOST_BOXES = 1040, 64, 18, 16, 80, 321


class _Chart(NamedTuple):
    """A column is one pass's part of a tick, in the order in which they run."""

    table: PipelineSchedule
    work: np.ndarray  # [column, stage]: as in the timetable
    is_backward: np.ndarray  # of each column


def _chart(view: PlanView) -> _Chart | None:
    loops = [x for x in scans_in(view.schedule.graph.program.walk()) if x.pipeline]
    if not loops:
        return None
    table = loops[0].pipeline
    if isinstance(table, Alternating):
        columns = sorted(
            (t + table.lag * back, back) for t in range(table.ticks) for back in (0, 1)
        )
    else:
        passes = [int(loop.op.origin.backward) for loop in loops]
        columns = [(t + table.lag * back, back) for back in passes for t in range(table.ticks)]
    ticks, backs = np.array(columns).T
    both = np.stack([timetable(table, is_backward) for is_backward in (False, True)])
    return _Chart(table, both[backs, ticks], backs > 0)


def described(view: PlanView) -> str:
    """Empty without a pipeline."""
    if not (table := pipeline_of(view.schedule.graph.program)):
        return ""
    rounds = f" in {table.repeats} rounds" * (table.repeats > 1)
    spare = table.rows * table.stages - table.layers
    padded = f" ({spare} of padding in all)" * bool(spare)
    is_interleaved = isinstance(table, Alternating) and table.repeats > 1
    name = "interleaved " * is_interleaved + table.name.replace("1f1b", "1F1B")
    holds = f"; holds {table.held:g} at a time" * (table.held < table.microbatches)
    return (
        f"{name} schedule over {table.axis}: {table.stages} stages of "
        f"{count_of(table.rows, 'layer')}{padded}, {table.microbatches} micro-batches{rounds}; "
        f"bubble {table.bubble:.0%}{holds}"
    )


def lines(view: PlanView) -> list[str]:
    """A micro-batch shows as its last digit going forwards, and as a letter going backwards. If the
    columns are too many, some are left out, and the others show only their direction."""
    if not (chart := _chart(view)):
        return []
    table, work, is_backward = chart
    shown = _spread(len(work), _COLUMNS)
    digits = "0123456789abcdefghij" if len(shown) == len(work) else "F" * 10 + "B" * 10
    marks = np.array([*digits])[work % table.microbatches % 10 + 10 * is_backward[:, None]]
    cells = np.where(work < 0, ".", marks)[shown]
    rows = [f"  stage {at:<3} {''.join(cells[:, at])}" for at in _spread(table.stages, _LINES)]
    if is_backward.any() and len(shown) == len(work):
        rows[0] += "  0-9 forward, a-j backward"
    return [f"Pipeline {described(view)}", *rows]


def picture(view: PlanView) -> Content:
    if not (chart := _chart(view)):
        return ""
    table, work, is_backward = chart
    stages, shown = _spread(table.stages, _MOST_ROWS), _spread(len(work), _MOST_BOXES)
    unit, is_numbered = (_WIDTH - _LABEL) / len(shown), len(work) <= _MOST_NUMBERS

    def boxes(row: int, stage: int) -> Iterator[Markup]:
        top, left = row * _ROW, float(_LABEL)
        yield tag("text", f"stage {stage}", x=0, y=top + _ROW - 5)
        numbers = np.where(
            work[:, stage] < 0, -1, work[:, stage] % table.microbatches * is_numbered
        )
        for (number, back), run in itertools.groupby(
            (numbers[at], is_backward[at]) for at in shown
        ):
            width = unit * len(list(run))
            if number >= 0:
                size = {"width": f"{max(width - 1, 0.5):.1f}", "height": _ROW - 2}
                kind = "backward" if back else "forward"
                yield tag(f"rect.{kind}", x=f"{left:.1f}", y=top, **size)
            if number >= 0 and is_numbered:
                middle = {"x": f"{left + width / 2:.1f}", "text_anchor": "middle"}
                yield tag("text", str(number), y=top + _ROW - 5, **middle)
            left += width

    drawing = tag(
        "svg.wide",
        (boxes(*pair) for pair in enumerate(stages)),
        viewBox=f"0 0 {_WIDTH} {len(stages) * _ROW}",
        role="img",
        aria_label=f"A {described(view)}",
    )
    box = f"A box is one micro-batch in {count_of(table.group, 'layer')}. " * is_numbered
    caption = (
        f"A {described(view)}. Ticks run across, the backward pass's in the full shade. {box}"
        "The gaps are the bubble."
    )
    return tag("figure", drawing, tag("figcaption", caption))


def _spread(count: int, most: int) -> list[int]:
    return [round(x) for x in np.linspace(0, count - 1, min(count, most))]
