"""Names as reports show them: printable, and folded when they repeat."""

from __future__ import annotations

import re
from collections.abc import Callable, Hashable, Iterable, Sequence
from typing import TypeVar

T = TypeVar("T")

_NUMBER = re.compile(r"(\d+)")
_SHORT = 48  # letters


def skeleton(name: str) -> str:
    """Equal for names that differ only in their numbers, as those of layers do."""
    return _NUMBER.sub("0", name)


def merged(names: Iterable[str]) -> str:
    """One name for several of one skeleton, with `*` for each number in which they differ."""
    columns = zip(*map(_NUMBER.split, dict.fromkeys(names)), strict=True)
    return "".join(column[0] if len(set(column)) == 1 else "*" for column in columns)


def grouped(items: Iterable[T], key: Callable[[T], Hashable]) -> list[list[T]]:
    """In order of first appearance."""
    groups: dict[Hashable, list[T]] = {}
    for item in items:
        groups.setdefault(key(item), []).append(item)
    return list(groups.values())


def listed(names: Sequence[str]) -> str:
    """Names with the layers folded: all if they are short, or else the first and a count."""
    first, *others = map(merged, grouped(names, skeleton))
    every = ", ".join([first, *others])
    return f"{first} and {len(others)} more" if others and len(every) > _SHORT else every


def printable(text: str) -> str:
    """Line breaks, terminal codes and the like are shown as escapes, not obeyed."""
    if text.isprintable():
        return text
    return "".join(c if c.isprintable() else ascii(c)[1:-1] for c in text)


def count_of(count: int, noun: str, plural: str = "") -> str:
    return f"{count:,} {noun if count == 1 else plural or noun + 's'}"
