"""A pipeline's schedule in words, as lines of text, and as a picture."""

from __future__ import annotations

from collections.abc import Iterator
from typing import NamedTuple

import numpy as np

from autopar.ir.scan import scans_in
from autopar.report.digest import PlanView
from autopar.report.markup import Content, Markup, tag
from autopar.report.names import count_of
from autopar.transforms.pipeline.schedule import PipelineSchedule, pipeline_of

_COLUMNS, _LINES = 40, 4  # of text, for one pass
_WIDTH, _LABEL, _ROW, _MOST_ROWS, _MOST_CELLS = 1040, 64, 18, 16, 40


class _Pass(NamedTuple):
    table: PipelineSchedule
    is_backward: bool

    def place(self, stage: int) -> int:
        return self.table.stages - 1 - stage if self.is_backward else stage


def _passes(view: PlanView) -> list[_Pass]:
    loops = scans_in(view.schedule.graph.program.walk())
    return [_Pass(loop.pipeline, loop.op.origin.backward) for loop in loops if loop.pipeline]


def described(view: PlanView) -> str:
    """Empty without a pipeline."""
    if not (table := pipeline_of(view.schedule.graph.program)):
        return ""
    rounds = f" in {table.repeats} rounds" * (table.repeats > 1)
    spare = table.rows * table.stages - table.layers
    padded = f" ({spare} of padding in all)" * bool(spare)
    return (
        f"{table.schedule} schedule over {table.axis}: {table.stages} stages of "
        f"{count_of(table.rows, 'layer')}{padded}, {table.microbatches} micro-batches{rounds}; "
        f"bubble {table.bubble:.0%}"
    )


def lines(view: PlanView) -> list[str]:
    """A column is a tick, with the last digit of its micro-batch, or else several ticks."""
    if not (passes := _passes(view)):
        return []
    table = passes[0].table
    ticks = np.linspace(0, table.ticks - 1, min(table.ticks, 2 * _COLUMNS // max(len(passes), 2)))

    def cells(each: _Pass, stage: int) -> str:
        _, numbers, busy = table.work(ticks.round().astype(int), each.place(stage))
        marks = (numbers % 10).astype(str) if len(ticks) == table.ticks else "#"
        return "".join(np.where(busy, marks, "."))

    rows = [
        f"  stage {stage:<3} " + " | ".join(cells(each, stage) for each in passes)
        for stage in _spread(table.stages, _LINES)
    ]
    rows[0] += "  " + " | ".join("backward" if each.is_backward else "forward" for each in passes)
    return [f"Pipeline {described(view)}", *rows]


def picture(view: PlanView) -> Content:
    if not (passes := _passes(view)):
        return ""
    table = passes[0].table
    stages, unit = _spread(table.stages, _MOST_ROWS), (_WIDTH - _LABEL) / table.ticks / len(passes)
    run = 1 if table.ticks <= _MOST_CELLS else table.microbatches  # ticks that share a box

    def boxes(row: int, stage: int) -> Iterator[Markup]:
        top = row * _ROW
        yield tag("text", f"stage {stage}", x=0, y=top + _ROW - 5)
        for at, each in enumerate(passes):
            for turn, number in np.ndindex(table.repeats, table.microbatches // run):
                tick = at * table.ticks + each.place(stage) + turn * table.period + number
                left, kind = _LABEL + tick * unit, "backward" if each.is_backward else "forward"
                size = {"width": f"{max(run * unit - 1, 0.5):.1f}", "height": _ROW - 2}
                yield tag(f"rect.{kind}", x=f"{left:.1f}", y=top, **size)
                if run == 1:
                    middle = {"x": f"{left + unit / 2:.1f}", "text_anchor": "middle"}
                    yield tag("text", str(number), y=top + _ROW - 5, **middle)

    drawing = tag(
        "svg.wide",
        (boxes(*pair) for pair in enumerate(stages)),
        viewBox=f"0 0 {_WIDTH} {len(stages) * _ROW}",
        role="img",
        aria_label=f"A {described(view)}",
    )
    box = "one micro-batch" if run == 1 else f"all {table.microbatches} micro-batches"
    caption = (
        f"A {described(view)}. Ticks run across, the backward pass's in the full shade. A box is "
        f"{box} in {count_of(table.group, 'layer')}, and the gaps are the bubble."
    )
    return tag("figure", drawing, tag("figcaption", caption))


def _spread(count: int, most: int) -> list[int]:
    return [round(x) for x in np.linspace(0, count - 1, min(count, most))]
