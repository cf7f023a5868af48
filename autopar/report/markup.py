"""HTML in which every plain string is text, so that no name can become markup."""

from __future__ import annotations

import html
import re
from collections.abc import Iterable, Sequence

from autopar.layouts.mesh import MeshShape
from autopar.report.names import printable

_COLOURS = 6  # as many as page.css has


class Markup(str):
    """Safe to put in a page as it is."""


Content = str | Iterable["Content"]


def render(content: Content) -> Markup:
    if isinstance(content, Markup):
        return content
    if isinstance(content, str):
        return Markup(html.escape(printable(content)))
    return Markup("".join(map(render, content)))


def tag(name: str, *content: Content, **attributes: object) -> Markup:
    """`name` may end in classes, as in `td.figure`. In an attribute's name, `_` stands for `-`."""
    name, *classes = name.split(".")
    given = {"class": " ".join(classes) or False, **attributes}
    opening = name + "".join(
        f' {key.replace("_", "-")}="{html.escape("" if value is True else str(value))}"'
        for key, value in given.items()
        if value is not False
    )
    return Markup(f"<{opening}>{render(content)}</{name}>")


def figure(text: str, value: float) -> Markup:
    """A table's cell that sorts by `value`."""
    return tag("td.figure", text, data_value=f"{value:.6g}")


def table(headings: Sequence[str], rows: Iterable[Markup], figures: int = 0) -> Markup:
    """The first `figures` columns hold numbers."""
    cells = (tag("th.figure" if i < figures else "th", name) for i, name in enumerate(headings))
    return tag("table.rows", tag("thead", tag("tr", cells)), tag("tbody", rows))


class Palette:
    """Gives each mesh axis one colour, wherever a layout names it."""

    def __init__(self, mesh: MeshShape) -> None:
        self._classes = {axis: f"axis{i % _COLOURS}" for i, axis in enumerate(mesh.axes)}
        self._classes |= {mesh.wholes([axis])[0]: self._classes[axis] for axis in mesh.axes[::-1]}
        names = "|".join(re.escape(str(axis)) for axis in mesh.axes) or "(?!)"
        self._axis = re.compile(rf"(?:(?<=[\[(+])|(?<=, ))({names})(?=[\]),+])")

    def of(self, axis: str) -> str:
        return self._classes.get(axis, "plain")

    def chip(self, axis: str, text: str = "") -> Markup:
        return tag(f"b.{self.of(axis)}", text or str(axis))

    def code(self, text: str) -> Markup:
        parts = enumerate(self._axis.split(text))
        return tag("code", (self.chip(part) if index % 2 else part for index, part in parts))
