"""A plan as HTML. All of it reads without JavaScript, which adds only sorting and choosing."""

from __future__ import annotations

import functools
import re
from collections.abc import Mapping, Sized
from importlib import resources

from autopar.ir.source import short
from autopar.report import digest, pictures, screen, stages, timeline, verdict
from autopar.report.digest import PlanView
from autopar.report.markup import Content, Markup, Palette, figure, render, table, tag
from autopar.report.names import listed
from autopar.report.scopes import scope_tree
from autopar.sizes import format_bytes, format_seconds

_PAGE_ROWS, _CELL_ROWS = 500, 12  # in a table, in a page and in a notebook's cell
_MOST_MAPS, _LINES = 60, 8


def page(view: PlanView) -> str:
    head = [
        Markup('<meta charset="utf-8"><meta name="color-scheme" content="light dark">'),
        Markup('<meta name="viewport" content="width=device-width, initial-scale=1">'),
        Markup('<link rel="icon" href="data:,">'),
        tag("title", verdict.title(view)),
    ]
    body = tag("body", _Report(view, whole=True).html(), style="margin:0 auto;max-width:1280px")
    return f"<!doctype html>\n{tag('html', tag('head', head), body, lang='en')}\n"


def fragment(view: PlanView) -> str:
    """For a notebook: shorter tables, no lists of ops, and the colours of the page around it."""
    return str(_Report(view, whole=False).html())


@functools.cache
def _asset(name: str) -> Markup:
    return Markup(resources.files("autopar.report").joinpath(name).read_text(encoding="utf-8"))


