"""Columns and lines of plain text."""

from __future__ import annotations

import re
import textwrap
from collections.abc import Iterable, Sequence

from rich.cells import cell_len

from autopar.report.names import printable

WIDTH = 120
_GLUE = "\0"  # stands for a space at which no line may end
_UNBROKEN = re.compile(r"(-> )?\[[^][]*\]( \w+\(\w+\))*|\b(from|of) |\d [KMGT]?i?B\b")


def columns(rows: Iterable[Sequence[str]], right: int = 0) -> list[str]:
    """Indented lines. The first `right` columns hold figures, and are aligned to the right."""
    cells = [[printable(cell) for cell in row] for row in rows]
    widths = [max(map(cell_len, column)) for column in zip(*cells, strict=True)]

    def padded(index: int, cell: str) -> str:
        room = " " * (widths[index] - cell_len(cell))
        return room + cell if index < right else cell + room

    return [("  " + "  ".join(padded(*pair) for pair in enumerate(row))).rstrip() for row in cells]


def wrapped(lines: Iterable[str]) -> list[str]:
    """A long line goes on below, but only once. It is not broken within a layout."""
    found = []
    for line in map(printable, lines):
        if len(line) <= WIDTH:
            found.append(line)
            continue
        joined = _UNBROKEN.sub(lambda words: words[0].replace(" ", _GLUE), line)
        indent = " " * (6 if line.startswith(" ") else 9)
        parts = textwrap.wrap(
            joined,
            WIDTH,
            subsequent_indent=indent,
            max_lines=2,
            placeholder=" ...",
            break_on_hyphens=False,
        )
        found += [part.replace(_GLUE, " ") for part in parts]
    return found
