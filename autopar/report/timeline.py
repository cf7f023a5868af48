"""When a device computes and when it sends, as lines of text and as a picture."""

from __future__ import annotations

from collections.abc import Iterator, Sequence

import numpy as np

from autopar.cost.forecast import Activity, timeline
from autopar.cost.simulation import Stream
from autopar.ir.source import short
from autopar.report.digest import PlanView
from autopar.report.markup import Content, Markup, tag
from autopar.schedule.ir import Block, Run, moves_of, regions_of
from autopar.sizes import format_seconds

_COLUMNS, _SHADES = 96, np.array(list(" .:+#"))
_WIDTH, _LABEL, _LANE = 704, 64, 22
_LOOPS = 2  # whose iterations are drawn as well


def lines(view: PlanView) -> list[str]:
    spans = timeline(view.schedule.root, view.schedule, view.machine)
    if not spans:
        return []
    shades = _SHADES[np.ceil(_busy(spans, _COLUMNS).round(2) * (len(_SHADES) - 1)).astype(int)]
    return [f"  {name:<8}|{''.join(row)}|" for name, row in zip(_lanes(spans), shades, strict=True)]


def _lanes(spans: Sequence[Activity]) -> list[str]:
    """The host has one only if something is copied there."""
    last = max(Stream.LINKS, *(span.stream for span in spans))
    return [stream.name.lower() for stream in Stream if stream <= last]


def _busy(spans: Sequence[Activity], columns: int) -> np.ndarray:
    """For each lane, the share of each equal stretch of time in which it is busy."""
    edges = np.linspace(0, max(x.end for x in spans), columns + 1)
    busy = np.zeros((len(_lanes(spans)), columns))
    for span in spans:
        busy[span.stream] += span.share * np.diff(edges.clip(span.start, span.end))
    return np.asarray(busy / edges[1]).clip(0, 1)


def pictures(view: PlanView) -> Content:
    """The step, and one iteration of its costliest innermost loops, which are its layers."""
    whole = timeline(view.schedule.root, view.schedule, view.machine)
    if not whole:
        return ""
    caption = "The whole step. A bar's height is the share of that time in which the lane is busy."
    loops = sorted(_loops(view), key=lambda loop: -loop[0])[:_LOOPS]
    iterations = (
        _picture(
            spans,
            f"One iteration of the {'backward' if run.op.origin.backward else 'forward'} loop at "
            f"{short(run.op.origin.source)}, {format_seconds(max(x.end for x in spans))} if "
            "nothing is sent during the iterations around it. Point at a bar for its op and line.",
            named=True,
        )
        for _, run, spans in sorted(loops, key=lambda loop: loop[1].op.origin.backward)
    )
    return [_picture(whole, caption, named=False), *iterations]


def _loops(view: PlanView) -> Iterator[tuple[float, Run, list[Activity]]]:
    runs = {id(each): times for each, times in view.schedule.walk()}
    for each, _ in view.schedule.walk():
        for block in regions_of(each) if isinstance(each, Run) and each.traits.iterations else ():
            if _is_innermost(block) and (spans := timeline(block, view.schedule, view.machine)):
                assert isinstance(each, Run)
                yield max(x.end for x in spans) * runs[id(block.body[-1])], each, spans


def _is_innermost(block: Block) -> bool:
    return not any(isinstance(each, Run) and each.traits.iterations for each in block.body)


def _picture(spans: Sequence[Activity], caption: str, named: bool) -> Markup:
    room, lanes = _WIDTH - _LABEL, _lanes(spans)

    def bar(lane: int, left: float, width: float, share: float, *title: Content) -> Markup:
        height = (_LANE - 3) * share
        place = {"x": f"{_LABEL + left:.1f}", "y": f"{(lane + 1) * _LANE - 3 - height:.1f}"}
        size = {"width": f"{width:.1f}", "height": f"{height:.1f}"}
        return tag(f"rect.{lanes[lane]}", *title, **place, **size)

    if named:
        unit = room / max(x.end for x in spans)
        bars = [
            bar(x.stream, x.start * unit, width - 0.5, x.share, tag("title", _name(x)))
            for x in spans
            if (width := (x.end - x.start) * unit) >= 1
        ]
    else:
        busy = _busy(spans, room // 8)
        bars = [bar(lane, 8 * at, 8, share) for (lane, at), share in np.ndenumerate(busy) if share]
    names = (tag("text", name, x=0, y=(at + 1) * _LANE - 8) for at, name in enumerate(lanes))
    box = {"viewBox": f"0 0 {_WIDTH} {len(lanes) * _LANE}", "role": "img", "aria_label": caption}
    return tag("figure", tag("svg.wide", names, bars, **box), tag("figcaption", caption))


def _name(span: Activity) -> str:
    each, seconds = span.instruction, format_seconds(span.end - span.start)
    if isinstance(each, Run):
        return f"{each.op.name} at {short(each.op.origin.source)}, {seconds}"
    moves = (f"{move.step.kind} of {move.inputs[0].value}" for move in moves_of(each))
    return f"{next(moves, 'a barrier')}, {seconds}"