class _Report:
    def __init__(self, view: PlanView, whole: bool) -> None:
        self.view, self.whole = view, whole
        self.palette = Palette(view.schedule.mesh)
        self.most = _PAGE_ROWS if whole else _CELL_ROWS

    def html(self) -> Markup:
        view = self.view
        scopes = "The share of each scope's op time that each axis splits. The rest is repeated."
        model = _section("The model", tag("p", scopes), scope_tree(view, self.palette, self.whole))
        saved = tag("p", f"To hold less: {text}.") if (text := screen.savings(view)) else ""
        room = tag("p", f"Its {text}.") if (text := screen.room_for_experts(view)) else ""
        sent = tag("p", f"It offloads {text}.") if (text := screen.offloading(view)) else ""
        memory = _section("Memory", pictures.memory_timeline(view), saved, sent, room)
        report = tag(
            "div.autopar.tex2jax_ignore.mathjax_ignore",  # or notebooks typeset a name with $ in it
            self._header(),
            self._findings(),
            self._time(),
            _section("Pipeline", schedule) if (schedule := stages.picture(view)) else "",
            tag("div.sides", model, tag("div", memory, self._devices())),
            self._collectives(),
            self._arguments(),
        )
        return render([tag("style", _asset("page.css")), report, tag("script", _asset("page.js"))])

    def _header(self) -> Markup:
        view, figures, kernels = self.view, self.view.figures, screen.kernels(self.view)
        speed = "; ".join(filter(None, (verdict.rate(view), verdict.error(view))))
        note = verdict.after_the_peak(view)
        held = [self._parts(verdict.memory(view)), note and f"; {note}"]
        sent = [self._parts(figures["bytes_by_axis"]), verdict.uncounted(view)]
        cards = [
            ("Step time", format_seconds(figures["step_seconds"]), speed),
            ("MFU", f"{figures['mfu']:.0%}", f"Bound by {verdict.bound(view)}"),
            ("Memory on each device", verdict.peak(view), held),
            ("Sent", format_bytes(figures["wire_bytes"]), sent),
        ]
        return tag(
            "header",
            tag("h2", verdict.title(view)),
            tag("p.lead", f"{figures['strategy_name']}, for {verdict.subject(view)}."),
            tag("p", "Figures are forecasts.", f" Kernels: {kernels}." * bool(kernels)),
            tag(
                "div.cards",
                (
                    tag("div", tag("small", f"{name} "), tag("strong", value), tag("p", note))
                    for name, value, note in cards
                ),
            ),
        )

    def _parts(self, parts: Mapping[str, int]) -> Content:
        def coloured(name: str) -> Content:
            words, axes = re.split(r"(\+)", name), self.view.schedule.mesh.axes
            return [self.palette.chip(word) if word in axes else word for word in words]

        return [
            [", " if index else "", coloured(name), f" {format_bytes(size)}"]
            for index, (name, size) in enumerate(parts.items())
        ]

    def _findings(self) -> Markup:
        found = self.view.findings()
        rows = [
            tag(
                "p.loss",
                tag("span", verdict.complaint(each)),
                tag("span", f"{each.fix} {verdict.gain(self.view, each)}"),
            )
            for each in found[: self.most]
        ]
        return _section("Findings", rows or tag("p", "None."), self._left_out(found))

    def _time(self) -> Content:
        view = self.view
        if not (drawn := timeline.pictures(view)):
            return ""
        rows = (
            tag(
                "tr",
                (figure(format_seconds(x) if x else "", x) for x in (compute, links)),
                tag("td.word", op),
                tag("td.word", short(source)),
            )
            for op, source, compute, links in view.timing.lines(view.collectives)[:_LINES]
        )
        listing = table(("compute", "links", "op", "line"), rows, figures=2)
        sides = tag("div.sides", tag("section", drawn), tag("div.scroll", listing))
        return _section("Where the time goes", tag("p", f"In all, {verdict.lanes(view)}."), sides)

    def _devices(self) -> Content:
        view = self.view
        rows = digest.arrays(view, [*digest.named_arguments(view), *digest.named_results(view)])
        rows = sorted(rows, key=lambda row: -row.value.nbytes)[: min(self.most, _MOST_MAPS)]
        options = (tag("option", listed(row.names)) for row in rows)
        maps = (
            tag(
                "figure",
                tag("p.chosen", listed(row.names)),
                pictures.device_map(view, self.palette, row.value, row.layout),
                hidden=index > 0,
            )
            for index, row in enumerate(rows)
        )
        choice = tag("select", options, hidden=True, aria_label="Array")
        return _section("An array over the devices", tag("div.maps", choice, maps)) if rows else ""

    def _collectives(self) -> Markup:
        found, code = digest.collectives(self.view.collectives), self.palette.code
        rows = [
            tag(
                "tr",
                figure(format_seconds(row.seconds), row.seconds),
                figure(format_bytes(row.bytes), row.bytes),
                figure(str(row.times), row.times),
                tag("td.word", row.kind),
                tag("td.word", ([self.palette.chip(axis), " "] for axis in row.axes)),
                tag("td", code(row.value)),
                tag("td", row.purpose, tag("small", f" {screen.occasion(row)}")),
            )
            for row in found[: self.most]
        ]
        headings = ("time", "sent", "count", "kind", "axes", "value", "purpose")
        listing = [tag("div.scroll", table(headings, rows, figures=3)), self._left_out(found)]
        return _section(
            "Collectives", [tag("p", screen.LEGEND), listing] if rows else tag("p", "None.")
        )

    def _arguments(self) -> Markup:
        found = digest.arguments(self.view)
        rows = (
            tag(
                "tr",
                figure(format_bytes(row.bytes), row.bytes),
                figure(str(len(row.names)), len(row.names)),
                tag("td", self.palette.code(f"{row.value} {row.layout}")),
                tag("td.word", role),
                tag("td", listed(row.names)),
            )
            for role, row in found[: self.most]
        )
        listing = table(("held", "count", "layout", "role", "name"), rows, figures=2)
        return _section("Arguments", tag("div.scroll", listing), self._left_out(found))

    def _left_out(self, rows: Sized) -> Content:
        where = "" if self.whole else " plan.html() has longer tables."
        extra = len(rows) - self.most
        return tag("p", f"{extra} more rows are left out.{where}") if extra > 0 else ""


def _section(title: str, *content: Content) -> Markup:
    return tag("section", tag("h3", title), content)
