"""Sizes and times, as people type and read them."""

from __future__ import annotations

import math
import re

from autopar.errors import AutoparError

GIB = 2**30
_PREFIXES = "kmgtp"


def parse_bytes(size: object) -> int:
    """`80GB` is decimal. `80GiB` is binary, and so is `80g`, as for Slurm and Docker."""
    if isinstance(size, str):
        text = re.sub(r"[\s_]|,(?=\d{3}\b)", "", size.lower())
        if match := re.fullmatch(rf"(\d*\.?\d+(?:e\d+)?)(?:([{_PREFIXES}])(i?))?(b|bytes?)?", text):
            number, prefix, binary, unit = match.groups()
            base = 1000 if unit and not binary else 1024
            size = float(number) * base ** (_PREFIXES.index(prefix) + 1 if prefix else 0)
    try:
        if not isinstance(size, bool | str) and 1 <= (count := float(size)) < math.inf:  # type: ignore[arg-type]
            return int(count)
    except TypeError:
        pass
    raise AutoparError(f"{size!r} is not a size. Give a number of bytes, or text such as '80GiB'.")


def format_bytes(count: float) -> str:
    power = min(int(math.log2(count) // 10), len(_PREFIXES)) if 1024 <= count < math.inf else 0
    if power == 0:
        return f"{count:.0f} B"
    return f"{count / 1024**power:.1f} {_PREFIXES[power - 1].upper()}iB"


def format_seconds(seconds: float) -> str:
    if seconds >= 1:
        return f"{seconds:.2f} s"
    return f"{seconds * 1e3:.2f} ms" if seconds >= 1e-3 else f"{seconds * 1e6:.0f} us"
